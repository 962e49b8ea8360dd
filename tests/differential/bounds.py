"""How far a right answer may be from the reference's: a running error analysis, element by element.

Each value has a radius. 0 demands the same answer, as for integers, NaN and the infinities. `UNKNOWN` marks an element
that rounding may change beyond any bound, such as a comparison of two values whose ranges overlap. It is not compared.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, reachable
from foldwise.compiler.ops.composite import Composite
from foldwise.compiler.passes.views import base_of
from tests.differential.allowances import allowance

UNKNOWN = np.inf
_ROUNDED_ONCE = ("add", "sub", "mul", "div", "sqrt")
_LIBRARY_EPSILONS = 12  # the CPU's polynomials are within 4e-7, and NumPy's functions within 4 units


class Undecided(Exception):
    """Rounding decides whether the call fails."""


class Ball(NamedTuple):
    value: np.ndarray
    radius: np.ndarray

    @staticmethod
    def exactly(value):
        return Ball(value, np.zeros(value.shape))

    @property
    def wide(self):
        return self.value.astype("f8")

    @property
    def finite_size(self):
        return np.where(np.isfinite(self.wide), np.abs(self.wide), 0)

    @property
    def ends(self):
        return [np.where(self.radius > 0, self.wide + sign * self.radius, self.wide) for sign in (-1, 1)]

    @property
    def may_be_zero(self):
        return np.abs(self.wide) <= self.radius

    def misses(self, got):
        """Where `got` is not a right answer."""
        with np.errstate(all="ignore"):
            wide = got.astype("f8")
            is_same = (got == self.value) | (np.isnan(wide) & np.isnan(self.wide))
            is_near = (self.radius > 0) & (np.abs(wide - self.wide) <= self.radius)
        return ~(is_same | is_near | (self.radius == UNKNOWN))


def balls_of(nodes, given, precision="exact"):
    """Every node's ball, from those of the inputs and the states. A check that fails raises its error."""
    balls = dict(given)
    with np.errstate(all="ignore"):
        for node in nodes:
            if node not in balls:
                operands = [balls[operand] for operand in node.operands]
                if isinstance(node.op, ops.Checked) and operands[0].radius.any():
                    raise Undecided
                value = np.asarray(node.op.evaluate(*(each.value for each in operands)))
                radius = _radius(node, value, operands)
                if precision != "exact":
                    more = allowance(node, value, operands)
                    radius = radius + np.where(np.isfinite(value.astype("f8")) | np.isinf(more), more, 0)
                radius = np.broadcast_to(radius, value.shape)
                is_bounded = np.isfinite(radius) & np.isfinite(value.astype("f8")) & node.dtype.is_float
                balls[node] = Ball(value, np.where(is_bounded | (radius == 0), radius, UNKNOWN))
    return balls


def _radius(node, value, operands):
    op, radii = node.op, [each.radius for each in operands]
    match op:
        case _ if not operands:
            return 0.0
        case ops.Pad():
            return replace(op, value=0).evaluate(*radii)
        case ops.Checked():
            return 0.0
        case ops.Attention():
            return _of_attention(node, value, operands)
        case Composite():
            leaves = [ops.input(str(number), each.shape, each.dtype) for number, each in enumerate(node.operands)]
            parts = op.decompose(*leaves)
            return balls_of(reachable([parts]), dict(zip(leaves, operands, strict=True)))[parts].radius
        case ops.View() | ops.Concat():
            return op.evaluate(*radii)
        case ops.Gather():
            return op.evaluate(radii[0], operands[1].value) + radii[1]
        case ops.Suppress():
            return UNKNOWN if any(each.any() for each in radii) else 0.0
        case ops.Argsort() | ops.TopK():
            return np.where(radii[0].any(op.axis, keepdims=True), UNKNOWN, 0)
        case ops.Dequantize():  # a scale times a small integer is exact, so only an offset rounds
            return UNKNOWN if radii[0].any() else _rounding(Ball.exactly(value).finite_size, DType.f32)
        case ops.Cast() | ops.FromBits():
            return _through_cast(operands[0], node.dtype, value)
        case ops.Map("select"):
            return np.where(operands[0].value, radii[1], radii[2]) + radii[0]
        case ops.Map():
            return _of_map(node, value, operands)
        case ops.Matmul():
            return _of_product(node.dtype, *operands)
        case ops.Scatter():
            return _of_scatter(op, node.dtype, value, *operands)
        case ops.OverlapAdd():
            return _of_combination("add", lambda _, x: op.evaluate(x), node.dtype, value, operands)

    def combine(function, x):
        return replace(op, function=function).evaluate(x)

    return _of_combination(op.function, combine, node.dtype, value, operands)


