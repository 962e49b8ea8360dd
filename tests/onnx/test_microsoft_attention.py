"""ONNX Runtime's attention ops, beside ONNX Runtime."""

import numpy as np
import pytest

from foldwise.compiler.errors import ArgumentError
from tests.onnx.test_microsoft_support import (
    agree,
    assert_close,
    by_foldwise,
    by_onnxruntime,
    compiled_once,
    integers,
    one_node,
    rules_of,
)
from tests.support import random

pytestmark = pytest.mark.external

PROJECTED = {"input": random(2, 3, 6), "weights": random(6, 24) / 2, "bias": random(24)}
MASKS = {
    "ends": np.int32([5, 2]),
    "ends and starts": np.int32([5, 6, 1, 4]),
    "ends and offsets": np.int32([5, 2, 0, 3, 6, 0, 7, 14]),
    "keys": integers(2, 2, 7),
    "pairs": integers(2, 2, 3, 7),
    "one": np.int32([[0], [1]]),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, unidirectional):
    inputs = {**PROJECTED, "mask_index": MASKS[mask], "past": random(2, 2, 2, 4, 4)}
    agree("Attention", inputs, 2, num_heads=2, unidirectional=unidirectional, mask_filter_value=-3.0)


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ({"past": random(2, 2, 2, 0, 4)}, {"outputs": 2, "unidirectional": 1}),
        ({}, {"qkv_hidden_sizes": [6, 6, 12], "scale": 0.3}),
        ({"attention_bias": random(1, 2, 3, 3), "mask_index": np.int32([2, 3])}, {"unidirectional": 1}),
        ({"attention_bias": random(2, 1, 3, 3)}, {}),
        (
            {"mask_index": np.int32([[0, 1, 1], [1, 1, 1]])},
            {"unidirectional": 1, "mask_filter_value": -3.4028234663852886e38},
        ),
    ],
)
def test_attention(inputs, options):
    agree("Attention", PROJECTED | inputs, num_heads=2, **options)


def test_a_mask_for_the_longest_sequence_is_cut_to_fit():
    mask, inputs = integers(2, 2, 1, 9, 9), {**PROJECTED, "past": random(2, 2, 2, 4, 4)}
    whole, cut = (
        one_node("Attention", {**inputs, "mask_index": each}, 2, num_heads=2) for each in (mask, mask[:, 0, 4:7, :7])
    )
    assert_close(by_foldwise(*whole), by_onnxruntime(*cut), 1e-3)


def test_rotary_attention_is_its_parts():
    past, angles = random(2, 2, 1, 4, 8), np.outer(np.arange(7), 10000 ** -(np.arange(2) / 2)).astype(np.float32)
    tables = {"position_ids": np.int64([4]), "cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
    *turning, value = np.split(PROJECTED["input"] @ PROJECTED["weights"] + PROJECTED["bias"], 3, -1)
    options = {"num_heads": 1, "rotary_embedding_dim": 4}
    query, key = (by_onnxruntime(*one_node("RotaryEmbedding", {"input": x, **tables}, **options))[0] for x in turning)
    parts = {"query": query, "key": key, "value": value, "past_key": past[0], "past_value": past[1]}
    y, *present = by_onnxruntime(*one_node("MultiHeadAttention", parts, 3, num_heads=1, unidirectional=1))
    whole = one_node("Attention", {**PROJECTED, "past": past}, 2, do_rotary=1, unidirectional=1, **options)
    assert_close(by_foldwise(*whole), [y, np.stack(present)])


@pytest.mark.parametrize(("columns", "dtype"), [((), np.uint8), ((24,), np.int8)])
def test_quantised_attention(columns, dtype):
    inputs = {
        "input": integers(256, 2, 3, 6, dtype=np.uint8),
        "weight": integers(64, 6, 24, dtype=dtype),
        "bias": PROJECTED["bias"],
        "input_scale": np.array(0.01, np.float32),
        "weight_scale": np.asarray(abs(random(*columns)) / 50),
        "mask_index": MASKS["ends"],
        "input_zero_point": np.array(120, np.uint8),
        "weight_zero_point": np.asarray(integers(64, *columns, dtype=dtype)),
        "past": random(2, 2, 2, 4, 4),
    }
    agree("QAttention", inputs, 2, num_heads=2, unidirectional=1)


SELF = {name: random(2, 3, 8, seed=seed) for seed, name in enumerate(("query", "key", "value"))}
PAST = {"past_key": random(2, 2, 4, 4), "past_value": random(2, 2, 4, 4, seed=1)}


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ({}, {}),
        (
            {"key": random(2, 7, 8), "value": random(2, 7, 12), "bias": random(28), "key_padding_mask": MASKS["keys"]},
            {},
        ),
        ({"key": PAST["past_key"], "value": PAST["past_value"], "bias": random(24)}, {"scale": 0.2}),
        ({"bias": random(24), "attention_bias": random(2, 2, 3, 7), **PAST}, {"outputs": 3, "unidirectional": 1}),
        ({"key_padding_mask": MASKS["pairs"], **PAST}, {"outputs": 3, "mask_filter_value": -2.0}),
        ({"key_padding_mask": np.int32([1, 2])}, {}),
    ],
)
def test_multi_head_attention(inputs, options):
    agree("MultiHeadAttention", SELF | inputs, num_heads=2, **options)


