"""Reductions that apply a function before or after they sum. With no axes, that function is still applied."""

import math
from collections.abc import Sequence

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn.precision import in_f32


@in_f32
def l1(x: Node, axes: Sequence[int], *, keep: bool = False) -> Node:
    return ops.reduce("add", ops.apply("abs", x), axes, keep=keep)


@in_f32
def sum_square(x: Node, axes: Sequence[int], *, keep: bool = False) -> Node:
    return ops.reduce("add", ops.mul(x, x), axes, keep=keep)


@in_f32
def l2(x: Node, axes: Sequence[int], *, keep: bool = False) -> Node:
    return ops.apply("sqrt", sum_square(_as_float(x), axes, keep=keep))


@in_f32
def log_sum(x: Node, axes: Sequence[int], *, keep: bool = False) -> Node:
    return ops.apply("log", ops.reduce("add", _as_float(x), axes, keep=keep))


@in_f32
def log_sum_exp(x: Node, axes: Sequence[int], *, keep: bool = False) -> Node:
    x = _as_float(x)
    peak = ops.reduce("max", x, axes, keep=True)
    shift = ops.select(ops.apply("lt", ops.apply("abs", peak), math.inf), peak, 0)  # inf - inf would be NaN
    shifted = log_sum(ops.apply("exp", ops.sub(x, shift)), axes, keep=keep)
    return ops.add(shifted, ops.reshape(shift, shifted.shape))


def cumulative(function: str, x: Node, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Node:
    """`ops.scan`. An `exclusive` one leaves each element out of its own result."""
    if reverse:
        return ops.flip(cumulative(function, ops.flip(x, axis), axis, exclusive=exclusive), axis)
    if exclusive:
        x = ops.pad(x, axis, 1, -1, ops.identity(function, x.dtype))
    return ops.scan(function, x, axis)


def _as_float(x: Node) -> Node:
    return x if x.dtype.is_float else ops.cast(x, DType.f64)