def _rounding(size, dtype, count=1):
    """Of `count` operations, each of which may round down here and up in the reference, or underflow."""
    limits = np.finfo(dtype.arithmetic.numpy)
    radius = count * (float(limits.eps) * size + float(limits.tiny) * (size > 0))
    return np.where(size < float(limits.max) / 2, radius, UNKNOWN)


def _spread(results, centre):
    """The furthest that any of `results` is from `centre`."""
    centre = centre.astype("f8")
    distances = [
        np.where((each == centre) | (np.isnan(each) & np.isnan(centre)), 0, np.abs(each - centre))
        for each in (np.asarray(result).astype("f8") for result in results)
    ]
    return np.nan_to_num(np.max(distances, 0), nan=UNKNOWN, posinf=UNKNOWN)


def _through_cast(x, dtype, value):
    """Casts of floats are monotonic, but for the one to bool."""
    if dtype is DType.bool:
        return np.where((x.radius > 0) & x.may_be_zero | (x.radius == UNKNOWN), UNKNOWN, 0)
    spread = _spread([ops.Cast(dtype).evaluate(end) for end in x.ends], value)
    return np.where(x.radius == UNKNOWN, UNKNOWN, np.where(x.radius > 0, spread, 0))


def _of_map(node, value, operands):
    name, dtype = node.op.function, node.operands[-1].dtype
    function, moved = ops.FUNCTIONS[name], sum(each.radius for each in operands)
    if not dtype.is_float:
        return moved
    first, last = operands[0], operands[-1]
    centre = np.asarray(function.evaluate(*(each.wide for each in operands)))
    # Where a function is monotonic in each operand, its extremes are at the corners.
    corners = itertools.product(*(each.ends for each in operands))
    radius = moved if name in ("sin", "cos") else _spread([function.evaluate(*corner) for corner in corners], centre)

    is_unknown = moved == UNKNOWN
    match name:
        case "eq" | "ne":
            is_unknown |= (moved > 0) & (np.abs(first.wide - last.wide) <= moved)
        case "rem":
            is_unknown |= moved > 0
        case "asin" | "acos" | "atanh":  # the whole domain may lie between two ends that are outside it
            is_unknown |= (first.ends[0] < -1) & (first.ends[1] > 1)
        case "tan":
            is_unknown |= np.abs(np.cos(first.wide)) <= moved
        case "div":  # the sign of a zero that was computed is not defined
            is_given = not base_of(node.operands[1]).operands
            is_unknown |= last.may_be_zero & ((first.wide != 0) | (moved > 0)) & (not is_given)
        case "pow":
            is_unknown |= first.may_be_zero & (last.ends[0] < 0) | (first.ends[0] < 0) & (last.radius > 0)
    if function.is_predicate:
        return np.where(is_unknown, UNKNOWN, radius)

    computed = np.asarray(function.evaluate(*(each.value.astype(dtype.arithmetic.numpy) for each in operands)))
    size = Ball.exactly(centre).finite_size + radius
    if name in _ROUNDED_ONCE:  # a product may be fused into a sum, unrounded
        is_short = centre.astype("f4") == centre
        radius = radius + np.where(is_short & (moved == 0), 0, _rounding(size, dtype))
    elif function.is_costly and name != "rem":
        underflow = np.where(np.isfinite(centre), float(np.finfo(dtype.arithmetic.numpy).tiny), 0)
        radius = radius + _rounding(size, dtype, _LIBRARY_EPSILONS) + underflow
    return _stored(Ball(computed, np.where(is_unknown, UNKNOWN, radius)), dtype, value)


