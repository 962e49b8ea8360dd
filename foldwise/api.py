"""The functions that `import foldwise` gives."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from foldwise.compiler import forks, text
from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.files import as_path
from foldwise.compiler.ir.binding import Dims
from foldwise.compiler.ir.script import with_parts
from foldwise.compiler.runtime.model import Model
from foldwise.driver import dumping
from foldwise.driver.models import load_model, model_of
from foldwise.driver.recalling import compile_onnx
from foldwise.exporting import FILES, WEIGHT_TYPES
from foldwise.options.checks import check_choice, check_dims, check_flag, check_positive, check_text
from foldwise.options.sources import Source, artifact_path, is_onnx, resolve, resolve_graph, resolve_routine
from foldwise.options.targets import backend_for, records_at
from foldwise.schedules.backend import Backend
from foldwise.schedules.tuning.records import RecordsPath

if TYPE_CHECKING:
    from foldwise.driver.tuning.samples import Sample
    from foldwise.schedules.tuning.report import TuningReport


def compile(
    source: Source,
    target: str = "cpu",
    *,
    threads: int | None = None,
    precision: str = "f32",
    dims: Dims | None = None,
    records: RecordsPath = None,
    seed: int | None = None,
) -> Model:
    """Compile a tensor, a list or dict of tensors, a `Graph`, or an `.onnx`, `.pt2`, `.fwir` or `.fw` file.

    A `torch.export.ExportedProgram` and an `onnx.ModelProto` are sources too.
    `threads` defaults to the cores that the process may use. `precision="exact"` forbids Winograd and int8
    activations, and keeps every rounding that the graph asks for; "bf16" and "f16" let products round their operands.
    `dims` gives open sizes a number or a range; one compile serves all that stay open. `records` is the file in which
    `tune` left its choices, if not the default one. With a `seed`, random ops repeat from one run to the next.
    """
    with forks.delayed():
        backend = backend_for(target, threads, precision, records)
        path = as_path("source", source) if isinstance(source, str | os.PathLike) else None
        if backend and path and is_onnx(path) and os.path.isfile(path):
            check_dims(dims)
            model = compile_onnx(path, dims, backend)
        else:
            model = model_of(resolve(source, dims), backend)
    model.reseed(seed)
    return model


def load(
    path: str | os.PathLike[str],
    target: str | None = None,
    *,
    threads: int | None = None,
    precision: str | None = None,
    records: RecordsPath = None,
    seed: int | None = None,
) -> Model:
    """Open a `.fw` file. It holds native code, so trust it as you would a program.

    It is recompiled from the graph inside it if its code cannot run here, or if `target`, `threads` or `precision`
    is given and is not what it was compiled for. `records` matters only then.
    """
    records_at(records)  # a wrong one is refused even where this file has no need of it
    with forks.delayed():
        model = load_model(as_path("path", path), target, threads, precision, records)
    model.reseed(seed)
    return model


def tune(
    source: Source,
    target: str = "cpu",
    *,
    budget: float = 60.0,
    samples: "Sequence[Sample]" = (),
    max_error: float | None = None,
    output: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    precision: str = "f32",
    dims: Dims | None = None,
    records: RecordsPath = None,
    tracker: str | None = None,
    key: str | None = None,
    progress: bool | None = None,
) -> "TuningReport":
    """Spend `budget` seconds searching for faster knobs, and add what is found to `records`, which `compile` reads.

    `samples` are calls to measure on: each a dict of inputs, or a `.npz` file. With `max_error`, an NMSE, it also
    narrows the arithmetic of layers. That goes only into `output`, the `.fw` file to which the tuned model is written.
    With `tracker="HOST:PORT"`, its servers that have this `key`, or the servers' default one, do the measuring. By
    default `progress` is shown only on a terminal. The rest is as for `compile`.
    """
    start = time.monotonic()
    check_positive("budget", budget, "number of seconds")
    if not isinstance(samples, list | tuple) or not all(isinstance(x, Mapping | str | os.PathLike) for x in samples):
        raise ArgumentError(f"samples must be a list of dicts of inputs or of .npz files, but found {samples!r:.80}")
    path = None if output is None else artifact_path(output)
    if max_error is not None:
        check_positive("max_error", max_error, "NMSE")
        if len(samples) < 2:
            raise ArgumentError(
                f"an error budget needs 2 or more samples, to fit to and to check on, but found {len(samples)}"
            )
        if path is None:
            raise ArgumentError("narrowed layers go only into a file, so an error budget needs output= or -o NAME.fw")
    check_flag("progress", progress)
    if key is not None:
        check_text("key", key)
    log = records_at(records)
    log.append([])
    # A fork waits only for the steps that compile. The records' file lock waits for forks, so it must stay outside.
    with forks.delayed():
        from foldwise.driver import tuning  # slow to import

        backend = _compiling_backend(target, threads, precision, records)
    with tuning.start_lab(tracker, key) as lab:  # first, so that its workers start while the model compiles
        with forks.delayed():
            graph = resolve_graph(source, dims, "tuning")
        return tuning.tune_graph(
            graph, backend, lab, log, tuning.Budget(start, budget), progress, samples, max_error, path
        )


def dump(
    source: Source,
    after: str = "import",
    *,
    alone: bool = False,
    diff: bool = False,
    format: str = "text",
    target: str = "cpu",
    threads: int | None = None,
    precision: str = "f32",
    dims: Dims | None = None,
    records: RecordsPath = None,
) -> str:
    """The IR after a pass or after "all" of them, or the generated code as "tir", "source" or "asm".

    `alone` runs that pass and no other. `diff` shows only what the pass changed. `format` is "text", "dot" or "svg".
    The rest is as for `compile`.
    """
    with forks.delayed():
        routine = resolve_routine(source, dims)
        backend = _compiling_backend(target, threads, precision, records)
        return dumping.dump(routine, backend, after, diff, format, alone)


def save_ir(
    source: Source,
    path: str | os.PathLike[str],
    after: str = "import",
    *,
    alone: bool = False,
    precision: str = "f32",
    dims: Dims | None = None,
) -> None:
    """Write IR text that `compile` reads, and beside it NAME.weights.npz with the weights that the text names."""
    path = as_path("path", path)
    check_text("after", after)
    if after not in dumping.GRAPH_STAGES:
        raise ArgumentError(f"IR can be saved after {', '.join(dumping.GRAPH_STAGES)}, but not after {after!r}")
    dumping.check_alone(after, alone)
    with forks.delayed():
        backend = _compiling_backend("cpu", None, precision)
        routine = resolve_routine(source, dims)
        text.save(with_parts(routine, lambda graph: dumping.snapshot_after(after, graph, backend, alone).graph), path)


def export(
    source: Source,
    folder: str | os.PathLike[str],
    to: str = "c",
    *,
    name: str | None = None,
    target: str | Sequence[str] = "cpu",
    weights: str = "f32",
    threads: int | None = None,
    precision: str = "f32",
    dims: Dims | None = None,
    records: RecordsPath = None,
) -> None:
    """Write a folder with a C library that needs no Python (`to="c"`), or with C source for stock ggml ("ggml").

    `name` starts each name in the header. It defaults to the source file's name, or else to the folder's. For "c",
    `target` may be a list of CPU targets, of which the library picks the best that a processor can run. For "ggml",
    `weights` is "f32", "f16" or "q8_0". The rest is as for `compile`.
    """
    folder = as_path("folder", folder)
    check_choice("to", to, list(FILES))
    check_choice("weights", weights, WEIGHT_TYPES)
    targets: list[Any] = list(target) if isinstance(target, list | tuple) and target else [target]
    with forks.delayed():
        from foldwise.exporting import c_text
        from foldwise.exporting.folder import exported_folder

        if name is None:
            is_file = isinstance(source, str | os.PathLike)
            stem = as_path("source", source).stem if is_file else os.path.basename(os.path.abspath(folder))
            name = c_text.identifier(stem, "model").rstrip("_")
        c_text.check_prefix(name)
        if to == "ggml":
            if targets != ["cpu"] or threads is not None or precision != "f32" or records is not None:
                raise ArgumentError(
                    "ggml chooses its own kernels, so it takes no target, threads, precision or records"
                )
            from foldwise.exporting.ggml import write_port

            with exported_folder(folder, FILES[to]) as draft:
                write_port(resolve_graph(source, dims, "a port"), draft, name, weights)
        else:
            if weights != "f32":
                raise ArgumentError(f"a C library keeps the model's own types, so weights={weights!r} is only for ggml")
            from foldwise.exporting.c import write_library

            backends = [_compiling_backend(each, threads, precision, records) for each in targets]
            with exported_folder(folder, FILES[to]) as draft:
                write_library(resolve_graph(source, dims, "a C library"), draft, name, backends)


def _compiling_backend(target: str, threads: int | None, precision: str, records: RecordsPath = None) -> Backend:
    backend = backend_for(target, threads, precision, records)
    if backend is None:
        raise ArgumentError('the "reference" target runs the graph as it is, with no passes and no code')
    return backend
