"""Sorts, top k and partitions, against NumPy's stable sort."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import DType


def awkward(dtype, length):
    """With ties, both ends of the type, and for floats NaN and both zeros."""
    generator = np.random.default_rng(length)
    pool = [*dtype.limits, 0, 1, *([np.nan, -0.0] if dtype.is_float else [])]
    values = (generator.standard_normal((2, length)) * 40).astype(np.int64).astype(dtype.numpy)
    values[:, ::3] = np.array(pool, dtype.numpy)[generator.integers(len(pool), size=values[:, ::3].shape)]
    return values


@pytest.mark.parametrize("dtype", [DType.f32, DType.f64, DType.i64, DType.u32, DType.u64, DType.bool], ids=str)
def test_orders(dtype):
    x = ops.input("x", (2, "n"), dtype)
    up, down = (ops.argsort(x, 1, descending=each) for each in (False, True))
    model = fw.compile(fw.Graph({"up": up, "least": ops.narrow(up, 1, 0, 3), "most": ops.narrow(down, 1, 0, 5)}))
    for length in (5, 37, 700):
        values = awkward(dtype, length)
        rising, falling = (
            np.argsort(values, 1, kind="stable"),
            length - 1 - np.argsort(values[:, ::-1], 1, kind="stable"),
        )
        assert [each.tolist() for each in model(values)] == [
            each.tolist() for each in (rising, rising[:, :3], falling[:, ::-1][:, :5])
        ]
    schedules = {kernel.schedule for kernel in model.kernels}
    assert schedules >= ({"partition"} if dtype is DType.bool else {"argsort", "top-k"})
