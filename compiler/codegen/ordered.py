"""Ops that go along an axis in order: scan, scatter and argsort. A target chooses how the lines are shared out."""

import math
from dataclasses import dataclass

from tvm import tirx

from foldwise.compiler.codegen.scope import Scope
from foldwise.compiler.codegen.terms import Term, i64, is_nan, least, lift, literal, select, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.ir.sizes import is_open
from foldwise.compiler.kernels.expressions import Buffer, Expr, Reduction, call, cast, load
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.ops import Argsort, Scan, Scatter, Suppress, TopK, identity

AlongAxis = Scan | Scatter | Argsort | TopK | Suppress


@dataclass(frozen=True)
class Lines:
    """A kernel's tensors as `[before, axis, after]`. Each value of `before` and `after` is an independent line."""

    kernel: Kernel
    op: AlongAxis

    @staticmethod
    def of(kernel: Kernel) -> "Lines":
        assert isinstance(kernel.anchor, AlongAxis)
        return Lines(kernel, kernel.anchor)

    @property
    def before(self) -> Loop:
        return Loop("before", math.prod(self.kernel.shape[: self.op.axis]))

    @property
    def after(self) -> Loop:
        return Loop("after", math.prod(self.kernel.shape[self.op.axis + 1 :]))

    def along(self, operand: int, name: str = "along") -> Loop:
        return Loop(name, self.kernel.operands[operand].shape[self.op.axis])

    def element(self, operand: int, along: Loop) -> Expr:
        source = self.kernel.operands[operand]
        return source.value.substitute({source.loop: flat([self.before, along, self.after])})

    def result_position(self, along: Loop) -> Index:
        return self.kernel.position.substitute({self.kernel.loop: flat([self.before, along, self.after])})


def emit_scan(scope: Scope, lines: Lines, lanes: int = 1) -> None:
    """Floats accumulate in f64, since a running sum cannot be split into short ones."""
    assert isinstance(lines.op, Scan)
    result, along, name = lines.kernel.result, lines.along(0), lines.op.function
    dtype, function = DType.f64 if result.dtype.is_float else result.dtype, scope.function
    total = function.variable(spread(literal(identity(name, dtype), dtype), lanes))
    with scope.over(along) as step:
        element = step.value(cast(lines.element(0, along), dtype))
        total.set(step.arithmetic.apply(name, dtype, function.bind(total.get()), element))
        step.write(result, lines.result_position(along), step.arithmetic.cast(total.get(), dtype, result.dtype))


def scatter_base(lines: Lines) -> Store:
    """Fills the result with the first operand, for each iteration of the kernel's loop."""
    kernel, base = lines.kernel, lines.kernel.operands[0]
    return Store(kernel.result, kernel.position, base.value.substitute({base.loop: kernel.loop.index}))


def emit_scatter(scope: Scope, lines: Lines) -> None:
    assert isinstance(lines.op, Scatter)
    result, along, picked = lines.kernel.result, lines.along(1), lines.along(0, "picked")
    position = lines.result_position(picked)
    with scope.over(along) as step:
        step = step.at(picked, step.looked_up(step.value(lines.element(1, along)), picked.extent))
        update = lines.element(2, along)
        if lines.op.function != "set":
            update = call(lines.op.function, load(result, position), update)
        step.store(Store(result, position, update))


def precedes(scope: Scope, lines: Lines, a: Term, b: Term) -> Term:
    """Whether a sort puts the line's element `a` before `b`, wherever the two began. NaN is the largest."""
    assert isinstance(lines.op, Argsort)
    along = lines.along(0)
    key = lines.element(0, along)
    a, b = (scope.at(along, index).value(key) for index in ((b, a) if lines.op.descending else (a, b)))
    return tirx.Or(a < b, tirx.And(is_nan(b), tirx.Not(is_nan(a)))) if key.dtype.is_float else a < b


def emit_partition(scope: Scope, lines: Lines) -> None:
    """An argsort of bools, with no branch: each goes to the next place of its kind."""
    assert isinstance(lines.op, Argsort)
    function, along, moved = scope.function, lines.along(0), lines.along(0, "moved")
    is_early = lines.element(0, along) if lines.op.descending else call("not", lines.element(0, along))
    early_count = scope.value(Reduction(DType.i64, "add", (along,), args=(cast(is_early, DType.i64),)))
    early = function.variable(i64(0))
    with scope.over(along) as step:
        place, taken = function.bind(step.index(along.index)), step.value(cast(is_early, DType.i64))
        target = select(taken > 0, early.get(), early_count + place - early.get())
        step.at(moved, target).write(lines.kernel.result, lines.result_position(moved), place)
        early.set(early.get() + taken)


def emit_argsort(scope: Scope, lines: Lines, orders: Buffer, start: Term) -> None:
    """A merge sort from the bottom up, between two runs of `orders` that begin at `start`."""
    function, along = scope.function, lines.along(0)
    count, rounds = lift(along.extent), _bit_length(scope, along.extent - 1)
    with function.loop(count) as place:
        function.write(orders, start + place, place)
    with function.loop(rounds, "round") as number:
        run = function.bind(i64(1) << number)
        source, target = (function.bind(start + ((number + side) & 1) * count) for side in (0, 1))
        with function.loop((i64(count - 1) >> number + 1) + 1, "pair") as pair:
            first = function.bind(2 * run * pair)
            middle, last = function.bind(least(first + run, count)), function.bind(least(first + 2 * run, count))
            low, high = function.variable(first), function.variable(middle)
            with function.span(first, last) as place:
                a, b = (
                    function.bind(function.read(orders, source + least(side.get(), count - 1))) for side in (low, high)
                )
                takes_high = tirx.And(high.get() < last, tirx.Or(low.get() >= middle, precedes(scope, lines, b, a)))
                with function.when(takes_high):
                    function.write(orders, target + place, b)
                    high.set(high.get() + 1)
                with function.otherwise():
                    function.write(orders, target + place, a)
                    low.set(low.get() + 1)
    with function.loop(count) as place:
        order = function.read(orders, start + (rounds & 1) * count + place)
        scope.at(along, place).write(lines.kernel.result, lines.result_position(along), order)


def _bit_length(scope: Scope, size: int) -> Term | int:
    if not is_open(size):
        return size.bit_length()
    bits = scope.function.variable(i64(0))
    with scope.function.repeat_while(i64(size) >> bits.get() > 0):
        bits.set(bits.get() + 1)
    return scope.function.bind(bits.get())