def test_packed_heads_are_the_same_heads():
    packed = np.stack([each.reshape(2, 3, 2, 4) for each in SELF.values()], 3)
    expected = by_onnxruntime(*one_node("MultiHeadAttention", SELF, num_heads=2))
    for inputs in ({"query": packed}, {"query": SELF["query"], "key": packed[:, :, :, 1:]}):
        assert_close(by_foldwise(*one_node("MultiHeadAttention", inputs, num_heads=2)), expected)


def test_one_compile_serves_every_length_of_a_growing_past(monkeypatch):
    def inputs(batch, tokens, past):
        mask = np.ones((batch, past + tokens), np.int32)
        mask[0, 1:2] = 0
        return {
            **PROJECTED,
            "input": random(batch, tokens, 6),
            "mask_index": mask,
            "past": random(2, batch, 2, past, 4),
        }

    sizes = {"input": ("batch", "tokens", 6), "mask_index": ("batch", "total"), "past": (2, "batch", 2, "past", 4)}
    options = {"sizes": sizes, "weights": ["weights", "bias"], "num_heads": 2, "unidirectional": 1}
    proto, _ = one_node("Attention", inputs(1, 1, 1), 2, **options)
    model = compiled_once(proto, monkeypatch)
    for shape in [(2, 5, 0), (2, 1, 5), (1, 3, 20)]:
        arguments = {name: x for name, x in inputs(*shape).items() if name in sizes}
        assert_close(model.run(arguments).values(), by_onnxruntime(proto, arguments))
    assert {"attention", "streamed"} & set(rules_of(model))


def grouped(tokens, past, lengths, total=None, dtype=np.float32):
    """Four heads of 16 features, in two groups. `lengths` include the new tokens."""
    batch = len(lengths)
    shapes = {"query": (batch, tokens, 64), "key": (batch, tokens, 32), "value": (batch, tokens, 32)}
    shapes |= {} if past is None else dict.fromkeys(("past_key", "past_value"), (batch, 2, past, 16))
    inputs = {name: random(*shape, seed=seed, dtype=dtype) for seed, (name, shape) in enumerate(shapes.items())}
    return inputs | {
        "seqlens_k": np.int32(lengths) - 1,
        "total_sequence_length": np.array(total or max(lengths), np.int32),
    }


