"""`Resize` of an open size by scales that f32 cannot hold."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler.ir.sizes import Symbol, substitute
from foldwise.compiler.nn.scaled_sizes import scaled_in_f32
from foldwise.frontends import onnx as frontend
from tests.onnx.peer import assert_same, session_of
from tests.onnx.support import parse
from tests.support import random

LENGTH = Symbol("length")


@pytest.mark.parametrize(
    ("scale", "least_reach"),
    [(0.7, 10**6), (1 / 300, 10**7), (1.5, 10**6), (1.3, 10**5), (1 / 41, 10**5), (2**0.5, 1000), (1e-7, 10**6)],
)
def test_a_size_is_the_whole_part_of_an_f32_product(scale, least_reach):
    size, [margin] = scaled_in_f32(LENGTH.size, float(np.float32(scale)))
    longest = substitute(margin, {LENGTH: 0})
    assert longest >= least_reach
    drawn = np.random.default_rng(0).integers(longest + 1, size=200)
    for length in map(int, [*range(200), *drawn, *drawn // 410 * 410, *range(longest - 100, longest + 1)]):
        assert substitute(size, {LENGTH: length}) == int(np.float32(length) * np.float32(scale))


def test_a_multiple_of_the_scales_inverse_stays_simple():
    assert scaled_in_f32(600 * LENGTH.size, float(np.float32(1 / 300)))[0] == 2 * LENGTH.size


@pytest.mark.external
@pytest.mark.parametrize(
    ("attributes", "scale", "lengths", "backend"),
    [
        ('mode = "linear"', 1 / 300, [600, 900_000], "cpu"),
        ('mode = "linear"', 300, [2, 3000], "reference"),
        ('nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"', 1.3, [10, 90, 170, 4321], "cpu"),
        ('nearest_mode = "round_prefer_floor"', 0.7, [10, 33, 5000], "reference"),
        ('nearest_mode = "round_prefer_ceil"', 0.6, [10, 33, 5000], "reference"),
        ('nearest_mode = "round_prefer_floor"', 1.1, [10, 33, 5000], "reference"),
        ('mode = "linear"', 1 / 41, [82, 123, 164, 4100], "reference"),
    ],
)
def test_one_graph_samples_where_onnx_runtime_does(attributes, scale, lengths, backend):
    text = f'g (float[1,1,1,length] x) => (y) {{ y = Resize<{attributes}>(x, "", scales) }}'
    proto = parse(text, scales=np.float32([1, 1, 1, scale]))
    session, model = session_of(proto), fw.compile(frontend.load(proto).graph(), backend)
    for length in lengths:
        arguments = {"x": random(1, 1, 1, length)}
        assert_same(model, arguments, session.run(None, arguments), 1e-6)


def test_a_length_past_what_was_assumed_gets_its_own_graph():
    proto = parse('g (float[length] x) => (y) { y = Resize(x, "", scales) }', scales=np.float32([2**0.5]))
    model = fw.compile(proto, "reference")
    for length in (70, 33461):
        assert model(random(length)).shape == (int(np.float32(length) * np.float32(2**0.5)),)
