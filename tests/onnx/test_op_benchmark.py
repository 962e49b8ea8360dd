"""`benchmarks.onnx_ops` leaves out no op, and tells a wrong result from a right one."""

import numpy as np
import pytest

from benchmarks.case import BenchmarkError
from benchmarks.onnx_cases.table import CASES, UNTIMED
from benchmarks.onnx_ops import Timed, Untimed, check_outputs, report
from foldwise.frontends.onnx.operators import CONVERTERS
from foldwise.frontends.onnx.support import INLINED
from tests.support import random

NAMED = {case.name: case for case in CASES}


def test_every_standard_op_has_a_case_or_a_reason():
    standard = {op for op in (*CONVERTERS, *INLINED) if "." not in op}
    timed = {node.op_type for case in CASES for node in case.nodes()}
    assert standard - timed - UNTIMED == set()
    assert timed & UNTIMED == set()
    assert len(NAMED) == len(CASES)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("Relu", random(100), 1.001 * random(100)),
        ("Relu", random(100), random(100, dtype="float64")),
        ("Not", np.arange(100) > 5, np.arange(100) > 6),
        ("ArgMax vocabulary", np.array([150000]), np.array([150001])),
        ("RandomNormalLike SDXL latents", random(2**18), random(2**18) + 0.05),
        ("RandomNormalLike SDXL latents", random(2**18), random(2**18) * 1.05),
    ],
)
def test_a_wrong_result_is_caught(name, right, wrong):
    case = NAMED[name]
    check_outputs(case, [random(*right.shape, seed=1) if case.is_random else right], [right])
    with pytest.raises(BenchmarkError):
        check_outputs(case, [wrong], [right])


def test_the_report_starts_with_the_worst_and_ends_with_a_summary():
    results = [Timed(NAMED["Abs"], 1, 16), Timed(NAMED["Exp"], 4, 1), Untimed(NAMED["Sin"], "refused", "too hard")]
    lines = report(results).splitlines()
    assert [line.split()[1] for line in lines if line.startswith("|")][2:] == ["Sin", "Exp", "Abs"]
    assert "Sin: too hard" in lines
    assert lines[-1] == "3 cases, of which 1 refused or wrong. Geometric mean: 2.00. 1 more than 2x behind: Exp."
