"""ONNX Runtime's attention ops in which each head has its own keys, and a past only grows."""

import math
from typing import Any

import numpy as np
from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.sizes import divides, is_open
from foldwise.compiler.nn import integer_products, rope
from foldwise.compiler.nn.attention import attention
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import converts_contrib, named_inputs, refuse, shaped, shaped_if_given
from foldwise.frontends.onnx.operators.qlinear import matmul_to_float
from foldwise.frontends.onnx.operators.shapes import split_into

_Type = OpSchema.AttrType
_SCORING: dict[str, Any] = {"mask_filter_value": -10000.0, "num_heads": _Type.INT, "scale": 0.0, "unidirectional": 0}
_PROJECTING: dict[str, Any] = {"do_rotary": 0, "past_present_share_buffer": 0, **_SCORING}
_GROWING_PAST = "not `past_present_share_buffer`"
_ROTARY_BASE = 10000


def split_heads(x: Node, count: int) -> Node:
    """`[batch, tokens, features]` as `[batch, heads, tokens, size]`."""
    if count < 1 or not divides(count, x.shape[2]):
        raise ShapeError(f"the last axis of {x.type} cannot be divided among {count} heads")
    return ops.move_axis(ops.split_axis(x, 2, count, x.shape[2] // count), 2, 1)


def attend(call: Call, queries: Node, keys: Node, values: Node, mask: Node | None, sinks: Node | None = None) -> Node:
    """From heads, to `[batch, tokens, features]`."""
    scale, softcap = call["scale"] or 1 / math.sqrt(queries.shape[3]), max(call.get("softcap", 0), 0)
    mixed = attention(queries, keys, values, scale, mask=mask, softcap=softcap, sinks=sinks)
    return ops.cast(ops.merge_axes(ops.move_axis(mixed, 1, 2), 2, 2), queries.dtype)


def attention_bias(call: Call, queries: Node, length: int) -> Node | None:
    """In the type of the scores."""
    if not (bias := named_inputs(call).get("attention_bias")):
        return None
    leading = (1 if found == 1 else size for found, size in zip((*bias.shape, 1, 1), queries.shape[:2], strict=False))
    return ops.cast(shaped(call, "attention_bias", *leading, queries.shape[2], length), queries.dtype.arithmetic)


def _is_kept(call: Call, name: str, batch: int, tokens: int, length: int) -> Node | None:
    """Which keys a mask of any form keeps, for `[batch, heads, tokens, keys]`."""
    if not (mask := named_inputs(call).get(name)) or (mask.rank == 2 and mask.shape[1] == 1):
        return None
    if mask.rank == 4:  # for the longest sequence
        mask = ops.narrow(shaped(call, name, batch, 1, None, None), 2, length - tokens, tokens)
        return ops.apply("lt", 0, ops.narrow(mask, 3, 0, length))
    if mask.rank == 3:
        return ops.apply("lt", 0, ops.merge_axes(shaped(call, name, batch, tokens, length), 1, 0))
    if mask.rank == 2:
        return ops.apply("lt", 0, ops.reshape(shaped(call, name, batch, length), (batch, 1, 1, length)))
    # The ends come first. The starts may follow, or else offsets that only packed sequences need.
    bounds = ops.cast(mask if mask.size in (2 * batch, 3 * batch + 2) else shaped(call, name, batch), DType.i64)

    def is_before(first: int) -> Node:
        bound = ops.reshape(ops.narrow(bounds, 0, first, batch), (batch, 1, 1, 1))
        return ops.apply("lt", ops.iota((length,), 0), bound)

    return ops.select(is_before(batch), False, is_before(0)) if mask.size == 2 * batch else is_before(0)


def _masked_attention(call: Call, mask_name: str, queries: Node, keys: Node, values: Node) -> Node:
    (batch, _, tokens, _), length, dtype = queries.shape, keys.shape[2], queries.dtype.arithmetic
    mask, penalty = attention_bias(call, queries, length), call["mask_filter_value"]
    if is_kept := _is_kept(call, mask_name, batch, tokens, length):
        padding = ops.select(is_kept, 0, ops.constant(penalty, dtype))
        mask = ops.add(mask, padding) if mask else padding
    if call["unidirectional"] and tokens != 1:
        # Later keys get the lowest float, so a row of padding sees them too if its own keys fare no better.
        later = penalty if is_kept and penalty <= np.finfo(np.float32).min else -math.inf
        last = ops.add(ops.iota((tokens, 1), 0), length - tokens)
        mask = ops.select(ops.apply("le", ops.iota((length,), 0), last), mask or ops.constant(0, dtype), later)
    return attend(call, queries, keys, values, mask)


def _self_attention(call: Call, projected: Node) -> list[Node]:
    """From the queries, keys and values side by side."""
    refuse(call, past_present_share_buffer=0)
    widths = call.get("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    if len(widths) != 3 or widths[0] != widths[1]:
        raise ShapeError(f"qkv_hidden_sizes needs three sizes, of which the first two are equal, but is {widths}")
    queries, keys, values = (split_heads(each, call["num_heads"]) for each in split_into(projected, 2, widths))
    batch, heads, tokens, size = queries.shape
    past = shaped_if_given(call, "past", 2, batch, heads, None, size)
    if call["do_rotary"]:
        features = call.get("rotary_embedding_dim") or size
        places = ops.cast(ops.add(ops.iota((tokens, 1), 0), past.shape[3] if past else 0), DType.f32)
        angles = rope.angles(places, np.arange(features // 2), features, _ROTARY_BASE, rope.Yarn(), None)
        queries, keys = (rope.rotate(x, ops.merge_axes(angles, 0, 2), interleaved=False) for x in (queries, keys))
    if past:
        past_keys, past_values = (ops.merge_axes(each, 0, 2) for each in split_into(past, 0, [1, 1]))
        keys, values = ops.concat([past_keys, keys], 2), ops.concat([past_values, values], 2)
    y = _masked_attention(call, "mask_index", queries, keys, values)
    return [y, ops.stack([keys, values], 0)] if call.output_count > 1 and keys.shape == values.shape else [y]


@converts_contrib(
    "Attention",
    "input weights bias? mask_index? past? attention_bias? past_sequence_length?",
    limits=_GROWING_PAST,
    qkv_hidden_sizes=_Type.INTS,
    rotary_embedding_dim=0,
    **_PROJECTING,
)
def projecting_attention(call: Call, *unused: Node | None) -> list[Node]:
    x = shaped(call, "input", None, None, None)
    projected = ops.cast(integer_products.matmul(x, shaped(call, "weights", x.shape[2], None)), x.dtype)
    bias = shaped_if_given(call, "bias", projected.shape[2])
    return _self_attention(call, ops.add(projected, bias) if bias else projected)


@converts_contrib(
    "QAttention",
    "input weight bias input_scale weight_scale mask_index? input_zero_point? weight_zero_point? past?",
    limits=_GROWING_PAST,
    **_PROJECTING,
)
def quantized_attention(call: Call, *unused: Node | None) -> list[Node]:
    given, x = named_inputs(call), shaped(call, "input", None, None, None)
    weight = shaped(call, "weight", x.shape[2], None)
    scales = given["input_scale"], given["weight_scale"]
    zeros = given.get("input_zero_point"), given.get("weight_zero_point")
    bias = shaped(call, "bias", weight.shape[1])
    return _self_attention(call, matmul_to_float(call, x, weight, *scales, *zeros, bias))


def _unpacked(call: Call, query: Node, key: Node | None) -> list[Node]:
    """The heads of the queries, keys and values."""
    heads = call["num_heads"]

    def parts_of(packed: Node) -> list[Node]:
        by_head = ops.move_axis(packed, 2, 1)
        return [ops.merge_axes(each, 3, 2) for each in split_into(by_head, 3, [1] * packed.shape[3])]

    if key is None:
        return parts_of(shaped(call, "query", None, None, heads, 3, None))
    queries = split_heads(shaped(call, "query", None, None, None), heads)
    batch, _, _, size = queries.shape
    if key.rank == 5:
        return [queries, *parts_of(shaped(call, "key", batch, None, heads, 2, size))]
    if key.rank == 4:
        keys = shaped(call, "key", batch, heads, None, size)
        return [queries, keys, shaped(call, "value", *keys.shape[:3], None)]
    keys = split_heads(shaped(call, "key", batch, None, query.shape[2]), heads)
    return [queries, keys, split_heads(shaped(call, "value", *key.shape[:2], None), heads)]


@converts_contrib(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? past_sequence_length? "
    "cache_indirection?",
    limits="not `past_sequence_length`, `cache_indirection` or `qk`; `unidirectional` needs a key for each query",
    **_SCORING,
)
def multi_head_attention(call: Call, query: Node, key: Node | None = None, *unused: Node | None) -> list[Node]:
    refuse(call, "past_sequence_length", "cache_indirection")
    if call.output_count > 3:
        raise UnsupportedError("MultiHeadAttention with the output qk is not supported")
    parts = _unpacked(call, query, key)
    batch, heads, tokens, _ = parts[0].shape
    widths = [heads * each.shape[3] for each in parts]
    if bias := shaped_if_given(call, "bias", sum(widths)):
        biased = 1 if key and key.rank == 4 else 3  # keys and values that come as heads have theirs already
        biases = split_into(bias, 0, widths)[:biased]
        parts[:biased] = (ops.add(x, ops.reshape(b, (heads, 1, -1))) for x, b in zip(parts, biases, strict=False))
    queries, keys, values = parts
    if call["unidirectional"] and tokens not in (1, new := keys.shape[2]):
        message = f"MultiHeadAttention with unidirectional=1, {tokens} queries and {new} new keys is not supported"
        raise SizesDiffer(message, [(tokens, new)]) if is_open(tokens, new) else UnsupportedError(message)
    if named_inputs(call).keys() & {"past_key", "past_value"}:
        past_keys = shaped(call, "past_key", batch, heads, None, keys.shape[3])
        past_values = shaped(call, "past_value", *past_keys.shape[:3], values.shape[3])
        keys, values = ops.concat([past_keys, keys], 2), ops.concat([past_values, values], 2)
    return [_masked_attention(call, "key_padding_mask", queries, keys, values), keys, values]
