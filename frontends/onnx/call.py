"""What a converter is given, and the table of converters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from onnx import GraphProto
from onnx.defs import OpSchema

from foldwise.compiler.errors import FormatError, ShapeError
from foldwise.compiler.ir import Array, Node
from foldwise.compiler.ir.sizes import USUAL_HINT, provably
from foldwise.frontends.onnx.deciding import Decider, EveryCall
from foldwise.frontends.onnx.routines import Body, Enclosure
from foldwise.frontends.onnx.values import Value

_POSITIONS = ("starts", "ends", "pads")  # which are usually small


class Context(ABC):
    """What the importer does for a converter."""

    decider: Decider

    @property
    def open_decider(self) -> EveryCall:
        assert isinstance(self.decider, EveryCall), "a graph for one call has every value"
        return self.decider

    def value(self, node: Node, usual: int | None = None) -> Array:
        """The elements of `node`, now, of which some may be open sizes.

        Given a `usual` value, any that depend on data become sizes too. Without, those need a graph for each call.
        """
        return self.decider.value(node, usual)

    def assume(self, *margins: int) -> None:
        """Build the graph only for the calls in which none of these open sizes is negative."""
        self.decider.margins.extend(each for each in margins if not provably(each >= 0))

    @abstractmethod
    def run(self, graph: GraphProto, arguments: Sequence[Value], round: Node | None = None) -> list[Value]:
        """Inline a subgraph, which sees the names that the current node sees. A loop gives the `round`'s number."""

    @abstractmethod
    def enclose(self, build: "Callable[[Context, Enclosure], Mapping[str, Node]]") -> Body:
        """A routine of its own, with the outputs that `build` makes in a context that captures what it uses."""

    @abstractmethod
    def random_key(self, seed: float | None) -> Node:
        """A u64 that differs from node to node, from round to round and from call to call."""


def as_tensor(value: Value) -> Node:
    if not isinstance(value, Node):
        raise ShapeError("a tensor is needed here, but found a sequence or an optional")
    return value


@dataclass(frozen=True)
class Call:
    """One use of an op. `call["axis"]` is an attribute: the node's own, or else the default of its opset."""

    schema: OpSchema
    operands: Sequence[Value | None]
    attributes: dict[str, Any]
    output_count: int
    context: Context

    @property
    def version(self) -> int:
        """The opset in which the op last changed."""
        return int(self.schema.since_version)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise FormatError(f"{self.schema.name} needs the attribute {name!r}")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def choice(self, name: str, *choices: Any) -> Any:
        """An attribute that has one of a few values. Opsets that lack it behave as the first."""
        chosen = self.get(name, choices[0])
        if chosen not in choices:
            raise FormatError(f"{self.schema.name} needs {name} to be one of {list(choices)}, but found {chosen!r}")
        return chosen

    def static(self, name: str, *, is_size: bool = False) -> list[Any] | None:
        """The numbers of an input that must be known at import, or of the attribute that it was in older opsets.

        Those of one that `is_size` may be open, whatever they are computed from.
        """
        for formal, operand in zip(self.schema.inputs, self.operands, strict=False):
            if formal.name == name and isinstance(operand, Node):
                usual = None if not is_size else 0 if name in _POSITIONS else USUAL_HINT
                return list(self.context.value(operand, usual).ravel().tolist())
        return np.ravel(self[name]).tolist() if name in self.attributes else None

    def numbers(self, name: str, *, is_size: bool = False) -> list[Any]:
        """As `static`, for what cannot be left out."""
        if (numbers := self.static(name, is_size=is_size)) is None:
            raise FormatError(f"{self.schema.name} needs {name!r}")
        return numbers

    def scalar(self, name: str, default: Any = None, *, is_size: bool = False) -> Any:
        """As `static`, for one number."""
        numbers = self.static(name, is_size=is_size)
        if numbers is None and default is not None:
            return default
        if numbers is None or len(numbers) != 1:
            raise ShapeError(f"{self.schema.name} needs one number as {name}, but found {numbers!r:.80}")
        return numbers[0]


@dataclass(frozen=True)
class Converter:
    """`convert` takes the `Call`, then the operands, with `None` for one that is left out."""

    convert: Callable[..., Value | Sequence[Value]]
    since: int
    """The oldest opset whose form of the op it handles."""
    limits: str


OLDEST_OPSET = 7
CONVERTERS: dict[str, Converter] = {}

F = TypeVar("F", bound=Callable[..., Value | Sequence[Value]])


def converts(*op_types: str, since: int = OLDEST_OPSET, limits: str = "") -> Callable[[F], F]:
    """Register a converter. `limits` is what the documentation says of it."""

    def register(convert: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, Converter(convert, since, limits)))
        return convert

    return register
