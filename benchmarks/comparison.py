"""Foldwise's timings as ratios: to its peers' on the same case, and to its own on another."""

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


@dataclass(frozen=True)
class Growth:
    """From a baseline to a case, as multiples."""

    time: float
    arithmetic: float | None
    memory: float | None


def compare(timings: Sequence[Timing]) -> dict[str, Comparison]:
    comparisons = {timing.case: Comparison(timing.case, {}) for timing in timings}
    for timing in sorted(timings, key=lambda timing: -timing.min_ms):
        comparisons[timing.case].timings[timing.engine] = timing
    return comparisons


def growth(timing: Timing, baseline: Timing) -> Growth:
    time = timing.min_ms / baseline.min_ms
    arithmetic = time * timing.gflops / baseline.gflops if timing.gflops and baseline.gflops else None
    memory = timing.memory_mib / baseline.memory_mib if timing.memory_mib and baseline.memory_mib else None
    return Growth(time, arithmetic, memory)


def growths(timings: Sequence[Timing]) -> dict[str, Growth]:
    """Foldwise's, for each case that has a baseline."""
    own = {timing.case: timing for timing in timings if timing.engine == "foldwise"}
    return {case: growth(timing, own[timing.baseline]) for case, timing in own.items() if timing.baseline}


def geometric_mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value]
    return statistics.geometric_mean(present) if present else None
