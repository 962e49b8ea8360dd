"""Tuning within an error, and the choices that span kernels. The code is real, and its times are scripted."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.cli import main
from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph
from foldwise.compiler.nn import activations, normalization
from foldwise.compiler.runtime.cpu import CpuExecutor
from foldwise.driver.tuning.samples import calls_of
from foldwise.schedules.cpu import CpuBackend
from foldwise.schedules.tuning.tuner import Tuner
from tests.support import nmse, random
from tests.tuning.support import recorded, tune


class TimedByRule(CpuBackend):
    """`costs` has the milliseconds of each rule, if not 1. Each use of a list takes its first and drops it."""

    arithmetics = ("int8",)
    lists = {}  # noqa: RUF012

    def __init__(self, **costs):
        super().__init__("", 1, "f32")
        self.costs = {"loops": 0.01, **costs}

    def load(self, executable):
        executor, costs = CpuExecutor(executable), dict(self.costs)
        rules = [each.schedule.split()[0] for each in executable.kernels]
        costs |= {rule: each.pop(0) for rule, each in self.lists.items() if rule in rules and each}
        executor.__class__ = type(
            "Timed", (CpuExecutor,), {"time_kernels": lambda *_: [costs.get(x, 1) for x in rules]}
        )
        return executor


@pytest.fixture(autouse=True)
def no_trials(monkeypatch):
    monkeypatch.setattr(Tuner, "_search", lambda *_: None)


def two_layers():
    """The first matters a hundred times less than the second."""
    x = ops.input("x", ("rows", 32))
    slight, weighty = (ops.matmul(x, ops.constant(random(32, 16, seed=seed))) for seed in (1, 2))
    return Graph({"y": ops.add(ops.mul(activations.relu(slight), 0.1), weighty)})


SAMPLES = [{"x": random(rows, 32, seed=rows)} for rows in (40, 50, 60)]


@pytest.mark.parametrize(
    ("max_error", "cost", "chosen"),
    [(1e-2, 0.5, [True, True]), (1e-5, 0.5, [True, False]), (1e-12, 0.5, [False, False]), (1e-2, 2, [False, False])],
)
def test_the_layers_that_pay_are_narrowed_for_as_long_as_the_error_allows(max_error, cost, chosen, path, tmp_path):
    options = {"samples": SAMPLES, "max_error": max_error, "output": tmp_path / "net.fw"}
    report = tune(None, path, two_layers(), backend=TimedByRule(bytes=cost), **options)
    layers, fresh = report.arithmetic.layers, random(33, 32, seed=9)
    assert [each.arithmetic == "int8" for each in layers] == chosen
    assert (report.before > 1.2 * report.after) == any(chosen)
    assert (len(report.arithmetic.fitted_errors), len(report.arithmetic.checked_errors)) == (2, 1)
    assert not all(chosen) or layers[1].share > 0.9
    assert "share of the error" in str(report)

    exact, saved = fw.compile(two_layers(), "reference")(fresh), fw.load(tmp_path / "net.fw")
    assert nmse(saved(fresh), exact) < max_error
    assert sum(each.schedule.startswith("bytes") for each in saved.kernels) == sum(chosen)
    assert nmse(fw.compile(two_layers(), threads=1, records=path)(fresh), exact) < 1e-12


def test_a_sample_that_was_held_back_can_veto(path, tmp_path):
    graph = Graph(
        {
            "y": ops.matmul(
                ops.input("x", ("rows", 32)), ops.constant(random(32, 16) * (np.arange(32) > 0)[:, None], DType.f32)
            )
        }
    )
    unlike = {"x": random(60, 32) * np.float32([1e4, *[1] * 31])}
    options = {"samples": [*SAMPLES[:2], unlike], "max_error": 1e-2, "output": tmp_path / "net.fw"}
    report = tune(None, path, graph, backend=TimedByRule(bytes=0.5), **options)
    assert [each.arithmetic for each in report.arithmetic.layers] == ["unchanged"]


def test_an_error_that_reaches_only_the_state_counts(path, tmp_path):
    total = ops.state("total", (4, 16), DType.f32)
    step = ops.matmul(ops.input("x", (4, 32)), ops.constant(random(32, 16)))
    graph = Graph({"y": ops.neg(total)}, updates={total: ops.add(total, step)})
    options = {"samples": [{"x": random(4, 32, seed=seed)} for seed in range(3)], "output": tmp_path / "net.fw"}
    for max_error, chosen in ((1e-7, "unchanged"), (1e-2, "int8")):
        report = tune(None, path, graph, backend=TimedByRule(bytes=0.5), max_error=max_error, **options)
        assert [each.arithmetic for each in report.arithmetic.layers] == [chosen]


def test_samples_that_show_no_error_allow_none(path, tmp_path):
    options = {"samples": [{"x": np.zeros((5, 32))}] * 3, "max_error": 1e-2, "output": tmp_path / "net.fw"}
    report = tune(None, path, two_layers(), backend=TimedByRule(bytes=0.5), **options)
    assert {each.arithmetic for each in report.arithmetic.layers} == {"unchanged"}


def attention():
    q, k, v = (ops.input(name, (2, 8, 8)) for name in "qkv")
    return Graph({"y": ops.matmul(normalization.softmax(ops.matmul(q, k)), v)})


def rules(path):
    return {each.schedule.split()[0] for each in fw.compile(attention(), threads=1, records=path).kernels}


def test_a_strategy_that_pays_is_recorded_for_that_model(path):
    report = tune(None, path, attention(), backend=TimedByRule(attention=5))
    assert report.choices == {"attention": "apart"} and report.before == pytest.approx(5)
    assert "attention" not in rules(path)
    tune(None, path, attention(), backend=TimedByRule(attention=1))
    assert "attention" in rules(path)


def test_a_strategy_that_wins_only_once_is_not_kept(path, monkeypatch):
    monkeypatch.setattr(TimedByRule, "lists", {"attention": [5]})
    assert tune(None, path, attention(), backend=TimedByRule()).choices == {}
    assert recorded(path) == []


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"z": np.ones((2, 32))}, r"sample 2: the model takes the inputs \['x'\]"),
        ({"x": np.ones((2, 5))}, r"sample 2: input 'x' has shape \(2, 5\)"),
        ({"x": np.full((2, 32), np.nan)}, "sample 2: input 'x' holds NaN"),
        ("absent.npz", "absent.npz"),
    ],
)
def test_a_bad_sample_is_named(sample, message):
    with pytest.raises(fw.Error, match=message):
        calls_of([SAMPLES[0], sample], two_layers().signature)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max-error 1e-2 -o net.fw --samples a.npz", "2 or more samples"),
        ("--max-error 1e-2 --samples a.npz b.npz", "needs output= or -o"),
        ("-o absent/net.fw", "its folder is missing"),
    ],
)
def test_the_command_refuses_before_it_works(arguments, message, capsys):
    assert main(["tune", "net.onnx", *arguments.split()]) != 0
    assert message in capsys.readouterr().err
