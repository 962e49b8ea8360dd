"""The table of each section."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.comparison import Comparison, compare, geometric_mean
from benchmarks.engines import TITLES
from benchmarks.footprint import HEADER
from benchmarks.page.titles import title
from benchmarks.record import Run
from benchmarks.report import Table, figure, milliseconds


@dataclass(frozen=True)
class Column:
    heading: str
    value: Callable[[Comparison], float | None]
    style: str = ".2f"
    has_mean: bool = True


def _ratio(engine: str) -> Column:
    return Column(TITLES[engine], lambda each: each.ratio(engine))


def _microseconds(engine: str) -> Column:
    return Column(f"{TITLES[engine]}, µs", lambda each: 1e3 * each.timings[engine].median_ms, ".1f")


_PEERS = (_ratio("onnxruntime"), _ratio("openvino"), Column("Faster peer", lambda each: each.lead))
_SHARE = Column("Share of peak", lambda each: each.own.share_of_peak, ".0%")
_NMSE = Column("NMSE", lambda each: each.own.nmse, ".0e", has_mean=False)


def models(run: Run) -> Table:
    return _timed("Model", run, [_ratio("ggml"), *_PEERS, _SHARE, _NMSE])


def operations(run: Run) -> Table:
    rate = Column("GFLOP/s", lambda each: each.own.gflops, ".0f", has_mean=False)
    peak = Column("Peak", lambda each: each.own.peak_gflops, ".0f", has_mean=False)
    exact = Column("Exact share", lambda each: each.timings["exact"].share_of_peak, ".0%")
    return _timed("Operation", run, [_ratio("ggml"), *_PEERS, rate, peak, _SHARE, exact])


def call(run: Run) -> Table:
    columns = [_microseconds(engine) for engine in ("foldwise", "onnxruntime", "openvino")]
    rows = [[title(case), *_cells(each, columns)] for case, each in compare(run.timings).items()]
    return Table(["Median call", *(column.heading for column in columns)], rows)


def footprint(run: Run) -> Table:
    return Table(["Model", *HEADER], [[title(each.case), *each.cells] for each in run.footprints])


def _timed(heading: str, run: Run, columns: Sequence[Column]) -> Table:
    comparisons = compare(run.timings).values()
    rows = [[title(each.case), milliseconds(each.own.min_ms), *_cells(each, columns)] for each in comparisons]
    if any(column.has_mean for column in columns):
        means = [
            figure(geometric_mean(map(column.value, comparisons)), column.style) if column.has_mean else ""
            for column in columns
        ]
        rows.append(["Geometric mean", "", *means])
    return Table([heading, "ms", *(column.heading for column in columns)], rows)


def _cells(comparison: Comparison, columns: Sequence[Column]) -> list[str]:
    return [figure(column.value(comparison), column.style) for column in columns]


TABLES: Mapping[str, Callable[[Run], Table]] = {
    "models": models,
    "operations": operations,
    "footprint": footprint,
    "call": call,
}
