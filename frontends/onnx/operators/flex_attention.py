"""Attention whose scores and probabilities pass through subgraphs."""

import math

from foldwise.compiler import ops
from foldwise.compiler.errors import FormatError, ShapeError
from foldwise.compiler.ir import Node
from foldwise.compiler.nn.normalization import softmax
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.operators.other_domains import converts_in
from foldwise.frontends.onnx.reading import read_dtype


@converts_in("ai.onnx.preview", "FlexAttention")
def flex_attention(call: Call, queries: Node, keys: Node, values: Node) -> Node:
    if {queries.rank, keys.rank, values.rank} != {4}:
        raise ShapeError(f"FlexAttention needs rank 4, but found {queries.type}, {keys.type} and {values.type}")
    keys, values = (ops.repeat(each, (1, queries.shape[1] // keys.shape[1], 1, 1)) for each in (keys, values))
    scale = call["scale"] if "scale" in call.attributes else 1 / math.sqrt(queries.shape[3])
    scores = ops.mul(ops.matmul(queries, ops.matrix_transpose(keys)), scale)
    if "softmax_precision" in call.attributes:
        scores = ops.cast(scores, read_dtype(call["softmax_precision"]))
    weights = _modified(call, "prob_mod", softmax(_modified(call, "score_mod", scores)))
    return ops.cast(ops.matmul(ops.cast(weights, values.dtype.arithmetic), values), queries.dtype)


def _modified(call: Call, name: str, x: Node) -> Node:
    match call.context.run(call[name], [x]) if name in call.attributes else [x]:
        case [Node() as result] if result.dtype is x.dtype:
            return ops.broadcast(result, x.shape)
    raise FormatError(f"the {name} of FlexAttention must give one tensor of {x.type}")
