"""Each standard op that works on a tensor, at the sizes that real networks give it."""

from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.parser import parse_graph, parse_node

from benchmarks.onnx_cases.forms import (
    OpCase,
    Operand,
    boxes,
    byte_weight,
    case,
    distinct,
    integers,
    mask,
    normal,
    uniform,
    weight,
)

UNTIMED = {
    *("Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"),  # pass their operand on
    *("EyeLike", "Shape", "Size"),  # read only its shape
    *("Constant", "ConstantOfShape", "RandomNormal", "RandomUniform", "Range"),  # read no tensor
    *("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"),  # likewise
    *("If", "Optional", "OptionalGetElement", "OptionalHasElement", "SequenceMap"),  # are resolved at import
    *("Bernoulli", "BitCast", "DequantizePacked", "Det", "MaxRoiPool", "Multinomial"),  # are in no network that we know
    "SimplifiedLayerNormalization",  # is ONNX Runtime's name for RMSNormalization
    *("SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength"),
}

MAP = (1, 256, 56, 56)  # ResNet-50's first stage
TOKENS = (1, 384, 768)  # BERT-base
SCORES = (1, 12, 384, 384)  # its attention
VOCABULARY = 151936  # Qwen's

feature_map, tokens, scores, image = normal(*MAP), normal(*TOKENS), normal(*SCORES), normal(1, 3, 720, 1280)
positive, within_one, flags = uniform(0.1, 4, *MAP), uniform(-0.99, 0.99, *MAP), mask(0.5, *SCORES)
words = integers(2**31, *TOKENS, dtype="uint32")


def _bytes(*shape: int) -> Operand:
    return integers(256, *shape, dtype="uint8")


def _with_some(value: float) -> Operand:
    return scores.map(lambda array: np.where(array > 2, np.float32(value), array))


