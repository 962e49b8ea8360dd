"""`python -m benchmarks.gpu`, as far as it goes without a GPU: Foldwise is emulated, and PyTorch runs on the CPU."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import gpu
from benchmarks.case import F32_TOLERANCE, BenchmarkError
from benchmarks.operations import Conv, Matmul, TransposedConv
from tests.support import REPOSITORY, nmse

MATMUL = Matmul("matmul", 20, 32, 24)
SMALL_CASES = [
    Conv("strided", 3, 4, kernel=7, image=(9, 12), stride=2),
    Conv("depthwise", 4, 4, kernel=3, image=(5, 6), depthwise=True),
    Conv("volume", 2, 3, kernel=3, image=(3, 4, 5)),
    TransposedConv("transposed", 3, 2, kernel=3, image=(4, 5), stride=2),
    MATMUL,
]


@pytest.fixture
def pair_of(tmp_path):
    pytest.importorskip("torch", reason="needs the extra `export`")
    from benchmarks import gpu_cases

    return lambda case: gpu_cases.pair_of(case, tmp_path)


def test_without_a_gpu_it_stops_before_the_tests():
    command, environment = [sys.executable, "-m", "benchmarks.gpu"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs an NVIDIA GPU" in done.stderr and "Traceback" not in done.stderr


def test_a_failure_under_the_sanitizer_is_reported(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\ncase "$*" in --tool=racecheck*pytest*) exit 1;; esac\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu.run_tests() == ["tests under racecheck"]


@pytest.mark.external
@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_pytorch_computes_the_case(case, pair_of):
    pair = pair_of(case)
    assert nmse(pair.module(pair.x).detach().numpy(), case.expected()[0]) < F32_TOLERANCE


@pytest.mark.external
def test_cases_are_timed_and_one_that_fails_stops_no_other(pair_of, cuda, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(gpu.GROUPS, "ops", [Matmul("broken", 2, -1, 2), MATMUL])
    tuned = []
    monkeypatch.setattr("foldwise.tune", lambda *_, records, **options: tuned.append(records.touch() or options))
    monkeypatch.setattr(sys, "argv", ["gpu", "ops", "--calls=2", "--eager-only", f"--json={tmp_path / 'out.json'}"])
    assert gpu.run_benchmarks(gpu.parse_arguments(), torch_device="cpu") == ["broken"]
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(each["precision"], list(each["median_ms"])) for each in results] == [
        ("f32", ["Foldwise", "eager", "tuned"]),
        ("f16", ["Foldwise", "eager", "tuned"]),
    ]
    assert tuned == [{"budget": 30, "precision": each} for each in ("f32", "f16")]
    assert "| vs eager |" in capsys.readouterr().out


@pytest.mark.external
def test_a_wrong_result_fails_the_measurement(pair_of, cuda):
    from benchmarks import gpu_timing

    pair = pair_of(MATMUL)
    pair.module.weight.data *= 1.001
    with pytest.raises(BenchmarkError, match=r"Foldwise on matmul in f32 is wrong: its NMSE is 1\.0e-06"):
        gpu_timing.measure("matmul", pair, "f32", calls=1, peers=[], torch_device="cpu")
