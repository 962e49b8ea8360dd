"""A convolution's input gradient is a transposed convolution, wherever that gives the same answer."""

from functools import partial

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import reachable
from foldwise.compiler.nn.convolution import conv, patches
from foldwise.compiler.ops import Window
from tests.gradients.differences import check_core_gradients, run
from tests.support import random


def random_conv(seed):
    """A function of an image and weights over one to three axes, and arrays for both."""
    generator = np.random.default_rng(seed)
    axes, groups, batch, inputs, outputs = 1 + seed % 3, *generator.integers(1, 3, 4).tolist()
    windows = [Window(*generator.integers(1, 4, 3), tuple(generator.integers(0, 3, 2))) for _ in range(axes)]
    image = [max(window.span - sum(window.padding), 1) + int(generator.integers(0, 3)) for window in windows]
    x = random(batch, groups * inputs, *image)
    weights = random(groups * outputs, inputs, *(window.size for window in windows))
    return partial(conv, windows=windows, groups=groups), x, weights


@pytest.mark.parametrize("seed", range(9))
def test_random_convolutions_match_finite_differences(seed, target):
    function, *arrays = random_conv(seed)
    check_core_gradients(function, arrays, target)


@pytest.mark.parametrize("seed", range(9))
def test_no_patch_matrix_of_gradients_is_made(seed):
    function, x, weights = random_conv(seed)
    image = ops.input("x", x.shape)
    (dx,) = fw.grad(fw.Tensor(function(image, ops.constant(weights))), [fw.Tensor(image)])
    assert not any(isinstance(node.op, ops.OverlapAdd) for node in reachable([dx.node]))


WINDOWS = [Window(2, padding=(1, 0)), Window(2, padding=(1, 0))]

# Matrices `[2, 1, 8, 9]` of an image `[2, 2, 3, 3]` that a convolution would not make.
LOOKALIKES = {
    "padded with ones": lambda x: patches(x, WINDOWS, fill=1),
    "taps swapped": lambda x: ops.transpose(patches(x, WINDOWS), [0, 1, 3, 2, 4, 5]),
    "batch and channels swapped": lambda x: ops.transpose(patches(x, WINDOWS), [1, 0, 2, 3, 4, 5]),
    "taps and windows mixed": lambda x: ops.unfold(ops.unfold(x, 3, WINDOWS[1]), 2, WINDOWS[0]),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_product_that_only_looks_like_a_convolution(name):
    def product(x, weights):
        return ops.matmul(weights, ops.reshape(LOOKALIKES[name](x), (2, 1, 8, 9)))

    check_core_gradients(product, [random(2, 2, 3, 3), random(1, 1, 3, 8)], "reference")


def test_the_patches_have_a_gradient_of_their_own():
    x, weights = ops.input("x", (2, 2, 3, 3)), random(1, 1, 3, 8)
    columns = ops.reshape(patches(x, WINDOWS), (2, 1, 8, 9))
    gradients = fw.grad(fw.Tensor(ops.matmul(ops.constant(weights), columns)), [fw.Tensor(columns)])
    (got,) = run(gradients, "reference")
    np.testing.assert_allclose(got, np.broadcast_to(weights.sum(2)[..., None], columns.shape), atol=1e-6)


def test_both_gradients_of_a_large_convolution_need_less_memory_than_its_patches():
    x, weights = ops.input("x", (1, 128, 256, 256)), ops.input("weights", (128, 128, 3, 3))
    y = conv(x, weights, [Window(3, padding=(1, 1))] * 2)
    upstream = fw.Tensor(ops.input("upstream", y.shape))
    model = fw.compile(fw.grad(fw.Tensor(y), [fw.Tensor(x), fw.Tensor(weights)], upstream=upstream), target="cpu")
    patch_bytes = 9 * x.type.nbytes
    assert model.arena_bytes < patch_bytes / 2
