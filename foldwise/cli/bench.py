"""Time a model, and on request each of its kernels."""

import json
import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

from foldwise.cli import options as shared
from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.ir import Array, Signature
from foldwise.compiler.kernels.executable import KernelInfo
from foldwise.compiler.runtime.arguments import sample_inputs
from foldwise.compiler.runtime.model import Model
from foldwise.compiler.text.printer import quote
from foldwise.options.sources import resolve_routine

_FEWEST_RUNS = 3


def add_arguments(parser: ArgumentParser) -> None:
    shared.add_source(parser)
    shared.add_inputs(parser)
    parser.add_argument("--fixed", action="store_true", help="compile for the numbers of --dim, and not for all sizes")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to keep calling the model")
    parser.add_argument("--profile", action="store_true", help="time each kernel too")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def main(options: Namespace) -> None:
    start = time.perf_counter()
    model, inputs = _model_and_inputs(options)
    declared = signature.inputs if (signature := _signature_of(model)) else {}  # a call puts numbers in it
    model.run(inputs)
    shapes = {name: inputs[name].shape for name, each in declared.items() if each.is_open}
    ready = time.perf_counter() - start
    times = time_calls(model, inputs, options.seconds)
    profile = model.profile(inputs, min(len(times), 50)) if options.profile else []

    if options.json:
        report = {
            "first_answer_seconds": ready,
            "best_seconds": min(times),
            "median_seconds": statistics.median(times),
            "runs": len(times),
            "arena_bytes": model.arena_bytes,
            "kernel_count": len(model.kernels),
            **({"open_inputs": shapes} if shapes else {}),
        }
        kernels = {"kernels": [{**asdict(kernel), "seconds": seconds} for kernel, seconds in profile]}
        print(json.dumps(report | kernels if options.profile else report, indent=2))
        return
    if profile:
        print_profile(profile)
    if shapes:
        print("open sizes, measured at", ", ".join(f"{quote(name)} {list(shape)}" for name, shape in shapes.items()))
    print(f"best {min(times) * 1e3:.3f} ms, median {statistics.median(times) * 1e3:.3f} ms of {len(times)} runs")
    print(
        f"{len(model.kernels)} kernels, {model.arena_bytes / 2**20:.1f} MiB of arena, first answer after {ready:.1f} s"
    )


def _model_and_inputs(options: Namespace) -> tuple[Model, dict[str, Array]]:
    """Where the inputs are made up, a number in `--dim` chooses their size, and the model stays open."""
    source, dims = shared.source_of(options), options.dim
    if not (options.input or options.fixed):
        dims = {name: size for name, size in dims.items() if isinstance(size, range)}
    model = shared.model_of(options, source, dims)
    if options.input:
        return model, shared.inputs_of(options, model.input_names)
    signature = _signature_of(model) if dims == options.dim else None
    return model, sample_inputs(signature or resolve_routine(source, options.dim).signature)


def _signature_of(model: Model) -> Signature | None:
    """Before its first call, a model that is compiled for each shape has none."""
    with suppress(ArgumentError):
        return model.signature
    return None


def time_calls(model: Model, inputs: Mapping[str, Array], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _FEWEST_RUNS:
        model.run(inputs)
        times.append(time.perf_counter() - start)
    return times


def print_profile(profile: Sequence[tuple[KernelInfo, float]]) -> None:
    """A contraction's rate is in arithmetic as written, so Winograd may show more than the machine's peak."""
    from rich import box  # slow to import
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(title, justify="right", no_wrap=True) for title in ("ms", "share", "rate"))
    has_places = any(kernel.location for kernel, _ in profile)
    table = Table("kernel", "schedule", *numbers, *["from"] * has_places, "declined", box=box.SIMPLE_HEAD)
    notes: dict[str, int] = {}  # many kernels share a reason, so each is written once
    total = sum(seconds for _, seconds in profile)
    for kernel, seconds in profile:
        work, unit = (kernel.flops, "GFLOP/s") if kernel.flops else (kernel.bytes_moved, "GB/s")
        rate = f"{work / max(seconds, 1e-9) / 1e9:.1f} {unit}"
        marks = [notes.setdefault(reason, len(notes) + 1) for reason in kernel.declined.split("; ") if reason]
        times = f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}"
        table.add_row(
            kernel.name, kernel.schedule, *times, rate, *[kernel.location] * has_places, " ".join(map(str, marks))
        )
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    for reason, number in notes.items():
        console.print(f"  {number}. not {reason}")
