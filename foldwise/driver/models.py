"""From a graph or a `.fw` file to a model that can be saved."""

import warnings
from functools import cache, partial
from pathlib import Path

from foldwise.compiler.artifacts import Artifact, ArtifactFile, Settings
from foldwise.compiler.ir import Template
from foldwise.compiler.ir.script import Routine, Script, with_parts
from foldwise.compiler.kernels.weights import WeightStore
from foldwise.compiler.runtime.executor import Executor, Interpreter
from foldwise.compiler.runtime.model import Model
from foldwise.compiler.runtime.script import ScriptExecutor
from foldwise.compiler.runtime.threads import MOST_THREADS, usable_cores
from foldwise.driver.building import build
from foldwise.options.targets import backend_for, untuned_backend
from foldwise.schedules.backend import Backend
from foldwise.schedules.tuning.records import RecordsPath

_REFERENCE = Settings("reference", None, "f32")


def model_of(
    source: Routine | Template | Executor,
    backend: Backend | None,
    store: WeightStore | None = None,
    general: Executor | None = None,
) -> Model:
    """All the graphs that it is compiled from share one store."""
    return Model(source, partial(_built, backend, store or WeightStore()), general)


def artifact_of(routine: Routine, backend: Backend | None, store: WeightStore | None = None) -> Artifact:
    """Compile without loading, which any machine can do for any target."""
    if backend is None:
        return Artifact(_REFERENCE, lambda: routine, None)
    linked = with_parts(routine, partial(build, backend=backend, store=store or WeightStore()))
    return Artifact(backend.settings, lambda: routine, linked)


def executor_of(artifact: Artifact, backend: Backend | None, store: WeightStore) -> Executor:
    parts: Executor | Script[Executor]
    if backend and artifact.executable:
        parts = with_parts(artifact.executable, backend.load)
    else:
        parts = with_parts(artifact.source(), Interpreter)
    if isinstance(parts, Script):
        parts = ScriptExecutor(parts, cache(artifact.source), partial(_built, backend, store))
    parts.artifact = artifact
    return parts


def _built(backend: Backend | None, store: WeightStore, routine: Routine) -> Executor:
    return executor_of(artifact_of(routine, backend, store), backend, store)


def load_model(
    path: Path, target: str | None, threads: int | None, precision: str | None, records: RecordsPath
) -> Model:
    file, store = ArtifactFile(path), WeightStore()
    saved = file.settings
    asked, threads = threads, saved.threads if threads is None else threads
    precision = saved.precision if precision is None else precision
    backend = untuned_backend(saved.target if target is None else target, threads, precision)
    at_hand = asked or min(threads or MOST_THREADS, len(usable_cores()))
    fits = backend is not None and backend.settings == saved
    if backend and not backend.runs_here and target is None:
        target, fits = saved.target.partition(":")[0], False
        _warn_of_recompiling(path, f"this machine cannot run its {saved.target} code")
    elif fits and not file.suits_runtime:
        fits = False
        _warn_of_recompiling(path, "its code is for another release or operating system")

    if backend and fits:
        backend.most_threads = int(at_hand)
        artifact = Artifact(saved, file.source, file.executable(store))
    else:
        backend = backend_for(target or saved.target, at_hand, precision, records)
        artifact = artifact_of(file.source(), backend, store)
    model = model_of(executor_of(artifact, backend, store), backend, store)
    for name, values in file.state().items():
        model.state[name][...] = values.read()
    return model


def _warn_of_recompiling(path: Path, reason: str) -> None:
    warnings.warn(f"{path}: recompiling, because {reason}; save it again to load it quickly", stacklevel=4)
