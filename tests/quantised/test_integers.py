"""Products of 8-bit integers are exact, keep their weights in 8 bits, and take in the ops around them."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph
from foldwise.compiler.kernels.packing import SafeWords
from foldwise.compiler.nn.integer_products import centred
from foldwise.schedules.cpu.machine import INSTRUCTION_SETS
from tests.onnx.support import parse
from tests.quantised import integers
from tests.quantised.integers import CASES, convolved, quants
from tests.support import random

HERE = [f"cpu:{isa.name}" for isa in INSTRUCTION_SETS if isa.runs_here]


def rules(model):
    return [kernel.schedule.split()[0] for kernel in model.kernels]


@pytest.mark.parametrize("name", CASES)
def test_sums_are_exact(name, compiled_target):
    case = CASES[name]()
    model = fw.compile(case.model, compiled_target)
    np.testing.assert_array_equal(model(*case.inputs), case.expected)
    if compiled_target == "cpu":
        assert (name if name == "depthwise" else "bytes") in rules(model)
    else:
        assert ("depthwise" if name == "depthwise" else "tiled") in rules(model)


@pytest.mark.parametrize("target", HERE)
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_nothing_saturates_at_the_extremes(left, right, target):
    (a_low, a_high), (b_low, b_high) = ((np.iinfo(each).min, np.iinfo(each).max) for each in (left, right))
    a = np.repeat(np.array([[a_low], [a_high]] * 20, left), 4096, 1)
    b = np.tile(np.array([b_low, b_high], right), (4096, 8))
    text = f"g ({left}[40,4096] a, {left} z) => (int32[40,16] y) {{ y = MatMulInteger(a, b, z, zb) }}"
    model = fw.compile(parse(text, b=b, zb=np.array(b_high, right)), target)
    for zero in (a_low, a_high):
        np.testing.assert_array_equal(model(a, np.array(zero, left)), (a.astype(int) - zero) @ (b.astype(int) - b_high))


@pytest.mark.parametrize("seed", range(6))
def test_random_convolutions(seed):
    generator = np.random.default_rng(seed)
    groups, types = int(generator.choice([1, 1, 2])), generator.choice(["uint8", "int8"], 2).tolist()
    channels = (groups * generator.integers(1, 40, 2)).tolist()
    size, stride, *image = generator.integers([1, 1, 4, 4], [5, 3, 20, 20]).tolist()
    case = integers.conv(*types, *channels, size, stride, groups, image)
    np.testing.assert_array_equal(fw.compile(case.model)(*case.inputs), case.expected)


def test_a_zero_point_that_no_byte_holds(target):
    a, b = quants("uint8", 9, 40), quants("int8", 40, 12)
    text = """g (uint8[9,40] a) => (int32[9,12] y) {
        wide = Cast<to=6>(a)  centred = Sub(wide, z)  w = Cast<to=6>(b)  y = MatMul(centred, w) }"""
    model = fw.compile(parse(text, b=b, z=np.array(70000, np.int32)), target)
    np.testing.assert_array_equal(model(a), (a.astype(int) - 70000) @ b)


def rounded(x, scale, zero):
    return np.clip(np.rint(x / scale) + zero, 0, 255)


def test_a_residual_block_is_two_integer_kernels_with_bytes_between():
    """Its scales are powers of two, so that floats are exact and every rounding is the oracle's."""
    x, first, second = quants("uint8", 1, 32, 12, 12), quants("int8", 32, 32, 3, 3), quants("int8", 32, 32, 1, 1)
    scales, bias = 2.0 ** -np.arange(9, 13).repeat(8), np.arange(-16, 16) * 64
    text = """g (uint8[1,32,12,12] x) => (uint8[1,32,12,12] y) {
        real = DequantizeLinear(x, s, z)  b = DequantizeLinear<axis=0>(bias, bias_scales)
        w1 = DequantizeLinear<axis=0>(first, scales, zeros)  c1 = Conv<pads=[1,1,1,1]>(real, w1, b)
        r = Relu(c1)  q1 = QuantizeLinear(r, s, z)  d1 = DequantizeLinear(q1, s, z)
        w2 = DequantizeLinear<axis=0>(second, scales, zeros)  c2 = Conv(d1, w2)
        q2 = QuantizeLinear(c2, s, z)  d2 = DequantizeLinear(q2, s, z)
        sum = Add(d2, d1)  y = QuantizeLinear(sum, s, z) }"""
    parameters = {"s": np.float32(0.25), "z": np.uint8(100), "zeros": np.zeros(32, np.int8), "bias": np.int32(bias)}
    parameters |= {"scales": np.float32(scales), "bias_scales": np.float32(scales / 4)}
    model = fw.compile(parse(text, first=first, second=second, **parameters))
    assert rules(model) == ["bytes", "bytes"] and all("u8[" in kernel.name for kernel in model.kernels)
    assert model._executor.executable.weight_bytes < 1.3 * (first.nbytes + second.nbytes)

    by_channel = scales[:, None, None] / 4
    c1 = (convolved(x - 100.0, first, pad=1) + bias[:, None, None]) * by_channel
    middle = rounded(np.maximum(c1, 0), 0.25, 100) - 100
    last = rounded(convolved(middle, second) * by_channel, 0.25, 100) - 100
    np.testing.assert_array_equal(model(x), rounded(last + middle, 1, 100))


