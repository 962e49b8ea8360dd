"""What ONNX's node tests leave out: the older forms of ops, and corners of the newest."""

import numpy as np
import pytest

from tests.onnx.support import compiled, parse
from tests.support import random

X = random(1, 2, 3, 4)
CONSTANTS = {
    "scales": np.float32([1, 1, 2, 1]),
    "nothing": np.float32([]),
    "sizes": np.int64([1, 2, 3, 2]),
    "pads": np.int64([0, 0, 0, -1, 0, 0, 1, 0]),
    "half": np.float32(0.5),
    "pair": np.float32([2, 3]),
    "single": np.float32([2]),
}
PAIR = CONSTANTS["pair"][:, None, None]
PADDED = np.pad(X[..., 1:], [(0, 0), (0, 0), (0, 1), (0, 0)], constant_values=0.5)

# For each opset, the nodes that make y, and what y is.
CASES = {
    7: [
        ("y = Upsample<scales = [1.0, 1.0, 2.0, 1.0]>(x)", X.repeat(2, 2)),
        ("y = Slice<starts = [1], ends = [-1], axes = [3]>(x)", X[..., 1:-1]),
        ("y, unused = TopK<k = 2>(x)", -np.sort(-X)[..., :2]),
        ("y = Dropout<ratio = 0.5>(x)", X),
    ],
    9: [
        ("y = Upsample(x, scales)", X.repeat(2, 2)),
        ("y = Clip<max = 0.5>(x)", np.minimum(X, 0.5)),
        ("y = Pad<pads = [0, 0, 0, -1, 0, 0, 1, 0], value = 0.5>(x)", PADDED),
        (
            "y = BatchNormalization<epsilon = 1.0>(x, pair, pair, pair, pair)",
            (X - PAIR) / np.sqrt(PAIR + 1) * PAIR + PAIR,
        ),
    ],
    11: [
        ("y = Softmax(x)", np.exp(X) / np.exp(X).sum()),
        ("y = LogSoftmax<axis = 2>(x)", X - np.log(np.exp(X).sum((2, 3), keepdims=True))),
        ("y = Hardmax(x)", X.max() == X),
        ("y = Squeeze<axes = [-4]>(x)", X[0]),
        ("y = Unsqueeze<axes = [-1, 1]>(x)", X[:, None, ..., None]),
        ("unused, y = Split<axis = 3, split = [1, 3]>(x)", X[..., 1:]),
        ("unused, y = Split<axis = -1>(x)", X[..., 2:]),
        ("y = ReduceSum<axes = [1, -1], keepdims = 0>(x)", X.sum((1, 3))),
        ("y = ReduceMean(x)", X.mean(keepdims=True)),
        ('y = Clip(x, "", half)', np.minimum(X, 0.5)),
        ("y = Pad(x, pads, half)", PADDED),
        ("y = Resize(x, nothing, scales)", X.repeat(2, 2)),
        ('y = Resize<mode = "linear">(x, nothing, nothing, sizes)', (X[..., ::2] + X[..., 1::2]) / 2),
    ],
    18: [
        ("y = GroupNormalization<num_groups = 1, epsilon = 0.0>(x, single, single)", (X - X.mean()) / X.std() * 2 + 2),
        ("y = GlobalLpPool<p = 3>(x)", np.cbrt((np.abs(X) ** 3).sum((2, 3), keepdims=True))),
    ],
}


@pytest.mark.parametrize(
    ("opset", "nodes", "want"),
    [pytest.param(opset, nodes, want, id=f"{opset}: {nodes}") for opset in CASES for nodes, want in CASES[opset]],
)
def test_an_older_form(opset, nodes, want, target):
    got = compiled(parse(f"g (float[1,2,3,4] x) => (y) {{ {nodes} }}", opset, **CONSTANTS), target)(X)
    np.testing.assert_allclose(got, want.astype(np.float32), rtol=1e-5, atol=1e-6, strict=True)


def test_ceil_pooling_drops_a_window_that_starts_in_the_padding(target):
    text = """g (float[1,3,17,17] x) => (y) {
        y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)
    }"""
    x = random(1, 3, 17, 17)
    want = np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)], constant_values=-np.inf).reshape(1, 3, 9, 2, 9, 2).max((3, 5))
    np.testing.assert_array_equal(compiled(parse(text, 11), target)(x), want, strict=True)


def test_a_scale_that_f32_cannot_hold_still_lands_on_its_ties(target):
    text = """g (float[10] x) => (y) <float[1] scales = {0.6}> {
        y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", scales)
    }"""
    assert compiled(parse(text), target)(np.arange(10)).tolist() == [index * 10 // 6 for index in range(6)]


def test_an_lstm_clips_its_gates_but_not_its_cell_state(target):
    text = """g (float[1,1,1] x) => (h, c) <float[1,4,1] w = {1, 1, 1, 1}, float[1,1,1] start = {3}> {
        unused, h, c = LSTM<hidden_size = 1, clip = 0.5>(x, w, w, "", "", start, start)
    }"""
    gate = 1 / (1 + np.exp(-0.5))
    cell = gate * 3 + gate * np.tanh(0.5)
    np.testing.assert_allclose(np.ravel(compiled(parse(text), target)([[[9]]])), [gate * np.tanh(cell), cell], 1e-5)


def test_a_log_cumulative_sum_is_not_limited_as_loops_are(target):
    x = random(2, 5000) * 50
    got = compiled(parse("g (float[2,5000] x) => (y) { y = LogCumSumExp<axis = 1>(x) }", 29), target)(x)
    np.testing.assert_allclose(got, np.logaddexp.accumulate(x.astype(np.float64), 1), rtol=1e-5, atol=1e-5)
