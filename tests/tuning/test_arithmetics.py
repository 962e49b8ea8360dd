"""Each arithmetic against the layer in f64, and the choice among them against every other choice."""

import itertools

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import Graph
from foldwise.compiler.kernels.packing import SafeWords
from foldwise.compiler.narrowing.arithmetics import ARITHMETICS
from foldwise.compiler.narrowing.layers import Layer
from foldwise.compiler.narrowing.statistics import Fit
from foldwise.compiler.ops import Window
from foldwise.driver.tuning.knapsack import Option, fastest_within
from tests.support import nmse, random

MOST_NMSE = {"q4_0": 2e-2, "int8, 6-bit weights": 2e-3, "f16 weights": 1e-6}
OPS = {
    "matmul": (ops.Matmul(), 1, 1),
    "strided": (ops.Conv.of((6, 5), [Window(1, 2)] * 2), 2, 1),
    "padded": (ops.Conv.of((6, 5), [Window(3, padding=(1, 1))] * 2), 2, 9),
}
UNITS = np.float32(10) ** np.linspace(-1, 1, 32, dtype=np.float32)


def narrowed(name, kind, is_rectified=False):
    op, items, taps = OPS[kind]
    x = ops.input("x", (items, 30, 32))
    weights = (random(taps, 32, 24) / UNITS[:, None]).reshape(1, -1, 24)
    layer = Layer(op(ops.apply("max", x, 0) if is_rectified else x, ops.constant(weights)))
    fit = Fit.of([layer], activations(200, 32, seed=1).clip(0 if is_rectified else None))
    return Graph({"y": ARITHMETICS[name].apply(layer, fit), "exact": layer.node}), layer


def activations(*shape, seed):
    return (random(*shape, seed=seed) + 0.5) * UNITS


@pytest.mark.parametrize("is_rectified", [False, True])
@pytest.mark.parametrize("name", [name for name in ARITHMETICS if name.startswith("int8")])
@pytest.mark.parametrize("kind", OPS)
def test_bytes_keep_their_error_in_any_units_and_at_any_scale(kind, name, is_rectified):
    graph, layer = narrowed(name, kind, is_rectified)
    for scale in (1, 1e6):
        got, exact = fw.compile(graph, "reference")(scale * activations(*layer.x.shape, seed=2))
        assert 0 < nmse(got, exact) < MOST_NMSE.get(name, 1e-3)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "f16 weights", "bf16"])
def test_narrow_weights(name):
    graph, layer = narrowed(name, "matmul")
    got, exact = fw.compile(graph, "reference")(random(*layer.x.shape))
    assert 0 < nmse(got, exact) < MOST_NMSE.get(name, 1e-3)


def test_a_row_that_is_not_finite_spoils_no_other(compiled_target):
    graph, layer = narrowed("int8, 6-bit weights", "matmul")
    x = activations(*layer.x.shape, seed=2)
    x[0, 0, 3], x[0, 1, 5], x[0, 2] = np.nan, np.inf, 0
    got, exact = fw.compile(graph, compiled_target)(x)
    assert not np.isfinite(got[0, :2]).any() and nmse(got[0, 2:], exact[0, 2:]) < 2e-3


@pytest.mark.parametrize(("name", "words"), [("int8, 6-bit weights", 4), ("int8, 7-bit weights", 1)])
def test_small_weights_allow_the_short_sums(name, words):
    graph, _ = narrowed(name, "padded")
    (weights,) = (node.op.array for node in graph if node.op.keyword == "constant" and node.dtype.name == "i8")
    SafeWords(32).write(weights, found := np.zeros(1, np.uint8))
    assert found == words


def test_bf16_operands_get_the_bf16_instructions():
    assert "vdpbf16ps" in fw.dump(narrowed("bf16", "matmul")[0], "asm", target="cpu:avx512bf16")


def test_the_choice_is_within_the_error_and_near_the_fastest():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        options = {
            item: {"as it is": Option(1, 0)} | {name: Option(*rng.random(2)) for name in "ab"} for item in range(6)
        }
        totals = [np.sum(each, 0) for each in itertools.product(*(each.values() for each in options.values()))]
        seconds, error = np.sum([options[item][name] for item, name in fastest_within(options, 1.5).items()], 0)
        assert error <= 1.5
        assert 6 - seconds >= 0.8 * (6 - min(total[0] for total in totals if total[1] <= 1.5))
