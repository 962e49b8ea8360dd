"""From a user's request to a tuning run: each layer's arithmetic, then choices that span kernels, then each kernel."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from foldwise.compiler import forks
from foldwise.compiler.ir import Graph
from foldwise.driver.models import artifact_of
from foldwise.driver.tuning.arithmetic import Chooser
from foldwise.driver.tuning.progress import display
from foldwise.driver.tuning.samples import Sample, calls_of
from foldwise.driver.tuning.whole_model import WholeModelSearch
from foldwise.driver.tuning.workbench import Workbench
from foldwise.schedules.backend import Backend
from foldwise.schedules.tuning.lab import Lab
from foldwise.schedules.tuning.records import Records, processor_name
from foldwise.schedules.tuning.remote import DEFAULT_KEY, Address, find_stations
from foldwise.schedules.tuning.report import TuningReport
from foldwise.schedules.tuning.tuner import Budget, Tuner

__all__ = ["Budget", "start_lab", "tune_graph"]


def start_lab(tracker: str | None, key: str | None) -> Lab:
    if tracker is None:
        return Lab.start()
    return Lab.start(partial(find_stations, Address.parse(tracker), DEFAULT_KEY if key is None else key))


def tune_graph(
    graph: Graph,
    backend: Backend,
    lab: Lab,
    records: Records,
    budget: Budget,
    progress: bool | None,
    samples: Sequence[Sample] = (),
    max_error: float | None = None,
    output: Path | None = None,
) -> TuningReport:
    with display(budget, progress) as show:
        bench = Workbench(backend, lab, budget, show)
        built = bench.build(graph)
        bench.calls = calls_of(samples, built.executable.signature)
        narrowed = None
        if max_error is not None:
            built, narrowed = Chooser(bench, built, max_error).choose()
        search = WholeModelSearch(bench, built, records)
        built = search.run()
        report = Tuner(built.backend, lab, records, budget, show, bench.timed_calls).tune(built.program, built.compiled)
        if output:
            show(f"writing {output}")
            _save(built.graph, backend.with_choices(records.choices(backend.settings, processor_name())), output)
    gain = search.speed_up * (narrowed.speed_up if narrowed else 1)
    return replace(
        report, before=report.before * gain, elapsed=budget.elapsed, choices=search.choices, arithmetic=narrowed
    )


def _save(graph: Graph, backend: Backend, path: Path) -> None:
    with forks.delayed():
        artifact_of(graph, backend).save(path, {name: start.read() for name, start in graph.starts.items()})
