"""Random ops have the stated distributions, and repeat only when they are seeded."""

import numpy as np
import pytest

import foldwise as fw
from tests.onnx.support import parse

COUNT = 100_000
TWO = f"""g () => (float[{COUNT}] a, float[{COUNT}] b) {{
    a = RandomNormal<shape=[{COUNT}], mean=1.0, scale=2.0>()
    b = RandomUniform<shape=[{COUNT}], low=-1.0, high=3.0>() }}"""


def test_distributions_and_independence(target):
    model = fw.compile(parse(TWO), target, seed=1)
    (normal, uniform), (later, _) = model(), model()
    assert np.quantile(normal, [0.02275, 0.5, 0.84134]) == pytest.approx([-3, 1, 3], abs=0.06)
    assert np.histogram(uniform, 8, (-1, 3))[0] == pytest.approx([COUNT / 8] * 8, rel=0.04)
    series = [normal, uniform, later, np.roll(normal, 1), np.roll(uniform, 1)]
    assert np.abs(np.corrcoef(series) - np.eye(5)).max() < 0.015


def test_a_seed_repeats_a_run_of_calls(tmp_path):
    def calls(model):
        return [model()[0][:4].tolist() for _ in range(2)]

    model = fw.compile(parse(TWO), "reference", seed=7)
    model.save(tmp_path / "net.fw")
    first = calls(model)
    assert first[0] != first[1]
    assert calls(fw.load(tmp_path / "net.fw", seed=7)) == first
    assert first not in [calls(fw.load(tmp_path / "net.fw", seed=each)) for each in (8, None)]
    model.reseed(7)
    assert calls(model) == first
    assert model.input_names == ()


def test_a_seed_in_the_file_repeats_too():
    proto = parse(
        "g (float[n] x) => (float[n] a, float[n] b) { a = RandomUniformLike<seed=3.0>(x) b = RandomUniformLike(x) }"
    )
    (a, b), (c, d) = (fw.compile(proto, "reference")(np.zeros(9)) for _ in range(2))
    assert (a == c).all() and (b != d).all()


@pytest.mark.parametrize("proceed", ["Identity(c)", "Less(top, big)"])
def test_each_round_draws_afresh(proceed):
    proto = parse(
        f"""g (int64 n) => (float[?,4] y) {{ y = Loop(n, yes) <body = b (int64 i, bool c) => (bool go, float[4] r) {{
            r = RandomUniform<shape=[4]>() top = ReduceMax<keepdims=0>(r) go = {proceed} }}> }}""",
        yes=np.array(True),
        big=np.array(2, np.float32),
    )
    assert len(np.unique(fw.compile(proto, "reference", seed=0)(5))) == 20


def test_classes_and_coins():
    proto = parse(f"""g (float[1,3] logits, float[{COUNT}] p) => (int32[1,{COUNT}] a, float[{COUNT}] b) {{
        a = Multinomial<sample_size={COUNT}>(logits) b = Bernoulli(p) }}""")
    classes, coins = fw.compile(proto, "reference", seed=0)(np.log([[0.5, 0.2, 0.3]]), np.full(COUNT, 0.1))
    assert np.bincount(classes[0]) / COUNT == pytest.approx([0.5, 0.2, 0.3], abs=0.01)
    assert coins.mean() == pytest.approx(0.1, abs=0.005)


def test_a_seed_is_a_whole_number():
    with pytest.raises(fw.ArgumentError, match="seed must be"):
        fw.compile(parse(TWO), "reference", seed="one")
