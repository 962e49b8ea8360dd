"""Matmul, convolution and attention at awkward sizes, on every schedule that they can take."""

import math

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph
from foldwise.compiler.nn import activations, convolution, normalization, transposed_convolution
from foldwise.compiler.ops import Window
from tests.support import nmse, random


def check(y, target, schedule=None, limit=1e-12, **options):
    """Against the interpreter on the graph as written, which no pass has touched."""
    graph = Graph({"y": y})
    inputs = {name: random(*x.shape, seed=len(name), dtype=x.dtype.numpy) for name, x in graph.inputs.items()}
    model = fw.compile(graph, target, **options)
    assert nmse(model.run(inputs)["y"], fw.compile(graph, "reference").run(inputs)["y"]) < limit
    if schedule and target == "cpu":
        assert any(kernel.schedule.startswith(schedule) for kernel in model.kernels), model.kernels
    return model


def operand(name, shape, is_constant):
    return ops.constant(random(*shape)) if is_constant else ops.input(name, shape)


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 70, 131), (2, 1, 3), (7, 13, 17), (61, 130, 100), (37, 64, 1), (150, 259, 48)]
)
def test_matmul(rows, depth, columns, is_constant, compiled_target):
    product = ops.matmul(ops.input("x", (rows, depth)), operand("weights", (depth, columns), is_constant))
    model = check(activations.gelu(ops.add(product, ops.constant(random(columns)))), compiled_target)
    assert len(model.kernels) == 1


@pytest.mark.parametrize("flips", ["a", "b", "y", "aby"])
def test_transposes_cost_no_kernel(flips, compiled_target):
    def flipped(name, x):
        return ops.matrix_transpose(x) if name in flips else x

    a, b = (flipped(name, ops.input(name * n, (3, 41, 41))) for n, name in enumerate("ab", 1))
    assert len(check(flipped("y", ops.matmul(a, b)), compiled_target, "tiled").kernels) == 1


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16], ids=str)
def test_narrow_operands(rows, dtype, compiled_target):
    check(ops.matmul(ops.input("x", (rows, 50), dtype), ops.constant(random(50, 35), dtype)), compiled_target, "tiled")


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_count_of_threads(threads):
    x = ops.input("x", (1, 32, 30, 30))
    y = convolution.conv(x, ops.constant(random(80, 32, 3, 3)), [Window(3, padding=(1, 1))] * 2)
    y = convolution.conv(activations.relu(y), ops.constant(random(100, 80, 1, 1)), [Window(1)] * 2)
    check(normalization.softmax(y, 1), "cpu", limit=1e-7, threads=threads)


@pytest.mark.parametrize(
    ("image", "filters", "window", "groups", "schedule"),
    [
        ((2, 3, 21, 19), (10, 3, 7, 7), Window(7, 2, 1, (3, 3)), 1, "tiled"),
        ((1, 19, 9, 11), (23, 19, 3, 3), Window(3, 2, 1, (0, 1)), 1, "tiled"),
        ((1, 16, 8, 8), (32, 16, 1, 1), Window(1, 2), 1, "tiled"),
        ((2, 5, 40), (7, 5, 3), Window(3, 1, 4, (4, 4)), 1, "tiled"),
        ((2, 3, 4, 5, 6), (4, 3, 2, 2, 2), Window(2), 1, "tiled"),
        ((1, 24, 7, 7), (18, 8, 3, 3), Window(3, 1, 1, (1, 1)), 3, "tiled"),
        ((1, 20, 13, 21), (20, 1, 3, 3), Window(3, 1, 1, (1, 1)), 20, "depthwise"),
        ((2, 9, 14, 14), (18, 1, 5, 5), Window(5, 2, 1, (2, 2)), 9, "direct"),
    ],
)
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_conv(image, filters, window, groups, schedule, is_channels_last, compiled_target):
    x = (
        ops.move_axis(ops.input("x", (image[0], *image[2:], image[1])), -1, 1)
        if is_channels_last
        else ops.input("x", image)
    )
    y = convolution.conv(x, ops.constant(random(*filters)), [window] * (len(image) - 2), groups)
    y = activations.relu(ops.move_axis(y, 1, -1) if is_channels_last else y)
    schedule = "direct" if schedule == "depthwise" and compiled_target != "cpu" else schedule
    model = check(y, compiled_target, schedule)
    assert len(model.kernels) == 1


