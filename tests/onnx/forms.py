"""The values to try for each op's operands and attributes, in all its versions.

`operands` are the first inputs. Any other name is an attribute or an input, whichever a version has, and `None` leaves
it out. `versions` limits a row to some forms of its ops, and `outputs` is how many the node names.
"""

import numpy as np

from tests.support import random

X, BOTH = random(2, 4, 5, 6), [0, 1]
ON_X = {"operands": [(X,)]}
CHANNELS = [random(4, seed=seed) for seed in (1, 2, 3)] + [np.abs(random(4, seed=4))]
ELEMENTS = [random(4, 5, 6, seed=seed) for seed in (1, 2, 3)] + [np.abs(random(4, 5, 6, seed=4))]
PLACES = np.argsort(random(2, 4, 5, 6, seed=1), 1)[:, :2] % 4
BOXES = np.float32([[0, 0, 5, 4], [1.3, 0.4, 2.2, 3.9], [-3, -2.5, 9, 8], [4, 3, 1, 1], [2, 2, 2, 2], [8, 9, 12, 11]])
IMAGES = np.int64([0, 1, 1, 0, 1, 0])
WINDOW = {"kernel_shape": [[3, 2]], "strides": [None, [2, 3]], "pads": [None, [1, 0, 2, 1]]}
PADDED = {**WINDOW, "auto_pad": [None, None, "VALID", "SAME_UPPER", "SAME_LOWER"]}
DILATED = {"dilations": [None, [2, 1]]}
SCALES = [[1.0, 1.0, 2.0, 3.0], [1.0, 1.0, 1.7, 2.5], [1.0, 1.0, 0.6, 0.7], [1.0, 1.0, 0.45, 1.5]]
COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"]
RESIZE = {
    **ON_X,
    "mode": ["nearest", "linear", "cubic"],
    "coordinate_transformation_mode": [*COORDINATES, "half_pixel_symmetric"],
    "nearest_mode": ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    "cubic_coeff_a": [None, -0.5],
    "exclude_outside": [0, 0, 1],
    "antialias": [0, 0, 1],
    "roi": [np.float32([])],
}


def recurrent(gates, directions, activations):
    operands = [random(5, 2, 3), random(directions, 4 * gates, 3, seed=1), random(directions, 4 * gates, 4, seed=2)]
    return {
        "operands": [operands],
        "B": [None, random(directions, 8 * gates, seed=3)],
        "sequence_lens": [None, np.int32([3, 5]), np.int32([0, 2])],
        **{name: [None, random(directions, 2, 4, seed=4)] for name in ("initial_h", "initial_c")},
        "P": [None, random(directions, 12, seed=5)],
        "direction": ["bidirectional"] if directions == 2 else ["forward", "reverse"],
        "activations": [None, activations * directions],
        "activation_alpha": [[0.3, 0.4] * directions],
        "activation_beta": [[0.6, 0.2] * directions],
        "hidden_size": [4],
        "outputs": [3 if gates == 4 else 2],
        "clip": [None, 0.7],
        "linear_before_reset": BOTH,
        "input_forget": BOTH,
    }


