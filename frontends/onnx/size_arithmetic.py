"""Works out at import what a model computes from shapes. An array of objects may hold open sizes."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.interpreter import evaluate
from foldwise.compiler.ir import Array, DType, Node, Size, reachable
from foldwise.compiler.ir.ratios import Ratio
from foldwise.compiler.ir.sizes import LARGEST_SIZE, Dim, OpenSizeError, larger, provably, smaller, terms_of


def _are_equal(a: int, b: int) -> bool:
    return a == b or not (a > b or a < b)


def _truncated(a: int, b: int) -> int:
    return a // b if a >= 0 and b > 0 else -(-a // b) if b > 0 else _truncated(-a, -b) if b else 0


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    "div": _truncated,
    "rem": lambda a, b: a - b * _truncated(a, b) if b else 0,
    "min": smaller,
    "max": larger,
    "eq": _are_equal,
    "ne": lambda a, b: not _are_equal(a, b),
    "lt": lambda a, b: bool(a < b),
    "le": lambda a, b: bool(a <= b),
}
_ON_RATIOS: dict[str, Callable[..., Ratio]] = {
    "add": operator.add,
    "sub": lambda a, b: a + -b,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor": lambda a: Ratio(a.size // a.over, 1),
    "ceil": lambda a: Ratio(-(-a.size // a.over), 1),
}


def work_out(node: Node, given: Mapping[Node, Array]) -> Array:
    """As `evaluate`. A float that is a whole open size comes as that size."""
    if not node.is_open and not any(array.dtype == object for array in given.values()):
        return evaluate([node], given)[0]
    values = dict(given)
    for each in reachable([node], until=given):
        if each not in values:
            values[each] = _plain(_step(each, [values[operand] for operand in each.operands]), each.dtype)
    if any(isinstance(value, Ratio) for value in values[node].flat):
        raise OpenSizeError("a fraction of an open size is needed here")
    return values[node]


def as_node(values: Array, dtype: DType) -> Node:
    if values.dtype != object:
        return ops.constant(values)
    if any(isinstance(value, Dim) and _may_wrap(value, dtype) for value in values.flat):
        raise OpenSizeError(f"this arithmetic on an open size may overflow {dtype}")
    return ops.reshape(ops.stack([ops.scalar(value, dtype) for value in values.flat], 0), values.shape)


def _may_wrap(size: int, dtype: DType) -> bool:
    """Sizes never wrap. One with factors of a usual magnitude is taken to fit 64 bits, as a count of elements does."""
    if dtype.is_float or dtype is DType.i64:
        return max(map(abs, terms_of(size).values())) > LARGEST_SIZE
    least, most = dtype.limits
    return not (provably(size >= int(least)) and provably(size <= int(most)))


def _step(node: Node, operands: list[Array]) -> Array:
    op = node.op
    if isinstance(op, Size):
        return _objects(lambda: op.value)
    if node.type.is_open:
        raise OpenSizeError(f"the elements of {node.type} are needed here, but their count is open")
    if all(operand.dtype != object for operand in operands):
        with np.errstate(all="ignore"):
            return np.asarray(op.evaluate(*operands))
    match op:
        case ops.Gather() | ops.Scatter(function="set") if operands[1].dtype != object:
            return np.asarray(op.evaluate(operands[0].astype(object), *operands[1:]))
        case ops.View() | ops.Concat() if not isinstance(op, ops.Checked):
            return np.asarray(op.evaluate(*(operand.astype(object) for operand in operands)))
        case ops.Cast(dtype) if dtype is DType.bool:
            return _objects(lambda x: not _are_equal(Ratio.of(x).size, 0), *operands)
        case ops.Cast(dtype) if dtype.itemsize >= 4:
            return operands[0] if dtype.is_float else _objects(_as_integer, *operands)
        case ops.Reduce("add" | "mul" | "min" | "max" as function, axes) if node.dtype.is_integer:
            combine = np.frompyfunc(_ON_INTEGERS[function], 2, 1)
            return reduce(lambda x, axis: np.asarray(combine.reduce(x, axis, keepdims=True)), axes, operands[0])
        case ops.Map("select"):
            return np.where(*operands)
        case ops.Map(function) if node.operands[0].dtype.is_integer and function in _ON_INTEGERS:
            return _objects(_ON_INTEGERS[function], *operands)
        case ops.Map(function) if function in _ON_RATIOS:
            return _objects(lambda *each: _whole(_ON_RATIOS[function](*map(Ratio.of, each))), *operands)
    raise OpenSizeError(f"{op.mnemonic} of an open size is needed here as a number")


def _objects(function: Callable[..., Any], *operands: Array) -> Array:
    result = np.empty(operands[0].shape if operands else (), object)
    for index in np.ndindex(result.shape):
        result[index] = function(*(operand.item(*index) for operand in operands))
    return result


def _as_integer(value: Any) -> int:
    return (
        _truncated(value.size, value.over)
        if isinstance(value, Ratio)
        else value
        if isinstance(value, Dim)
        else int(value)
    )


def _whole(ratio: Ratio) -> Any:
    if not isinstance(ratio.size, Dim):
        return ratio.size / ratio.over
    return ratio.size // ratio.over if ratio.size % ratio.over == 0 else ratio


def _plain(values: Array, dtype: DType) -> Array:
    is_open = values.dtype == object and any(isinstance(value, Dim | Ratio) for value in values.flat)
    return values if is_open else values.astype(dtype.numpy, copy=False)
