import ml_dtypes
import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import nd4j
from tests.nd4j.products import FLAGS, PAIRINGS, Inputs, operands, product
from tests.support import random


@pytest.fixture
def given():
    return Inputs()


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_every_transpose_setting_matches_numpy(pairing, given, target):
    outputs, wanted = [], []
    for flags in FLAGS:
        x, y = operands(pairing, *flags[:2])
        plain = product(x, y, *flags)
        z = random(*plain.shape, seed=2)
        outputs.append(nd4j.matmul(given(x), given(y), *flags, alpha=-2.0, beta=0.5, z=given(z)))
        wanted.append(-2 * plain + 0.5 * z)
    for flags, got, want in zip(FLAGS, given.run(outputs, target), wanted, strict=True):
        assert (got.dtype, got.shape) == (np.float32, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=str(flags))


@pytest.mark.parametrize("synonym", [nd4j.mmul, nd4j.gemm, nd4j.gemv, nd4j.dot])
def test_synonyms_are_batched_products_too(synonym):
    x, y = random(2, 3, 4), random(2, 5, 4)
    model = fw.compile(synonym(nd4j.constant(x), nd4j.input("y", y.shape), trans_y=True), target="reference")
    np.testing.assert_allclose(model(y), np.einsum("bmk,bnk->bmn", x, y), atol=1e-5)


def test_attention_sized_batches_with_a_transpose(target):
    shape = (32, 12, 128, 64)
    model = fw.compile(nd4j.matmul(nd4j.input("x", shape), nd4j.input("y", shape), trans_y=True), target=target)
    ones = np.ones(shape, np.float32)
    np.testing.assert_array_equal(model(ones, ones), np.full((32, 12, 128, 128), 64, np.float32), strict=True)


def test_z_is_not_read_when_beta_is_zero(target):
    x, y = random(3, 4), random(4, 2)
    z = nd4j.matmul(nd4j.input("x", x.shape), nd4j.constant(y), z=nd4j.input("z", (3, 2)))
    np.testing.assert_allclose(fw.compile(z, target=target)(x=x, z=np.full((3, 2), np.nan)), x @ y, atol=1e-5)


def test_empty_operands(given, target):
    def empty(*shape):
        return given(np.ones(shape, np.float32))

    z = random(3, 2)
    outputs = [
        nd4j.matmul(empty(3, 0), empty(0, 2)),
        nd4j.matmul(empty(3, 0), empty(0, 2), beta=2.0, z=given(z)),
        nd4j.matmul(empty(0), empty(0)),
        nd4j.matmul(empty(0, 4), empty(4, 2), trans_z=True),
        nd4j.matmul(empty(0, 3, 4), empty(0, 4, 2)),
    ]
    wanted = [np.zeros((3, 2)), 2 * z, np.zeros(()), np.zeros((2, 0)), np.zeros((0, 3, 2))]
    for got, want in zip(given.run(outputs, target), wanted, strict=True):
        np.testing.assert_array_equal(got, want.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("left", "right", "promoted"),
    [
        ("float32", "int8", "float32"),
        ("float16", "uint8", "float16"),
        ("float16", "float32", "float32"),
        ("float32", "int32", "float64"),
        ("float64", ml_dtypes.bfloat16, "float64"),
        ("float16", ml_dtypes.bfloat16, "float32"),
        (ml_dtypes.bfloat16, "int8", ml_dtypes.bfloat16),
        ("int64", "uint8", "int64"),
        ("int8", "uint8", "int16"),
        ("uint16", "uint32", "uint32"),
        ("int64", "uint64", "float64"),
    ],
)
def test_types_promote_without_loss(left, right, promoted, given, target):
    x, y = np.arange(6).reshape(2, 3), np.arange(12).reshape(3, 4)
    (got,) = given.run([nd4j.matmul(given(x.astype(left)), given(y.astype(right)))], target)
    np.testing.assert_array_equal(got, (x @ y).astype(promoted), strict=True)


def test_integers_are_exact_and_a_fraction_truncates(given, target):
    large, small = np.array([2**40 + 1, 3]), np.array([[7, -7]], np.int32)
    outputs = [
        nd4j.matmul(given(large), given([2**20 + 1, 1]), alpha=-3, beta=2, z=given(5)),
        nd4j.matmul(given(np.ones(1, np.int32)), given(small), alpha=0.5),
    ]
    exact, halved = given.run(outputs, target)
    assert exact.item() == -3 * ((2**40 + 1) * (2**20 + 1) + 3) + 10
    np.testing.assert_array_equal(halved, np.array([3, -3], np.int32), strict=True)


def test_half_floats_are_summed_and_scaled_in_f32(given, target):
    sixteens = given(np.full(4096, 16, np.float16))
    (got,) = given.run([nd4j.dot(sixteens, sixteens, alpha=1 / 1024)], target)
    np.testing.assert_array_equal(got, np.float16(1024), strict=True)


@pytest.mark.parametrize(
    ("left", "right", "options", "message"),
    [
        ((), (3,), {}, "takes no scalars"),
        ((4,), (1, 4, 5), {}, "a vector only with a vector or a matrix"),
        ((2, 3, 4), (4, 5), {}, "equal batch axes"),
        ((2, 3, 4), (1, 4, 5), {}, "does not broadcast batches"),
        ((1, 3, 4), (1, 1, 4, 5), {}, "equal batch axes"),
        ((3, 4), (4, 5), {"trans_x": True}, r"x, f32\[3,4\] transposed, has 3 and y, f32\[4,5\], has 4"),
        ((3, 4), (4, 5), {"trans_x": 2.5}, "trans_x must be True or False"),
        ((3, 4), (4, 5), {"alpha": "2"}, "alpha must be a number"),
        ((3, 4), (4, 5), {"beta": 1}, "no z for it to scale"),
        ((3, 4), (4, 5), {"trans_z": True, "z": nd4j.input("z", (3, 5))}, r"product's shape \(5, 3\)"),
        ((3, 4), (4, 5), {"z": np.zeros((3, 5))}, "z must be a tensor"),
        ((3, 4), (4, 5), {"z": nd4j.input("z", (3, 5), "bool")}, "floats or integers"),
    ],
)
def test_refusals_say_where_and_why(left, right, options, message):
    with pytest.raises(fw.Error, match=rf"(?s)^test_matmul.py:\d+: .*{message}"):
        nd4j.matmul(nd4j.input("x", left), nd4j.input("y", right), **options)
