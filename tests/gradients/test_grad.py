"""What `fw.grad` promises besides the slope of a smooth function."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.nn.normalization import softmax
from foldwise.frontends import nd4j, webnn
from tests.gradients.differences import run
from tests.support import random


@pytest.fixture
def b():
    return webnn.GraphBuilder()


def test_a_scalar_upstream_gradient_serves_every_element(b, target):
    x, y, dz = b.input("x", [3, 5]), b.input("y", [3, 5]), b.input("dz", [])
    (dx,) = run(fw.grad(b.mul(x, y), [x], upstream=dz), target, y=random(3, 5), dz=-1.5)
    np.testing.assert_array_equal(dx, -1.5 * random(3, 5))


def test_gradients_of_a_constant_an_intermediate_and_an_unused_tensor(b, target):
    x, unused, weights = b.input("x", [4]), b.input("unused", [2]), b.constant(random(4, seed=1))
    hidden = b.mul(x, weights)
    gradients = fw.grad(b.reduce_sum_square(hidden), [weights, hidden, unused])
    by_weights, by_hidden, by_unused = run(gradients, target, x=random(4))
    np.testing.assert_allclose(by_hidden, 2 * random(4) * random(4, seed=1), rtol=1e-6)
    np.testing.assert_allclose(by_weights, by_hidden * random(4), rtol=1e-6)
    np.testing.assert_array_equal(by_unused, [0, 0])


def test_a_gradient_has_the_frontend_and_type_of_its_tensor(b, target):
    half, matrix = b.input("half", [2, 3], "float16"), nd4j.input("matrix", [3, 4])
    by_half, by_matrix = fw.grad(nd4j.matmul(half, matrix), [half, matrix])
    assert isinstance(by_matrix, nd4j.Tensor)
    (negated,) = run([b.neg(by_half)], target, matrix=np.ones((3, 4)))
    np.testing.assert_array_equal(negated, np.full((2, 3), -4, np.float16), strict=True)


def test_a_gradient_has_a_gradient(b, target):
    x = b.input("x", [3])
    (slope,) = fw.grad(b.reduce_sum_square(b.sin(x)), [x])
    at = np.array([0, 0.5, 2])  # at 0 the first gradient passes through an exact zero
    (curvature,) = run(fw.grad(slope, [x]), target, x=at)
    np.testing.assert_allclose(curvature, 2 * np.cos(2 * at), rtol=1e-5)


def test_ties_and_corners(b, target):
    x = b.input("x", [4])
    gradients = [fw.grad(function(x), [x])[0] for function in (b.reduce_max, b.relu, b.abs)]
    found = run(gradients, target, x=[2, 0, 2, -1])
    np.testing.assert_array_equal(found, [[0.5, 0, 0.5, 0], [1, 0, 1, 0], [1, 0, 1, -1]])


def test_saturated_activations_have_finite_gradients(b, target):
    x = b.input("x", [2])
    gradients = [fw.grad(function(x), [x])[0] for function in (b.sigmoid, b.tanh, b.elu, b.softplus, b.gelu)]
    found = run(gradients, target, x=[-200, 200])
    np.testing.assert_allclose(found, [[0, 0], [0, 0], [0, 1], [0, 1], [0, 1]], atol=1e-6)


def test_a_branch_that_is_not_taken_makes_no_nan(b, target):
    x, zero = b.input("x", [3]), b.constant(0.0)
    guarded = b.where(b.greater(x, zero), b.reciprocal(b.sqrt(x)), zero)
    (dx,) = run(fw.grad(guarded, [x]), target, x=[-1, 0, 4])
    np.testing.assert_allclose(dx, [0, 0, -1 / 16], rtol=1e-6)


def test_a_fully_masked_row_has_a_zero_gradient(target):
    x = ops.input("x", [2, 3])
    first_weights = ops.narrow(softmax(x, zero_masked_rows=True), 1, 0, 1)
    scores = np.array([[0, 0, -np.inf], [-np.inf, -np.inf, -np.inf]])
    (dx,) = run(fw.grad(fw.Tensor(first_weights), [fw.Tensor(x)]), target, x=scores)
    np.testing.assert_allclose(dx, [[0.25, -0.25, 0], [0, 0, 0]], atol=1e-7)


def test_no_gradient_flows_through_integers(b, target):
    x = b.input("x", [2])
    truncated = b.cast(b.cast(x, "int32"), "float32")
    (dx,) = run(fw.grad(b.mul(x, truncated), [x]), target, x=[1.5, -2.5])
    np.testing.assert_array_equal(dx, [1, -2])


def test_a_deep_graph_needs_no_recursion(b):
    y = x = b.input("x", [2])
    for _ in range(3001):
        y = b.neg(y)
    np.testing.assert_array_equal(run(fw.grad(y, [x]), "reference"), [[-1, -1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, counts: fw.grad(x, x), "a tensor and a list of tensors"),
        (lambda x, counts: fw.grad(1.0, [x]), "a tensor and a list of tensors"),
        (lambda x, counts: fw.grad(x, [x], upstream=1.0), "upstream must be a tensor"),
        (lambda x, counts: fw.grad(x, [x], upstream=counts), r"upstream.* i32\[3\].* f32\[2\]"),
        (lambda x, counts: fw.grad(x, [counts]), r"need floats, but found i32\[3\]"),
        (lambda x, counts: fw.grad(counts, [x]), r"need floats, but found i32\[3\]"),
    ],
)
def test_bad_arguments_are_refused(b, call, message):
    with pytest.raises(fw.Error, match=message):
        call(b.input("x", [2]), b.input("counts", [3], "int32"))
