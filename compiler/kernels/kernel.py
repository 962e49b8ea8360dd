"""A kernel: one pass over memory that computes one tensor."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from foldwise.compiler.ir import DType, Graph, Node, Op, Shape
from foldwise.compiler.ir.index import Index, Loop, ravel
from foldwise.compiler.ir.node import sizes_in
from foldwise.compiler.ir.sizes import Symbol, in_order, is_open, smaller, symbols_of
from foldwise.compiler.kernels.expressions import Anchored, Buffer, Expr, Guarded, Load, Lookup, Reduction, to_text
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.ops import Attention, Conv, Matmul


@dataclass(frozen=True)
class QuantisedMatrices:
    """A `[batch, depth, columns]` operand whose columns are rows of the constant `[matrices, columns, row_bytes]`."""

    format: str
    blocks: Buffer
    matrix: Index
    """The one that each value of `Loop("batch", ...)` has."""


@dataclass(frozen=True)
class Operand:
    """A tensor of `shape` whose element at the row-major position `loop` is `value`."""

    shape: Shape
    loop: Loop
    value: Expr
    quantised: QuantisedMatrices | None = None
    """What `value` decodes, for a schedule that can do better than one element at a time."""

    def at(self, *index: Index) -> Expr:
        return self.value.substitute({self.loop: ravel(index, self.shape)})

    @property
    def whole_buffer(self) -> Buffer | None:
        """The buffer that holds exactly this tensor, row-major, if there is one."""
        value = self.value
        is_whole = isinstance(value, Load) and value.index == self.loop.index and value.buffer.size == self.loop.extent
        return value.buffer if isinstance(value, Load) and is_whole else None

    @property
    def constant(self) -> Buffer | None:
        """The same, if its values are known at compile time: a schedule may then ask for them in any packing."""
        buffer = self.whole_buffer
        return buffer if buffer and buffer.is_constant else None


@dataclass(frozen=True)
class Kernel:
    """`result[position] = value`, for each iteration of `loop`.

    With an `anchor`, an op that needs a schedule of its own, the loop runs over that op's result, of `shape`, and
    `value` is its epilogue. A kernel says nothing of the graph it came from, so equal kernels compile once.
    """

    loop: Loop
    value: Expr
    result: Buffer
    position: Index
    anchor: Op | None = None
    operands: tuple[Operand, ...] = ()
    shape: Shape = ()
    in_place: bool = False
    """`result` already holds the first operand."""
    spares_memory: bool = False
    """Its weights must not be packed into many times their size."""

    @property
    def anchor_dtype(self) -> DType:
        return next(expr.dtype for expr in self.value.walk() if isinstance(expr, Anchored))

    @property
    def store(self) -> Store:
        return Store(self.result, self.position, self.value)

    def finish(self, element: Expr, *index: Index) -> Store:
        """The epilogue, given the `element` of the anchor's result at `index`."""
        store = self.store.substitute({self.loop: ravel(index, self.shape)})
        return replace(store, value=store.value.transform(lambda expr: element if isinstance(expr, Anchored) else expr))

    def transform(self, change: Callable[[Expr], Expr]) -> "Kernel":
        operands = tuple(replace(operand, value=operand.value.transform(change)) for operand in self.operands)
        return replace(self, value=self.value.transform(change), operands=operands)

    @property
    def reads(self) -> list[Buffer]:
        loaded = [load.buffer for value in self._values for load in value.loads()]
        quantised = [operand.quantised.blocks for operand in self.operands if operand.quantised]
        return list(dict.fromkeys(loaded + quantised + self.lookups))

    @property
    def lookups(self) -> list[Buffer]:
        """The buffers that hold indices."""
        sources = [digit.source for value in self._values for index in value.indices() for digit in index.digits()]
        return [source.buffer for source in sources if isinstance(source, Lookup)]

    @property
    def _values(self) -> list[Expr]:
        return [*(operand.value for operand in self.operands), self.value]

    @property
    def flops(self) -> int:
        match self.anchor, [operand.shape for operand in self.operands]:
            case Matmul() | Conv(), [_, (_, depth, _)]:
                return 2 * self.loop.extent * depth
            case Attention(), [(batch, rows, depth), _, (_, length, width), *_]:
                return 2 * batch * rows * length * (depth + width)
        return 0

    @property
    def bytes_moved(self) -> int:
        """Each buffer counts once, and for no more elements than the loops that read it have iterations."""
        touched = dict.fromkeys(self.reads, 0)
        for value in (*(operand.value for operand in self.operands[self.in_place :]), self.value):
            for index in value.indices():
                for source in (digit.source for digit in index.digits() if isinstance(digit.source, Lookup)):
                    touched[source.buffer] += count_values(source.position)
            for load in value.loads():
                touched[load.buffer] += count_values(load.index)
        written = self.operands[-1].loop.extent if self.in_place else self.loop.extent
        read = sum(smaller(count, buffer.size) * buffer.dtype.itemsize for buffer, count in touched.items())
        return read + written * self.result.dtype.itemsize

    def lines(self) -> Iterator[str]:
        for number, operand in enumerate(self.operands):
            *shared, value = to_text(operand.value, f"t{number}_")
            yield from shared
            yield f"operand{number} {list(operand.shape)} = {value} for {operand.loop} < {operand.loop.extent}"
            if each := operand.quantised:
                yield f"operand{number} is matrix {each.matrix} of the {each.format} blocks {each.blocks.name}"
        if self.anchor:
            yield (
                f"anchor {list(self.shape)} = {self.anchor!r}"
                + " in place" * self.in_place
                + ", sparing memory" * self.spares_memory
            )
        *shared, value = to_text(self.value)
        yield from shared
        yield f"{self.result.name}[{self.position}] = {value} for {self.loop} < {self.loop.extent}"

    @property
    def fingerprint(self) -> str:
        return "\n".join([*map(repr, (self.result, *self.reads, *self.symbols)), *self.lines()])

    @cached_property
    def symbols(self) -> list[Symbol]:
        """The open sizes that it depends on."""
        sizes = [self.loop.extent, *self.shape, *(buffer.size for buffer in (self.result, *self.reads))]
        sizes += [size for operand in self.operands for size in operand.shape]
        sizes += sizes_in(tuple(self.anchor.attributes.values())) if self.anchor else ()
        for expr in (each for value in self._values for each in value.walk()):
            sizes += [expr.extent] if isinstance(expr, Guarded) else []
            sizes += [loop.extent for loop in expr.over] if isinstance(expr, Reduction) else []
        for index in (self.position, *(index for value in self._values for index in value.indices())):
            sizes += index.sizes()
        return in_order(symbol for size in sizes if is_open(size) for symbol in symbols_of(size))


