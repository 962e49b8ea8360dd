"""ONNX Runtime's ops that tell attention where its tokens are."""

from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.sizes import provably
from foldwise.compiler.nn import activations, positions
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import converts_contrib, refuse, shaped
from foldwise.frontends.onnx.operators.multi_head import split_heads

_INT = OpSchema.AttrType.INT


def rotated(call: Call, places: Node, *tensors: Node, interleaved: bool) -> list[Node]:
    """Each `[batch, heads, tokens, size]`, turned by the call's caches at the `[batch or 1, tokens]` places."""
    cosines = shaped(call, "cos_cache", None, None)
    sines = shaped(call, "sin_cache", *cosines.shape)
    if provably(2 * cosines.shape[1] > tensors[0].shape[3]):
        raise ShapeError(f"cos_cache {cosines.type} has more pairs than a head of {tensors[0].shape[3]} features")
    places = ops.checked(ops.merge_axes(places, 1, 0), 0, cosines.shape[0], f"a position of {call.schema.name}")
    rows = [ops.take(table, places, 0) for table in (cosines, sines)]
    return [positions.rotate_by(x, *rows, interleaved=interleaved) for x in tensors]


@converts_contrib(
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    limits="not `scale` or `is_packed_batching`",
    interleaved=0,
    is_packed_batching=0,
    num_heads=0,
    rotary_embedding_dim=0,
    scale=1.0,
)
def rotary_embedding(call: Call, x: Node, places: Node, *unused: Node) -> Node:
    refuse(call, scale=1.0, is_packed_batching=0)
    features = 2 * shaped(call, "cos_cache", None, None).shape[1]
    if call["rotary_embedding_dim"] not in (0, features):
        raise UnsupportedError(
            f"RotaryEmbedding with rotary_embedding_dim={call['rotary_embedding_dim']} "
            f"and caches for {features} features is not supported"
        )
    heads = x
    if x.rank != 4:
        width = shaped(call, "input", None, None, None).shape[2]
        heads = split_heads(x, call["num_heads"] or (0 if call["rotary_embedding_dim"] else width // features))
    batch, _, tokens, size = heads.shape
    if not call["rotary_embedding_dim"] and size != features:
        raise ShapeError(f"heads of {size} features need rotary_embedding_dim to use caches for {features}")
    if places.rank < 2 and places.size == 1:  # the first token's
        places = ops.add(ops.cast(ops.reshape(places, ()), DType.i64), ops.iota((1, tokens), 1))
    else:
        places = shaped(call, "position_ids", batch, tokens)
    (y,) = rotated(call, places, heads, interleaved=bool(call["interleaved"]))
    return y if x.rank == 4 else ops.reshape(ops.move_axis(y, 1, 2), x.shape)


@converts_contrib("RelativePositionBias", "bias_table query_length key_length", is_bidirectional=0, max_distance=_INT)
def relative_position_bias(call: Call, *unused: Node) -> Node:
    queries, keys = (call.scalar(name, is_size=True) for name in ("query_length", "key_length"))
    if queries != keys:
        message = f"RelativePositionBias needs as many queries as keys, but found {queries} and {keys}"
        raise SizesDiffer(message, [(queries, keys)])
    table = shaped(call, "bias_table", None, None)
    by_head = ops.reshape(table, table.shape[::-1])  # it is stored column by column
    is_bidirectional = bool(call["is_bidirectional"])
    bias = positions.bias_by_distance(by_head, keys, call["max_distance"], is_bidirectional=is_bidirectional)
    return ops.merge_axes(bias, 0, 0)


@converts_contrib(
    "GatedRelativePositionBias",
    "query_layer query_bias rel_pos weight bias eco_a token_offset?",
    limits="not `token_offset`",
    num_heads=_INT,
)
def gated_position_bias(call: Call, *unused: Node | None) -> Node:
    refuse(call, "token_offset")
    x, heads = shaped(call, "query_layer", None, None, None), call["num_heads"]
    queries = split_heads(ops.add(x, shaped(call, "query_bias", x.shape[2])), heads)
    weight = shaped(call, "weight", queries.shape[3], None)
    projected = ops.add(ops.cast(ops.matmul(queries, weight), x.dtype), shaped(call, "bias", weight.shape[1]))
    gates = activations.sigmoid(ops.reduce("add", ops.split_axis(projected, -1, 2, weight.shape[1] // 2), [-1]))
    update, reset = (ops.narrow(gates, -1, each, 1) for each in range(2))
    gain = ops.add(ops.mul(update, ops.sub(ops.mul(reset, shaped(call, "eco_a", 1, heads, 1, 1)), 1)), 2)
    return ops.mul(gain, shaped(call, "rel_pos", 1, heads, x.shape[1], x.shape[1]))