_OF_ANY_NUMBER = (
    *("Abs", "Asinh", "Atan", "Ceil", "Celu", "Cos", "Cosh", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid"),
    *("HardSwish", "LeakyRelu", "Mish", "Neg", "Relu", "Round", "Selu", "Shrink", "Sigmoid", "Sign", "Sin", "Sinh"),
    *("Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
)
_LESS_ONE = "one = Constant<value_float=1.0>(); e = Exp(x0); y = Sub(e, one)"
_PLUS_ONE = "one = Constant<value_float=1.0>(); sum = Add(x0, one); y = Log(sum)"

UNARY = [
    *(case(op, "", feature_map) for op in _OF_ANY_NUMBER),
    *(case(op, "", positive) for op in ("Log", "Reciprocal", "Sqrt")),
    *(case(op, "", within_one) for op in ("Acos", "Asin", "Atanh", "Tan")),
    case("Acosh", "", uniform(1, 4, *MAP)),
    case("Gelu", "by tanh", normal(1, 256, 3072), approximate="tanh"),
    case("Swish", "", feature_map, opset=24),
    case("Expm1", "", feature_map, opset=29, spelt_out=_LESS_ONE),
    case("Log1p", "", positive, opset=29, spelt_out=_PLUS_ONE),
    case("Clip", "ReLU6", normal(1, 96, 112, 112), 0.0, 6.0),
    case("IsInf", "", _with_some(np.inf)),
    case("IsNaN", "", _with_some(np.nan)),
    case("Not", "", flags),
    case("BitwiseNot", "", words),
    case("Cast", "f32 to f16", tokens, to=TensorProto.FLOAT16),
    case("Cast", "bytes to f32", _bytes(1, 720, 1280, 3), to=TensorProto.FLOAT),
    case("Cast", "f32 to i64", uniform(0, 1000, *TOKENS), to=TensorProto.INT64),
    case("CastLike", "f16 to f32", tokens.astype("float16"), 0.0),
    case("RandomNormalLike", "SDXL latents", normal(4, 4, 128, 128)),
    case("RandomUniformLike", "dropout noise", tokens),
]

BINARY = [
    *(case(op, "", feature_map, feature_map) for op in ("Add", "Max", "Mean", "Min", "Sub")),
    *(case(op, "", scores, normal(384, 1)) for op in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")),
    *(case(op, "", flags, mask(0.5, 384, 384)) for op in ("And", "Or", "Xor")),
    *(case(op, "", words, words) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    case("Add", "bias", tokens, weight(768)),
    case("Mul", "channel gates", feature_map, normal(1, 256, 1, 1)),
    case("Div", "by rows", tokens, uniform(0.5, 2, 1, 384, 1)),
    case("Sum", "of three", feature_map, feature_map, feature_map),
    case("Pow", "square", tokens, 2.0),
    case("Pow", "gamma", positive, 2.2),
    case("Mod", "i64", integers(10**6, *TOKENS), 80),
    case("Mod", "phases", uniform(0, 100, *TOKENS), 6.2832, fmod=1),
    case("Equal", "segment ids", integers(8, 1024, 1), integers(8, 1, 1024)),
    case("BitShift", "", words, np.uint32(4), direction="RIGHT"),
    case("PRelu", "", feature_map, weight(256, 1, 1)),
    case("Where", "attention mask", mask(0.5, 384, 384), scores, -1e4),
    case(
        "SwiGLU", "", *[normal(1, 128, 4864)] * 2, opset=28, spelt_out="s = Sigmoid(x0); g = Mul(x0, s); y = Mul(g, x1)"
    ),
    case("GeGLU", "", *[normal(1, 1024, 1280)] * 2, opset=29, spelt_out="g = Gelu(x0); y = Mul(g, x1)"),
]

_RUNNING_LOG_SUM = "axis = Constant<value_int=-1>(); e = Exp(x0); sum = CumSum(e, axis); y = Log(sum)"

REDUCTIONS = [
    *(case(f"Reduce{kind}", "last axis", tokens, [-1]) for kind in ("L1", "L2", "LogSumExp", "Mean", "Min")),
    *(case(f"Reduce{kind}", "last axis", scores, [-1]) for kind in ("Max", "Sum", "SumSquare")),
    *(case(f"Reduce{kind}", "channels", feature_map, [1]) for kind in ("Max", "Mean")),
    case("ReduceMean", "pixels", feature_map, [2, 3]),
    case("ReduceSum", "first axis", normal(384, 3072), [0]),
    case("ReduceSum", "all", positive),
    case("ReduceLogSum", "last axis", positive, [-1]),
    case("ReduceProd", "last axis", uniform(0.9, 1.1, 4096, 128), [-1]),
    case("ArgMax", "vocabulary", normal(1, VOCABULARY), axis=-1),
    case("ArgMax", "segmentation", normal(1, 21, 256, 256), axis=1),
    case("ArgMin", "codebook", normal(750, 1024), axis=-1),
    case("Hardmax", "", normal(750, 1024)),
    case("CumSum", "last axis", uniform(0, 1, 4, VOCABULARY), -1),
    case("CumSum", "first axis", normal(1024, 512), 0),
    case("CumProd", "NeRF rays", uniform(0.9, 1, 4096, 128), -1, opset=26),
    case("LogCumSumExp", "", normal(1024, 256), axis=-1, opset=29, spelt_out=_RUNNING_LOG_SUM),
    case("TopK", "50 of a vocabulary", normal(1, VOCABULARY), [50], outputs=2),
    case("TopK", "2 of 8 experts", normal(4096, 8), [2], outputs=2),
    case("TopK", "20 neighbours", normal(1024, 1024), [20], outputs=2),
    case("TopK", "2000 proposals", normal(1, 182400), [2000], outputs=2),
    case("TopK", "whole sort", normal(1, 32000), [32000], outputs=2),
    case("TopK", "first axis", normal(8400, 80), [100], axis=0, outputs=2),
]

NORMS = [
    case("Softmax", "attention", scores),
    case("Softmax", "vocabulary", normal(1, VOCABULARY)),
    case("Softmax", "YOLO bins", normal(1, 16, 4, 8400), axis=1),
    case("LogSoftmax", "vocabulary", normal(32, 32000)),
    case("LayerNormalization", "BERT", tokens, weight(768), weight(768)),
    case("LayerNormalization", "Swin", normal(1, 3136, 96), weight(96), weight(96)),
    case("RMSNormalization", "", normal(1, 128, 4096), weight(4096), opset=23),
    case("BatchNormalization", "", feature_map, *[weight(256)] * 3, uniform(0.5, 2, 256).constant()),
    case("InstanceNormalization", "", normal(1, 64, 128, 128), weight(64), weight(64)),
    case("GroupNormalization", "", normal(1, 320, 64, 64), weight(320), weight(320), num_groups=32),
    case("MeanVarianceNormalization", "", feature_map, axes=[0, 2, 3]),
    case("LpNormalization", "last axis", tokens),
    case("LpNormalization", "channels", normal(1, 512, 38, 38), axis=1),
    case("LRN", "AlexNet", normal(1, 96, 55, 55), size=5),
    case("NegativeLogLikelihoodLoss", "segmentation", normal(1, 21, 256, 256), integers(21, 1, 256, 256)),
    case("SoftmaxCrossEntropyLoss", "vocabulary", normal(32, 32000), integers(32000, 32)),
]

_heads, _packed_heads, _cached = normal(*SCORES[:3], 64), uniform(-0.2, 0.2, 1, 128, 512), normal(1, 8, 2048, 128)
_BY_GATHERING = (
    "axes = Constant<value_ints=[1, 2]>(); rows = Unsqueeze(x0, axes); chosen = Gather(x1, x2); "
    "products = MatMul(rows, chosen); axis = Constant<value_ints=[2]>(); y = Squeeze(products, axis)"
)

PRODUCTS = [
    case("MatMul", "BERT", tokens, weight(768, 768)),
    case("MatMul", "one token", normal(1, 1, 2048), weight(2048, 2048)),
    case("MatMul", "attention scores", _heads, normal(1, 12, 64, 384)),
    case("Gemm", "classifier", normal(1, 2048), weight(1000, 2048), weight(1000), transB=1),
    case("Gemm", "box head", normal(300, 1024), weight(1024, 1024), weight(1024), transB=1),
    case("Einsum", "attention scores", _heads, _heads, equation="bhid,bhjd->bhij"),
    case("Einsum", "masks", normal(1, 100, 256), normal(1, 256, 64, 64), equation="bqc,bchw->bqhw"),
    case(
        "GroupedMatMul", "", normal(8, 512), weight(8, 512, 512), integers(8, 8, 2), opset=29, spelt_out=_BY_GATHERING
    ),
    case("Attention", "BERT", _heads, _heads, _heads, opset=23),
    case("Attention", "causal", _heads, _heads, _heads, is_causal=1, opset=23),
    case("Attention", "one token", normal(1, 32, 1, 128), _cached, _cached, opset=23),
    case(
        "LinearAttention",
        "",
        *[_packed_heads] * 3,
        q_num_heads=8,
        kv_num_heads=8,
        update_rule="linear",
        outputs=2,
        opset=27,
    ),
    case("RotaryEmbedding", "", _heads, weight(2048, 32), weight(2048, 32), distinct(2048, 1, 384), opset=23),
    case("DFT", "", normal(300, 512, 1), None, 1, onesided=1),
    # ONNX Runtime loses digits at a length that is no power of two.
    case("STFT", "Whisper", normal(1, 48000, 1), 160, uniform(0, 1, 400).constant(), 400, tolerance=1e-6),
]

_stage = normal(1, 64, 56, 56)
_PADDED, _HALVED = {"pads": [1] * 4}, {"strides": [2, 2]}

CONVOLUTIONS = [
    case("Conv", "3x3", _stage, weight(64, 64, 3, 3), weight(64), **_PADDED),
    case("Conv", "1x1", feature_map, weight(64, 256, 1, 1), weight(64)),
    case("Conv", "7x7 stem", normal(1, 3, 224, 224), weight(64, 3, 7, 7), pads=[3] * 4, **_HALVED),
    case("Conv", "depthwise 3x3", normal(1, 144, 56, 56), weight(144, 1, 3, 3), group=144, **_PADDED),
    case("Conv", "depthwise 7x7", normal(1, 384, 14, 14), weight(384, 1, 7, 7), group=384, pads=[3] * 4),
    case("Conv", "32 groups", normal(1, 256, 28, 28), weight(256, 8, 3, 3), group=32, **_PADDED),
    case("Conv", "1-D", normal(1, 80, 3000), weight(384, 80, 3), pads=[1, 1]),
    case("Conv", "1-D depthwise", normal(1, 512, 500), weight(512, 1, 31), group=512, pads=[15, 15]),
    case("Conv", "3-D", normal(1, 32, 16, 32, 32), weight(32, 32, 3, 3, 3), pads=[1] * 6),
    case("ConvTranspose", "U-Net", normal(1, 128, 64, 64), weight(128, 64, 2, 2), **_HALVED),
    case("ConvTranspose", "DCGAN", normal(1, 256, 16, 16), weight(256, 128, 4, 4), **_HALVED, **_PADDED),
    case("ConvTranspose", "1-D vocoder", normal(1, 256, 400), weight(256, 128, 16), strides=[8], pads=[4, 4]),
    case("CausalConvWithState", "Mamba", normal(1, 1536, 256), weight(1536, 1, 4), outputs=2, opset=27),
    case(
        "DeformConv",
        "",
        _stage,
        weight(64, 64, 3, 3),
        normal(1, 18, 56, 56),
        None,
        uniform(0, 1, 1, 9, 56, 56),
        **_PADDED,
    ),
    case("Col2Im", "", normal(1, 576, 3136), [56, 56], [3, 3], **_PADDED),
]

_one_of_each_window = Operand(lambda _: np.arange(64 * 112 * 112).reshape(1, 64, 112, 112)[..., ::2, 1::2].copy())

POOLS = [
    case("MaxPool", "3x3 stem", normal(1, 64, 112, 112), kernel_shape=[3, 3], **_HALVED, **_PADDED),
    case("MaxPool", "5x5 YOLO", normal(1, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4),
    case("MaxPool", "with indices", normal(1, 64, 112, 112), kernel_shape=[2, 2], **_HALVED, outputs=2),
    case("MaxUnpool", "", _stage, _one_of_each_window, kernel_shape=[2, 2], **_HALVED),
    case("AveragePool", "2x2", feature_map, kernel_shape=[2, 2], **_HALVED),
    case("AveragePool", "3x3 Inception", normal(1, 288, 35, 35), kernel_shape=[3, 3], **_PADDED),
    case("AveragePool", "1-D", normal(1, 512, 1500), kernel_shape=[2], strides=[2]),
    case("LpPool", "", feature_map, kernel_shape=[2, 2], **_HALVED),
    case("GlobalAveragePool", "7x7", normal(1, 2048, 7, 7)),
    *(case(f"Global{kind}Pool", "56x56", feature_map) for kind in ("Average", "Lp", "Max")),
]

_pyramid, _TWICE, _SMALL = normal(1, 256, 40, 40), [1.0, 1.0, 2.0, 2.0], [1, 3, 224, 224]
_COORDINATES = 1e-7
"""An NMSE. Noise, unlike a picture, changes a lot over the last bit of a coordinate."""

SAMPLING = [
    case("Resize", "nearest, up", _pyramid, None, _TWICE, mode="nearest"),
    case("Resize", "linear, up", _pyramid, None, _TWICE, mode="linear"),
    case("Resize", "cubic, up", normal(1, 384, 16, 16), None, None, [1, 384, 37, 37], mode="cubic"),
    case("Resize", "linear, down", image, None, None, _SMALL, mode="linear", tolerance=_COORDINATES),
    case("Resize", "antialiased, down", image, None, None, _SMALL, mode="linear", antialias=1, tolerance=_COORDINATES),
    case("Resize", "1-D", normal(1, 256, 1000), None, [1.0, 1.0, 4.0], mode="linear"),
    case("Upsample", "", _pyramid, _TWICE, opset=9),
    case("GridSample", "warp", normal(1, 32, 128, 128), uniform(-1, 1, 1, 128, 128, 2)),
    case("GridSample", "deformable attention", normal(8, 32, 80, 80), uniform(-1, 1, 8, 300, 4, 2)),
    case("AffineGrid", "", normal(4, 2, 3), [4, 3, 224, 224]),
    case(
        "RoiAlign",
        "",
        _pyramid,
        boxes(640, 100),
        integers(1, 100),
        output_height=7,
        output_width=7,
        sampling_ratio=2,
        spatial_scale=1 / 16,
    ),
]

MOVES = [
    case("Transpose", "heads", normal(1, 384, 12, 64), perm=[0, 2, 1, 3]),
    case("Transpose", "to channels last", feature_map, perm=[0, 2, 3, 1]),
    case("Transpose", "image to channels first", normal(1, 640, 640, 3), perm=[0, 3, 1, 2]),
    case("Concat", "channels", feature_map, _stage, axis=1),
    case("Concat", "KV cache", _cached, normal(1, 8, 1, 128), axis=2),
    case("Concat", "short last axis", normal(100000, 2), normal(100000, 2), axis=-1),
    case("Split", "channels", feature_map, axis=1, num_outputs=2, outputs=2),
    case("Split", "last axis", normal(1, 384, 2304), axis=-1, num_outputs=3, outputs=3),
    case(
        "SplitToSequence",
        "and ConcatFromSequence",
        _heads,
        axis=1,
        then=parse_node("y = ConcatFromSequence<axis=-1>(y0)"),
    ),
    case("Slice", "half of the last axis", _heads, [32], [64], [-1]),
    case("Slice", "every other pixel", image, [0, 0], [720, 1280], [2, 3], [2, 2]),
    case("Pad", "zeros", feature_map, [0, 0, 1, 1] * 2),
    case("Pad", "reflected", normal(1, 64, 128, 128), [0, 0, 3, 3] * 2, mode="reflect"),
    case("CenterCropPad", "", image, [640, 640], axes=[2, 3]),
    case("Expand", "grouped heads", normal(1, 8, 1, 256, 128), [1, 8, 4, 256, 128]),
    case("Tile", "queries", normal(1, 300, 256), [8, 1, 1]),
    case("Tile", "last axis", normal(1, 4096, 1), [1, 1, 128]),
    case("DepthToSpace", "pixel shuffle", feature_map, blocksize=2, mode="CRD"),
    case("SpaceToDepth", "", normal(1, 3, 640, 640), blocksize=2),
    case("Trilu", "", normal(1024, 1024), upper=0),
    case("ReverseSequence", "", normal(200, 16, 256), integers(200, 16)),
]

_permuted_rows = Operand(lambda rng: rng.random((1024, 1024), np.float32).argsort()[:, :64].copy())
_edges = integers(2708, 10556, 1).map(lambda nodes: nodes.repeat(64, axis=1))  # Cora's graph

INDEXING = [
    case("Gather", "embeddings", weight(30522, 128), integers(30522, 8, 384)),
    case("Gather", "last axis", normal(1, 84, 8400), integers(8400, 1000), axis=-1),
    case("GatherElements", "last axis", normal(12, 384, 512), integers(512, 12, 384, 384), axis=-1),
    case("GatherElements", "first axis", normal(8400, 256), integers(8400, 300, 256)),
    case("GatherND", "rows", normal(200, 200, 64), integers(200, 10000, 2)),
    case("GatherND", "elements", normal(1024, 1024), integers(1024, 100000, 2)),
    case("Scatter", "", normal(1024, 1024), _permuted_rows, normal(1024, 64), axis=1, opset=10),
    case("ScatterElements", "last axis", normal(1024, 1024), _permuted_rows, normal(1024, 64), axis=1),
    case("ScatterElements", "summed messages", normal(2708, 64), _edges, normal(10556, 64), reduction="add"),
    case("ScatterND", "pillars", normal(40000, 64), distinct(40000, 12000, 1), normal(12000, 64)),
    case("TensorScatter", "KV cache", _cached, normal(1, 8, 1, 128), integers(2048, 1), opset=24),
    case("OneHot", "", integers(1000, 512), 1000, [0.0, 1.0]),
    case("NonZero", "sparse", mask(0.01, 8400, 80)),
    case("NonZero", "dense", mask(0.5, 512, 512)),
    case("Compress", "rows", normal(8400, 84), mask(0.1, 8400), axis=0),
    case("Compress", "elements", normal(512 * 512), mask(0.5, 512 * 512)),
    case("Unique", "token ids", integers(30522, 8192), outputs=4),
    case("Unique", "few labels", integers(21, 256 * 256)),
    case("NonMaxSuppression", "YOLO", boxes(640, 1, 8400), uniform(0, 0.252, 1, 80, 8400), [100], [0.45], [0.25]),
    case("NonMaxSuppression", "proposals", boxes(800, 1, 4000), uniform(0, 1, 1, 1, 4000), [1000], [0.7]),
]

_NIBBLES = (
    "shape = Constant<value_ints=[1024, 512, 2]>(); pairs = Reshape(x0, shape); "
    "low, high = Split<axis=2, num_outputs=2>(pairs); four = Constant<value=uint8 {4}>(); "
    'raised = BitShift<direction="LEFT">(high, four); both = BitwiseOr(low, raised); '
    "axis = Constant<value_ints=[2]>(); y = Squeeze(both, axis)"
)
_FROM_NIBBLES = (
    "axis = Constant<value_ints=[2]>(); both = Unsqueeze(x0, axis); shifts = Constant<value=uint8[2] {0, 4}>(); "
    'lowered = BitShift<direction="RIGHT">(both, shifts); bits = Constant<value=uint8 {15}>(); '
    "pairs = BitwiseAnd(lowered, bits); shape = Constant<value_ints=[1024, 1024]>(); y = Reshape(pairs, shape)"
)

_TIES = 1e-6
"""The NMSE of bytes of which a few, being close to a tie, were rounded the other way."""
_zero, _middle = np.int8(0), np.uint8(128)


def _requantised(op_type: str, use: str, x: Operand, weights: Operand, scale: float, **attributes: Any) -> OpCase:
    operands = (x, 0.03, _middle, weights, 0.001, _zero, scale, _middle)
    return case(op_type, use, *operands, tolerance=_TIES, **attributes)


QUANTISED = [
    case("QuantizeLinear", "", feature_map, 0.03, _middle, tolerance=_TIES),
    case("DequantizeLinear", "", _bytes(*MAP), 0.03, _middle),
    case("DynamicQuantizeLinear", "", tokens, outputs=3, tolerance=_TIES),
    case("MatMulInteger", "", _bytes(*TOKENS), byte_weight(768, 768), _middle, _zero),
    _requantised("QLinearMatMul", "", _bytes(*TOKENS), byte_weight(768, 768), 0.1),
    case("ConvInteger", "", _bytes(1, 64, 56, 56), _bytes(64, 64, 3, 3).constant(), _middle, _middle, **_PADDED),
    _requantised("QLinearConv", "3x3", _bytes(1, 64, 56, 56), byte_weight(64, 64, 3, 3), 0.1, **_PADDED),
    _requantised(
        "QLinearConv", "depthwise", _bytes(1, 144, 56, 56), byte_weight(144, 1, 3, 3), 0.01, group=144, **_PADDED
    ),
    case("Pack", "", integers(16, 1024, 1024, dtype="uint8"), bits=4, opset=29, spelt_out=_NIBBLES),
    case("Unpack", "", _bytes(1024, 512), 1024, bits=4, opset=29, spelt_out=_FROM_NIBBLES),
]


def _recurrent(op_type: str, use: str, gates: int, batch: int, direction: str = "forward") -> OpCase:
    ways, width = 2 if direction == "bidirectional" else 1, 256
    matrix, biases = weight(ways, gates * width, width), weight(ways, 2 * gates * width)
    return case(op_type, use, normal(100, batch, width), matrix, matrix, biases, hidden_size=width, direction=direction)


_SELECTIVE_SCAN = parse_graph("""
    step (float[1536, 16] state, float[1536, 16] decay, float[1536, 16] x) => (float[1536, 16] next) {
        kept = Mul(state, decay)
        next = Add(kept, x)
    }""")
_EULER_STEP = parse_graph("""
    step (int64 count, bool going, float[4, 64, 64] x) => (bool still_going, float[4, 64, 64] next)
    <float interval = {0.02}> {
        still_going = Identity(going)
        slope = Tanh(x)
        change = Mul(slope, interval)
        next = Add(x, change)
    }""")

LOOPS = [
    _recurrent("LSTM", "one stream", gates=4, batch=1),
    _recurrent("LSTM", "both ways, batch 8", gates=4, batch=8, direction="bidirectional"),
    _recurrent("GRU", "", gates=3, batch=1),
    _recurrent("RNN", "", gates=1, batch=1),
    case(
        "Scan",
        "Mamba",
        normal(1536, 16),
        uniform(0, 1, 64, 1536, 16),
        normal(64, 1536, 16),
        body=_SELECTIVE_SCAN,
        num_scan_inputs=2,
    ),
    case("Loop", "Euler steps", 50, np.True_, normal(4, 64, 64), body=_EULER_STEP),
]

CASES = [
    *UNARY,
    *BINARY,
    *REDUCTIONS,
    *NORMS,
    *PRODUCTS,
    *CONVOLUTIONS,
    *POOLS,
    *SAMPLING,
    *MOVES,
    *INDEXING,
    *QUANTISED,
    *LOOPS,
]
