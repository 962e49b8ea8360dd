"""Exporters' arithmetic on sizes. Only the open graph is compiled, so no call can fall back to a graph of its own."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import onnx as frontend
from tests.onnx.support import compiled, parse
from tests.support import random

NUMBERS = {name: np.int64([value]) for name, value in {"zero": 0, "one": 1, "back": -1, "end": 2**62}.items()}


def opened(text, **weights):
    return fw.compile(frontend.load(parse(text, **NUMBERS, **weights)).graph(), "reference")


def test_the_last_row_broadcasts():
    model = opened("g (float[n,2] x) => (y) { last = Slice(x, back, end)  y = Sub(x, last) }")
    for x in random(1, 2), random(7, 2):
        np.testing.assert_array_equal(model(x), x - x[-1:])


def test_a_slice_that_is_clamped_only_for_small_inputs():
    """As in the shift of relative positions, after a convolution with a stride."""
    model = opened(
        """g (float[1,1,n] wave) => (y) {
            x = MaxPool<kernel_shape = [20], strides = [10]>(wave)  frames = Shape<start = 2>(x)
            twice = Concat<axis = 2>(x, x)  shifted = Slice(twice, one, end, back)
            part = Slice(shifted, zero, frames, back)  y = Add(x, part) }"""
    )
    for length in 33, 40, 1001:
        wave = random(1, 1, length)
        x = np.lib.stride_tricks.sliding_window_view(wave, 20, 2)[:, :, ::10].max(-1)
        np.testing.assert_array_equal(model(wave), x + np.roll(x, -1))


def test_a_comparison_of_two_sizes_is_assumed_and_checked():
    text = """g (float[past] a, float[new] b) => (y) {
        x = Concat<axis = 0>(a, b)  total = Shape(x)  is_short = Less(total, limit)
        y = If(is_short) <then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (r) { r = Abs(x) }> }"""
    model = opened(text, limit=np.int64([300]))
    for past, new in (0, 5), (298, 1), (1, 298):
        assert model(np.ones(past), np.ones(new)).tolist() == [-1] * (past + new)
    with pytest.raises(fw.ShapeError, match=r"needs -new-past\+299 >= 0"):
        model(np.ones(299), np.ones(1))
    assert compiled(parse(text, limit=np.int64([300])))(np.ones(299), np.ones(1)).tolist() == [1] * 300


FILLED = """g (float[n] x) => (y) <float seven = {7}, float two = {2}> {
    s = Shape(x)  f = Cast<to = 1>(s)  q = Div(f, seven)  %s  count = Cast<to = 7>(r)  y = ConstantOfShape(count) }"""


@pytest.mark.parametrize(
    ("steps", "count"),
    [
        ("r = Identity(q)", lambda n: n // 7),
        ("p = Add(q, two)  c = Ceil(p)  r = Mul(c, seven)", lambda n: (-(-n // 7) + 2) * 7),
        ("p = Mul(f, f)  r = Div(p, f)", lambda n: n),
    ],
)
def test_the_whole_part_of_a_division_in_floats(steps, count):
    model = opened(FILLED % steps)
    assert [len(model(np.ones(n))) for n in range(1, 30)] == [count(n) for n in range(1, 30)]


def test_no_size_is_taken_for_which_floats_would_round_to_another_whole_number():
    (symbol,) = frontend.load(parse(FILLED % "p = Add(q, two)  r = Ceil(p)")).graph().signature.symbols
    sizes = np.arange(symbol.most - 100, symbol.most + 1)
    assert symbol.most > 10**6
    np.testing.assert_array_equal(np.ceil(sizes.astype("f4") / 7 + 2), -(-sizes // 7) + 2)


def test_a_rounded_fraction_is_not_multiplied_as_if_it_were_exact():
    model = compiled(parse(FILLED % "r = Mul(q, seven)"))
    for size in range(1, 64):
        assert model(np.zeros(size)).size == int(np.float32(size) / np.float32(7) * np.float32(7))
