"""A model, or the body of a branch or a loop, once its nodes are imported."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from foldwise.compiler.ir import DType, Graph, Input, Node, Shape, Signature, TensorType, reachable
from foldwise.compiler.ir.binding import bound_op
from foldwise.compiler.ir.script import SIZES, Routine
from foldwise.compiler.ir.sizes import Dim, Symbol, substitute, symbols_of
from foldwise.compiler.location import located
from foldwise.compiler.passes.cutting import cut
from foldwise.frontends.onnx.deciding import Decider, EveryCall
from foldwise.frontends.onnx.rounding import round_once


@dataclass(frozen=True)
class Imported:
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    decider: Decider
    seen_as: Mapping[str, str] = field(default_factory=dict)

    def routine(self, margins: Sequence[int] = ()) -> Routine:
        """It is one graph unless something must be measured or decided on the way."""
        decider, types = self.decider, {name: x.type for name, x in self.inputs.items()}
        rounded = round_once([*self.outputs.values(), *(x for each in decider.events for x in each.operands.values())])
        outputs = {name: rounded[y] for name, y in self.outputs.items()}
        results, margins = {name: y.type for name, y in outputs.items()}, (*decider.margins, *margins)
        signature = Signature(types, results, {}, dict(decider.positions), tuple(dict.fromkeys(margins)))
        if not (decider.events or self.seen_as):
            return Graph(outputs, list(self.inputs.values()), signature=signature)
        events = [replace(each, operands={n: rounded[x] for n, x in each.operands.items()}) for each in decider.events]
        counts = decider.counts if isinstance(decider, EveryCall) else ()
        script = cut(signature, list(self.inputs.values()), outputs, events, counts)
        return replace(script, seen_as=self.seen_as, reason=script.reason or "it takes or gives numbers of few bits")


class Enclosure:
    """What a body takes from the routine around it. The body learns its own lessons, so it has its own sizes."""

    def __init__(self, outer: EveryCall, sizes: dict[str, int]) -> None:
        self._outer, self.decider = outer, EveryCall(sizes, outer.depth + 1)
        outer.has_enclosed = True
        self.inputs: dict[str, Node] = {}
        self.operands: dict[str, Node] = {}
        """The outer value of each input that `capture` has made."""
        self._sizes: dict[Symbol, int] = {}
        self._nodes: dict[Node, Node] = {}

    def size(self, outer: int) -> int:
        self._sizes |= {each: self.decider.adopt(each, self._outer) for each in sorted(symbols_of(outer), key=str)}
        return substitute(outer, self._sizes)

    def declare(self, name: str, dtype: DType, shape: Shape) -> Node:
        self.inputs[name] = Input(name, TensorType(dtype, shape))()
        return self.inputs[name]

    def capture(self, outer: Node) -> Node:
        """Data becomes an input. Weights stay weights, and sizes stay sizes."""
        if outer not in self._nodes and self._outer.sources(outer):
            self._outer.check_is_not_traced(outer)
            self.operands[name := f"outer{self._outer.number_of(outer)}"] = outer
            known = self.inputs.get(name)
            self._nodes[outer] = known or self.declare(name, outer.dtype, tuple(map(self.size, outer.shape)))
        for node in reachable([outer], until=self._nodes) if outer.is_open else ():
            if node.is_open and node not in self._nodes:
                for size in (*node.shape, *node.op.open_sizes):
                    self.size(size)
                with located(node.loc):
                    self._nodes[node] = bound_op(node.op, self._sizes)(*(self._nodes.get(x, x) for x in node.operands))
        return self._nodes.get(outer, outer)

    def outer_size(self, inner: int) -> int | None:
        """The same size outside, unless it depends on one that only the body knows."""
        outer = {x.symbol: symbol.size for symbol, x in self._sizes.items() if isinstance(x, Dim) and x.symbol}
        return substitute(inner, outer) if symbols_of(inner) <= outer.keys() else None

    def close(self, outputs: Mapping[str, Node], margins: Sequence[int]) -> "Body":
        if self._sizes:
            self.declare(SIZES, DType.i64, (len(self._sizes),))
            self.decider.positions[SIZES] = tuple(self._sizes.values())
        routine = Imported(self.inputs, outputs, self.decider).routine(margins)
        sizes = tuple(symbol.size for symbol in self._sizes)
        return Body(routine, self.operands, sizes, self.outer_size, self.decider.counts)


@dataclass(frozen=True)
class Body:
    routine: Routine
    operands: Mapping[str, Node]
    sizes: Shape
    outer_size: Callable[[int], int | None]
    counts: set[Symbol]

    def may_be_empty(self, size: int) -> bool:
        return substitute(size, dict.fromkeys(self.counts, 0)) == 0