@pytest.mark.parametrize(
    ("image", "outputs", "padding"),
    [((1, 64, 28, 28), 64, 1), ((2, 35, 17, 23), 77, 0), ((1, 96, 6, 6), 96, 1), ((1, 17, 4, 20, 21), 40, 1)],
)
def test_winograd(image, outputs, padding):
    axes = len(image) - 2
    weights = ops.constant(random(outputs, image[1], *[3] * axes))
    y = convolution.conv(ops.input("x", image), weights, [Window(3, padding=(padding, padding))] * axes)
    check(y, "cpu", "winograd", limit=1e-10)
    check(y, "cpu", "tiled", precision="exact")


@pytest.mark.parametrize("spoiler", [0, 1e30, np.inf, np.nan])
def test_no_row_of_a_product_changes_another(spoiler):
    model = fw.compile(Graph({"y": ops.matmul(ops.input("x", (197, 512)), ops.constant(random(512, 512)))}))
    x = random(197, 512)
    clean = model(x)
    x[::2] *= np.float32(spoiler)
    assert np.array_equal(model(x)[1::2], clean[1::2])
    assert spoiler != 0 or not model(x)[::2].any()


@pytest.mark.parametrize("window", [Window(2, 2), Window(3, 2, 1, (1, 1)), Window(4, 2, 1, (1, 1))])
def test_transposed_conv_does_no_work_on_zeros(window, compiled_target):
    x, weights = ops.input("x", (1, 10, 16, 16)), ops.constant(random(10, 12, window.size, window.size))
    model = check(transposed_convolution.conv_transpose(x, weights, [window] * 2), compiled_target, "tiled")
    assert sum(kernel.flops for kernel in model.kernels) <= 1.15 * 2 * 16 * 16 * weights.size


def attention(queries, keys, values, mask=None):
    scores = ops.mul(ops.matmul(queries, ops.matrix_transpose(keys)), 1 / math.sqrt(keys.shape[-1]))
    weights = normalization.softmax(scores if mask is None else ops.add(scores, mask), zero_masked_rows=True)
    return ops.matmul(weights, values)


@pytest.mark.parametrize(("heads", "rows", "length", "depth"), [(3, 49, 49, 32), (1, 1, 5, 3), (2, 70, 333, 20)])
def test_attention(heads, rows, length, depth, compiled_target):
    def split(name, count):
        return ops.transpose(ops.input(name, (count, heads, depth)), (1, 0, 2))

    y = attention(split("q", rows), split("kk", length), split("vvv", length), ops.input("mask", (rows, length)))
    assert len(check(ops.transpose(y, (1, 0, 2)), compiled_target, "attention", precision="exact").kernels) == 1


def test_attention_never_stores_all_scores():
    q = ops.input("q", (1, 2048, 16))
    assert check(attention(q, q, q), "cpu", threads=2).arena_bytes < 2048 * 2048 * 4 / 8


def test_fully_masked_row_is_zeros(target):
    mask = np.zeros((3, 20), "f4")
    mask[1] = -np.inf
    q, k = ops.input("q", (2, 3, 8)), ops.input("k", (2, 20, 8))
    y = fw.compile(Graph({"y": attention(q, k, k, ops.constant(mask))}), target)(random(2, 3, 8), random(2, 20, 8))
    assert not y[:, 1].any() and y[:, [0, 2]].all()


def test_conv_leaves_no_patch_matrix():
    x, weights = ops.input("x", (1, 128, 256, 256)), ops.constant(random(128, 128, 3, 3))
    graph = Graph({"y": convolution.conv(x, weights, [Window(3, padding=(1, 1))] * 2)})
    for precision in ("f32", "exact"):
        assert fw.compile(graph, threads=2, precision=precision).arena_bytes <= 70 * 2**20


def test_a_depthwise_weight_that_is_not_finite_spoils_the_padding_too(compiled_target):
    weights = random(16, 1, 3, 3)
    weights[3, 0, 0, 0], weights[5, 0, 2, 1] = np.nan, np.inf
    y = convolution.conv(ops.input("x", (1, 16, 5, 7)), ops.constant(weights), [Window(3, padding=(1, 1))] * 2, 16)
    graph, x = Graph({"y": y}), random(1, 16, 5, 7)
    np.testing.assert_allclose(fw.compile(graph, compiled_target)(x), fw.compile(graph, "reference")(x), atol=1e-5)
