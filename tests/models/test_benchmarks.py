"""The benchmark harness measures what it says, and refuses a wrong result. Nothing here depends on speed."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import foldwise as fw
from benchmarks import engines, footprint, host, peak, report, timing
from benchmarks.agenda import Agenda
from benchmarks.case import F32_TOLERANCE, BenchmarkError, Variant
from benchmarks.catalogue import CASES, GROUPS
from benchmarks.engines import ENGINES, Settings
from benchmarks.operations import Conv, Matmul, TransposedConv, Trivial
from benchmarks.training import MatmulForward, MatmulGradients
from benchmarks.worker import Runner, Worker, loaded_together
from tests.models.support import fetch, require_ggml
from tests.support import REPOSITORY, nmse

REFERENCE = Settings(target="reference")
MATMUL = Matmul("matmul", 3, 8, 5)
SMALL_CASES = [
    Conv("strided", 3, 4, kernel=7, image=(9, 12), stride=2),
    Conv("depthwise", 4, 4, kernel=3, image=(5, 6), depthwise=True),
    Conv("volume", 2, 3, kernel=3, image=(3, 4, 5)),
    TransposedConv("transposed", 3, 2, kernel=3, image=(4, 5), stride=2),
    MATMUL,
    MatmulForward("forward", 4),
    MatmulGradients("backward", 4),
    Trivial("trivial"),
]


@dataclass(frozen=True)
class SlightlyWrong(Matmul):
    def expected(self):
        return [1.001 * each for each in super().expected()]


@dataclass(frozen=True)
class Unloadable(Matmul):
    def source(self):
        raise RuntimeError("no such luck")


@dataclass(frozen=True)
class Fatal(Matmul):
    def source(self):
        os._exit(3)


@dataclass(frozen=True)
class Counted(Matmul):
    """Its engine writes a line to `log` at each call."""

    log: Path


def counting(case, settings):
    def run(inputs):
        with case.log.open("a") as file:
            print("call", file=file)
        return case.expected()

    return engines.Loaded(engines.Facts("1"), {"f32": Variant(run)})


def command(*arguments):
    line = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(line, cwd=REPOSITORY, capture_output=True, text=True)


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_a_case_computes_what_its_oracle_does(case, target):
    outputs = fw.compile(case.source(), target).run(case.inputs())
    for got, want in zip(outputs.values(), case.expected(), strict=True):
        assert nmse(got, want) < F32_TOLERANCE


def test_a_wrong_result_fails_the_measurement():
    with pytest.raises(BenchmarkError, match=r"foldwise on wrong \(f32\) is wrong: its NMSE is 1.0e-06"):
        timing.measure(SlightlyWrong("wrong", 3, 8, 5), ["foldwise"], REFERENCE, rounds=1, budget=0)


@pytest.mark.parametrize("outputs", [[np.ones(2), np.array([1, np.nan])], [np.ones(2), np.ones((1, 2))], [np.ones(2)]])
def test_nan_or_a_wrong_shape_or_a_missing_output_is_wrong(outputs):
    with pytest.raises(BenchmarkError):
        timing.check("engine", outputs, [np.ones(2), np.ones(2)], 1e-9)


@pytest.mark.parametrize(("kind", "message"), [(Unloadable, "no such luck"), (Fatal, "died with exit code 3")])
def test_a_failing_engine_is_reported(kind, message):
    with pytest.raises(BenchmarkError, match=message), Worker(engines.foldwise, kind("failing", 1, 1, 1), REFERENCE):
        pass


def test_a_worker_is_frozen_between_questions_and_gone_afterwards():
    with Worker(engines.foldwise, MATMUL, REFERENCE) as worker:
        assert len(worker.ask(Runner.seconds, "f32", 0)) == 1
        process = Path(f"/proc/{worker.process.pid}")
        assert all("T (stopped)" in status.read_text() for status in process.glob("task/*/status"))
    assert not process.exists()


def test_the_table_compares_with_the_fastest_variant():
    def row(case, engine, variant, ms):
        return timing.Timing(case, engine, variant, "1", ms, ms, 1, 0.0, 50.0)

    timings = [
        *(row("a", "foldwise", "f32", 2), row("a", "ggml", "direct f32", 9), row("a", "ggml", "im2col f16", 8)),
        *(row("b", "foldwise", "f32", 3), row("b", "ggml", "f32", 3)),
        row("c", "foldwise", "f32", 0.5),
    ]
    table = report.timing_table(timings)
    assert [table.header, *table.rows] == [
        ["case", "Foldwise ms", "ggml ms", "vs ggml", "GFLOP/s"],
        ["a", "2.00", "(im2col f16) 8.00", "4.00", "50"],
        ["b", "3.00", "(f32) 3.00", "1.00", "50"],
        ["c", "0.500", "-", "-", "50"],
        ["geometric mean", "", "", "2.00", ""],
    ]
    assert str(table).splitlines()[1].startswith("| -------------- | ----------: |")


def test_a_gradient_is_timed_in_the_same_rounds_as_its_forward_pass():
    forward, backward = timing.measure(MatmulGradients("bp", 4), ["foldwise"], REFERENCE, rounds=3, budget=0)
    assert (forward.case, forward.calls, backward.case, backward.calls) == ("matmul_4", 3, "bp", 3)
    timings = [replace(forward, min_ms=2), replace(backward, min_ms=5)]
    assert report.baseline_ratios(timings) == ["In Foldwise, bp takes 2.50x the time of matmul_4."]


@pytest.mark.parametrize(("slow_seconds", "rounds", "timed", "made"), [(0, 3, 2, 3), (0, 1, 1, 2), (1e9, 3, 3, 8)])
def test_a_slow_case_wastes_no_calls(slow_seconds, rounds, timed, made, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "SLOW_CALL_SECONDS", slow_seconds)
    monkeypatch.setitem(ENGINES, "foldwise", counting)
    case = Counted("counted", 1, 2, 3, tmp_path / "log")
    [measured] = timing.measure(case, ["foldwise"], REFERENCE, rounds, budget=0)
    assert (measured.calls, len(case.log.read_text().split())) == (timed, made)


def test_no_worker_outlives_one_that_fails_to_load():
    workers = [Worker(engines.foldwise, case, REFERENCE) for case in (Unloadable("failing", 1, 1, 1), MATMUL)]
    with pytest.raises(BenchmarkError, match="no such luck"), loaded_together(workers):
        pass
    assert not any(worker.process.is_alive() for worker in workers)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_fma_loop_does_the_arithmetic_that_it_claims_on_every_thread():
    one, three = (peak.fma_loop(MATMUL, Settings(threads)) for threads in (1, 3))
    assert three.facts.flops == 3 * one.facts.flops
    assert three.variants["f32"].run({}) == []  # it raises if its sums fall short


def test_bf16_is_not_measured_without_its_instructions(monkeypatch):
    monkeypatch.setattr(host, "has_bf16", lambda: False)
    with pytest.raises(BenchmarkError, match="no bf16 instructions"):
        Agenda([MATMUL], Settings(precision="bf16"), ["foldwise"]).carry_out(rounds=1, budget=0)


def test_batches_are_as_large_as_their_group_says():
    assert {len(array) for case in GROUPS["batch8"] for array in case.inputs().values()} == {8}
    assert len(GROUPS["batch8"]) == len(GROUPS["models"] + GROUPS["unseen"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet51", "no case or group named resnet51"),
        ("--sections call", "--sections needs --record"),
        ("--record never.json --threads 1", "--record takes no threads"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(arguments, message):
    done = command(*arguments.split())
    assert done.returncode == 2
    assert message in done.stderr


@pytest.fixture
def peers():
    if not (find_spec("onnxruntime") and find_spec("openvino")):
        pytest.skip("needs the `peers` extra")
    require_ggml()


@pytest.mark.external
@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_every_engine_runs_every_kind_of_case(case, peers):
    timings = timing.measure(case, list(ENGINES), REFERENCE, rounds=2, budget=0)
    assert {each.engine for each in timings} == set(case.engines)
    assert {each.calls for each in timings} == {2}


@pytest.mark.external
def test_the_command_times_every_engine_and_writes_json(peers, tmp_path):
    names = ["resnet50", "matmul_197x768x3072"]
    fetch(CASES["resnet50"])
    done = command(*names, "--rounds=1", "--budget=0", "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    assert "vs ONNX Runtime" in done.stdout
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert {(each["case"], each["engine"]) for each in results} == {(name, e) for name in names for e in ENGINES}
    assert sum(each["engine"] == "ggml" for each in results) == 4 + 1


@pytest.mark.external
def test_the_command_records_sections_and_renders_them(peers, tmp_path):
    page, record = Path(shutil.copy(REPOSITORY / "docs" / "performance.md", tmp_path)), tmp_path / "figures.json"
    for arguments in (["--record", record, "--sections", "call", "--rounds=1", "--budget=0"], ["--render", record]):
        done = command(*arguments)
        assert done.returncode == 0, done.stderr
    assert "Rounds: 1, with turns of 0 s" in page.read_text(encoding="utf-8")


@pytest.mark.external
def test_bf16_is_asked_of_both_engines(peers):
    timings = timing.measure(MATMUL, engines.BF16_ENGINES, Settings(precision="bf16"), rounds=1, budget=0)
    assert [(each.engine, each.variant) for each in timings] == [("foldwise", "bf16"), ("openvino", "bf16")]


@pytest.mark.external
def test_each_share_is_of_the_peak_of_the_same_rounds(peers):
    timings = timing.measure(MATMUL, ["foldwise", "exact"], Settings(), rounds=1, budget=0, peak=True)
    assert [each.engine for each in timings] == ["foldwise", "exact"]
    assert all(0 < each.share_of_peak < 1 for each in timings)


@pytest.mark.external
def test_the_footprint_counts_the_weights(peers):
    small, large = (footprint.measure(Matmul("wide", 1, 1024, columns), Settings()) for columns in (16, 16384))
    for name in ("cold_mib", "cached_mib", "onnxruntime_mib"):
        assert getattr(large, name) - getattr(small, name) > 0.8 * 64
