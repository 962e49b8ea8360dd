"""What a case costs besides the time of a call: seconds to compile it, and the whole process's peak memory."""

import os
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks import engines
from benchmarks.case import Case
from benchmarks.engines import Engine, Settings
from benchmarks.worker import Runner, Worker

MIB = 2**20
HEADER = ["Compile, s", "From the cache, s", "First run, MiB", "From the cache, MiB", "ONNX Runtime, MiB"]


@dataclass(frozen=True)
class Footprint:
    case: str
    cold_seconds: float
    cached_seconds: float
    cold_mib: float
    cached_mib: float
    onnxruntime_mib: float

    @property
    def cells(self) -> list[str]:
        mib = self.cold_mib, self.cached_mib, self.onnxruntime_mib
        return [f"{self.cold_seconds:.1f}", f"{self.cached_seconds:.1f}", *(f"{each:.0f}" for each in mib)]


def measure(case: Case, settings: Settings) -> Footprint:
    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, FOLDWISE_CACHE=cache):
        runs = [_run(engine, case, settings) for engine in (engines.foldwise, engines.foldwise, engines.onnxruntime)]
    seconds, mib = zip(*runs, strict=True)
    return Footprint(case.name, *seconds[:2], *mib)


def _run(engine: Engine, case: Case, settings: Settings) -> tuple[float, float]:
    with Worker(engine, case, settings) as worker:
        return worker.facts.compile_seconds, worker.ask(Runner.peak_bytes, *worker.ask(Runner.tolerances)) / MIB
