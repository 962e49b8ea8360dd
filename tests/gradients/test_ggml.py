"""`fw.grad` of the ggml frontend's tensors."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import ggml
from tests.gradients.differences import central_differences, run
from tests.support import random

# Each case is a function of tensors, and their shapes in NumPy order.
CASES = {
    "conv_1d": (lambda w, x: ggml.conv_1d(w, x, 2, 1, 1), [(3, 2, 3), (2, 2, 6)]),
    "conv_transpose_2d": (lambda w, x: ggml.conv_transpose_2d_p0(w, x, 2), [(2, 3, 2, 3), (2, 2, 2, 2)]),
    "mul_mat with grouped heads": (ggml.mul_mat, [(2, 3, 4), (4, 2, 4)]),
    "rms_norm": (lambda x, scale: ggml.mul(ggml.rms_norm(x, 1e-5), scale), [(3, 4), (4,)]),
    "group_norm": (lambda x: ggml.group_norm(x, 2, 1e-5), [(1, 4, 2, 3)]),
    "causal soft_max": (lambda x: ggml.soft_max(ggml.diag_mask_inf(x, 0)), [(2, 3, 3)]),
    "overlapping view": (lambda x: ggml.view(x, (3, 4), (4, 8), 4), [(10,)]),
    "write in place": (lambda x, y: ggml.mul_inplace(ggml.sin(x), y), [(2, 3), (3,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name, target):
    function, shapes = CASES[name]
    arrays = {f"x{n}": random(*shape, seed=n) for n, shape in enumerate(shapes)}
    inputs = [ggml.input(name, ne=array.shape[::-1]) for name, array in arrays.items()]
    result = function(*inputs)
    weights, forward = random(*result.shape, seed=99), fw.compile(result, target="reference")
    # ggml computes in f32, so the step is long and the differences are coarse.
    wanted = central_differences(lambda *values: np.vdot(forward(*values), weights), arrays.values(), step=5e-3)
    found = run(fw.grad(result, inputs, upstream=ggml.constant(weights)), target, **arrays)
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=2e-3)


def test_a_state_descends_in_place(target):
    weights, goal = ggml.state("weights", ne=(3,)), ggml.input("goal", ne=(3,))
    (slope,) = fw.grad(ggml.sqr(ggml.sub(weights, goal)), [weights])
    step = fw.compile(ggml.sub_inplace(weights, ggml.scale(slope, 0.25)), target=target)
    for _ in range(3):
        step([8, -16, 0])
    np.testing.assert_array_equal(step.state["weights"], [7, -14, 0])
