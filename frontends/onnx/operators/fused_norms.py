"""ONNX Runtime's norms, with the sums and look-ups that it fuses into them."""

from collections.abc import Callable
from functools import reduce

from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.sizes import provably
from foldwise.compiler.nn import activations, normalization, reductions
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.nn.quantization import dequantize_linear
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import converts_contrib, named_inputs, shaped, shaped_if_given
from foldwise.frontends.onnx.operators.normalization import rms_norm
from foldwise.frontends.onnx.operators.quantization import check_quants
from foldwise.frontends.onnx.reading import read_dtype

_INT = OpSchema.AttrType.INT


def _inverse_root_mean_square(call: Call, x: Node, axis: int) -> Node:
    return ops.div(1, ops.apply("sqrt", ops.add(reductions.mean_square(x, range(axis, x.rank)), call["epsilon"])))


@converts_contrib("SimplifiedLayerNormalization", "X scale", domain="", axis=-1, epsilon=1e-5, stash_type=1)
def simplified_norm(call: Call, x: Node, scale: Node) -> list[Node]:
    y = rms_norm(call, x, scale)
    if call.output_count == 1:
        return [y]
    inverse = _inverse_root_mean_square(call, widen(x), ops.axis_of(x, call["axis"]))
    return [y, ops.cast(inverse, read_dtype(call["stash_type"]))]


@converts_contrib("SkipLayerNormalization", "input skip gamma beta? bias?", epsilon=1e-12)
@converts_contrib("SkipSimplifiedLayerNormalization", "input skip gamma bias?", epsilon=1e-12)
def skip_norm(call: Call, x: Node, skip: Node, *unused: Node | None) -> list[Node]:
    last, is_centred = ops.axis_of(x, -1), call.schema.name == "SkipLayerNormalization"
    gamma, beta, bias = (shaped_if_given(call, name, x.shape[last]) for name in ("gamma", "beta", "bias"))
    # The bias first, since that sum can be part of the product that made `x`.
    total = ops.add(normalization.scale_and_shift(widen(x), None, bias, [last]), ops.broadcast(widen(skip), x.shape))
    norm = normalization.layer_norm if is_centred else normalization.rms_norm
    y = normalization.scale_and_shift(norm(total, [last], call["epsilon"]), gamma, beta, [last])
    mean = reductions.mean(total, [last]) if is_centred else ops.full((*x.shape[:last], 1), 0, total.dtype)
    statistics = mean, _inverse_root_mean_square(call, ops.sub(total, mean), last)
    return [ops.cast(y, x.dtype), *(ops.cast(each, DType.f32) for each in statistics), ops.cast(total, x.dtype)]


def _embed(call: Call, suffix: str, real: Callable[[str, Node], Node]) -> list[Node]:
    """`real` gives the floats that some elements of a parameter stand for. Its input's name may have the `suffix`."""
    ids = shaped(call, "input_ids", None, None)
    (batch, tokens), width = ids.shape, shaped(call, f"word_embedding{suffix}", None, None).shape[1]

    def rows(table: str, name: str, indices: Node) -> Node:
        stored = shaped(call, name, None, width)
        return real(table, ops.take(stored, ops.checked(indices, 0, stored.shape[0], f"an index into {table}"), 0))

    terms = [rows("word_embedding", f"word_embedding{suffix}", ids)]
    if places := shaped_if_given(call, "position_ids", None, tokens):
        places = places if places.shape[0] == 1 else shaped(call, "position_ids", batch, tokens)
        terms.append(rows("position_embedding", "position_embedding", places))
    else:
        table = shaped(call, f"position_embedding{suffix}", None, width)
        if provably(tokens > table.shape[0]):
            raise ShapeError(f"{tokens} tokens need more positions than the table {table.type} has")
        call.context.assume(table.shape[0] - tokens)
        terms.append(real("position_embedding", ops.narrow(table, 0, 0, tokens)))
    if named_inputs(call).keys() & {"segment_ids", "segment_embedding"}:
        terms.append(rows("segment_embedding", "segment_embedding", shaped(call, "segment_ids", batch, tokens)))
    total = reduce(ops.add, terms)
    gamma, beta = (real(name, shaped(call, name + suffix, width)) for name in ("gamma", "beta"))
    y = normalization.scale_and_shift(normalization.layer_norm(total, [2], call["epsilon"]), gamma, beta, [2])
    if mask := shaped_if_given(call, "mask", batch, tokens):
        return [y, ops.reduce("add", ops.cast(ops.apply("eq", mask, 1), DType.i32), [1]), total]
    return [y, ops.full((batch,), 0, DType.i32), total]


@converts_contrib(
    "EmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? position_ids?",
    epsilon=1e-12,
    mask_index_type=_INT,
)
def embed(call: Call, *unused: Node | None) -> list[Node]:
    return _embed(call, "", lambda _, stored: stored)


@converts_contrib(
    "QEmbedLayerNormalization",
    "input_ids segment_ids? word_embedding_quant position_embedding_quant segment_embedding? gamma_quant beta_quant "
    "mask? word_embedding_scale position_embedding_scale segment_embedding_scale? gamma_scale beta_scale "
    "word_embedding_zero_point position_embedding_zero_point segment_embedding_zero_point? gamma_zero_point "
    "beta_zero_point",
    epsilon=1e-12,
)
def quantized_embed(call: Call, *unused: Node | None) -> list[Node]:
    def real(name: str, quants: Node) -> Node:
        scale, zero = (ops.reshape(named_inputs(call)[f"{name}_{each}"], ()) for each in ("scale", "zero_point"))
        check_quants(quants, zero)
        return dequantize_linear(quants, scale, zero)

    return _embed(call, "_quant", real)[:2]


@converts_contrib("GroupNorm", "X gamma beta", activation=_INT, channels_last=1, epsilon=1e-5, groups=_INT)
@converts_contrib(
    "SkipGroupNorm", "X gamma beta skip bias?", activation=_INT, channels_last=1, epsilon=1e-5, groups=_INT
)
def group_norm(
    call: Call, x: Node, gamma: Node, beta: Node, skip: Node | None = None, bias: Node | None = None
) -> list[Node]:
    axis = 3 if call["channels_last"] else 1
    total = normalization.scale_and_shift(widen(shaped(call, "X", None, None, None, None)), None, bias, [axis])
    if skip and skip.rank == 2:
        skip = ops.reshape(skip, ops.replaced((skip.shape[0], 1, 1, 1), axis, skip.shape[1]))
    total = ops.add(total, ops.broadcast(widen(skip), x.shape)) if skip else total
    y = normalization.group_norm(ops.move_axis(total, axis, 1), call["groups"], call["epsilon"])
    y = normalization.scale_and_shift(y, gamma, beta, [1])
    y = activations.silu(y) if call.choice("activation", 0, 1) else y
    return [ops.cast(each, x.dtype) for each in (ops.move_axis(y, 1, axis), total)][: 2 if skip else 1]
