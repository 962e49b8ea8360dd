"""ONNX's weights of a few bits, with a scale for each group."""

import ml_dtypes
import numpy as np
import pytest

import foldwise as fw
from tests.onnx.support import parse
from tests.support import nmse, random


def packed(integers, width):
    padded = np.pad(integers, [(0, 0), (0, -integers.shape[1] % (8 // width))])
    bits = np.unpackbits(padded.astype(np.uint8)[..., None], axis=-1, count=width, bitorder="little")
    return np.packbits(bits.reshape(len(integers), -1), axis=-1, bitorder="little")


def nbits(width, group, depth, zeros=None, level=0, columns=37):
    """A MatMulNBits, and its weights as `[depth, columns]` floats."""
    generator, groups = np.random.default_rng(0), -(-depth // group)
    quants, scales = generator.integers(0, 2**width, (columns, groups * group)), random(columns, groups) / 2**width
    points = generator.integers(0, 2**width, scales.shape) if zeros else np.full(scales.shape, 2 ** (width - 1))
    weights = {"b": packed(quants, width).reshape(columns, groups, -1), "s": scales, "bias": random(columns)}
    weights |= {"z": packed(points, width) if zeros == "packed" else np.float32(points)} if zeros else {}
    attributes = f"K={depth}, N={columns}, bits={width}, block_size={group}, accuracy_level={level}"
    text = f"""g (float[n,{depth}] a) => (float[n,{columns}] y) {{
        y = com.microsoft.MatMulNBits<{attributes}>(a, b, s, {"z" if zeros else '""'}, "", bias) }}"""
    return parse(text, **weights), ((quants - points.repeat(group, 1)) * scales.repeat(group, 1))[:, :depth].T


@pytest.mark.parametrize(
    ("width", "group", "depth", "zeros"),
    [
        (4, 32, 256, None),
        (4, 128, 300, "packed"),
        (4, 16, 48, "float"),
        (2, 64, 128, "packed"),
        (8, 512, 512, "packed"),
    ],
)
def test_matmul_nbits(width, group, depth, zeros):
    proto, w = nbits(width, group, depth, zeros, level=4)
    model = fw.compile(proto)
    assert model.kernels[-1].schedule.startswith(f"int8 u{width}x")
    for x in (random(1, depth), random(11, depth)):
        assert nmse(model(x), x @ w + random(37)) < 1e-4


@pytest.mark.parametrize(("width", "level"), [(4, 1), (8, 0)])
def test_activations_are_not_rounded_if_that_would_show(width, level, compiled_target):
    (proto, w), x = nbits(width, 32, 96, "packed", level), random(5, 96)
    assert nmse(fw.compile(proto, compiled_target)(x), x @ w + random(37)) < 1e-12


def test_weights_stay_packed_and_are_saved_once(tmp_path):
    (proto, w), x = nbits(4, 32, 1024, columns=512), random(3, 1024)
    fw.compile(proto).save(path := tmp_path / "m.fw")
    assert path.stat().st_size < 0.8 * w.size
    assert nmse(fw.load(path)(x), x @ w + random(512)) < 1e-4


@pytest.mark.parametrize("type", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_blocked_dequantisation_is_exact_and_feeds_a_packed_product(type, has_zeros):
    limits, generator = ml_dtypes.iinfo(type), np.random.default_rng(0)
    quants, zeros = (generator.integers(limits.min, limits.max + 1, (rows, 19)) for rows in (96, 3))
    text = f"""g (float[4,96] x) => (float[96,19] w, float[4,19] y) {{
        w = DequantizeLinear<axis=0, block_size=32>(q, s{", z" * has_zeros})  y = MatMul(x, w) }}"""
    model = fw.compile(parse(text, 21, q=quants.astype(type), s=random(3, 19), z=zeros.astype(type)))
    expected = np.float32(quants - has_zeros * zeros.repeat(32, 0)) * random(3, 19).repeat(32, 0)
    w, y = model(random(4, 96))
    np.testing.assert_array_equal(w, expected)
    assert nmse(y, random(4, 96) @ expected) < (1e-12 if type is np.int8 else 1e-4)
    assert any(kernel.schedule.startswith("tiled" if type is np.int8 else "int8") for kernel in model.kernels)


def test_activations_in_four_bits_saturate_there(target):
    text = "g (float[5] x) => (float[5] y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    model = fw.compile(parse(text, 21, s=np.float32(2), z=np.array(-3, ml_dtypes.int4)), target)
    assert model(np.float32([-99, -3, 0, 5, 99])).tolist() == [-10, -4, 0, 4, 20]


@pytest.mark.parametrize("is_packed_by_hand", [False, True])
def test_gather_block_quantized(is_packed_by_hand, target):
    quants, scales = np.random.default_rng(0).integers(0, 16, (50, 96)), random(50, 3)
    text = """g (int64[2,2] rows) => (float[2,2,96] y) {
        y = com.microsoft.GatherBlockQuantized<block_size=32>(q, rows, s) }"""
    table = packed(quants, 4) if is_packed_by_hand else (quants - 8).astype(ml_dtypes.int4)
    rows = np.array([[49, 0], [-1, 7]])
    y = fw.compile(parse(text, 21, q=table, s=scales), target)(rows)
    np.testing.assert_array_equal(y, (np.float32(quants - 8) * scales.repeat(32, 1))[rows])


def test_narrow_integers_have_no_arithmetic():
    body = "(float[2] y) { twice = Add(q, q) y = Cast<to=1>(twice) }"
    with pytest.raises(fw.Error, match="int4"):
        fw.compile(parse(f"g (float[2] x) => {body}", 21, q=np.array([1, 2], ml_dtypes.int4)))


def test_a_computed_zero_point_keeps_its_width():
    text = """g (float[3] x, float u) => (float[3] y) {
        z = QuantizeLinear(u, s, narrow)  q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
    model = fw.compile(parse(text, 21, s=np.float32(1), narrow=np.array(0, ml_dtypes.int4)))
    assert model(np.float32([-50, 1, 50]), np.float32(2)).tolist() == [-10, 1, 5]


def test_blocks_of_an_empty_axis():
    text = "g () => (float[2,0] y) { y = DequantizeLinear<axis=1, block_size=16>(q, s) }"
    assert fw.compile(parse(text, 21, q=np.zeros((2, 0), np.int8), s=random(2, 0)))().shape == (2, 0)
