"""What ONNX's node tests leave out of the ops on boxes, determinants, bits and long signals."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import onnx as frontend
from tests.onnx.peer import assert_same, session_of
from tests.onnx.support import compiled, parse
from tests.support import nmse, random

BINS = "output_height = 3, output_width = 2, spatial_scale = 0.5"


def pooling(node):
    inputs = "float[2,16,height,width] x, float[count,4] boxes, int64[count] images, float[count,5] rows"
    return parse(f"g ({inputs}) => (y) {{ y = {node} }}")


def detections(count, height, width):
    """Some boxes overhang the image."""
    generator = np.random.default_rng(count)
    boxes = np.float32(generator.uniform(-1, [2 * width + 1, 2 * height + 1] * 2, (count, 4)))
    boxes = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
    images = generator.integers(2, size=count)
    return {
        "x": random(2, 16, height, width),
        "boxes": boxes,
        "images": images,
        "rows": np.float32(np.c_[images, boxes]),
    }


@pytest.mark.external
@pytest.mark.parametrize(
    ("node", "backend"),
    [
        (f"RoiAlign<{BINS}, sampling_ratio = 2>(x, boxes, images)", "cpu"),
        (f"RoiAlign<{BINS}>(x, boxes, images)", "cpu"),
        (f'RoiAlign<{BINS}, mode = "max">(x, boxes, images)', "reference"),
        ("MaxRoiPool<pooled_shape = [3, 2], spatial_scale = 0.5>(x, rows)", "reference"),
    ],
)
def test_one_graph_pools_any_count_of_boxes(node, backend):
    session, model = session_of(pooling(node)), fw.compile(frontend.load(pooling(node)).graph(), backend)
    for sizes in (1, 4, 5), (12, 31, 22):
        assert_same(model, detections(*sizes), session.run(None, detections(*sizes)))
    assert model(**detections(0, 4, 5)).shape == (0, 16, 3, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"images": [2]}, "the index of a box's image"), ({"boxes": [[0, 0, 1e9, 1e9]]}, "pixels along a bin")],
)
def test_a_box_that_cannot_be_pooled(change, message):
    with pytest.raises(fw.ArgumentError, match=f"RoiAlign#0: .*{message}"):
        compiled(pooling(f"RoiAlign<{BINS}>(x, boxes, images)"))(**detections(1, 4, 5) | change)


def test_determinants_of_any_size():
    model = fw.compile(frontend.load(parse("g (double[3,n,n] x) => (y) { y = Det(x) }")).graph(), "reference")
    for size in (1, 2, 9):
        x = np.stack([random(size, size), np.eye(size)[::-1], np.ones((size, size))])
        np.testing.assert_allclose(model(x), np.linalg.det(x))


def test_a_whole_offset_is_a_shift_along_each_of_three_axes():
    text = """g (float[1,2,4,5,6] x) => (y, shifted) {
        y = DeformConv(x, w, offsets)
        shifted = Conv<pads = [0, 2, 0, 1, 0, 0]>(x, w)
    }"""
    offsets = np.tile(np.float32([1, -2, 0]), 12).reshape(1, 36, 1, 1, 1) * np.ones((3, 4, 4), np.float32)
    y, shifted = compiled(parse(text, 19, w=random(3, 2, 2, 2, 3), offsets=offsets))(random(1, 2, 4, 5, 6))
    assert nmse(y, shifted[:, :, 1:, :-2]) < 1e-12


def test_the_bits_of_a_computed_half_are_those_of_its_rounding():
    x = random(9, dtype="float16")
    got = compiled(parse("g (float16[9] x) => (y) { s = Mul(x, x)  y = BitCast<to = 4>(s) }", 26))(x)
    np.testing.assert_array_equal(got, (x * x).view(np.uint16), strict=True)


@pytest.mark.parametrize("length", [4100, 4099], ids=["two factors", "prime"])
@pytest.mark.parametrize(
    ("inverse", "onesided", "parts", "function"),
    [(0, 0, 2, np.fft.fft), (1, 0, 2, np.fft.ifft), (0, 1, 1, np.fft.rfft), (1, 1, 2, np.fft.irfft)],
)
def test_a_long_transform(length, inverse, onesided, parts, function):
    text = f"g (double[batch,4000,{parts}] x) => (y) {{ y = DFT<inverse = {inverse}, onesided = {onesided}>(x, n) }}"
    x = random(2, 4000, parts, dtype="float64")
    got = compiled(parse(text, 20, n=np.int64(length)))(x)
    want = function(x @ [1, 1j] if parts == 2 else x[..., 0], length)
    np.testing.assert_allclose(got @ [1, 1j][: got.shape[-1]], want, atol=1e-9)
