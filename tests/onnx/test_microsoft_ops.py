"""ONNX Runtime's fused ops beside ONNX Runtime, or beside NumPy where it has no kernel for the CPU."""

import math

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
)
from tests.support import nmse, random

X, SKIP = random(2, 3, 8), random(2, 3, 8, seed=1)
GAMMA, BETA, BIAS = (random(8, seed=seed) for seed in range(3))
CONV = {"X": random(2, 4, 6, 6), "W": random(6, 2, 3, 3), "B": random(6)}
GEMM = {"A": random(3, 8), "B": random(5, 8), "C": random(5)}
IDS = {"input_ids": integers(9, 2, 3), "segment_ids": integers(2, 2, 3), "mask": np.int32([[1, 1, 0], [1, 0, 0]])}
TABLES = {"word_embedding": random(9, 8), "position_embedding": random(5, 8), "gamma": GAMMA, "beta": BETA}
CACHES = {"cos_cache": random(9, 2), "sin_cache": random(9, 2, seed=1)}
PLACES = integers(9, 2, 3, dtype=np.int64)
STANDARD = {"domain": "", "opset": 11}

CASES = [
    ("Gelu", {"X": X}, {}),
    ("BiasGelu", {"A": X, "B": BIAS}, {}),
    ("FastGelu", {"X": X}, {}),
    ("FastGelu", {"X": X, "bias": BIAS}, {}),
    ("QuickGelu", {"X": X}, {}),
    ("QuickGelu", {"X": X}, {"alpha": 1.0}),
    ("LayerNormalization", {"X": X, "Scale": GAMMA, "B": BETA}, {**STANDARD, "outputs": 3}),
    ("SimplifiedLayerNormalization", {"X": X, "scale": GAMMA}, {**STANDARD, "outputs": 2}),
    ("SimplifiedLayerNormalization", {"X": X, "scale": X[0]}, {"domain": "", "axis": 1, "epsilon": 0.1}),
    ("SkipLayerNormalization", {"input": X, "skip": SKIP, "gamma": GAMMA, "beta": BETA, "bias": BIAS}, {"outputs": 4}),
    ("SkipLayerNormalization", {"input": X, "skip": SKIP[0], "gamma": GAMMA}, {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", {"input": X, "skip": SKIP[:1], "gamma": GAMMA, "bias": BIAS}, {"outputs": 4}),
    ("EmbedLayerNormalization", {**IDS, **TABLES, "segment_embedding": random(2, 8)}, {"outputs": 3}),
    (
        "EmbedLayerNormalization",
        {"input_ids": IDS["input_ids"], **TABLES, "position_ids": integers(5, 1, 3)},
        {"outputs": 2},
    ),
    ("RotaryEmbedding", {"input": X, "position_ids": PLACES, **CACHES}, {}),
    ("RotaryEmbedding", {"input": X, "position_ids": np.int64([4]), **CACHES}, {"interleaved": 1}),
    ("RotaryEmbedding", {"input": X, "position_ids": PLACES, **CACHES}, {"rotary_embedding_dim": 4, "num_heads": 1}),
    ("RotaryEmbedding", {"input": random(2, 5, 3, 4), "position_ids": PLACES, **CACHES}, {}),
    ("FusedMatMul", {"A": X, "B": SKIP}, {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", {"A": GAMMA, "B": SKIP}, {"transA": 1, "transB": 1}),
    (
        "FusedMatMul",
        {"A": random(4, 2, 3, 5), "B": random(4, 2, 3, 6)},
        {"transA": 1, "transBatchA": 1, "transBatchB": 1},
    ),
    ("TransposeMatMul", {"A": X, "B": SKIP}, {"transA": 1}),
    *(
        (
            "FusedGemm",
            GEMM,
            {
                "transB": 1,
                "beta": 2.0,
                "activation": name,
                **{f"activation_{each}": 0.25 + n for n, each in enumerate(names.split())},
            },
        )
        for name, names in {
            "Relu": "",
            "Softsign": "",
            "LeakyRelu": "alpha",
            "ThresholdedRelu": "alpha",
            "HardSigmoid": "alpha beta",
            "ScaledTanh": "alpha beta",
            "ParametricSoftplus": "alpha beta",
            "Selu": "alpha gamma",
        }.items()
    ),
    ("FusedConv", CONV, {"group": 2, "activation": "Tanh", "pads": [1, 0, 1, 0], "strides": [2, 1]}),
    ("FusedConv", CONV, {"group": 2, "activation": "Clip", "activation_params": [-1.0, 2.0]}),
    ("FusedConv", CONV, {"group": 2, "activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
    ("FusedConv", {**CONV, "Z": random(2, 6, 4, 4)}, {"group": 2, "activation": "Relu"}),
    (
        "NhwcMaxPool",
        {"x": integers(256, 2, 7, 6, 3, dtype=np.uint8)},
        {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1},
    ),
    ("GridSample", {"X": CONV["X"], "Grid": random(2, 3, 3, 2)}, {}),
    ("Trilu", {"X": X, "k": np.array(1)}, {"upper": 0}),
    ("Range", {"start": np.array(2), "limit": np.array(6)}, {}),
    ("ExpandDims", {"X": X, "axis": np.array(-2, np.int32)}, {}),
    ("GatherND", {"data": X, "indices": integers(2, 4, 2)}, {}),
    ("Pad", {"data": X, "pads": np.int64([[0, 1, 2, 0, 0, 1]]), "value": np.float32([3])}, {"weights": ["pads"]}),
    ("CDist", {"A": X[0], "B": GEMM["B"]}, {"metric": "euclidean"}),
    *(
        (
            "MatMulBnb4",
            {"A": random(3, 7), "B": integers(256, 32, dtype=np.uint8), "absmax": random(4)},
            {"K": 7, "N": 9, "block_size": 16, "quant_type": kind, "weights": ["B", "absmax"]},
        )
        for kind in (0, 1)
    ),
]


@pytest.mark.external
@pytest.mark.parametrize(("op", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_beside_onnxruntime(op, inputs, options):
    agree(op, inputs, **options)


@pytest.mark.external
def test_quantised_embedding():
    inputs = dict(IDS)
    shapes = {
        "word_embedding": (9, 8),
        "position_embedding": (5, 8),
        "segment_embedding": (2, 8),
        "gamma": (8,),
        "beta": (8,),
    }
    for number, (name, shape) in enumerate(shapes.items()):
        inputs[name if name == "segment_embedding" else f"{name}_quant"] = integers(
            256, *shape, dtype=np.uint8, seed=number
        )
        inputs[f"{name}_scale"] = np.array(0.01 * (number + 1), np.float32)
        inputs[f"{name}_zero_point"] = np.array(120 + number, np.uint8)
    agree("QEmbedLayerNormalization", inputs, 2)


def test_a_word_outside_the_table_fails_the_call():
    with pytest.raises(ArgumentError, match="index into word_embedding must be from 0 to 8, but found -1"):
        by_foldwise(*one_node("EmbedLayerNormalization", {"input_ids": np.int32([[-1]]), **TABLES}))


def experts(activation, **others):
    inner = 64 if activation == "swiglu" else 32
    inputs = {"input": random(2, 3, 32), "router_probs": random(6, 4)}
    inputs |= {"fc1_experts_bias": random(4, inner), "fc2_experts_bias": random(4, 32, seed=1)}
    options = {"k": 2, "activation_type": activation, **others}
    if activation == "swiglu":
        options |= {"swiglu_fusion": 1, "swiglu_limit": 1.5, "activation_alpha": 1.702, "activation_beta": 1.0}
    return inputs, options, {"fc1": inner, "fc2": 32}


@pytest.mark.external
@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
def test_experts(activation, normalize):
    inputs, options, widths = experts(activation, normalize_routing_weights=normalize)
    inputs |= {f"{name}_experts_weights": random(4, width, 32) / 4 for name, width in widths.items()}
    agree("MoE", inputs, **options)


def quantised_experts(bits, block, has_zeros, **others):
    inputs, options, widths = experts("swiglu", expert_weight_bits=bits, **others)
    for name, width in widths.items():
        shape = (4, width, 32 // block) if block else (4, width)
        inputs[f"{name}_experts_weights"] = integers(256, 4, width, 4 * bits, dtype=np.uint8)
        inputs[f"{name}_scales"] = abs(random(*shape)) / 2**bits
        if has_zeros:
            inputs[f"{name}_zero_points"] = integers(256, *shape[:-1], -(-shape[-1] * bits // 8), dtype=np.uint8)
    weights = [name for name in inputs if name.startswith("fc")]
    return inputs, options | {"weights": weights} | ({"block_size": block} if block else {})


@pytest.mark.external
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 0, False), (8, 0, True), (4, 0, True), (4, 16, True), (2, 16, False)]
)
def test_quantised_experts(bits, block, has_zeros):
    inputs, options = quantised_experts(bits, block, has_zeros, normalize_routing_weights=1)
    agree("QMoE", inputs, tolerance=1e-4, **options)


@pytest.mark.external
def test_quantised_experts_stay_packed_for_any_count_of_tokens(monkeypatch):
    inputs, options = quantised_experts(4, 32, False, normalize_routing_weights=1)
    sizes = {"input": ("batch", "tokens", 32), "router_probs": ("rows", 4)}
    proto, arguments = one_node("QMoE", inputs, sizes=sizes, **options)
    model = compiled_once(proto, monkeypatch)
    assert nmse(model(**arguments), *by_onnxruntime(proto, arguments)) < 1e-3  # activations are rounded to int8
    assert sum("grouped" in kernel.schedule for kernel in model.kernels) == 2


@pytest.mark.external
@pytest.mark.parametrize("normalize", [0, 1])
def test_quantised_experts_with_stated_shares(normalize):
    inputs, options = quantised_experts(4, 0, False, normalize_routing_weights=normalize)
    agree("QMoE", inputs | {"router_weights": abs(random(6, 4, seed=1))}, tolerance=1e-4, **options)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gives(expected, op, inputs, **options):
    assert_close(by_foldwise(*one_node(op, inputs, len(expected), **options)), [np.float32(each) for each in expected])


def test_biased_ops():
    total, weights = X + BIAS, random(8, 8)
    gives([total + SKIP], "BiasAdd", {"X": X, "bias": BIAS, "skip": SKIP})
    gives([total[..., :4] * gelu(total[..., 4:])], "BiasSplitGelu", {"X": X, "bias": BIAS})
    y = X @ weights + BIAS
    expected = y * sigmoid(math.sqrt(8 / math.pi) * (y + 0.044715 * y**3))
    gives([expected], "GemmFastGelu", {"X": X, "W": weights, "bias": BIAS})


@pytest.mark.parametrize(("is_inner", "bias"), [(1, SKIP[:, :1]), (0, SKIP[:1])])
def test_bias_softmax(is_inner, bias):
    powers = np.exp(X + bias)
    expected = powers / powers.sum(-1, keepdims=True)
    gives([expected], "BiasSoftmax", {"data": X, "bias": bias}, axis=2, is_inner_broadcast=is_inner)


def test_channels_last_conv():
    x, weights = random(2, 5, 4, 8), random(3, 2, 3, 8)
    patches = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (1, 2))
    gives(
        [np.einsum("nyxchw,ohwc->nyxo", patches, weights) + BIAS[:3]], "NhwcConv", {"X": x, "W": weights, "B": BIAS[:3]}
    )


def test_group_norms():
    def normalised(x):
        groups = x.reshape(2, 12, 2, 4)
        y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
        return y.reshape(x.shape) * GAMMA + BETA

    x, skip, affine = random(2, 3, 4, 8), random(2, 8), {"gamma": GAMMA, "beta": BETA}
    first = {"X": np.moveaxis(x, 3, 1), **affine}
    gives([np.moveaxis(normalised(x), 3, 1)], "GroupNorm", first, groups=2, activation=0, channels_last=0)
    y = normalised(total := x + skip[:, None, None] + BIAS)
    gives(
        [y * sigmoid(y), total], "SkipGroupNorm", {"X": x, **affine, "skip": skip, "bias": BIAS}, groups=2, activation=1
    )


@pytest.mark.parametrize("is_bidirectional", [0, 1])
@pytest.mark.parametrize("length", [1, 140])
def test_relative_position_bias(is_bidirectional, length):
    table, ahead = random(2, 32), np.arange(length) - np.arange(length)[:, None]
    buckets, distance = (16, abs(ahead)) if is_bidirectional else (32, np.maximum(-ahead, 0))
    exact = buckets // 2
    far = exact + (np.log2(np.maximum(distance, exact) / exact) * exact / np.log2(128 / exact)).astype(int)
    bucket = np.where(distance < exact, distance, np.minimum(far, buckets - 1)) + 16 * is_bidirectional * (ahead > 0)
    inputs = {"bias_table": table.reshape(32, 2), "query_length": np.array(length), "key_length": np.array(length)}
    gives([table[None, :, bucket]], "RelativePositionBias", inputs, is_bidirectional=is_bidirectional, max_distance=128)


def test_gated_position_bias():
    inputs = {"query_layer": X, "query_bias": BIAS, "rel_pos": random(1, 2, 3, 3)}
    inputs |= {"weight": random(4, 6), "bias": random(6), "eco_a": random(1, 2, 1, 1)}
    projected = (X + BIAS).reshape(2, 3, 2, 4).swapaxes(1, 2) @ inputs["weight"] + inputs["bias"]
    update, reset = (sigmoid(half.sum(-1, keepdims=True)) for half in np.split(projected, 2, -1))
    expected = (update * (reset * inputs["eco_a"] - 1) + 2) * inputs["rel_pos"]
    gives([expected], "GatedRelativePositionBias", inputs, num_heads=2)
