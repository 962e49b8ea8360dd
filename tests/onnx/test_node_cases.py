"""ONNX's own node tests: all on the reference target, and a seeded sample compiled. `conformance.py` compiles all."""

import os
import random
from dataclasses import replace

import pytest

from tests.onnx import conformance
from tests.onnx.unsupported import NOISY_EXPECTATIONS, REFUSALS, refusal_for

SAMPLE_SIZE = 150


def test_each_case_passes_or_is_refused_as_listed(target):
    cases = conformance.node_cases()
    if target != "reference":
        cases = random.Random(0).sample(cases, SAMPLE_SIZE)
    outcomes = {case.name: conformance.outcome(case, target) for case in cases}
    assert {name: why for name, (verdict, why) in outcomes.items() if verdict == "FAILED"} == {}


def test_nothing_is_listed_in_vain():
    names = {case.name for case in conformance.node_cases()}
    assert set(REFUSALS) <= set(map(refusal_for, names))
    assert set(NOISY_EXPECTATIONS) <= names


class Crashing:
    """A case that ends the process that unpickles it."""

    name = "test_crashing"

    def __reduce__(self):
        return os._exit, (1,)


def test_the_command_counts_a_crash_and_goes_on(monkeypatch, capsys):
    cases = [case for case in conformance.node_cases() if case.name in ("test_abs", "test_string_concat")]
    monkeypatch.setattr(conformance, "node_cases", lambda: [Crashing(), *cases])
    assert conformance.main(["--target", "reference"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED test_crashing: the process crashed" in printed
    assert "of 3 cases, 1 passed, 1 were refused" in printed


@pytest.mark.parametrize("miss", ["a wrong answer", "an unlisted refusal", "a listed pass"])
def test_a_miss_is_a_failure(miss):
    by_name = {case.name: case for case in conformance.node_cases()}
    case = {
        "a wrong answer": replace(by_name["test_abs"], model=by_name["test_neg"].model),
        "an unlisted refusal": replace(by_name["test_string_concat"], name="test_abs"),
        "a listed pass": replace(by_name["test_abs"], name="test_string_concat"),
    }[miss]
    assert conformance.outcome(case, "reference")[0] == "FAILED"
