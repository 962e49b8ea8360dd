"""Every builder function, against NumPy and against real ggml."""

from functools import cache

import numpy as np
import pytest

from tests.ggml.case import EXACT, HALF, run_together
from tests.ggml.cases import FAMILIES
from tests.support import nmse

EVERY_CASE = [pytest.param(family, each, id=each.name) for family, cases in FAMILIES.items() for each in cases]


@cache
def results(family, target):
    return run_together(FAMILIES[family], target)


def assert_close(got, want, tolerance):
    assert got.shape == want.shape
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    assert nmse(got[is_finite], want[is_finite]) <= (0 if got.dtype.kind == "i" else tolerance)


def test_cases_have_names_of_their_own():
    names = [each.id for each in EVERY_CASE]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(("family", "case"), EVERY_CASE)
def test_agrees_with_numpy(family, case, target):
    got = results(family, target)[case.name]
    assert_close(got, case.numpy_result(), HALF if got.dtype == np.float16 else EXACT)


@pytest.mark.external
@pytest.mark.parametrize(("family", "case"), [each for each in EVERY_CASE if each.values[1].in_ggml])
def test_agrees_with_ggml(family, case, target, native):
    with native.Graph() as graph:
        output = case.build_in_ggml(graph)
        graph.finish(output)
        graph.run()
        want = graph.read(output)
    got = results(family, target)[case.name]
    assert got.dtype == want.dtype
    assert_close(got.reshape((1,) * (4 - got.ndim) + got.shape), want, case.ggml_nmse)
