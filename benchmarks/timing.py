"""Time every engine on one case, in interleaved rounds, and check what each computes."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from benchmarks.case import BenchmarkError, Case
from benchmarks.engines import ENGINES, Settings, exact, onnxruntime
from benchmarks.peak import fma_loop
from benchmarks.worker import Runner, Worker, loaded_together

SLOW_CALL_SECONDS = 0.5
"""Beside a call this long, waking the threads and refilling the caches cost nothing, so they need no call."""


@dataclass(frozen=True)
class Timing:
    case: str
    engine: str
    variant: str
    version: str
    min_ms: float
    median_ms: float
    calls: int
    nmse: float
    gflops: float | None
    """Matmuls and convolutions as they are written, whatever algorithm computes them. Only Foldwise counts them."""
    baseline: str | None = None
    peak_gflops: float | None = None
    """That of `benchmarks.peak`, in the same rounds."""

    @property
    def share_of_peak(self) -> float | None:
        return self.gflops / self.peak_gflops if self.gflops and self.peak_gflops else None


@dataclass
class Contender:
    """One variant of one engine on one case, with the seconds of its calls so far."""

    case: Case
    engine: str
    variant: str
    worker: Worker
    is_slow: bool = False
    seconds: list[float] = field(default_factory=list)

    def take_turn(self, budget: float) -> None:
        if self.is_slow:
            self.seconds.append(self.worker.ask(Runner.one_call, self.variant))
        else:
            self.seconds += self.worker.ask(Runner.seconds, self.variant, budget)

    def outputs(self) -> list[np.ndarray]:
        return self.worker.ask(Runner.kept_outputs if self.is_slow else Runner.outputs, self.variant)

    def gflops(self) -> float | None:
        return self.worker.facts.flops / min(self.seconds) / 1e9 or None

    def checked_timing(self, expected: Sequence[np.ndarray], peak_gflops: float | None) -> Timing:
        tolerance = self.worker.ask(Runner.tolerances)[self.variant]
        baseline = self.case.baseline()
        return Timing(
            self.case.name,
            self.engine,
            self.variant,
            self.worker.facts.version,
            min_ms=1e3 * min(self.seconds),
            median_ms=1e3 * statistics.median(self.seconds),
            calls=len(self.seconds),
            nmse=check(f"{self.worker.label} ({self.variant})", self.outputs(), expected, tolerance),
            gflops=self.gflops(),
            baseline=baseline.name if baseline else None,
            peak_gflops=peak_gflops,
        )


def measure(
    case: Case, engines: Sequence[str], settings: Settings, rounds: int, budget: float, *, peak: bool = False
) -> list[Timing]:
    """In each round, each variant of each engine is called for `budget` seconds, on the case and on its baseline.

    The engine "exact" runs every case. With `peak`, the FMA loop gets a turn in each round too.
    """
    cases = [each for each in (case.baseline(), case) if each]
    loaders = {**ENGINES, "exact": exact}
    workers = {
        (each, engine): Worker(loaders[engine], each, settings)
        for each in cases
        for engine in engines
        if engine in (*each.engines, "exact")
    }
    loop = Contender(case, "peak", "f32", Worker(fma_loop, case, settings)) if peak else None
    with loaded_together([*workers.values(), *([loop.worker] if loop else [])]):
        contenders = [
            Contender(each, engine, variant, worker)
            for (each, engine), worker in workers.items()
            for variant in worker.ask(Runner.tolerances)
        ]
        for each in cases:
            _warm_up([contender for contender in contenders if contender.case == each])
        for turn in range(rounds):
            for contender in [*contenders, loop] if loop else contenders:
                if not (contender.is_slow and turn == 0 and rounds > 1):  # its warm-up stands for the first round
                    contender.take_turn(budget)
        # Checked last, to catch an engine whose first call alone is right.
        expected = {each: _expected_outputs(each, contenders, settings) for each in cases}
        peak_gflops = loop.gflops() if loop else None
        return [contender.checked_timing(expected[contender.case], peak_gflops) for contender in contenders]


def _warm_up(rivals: Sequence[Contender]) -> None:
    """A case is slow for all of its engines or for none, so that all are timed in the same way."""
    first_calls = [rival.worker.ask(Runner.one_call, rival.variant) for rival in rivals]
    for rival in rivals:
        rival.is_slow = min(first_calls) > SLOW_CALL_SECONDS


def _expected_outputs(case: Case, contenders: Sequence[Contender], settings: Settings) -> list[np.ndarray]:
    if (expected := case.expected()) is not None:
        return expected
    for contender in contenders:
        if (contender.case, contender.engine) == (case, "onnxruntime"):
            return contender.worker.ask(Runner.kept_outputs, contender.variant)
    with Worker(onnxruntime, case, settings) as oracle:
        return oracle.ask(Runner.outputs, "f32")


def check(label: str, outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> float:
    """The worst normalised mean squared error among the outputs, if it is within `tolerance`."""
    found, needed = ([each.shape for each in arrays] for arrays in (outputs, expected))
    if found != needed:
        raise BenchmarkError(f"{label} gave outputs of shapes {found}, but {needed} are right")
    errors = [
        np.square(got - want, dtype=np.float64).sum() / np.square(want, dtype=np.float64).sum()
        for got, want in zip(outputs, expected, strict=True)
    ]
    worst = float(np.max(errors))
    if not worst <= tolerance:  # NaN fails too
        raise BenchmarkError(f"{label} is wrong: its NMSE is {worst:.1e}, and at most {tolerance:.0e} is allowed")
    return worst
