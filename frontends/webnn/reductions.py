"""Reductions along axes."""

from collections.abc import Callable, Sequence
from functools import partial

from numpy.typing import DTypeLike

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import reductions
from foldwise.compiler.nn.search import arg_extreme
from foldwise.frontends.webnn import checks
from foldwise.frontends.webnn.checks import ANY, FLOATS, SUMMABLE
from foldwise.frontends.webnn.operand import Operand, operator

Axes = Sequence[int] | None  # None is every axis


class Reductions:
    @operator
    def reduce_l1(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(reductions.l1, input, SUMMABLE, axes, keep_dimensions)

    @operator
    def reduce_l2(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(reductions.l2, input, FLOATS, axes, keep_dimensions)

    @operator
    def reduce_log_sum(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(reductions.log_sum, input, FLOATS, axes, keep_dimensions)

    @operator
    def reduce_log_sum_exp(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(reductions.log_sum_exp, input, FLOATS, axes, keep_dimensions)

    @operator
    def reduce_max(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(partial(ops.reduce, "max"), input, ANY, axes, keep_dimensions)

    @operator
    def reduce_mean(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(ops.mean, input, FLOATS, axes, keep_dimensions)

    @operator
    def reduce_min(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(partial(ops.reduce, "min"), input, ANY, axes, keep_dimensions)

    @operator
    def reduce_product(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(partial(ops.reduce, "mul"), input, SUMMABLE, axes, keep_dimensions)

    @operator
    def reduce_sum(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(partial(ops.reduce, "add"), input, SUMMABLE, axes, keep_dimensions)

    @operator
    def reduce_sum_square(self, input: Operand, *, axes: Axes = None, keep_dimensions: bool = False) -> Node:
        return _reduce(reductions.sum_square, input, SUMMABLE, axes, keep_dimensions)

    @operator
    def arg_max(
        self, input: Operand, axis: int, *, keep_dimensions: bool = False, output_data_type: DTypeLike = "int32"
    ) -> Node:
        return _search("max", input, axis, keep_dimensions, output_data_type)

    @operator
    def arg_min(
        self, input: Operand, axis: int, *, keep_dimensions: bool = False, output_data_type: DTypeLike = "int32"
    ) -> Node:
        return _search("min", input, axis, keep_dimensions, output_data_type)

    @operator
    def cumulative_sum(self, input: Operand, axis: int, *, exclusive: bool = False, reversed: bool = False) -> Node:
        x = checks.tensor("input", input, SUMMABLE)
        exclusive, reverse = checks.flag("exclusive", exclusive), checks.flag("reversed", reversed)
        return reductions.cumulative("add", x, checks.axis(x, axis), exclusive=exclusive, reverse=reverse)


def _reduce(function: Callable[..., Node], input: Operand, allowed: Sequence[DType], axes: Axes, keep: bool) -> Node:
    x = checks.tensor("input", input, allowed)
    return function(x, checks.axes(x, axes), keep=checks.flag("keep_dimensions", keep))


def _search(function: str, input: Operand, axis: int, keep: bool, data_type: DTypeLike) -> Node:
    x = checks.tensor("input", input)
    indices = arg_extreme(function, x, checks.axis(x, axis), keep=checks.flag("keep_dimensions", keep))
    return ops.cast(indices, checks.data_type(data_type, [DType.i32, DType.i64]))
