"""A model whose sizes, branches or loops depend on its data: graphs, and the commands that run them in turn.

Each graph is an ordinary one with open sizes, so passes, kernels and targets know nothing of scripts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeAlias, TypeVar, overload

from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir.graph import Graph
from foldwise.compiler.ir.signature import Signature
from foldwise.compiler.ir.types import Shape, TensorType

P = TypeVar("P", covariant=True)
Q = TypeVar("Q")

CONDITION = "condition"
SIZES = "sizes"

Verb = Literal["run", "branch", "repeat"]


@dataclass(frozen=True)
class Invoke(Generic[P]):
    """Each output of a routine becomes the value of that name.

    - "run" has one routine, which is passed over if all its results are empty.
    - "branch" has two, and runs the first if the operand `CONDITION` is true.
    - "repeat" runs its routine while that operand is true. An output that has the name of an input, or is the
      condition, replaces that operand. Any other is joined along its first axis, or with no round is its operand.
    """

    verb: Verb
    routines: Sequence["P | Script[P]"]
    operands: Mapping[str, str]
    """The value for each input."""
    sizes: Sequence[Shape]
    """For each routine, what its input `SIZES` holds."""
    results: Mapping[str, TensorType]
    location: str = ""


@dataclass(frozen=True)
class Measure:
    """Values give new sizes, as a call's inputs give the first. The sizes that are known already must agree."""

    values: Signature


@dataclass(frozen=True)
class Script(Generic[P]):
    """Its parts are graphs, or what has been made of those. The inputs are the values "v0", "v1" and so on."""

    signature: Signature
    commands: Sequence[Invoke[P] | Measure]
    outputs: Mapping[str, str]
    """The value for each."""
    seen_as: Mapping[str, str] = field(default_factory=dict)
    """For each input or output that holds a number of under 16 bits in each byte, the type of `ml_dtypes`."""
    reason: str = ""
    """Why it is not one graph."""


Routine: TypeAlias = Graph | Script[Graph]


@overload
def parts_of(whole: Script[Q]) -> Iterator[Q]: ...
@overload
def parts_of(whole: Q | Script[Q]) -> Iterator[Q]: ...
def parts_of(whole: Any) -> Iterator[Any]:
    if not isinstance(whole, Script):
        yield whole
        return
    for command in whole.commands:
        for routine in command.routines if isinstance(command, Invoke) else ():
            yield from parts_of(routine)


def with_parts(whole: P | Script[P], change: Callable[[P], Q]) -> Q | Script[Q]:
    """`change` meets the parts in the order of `parts_of`."""
    if not isinstance(whole, Script):
        return change(whole)

    def changed(command: Any) -> Any:
        if isinstance(command, Measure):
            return command
        return replace(command, routines=[with_parts(routine, change) for routine in command.routines])

    return Script(whole.signature, list(map(changed, whole.commands)), whole.outputs, whole.seen_as, whole.reason)


def one_graph(routine: Routine, purpose: str) -> Graph:
    if isinstance(routine, Script):
        raise UnsupportedError(f"{purpose} needs a model that is one graph, but {routine.reason}")
    return routine
