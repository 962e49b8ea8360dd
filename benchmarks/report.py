"""Measurements as Markdown, padded so that it also reads well in a terminal."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import host
from benchmarks.engines import TITLES, Settings
from benchmarks.footprint import HEADER, Footprint
from benchmarks.timing import Timing

ABSENT = "-"

TIMING_METHOD = """\
Each time is the fastest call of one run of interleaved rounds, from NumPy arrays to NumPy arrays.
For ggml it is that of its fastest variant, which may round through f16, and copies nothing. Every result was checked.
"vs" is the peer's time over Foldwise's: above 1, Foldwise is faster."""

FOOTPRINT_METHOD = """\
Seconds are those of `fw.compile` in a new process, with all that it imports: with an empty cache, then again.
Memory is the peak of the whole process, weights included, up to the end of the second call."""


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
    parts = [f"{_heading(settings)}\n{versions(timings)}.", timing_table(timings), *baseline_ratios(timings)]
    if settings.precision == "bf16":
        parts.append(error_table(timings))
    if any(timing.share_of_peak for timing in timings):
        parts.append(peak_table(timings))
    return "\n\n".join(map(str, [*parts, TIMING_METHOD]))


def footprint_report(footprints: Sequence[Footprint], settings: Settings) -> str:
    return "\n\n".join([_heading(settings), str(footprint_table(footprints)), FOOTPRINT_METHOD])


def versions(timings: Sequence[Timing]) -> str:
    distinct = [timing for timing in timings if timing.engine != "exact"]
    return ", ".join(dict.fromkeys(f"{TITLES[timing.engine]} {timing.version}" for timing in distinct))


def baseline_ratios(timings: Sequence[Timing]) -> list[str]:
    own = {timing.case: timing for timing in timings if timing.engine == "foldwise"}
    return [_multiples(timing, own[timing.baseline]) for timing in own.values() if timing.baseline]


def error_table(timings: Sequence[Timing]) -> Table:
    rows = [[timing.case, TITLES[timing.engine], f"{timing.nmse:.0e}"] for timing in timings]
    return Table(["case", "engine", "NMSE"], rows)


def peak_table(timings: Sequence[Timing]) -> Table:
    rows = [
        [each.case, TITLES[each.engine], f"{each.gflops:.0f}", f"{each.peak_gflops:.0f}", f"{each.share_of_peak:.0%}"]
        for each in timings
        if each.share_of_peak
    ]
    return Table(["case", "engine", "GFLOP/s", "FMA peak", "share"], rows)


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
            columns[title] = [figure(ratios.get(case)) for case in cases]
            if len(ratios) > 1:
                means[title] = f"{statistics.geometric_mean(ratios.values()):.2f}"
        rates = {timing.case: timing.gflops for timing in timings if timing.engine == "foldwise"}
        columns["GFLOP/s"] = [figure(rates.get(case), ".0f") for case in cases]

    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    if len(means) > 1:
        rows.append([means.get(title, "") for title in columns])
    return Table(list(columns), rows)


def footprint_table(footprints: Sequence[Footprint]) -> Table:
    return Table(["case", *HEADER], [[each.case, *each.cells] for each in footprints])


def _heading(settings: Settings) -> str:
    return f"{host.cpu()}; threads: {settings.threads}, target: {settings.target}, precision: {settings.precision}."


def _multiples(timing: Timing, baseline: Timing) -> str:
    return f"In Foldwise, {timing.case} takes {timing.min_ms / baseline.min_ms:.2f}x the time of {baseline.case}."


def _time(timing: Timing | None) -> str:
    if timing is None:
        return ABSENT
    variant = f"({timing.variant}) " if timing.engine == "ggml" else ""
    return f"{variant}{milliseconds(timing.min_ms)}"


def milliseconds(ms: float) -> str:
    decimals = 4 if ms < 0.1 else 3 if ms < 1 else 2 if ms < 100 else 0
    return f"{ms:.{decimals}f}"


def figure(value: float | None, style: str = ".2f") -> str:
    return ABSENT if value is None else format(value, style)