def count_values(index: Index) -> int:
    """At most how many values `index` takes."""
    return math.prod(digit.extent for digit in set(index.digits()) if isinstance(digit.source, Loop))


@dataclass(frozen=True)
class Layout:
    """A tensor's element at the row-major position `loop` is stored at `position`."""

    loop: Loop
    position: Index

    def locate(self, position: Index) -> Index:
        return self.position.substitute({self.loop: position})


@dataclass(frozen=True)
class Rounds:
    """A loop around a run of steps. It has at least one round."""

    counter: Node
    """Two i64, which a step sets before the loop: the number of the round, which the runner counts up, and `count`."""
    number: Symbol
    """The open size by which kernels know the round."""
    count: int


@dataclass(frozen=True)
class Step:
    """A kernel in its place in a graph."""

    kernel: Kernel
    root: Node
    """The node that it stores. In a loop it may store only one row."""
    nodes: tuple[Node, ...]
    """The nodes that it computes, in order. Views are not among them: they are only its indices."""
    arguments: dict[Buffer, Node]
    anchor_layout: Layout | None = None
    """The layout in which the anchor yields `root`."""
    within: tuple[Rounds, ...] = ()
    """The loops that repeat it, outermost first. No two end at the same step."""

    @property
    def name(self) -> str:
        names = list(dict.fromkeys(node.op.mnemonic for node in self.nodes))
        return f"{'+'.join(names[:6])}{'+...' * (len(names) > 6)} {self.root.type}"


@dataclass(frozen=True)
class Program:
    """A graph as kernels, in the order in which they run."""

    graph: Graph
    steps: Sequence[Step]
    outputs: dict[str, Node]
    """For each output that is not empty, the root that is stored in it."""
    updates: dict[Node, Node]
    """For each state, the root that holds its next value."""
    checks: Sequence[Node] = ()
    """The graph's `checked` nodes."""
    findings: Node | None = None
    """The root that holds the `Checked.furthest` of each. No step before its own writes to a state."""

    def sparing_memory(self) -> "Program":
        def sparing(kernel: Kernel) -> Kernel:
            return replace(kernel, spares_memory=isinstance(kernel.anchor, Conv))

        return replace(self, steps=[replace(step, kernel=sparing(step.kernel)) for step in self.steps])
