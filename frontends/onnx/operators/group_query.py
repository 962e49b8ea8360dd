"""ONNX Runtime's attention for decoders: heads share their keys, and each sequence of a batch has its own length.

Lengths stay data. So one graph serves a past that grows and a buffer of a fixed size, a prompt and a single token.
"""

import math
from dataclasses import dataclass

from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.sizes import larger, provably, smaller
from foldwise.compiler.nn import normalization
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import converts_contrib, named_inputs, refuse, shaped, shaped_if_given
from foldwise.frontends.onnx.operators.multi_head import attend, attention_bias, split_heads
from foldwise.frontends.onnx.operators.positions import rotated
from foldwise.frontends.onnx.operators.shapes import split_into

_Type = OpSchema.AttrType


@dataclass(frozen=True)
class _Step:
    """Where a call's tokens lie in each sequence."""

    longest: int
    capacity: int
    starts: Node
    """`[batch, 1]`, as are the `ends`."""
    ends: Node
    """Tokens from here on are padding."""
    places: Node
    """`[batch, tokens]`."""
    is_chunk: bool
    """The node counts the tokens that are not padding, and only those are stored."""


@converts_contrib(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? position_ids? "
    "attention_bias? head_sink? k_scale? v_scale? q_norm_weight? k_norm_weight? query_seqlens?",
    limits="not a quantised cache, `sliding_window_cache` or `qk_output`",
    causal=1,
    do_rotary=0,
    k_norm_epsilon=_Type.FLOAT,
    k_quant_type="NONE",
    kv_cache_bit_width=0,
    kv_num_heads=_Type.INT,
    local_window_size=-1,
    num_heads=_Type.INT,
    q_norm_epsilon=_Type.FLOAT,
    qk_norm_epsilon=1e-6,
    qk_output=0,
    rotary_interleaved=0,
    scale=0.0,
    sliding_window_cache=0,
    smooth_softmax=-1,
    softcap=0.0,
    v_quant_type="NONE",
)
def group_query_attention(call: Call, *unused: Node | None) -> list[Node]:
    refuse(call, "k_scale", "v_scale", k_quant_type="NONE", v_quant_type="NONE", kv_cache_bit_width=0)
    refuse(call, sliding_window_cache=0, qk_output=0)
    queries, keys, values = _heads(call)
    batch, groups, new, size = keys.shape
    if new == 0 or named_inputs(call).keys() & {"past_key", "past_value"}:
        past_keys = shaped(call, "past_key", batch, groups, None, size)
        past_values = shaped(call, "past_value", *past_keys.shape)
    else:
        past_keys = past_values = ops.full((batch, groups, 0, size), 0, keys.dtype)
    step = _step(call, batch, queries.shape[2], past_keys.shape[2])
    queries, keys = _normalised(call, "q", queries), _normalised(call, "k", keys)
    if call["do_rotary"]:
        places, interleaved = _rotary_places(call, step), bool(call["rotary_interleaved"])
        queries, *turned = rotated(call, places, queries, *[keys] * (new != 0), interleaved=interleaved)
        keys = turned[0] if turned else keys
    presents = _present(past_keys, keys, step), _present(past_values, values, step)
    keys, values = (ops.narrow(each, 2, 0, step.longest) for each in presents)
    return [attend(call, queries, keys, values, _mask(call, queries, step), _sinks(call, queries)), *presents]


def _heads(call: Call) -> list[Node]:
    query, heads, groups = shaped(call, "query", None, None, None), call["num_heads"], call["kv_num_heads"]
    if groups < 1 or heads % groups:
        raise ShapeError(f"num_heads must be a multiple of kv_num_heads, but they are {heads} and {groups}")
    given = named_inputs(call)
    if not given.keys() & {"key", "value"}:
        return split_into(split_heads(query, heads + 2 * groups), 1, [heads, groups, groups])
    queries = split_heads(query, heads)
    batch, _, tokens, size = queries.shape
    # A layer that reads another's cache has no keys of its own.
    new = 0 if shaped(call, "key", None, None, None).shape[1] == 0 else tokens
    return [queries, *(split_heads(shaped(call, name, batch, new, groups * size), groups) for name in ("key", "value"))]


