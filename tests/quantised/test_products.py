import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler.ops.blocks import FORMATS
from foldwise.frontends import ggml
from tests.quantised.blocks import decoded, weights


def activations(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def rounded(x, type):
    """To int8, with one scale for each group."""
    groups = x.reshape(-1, FORMATS[type].group)
    peaks = np.abs(groups).max(-1, keepdims=True)
    return (np.rint(groups.astype(np.float64) * (np.float32(127) / peaks)) * (peaks / 127)).reshape(x.shape)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def product(blocks, type, x, target="cpu", **options):
    model = fw.compile(ggml.mul_mat(ggml.constant(blocks, type), ggml.input("x", x.shape[::-1])), target, **options)
    return model(x), model


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("type", FORMATS)
def test_integer_products(type, rows):
    blocks, x = weights(type, (37, 512)), activations(rows, 512)
    y, model = product(blocks, type, x)
    assert [kernel.schedule.split()[:2] for kernel in model.kernels] == [["int8", type]]
    assert_close(y, rounded(x, type) @ decoded(blocks, type).T)
