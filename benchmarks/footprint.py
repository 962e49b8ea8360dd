"""What a case costs besides the time of a call: seconds to compile it, and memory to run it."""

import os
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks import engines
from benchmarks.case import Case
from benchmarks.engines import Engine, Settings
from benchmarks.worker import Runner, Worker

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
    onnxruntime_mib: float | None
    onnxruntime_without_arena_mib: float | None


def measure(case: Case, settings: Settings) -> Footprint:
    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, FOLDWISE_CACHE=cache):
        with Worker(engines.foldwise, case, settings) as cold:
            arena_mib = cold.facts.arena_bytes / MIB
        with Worker(engines.foldwise, case, settings) as cached:
            seconds = cold.load_seconds, cached.load_seconds
        foldwise_mib = _activation_mib(engines.foldwise, case, settings)
    peer_mib = [
        _activation_mib(engine, case, settings) if "onnxruntime" in case.engines else None
        for engine in (engines.onnxruntime, engines.onnxruntime_without_arena)
    ]
    return Footprint(case.name, *seconds, arena_mib, foldwise_mib, *peer_mib)


def _activation_mib(engine: Engine, case: Case, settings: Settings) -> float:
    with mock.patch.dict(os.environ, _EAGER_MALLOC), Worker(engine, case, settings) as worker:
        return worker.ask(Runner.activation_bytes, "f32") / MIB
