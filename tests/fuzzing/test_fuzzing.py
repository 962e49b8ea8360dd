"""A quick run of `python -m tests.fuzzing`."""

import pytest

from tests.fuzzing.__main__ import fuzz
from tests.fuzzing.readers import READERS


@pytest.mark.parametrize("reader", READERS)
def test_only_errors_escape(reader, tmp_path):
    outcomes = fuzz(reader, range(300), tmp_path)
    assert outcomes["accepted"] and outcomes.keys() <= {"accepted", "refused"}
