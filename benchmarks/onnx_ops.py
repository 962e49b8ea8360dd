"""Time each standard ONNX op as a model of one node, beside ONNX Runtime at equal threads, and check its results.

Needs the `peers` extra.
"""

import argparse
import multiprocessing
import os
import re
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from rich.console import Console
from rich.progress import track

import foldwise as fw
from benchmarks import engines, host
from benchmarks.__main__ import positive
from benchmarks.case import BenchmarkError, Case
from benchmarks.comparison import geometric_mean
from benchmarks.engines import Loaded, Settings
from benchmarks.onnx_cases.forms import OpCase
from benchmarks.onnx_cases.table import CASES
from benchmarks.report import ABSENT, Table, figure, milliseconds
from benchmarks.timing import check
from benchmarks.worker import Runner

TURNS = 2
FAR_BEHIND = 2
ERRORS_ONLY = 3
SAMPLING = 0.02
"""How far apart the moments of two random results may be: five standard errors, for the smallest case."""

METHOD = """\
Each time is the fastest call, from NumPy arrays to NumPy arrays.
The ratio is ONNX Runtime's time over Foldwise's: above 1, Foldwise is faster.
A * marks an op that is too new for ONNX Runtime, which runs it spelt out in older ones."""


@dataclass(frozen=True)
class Timed:
    case: OpCase
    own_seconds: float
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.own_seconds

    def cells(self) -> list[str]:
        times = (milliseconds(1e3 * seconds) for seconds in (self.own_seconds, self.peer_seconds))
        return [self.case.name + (" *" if self.case.spelt_out else ""), *times, figure(self.ratio)]


@dataclass(frozen=True)
class Untimed:
    case: OpCase
    verdict: str
    """Either "refused" or "wrong"."""
    reason: str

    def cells(self) -> list[str]:
        return [self.case.name, self.verdict, ABSENT, ABSENT]


def check_outputs(case: OpCase, outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> None:
    found, needed = ([f"{each.dtype}{list(each.shape)}" for each in arrays] for arrays in (outputs, expected))
    if found != needed:
        raise BenchmarkError(f"Foldwise gave {found}, but {needed} are right")
    for output, wanted in zip(outputs, expected, strict=True):
        got, want = output.astype(np.float64), wanted.astype(np.float64)
        if not case.is_random:
            check("Foldwise", [got], [want], case.tolerance_for(wanted))
        elif not (abs(got.mean() - want.mean()) < SAMPLING * want.std() and abs(got.var() / want.var() - 1) < SAMPLING):
            moments = (f"mean {each.mean():.3f} and variance {each.var():.3f}" for each in (got, want))
            raise BenchmarkError("Foldwise gave {}, but ONNX Runtime {}".format(*moments))


def quiet_onnxruntime(case: Case, settings: Settings) -> Loaded:
    """Its TensorScatter warns at every call, which would be timed too."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.set_default_logger_severity(ERRORS_ONLY)
    return engines.onnxruntime(case, settings)


def peer_turn(case: OpCase, settings: Settings, budget: float) -> tuple[list[float], list[np.ndarray]]:
    """Its threads may spin, as they do by default, since they end with the session before Foldwise's next turn."""
    peer = Runner(quiet_onnxruntime, case, settings)
    return peer.seconds("f32", budget), peer.outputs("f32")


def measure(case: OpCase, settings: Settings, seconds: float) -> Timed | Untimed:
    own_times: list[float] = []
    peer_times: list[float] = []
    try:
        own = Runner(engines.foldwise, case, settings)
        for _ in range(TURNS):
            own_times += own.seconds("f32", seconds / TURNS)
            times, expected = peer_turn(case, settings, seconds / TURNS)
            peer_times += times
        check_outputs(case, own.outputs("f32"), expected)
    except fw.Error as error:
        return Untimed(case, "refused", " ".join(str(error).split()))
    except BenchmarkError as error:
        return Untimed(case, "wrong", str(error))
    return Timed(case, min(own_times), min(peer_times))


def _compile(name: str, settings: Settings) -> None:
    [case] = (each for each in CASES if each.name == name)
    with suppress(fw.Error):  # `measure` meets it again
        engines.foldwise(case, settings)


def fill_cache(cases: Sequence[OpCase], settings: Settings) -> None:
    """A model of one kernel compiles on one core, so several are compiled at once, before anything is timed."""
    with ProcessPoolExecutor(settings.threads, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_compile, settings=settings), [case.name for case in cases]))


def report(results: Sequence[Timed | Untimed]) -> str:
    timed = sorted((each for each in results if isinstance(each, Timed)), key=lambda each: each.ratio)
    untimed = [each for each in results if isinstance(each, Untimed)]
    table = Table(["Case", "Foldwise, ms", "ONNX Runtime, ms", "Ratio"], [each.cells() for each in (*untimed, *timed)])
    reasons = "\n".join(f"{each.case.name}: {each.reason}" for each in untimed)
    behind = [each.case.name for each in timed if each.ratio < 1 / FAR_BEHIND]
    summary = (
        f"{len(results)} cases, of which {len(untimed)} refused or wrong. "
        f"Geometric mean: {figure(geometric_mean(each.ratio for each in timed))}. "
        f"{len(behind)} more than {FAR_BEHIND}x behind{': ' if behind else ''}{'; '.join(behind)}."
    )
    return "\n\n".join(filter(None, [METHOD, str(table), reasons, summary]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_ops", description=__doc__)
    parser.add_argument("--threads", type=positive, default=Settings.threads, help="(default: %(default)s)")
    parser.add_argument("--match", default="", metavar="REGEX", help="only the cases in whose names it is found")
    parser.add_argument("--seconds", type=float, default=0.1, help="of timing for each side (default: %(default)s)")
    options = parser.parse_args()
    try:
        cases = [case for case in CASES if re.search(options.match, case.name)]
    except re.error as error:
        parser.error(f"--match needs a regular expression: {error}")
    if not cases:
        parser.error(f"no case matches {options.match!r}; a case's name starts with its op")

    settings, console = Settings(threads=options.threads), Console(stderr=True)
    fill_cache(cases, settings)
    # Without `auto_refresh`, no thread draws while a case is timed.
    progress = track(cases, "Timing", auto_refresh=False, console=console, transient=True)
    results = [measure(case, settings, options.seconds) for case in progress]
    print(f"{host.cpu()}, {options.threads} threads.\n{report(results)}")
    sys.exit(any(isinstance(each, Untimed) and each.verdict == "wrong" for each in results))


if __name__ == "__main__":
    main()
