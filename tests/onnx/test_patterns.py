"""What exporters spell out in parts arrives in the form that the compiler makes fast."""

import ml_dtypes
import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.nn import normalization
from foldwise.frontends import onnx
from tests.onnx.support import compiled, mnemonics, parse
from tests.support import nmse, random


def test_torchscripts_shape_arithmetic_is_folded(target):
    """`x.view(x.size(0), x.size(1), 2, x.size(2) // 2).transpose(1, 2)`."""
    text = """g (float[%s,5,8] x) => (y)
    <int64 last = {-1}, int64 two = {2}, int64[1] zero = {0}, int64[1] heads = {2}> {
        shape = Shape(x)
        leading = Slice(shape, zero, heads)
        width = Gather(shape, last)
        half = Div(width, two)
        whole = Cast<to = 7>(half)
        depth = Unsqueeze(whole, zero)
        target = Concat<axis = 0>(leading, heads, depth)
        split = Reshape(x, target)
        y = Transpose<perm = [0, 2, 1, 3]>(split)
    }"""
    assert mnemonics(parse(text % 3, 13)) == ["input", "transpose"]
    x = random(2, 5, 8)
    np.testing.assert_array_equal(compiled(parse(text % "N", 13), target)(x), x.reshape(2, 5, 2, 4).swapaxes(1, 2))


def group_norm(scale, bias):
    return parse(
        """g (float[2,6,4,5] x) => (y) <int64[3] groups = {0, 3, -1}> {
            grouped = Reshape(x, groups)
            normed = InstanceNormalization<epsilon = 0.25>(grouped, scale, bias)
            shape = Shape(x)
            y = Reshape(normed, shape)
        }""",
        scale=scale,
        bias=bias,
    )


def test_pytorchs_group_norm_arrives_as_group_norm():
    def computing(result):
        return [(node.op, node.shape) for node in fw.Graph({"y": result}) if isinstance(node.op, ops.Map | ops.Reduce)]

    imported = onnx.load(group_norm(np.ones(3, np.float32), np.zeros(3, np.float32))).outputs["y"]
    assert computing(imported) == computing(normalization.group_norm(ops.input("x", (2, 6, 4, 5)), 3, 0.25))


def test_group_norm_keeps_the_parameters_of_its_groups(target):
    x, scale, bias = random(2, 6, 4, 5), random(3), random(3, seed=1)
    rows = x.reshape(2, 3, -1).astype(np.float64)
    normed = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 0.25)
    want = (normed * scale[:, None] + bias[:, None]).reshape(x.shape)
    assert nmse(compiled(group_norm(scale, bias), target)(x), want) < 1e-12


@pytest.mark.parametrize(("peak_axis", "is_log_softmax"), [(1, True), (0, False)])
def test_a_spelled_out_log_softmax_is_as_accurate_as_the_op(peak_axis, is_log_softmax, target):
    proto = parse(
        f"""g (float[2,2] x) => (y) {{
            peak = ReduceMax<axes = [{peak_axis}]>(x)
            shifted = Sub(x, peak)
            powers = Exp(shifted)
            total = ReduceSum<axes = [1]>(powers)
            y = Log(total)
        }}""",
        11,
    )
    x = np.float32([[0, -30], [-1, -1]])
    want = np.logaddexp(*(x - x.max(peak_axis, keepdims=True)).astype(np.float64).T)
    got = compiled(proto, target)(x).ravel()
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=0 if is_log_softmax else 1e-7)


def test_small_powers_are_products_and_runs_of_indices_are_views():
    proto = parse(
        "g (float[4,3] x) => (y) <float three = {3}, int64[2] run = {-3, -2}> { r = Gather(x, run) y = Pow(r, three) }"
    )
    assert mnemonics(proto) == ["input", "slice", "mul", "mul"]


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_half_floats_are_rounded_only_at_outputs_and_stated_casts(name, dtype, target):
    proto = parse(
        f"""g ({name}[1] small, {name}[1] large) => (kept, lost, joined) {{
            total = Add(small, large)
            kept = Sub(total, large)
            wide = Cast<to = 1>(total)
            narrow = CastLike(wide, small)
            lost = Sub(narrow, large)
            joined = Concat<axis = 0>(total, small)
        }}"""
    )
    outputs = compiled(proto, target)([0.5], [4096])
    assert [each.dtype for each in outputs] == [dtype] * 3
    assert [each.tolist() for each in outputs] == [[0.5], [0], [4096, 0.5]]


def test_half_weights_stay_half():
    proto = parse(
        """g (int64[2] ids) => (y) {
            rows = Gather(table, ids)
            hidden = Relu(rows)
            weights = Transpose(table)
            y = MatMul(hidden, weights)
        }""",
        table=random(30, 4, dtype="float16"),
    )
    assert [node.shape for node in onnx.load(proto) if isinstance(node.op, ops.Cast)] == [(2, 4), (2, 30)]
