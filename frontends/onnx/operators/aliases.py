"""Ops that ONNX Runtime has in its own domain, and that ONNX has too or can spell in a line."""

from foldwise.compiler import ops
from foldwise.compiler.ir import Node
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import as_standard, converts_contrib, refuse, shaped
from foldwise.frontends.onnx.operators import indexing, sampling

converts_contrib("GatherND", "data indices")(indexing.gather_nd)
converts_contrib("Trilu", "X k?", upper=1)(indexing.triangle)
converts_contrib("GridSample", "X Grid", align_corners=0, mode="bilinear", padding_mode="zeros")(sampling.grid_sample)


@converts_contrib("Range", "start limit delta?")
def number_range(call: Call, start: Node, limit: Node, delta: Node | None = None) -> Node:
    return as_standard(call, "Range", start, limit, delta or ops.constant(1, start.dtype))


@converts_contrib("ExpandDims", "X axis")
def expand_dims(call: Call, x: Node, axis: Node) -> Node:
    return as_standard(call, "Unsqueeze", x, axis)


@converts_contrib("Pad", "data pads value?", mode="constant")
def pad(call: Call, x: Node, pads: Node, value: Node | None = None) -> Node:
    return as_standard(call, "Pad", x, pads, value and ops.reshape(value, ()), mode=call["mode"])


@converts_contrib("CDist", "A B", metric="sqeuclidean")
def distances(call: Call, *unused: Node) -> Node:
    a = shaped(call, "A", None, None)
    differences = ops.sub(ops.merge_axes(a, 1, 0), shaped(call, "B", None, a.shape[1]))
    squares = ops.reduce("add", ops.mul(differences, differences), [2])
    if call["metric"] == "euclidean":
        return ops.apply("sqrt", squares)
    refuse(call, metric="sqeuclidean")
    return squares
