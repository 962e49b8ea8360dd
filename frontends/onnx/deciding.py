"""How an import learns the values that decide a shape or a branch: from one call, or as sizes that every call gives."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ArgumentError, UnsupportedError
from foldwise.compiler.ir import Array, Graph, Input, Node, Placeholder, Shape, reachable
from foldwise.compiler.ir.signature import RANDOM_KEYS
from foldwise.compiler.ir.sizes import LARGEST_SIZE, USUAL_HINT, OpenSizeError, Symbol, limits, provably, symbols_of
from foldwise.compiler.ir.template import Probe
from foldwise.compiler.location import current_location
from foldwise.compiler.ops.recurrence import Traced, VariesByStep
from foldwise.compiler.passes.cutting import Event
from foldwise.compiler.passes.loops import unrolled
from foldwise.compiler.passes.rewrite import identity_of, without_reshapes
from foldwise.compiler.passes.views import base_of
from foldwise.compiler.runtime.arguments import conform
from foldwise.frontends.onnx.size_arithmetic import work_out

_MOST_SIZES = 64  # in one tensor
_MOST_PROBES = 256


class NeedsCall(ArgumentError):
    """The graph depends on values that only a call has."""


class Decider(ABC):
    """That of a model, or of the body of a branch or a loop."""

    def __init__(self) -> None:
        self.margins: list[int] = []
        self.events: list[Event] = []
        self.positions: dict[str, Shape] = {}
        self._sources: dict[Node, frozenset[Node]] = {}

    @abstractmethod
    def value(self, node: Node, usual: int | None) -> Array:
        """As `Context.value`."""

    @abstractmethod
    def count(self, node: Node, most: int) -> int:
        """An integer scalar as a size, for which 0 is nothing unusual."""

    def is_measured(self, size: int) -> bool:
        return False

    def is_from_values(self, size: int) -> bool:
        """Whether it is measured, or an input's elements give it."""
        given = {symbol for sizes in self.positions.values() for each in sizes for symbol in symbols_of(each)}
        return self.is_measured(size) or not given.isdisjoint(symbols_of(size))

    def first_like(self, node: Node) -> Node:
        """It, or an earlier node that computes the same. Exporters repeat a `NonZero` for each use of one mask."""
        return node

    def sources(self, node: Node) -> frozenset[Node]:
        """The inputs, and the other values of a call, that it is computed from."""
        for each in reachable([node], until=self._sources):
            if each not in self._sources:
                inherited = {self._sources[x] for x in each.operands} - {frozenset()}
                merged = inherited.pop() if len(inherited) == 1 else frozenset().union(*inherited)
                self._sources[each] = frozenset([each]) if isinstance(each.op, Placeholder) else merged
        return self._sources[node]

    def check_is_not_traced(self, node: Node) -> None:
        if any(isinstance(each.op, Traced) for each in self.sources(node)):
            raise VariesByStep("a value is needed here, but it differs from one step of a loop to the next")

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails, nothing is measured or assumed on its account."""
        margins, events = len(self.margins), len(self.events)
        try:
            yield
        except Exception:
            del self.margins[margins:], self.events[events:]
            raise


class OneCall(Decider):
    """It reads small inputs, and compiles and runs a probe for whatever else is needed."""

    def __init__(self, arrays: Mapping[str, Array], probe: Probe) -> None:
        super().__init__()
        self._arrays, self._probe = arrays, probe
        self._probed: dict[Node, Array] = {}
        self.read: set[str] = set()
        """The inputs whose values it has built in."""

    def value(self, node: Node, usual: int | None) -> Array:
        self.check_is_not_traced(node)
        if all(map(_is_small_input, self.sources(node))):
            return work_out(unrolled([node])[node], {each: self._read(each) for each in self.sources(node)})
        if node not in self._probed:
            if len(self._probed) == _MOST_PROBES:
                raise UnsupportedError(f"the model can be built only value by value, and needs over {_MOST_PROBES}")
            self._probed[node] = self._probe(Graph({"value": node})).reshape(node.shape)
        return self._probed[node]

    def count(self, node: Node, most: int) -> int:
        return int(self.value(node, None))

    def _read(self, source: Node) -> Array:
        self.read.add(name := cast(Input, source.op).name)
        return conform(name, np.asarray(self._arrays[name]), source.type).reshape(source.shape).copy()


class EveryCall(Decider):
    """An integer that depends on data becomes a size. So it is taken not to be negative."""

    def __init__(self, sizes: dict[str, int], depth: int = 0) -> None:
        """`sizes` are what earlier imports have learnt, by name. A body's own start with a ^ for each level."""
        super().__init__()
        self.sizes, self.depth = sizes, depth
        self.counts: set[Symbol] = set()
        """The sizes for which 0 is nothing unusual."""
        self.has_enclosed = False
        self._measured: set[Symbol] = set()
        self._names: dict[str, int] = {}
        self._results = itertools.count()
        self._numbers: dict[Node, int] = {}
        self._firsts: dict[int, Node] = {}
        self._structures: dict[object, int] = {}
        self._measures: dict[int, Event] = {}

    def value(self, node: Node, usual: int | None) -> Array:
        self.check_is_not_traced(node)
        sources = self.sources(node)
        if sources and usual is None:
            named = min(sources, key=lambda each: each.serial).op
            raise NeedsCall(
                f"the graph depends on the values of {named.keyword} {cast(Placeholder, named).name!r}, "
                "so it can be built only at a call",
                hint="make that input an initialiser" if all(map(_is_small_input, sources)) else None,
            )
        try:
            if all(_is_small_input(each) and each.dtype.is_integer for each in sources):
                with self.attempt():
                    return work_out(unrolled([node])[node], {x: self._positions(x, usual or 0) for x in sources})
        except OpenSizeError as error:
            if usual is None or error.margin is not None:
                raise
        return work_out(node, {each: self._measure(each, usual or USUAL_HINT) for each in self._to_measure(node)})

    def count(self, node: Node, most: int) -> int:
        self.check_is_not_traced(node)
        if not (self.sources(node) or node.is_open):
            return int(work_out(node, {}))
        size: int = self._measure(node, USUAL_HINT, min(limits(most)[1], LARGEST_SIZE)).item()
        self.counts |= symbols_of(size) & self._measured
        return size

    def is_measured(self, size: int) -> bool:
        return not self._measured.isdisjoint(symbols_of(size))

    def first_like(self, node: Node) -> Node:
        return self._firsts.setdefault(self.number_of(node), node)

    def new_size(self, usual: int = USUAL_HINT, most: int = LARGEST_SIZE) -> int:
        """It is named after the node at hand, so that the next import finds what was learnt of it."""
        label = "^" * self.depth + (current_location().partition(":")[2] or "data")
        self._names[label] = self._names.get(label, 0) + 1
        symbol = Symbol(f"{label}#{self._names[label]}", 0, most, min(usual, most))
        size = self.sizes.setdefault(symbol.name, symbol.size)
        self._measured |= {each for each in symbols_of(size) if each.name.startswith(symbol.name)}
        return size

    def new_name(self) -> str:
        """For a value that a branch or a loop gives."""
        return f"result{next(self._results)}"

    def adopt(self, symbol: Symbol, outer: "EveryCall") -> int:
        """A size of the routine around this one."""
        size = self.sizes.setdefault(symbol.name, symbol.size)
        self._measured |= symbols_of(size) if outer.is_measured(symbol.size) else set()
        self.counts |= symbols_of(size) if symbol in outer.counts else set()
        return size

    @contextmanager
    def attempt(self) -> Iterator[None]:
        positions = dict(self.positions)
        try:
            with super().attempt():
                yield
        except Exception:
            kept = set(map(id, self.events))
            self.positions, self._measures = positions, {n: e for n, e in self._measures.items() if id(e) in kept}
            raise

    def _positions(self, source: Node, usual: int) -> Array:
        """An input needs no graph to be measured."""
        name = cast(Input, source.op).name
        symbols = (Symbol(f"{'^' * self.depth}{name}[{number}]", usual=usual) for number in range(source.size))
        self.positions[name] = sizes = tuple(self.sizes.setdefault(each.name, each.size) for each in symbols)
        return _as_array(sizes, source)

    def _measure(self, node: Node, usual: int, most: int = LARGEST_SIZE) -> Array:
        if not (node.dtype.is_integer and _is_small(node)):
            raise NeedsCall(f"the values of {node.type} are needed here, so the graph can be built only at a call")
        if isinstance((bare := without_reshapes(node)).op, Input):
            return self._positions(bare, usual).reshape(node.shape)
        if (number := self.number_of(bare)) not in self._measures:
            sizes = tuple(self.new_size(usual, most) for _ in range(node.size))
            self._measures[number] = Event({"": bare}, [sizes], current_location())
            self.events.append(self._measures[number])
        return _as_array(self._measures[number].sizes[0], node)

    def number_of(self, node: Node) -> int:
        """Equal for nodes that compute the same."""
        for each in reachable([node], until=self._numbers):
            if each not in self._numbers:
                structure = identity_of(each), *(self._numbers[x] for x in each.operands)
                self._numbers[each] = self._structures.setdefault(structure, len(self._structures))
        return self._numbers[node]

    def _to_measure(self, node: Node) -> list[Node]:
        """Beneath the arithmetic that sizes can follow, so that `n` and `2 * n` stay related."""
        found, pending, seen = [], [node], set[Node]()
        while pending:
            if (each := pending.pop()) not in seen and (self.sources(each) or not _can_be_worked_out(each)):
                seen.add(each)
                if _keeps_sizes(each):
                    pending += each.operands
                else:
                    found.append(each)
        return found