GROUPS = {"num_heads": 4, "kv_num_heads": 2}
CACHES = {"cos_cache": np.cos(random(12, 8)), "sin_cache": np.sin(random(12, 8))}
STEPS = {
    "no past": (3, None, [3, 3]),
    "padded prompt": (5, 0, [5, 2]),
    "padded prompt into a buffer": (5, 9, [3, 5]),
    "token": (1, 5, [6, 3]),
    "token into a buffer": (1, 9, [4, 7]),
    "second prompt": (3, 4, [7]),
    "second prompt into a buffer": (3, 9, [7], 9),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "feature",
    ["plain", "packed", "rotary", "interleaved", "positions", "window", "sinks", "smooth", "bias", "both ways"],
)
def test_group_query_attention(step, feature):
    inputs = grouped(*STEPS[step])
    (batch, tokens, _), total = inputs["query"].shape, int(inputs["total_sequence_length"])
    if feature == "packed":
        inputs["query"] = np.concatenate([inputs.pop(name) for name in ("query", "key", "value")], -1)
    more, options = {
        "packed": (CACHES, {"do_rotary": 1}),
        "rotary": (CACHES, {"do_rotary": 1, "scale": 0.1}),
        "interleaved": (CACHES, {"do_rotary": 1, "rotary_interleaved": 1}),
        "positions": ({**CACHES, "position_ids": integers(7, batch, tokens, dtype=np.int64)}, {"do_rotary": 1}),
        "window": ({}, {"local_window_size": 2}),
        "sinks": ({"head_sink": random(4)}, {}),
        "smooth": ({}, {"smooth_softmax": 1}),
        "bias": ({"attention_bias": random(batch, 1, tokens, total)}, {"softcap": 1.5}),
        "both ways": ({}, {"causal": 0}),
    }.get(feature, ({}, {}))
    agree("GroupQueryAttention", inputs | more, 3, **GROUPS, **options)


def test_partly_rotated_heads():
    inputs = grouped(1, 5, [6, 3]) | CACHES
    inputs |= {name: inputs[name].reshape(2, 1, 5, 32) for name in PAST}
    agree("GroupQueryAttention", inputs, 3, num_heads=2, kv_num_heads=1, do_rotary=1)


def test_half_precision():
    inputs = grouped(1, 5, [6, 3], dtype=np.float16) | {name: np.float16(each) for name, each in CACHES.items()}
    agree("GroupQueryAttention", inputs, 3, do_rotary=1, tolerance=4e-3, **GROUPS)


@pytest.mark.parametrize("step", [(4, 4, [4, 4]), (1, 6, [6, 3])])
def test_a_layer_that_reads_the_cache_of_another(step):
    inputs = grouped(*step) | CACHES | dict.fromkeys(("key", "value"), random(2, 0, 32))
    agree("GroupQueryAttention", inputs, 3, do_rotary=1, **GROUPS)


@pytest.mark.parametrize("more", [{}, {"position_ids": integers(7, 2, 3, dtype=np.int64)}])
@pytest.mark.parametrize("step", [(3, 9, [7, 2], 9), (3, 9, [3, 2], 3)])
def test_padded_chunks(step, more):
    inputs = grouped(*step) | CACHES | more | {"query_seqlens": np.int32([3, 1])}
    case = one_node("GroupQueryAttention", inputs, 3, do_rotary=1, **GROUPS)
    found, expected = by_foldwise(*case), by_onnxruntime(*case)
    found[0][1, 1:] = expected[0][1, 1:]  # what padding gives is not specified
    assert_close(found, expected)


def test_normalised_heads():
    inputs, weights = grouped(1, 5, [6, 3]) | CACHES, {"query": random(16), "key": random(16, seed=1)}
    normalised = dict(inputs)
    for (name, weight), epsilon in zip(weights.items(), (0.5, 0.1), strict=True):
        heads = inputs[name].reshape(2, -1, 16)
        normalised[name] = (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weight).reshape(2, 1, -1)
        inputs[f"{name[0]}_norm_weight"] = weight
    fused = one_node("GroupQueryAttention", inputs, 3, do_rotary=1, qk_norm_epsilon=0.5, k_norm_epsilon=0.1, **GROUPS)
    assert_close(
        by_foldwise(*fused), by_onnxruntime(*one_node("GroupQueryAttention", normalised, 3, do_rotary=1, **GROUPS))
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [((1, 5, [7], 6), "seqlens_k must be from 0 to 5"), ((1, 5, [8]), "past tokens"), ((1, 12, [13]), "a position")],
)
def test_a_length_that_does_not_fit_fails_the_call(step, message):
    with pytest.raises(ArgumentError, match=message):
        by_foldwise(*one_node("GroupQueryAttention", grouped(*step) | CACHES, do_rotary=1, **GROUPS))