FORMS = [
    ("ArgMax ArgMin", {"operands": [(X.round(),)], "axis": [None, 2], "keepdims": BOTH, "select_last_index": BOTH}),
    ("AveragePool", {**ON_X, **PADDED, "ceil_mode": BOTH, "count_include_pad": BOTH}),
    ("AveragePool", {**ON_X, **WINDOW, **DILATED, "count_include_pad": BOTH}),
    ("AveragePool LpPool", {**ON_X, **WINDOW, **DILATED, "ceil_mode": BOTH, "p": [None, 1, 3]}),
    ("BatchNormalization", {"operands": [(X, *CHANNELS)], "epsilon": [None, 0.5], "spatial": [None, 1]}),
    ("BatchNormalization", {"operands": [(X, *ELEMENTS)], "spatial": [0], "versions": [7]}),
    (
        "BatchNormalization",
        {"operands": [(X, *CHANNELS)], "training_mode": [1], "momentum": [None, 0.5], "outputs": [3], "versions": [14]},
    ),
    ("BitCast Cast", {**ON_X, "to": [6]}),
    (
        "Celu Elu HardSigmoid LeakyRelu Selu ThresholdedRelu",
        {**ON_X, "alpha": [None, 0.3], "beta": [None, 0.2], "gamma": [None, 2.0]},
    ),
    ("Clip", {**ON_X, "min": [None, -0.5, 1.0], "max": [None, 0.5]}),
    ("Concat", {"operands": [(X, -X)], "axis": [1, -1]}),
    ("Conv", {"operands": [(X, random(6, 2, 3, 2), random(6))], **PADDED, "group": [2]}),
    ("Conv ConvTranspose", {"operands": [(X, random(4, 4, 3, 2))], **WINDOW, **DILATED}),
    (
        "ConvTranspose",
        {
            "operands": [(X, random(4, 3, 3, 2))],
            **PADDED,
            "strides": [None, [3, 2]],
            "group": [1, 2],
            "output_padding": [None, [1, 0]],
        },
    ),
    (
        "ConvTranspose",
        {
            "operands": [(X, random(4, 3, 3, 2))],
            **PADDED,
            "strides": [[2, 2]],
            "pads": [None],
            "output_shape": [[10, 11], [11, 12], [12, 13]],
        },
    ),
    ("CumSum CumProd", {**ON_X, "axis": [1, -1], "exclusive": BOTH, "reverse": BOTH}),
    (
        "DFT",
        {
            "operands": [(X[..., :1],), (X[..., :2],)],
            "axis": [None, 1, -2],
            "dft_length": [None, 3, 8],
            "inverse": BOTH,
        },
    ),
    ("DFT", {"operands": [(X[..., :1],)], "dft_length": [None, 3, 8], "onesided": [1]}),
    ("DFT", {"operands": [(X[..., :2],)], "axis": [1], "dft_length": [None, 7], "onesided": [1], "inverse": [1]}),
    (
        "DeformConv",
        {
            "operands": [(X, random(6, 2, 3, 2), 2 * random(2, 24, 2, 3))],
            "B": [None, random(6)],
            "mask": [None, random(2, 12, 2, 3)],
            "group": [2],
            "offset_group": [2],
            "strides": [[2, 3]],
            "pads": [[1, 0, 2, 2]],
            "dilations": [[2, 1]],
        },
    ),
    ("DepthToSpace SpaceToDepth", {"operands": [(random(1, 8, 4, 6),)], "blocksize": [2], "mode": [None, "CRD"]}),
    ("Det", {"operands": [(X[..., :5],), (X[0, 0, :1, :1],), (np.float32([[0, 1, 2], [0, 3, 4], [0, 5, 7]]),)]}),
    ("EyeLike", {"operands": [(X[0, 0],)], "k": [None, -1, 2], "dtype": [None, 7]}),
    ("Flatten Hardmax LogSoftmax Softmax", {**ON_X, "axis": [None, 0, 2, -1]}),
    ("GRU", recurrent(3, 1, ["HardSigmoid", "ScaledTanh"])),
    ("Gather GatherElements", {"operands": [(X, PLACES)], "axis": [1, -3]}),
    ("Gelu", {**ON_X, "approximate": [None, "tanh"]}),
    (
        "Gemm",
        {
            "operands": [(random(3, 3), random(3, 3, seed=1))],
            "C": [random(3), random(3, 1), 2.0],
            "alpha": [None, 0.5],
            "beta": [None, 0.0, 2.0],
            "transA": BOTH,
            "transB": BOTH,
        },
    ),
    (
        "GridSample",
        {
            "operands": [(X, random(2, 3, 4, 2))],
            "mode": [None, "nearest", "cubic", "bicubic"],
            "padding_mode": ["zeros", "border", "reflection"],
            "align_corners": BOTH,
        },
    ),
    (
        "InstanceNormalization GroupNormalization",
        {"operands": [(X, *CHANNELS[:2])], "epsilon": [None, 0.5], "num_groups": [4]},
    ),
    ("LRN", {**ON_X, "size": [1, 3], "alpha": [None, 0.5], "beta": [None, 0.3], "bias": [None, 2.0]}),
    ("LSTM", recurrent(4, 2, ["HardSigmoid", "ScaledTanh", "Softsign"])),
    ("LayerNormalization RMSNormalization", {"operands": [(X, random(6))], "axis": [None, 2], "epsilon": [None, 0.5]}),
    ("LpNormalization", {**ON_X, "axis": [None, 1], "p": [1, 2]}),
    ("LpPool MaxPool", {**ON_X, **PADDED, "ceil_mode": BOTH}),
    ("MaxPool", {**ON_X, **WINDOW, **DILATED, "ceil_mode": BOTH, "storage_order": BOTH, "outputs": [1, 2]}),
    (
        "MaxRoiPool",
        {
            "operands": [(X, np.c_[IMAGES.astype(np.float32), BOXES])],
            "pooled_shape": [[2, 3], [7, 7]],
            "spatial_scale": [None, 0.5],
        },
    ),
    ("MeanVarianceNormalization", {**ON_X, "axes": [None, [1, 3]], "versions": [9]}),
    (
        "MelWeightMatrix",
        {
            "num_mel_bins": [8, 80],
            "dft_length": [17, 400],
            "sample_rate": [16000, 22050],
            "lower_edge_hertz": [0.0, 125.0],
            "upper_edge_hertz": [3800.0, 8000.0],
            "output_datatype": [None, 11],
        },
    ),
    ("Mod", {"operands": [(np.int32([7, -7, 7, -7]), np.int32([3, 3, -3, -3]))], "fmod": BOTH}),
    ("OneHot", {"operands": [(PLACES[0, 0], np.int64(3), np.float32([2, 5]))], "axis": [None, 0, 1]}),
    (
        "Pad",
        {
            **ON_X,
            "pads": [[0, 0, 1, 2, 0, 0, 3, 0], [0, 0, -1, 2, 0, 0, 1, 0]],
            "mode": [None, "reflect", "edge", "wrap"],
            "value": [None, 2.0],
            "constant_value": [None, 2.0],
        },
    ),
    ("RNN", recurrent(1, 2, ["LeakyRelu"])),
    (
        "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
        "ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare",
        {"operands": [(np.abs(X),)], "axes": [None, [1, -1]], "keepdims": BOTH, "noop_with_empty_axes": BOTH},
    ),
    ("Resize Upsample", {**RESIZE, "scales": SCALES}),
    (
        "Resize",
        {
            **RESIZE,
            "scales": [np.float32([])],
            "sizes": [[2, 4, 15, 14], [2, 4, 1, 4], [2, 4, 3, 9]],
            "versions": [11, 18],
        },
    ),
    (
        "Resize",
        {
            **RESIZE,
            "axes": [[3, 2]],
            "sizes": [[9, 4], [4, 11]],
            "keep_aspect_ratio_policy": [None, "not_larger", "not_smaller"],
            "versions": [18],
        },
    ),
    (
        "Resize",
        {
            **RESIZE,
            "coordinate_transformation_mode": ["tf_crop_and_resize"],
            "roi": [[0.0, 0.0, 0.2, -0.3, 1.0, 1.0, 1.0, 1.2]],
            "extrapolation_value": [None, 9.0],
            "scales": SCALES,
            "versions": [11, 18],
        },
    ),
    ("ReverseSequence", {"operands": [(X[:, :2], np.int64([2, 1]))], "batch_axis": BOTH, "time_axis": BOTH}),
    (
        "RoiAlign",
        {
            "operands": [(X, BOXES, IMAGES)],
            "mode": ["avg", "max"],
            "coordinate_transformation_mode": [None, "output_half_pixel"],
            "sampling_ratio": [0, 1, 3],
            "output_height": [2, 7],
            "output_width": [3],
            "spatial_scale": [None, 0.5],
        },
    ),
    (
        "STFT",
        {
            "operands": [(random(2, 40, 1), np.int64(3))],
            "window": [None, random(8)],
            "frame_length": [8],
            "onesided": BOTH,
        },
    ),
    (
        "Scatter ScatterElements",
        {"operands": [(X, PLACES, X[:, 2:])], "axis": [1, -3], "reduction": [None, "add", "mul", "max", "min"]},
    ),
    ("Shape", {**ON_X, "start": [None, 1, -9], "end": [None, -1, 9]}),
    ("Shrink", {**ON_X, "bias": [None, 0.3], "lambd": [None, 1.0]}),
    (
        "Slice",
        {
            **ON_X,
            "starts": [[1, -2], [-9, 9]],
            "ends": [[9, -1], [0, -9]],
            "axes": [None, [3, 1]],
            "steps": [None, [2, -1]],
        },
    ),
    ("Split", {**ON_X, "axis": [1, -3], "split": [None, [1, 3]], "num_outputs": [None, 2], "outputs": [2]}),
    ("Squeeze Unsqueeze", {"operands": [(X[:1, :, :1],)], "axes": [None, [2], [2, 0], [-2]]}),
    ("TopK", {"operands": [(X.round(),)], "k": [2], "K": [[2]], "axis": [None, 1], "largest": BOTH, "outputs": [2]}),
    ("Transpose", {**ON_X, "perm": [None, [1, 3, 0, 2]]}),
    ("Trilu", {**ON_X, "k": [None, -1, 2], "upper": BOTH}),
    ("ArrayFeatureExtractor", {"operands": [(X, np.int64([[5, 0], [1, 1]])), (X[0, 0, 0], np.int64([2]))]}),
    (
        "Binarizer Normalizer",
        {
            "operands": [(X[0, 0] - 1,), (X[0, 0, 0],), (0 * X[0, 0],)],
            "threshold": [None, -0.5],
            "norm": ["MAX", "L1", "L2"],
        },
    ),
    (
        "LinearRegressor",
        {
            "operands": [(X[0, 0],), (X[0, 0, 0],)],
            "coefficients": [random(12).tolist()],
            "targets": [2],
            "intercepts": [None, [1.0, 2.0]],
        },
    ),
    (
        "Scaler",
        {
            "operands": [(X[0, 0],), (PLACES[0, 0],)],
            "offset": [random(6).tolist()],
            "scale": [random(6, seed=1).tolist()],
        },
    ),
]
