"""Ops that choose elements by index, by rank in order, or by position."""

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Constant, DType, Node
from foldwise.compiler.ir.sizes import is_open, provably
from foldwise.compiler.nn import indexing
from foldwise.compiler.nn.quantization import Quantised
from foldwise.frontends.onnx.call import Call, converts


def _along(call: Call, indices: Node, x: Node, axis: int) -> Node:
    """Indices into that axis, which may count from its end."""
    length = x.shape[axis := ops.axis_of(x, axis)]
    return ops.checked(indices, -length, length, f"an index of {call.schema.name} into axis {axis}")


def _tuples(call: Call, indices: Node, x: Node, first: int = 0) -> Node:
    """The last axis of `indices` holds an index into each axis of `x` from the `first` on."""
    if not indices.rank or not 0 < indices.shape[-1] <= x.rank - first or first < 0:
        return indices
    parts = [_along(call, ops.narrow(indices, -1, each, 1), x, first + each) for each in range(indices.shape[-1])]
    return ops.concat(parts, -1)


@converts("Gather")
def gather(call: Call, x: Node, indices: Node) -> Node:
    if (source := Quantised.of(x)) and source.with_one_scale():  # a table stays in 8 bits
        return source.standing_for(gather(call, source.quants, indices))
    axis = ops.axis_of(x, call["axis"])
    if isinstance(indices.op, Constant) and indices.size and indices.dtype.is_integer:
        values, length = indices.op.array.ravel().astype(np.int64), x.shape[axis]
        least, greatest = int(values.min()), int(values.max())
        if provably(least < -length) or provably(greatest >= length):
            raise ShapeError(f"indices from {least} to {greatest} do not fit axis {axis} of {x.type}")
        if (np.diff(values) == 1).all() and (least < 0) == (greatest < 0):  # a view costs nothing
            run = ops.narrow(x, axis, least + length * (least < 0), indices.size)
            return ops.split_axis(run, axis, *indices.shape)
    return ops.take(x, _along(call, indices, x, axis), axis)


@converts("GatherElements")
def gather_elements(call: Call, x: Node, indices: Node) -> Node:
    return indexing.gather_elements(x, _along(call, indices, x, call["axis"]), call["axis"])


@converts("GatherND")
def gather_nd(call: Call, x: Node, indices: Node) -> Node:
    batch_axes = call.get("batch_dims", 0)
    return indexing.gather_nd(x, _tuples(call, indices, x, batch_axes), batch_axes)


@converts("Scatter", "ScatterElements", "ScatterND")
def scatter(call: Call, x: Node, indices: Node, updates: Node) -> Node:
    has_tuples = call.schema.name == "ScatterND"
    indices = _tuples(call, indices, x) if has_tuples else _along(call, indices, x, call["axis"])

    def combine(base: Node, values: Node, function: str) -> Node:
        if has_tuples:
            return indexing.scatter_nd(base, indices, values, function)
        return indexing.scatter_elements(base, indices, values, call["axis"], function)

    reduction = call.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if x.dtype is DType.bool:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    if reduction != "mean":
        return combine(x, updates, "set" if reduction == "none" else reduction)
    wide = DType.f64 if x.dtype.is_float else DType.u64 if x.dtype is DType.u64 else DType.i64
    total = combine(ops.cast(x, wide), ops.cast(updates, wide), "add")
    count = combine(ops.full(x.shape, 1, wide), ops.full(updates.shape, 1, wide), "add")
    mean = ops.div(total, count)
    if wide.is_integer:  # rounded down, where `div` truncates
        mean = ops.sub(mean, ops.cast(ops.apply("lt", total, ops.mul(mean, count)), wide))
    return ops.cast(mean, x.dtype)


@converts("TensorScatter")
def tensor_scatter(call: Call, cache: Node, update: Node, starts: Node | None = None) -> Node:
    axis = ops.axis_of(cache, call["axis"])
    places = ops.iota(update.shape, axis)
    is_circular = call.choice("mode", "linear", "circular") == "circular"
    if starts is not None:
        stop = 2**62 if is_circular else cache.shape[axis] - update.shape[axis] + 1
        starts = ops.checked(starts, 0, stop, "a write index of TensorScatter")
        places = ops.add(places, ops.along_axis(starts, update, 0))
    if is_circular:
        places = ops.apply("rem", places, cache.shape[axis])
    return ops.scatter(cache, places, update, axis)


@converts("TopK")
def top_k(call: Call, x: Node, *unused: Node) -> list[Node]:
    order = ops.argsort(x, call["axis"], descending=call.get("largest", 1))
    indices = ops.narrow(order, call["axis"], 0, call.scalar("K" if call.version >= 10 else "k", is_size=True))
    return [ops.gather(x, indices, call["axis"]), indices]


@converts("OneHot")
def one_hot(call: Call, indices: Node, classes: Node, values: Node) -> Node:
    depth, axis = call.scalar("depth", is_size=classes.dtype.is_integer), call["axis"]
    depth = depth if is_open(depth) else int(depth)
    if not -indices.rank - 1 <= axis <= indices.rank or values.shape != (2,):
        raise ShapeError(f"OneHot of {indices.type} cannot use axis {axis} and the values {values.type}")
    axis %= indices.rank + 1
    index = ops.merge_axes(ops.cast(indices, DType.i64), axis, 0)
    index = ops.select(ops.apply("lt", index, 0), ops.add(index, depth), index)
    is_hot = ops.apply("eq", index, ops.iota(ops.replaced(index.shape, axis, depth), axis))
    return ops.select(is_hot, ops.narrow(values, 0, 1, 1), ops.narrow(values, 0, 0, 1))


@converts("Trilu")
def triangle(call: Call, x: Node, diagonal: Node | None = None) -> Node:
    return indexing.triangular(x, upper=bool(call["upper"]), diagonal=diagonal or 0)


@converts("ReverseSequence")
def reverse_sequence(call: Call, x: Node, lengths: Node) -> Node:
    time = ops.axis_of(x, call["time_axis"])
    lengths = ops.checked(lengths, 0, x.shape[time] + 1, "a length of ReverseSequence")
    step, length = ops.iota(x.shape, time), ops.along_axis(lengths, x, call["batch_axis"])
    return ops.gather(x, ops.select(ops.apply("lt", step, length), ops.sub(ops.sub(length, 1), step), step), time)
