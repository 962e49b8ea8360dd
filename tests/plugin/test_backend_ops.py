"""ggml's test-backend-ops prints OK for no cases at all, so these count."""

import os
from collections import Counter

import pytest

from benchmarks import programs
from tests.plugin import backend_ops

pytestmark = pytest.mark.external

SAMPLE = 200
NOT_COVERED = ("_BACK", "DSV4_", "GATED_", "LIGHTNING_", "OPT_STEP_", "RWKV_", "SLEEP", "SOLVE_", "SSM_SCAN", "K_MASK")


@pytest.fixture(scope="module")
def listed():
    try:
        programs.llama("test-backend-ops")
    except programs.Unavailable as error:
        pytest.skip(f"needs real ggml: {error}")
    return backend_ops.support()


@pytest.fixture
def claimed(listed):
    return [case for case, is_claimed in listed if is_claimed]


def test_most_cases_are_claimed_and_some_of_every_covered_op(listed, claimed):
    assert len(listed) == 24_085
    assert len(claimed) >= 18_800
    missing = {case.op for case, _ in listed} - {case.op for case in claimed}
    assert not [op for op in missing if not any(part in op for part in NOT_COVERED)]


def test_a_sample_of_every_claimed_op_passes(claimed):
    chosen = backend_ops.sample(claimed, SAMPLE, seed=0)
    assert {case.op for case in chosen} == {case.op for case in claimed}
    outcomes = backend_ops.run(chosen, jobs=min(os.cpu_count() or 1, 2))
    assert not [f"{each.case}: {each.notes}" for each in outcomes if each.verdict == "failed"]
    assert Counter(each.verdict for each in outcomes) == {"passed": SAMPLE}
