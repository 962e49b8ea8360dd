"""The performance page says what its record says. The figures here are made up."""

import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import page, record
from benchmarks.case import BenchmarkError
from benchmarks.engines import Settings
from benchmarks.footprint import Footprint
from benchmarks.record import Run
from benchmarks.sections import SECTIONS
from benchmarks.timing import Timing
from tests.support import REPOSITORY

DOCS = REPOSITORY / "docs"


def timings(case, *, gflop=1.0, **ms):
    return [
        Timing(case, engine, "f32", "1.0", each, each, 3, 1e-12, 1e3 * gflop / each, None, 200.0)
        for engine, each in ms.items()
    ]


def run(*cases, **fields):
    measured = [timing for case in cases for timing in case]
    return replace(Run("A made-up processor", Settings(), 3, 0.15, measured), **fields)


RUNS = {
    "models": run(
        timings("resnet50", foldwise=10, ggml=50, onnxruntime=30, openvino=20),
        timings("vit_base", foldwise=10, onnxruntime=8, openvino=12),
    ),
    "operations": run(
        timings("matmul_1024", foldwise=4, exact=10, ggml=3, onnxruntime=8, openvino=6),
        settings=Settings(1),
        failed=["swin_tiny"],
    ),
    "footprint": run(footprints=[Footprint("vit_base", 31, 2, 9, 4, 3)]),
    "call": run(timings("trivial", foldwise=0.005, onnxruntime=0.006, openvino=0.02)),
}


@pytest.fixture
def record_path(tmp_path):
    shutil.copy(DOCS / page.PAGE, tmp_path)
    return tmp_path / "figures.json"


def committed_page():
    return (DOCS / page.PAGE).read_text(encoding="utf-8")


def block(text, name):
    return text.split(f"<!-- figures: {name} -->")[1].split("<!-- end")[0]


def rows(runs, name):
    lines = block(page.filled(committed_page(), runs), name).splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")][2:]


def test_a_record_renders_to_the_same_page_and_chart_every_time(record_path):
    assert RUNS.keys() == SECTIONS.keys()
    record.write_runs(record_path, RUNS)
    paths, versions = [record_path.with_name(name) for name in (page.PAGE, page.chart.FILE)], []
    for _ in range(2):
        page.render(record_path)
        versions.append([path.read_text(encoding="utf-8") for path in paths])
    assert versions[0] == versions[1]
    text, chart = versions[0]
    assert "1.26x the speed" in block(text, "summary")
    assert "A made-up processor, 1 thread" in block(text, "operations")
    assert "These failed, and have no figures: Swin-tiny." in block(text, "operations")
    assert block(text, "tuning") == block(committed_page(), "tuning")
    assert ElementTree.fromstring(chart).tag.endswith("svg")


def test_models_are_compared_with_the_faster_peer():
    assert rows(RUNS, "models") == [
        ["ResNet-50, ggml builder", "10.00", "5.00", "3.00", "2.00", "2.00", "50%", "1e-12"],
        ["ViT-base", "10.00", "-", "0.80", "1.20", "0.80", "50%", "1e-12"],
        ["Geometric mean", "", "5.00", "1.55", "1.55", "1.26", "50%", ""],
    ]


def test_an_operation_has_both_shares_of_the_peak():
    assert rows(RUNS, "operations")[0][-4:] == ["250", "200", "125%", "50%"]


def test_every_loss_is_listed():
    assert rows(RUNS, "losses") == [
        ["ViT-base", "`models`", "ONNX Runtime", "0.800"],
        ["Matmul of two inputs, 1024 cubed", "`operations`", "ggml", "0.750"],
        ["ViT-base", "`footprint`", "ONNX Runtime, in memory", "0.750"],
    ]


def test_a_section_replaces_only_itself(record_path):
    record.write_runs(record_path, {"call": RUNS["models"], "footprint": RUNS["footprint"]})
    record.write_runs(record_path, {"call": RUNS["call"]})
    runs = record.read(record_path)
    assert runs == {"call": RUNS["call"], "footprint": RUNS["footprint"]}
    assert block(page.filled(committed_page(), runs), "models") == block(committed_page(), "models")


def test_a_file_that_is_no_record_is_refused_and_kept(record_path):
    record_path.write_text('{"cpu": "what --json writes"}')
    with pytest.raises(BenchmarkError, match="is not a record"):
        record.write_runs(record_path, RUNS)
    assert "what --json writes" in record_path.read_text()


def test_a_page_without_a_marker_is_refused():
    with pytest.raises(BenchmarkError, match="no place for call"):
        page.filled(committed_page().replace("figures: call", "call"), RUNS)


def test_the_committed_page_is_what_the_committed_record_renders_to():
    rendered = page.filled(committed_page(), record.read(DOCS / "figures.json"))
    assert rendered == committed_page(), "run `python -m benchmarks --render docs/figures.json`"