def test_pools_views_and_tables_stay_in_bytes():
    table, rows = quants("uint8", 500, 64), np.array([3, 499, 3, 0])
    text = """g (int64[4] rows) => (uint8[1,64] y) {
        real = DequantizeLinear(table, s, z)  picked = Gather(real, rows)  image = Reshape(picked, shape)
        pooled = MaxPool<kernel_shape=[4], strides=[4]>(image)
        flat = Flatten(pooled)  y = QuantizeLinear(flat, s, z) }"""
    proto = parse(text, table=table, s=np.float32(0.3), z=np.uint8(9), shape=np.array([1, 4, 64]))
    assert "f32" not in fw.dump(proto, "simplify")
    np.testing.assert_array_equal(fw.compile(proto)(rows), table[rows].reshape(1, 64, 4).max(-1))


def test_scales_along_the_depth_are_multiplied_as_floats(target):
    a, b, scales = quants("uint8", 5, 16), quants("int8", 16, 16), np.abs(random(16))
    text = """g (uint8[5,16] a) => (float[5,16] y) {
        x = DequantizeLinear(a, s)  w = DequantizeLinear<axis=0>(b, scales)  y = MatMul(x, w) }"""
    y = fw.compile(parse(text, b=b, s=np.float32(0.5), scales=scales), target)(a)
    np.testing.assert_allclose(y, a * 0.5 @ (b * scales[:, None].astype(float)), atol=0.05)


@pytest.mark.parametrize("x", [random(3, 50), -np.abs(random(7)), np.zeros((2, 4), np.float32)])
def test_dynamic_quantisation(x, target):
    text = f"g (float{list(x.shape)} x) => (uint8 q, float s, uint8 z) {{ q, s, z = DynamicQuantizeLinear(x) }}"
    found, scale, zero = fw.compile(parse(text), target)(x)
    low, high = min(x.min(), 0), max(x.max(), 0)
    assert scale == (np.float32(high - low) / np.float32(255) or 1) and zero == np.rint(-low / scale)
    np.testing.assert_array_equal(found, rounded(x, scale, zero))


@pytest.mark.parametrize(("type", "zero"), [("uint8", 0), ("uint8", 131), ("int8", -128), ("int8", 5)])
def test_rounding_at_ties_ends_and_nan(type, zero, compiled_target):
    x = np.float32([*np.arange(-300, 300, 0.25), 1e30, -1e30, np.inf, -np.inf, np.nan])
    text = f"""g (float[{len(x)}] x) => ({type}[?] q, float[?] y) {{
        q = QuantizeLinear(x, s, z)  n = Neg(x)  r = QuantizeLinear(n, s, z)  y = DequantizeLinear(r, s, z) }}"""
    q, y = fw.compile(parse(text, s=np.float32(0.5), z=np.array(zero, type)), compiled_target)(x)
    expected = np.nan_to_num(np.clip(np.rint([2 * x, -2 * x]) + zero, np.iinfo(type).min, np.iinfo(type).max))
    np.testing.assert_array_equal(q, expected[0])
    np.testing.assert_array_equal(y, (expected[1] - zero) / 2)


@pytest.mark.parametrize("zero", [0, 40, 128, 255])
def test_a_few_activations_far_from_their_zero_point(zero):
    """Where the rest of a tile can take the short way."""
    generator, b = np.random.default_rng(zero), quants("int8", 516, 48)
    a = np.clip(zero + generator.integers(-20, 20, (23, 516)), 0, 255).astype(np.uint8)
    a[generator.integers(0, 23, 30), generator.integers(0, 258, (30, 1)).T * 2 + [[0], [1]]] = generator.choice(
        [0, 255], 30
    )
    a[-1, -2:] = 255
    text = "g (uint8[n,516] a, uint8 z) => (int32[n,48] y) { y = MatMulInteger(a, b, z) }"
    np.testing.assert_array_equal(fw.compile(parse(text, b=b))(a, np.uint8(zero)), (a.astype(int) - zero) @ b)


def test_weights_that_are_not_integers_are_refused():
    text = "g (uint8[2,4] a) => (float[2,3] y) { y = com.microsoft.QGemm(a, s, z, w, s, z) }"
    with pytest.raises(fw.ShapeError, match=r"integers of one type, but found f32\[4,3\]"):
        fw.compile(parse(text, s=np.float32(1), z=np.uint8(0), w=random(4, 3)))


@pytest.mark.parametrize(("weight", "one_more", "words"), [(16, 0, 4), (-16, 0, 4), (16, 1, 1), (64, 0, 1), (64, 1, 0)])
def test_sums_in_16_bits_are_exact_up_to_their_limit(weight, one_more, words):
    weights, x = np.full((64, 20), weight, np.int8), np.full((7, 64), 255, np.uint8)
    weights[37, 11] += one_more
    SafeWords(64).write(weights[None], found := np.zeros(1, np.uint8))
    y = ops.matmul(centred(ops.input("x", x.shape, DType.u8), None), centred(ops.constant(weights), None))
    assert found == words
    np.testing.assert_array_equal(fw.compile(Graph({"y": y}))(x), x.astype(int) @ weights)
