"""Ops that make a tensor from its shape and a few numbers."""

import math

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.sizes import USUAL_HINT, OpenSizeError, is_open, larger
from foldwise.compiler.nn.division import as_divisor
from foldwise.compiler.nn.precision import widen
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.deciding import NeedsCall
from foldwise.frontends.onnx.reading import read_dtype
from foldwise.frontends.onnx.size_arithmetic import as_node

_CONSTANT_TYPES = {
    "value": None,
    "sparse_value": None,
    "value_float": DType.f32,
    "value_floats": DType.f32,
    "value_int": DType.i64,
    "value_ints": DType.i64,
}


@converts("Constant", limits="numbers")
def constant(call: Call) -> Node:
    for name, dtype in _CONSTANT_TYPES.items():
        if name in call.attributes:
            return ops.constant(call[name], dtype)
    raise UnsupportedError(f"a Constant needs one of {list(_CONSTANT_TYPES)}, but has {list(call.attributes)}")


@converts("ConstantOfShape")
def constant_of_shape(call: Call, shape: Node) -> Node:
    value = ops.reshape(ops.constant(call.get("value", np.float32(0))), ())
    return ops.broadcast(value, call.numbers("input", is_size=True))


@converts("Shape")
def shape_of(call: Call, x: Node) -> Node:
    shape = x.shape[call.get("start") : call.get("end")]
    return as_node(np.array(shape, object if is_open(*shape) else np.int64), DType.i64)


@converts("Size")
def size_of(call: Call, x: Node) -> Node:
    return ops.scalar(x.size, DType.i64)


@converts("Range")
def number_range(call: Call, first: Node, *rest: Node) -> Node:
    try:
        return _range_of_sizes(call, first)
    except (NeedsCall, OpenSizeError) as error:
        if isinstance(error, OpenSizeError) and error.margin is not None:
            raise
    start, limit, delta = (ops.reshape(x, ()) for x in (first, *rest))
    if first.dtype.is_float:
        low, high, stride = (ops.cast(x, DType.f64) for x in (start, limit, delta))
        count = ops.cast(ops.apply("ceil", ops.div(ops.sub(high, low), stride)), DType.i64)
    else:
        span, stride = (ops.cast(x, DType.i64) for x in (ops.sub(limit, start), as_divisor(delta, "Range")))
        count = ops.div(ops.sub(ops.add(span, stride), ops.apply("sign", stride)), stride)
    length = call.context.value(ops.apply("max", count, 0), USUAL_HINT).item()
    steps = ops.cast(ops.iota((length,), 0), first.dtype.arithmetic)
    return ops.cast(ops.add(ops.mul(steps, widen(delta)), widen(start)), first.dtype)


def _range_of_sizes(call: Call, first: Node) -> Node:
    """A limit that is measured by itself stays related to its other uses."""
    start, delta = call.scalar("start"), call.scalar("delta")
    limit = call.scalar("limit", is_size=first.dtype.is_integer)
    if delta == 0:
        raise ShapeError("Range needs a delta that is not zero")
    if first.dtype.is_float and is_open(start, limit) and (start, delta) == (0, 1):
        start, delta = 0, 1
    is_whole = not any(isinstance(each, float) for each in (start, limit, delta))
    count = -((start - limit) // delta) if is_whole else math.ceil((limit - start) / delta)
    steps = ops.cast(ops.iota((larger(count, 0),), 0), first.dtype.arithmetic)
    return ops.cast(steps if (start, delta) == (0, 1) else ops.add(ops.mul(steps, delta), start), first.dtype)


@converts("EyeLike")
def eye_like(call: Call, x: Node) -> Node:
    if x.rank != 2:
        raise ShapeError(f"EyeLike needs a matrix, but found {x.type}")
    on_diagonal = ops.apply("eq", ops.sub(ops.iota(x.shape, 1), ops.iota(x.shape, 0)), call["k"])
    return ops.cast(on_diagonal, read_dtype(call["dtype"]) if "dtype" in call.attributes else x.dtype)
