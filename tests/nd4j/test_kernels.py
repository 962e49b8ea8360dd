"""What the compiled products cost, in kernels and in arithmetic."""

import pytest

import foldwise as fw
from foldwise.frontends import nd4j
from tests.nd4j.products import FLAGS

SIZE = 64


@pytest.fixture
def squares():
    return [nd4j.input(name, (SIZE, SIZE)) for name in "xyz"]


def kernels(outputs):
    return fw.compile(outputs, target="cpu").kernels


@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_transposes_and_scaling_cost_no_kernel(flags, squares):
    x, y, z = squares
    assert len(kernels(nd4j.matmul(x, y, *flags, alpha=2.0, beta=3.0, z=z))) <= len(kernels(nd4j.matmul(x, y)))


@pytest.mark.parametrize("flags", FLAGS, ids=str)
def test_the_gradients_cost_two_products(flags, squares):
    x, y, eps = squares
    forward, backward = kernels(nd4j.matmul(x, y)), kernels(nd4j.matmul_bp(x, y, eps, *flags, alpha=2.0))
    assert len(backward) <= 2 * len(forward)
    assert sum(kernel.flops for kernel in backward) == 2 * sum(kernel.flops for kernel in forward)


def test_an_unread_z_costs_nothing(squares):
    x, y, z = squares
    with_z, without = kernels(nd4j.matmul(x, y, z=z)), kernels(nd4j.matmul(x, y))
    assert [kernel.bytes_moved for kernel in with_z] == [kernel.bytes_moved for kernel in without]