def _stored(computed, dtype, value):
    return computed.radius if dtype is dtype.arithmetic else _through_cast(computed, dtype, value)


def _of_product(dtype, a, b):
    """Never exact, since a scale that follows may be folded into the weights."""

    def meet(left, right):
        return np.broadcast_to(left, a.value.shape).astype("f8") @ np.broadcast_to(right, b.value.shape) > 0

    is_unknown = meet(a.radius == UNKNOWN, True) | meet(True, b.radius == UNKNOWN)
    if not dtype.is_float:
        return np.where(is_unknown, UNKNOWN, 0)
    is_unknown |= meet(a.may_be_zero & (a.radius > 0), np.isinf(b.wide))
    is_unknown |= meet(np.isinf(a.wide), b.may_be_zero & (b.radius > 0))
    radius_a, radius_b = (np.where(each.radius == UNKNOWN, 0, each.radius) for each in (a, b))
    moved = radius_a @ (b.finite_size + radius_b) + a.finite_size @ radius_b
    radius = moved + _rounding(a.finite_size @ b.finite_size + moved, dtype, a.value.shape[-1] + 2)
    return np.where(is_unknown, UNKNOWN, _unless_special(radius, a.wide @ b.wide))


def _of_attention(node, value, operands):
    """That of its definition in simpler ops, and as much again for the reference's own error."""
    leaves = [ops.input(str(number), each.shape, each.dtype) for number, each in enumerate(node.operands)]
    parts = node.op.decompose(node.op(*leaves))
    ball = balls_of(reachable([parts]), dict(zip(leaves, operands, strict=True)))[parts]
    return np.where(ball.misses(value), UNKNOWN, 2 * ball.radius)


def _unless_special(radius, wide):
    """Finite terms do not move an infinity or a NaN."""
    return np.where(np.isfinite(wide) | ~np.isfinite(radius), radius, 0)


def _of_scatter(op, dtype, value, x, indices, updates):
    def combine(function, x, updates):
        return replace(op, function=function).evaluate(np.array(x), indices.value, updates)

    misplaced = np.where(indices.radius.any(op.axis, keepdims=True), UNKNOWN, 0)
    if op.function == "set":
        return combine("set", x.radius, updates.radius) + misplaced
    radius = _of_combination(op.function, combine, dtype, value, [x, updates])
    if dtype is not dtype.arithmetic and op.function in ("add", "mul"):  # each step rounds to 16 bits
        moved = combine("add", x.radius, updates.radius)
        is_touched = combine("set", np.zeros(value.shape), np.ones(updates.value.shape)) > 0
        radius = np.where(is_touched & (moved > 0), UNKNOWN, moved)
    return radius + misplaced


def _of_combination(function, combine, dtype, value, operands):
    """`combine(function, *arrays)` puts together the elements that the op does. They may come in any order."""

    def over(function, part):
        return combine(function, *(np.asarray(part(each), "f8") for each in operands))

    if function in ("max", "min"):
        return np.maximum(over("max", lambda x: x.radius), 0)
    moved = over("add", lambda x: x.radius)
    if not dtype.is_float:
        return moved
    count, wide = over("add", lambda x: np.ones(x.value.shape)), over(function, lambda x: x.wide)
    size = over(function, lambda x: x.finite_size + x.radius)
    is_exact = (moved == 0) & (over("add", lambda x: x.finite_size % 1) == 0) & (size < 2**24)
    is_unknown = moved == UNKNOWN
    if function == "mul":
        greatest = over("mul", lambda x: np.maximum(x.finite_size + x.radius, 1))
        least = over("mul", lambda x: np.where(x.finite_size > 0, np.minimum(x.finite_size, 1), 1))
        is_unknown |= (greatest > 1e37) | (least < 1e-37) | (moved > 0) & ~np.isfinite(wide)
        moved = size - over("mul", lambda x: x.finite_size)
    radius = _unless_special(np.where(is_exact, 0, moved + _rounding(size, dtype, count)), wide)
    return _stored(Ball(wide, np.where(is_unknown, UNKNOWN, radius)), dtype, value)
