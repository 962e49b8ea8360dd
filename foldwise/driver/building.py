"""The whole way from a graph to an executable."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from foldwise.compiler.ir import Graph
from foldwise.compiler.kernels import Program
from foldwise.compiler.kernels.compiled import CompiledKernel
from foldwise.compiler.kernels.executable import Executable, link
from foldwise.compiler.kernels.weights import WeightStore
from foldwise.compiler.pool import Pool
from foldwise.compiler.runtime.threads import usable_cores
from foldwise.compiler.stages import Toolchain, after
from foldwise.schedules.backend import Backend

T = TypeVar("T")

_SECONDS_BEFORE_PROGRESS = 1.0


def toolchain_of(backend: Backend, graph: Graph) -> Toolchain:
    exact, compile = backend.precision == "exact", partial(compile_steps, backend=backend)
    return Toolchain(
        exact, backend.adapt, compile, backend.shares_weights, backend.has_bands, backend.strategy_for(graph)
    )


def plan_program(graph: Graph, backend: Backend) -> Program:
    """The kernels, before any code is generated."""
    return after("choose-layouts", graph, toolchain_of(backend, graph)).formed


def build(graph: Graph, backend: Backend, store: WeightStore | None = None) -> Executable:
    last = after("plan-memory", graph, toolchain_of(backend, graph))
    return backend.complete(link(last.formed, last.compiled or (), store))


def compile_steps(program: Program, backend: Backend) -> Sequence[CompiledKernel]:
    """Equal kernels compile once. Threads help, because LLVM runs without the GIL."""
    fingerprints = [step.kernel.fingerprint for step in program.steps]
    distinct = {fingerprint: step.kernel for fingerprint, step in zip(fingerprints, program.steps, strict=True)}
    pool = Pool(len(usable_cores()))
    try:
        results = pool.map(lambda kernel: backend.compile(kernel, backend.knobs_for(kernel)), distinct.values())
        compiled = dict(zip(distinct, _with_progress(results, len(distinct)), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    return [compiled[fingerprint] for fingerprint in fingerprints]


def _with_progress(results: Iterable[T], count: int) -> Iterator[T]:
    """A bar, once the work has turned out to be long."""
    results, start = iter(results), time.monotonic()
    for done, result in enumerate(results, 1):
        yield result
        if time.monotonic() - start > _SECONDS_BEFORE_PROGRESS and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import track

            console = Console(stderr=True)
            yield from track(results, "Compiling kernels", count, done, console=console, transient=True)
