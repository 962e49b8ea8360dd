import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import nd4j
from tests.gradients.differences import central_differences
from tests.nd4j.products import FLAGS, PAIRINGS, Inputs, operands, product
from tests.support import random


@pytest.fixture
def given():
    return Inputs()


def differences(x, y, eps, flags, alpha):
    return central_differences(lambda x, y: (alpha * product(x, y, *flags) * eps).sum(), [x, y])


def check_every_setting(pairing, eps_for, given, target):
    outputs, wanted = [], []
    for flags in FLAGS:
        x, y = operands(pairing, *flags[:2])
        eps = eps_for(product(x, y, *flags).shape)
        outputs += nd4j.matmul_bp(given(x), given(y), given(eps), *flags, alpha=-2.0, beta=1.0)
        wanted += differences(x, y, eps, flags, alpha=-2.0)
    for position, (got, want) in enumerate(zip(given.run(outputs, target), wanted, strict=True)):
        assert (got.dtype, got.shape) == (np.float32, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=str(FLAGS[position // 2]))


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_every_transpose_setting_matches_finite_differences(pairing, given, target):
    check_every_setting(pairing, lambda shape: random(*shape, seed=2), given, target)


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_a_scalar_eps_stands_for_every_element(pairing, given):
    check_every_setting(pairing, lambda shape: np.float32(0.75), given, "reference")


@pytest.mark.parametrize(
    ("x", "y", "dx", "dy"),
    [
        ([1.0, 2, 3], [4.0, 5, 6], [4, 5, 6], [1, 2, 3]),
        ([[1.0], [2]], [[3.0, 4]], [[7], [7]], [[3, 3]]),
    ],
    ids=["dot product", "outer product"],
)
def test_products_that_libnd4j_differentiates_wrongly(x, y, dx, dy, given, target):
    found = given.run(nd4j.matmul_bp(given(x), given(y), 1.0), target)
    assert [each.tolist() for each in found] == [dx, dy]


def test_one_tensor_on_both_sides_has_a_gradient_for_each(given, target):
    x, eps = random(3, 3), random(3, 3, seed=1)
    tensor = given(x)
    dx, dy = given.run(nd4j.matmul_bp(tensor, tensor, given(eps)), target)
    np.testing.assert_allclose([dx, dy], [eps @ x.T, x.T @ eps], atol=1e-5)


def test_each_gradient_has_its_operands_type(given, target):
    x, y, eps = random(3, 4, dtype="float16"), random(4, 2, dtype="float64"), random(3, 2)
    dx, dy = given.run(nd4j.matmul_bp(given(x), given(y), given(eps)), target)
    np.testing.assert_allclose(dx, (eps @ y.T).astype(np.float16), rtol=1e-3, strict=True)
    np.testing.assert_allclose(dy, x.T.astype(np.float64) @ eps, rtol=1e-12, strict=True)


def test_an_empty_product_has_zero_gradients(given, target):
    dx, dy = given.run(nd4j.matmul_bp(given(random(3, 4)), given(random(4, 0)), given(random(3, 0))), target)
    np.testing.assert_array_equal(dx, np.zeros((3, 4), np.float32), strict=True)
    assert dy.shape == (4, 0)


def test_the_gradient_of_the_old_output_is_beta_times_eps(given, target):
    z, eps = given(random(3, 2)), random(3, 2, seed=1)
    result = nd4j.matmul(given(random(3, 4)), given(random(4, 2)), beta=0.5, z=z)
    np.testing.assert_array_equal(given.run(fw.grad(result, [z], upstream=given(eps)), target), [0.5 * eps])


def test_integers_and_a_misshapen_eps_are_refused(given):
    x, y = given(random(3, 4)), given(random(4, 2))
    with pytest.raises(fw.ShapeError, match=r"needs floats, but found i32\[3,4\]"):
        nd4j.matmul_bp(given(random(3, 4, dtype="int32")), y, 1.0)
    with pytest.raises(fw.ShapeError, match=r"product's shape \(2, 3\), but is f32\[3,2\]"):
        nd4j.matmul_bp(x, y, given(random(3, 2)), trans_z=True)
