"""Ops that go along an axis in order: scan, scatter and argsort. A target chooses how the lines are shared out."""

import math
from dataclasses import dataclass

from tvm import tirx

from foldwise.compiler.codegen.heap import words_in_entry
from foldwise.compiler.codegen.scope import Scope
from foldwise.compiler.codegen.terms import Term, is_nan, literal, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.kernels.expressions import Expr, call, cast, load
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

    @property
    def entry_words(self) -> int:
        return words_in_entry(self.kernel.operands[0].value.dtype, self.along(0).extent)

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
