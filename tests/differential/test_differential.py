"""A quick run of `python -m tests.differential`, and checks that it would notice a fault."""

import os
from dataclasses import replace

import numpy as np
import pytest

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph
from foldwise.compiler.nn import convolution
from foldwise.schedules.cpu.machine import host_architecture
from foldwise.schedules.cpu.rules import RULES
from foldwise.schedules.cpu.winograd import guard
from tests.differential.bounds import UNKNOWN
from tests.differential.generator import compare_seed, random_trial
from tests.differential.sandbox import Failure, Sandbox
from tests.differential.shrinking import shrink
from tests.differential.trial import Trial, compare, fenced
from tests.support import random

SAMPLE = [*range(60), 68, 77, 91, 160, 286, 328, 382]  # the later ones reach the rarer rules
# 8 is slow. The later ones reach the rarer rules, and 4899 pads an empty tensor.
OPEN_SAMPLE = [*range(8), *range(9, 24), 56, 61, 69, 94, 188, 189, 410, 489, 4899]


@pytest.fixture(scope="module", params=[(SAMPLE, False), (OPEN_SAMPLE, True)], ids=["fixed", "open"])
def outcomes(request):
    seeds, is_open = request.param
    with Sandbox() as sandbox:
        return [sandbox.call(compare_seed, seed, is_open) for seed in seeds]


def test_compiled_code_agrees_with_the_reference(outcomes):
    assert np.mean([each.share for each in outcomes]) > 0.9


def test_open_graphs_are_called_at_0_and_1_and_around_edges():
    trials = [random_trial(seed, True) for seed in range(10)]
    seen = [{size for call in each.calls for size in each.graph.signature.sizes_of(call).values()} for each in trials]
    assert all(1 in sizes for sizes in seen) and sum(0 in sizes for sizes in seen) >= 4
    assert set.union(*seen) >= {7, 8, 9, 15, 16, 17}


def test_the_sample_reaches_every_rule(outcomes):
    """No trial asks for bf16, and only x86 has the int8 rule."""
    absent = {"bf16"} if host_architecture() == "x86_64" else {"bf16", "int8"}
    absent |= {"top-k"} if len(outcomes) == len(OPEN_SAMPLE) else set()  # only long runs reach it at open sizes
    assert {rule for each in outcomes for rule in each.rules} >= {rule.name for rule in RULES} - absent


def test_an_unguarded_winograd_is_noticed(monkeypatch, tmp_path):
    image = random(1, 32, 16, 16)
    image[0, :, 5, 5] = 1e12
    y = convolution.conv(ops.input("x", image.shape), ops.constant(random(32, 32, 3, 3, seed=1)), [ops.Window(3)] * 2)
    trial = Trial(Graph({"y": y}), [{"x": image}], precision="f32")
    assert "winograd" in compare(trial).rules
    monkeypatch.setenv("FOLDWISE_CACHE", str(tmp_path))  # the limit is no part of a kernel's key
    monkeypatch.setattr(guard, "MOST_CONTRAST", 1e30)
    with pytest.raises(Failure, match="mismatch"):
        compare(trial)


def test_the_graphs_cover_every_op_type_and_rank():
    nodes = [node for seed in range(400) for node in random_trial(seed).graph]
    core = {op for op in vars(ops).values() if hasattr(op, "keyword")} - {ops.Conv, ops.Recurrence}
    assert {type(node.op) for node in nodes} >= core
    assert {node.dtype for node in nodes} == set(DType)
    assert {node.rank for node in nodes} >= set(range(9))
    assert {node.op.mnemonic for node in nodes} >= {"state"} and any(node.size == 0 for node in nodes)


def ball_of(build, values):
    x = ops.input("x", values.shape, DType.of(values.dtype))
    y = build(x)
    return next(Trial(Graph({"y": y}), [{"x": values}]).balls())[y]


def test_a_sum_may_be_rounded_in_any_order_but_no_more():
    values = random(8, 30)
    ball = ball_of(lambda x: ops.reduce("add", x, [1]), values)
    assert not ball.misses(values[:, ::-1].cumsum(1)[:, -1]).any()
    assert ball.misses(ball.value + np.float32(3e-4)).all()


def test_only_a_step_within_the_rounding_error_is_not_compared():
    ball = ball_of(lambda x: ops.cast(ops.mul(x, 0.1), DType.i32), np.array([10, 15, np.nan], "f4"))
    assert ball.radius.tolist() == [UNKNOWN, 0, 0]


def test_a_missing_rounding_to_16_bits_is_noticed():
    values = random(100, dtype="f2")
    ball = ball_of(lambda x: ops.mul(ops.mul(x, x), x), values)
    assert ball.misses((values.astype("f4") ** 3).astype("f2")).any()


def read_past_the_end():
    return np.lib.stride_tricks.as_strided(fenced(np.zeros(3)), (4,)).sum()


@pytest.mark.parametrize(
    ("call", "kind"), [((read_past_the_end,), "crash"), ((os.abort,), "crash"), ((sum, range(10**15)), "hang")]
)
def test_the_sandbox_survives(call, kind):
    with Sandbox(cpu_seconds=2 if kind == "hang" else 60) as sandbox:
        with pytest.raises(Failure, match=kind):
            sandbox.call(*call)
        assert sandbox.call(abs, -1) == 1


def test_a_trial_with_no_calls_shrinks():
    trial = Trial(Graph({"y": ops.neg(ops.flip(ops.input("x", ("n",)), 0))}), [])
    assert len(shrink(trial, lambda each: True).graph) == 2


def test_a_failure_shrinks_to_a_file_that_replays(tmp_path):
    x = ops.input("x", (3, 4))
    graph = Graph({"y": ops.neg(ops.scan("add", ops.flip(ops.mul(x, x), 0), 1)), "z": ops.add(x, 1)})
    trial = Trial(graph, [{"x": random(3, 4, seed=seed)} for seed in range(3)])
    small = shrink(trial, lambda each: any(isinstance(node.op, ops.Scan) for node in each.graph))
    replace(small, threads=2).save(tmp_path / "small.fwir")
    loaded = Trial.load(tmp_path / "small.fwir")
    assert [node.op.mnemonic for node in loaded.graph] == ["input", "scan"]
    assert (len(loaded.calls), loaded.threads, compare(loaded).share) == (1, 2, 1)
