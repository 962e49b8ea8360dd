"""Exact products of bytes at the speed of x86's `pmaddubsw`, which saturates if two activations add up to over 256.

Nearly all of a layer's activations lie close to its zero point. So each is split in two: a part that is small enough,
and an excess that is nearly always 0. A tile multiplies the first, and then the few words that have any excess.
Small weights, as many quantisers write, cannot saturate it, and then nothing is an excess. With yet smaller ones a
run of steps adds up in 16 bits, which saves most of the multiplications that widen the sums.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar

from tvm import tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.terms import Term, bits_as, convert, differs, i64, in_any_lane, least, lift, like, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat, split_at_digits
from foldwise.compiler.ir.sizes import hint
from foldwise.compiler.kernels.expressions import Buffer, Call, Expr, Literal, call, cast, load
from foldwise.compiler.kernels.kernel import Operand
from foldwise.compiler.kernels.packing import RUN_WORDS, SafeWords
from foldwise.schedules.cpu.math import intrinsic, pick
from foldwise.schedules.cpu.multipliers import Multiplier, Vectors
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.cpu.words import instruction, pinned, viewed, with_signs

MOST_DEPTH = 2**15  # a tile lists its steps on the stack
_ROOM_BELOW_ZERO = 64
_GREATEST_EXCESS = 127


class SmallBytes(Multiplier):
    steps, spare_registers = 4, 3

    def add(self, scope: VectorScope, totals: Vectors, rows: Vectors, columns: Term) -> Vectors:
        pairs = instruction("multiply_bytes", "int16", viewed(rows[0], "int8"), viewed(columns, "int8"))
        return [pinned(scope, totals[0] + instruction("multiply_halves", "int32", pairs, like(pairs, 1)))]


class ShortRuns(Multiplier):
    """Each word of a total is two sums of 16 bits."""

    steps = 4

    def add(self, scope: VectorScope, totals: Vectors, rows: Vectors, columns: Term) -> Vectors:
        pairs = instruction("multiply_bytes", "int16", viewed(rows[0], "int8"), viewed(columns, "int8"))
        return [pinned(scope, viewed(viewed(totals[0], "int16") + pairs, "int32"))]

    @staticmethod
    def widened(total: Term) -> Term:
        halves = viewed(total, "int16")
        return instruction("multiply_halves", "int32", halves, like(halves, 1))


SHORT_RUNS = ShortRuns(DType.u8, DType.i8)


class _SignedBytes(SmallBytes):
    """The weights hand their signs to the activations, which must not be -128."""

    def add(self, scope: VectorScope, totals: Vectors, rows: Vectors, columns: Term) -> Vectors:
        sizes, signed = (with_signs(viewed(x, "int8"), viewed(columns, "int8")) for x in (columns, rows[0]))
        return super().add(scope, totals, [sizes], signed)


@dataclass(frozen=True)
class Steps:
    """Some steps of a product's depth."""

    numbers: Buffer
    count: Term

    def each(self, function: Function) -> Iterator[Term]:
        with function.loop(self.count, "further") as place:
            yield function.bind(convert(function.read(self.numbers, place), "int64"), is_data=True)


@dataclass(frozen=True)
class Excess:
    """What a product's left operand leaves out, at the same positions."""

    buffer: Buffer
    is_needed: Expr
    multiplier: ClassVar[Multiplier] = _SignedBytes(DType.i8, DType.i8)

    def find(self, scope: VectorScope, starts: Sequence[Term], depth: Loop, offset: Index) -> Steps:
        """The steps at which any of the rows that have those `starts` has some."""
        function, lanes = scope.function, scope.isa.lanes
        *outer, inner = loops = split_at_digits(depth, offset.digits())
        offset, count = offset.substitute({depth: flat(loops)}), function.variable(i64(0))
        flags, found = function.local("flags", DType.i32, lanes), function.local("found", DType.i32, depth.extent)
        with (
            function.when(differs(scope.nested().value(self.is_needed), 0)),
            scope.over(*outer) as scope,
            function.loop(-(-inner.extent // lanes), "run") as run,
        ):
            scope = scope.at(inner, run * lanes)
            places = (tirx.Ramp(start + scope.index(offset), i64(1), 4 * lanes) for start in starts)
            words = function.bind(
                viewed(reduce(tirx.bitwise_or, (function.read(self.buffer, x) for x in places)), "int32")
            )
            with function.when(in_any_lane(differs(words, 0))):
                function.write(flags, tirx.Ramp(i64(0), i64(1), lanes), words)
                with function.loop(least(lanes, lift(inner.extent) - run * lanes), "lane") as lane:
                    function.write(found, count.get(), convert(scope.index(flat(loops)) + lane, "int32"))
                    count.set(count.get() + convert(differs(function.read(flags, lane), 0), "int64"))
        return Steps(found, function.bind(count.get(), is_data=True))


def judge(plan: CpuPlan, weights: Operand, channels: int) -> tuple[Expr, Expr | None]:
    """Whether the weights may saturate a product, and whether they allow `SHORT_RUNS`, if any could."""
    if not weights.constant:
        return Literal(DType.bool, True), None
    words = load(plan.packed(weights.constant, SafeWords(channels), DType.u8, 1), Index())
    has_none, has_runs = (Call(DType.bool, "eq", args=(words, Literal(DType.u8, n))) for n in (0, RUN_WORDS))
    return has_none, has_runs if channels % (4 * RUN_WORDS) == 0 else None


def floor_under(zero: Expr, is_needed: Expr) -> Expr:
    """What is taken off u8 activations with that zero point, so that those around it are small."""
    nothing, lowered = Literal(DType.i32, 0), call("sub", zero, Literal(DType.i32, _ROOM_BELOW_ZERO))
    if isinstance(zero, Literal) and zero.value <= _ROOM_BELOW_ZERO:
        return nothing
    return call(
        "select", is_needed, call("min", call("max", lowered, nothing), Literal(DType.i32, _GREATEST_EXCESS)), nothing
    )


def split(plan: CpuPlan, operand: Operand, floor: Expr, is_needed: Expr) -> tuple[Operand, Excess]:
    """Two parts whose sum is `operand - floor`. It must fill a vector."""
    loop, width = operand.loop, 4 * plan.isa.lanes
    small, excess = plan.workspace(DType.u8, loop.extent), plan.workspace(DType.i8, loop.extent + width)
    with plan.phase(plan.workers_for(hint(loop.extent) / 8)) as (scope, team):
        function, bind = scope.function, scope.function.bind
        lowest, splits = bind(spread(scope.value(cast(floor, DType.u8)), width)), scope.value(is_needed)
        with team.loops(function, [-(-loop.extent // width)]) as (number,):
            scope = scope.at_vector(loop, number, width)
            x = bind(spread(scope.value(operand.value), width))
            with function.when(differs(splits, 0)):
                above, below = bind(intrinsic("usub.sat", x, lowest)), intrinsic("usub.sat", lowest, x)
                left_by_neighbour = tirx.bitwise_not(pick([above], [lane ^ 1 for lane in range(width)]))
                kept = bind(tirx.min(above, tirx.max(left_by_neighbour, like(x, 128))))
                scope.write(small, loop.index, kept)
                scope.write(excess, loop.index, bits_as(above - kept, "int8") - bits_as(below, "int8"))
            with function.otherwise():
                scope.write(small, loop.index, x)
    return replace(operand, value=load(small, loop.index)), Excess(excess, is_needed)