def _can_be_worked_out(node: Node) -> bool:
    try:
        work_out(node, {})
    except OpenSizeError:
        return False
    return True


def _keeps_sizes(node: Node) -> bool:
    if not all(_is_small(x) and not x.dtype.is_float for x in (node, *node.operands)):
        return False
    match node:
        case Node(
            ops.Reshape() | ops.Broadcast() | ops.Transpose() | ops.Concat() | ops.Map("add" | "sub" | "mul" | "neg")
        ):
            return True
        case Node(ops.Slice()):
            return _keeps_sizes(base_of(node))
        case Node(ops.Cast(dtype), [x]):
            return dtype.itemsize >= 4 and x.dtype.is_integer
        case Node(ops.Map("select"), [condition, _, _]):  # as PyTorch writes an expand's -1
            return condition.op == ops.Map("eq") and _keeps_sizes(condition)
        case Node(ops.Map("eq"), [a, b]):
            return a.dtype.is_integer and not (base_of(b).operands and base_of(b).is_open)
    return False


def _is_small(node: Node) -> bool:
    return not node.type.is_open and provably(node.size <= _MOST_SIZES)


def _is_small_input(node: Node) -> bool:
    return isinstance(node.op, Input) and node.op.name != RANDOM_KEYS and node.rank <= 1 and _is_small(node)


def _as_array(sizes: Shape, like: Node) -> Array:
    return np.array(sizes, object).reshape(like.shape)
