"""The arithmetic of `ai.onnx.ml`, with which classical pipelines prepare and weigh their features."""

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import reductions
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.operators.other_domains import converts_in

_DOMAIN = "ai.onnx.ml"


@converts_in(_DOMAIN, "ArrayFeatureExtractor")
def extract_features(call: Call, x: Node, indices: Node) -> Node:
    indices = ops.checked(indices, 0, x.shape[-1], "an index of ArrayFeatureExtractor")
    return ops.take(_as_rows(x), ops.reshape(indices, [indices.size]), -1)


@converts_in(_DOMAIN, "Binarizer")
def binarize(call: Call, x: Node) -> Node:
    return ops.cast(ops.apply("lt", call["threshold"], x if x.dtype.is_float else ops.cast(x, DType.f64)), x.dtype)


@converts_in(_DOMAIN, "Scaler")
def scale(call: Call, x: Node) -> Node:
    wide = x if x.dtype is DType.f64 else ops.cast(x, DType.f32)
    offsets, factors = (ops.broadcast(ops.constant(call[name], wide.dtype), x.shape) for name in ("offset", "scale"))
    return ops.cast(ops.mul(ops.sub(wide, offsets), factors), DType.f32)


@converts_in(_DOMAIN, "Normalizer")
def normalize(call: Call, x: Node) -> Node:
    x = ops.cast(x, DType.f32)
    if (kind := call.choice("norm", "MAX", "L1", "L2")) == "MAX":
        norm = ops.reduce("max", x, [-1], keep=True)  # signed, as ONNX's text and ONNX Runtime have it
    else:
        norm = (reductions.l1 if kind == "L1" else reductions.l2)(x, [-1], keep=True)
    return ops.div(x, ops.select(ops.apply("eq", norm, 0), 1, norm))


@converts_in(_DOMAIN, "LinearRegressor", limits="no `post_transform`")
def regress(call: Call, x: Node) -> Node:
    if call["post_transform"] != "NONE":
        raise UnsupportedError(f"LinearRegressor with the post_transform {call['post_transform']} is not supported")
    if x.rank not in (1, 2):
        raise ShapeError(f"LinearRegressor needs a row of features, or a matrix of them, but found {x.type}")
    weights = ops.reshape(ops.constant(call["coefficients"], DType.f32), (call["targets"], -1))
    y = ops.matmul(_as_rows(ops.cast(x, DType.f32)), ops.matrix_transpose(weights))
    return ops.add(y, ops.broadcast(ops.constant(call.get("intercepts") or 0, DType.f32), y.shape))


def _as_rows(x: Node) -> Node:
    return ops.merge_axes(x, 0, 0) if x.rank == 1 else x
