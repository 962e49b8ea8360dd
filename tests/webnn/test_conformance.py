"""The published vectors: all on the reference target, and a seeded sample of each operator's compiled."""

import random

import numpy as np
import pytest

from tests.support import shared_folder
from tests.webnn.conformance import distance, load, numeric_failure, validation_failure

COMPILED_PER_OPERATOR = 3


def surprises(cases, failure_of):
    """The cases that fail though they should pass, and those that pass though they are listed as misses."""
    outcomes = ((case, failure_of(case)) for case in cases)
    return {case.name: failure or "passes" for case, failure in outcomes if bool(failure) != bool(case.known_miss)}


@pytest.mark.external
def test_every_numeric_vector_on_the_reference_target():
    cases = load(shared_folder("webnn"))
    assert surprises(cases, lambda case: numeric_failure(case, "reference")) == {}
    assert sum(not case.known_miss for case in cases) >= 2000


@pytest.mark.external
def test_a_sample_of_each_operators_vectors_compiled():
    cases = [case for case in load(shared_folder("webnn")) if not case.known_miss]
    generator, sample = random.Random(0), []
    for operator in sorted({case.operator for case in cases}):
        own = [case for case in cases if case.operator == operator]
        sample += generator.sample(own, min(len(own), COMPILED_PER_OPERATOR))
    assert surprises(sample, lambda case: numeric_failure(case, "cpu")) == {}


@pytest.mark.external
def test_every_validation_case():
    cases = load(shared_folder("webnn") / "validation")
    assert surprises(cases, validation_failure) == {}
    assert sum(not case.known_miss for case in cases) >= 256


@pytest.mark.parametrize(
    ("got", "want", "dtype", "metric", "expected"),
    [
        ([1, 1 + 2**-22], [1, 1], "float32", "ULP", 2),
        ([2**-24], [-(2**-24)], "float16", "ULP", 2),
        ([0.0, np.nan, np.inf], [-0.0, np.nan, np.inf], "float32", "ULP", 0),
        ([np.nan], [1], "float32", "ATOL", np.inf),
        ([1.5], [1], "float16", "ATOL", 0.5),
        ([2**63], [2**63 + 3], "uint64", "ULP", 3),
    ],
)
def test_the_runner_measures_as_the_vectors_demand(got, want, dtype, metric, expected):
    assert distance(np.array(got, dtype), np.array(want, dtype), metric) == expected
