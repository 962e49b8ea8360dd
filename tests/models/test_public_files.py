"""Public ONNX files as they come, against ONNX Runtime."""

import numpy as np
import pytest

import foldwise as fw
from benchmarks.catalogue import CASES
from benchmarks.hub.__main__ import peer
from benchmarks.hub.agreement import worst_error
from benchmarks.hub.catalogue import FILES
from tests.models.support import fetch
from tests.support import nmse

pytestmark = pytest.mark.external
NAMED = {file.name: file for file in FILES}


@pytest.fixture(autouse=True)
def onnxruntime():
    pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name", ["Piper john medium", "whisper-tiny merged decoder"])
def test_a_file_whose_sizes_or_branches_depend_on_data(name):
    file = NAMED[name]
    theirs = peer(file.path(), threads=2)
    assert worst_error(file, fw.compile(file.path()).run, theirs, list(file.calls(theirs))) <= file.tolerance


def test_a_tuned_file_keeps_to_its_error_on_fresh_inputs(tmp_path):
    from benchmarks.narrowing import sample_of  # which imports ONNX Runtime

    source, rng = fetch(CASES["minilm_128"]).onnx(), np.random.default_rng(0)
    samples = [sample_of("minilm_128", rng) for _ in range(9)]
    options = {"max_error": 1e-2, "output": tmp_path / "net.fw", "records": tmp_path / "records.jsonl"}
    report = fw.tune(source, budget=40, samples=samples[:6], **options)
    tuned, theirs = fw.load(tmp_path / "net.fw"), peer(source, threads=2)
    assert len(report.arithmetic.layers) == 36
    for inputs in samples[6:]:
        assert nmse(tuned(**inputs), theirs(inputs)["last_hidden_state"]) <= 1e-2