def _step(call: Call, batch: int, tokens: int, past: int) -> _Step:
    longest = call.scalar("total_sequence_length", is_size=True)
    if provably(longest < tokens):
        raise ShapeError(f"total_sequence_length must be at least the {tokens} new tokens, but is {longest}")
    call.context.assume(longest - tokens)

    def by_sequence(name: str, stop: int) -> Node:
        counts = shaped(call, name, batch, *[1] * (named_inputs(call)[name].rank - 1))
        return ops.cast(ops.checked(ops.reshape(counts, (batch, 1)), 0, stop, name), DType.i64)

    ends, is_chunk = ops.add(by_sequence("seqlens_k", longest), 1), "query_seqlens" in named_inputs(call)
    counts = by_sequence("query_seqlens", tokens + 1) if is_chunk else ops.apply("min", ends, tokens)
    capacity = larger(past, longest)
    latest = smaller(past, capacity - tokens) if is_chunk else past
    starts = ops.checked(ops.sub(ends, counts), 0, latest + 1, "the count of past tokens that seqlens_k implies")
    return _Step(longest, capacity, starts, ends, ops.add(starts, ops.iota((1, tokens), 1)), is_chunk)


def _normalised(call: Call, role: str, x: Node) -> Node:
    if not (weight := shaped_if_given(call, f"{role}_norm_weight", x.shape[3])):
        return x
    epsilon = call.get(f"{role}_norm_epsilon", call["qk_norm_epsilon"])
    return normalization.scale_and_shift(normalization.rms_norm(x, [3], epsilon), weight, None, [3])


def _rotary_places(call: Call, step: _Step) -> Node:
    if not (given := shaped_if_given(call, "position_ids", *step.places.shape)):
        # A chunk's padding may lie past the last angle.
        return ops.apply("min", step.places, ops.sub(step.ends, 1)) if step.is_chunk else step.places
    if step.is_chunk:
        return given
    # A first prompt counts on from the very first position, in every sequence.
    tokens, given = given.shape[1], ops.cast(given, DType.i64)
    counted = ops.add(ops.narrow(ops.narrow(given, 0, 0, 1), 1, 0, 1), ops.iota((1, tokens), 1))
    return ops.select(ops.apply("eq", ops.scalar(step.longest, DType.i64), tokens), counted, given)


def _present(past: Node, new: Node, step: _Step) -> Node:
    """Each sequence's past, then its new rows, then zeros."""
    (batch, _, tokens, _), length = new.shape, past.shape[2]
    starts, ends = (ops.reshape(each, (batch, 1, 1, 1)) for each in (step.starts, step.ends))
    if tokens == 0:
        if length < step.longest:
            raise ShapeError(f"with no new keys, the past {past.type} must hold all {step.longest} tokens")
        return ops.select(ops.apply("lt", ops.iota((length, 1), 0), ends), past, 0)
    if step.capacity != length:
        past = ops.concat([past, ops.full(ops.replaced(past.shape, 2, step.capacity - length), 0, past.dtype)], 2)
    kept = ops.select(ops.apply("lt", ops.iota((step.capacity, 1), 0), starts), past, 0)
    places = ops.reshape(step.places, (batch, 1, tokens, 1))
    new = ops.select(ops.apply("lt", places, ends), new, 0) if step.is_chunk else new
    return ops.scatter(kept, ops.broadcast(places, new.shape), new, 2)


def _mask(call: Call, queries: Node, step: _Step) -> Node:
    (batch, tokens), key = step.places.shape, ops.iota((step.longest,), 0)
    is_seen = ops.apply("lt", key, ops.reshape(step.ends, (batch, 1, 1, 1)))
    if call.choice("causal", 1, 0):
        age = ops.sub(ops.reshape(step.places, (batch, 1, tokens, 1)), key)
        is_seen = ops.apply("and", is_seen, ops.apply("le", 0, age))
        if call["local_window_size"] >= 0:
            is_seen = ops.apply("and", is_seen, ops.apply("lt", age, call["local_window_size"]))
    else:
        refuse(call, local_window_size=-1)
    bias = attention_bias(call, queries, step.longest) or ops.constant(0, queries.dtype.arithmetic)
    return ops.select(is_seen, bias, -math.inf)


def _sinks(call: Call, queries: Node) -> Node | None:
    if sinks := shaped_if_given(call, "head_sink", queries.shape[1]):
        return ops.reshape(sinks, (sinks.size, 1, 1))
    return ops.constant(0, queries.dtype) if call["smooth_softmax"] == 1 else None
