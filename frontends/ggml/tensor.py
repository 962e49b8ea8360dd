"""ggml's tensor: a view of memory that later operations may write to."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from foldwise.compiler import ir, ops
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir import Node, Shape
from foldwise.frontends.ggml.layout import Layout
from foldwise.frontends.ggml.types import block_of


class PerAxis(tuple[int, ...]):
    """`ne` or `nb`. As in ggml, it can be indexed past the tensor's rank, where the axes have size 1."""

    _beyond: int

    def __new__(cls, values: Iterable[int], beyond: int = 1) -> "PerAxis":
        self = super().__new__(cls, values)
        self._beyond = beyond
        return self

    def __getitem__(self, axis: Any) -> Any:
        return self._beyond if isinstance(axis, int) and axis >= len(self) else super().__getitem__(axis)


class Memory:
    """What a tensor shares with its views. A write replaces `value`, and leaves the nodes made so far as they were."""

    def __init__(self, value: Node) -> None:
        self.initial = self.value = value
        self.is_state = False  # not told by `initial`: a copy of a state starts from the state's node too
        self.writers: list[Tensor] = []
        self.format = ""
        """That of quantised memory. Its `value` is the decoded f32, and its layouts count decoded elements."""


@dataclass(frozen=True)
class Call:
    """How a tensor was made."""

    name: str
    function: Callable[..., "Tensor"]
    arguments: Mapping[str, Any]
    location: str

    @property
    def sources(self) -> list["Tensor"]:
        return [each for each in self.arguments.values() if isinstance(each, Tensor)]

    def repeat(self, substitute: Callable[["Tensor"], "Tensor"]) -> "Tensor":
        """The same call on other tensors."""
        items = self.arguments.items()
        return self.function(**{key: substitute(each) if isinstance(each, Tensor) else each for key, each in items})


class Tensor(ir.Tensor):
    """A tensor of any rank. `ne` is in ggml's order, fastest axis first, and `shape` is the reverse, NumPy's."""

    def __init__(self, node: Node, name: str = "") -> None:
        super().__init__(node)
        self.name = name
        self._memory = Memory(node)
        self._layout = Layout.dense(node.shape)
        self._read_from = node
        self._call: Call | None = None

    @property
    def node(self) -> Node:
        """The value now: a view shows what has been written to its memory since it was made."""
        if self._read_from is not self._memory.value:
            self._read_from = self._memory.value
            self._node = self._layout.read(self._read_from)
        return self._node

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ne(self) -> tuple[int, ...]:
        return PerAxis(reversed(self.shape))

    @property
    def nb(self) -> tuple[int, ...]:
        """Strides in bytes."""
        size, nbytes = block_of(self.type)
        beyond, *nb = (-(-stride // size) * nbytes for stride in self._layout.at_least(len(self.shape) + 1).strides)
        return PerAxis(reversed(nb), beyond)

    @property
    def type(self) -> str:
        return self._memory.format or self._node.dtype.name

    def updates(self) -> Mapping[Node, Node]:
        return state_updates([self])

    def __repr__(self) -> str:
        name = f"{self.name!r}, " if self.name else ""
        return f"Tensor({name}{self.type}, ne={self.ne}, shape={self.shape})"


def layout_of(a: Tensor) -> Layout:
    return a._layout


def root_of(a: Tensor) -> Node:
    """All that the memory of `a` now holds."""
    return a._memory.value


def call_of(a: Tensor) -> Call | None:
    """The call that made `a` from other tensors, unless it is a leaf."""
    return a._call if a._call and a._call.sources else None


def unwritten(leaf: Tensor) -> Tensor:
    """`leaf` in memory of its own, as it was before any write."""
    fresh = Tensor(leaf._memory.initial, leaf.name)
    fresh._memory.format = leaf._memory.format
    return persistent(fresh) if leaf._memory.is_state else fresh


def quantised(blocks: Node, type: str, name: str = "") -> Tensor:
    """The tensor whose rows are the rows of bytes `blocks`."""
    tensor = Tensor(ops.dequantize(blocks, type), name)
    tensor._memory.format = type
    return tensor


def persistent(leaf: Tensor) -> Tensor:
    """`leaf`, whose memory now outlives a call."""
    leaf._memory.is_state = True
    return leaf


def alias(a: Tensor, layout: Layout, node: Node) -> Tensor:
    """A view of the memory of `a`, which now shows `node`."""
    view = Tensor(node)
    view._memory, view._layout, view._read_from = a._memory, layout, root_of(a)
    return view


def rewritten(a: Tensor, root: Node) -> Tensor:
    """Replace all that the memory of `a` holds. Gives a view like `a`, as ggml's writes do."""
    if a._memory.format:
        raise UnsupportedError(f"writing to a quantised tensor is not supported, but found {a}")
    a._memory.value = root
    result = alias(a, a._layout, a.node)
    a._memory.writers.append(result)
    return result


def overwritten(a: Tensor, values: Node) -> Tensor:
    return rewritten(a, a._layout.write(root_of(a), values))


def state_updates(tensors: Iterable[Tensor]) -> dict[Node, Node]:
    """The last value written to each state that any of `tensors` depends on."""
    memories = (tensor._memory for tensor in _influences(tensors))
    return {each.initial: each.value for each in memories if each.is_state and each.writers}


def _influences(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """`tensors`, what they are computed from, and whatever was written to the memory of any of those."""
    seen: set[Tensor | Memory] = set()
    pending = list(tensors)
    while pending:
        if (each := pending.pop()) not in seen:
            yield each
            pending += each._call.sources if each._call else []
            pending += each._memory.writers if each._memory not in seen else []
            seen |= {each, each._memory}
