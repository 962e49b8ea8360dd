"""Each kind of fault that fuzzing has found."""

import json

import pytest

import foldwise as fw
from foldwise.compiler.artifacts import Settings
from foldwise.schedules.tuning.records import Records
from tests.artifacts.support import X, accumulator, edit_header, read_header
from tests.support import REPOSITORY


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("state", 0, 0), "other"),
        (("executable", "signature", "states", 0, 2), [2**31, 8]),
        (("executable", "phases", 0, "symbol"), {}),
        (("executable", "launches", 0, 2, 0, 0), "nowhere"),
        (("executable", "launches", 0, 2, 0, 1), 2**70),
    ],
)
def test_a_header_that_does_not_fit_together(keys, value, tmp_path):
    model, path = fw.compile(accumulator(), threads=1), tmp_path / "net.fw"
    model(X)
    model.save(path)
    header = part = read_header(path)[0]
    for key in keys[:-1]:
        part = part[key]
    part[keys[-1]] = value
    edit_header(path, **header)
    with pytest.raises(fw.FormatError, match="header"):
        fw.load(path)


@pytest.mark.parametrize("fields", [{"detail": 1}, {"baseline": {}}, {"threads": []}, {"ratio": 10**400}])
def test_a_record_with_a_field_of_the_wrong_type_is_skipped(fields, tmp_path):
    record = json.loads((REPOSITORY / "tests/tuning/version1.jsonl").read_text().splitlines()[0]) | fields
    (path := tmp_path / "records.jsonl").write_text(json.dumps(record))
    with pytest.warns(UserWarning, match="damaged"):
        assert not Records(path).read(Settings(record["target"], record["threads"], record["precision"]))
