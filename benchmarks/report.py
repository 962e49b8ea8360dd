"""Measurements as Markdown, padded so that it also reads well in a terminal."""

import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from benchmarks import host
from benchmarks.engines import TITLES, Settings
from benchmarks.footprint import Footprint
from benchmarks.timing import Timing

ABSENT = "-"

TIMING_METHOD = """\
Each time is the fastest call of one run of interleaved rounds, from NumPy arrays to NumPy arrays, in f32.
For ggml it is that of its fastest variant, which may round through f16, and copies nothing. Every result was checked.
"vs" is the peer's time over Foldwise's: above 1, Foldwise is faster."""

FOOTPRINT_METHOD = """\
Seconds are those of `fw.compile` in a new process, with all that it imports: with an empty cache, then again.
Memory is the peak of resident memory during the first three calls, less its size once the model is loaded and the heap
trimmed, so it counts activations, scratch and outputs, but not weights. "arena" is `model.arena_bytes`."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
        lines = []
        for first, *figures in (self.header, rule, *self.rows):
            cells = [first.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
            lines.append(f"| {' | '.join(cells)} |")
        return "\n".join(lines)


def timing_report(timings: Sequence[Timing], settings: Settings) -> str:
    versions = ", ".join(dict.fromkeys(f"{TITLES[timing.engine]} {timing.version}" for timing in timings))
    parts = [f"{_heading(settings)}\n{versions}.", timing_table(timings), *baseline_ratios(timings), TIMING_METHOD]
    return "\n\n".join(map(str, parts))


def footprint_report(footprints: Sequence[Footprint], settings: Settings) -> str:
    return "\n\n".join([_heading(settings), str(footprint_table(footprints)), FOOTPRINT_METHOD])


def baseline_ratios(timings: Sequence[Timing]) -> list[str]:
    own = {timing.case: timing for timing in timings if timing.engine == "foldwise"}
    return [
        f"In Foldwise, {case} takes {timing.min_ms / own[timing.baseline].min_ms:.2f}x the time of {timing.baseline}."
        for case, timing in own.items()
        if timing.baseline
    ]


def timing_table(timings: Sequence[Timing]) -> Table:
    slowest_first = sorted(timings, key=lambda timing: -timing.min_ms)
    best = {(timing.case, timing.engine): timing for timing in slowest_first}
    cases = list(dict.fromkeys(timing.case for timing in timings))
    engines = [engine for engine in TITLES if any(timing.engine == engine for timing in timings)]

    columns = {"case": cases}
    for engine in engines:
        columns[f"{TITLES[engine]} ms"] = [_time(best.get((case, engine))) for case in cases]
    means = {"case": "geometric mean"}
    if engines[0] == "foldwise":
        for peer in engines[1:]:
            shared = [case for case in cases if (case, peer) in best and (case, "foldwise") in best]
            ratios = {case: best[case, peer].min_ms / best[case, "foldwise"].min_ms for case in shared}
            title = f"vs {TITLES[peer]}"
            columns[title] = [_figure(ratios.get(case), ".2f") for case in cases]
            if len(ratios) > 1:
                means[title] = f"{statistics.geometric_mean(ratios.values()):.2f}"
        rates = {timing.case: timing.gflops for timing in timings if timing.engine == "foldwise"}
        columns["GFLOP/s"] = [_figure(rates.get(case), ".0f") for case in cases]

    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    if len(means) > 1:
        rows.append([means.get(title, "") for title in columns])
    return Table(list(columns), rows)


def footprint_table(footprints: Sequence[Footprint]) -> Table:
    header = ["case", "cold s", "cached s", "arena MiB", "Foldwise MiB", "ONNX Runtime MiB", "without its arena MiB"]
    rows = [[case, *(f"{each:.1f}" for each in figures)] for case, *figures in map(astuple, footprints)]
    return Table(header, rows)


def _heading(settings: Settings) -> str:
    return f"{host.cpu()}; threads: {settings.threads}, target: {settings.target}, precision: {settings.precision}."


def _time(timing: Timing | None) -> str:
    if timing is None:
        return ABSENT
    decimals = 3 if timing.min_ms < 1 else 2 if timing.min_ms < 100 else 0
    variant = f"({timing.variant}) " if timing.engine == "ggml" else ""
    return f"{variant}{timing.min_ms:.{decimals}f}"


def _figure(value: float | None, style: str) -> str:
    return ABSENT if value is None else format(value, style)
