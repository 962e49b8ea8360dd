"""From a graph that arrives to a plan that has run."""

import ctypes
import threading
from contextlib import suppress
from pathlib import Path

from foldwise.compiler import text
from foldwise.compiler.cache import digest
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.kernels.memory import allocate
from foldwise.compiler.runtime.threads import usable_cores
from foldwise.frontends.ggml.cgraph.importing import graph_of
from foldwise.frontends.ggml.cgraph.library import Library
from foldwise.frontends.ggml.cgraph.reading import Reader, Trace
from foldwise.plugin.catalogue import Catalogue
from foldwise.plugin.options import Options
from foldwise.plugin.plans import ARENA, Plan, plan_of
from foldwise.plugin.weights import Weights
from foldwise.schedules.cpu import CpuBackend
from foldwise.targets import backend_for

_MOST_PLANS = 16


class Engine:
    """What all of a process's backends share."""

    def __init__(self, library: Library, options: Options) -> None:
        self.library, self.weights, self._options = library, Weights(), options
        self._lock = threading.Lock()
        self._catalogues: dict[int, Catalogue] = {}
        self._saved: set[str] = set()
        self.target = self._catalogue(None).backend.settings.target

    def plan(self, trace: Trace, threads: int | None) -> Plan:
        with self._lock:
            if self._options.graphs and trace.steps:
                self._save(trace, Path(self._options.graphs))
            # A program that gives each tensor memory of its own may read any of them.
            made = (root for root in trace.roots if root.is_made_here)
            trace.results += [(root.name, root.whole) for root in made if not self.library.is_scratch(root.buffer)]
            return plan_of(trace, self._catalogue(threads), self.weights)

    def _catalogue(self, asked: int | None) -> Catalogue:
        options, cores = self._options, len(usable_cores())
        threads = min(max(asked or cores, 1), cores) if options.threads is None else options.threads
        if threads not in self._catalogues:
            backend = backend_for(options.target, threads, options.precision, options.records)
            if not isinstance(backend, CpuBackend) or not backend.runs_here:
                raise UnsupportedError(f"the ggml backend needs a CPU target that runs here, not {options.target!r}")
            self._catalogues[threads] = Catalogue(backend)
        return self._catalogues[threads]

    def _save(self, trace: Trace, folder: Path) -> None:
        if (key := digest(trace.steps)) not in self._saved:
            self._saved.add(key)
            with suppress(OSError):  # the write says why
                folder.mkdir(parents=True, exist_ok=True)
            text.save(graph_of(trace, lambda root: not root.is_weight), folder / f"graph{len(self._saved)}.fwir")


class Stream:
    """One of ggml's backends. It runs a graph at a time."""

    def __init__(self, engine: Engine) -> None:
        self.threads: int | None = None
        self._engine = engine
        self._plans: dict[object, Plan] = {}
        self._last: tuple[tuple[int, int | None, int], Plan] | None = None
        self._arena = allocate(0)
        self._bases = (ctypes.c_int64 * 2)()

    def compute(self, graph: int) -> None:
        """While a program reuses a graph, as llama.cpp does from token to token, we do not even read it."""
        uid = self._engine.library.uid(graph)
        if not (uid and self._last and self._last[0] == (uid, self.threads, self._engine.weights.version)):
            plan = self._plan(Reader(self._engine.library).read_graph(graph))
            self._last = (uid, self.threads, self._engine.weights.version), plan
            if plan.arena_bytes > self._arena.size:
                self._arena = allocate(plan.arena_bytes)
                self._bases[ARENA] = self._arena.ctypes.data
        self._last[1].table.run(ctypes.addressof(self._bases))

    def _plan(self, trace: Trace) -> Plan:
        weights = self._engine.weights
        for step in trace.steps:
            weights.forget(trace.roots[step.result.memory].buffer)
        if self._last and self._last[0][2] != weights.version:
            self._plans.clear()
        key = (*trace.steps, *trace.roots, *trace.results, self.threads)
        plan = self._plans.pop(key) if key in self._plans else self._engine.plan(trace, self.threads)
        self._plans[key] = plan
        if len(self._plans) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan
