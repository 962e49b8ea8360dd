"""Time every engine on one case, in interleaved rounds, and check what each computes."""

import itertools
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from benchmarks.case import BenchmarkError, Case
from benchmarks.engines import ENGINES, Settings, onnxruntime
from benchmarks.worker import Runner, Worker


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


@dataclass
class Contender:
    """One variant of one engine on one case, with the seconds of its calls so far."""

    case: Case
    engine: str
    variant: str
    worker: Worker
    seconds: list[float] = field(default_factory=list)

    def take_turn(self, budget: float) -> None:
        self.seconds += self.worker.ask(Runner.seconds, self.variant, budget)

    def checked_timing(self, expected: Sequence[np.ndarray]) -> Timing:
        outputs = self.worker.ask(Runner.outputs, self.variant)
        tolerance = self.worker.ask(Runner.tolerances)[self.variant]
        baseline, least = self.case.baseline(), min(self.seconds)
        return Timing(
            self.case.name,
            self.engine,
            self.variant,
            self.worker.facts.version,
            min_ms=1e3 * least,
            median_ms=1e3 * statistics.median(self.seconds),
            calls=len(self.seconds),
            nmse=check(f"{self.worker.label} ({self.variant})", outputs, expected, tolerance),
            gflops=self.worker.facts.flops / least / 1e9 or None,
            baseline=baseline.name if baseline else None,
        )


def measure(case: Case, engines: Sequence[str], settings: Settings, rounds: int, budget: float) -> list[Timing]:
    """In each round, each variant of each engine is called for `budget` seconds, on the case and on its baseline."""
    expected = {each: expected_outputs(each, settings) for each in (case.baseline(), case) if each}
    with ExitStack() as stack:
        contenders: list[Contender] = []
        for each, engine in itertools.product(expected, engines):
            if engine in each.engines:
                worker = stack.enter_context(Worker(ENGINES[engine], each, settings))
                contenders += [Contender(each, engine, variant, worker) for variant in worker.ask(Runner.tolerances)]
        for _ in range(rounds):
            for contender in contenders:
                contender.take_turn(budget)
        # Checked last, to catch an engine whose first call alone is right.
        return [contender.checked_timing(expected[contender.case]) for contender in contenders]


def expected_outputs(case: Case, settings: Settings) -> list[np.ndarray]:
    if (expected := case.expected()) is not None:
        return expected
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
