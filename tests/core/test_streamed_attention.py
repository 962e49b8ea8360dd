"""Attention over a cache, against NumPy."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import ggml
from tests.support import nmse, random


def expected(q, k, v, mask):
    groups = len(q) // len(k)
    scores = q.astype(np.float64) @ k.repeat(groups, 0).swapaxes(1, 2) * 0.2 + mask
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = np.nan_to_num(weights / weights.sum(-1, keepdims=True))
    return (weights @ v.repeat(groups, 0)).swapaxes(0, 1)


def compiled(*arrays):
    names = ("q", "k", "v", "mask")
    tensors = [ggml.input(n, a.shape[::-1], f"f{8 * a.itemsize}") for n, a in zip(names, arrays, strict=False)]
    model = fw.compile(ggml.flash_attn_ext(*[*tensors, None][:4], 0.2), threads=2)
    assert [kernel.schedule.split()[0] for kernel in model.kernels] == ["streamed"]
    return model


@pytest.mark.parametrize(("tokens", "keys", "depth", "width"), [(1, 256, 64, 64), (7, 300, 40, 27), (150, 513, 32, 80)])
def test_any_mask(tokens, keys, depth, width):
    q, k, v = random(6, tokens, depth), random(2, keys, depth).astype("f2"), random(2, keys, width).astype("f2")
    generator, model = np.random.default_rng(0), compiled(q, k, v, np.zeros((tokens, keys), "f2"))
    for last in (0, 1, 64, 65, 200, keys):
        is_seen = np.arange(keys) < generator.integers(last // 2, last + 1, (tokens, 1))
        is_seen &= np.arange(keys) >= generator.integers(0, last // 2 + 1, (tokens, 1))
        is_seen[-1, :last][-1:] = True
        mask = np.where(is_seen, random(tokens, keys), -np.inf).astype("f2")
        unused_k, unused_v = k.copy(), v.copy()
        unused_k[:, last:] = unused_v[:, last:] = np.nan
        np.testing.assert_allclose(model(q, unused_k, unused_v, mask), expected(q, k, v, mask), atol=2e-5)


def test_no_mask():
    q, k, v = random(3, 2, 64), random(3, 1500, 64), random(3, 1500, 64)
    assert nmse(compiled(q, k, v)(q, k, v), expected(q, k, v, 0)) < 1e-12
