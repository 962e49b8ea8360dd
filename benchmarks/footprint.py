"""What a case costs besides the time of a call: seconds to compile it, and memory to run it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks import engines
from benchmarks.case import Case
from benchmarks.engines import Engine, Facts, Settings
from benchmarks.worker import Runner, Worker, loaded_together

MIB = 2**20

# With a fixed threshold, glibc gives each large block back when it is freed, so resident memory follows live memory.
_EAGER_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(128 * 1024)}


@dataclass(frozen=True)
class Footprint:
    case: str
    cold_seconds: float
    cached_seconds: float
    arena_mib: float
    foldwise_mib: float
    onnxruntime_mib: float
    onnxruntime_without_arena_mib: float


def measure(case: Case, settings: Settings) -> Footprint:
    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, FOLDWISE_CACHE=cache):
        cold = _compile(case, settings)
        cached = _compile(case, settings)
        contenders = (engines.foldwise, engines.onnxruntime, engines.onnxruntime_without_arena)
        activations = activation_mib(contenders, case, settings)
    return Footprint(case.name, cold.compile_seconds, cached.compile_seconds, cold.arena_bytes / MIB, *activations)


def _compile(case: Case, settings: Settings) -> Facts:
    with Worker(engines.foldwise, case, settings) as worker:
        return worker.facts


def activation_mib(contenders: Sequence[Engine], case: Case, settings: Settings) -> list[float]:
    workers = [Worker(engine, case, settings) for engine in contenders]
    with mock.patch.dict(os.environ, _EAGER_MALLOC), loaded_together(workers):
        return [worker.ask(Runner.activation_bytes, *worker.ask(Runner.tolerances)) / MIB for worker in workers]
