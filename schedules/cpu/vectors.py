"""A scope in which one loop has several consecutive values at once, one in each lane of a vector."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from tvm import tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.scope import Scope
from foldwise.compiler.codegen.terms import (
    Term,
    clamp,
    i64,
    in_any_lane,
    is_below,
    lanes_of,
    least,
    literal,
    select,
    spread,
    stored_type,
    vector_type,
)
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop
from foldwise.compiler.ir.sizes import divides, hint, is_open, limits, provably
from foldwise.compiler.kernels.expressions import Buffer, Expr, Guarded, Literal, Load, Reduction
from foldwise.schedules.cpu.machine import InstructionSet
from foldwise.schedules.cpu.math import VectorArithmetic, pick

_LONGEST_SHUFFLED_STRIDE = 4
_ACCUMULATORS = 4  # vectors, to hide the latency of an addition
_LONG_OPEN_LOOP = 2048  # what whole vectors leave of an open loop is done one by one


class VectorScope(Scope):
    """What does not depend on that loop, the `lane`, stays a scalar."""

    arithmetic: VectorArithmetic

    def __init__(self, function: Function, isa: InstructionSet) -> None:
        super().__init__(VectorArithmetic(function))
        self.isa = isa
        self._lane: Loop | None = None
        self.first_lane: Term = None
        self._width = 1
        self._mask: Term = None
        """The lanes in which the guards around the expression hold. The others must not touch memory."""

    def across(self, loop: Loop, first: Term | int, width: int) -> Self:
        """A nested scope in which `loop` has the `width` values from `first` on."""
        if width == 1:
            return self.at(loop, first)
        first = self.function.bind(i64(first), loop.name)
        scope = self.nested()
        scope._known[loop] = tirx.Ramp(first, i64(1), width)
        scope._lane, scope.first_lane, scope._width, scope._mask = loop, first, width, None
        return scope

    def at_vector(self, loop: Loop, number: Term, width: int) -> Self:
        """`across` that run of `width` values. The last may repeat some of the one before it."""
        first = number * width
        return self.across(loop, first if divides(width, loop.extent) else least(first, loop.extent - width), width)

    @contextmanager
    def in_vectors(self, loop: Loop, width: int) -> Iterator[Self]:
        width = min(width, limits(loop.extent)[0]) or 1
        with self.function.loop(-(-loop.extent // width), loop.name) as counter:
            yield self.at_vector(loop, counter, width)

    def prefetch(self, buffer: Buffer, position: Term, level: int = 2) -> None:
        """Into that level of the cache. The position may be outside the buffer."""
        address = tirx.address_of(self.function.read(buffer, position))
        self.function.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 4 - level, 1))

    def regrouping(self, name: str, size: int, dtype: DType = DType.f32) -> Buffer:
        """Elements on the stack, which are read in wider vectors than they are written in."""
        buffer = self.function.local(name, dtype, size)
        self.prefetch(buffer, i64(0))  # keeps it in memory: LLVM 22 can make invalid code of it in registers
        return buffer

    def fold_lanes(self, function: str, dtype: DType, vector: Term) -> Term:
        """Combine all lanes into one, by halves."""
        vector, lanes = self.function.bind(vector), lanes_of(vector)
        if lanes == 1:
            return vector
        half = 1 << (lanes - 1).bit_length() - 1
        low, high = (self.function.bind(pick([vector], each)) for each in (range(half), range(half, lanes)))
        if 2 * half > lanes:
            low, high = self.fold_lanes(function, dtype, low), self.fold_lanes(function, dtype, high)
        return self.fold_lanes(function, dtype, self.arithmetic.apply(function, dtype, low, high))

    def _lanes(self, expr: Expr) -> int:
        return self._width if self._lane in expr.loops else 1

    def _stride(self, position: Index) -> int | None:
        return position.stride(self._lane) if self._lane else 0

    def _in_first_lane(self, position: Index) -> Term:
        return self.at(self._lane, self.first_lane).index(position) if self._lane else self.index(position)

    def _address(self, position: Index) -> Term:
        if (stride := self._stride(position)) not in (None, 0):
            return tirx.Ramp(self._in_first_lane(position), i64(stride), self._width)
        return self.index(position) if stride is None else self._in_first_lane(position)

    def _read_stored(self, buffer: Buffer, position: Index) -> Term:
        stride, width, function = self._stride(position), self._width, self.function
        if self._mask is not None:
            if stride != 1:
                return function.read(buffer, clamp(self._address(position), buffer.size))
            address = tirx.address_of(function.read(buffer, self._in_first_lane(position)))
            unread = spread(tirx.const(0, stored_type(buffer.dtype)), width)
            loaded = vector_type(stored_type(buffer.dtype), width)
            return tirx.call_llvm_intrin(loaded, "llvm.masked.load", address, self._mask, unread)
        if stride is None or stride in (0, 1) or _is_long(stride):
            return function.read(buffer, self._address(position))
        places = range(0, width * stride, stride)
        run = tirx.Ramp(self._in_first_lane(position) + min(places), i64(1), max(places) - min(places) + 1)
        return pick([function.read(buffer, run)], [place - min(places) for place in places])

    def _choose(self, guard: Guarded) -> Term:
        if self._lane not in guard.index.loops:
            return super()._choose(guard)
        holds = self.function.bind(spread(is_below(self._address(guard.index), guard.extent), self._width))
        return select(holds, self._masked(holds, guard.args[0]), self._masked(tirx.Not(holds), guard.args[1]))

    def _masked(self, mask: Term, expr: Expr) -> Term:
        scope = self.nested()
        scope._mask = self.function.bind(mask if self._mask is None else tirx.And(self._mask, mask))
        # A load that is not masked is clamped, which needs an element to land on.
        is_safe = isinstance(expr, Load) and (self._stride(expr.index) == 1 or provably(expr.buffer.size > 0))
        if is_safe or isinstance(expr, Literal):
            return scope.value(expr)
        result = self.function.variable(spread(literal(0, expr.dtype), self._width))
        with self.function.when(in_any_lane(scope._mask)):
            result.set(scope.value(expr))
        return self.function.bind(result.get())

    def _reduce(self, reduction: Reduction) -> Term:
        """One that is the same in every lane has the lanes to itself."""
        lane = None if self._lanes(reduction) > 1 else best_lane(reduction.over, reduction.args[0], self.isa.lanes)
        if lane is None:
            return super()._reduce(reduction)
        others = [loop for loop in reduction.over if loop != lane]
        is_long = provably(lane.extent >= 8 * self.isa.lanes) or hint(lane.extent) >= _LONG_OPEN_LOOP
        width = self.isa.lanes * (_ACCUMULATORS if is_long else 1)
        width = width if is_open(lane.extent) else min(width, lane.extent)
        chunks, tail = divmod(lane.extent, width)

        def part(start: int, count: int, width: int) -> Term:
            chunk, inner = Loop(f"{lane.name}_chunk", count), Loop(f"{lane.name}_lane", width)
            element = reduction.args[0].substitute({lane: chunk.index * width + inner.index + start})
            totals = self.across(inner, 0, width).accumulate(
                replace(reduction, args=(element,)), [*others, chunk], width
            )
            return self.fold_lanes(reduction.function, reduction.dtype, totals)

        total = part(0, chunks, width)
        if tail == 0:
            return total
        rest = part(chunks * width, tail, 1) if is_open(tail) else part(chunks * width, 1, tail)
        return self.arithmetic.apply(reduction.function, reduction.dtype, total, rest)


def best_lane(loops: Sequence[Loop], value: Expr, lanes: int) -> Loop | None:
    return min([*reversed(loops), None], key=lambda lane: cost(value, lane, lanes))


def cost(value: Expr, lane: Loop | None, lanes: int) -> float:
    """About how many instructions compute `value` in all iterations of the loops that it depends on."""
    total = 0.0
    seen: set[Expr] = set()
    pending = [value]
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Reduction) and lane not in expr.loops:
            total += min(cost(expr.args[0], each, lanes) for each in (*expr.over, None))
            total += 8 * _iterations(expr.loops)
            continue
        pending += expr.args
        index = expr.index if isinstance(expr, Load) else None
        total += _iterations(expr.loops) * cost_per_element(index, lane if lane in expr.loops else None, lanes)
    return total


def cost_per_element(index: Index | None, lane: Loop | None, lanes: int) -> float:
    """Of one operation; `index` is where it touches memory, if it does."""
    if lane is None:
        return 1.0
    stride = 1 if index is None else index.stride(lane)
    if stride is None or _is_long(stride):
        return 4.0 if stride is None else 2.0
    return (1 if stride in (0, 1) else 2 * abs(stride)) / min(hint(lane.extent), lanes)


def _is_long(stride: int) -> bool:
    return is_open(stride) or abs(stride) > _LONGEST_SHUFFLED_STRIDE


def _iterations(loops: frozenset[Loop]) -> int:
    return math.prod(hint(loop.extent) for loop in loops)
