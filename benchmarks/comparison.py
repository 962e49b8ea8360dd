"""Foldwise's timings as ratios to its peers'."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.case import PEERS
from benchmarks.timing import Timing


@dataclass(frozen=True)
class Comparison:
    case: str
    timings: dict[str, Timing]
    """The fastest variant of each engine."""

    @property
    def own(self) -> Timing:
        return self.timings["foldwise"]

    @property
    def lead(self) -> float:
        """The ratio to the faster of ONNX Runtime and OpenVINO."""
        return min(self.timings[peer].min_ms for peer in PEERS if peer in self.timings) / self.own.min_ms

    def ratio(self, engine: str) -> float | None:
        """Above 1, Foldwise is faster."""
        return self.timings[engine].min_ms / self.own.min_ms if engine in self.timings else None


def compare(timings: Sequence[Timing]) -> dict[str, Comparison]:
    comparisons = {timing.case: Comparison(timing.case, {}) for timing in timings}
    for timing in sorted(timings, key=lambda timing: -timing.min_ms):
        comparisons[timing.case].timings[timing.engine] = timing
    return comparisons


def geometric_mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value]
    return statistics.geometric_mean(present) if present else None
