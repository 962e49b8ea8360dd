"""Convolution and pooling against direct loops, in every layout."""

import itertools

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import webnn
from tests.support import random


def run(target, operator, x, *constants, **options):
    b = webnn.GraphBuilder()
    y = getattr(b, operator)(b.input("x", x.shape, x.dtype), *map(b.constant, constants), **options)
    return fw.compile(b.build({"y": y}), target=target)(x)


def laid_out(array, layout, wanted):
    return np.einsum(f"{layout}->{wanted}", array)


def direct_conv(x, weights, groups, strides=(1, 1), dilations=(1, 1), padding=(0, 0, 0, 0)):
    x = np.pad(x, [(0, 0), (0, 0), padding[:2], padding[2:]])
    spans = (np.array(weights.shape[2:]) - 1) * dilations + 1
    y = np.zeros((len(x), len(weights), *((x.shape[2:] - spans) // strides + 1)))
    for output, row, column in np.ndindex(y.shape[1:]):
        channels = np.split(x, groups, 1)[output * groups // len(weights)]
        seen = channels[:, :, row * strides[0] :: dilations[0], column * strides[1] :: dilations[1]]
        y[:, output, row, column] = np.tensordot(seen[..., : weights.shape[2], : weights.shape[3]], weights[output], 3)
    return y


def direct_conv_transpose(x, weights, groups, strides, dilations=(1, 1), padding=(0, 0, 0, 0), output_padding=(0, 0)):
    sizes = (np.array(x.shape[2:]) - 1) * strides + (np.array(weights.shape[2:]) - 1) * dilations + 1 + output_padding
    y = np.zeros((len(x), groups, weights.shape[1], *sizes))
    for channel, row, column, i, j in np.ndindex(*x.shape[1:], *weights.shape[2:]):
        place = row * strides[0] + i * dilations[0], column * strides[1] + j * dilations[1]
        group = y[:, channel * groups // len(weights)]
        group[:, :, *place] += np.outer(x[:, channel, row, column], weights[channel, :, i, j])
    return y.reshape(len(x), -1, *sizes)[..., padding[0] : sizes[0] - padding[1], padding[2] : sizes[1] - padding[3]]


@pytest.mark.parametrize(
    ("image", "filter"), list(itertools.product(["nchw", "nhwc"], ["oihw", "hwio", "ohwi", "ihwo"]))
)
def test_conv_in_every_layout(image, filter, target):
    x, weights = random(2, 4, 7, 8), random(6, 2, 3, 2)
    options = {"groups": 2, "strides": (2, 1), "dilations": (1, 3), "padding": (1, 0, 2, 1)}
    operands = laid_out(x, "nchw", image), laid_out(weights, "oihw", filter)
    got = run(target, "conv2d", *operands, input_layout=image, filter_layout=filter, **options)
    np.testing.assert_allclose(laid_out(got, image, "nchw"), direct_conv(x, weights, **options), atol=1e-5)


@pytest.mark.parametrize(("image", "filter"), list(itertools.product(["nchw", "nhwc"], ["iohw", "hwoi", "ohwi"])))
def test_transposed_conv_in_every_layout(image, filter, target):
    x, weights = random(2, 4, 3, 4), random(4, 3, 3, 2)
    options = {"groups": 2, "strides": (2, 3), "dilations": (1, 2), "padding": (1, 0, 2, 1), "output_padding": (1, 2)}
    operands = laid_out(x, "nchw", image), laid_out(weights, "iohw", filter)
    got = run(target, "conv_transpose2d", *operands, input_layout=image, filter_layout=filter, **options)
    np.testing.assert_allclose(laid_out(got, image, "nchw"), direct_conv_transpose(x, weights, **options), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "weights", "options", "shape"),
    [
        ((1, 4, 5, 5), (6, 2, 3, 3), {"groups": 2}, (1, 6, 3, 3)),
        ((1, 4, 1, 10), (4, 1, 1, 3), {"groups": 4}, (1, 4, 1, 8)),
        ((1, 4, 1, 10), (4, 1, 1, 3), {"groups": 4, "padding": (0, 0, 2, 2)}, (1, 4, 1, 12)),
    ],
)
def test_grouped_and_depthwise_conv(x, weights, options, shape, target):
    got = run(target, "conv2d", random(*x), random(*weights), **options)
    assert got.shape == shape
    np.testing.assert_allclose(got, direct_conv(random(*x), random(*weights), **options), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "weights", "options", "shape"),
    [
        ((2, 3, 4, 4), (3, 2, 3, 3), {"groups": 1, "strides": (2, 2)}, (2, 2, 9, 9)),
        (
            (1, 4, 1, 5),
            (4, 1, 1, 3),
            {"groups": 4, "strides": (1, 2), "padding": (0, 0, 1, 1), "output_padding": (0, 1)},
            (1, 4, 1, 10),
        ),
    ],
)
def test_batched_and_depthwise_transposed_conv(x, weights, options, shape, target):
    got = run(target, "conv_transpose2d", random(*x), random(*weights), **options)
    assert got.shape == shape
    np.testing.assert_allclose(got, direct_conv_transpose(random(*x), random(*weights), **options), atol=1e-5)


def test_output_sizes_override_output_padding(target):
    x, weights = random(1, 2, 3, 3), random(2, 2, 3, 3)
    got = run(target, "conv_transpose2d", x, weights, strides=[3, 2], output_padding=[1, 1], output_sizes=[11, 7])
    np.testing.assert_allclose(got, direct_conv_transpose(x, weights, 1, (3, 2), output_padding=(2, 0)), atol=1e-5)


@pytest.mark.parametrize("operator", ["conv2d", "conv_transpose2d"])
def test_nothing_is_rounded_through_f16(operator, target):
    x, weights = np.full((1, 1, 1, 1), 70000, np.float32), np.full((1, 1, 1, 1), 1.0001, np.float32)
    assert run(target, operator, x, weights).item() == pytest.approx(70007, abs=0.01)


@pytest.mark.parametrize("choice", [{"output_shape_rounding": "ceil"}, {"output_sizes": [10, 10]}], ids=str)
@pytest.mark.parametrize(
    ("operator", "function"), [("max_pool2d", np.max), ("average_pool2d", np.mean), ("l2_pool2d", np.linalg.norm)]
)
def test_rounding_up_keeps_a_window_that_starts_past_the_input(operator, function, choice, target):
    x = random(1, 3, 17, 17) - 3
    want = np.zeros((1, 3, 10, 10))
    for channel, row, column in np.ndindex(3, 9, 9):
        window = x[0, channel, max(2 * row - 1, 0) : 2 * row + 1, max(2 * column - 1, 0) : 2 * column + 1]
        want[0, channel, row, column] = function(window)
    got = run(target, operator, x, window_dimensions=[2, 2], strides=[2, 2], padding=[1, 1, 1, 1], **choice)
    np.testing.assert_allclose(got, want, rtol=1e-5)


def test_a_dilated_pool_with_channels_last(target):
    x = random(2, 4, 3, 5)
    got = run(target, "max_pool2d", x, window_dimensions=[2, 1], dilations=[2, 1], layout="nhwc")
    np.testing.assert_array_equal(got, np.maximum(x[:, :2], x[:, 2:]))
