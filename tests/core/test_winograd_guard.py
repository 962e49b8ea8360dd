"""Each output of Winograd's convolution answers only to its own window, against NumPy in f64."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import Graph
from foldwise.compiler.nn import convolution
from foldwise.compiler.ops import Window
from foldwise.compiler.stages import lower, optimise
from foldwise.schedules.backend import Backend
from foldwise.schedules.cpu.winograd.patches import Patches
from tests.support import random

IMAGE, FILTERS = (2, 32, 13, 15), (40, 32, 3, 3)


@pytest.fixture(params=["F(2,3)", "F(4,3)", "F(6,3)", "F(4,3) whole", "F(6,3) rows"])
def winograd(request, monkeypatch):
    """Compiles a convolution by those weights: with each size of patch, and with each way to transform an input."""
    size, _, way = request.param.partition(" ")
    monkeypatch.setattr(Backend, "knobs_for", lambda *_: {"winograd": size, "filters": way})

    def compiled(weights, image=IMAGE):
        windows = [Window(3, padding=(1, 1))] * (len(image) - 2)
        filters = ops.input("w", weights.shape) if way else ops.constant(weights)
        model = fw.compile(Graph({"y": convolution.conv(ops.input("x", image), filters, windows)}))
        assert size in model.kernels[0].schedule and way in model.kernels[0].schedule
        return (lambda x: model(x=x, w=weights)) if way else model

    return compiled


def convolved(x, weights):
    axes = tuple(range(2, x.ndim))
    windows = sliding_window_view(np.pad(x.astype("f8"), [(0, 0)] * 2 + [(1, 1)] * len(axes)), [3] * len(axes), axes)
    image, taps = "xyz"[: len(axes)], "ijk"[: len(axes)]
    with np.errstate(invalid="ignore"):
        return np.einsum(f"nc{image}{taps},oc{taps}->no{image}", windows, weights.astype("f8"))


def assert_right(got, x, weights):
    want, size = convolved(x, weights), convolved(np.abs(x), np.abs(weights))
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    assert (np.abs(got[is_finite] - want[is_finite]) <= 1e-4 * size[is_finite]).all()


@pytest.mark.parametrize("value", [-9999, 1e6, -1e36, np.inf, np.nan])
def test_an_outlier_stays_in_its_windows(winograd, value):
    x, weights = random(*IMAGE), random(*FILTERS)
    x[0, :, 3, 3] = x[1, 5, 12, 14] = x[1, 31, 6, 0] = value
    assert_right(winograd(weights)(x), x, weights)


def test_zeros_stay_zeros(winograd):
    x, weights = random(*IMAGE), random(*FILTERS)
    x[0, :, 2:9, 5:] = x[1] = 0
    x[1, 3, 7, 7] = 1e-30
    assert_right(winograd(weights)(x), x, weights)


def test_a_channel_in_large_units_hides_no_outlier(winograd):
    x, weights = random(*IMAGE), random(*FILTERS)
    x[:, 0] *= 1e6
    weights[:, 0] /= 1e6
    x[0, 1, 5, 5] = -1e6
    assert_right(winograd(weights)(x), x, weights)


def test_huge_pixels_do_not_overflow_the_transform(winograd):
    x, weights = np.sign(random(*IMAGE)) * np.float32(3e38), random(*FILTERS) / 1000
    assert_right(winograd(weights)(x), x, weights)


def test_a_volume(winograd):
    x, weights = random(1, 16, 4, 9, 8), random(20, 16, 3, 3, 3)
    x[0, :, 1, 4, 4], x[0, :, :, :4, :3] = np.nan, 0
    assert_right(winograd(weights, x.shape)(x), x, weights)


def test_integer_weights_count_exactly(winograd):
    x, weights = np.rint(3 * random(*IMAGE)), np.rint(3 * random(*FILTERS))
    assert np.array_equal(winograd(weights)(x), convolved(x, weights))


def test_positive_weights_keep_the_sign(winograd):
    x, weights = np.abs(random(*IMAGE)), np.abs(random(*FILTERS))
    weights[0, 0] *= 1e-12
    x[:, 1:], weights[0, 0, 1, 1] = 0, 1e-30
    weights[1, 0, ::2] *= 1e-12
    assert_right(winograd(weights)(x), x, weights)


@pytest.mark.parametrize("ignored", [np.s_[:, :, 2], np.s_[7, 3]], ids=["taps", "channel"])
def test_an_output_is_deaf_to_what_its_filter_ignores(winograd, ignored):
    x, weights = np.zeros(IMAGE, "f4"), random(*FILTERS)
    weights[ignored] = 0
    x[:, 3, ::3], x[:, 4, :, ::3] = 1, ignored == (7, 3)
    x[:, 4, :7] = 0
    assert_right(winograd(weights)(x), x, weights)


def test_an_infinite_weight_reaches_only_its_own_output(winograd):
    x, weights = random(*IMAGE), random(*FILTERS)
    weights[3, 5, 1, 1] = np.inf
    assert_right(winograd(weights)(x), x, weights)


def test_ordinary_data_is_not_convolved_directly(winograd):
    """The two round differently, so few outputs are equal by chance."""
    x, weights = np.maximum(random(*IMAGE), 0), random(*FILTERS)
    model = winograd(weights)
    spoiled = x * np.float32(2.0**90)
    is_same = model(spoiled) == model(x) * np.float32(2.0**90)
    assert is_same.mean(axis=1).max() < 0.8


def upsampled_convolution(first, rows, padding):
    image = ops.narrow(ops.repeat(ops.input("x", (1, 8, 7, 16)), (1, 2, 2, 1)), 1, first, rows)
    windows = [Window(3, padding=padding), Window(3, padding=(1, 1))]
    return Graph({"y": convolution.conv(ops.move_axis(image, 3, 1), ops.constant(random(16, 16, 3, 3)), windows)})


@pytest.mark.parametrize(("first", "rows", "padding"), [(0, 14, (1, 1)), (1, 10, (0, 0)), (0, 13, (1, 1))], ids=str)
def test_an_upsampled_image(first, rows, padding, monkeypatch):
    monkeypatch.setattr(Backend, "knobs_for", lambda *_: {"winograd": "F(4,3)"})
    graph, x = upsampled_convolution(first, rows, padding), random(1, 8, 7, 16)
    np.testing.assert_allclose(fw.compile(graph)(x), fw.compile(graph, "reference")(x), atol=1e-3)


def test_a_point_is_skipped_only_if_every_patch_has_its_pixels_in_pairs():
    skipped = 0
    for first, rows, before, after in itertools.product((0, 1), range(9, 15), range(3), range(3)):
        kernel = lower(optimise(upsampled_convolution(first, rows, (before, after)))).steps[-1].kernel
        sources = [*[None] * before, *((first + row) // 2 for row in range(rows)), *[None] * 12]
        for size in (2, 4, 6):
            if Patches(kernel, kernel.anchor, size).is_doubled[0]:
                covered = -(-kernel.anchor.output_image[0] // size) * size
                assert sources[1 : covered + 1 : 2] == sources[2 : covered + 1 : 2], (first, rows, before, after, size)
                skipped += 1
    assert skipped > 50


def test_the_slices_of_a_deep_volume_are_shared_but_no_outlier_is(monkeypatch):
    monkeypatch.setattr(Backend, "knobs_for", lambda *_: {"winograd": "F(4,3)"})
    x, weights = random(2, 16, 9, 6, 7), random(16, 16, 3, 3, 3)
    x[0, 3, 8, 2, 2], x[1, :, 0, 5, 6] = np.nan, 1e9
    y = convolution.conv(ops.input("x", x.shape), ops.constant(weights), [Window(3, padding=(1, 1))] * 3)
    assert_right(fw.compile(Graph({"y": y}))(x), x, weights)
