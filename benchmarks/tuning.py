"""What tuning gains and what it costs: `python -m benchmarks.tuning PART`. Run it on a quiet machine.

Every part starts from empty records of its own, and leaves the user's alone.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import foldwise as fw
from benchmarks import host
from benchmarks.case import random
from benchmarks.catalogue import CASES
from benchmarks.page import publish
from benchmarks.page.titles import title
from benchmarks.report import Table
from foldwise.compiler.codegen import llvm
from foldwise.compiler.kernels import Kernel
from foldwise.compiler.kernels.compiled import CompiledKernel, Knobs
from foldwise.compiler.kernels.weights import WeightStore
from foldwise.compiler.runtime.arguments import sample_inputs
from foldwise.driver import tuning
from foldwise.driver.building import plan_program
from foldwise.driver.models import artifact_of, executor_of
from foldwise.frontends import ggml
from foldwise.options.sources import resolve_graph
from foldwise.schedules.backend import kernel_key
from foldwise.schedules.cpu import CpuBackend
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.rules import RULES
from foldwise.schedules.plan import write_schedule
from foldwise.schedules.tuning.records import Record, Records, processor_name
from foldwise.schedules.tuning.search import taken

MODELS = ("resnet50_onnx", "mobilenet_v2", "minilm_128", "swin_tiny", "unet_3d")
FINALISTS = 4
COPIES = 5


def matmul(rows: int, depth: int, columns: int) -> ggml.Tensor:
    return ggml.mul_mat(ggml.constant(random(columns, depth)), ggml.input("x", ne=(depth, rows)))


def convolve(x: ggml.Tensor, outputs: int, kernel: int, stride: int = 1) -> ggml.Tensor:
    weights = random(outputs, x.ne[2], kernel, kernel) * (x.ne[2] * kernel**2) ** -0.5
    return ggml.conv_2d(ggml.constant(weights), x, stride, stride, kernel // 2, kernel // 2, 1, 1)


def conv(inputs: int, outputs: int, kernel: int, side: int, stride: int = 1) -> ggml.Tensor:
    return convolve(ggml.input("x", ne=(side, side, inputs, 1)), outputs, kernel, stride)


AWKWARD: dict[str, Callable[[], ggml.Tensor]] = {
    "matmul_3x2048x1000": partial(matmul, 3, 2048, 1000),
    "matmul_7x768x3072": partial(matmul, 7, 768, 3072),
    "matmul_4096x256x5": partial(matmul, 4096, 256, 5),
    "matmul_2048x512x19": partial(matmul, 2048, 512, 19),
    "matmul_1000x9x1000": partial(matmul, 1000, 9, 1000),
    "matmul_13x16384x67": partial(matmul, 13, 16384, 67),
    "matmul_50x32768x24": partial(matmul, 50, 32768, 24),
    "matmul_131x257x263": partial(matmul, 131, 257, 263),
    "conv1x1_131_67_28": partial(conv, 131, 67, 1, 28),
    "conv3x3_19_23_30": partial(conv, 19, 23, 3, 30),
    "conv5x5_3_37_56": partial(conv, 3, 37, 5, 56),
    "conv3x3s2_515_45_14": partial(conv, 515, 45, 3, 14, stride=2),
}


def resnet18() -> ggml.Tensor:
    def layer(x: ggml.Tensor, outputs: int, kernel: int, stride: int = 1) -> ggml.Tensor:
        return ggml.add(convolve(x, outputs, kernel, stride), ggml.constant(random(outputs, 1, 1) / 10))

    x = ggml.relu(layer(ggml.input("x", ne=(224, 224, 3, 1)), 64, 7, stride=2))
    x = ggml.pool_2d(x, "max", 3, 3, 2, 2, 1, 1)
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if width == x.ne[2] else 2
        y = layer(ggml.relu(layer(x, width, 3, stride)), width, 3)
        x = ggml.relu(ggml.add(y, x if stride == 1 else layer(x, width, 1, stride)))
    features = ggml.reshape_2d(ggml.pool_2d(x, "avg", 7, 7, 7, 7, 0, 0), 512, 1)
    return ggml.mul_mat(ggml.constant(random(1000, 512)), features)


class PoorPlan(CpuPlan):
    def knob(self, name, options):
        return super().knob(name, reversed(list(dict.fromkeys(options))))


class PoorBackend(CpuBackend):
    """Every rule ranks its options backwards, so the tuner can neither fall back on the defaults nor follow them."""

    def __str__(self) -> str:
        return f"{super().__str__()} poor"

    def outline(self, kernel: Kernel, symbol: str, knobs: Knobs) -> CompiledKernel:
        return write_schedule(PoorPlan(kernel, self.machine, symbol, knobs), RULES).outline()

    def generate(self, kernel: Kernel, symbol: str, knobs: Knobs) -> CompiledKernel:
        plan = write_schedule(PoorPlan(kernel, self.machine, symbol, knobs), RULES)
        target = llvm.llvm_target(self.machine.isa.architecture, self.machine.isa.llvm_cpu)
        return plan.compiled(llvm.object_code(llvm.build(plan.functions, target)))


def model_for(graph: fw.Graph, backend: CpuBackend) -> fw.Model:
    return fw.Model(executor_of(artifact_of(graph, backend), backend, WeightStore()))


def tuned(backend: CpuBackend, records: Path) -> CpuBackend:
    return backend.with_choices(Records(records).choices(backend.settings, processor_name()))


def milliseconds(models: Sequence[fw.Model], seconds: float) -> list[float]:
    """The lower quartile of each model's calls, which take turns. Nothing of the tuner's own timing is used."""
    inputs, samples = sample_inputs(models[0].signature), [[] for _ in models]
    end = time.perf_counter() + seconds
    while len(samples[0]) < 8 or time.perf_counter() < end:
        for model, times in zip(models, samples, strict=True):
            model.run(inputs)
            start = time.perf_counter()
            model.run(inputs)
            times.append(time.perf_counter() - start)
    return [1e3 * float(np.quantile(times, 0.25)) for times in samples]


def milliseconds_of_copies(graph: fw.Graph, backends: Sequence[CpuBackend], seconds: float) -> np.ndarray:
    """The median over new copies of each model, since where its weights happen to lie changes its time."""
    copies = [model_for(graph, backend) for _ in range(COPIES) for backend in backends]
    return np.median(np.reshape(milliseconds(copies, seconds), (COPIES, -1)), axis=0)


def models(options: argparse.Namespace, folder: Path) -> None:
    """Whether the command keeps its budget from an empty cache, and each model's time before and after."""
    budget = options.budget or 60
    rows = []
    for name in options.names or MODELS:
        case, records = CASES[name], folder / f"{name}.jsonl"
        case.fetch()
        source = case.source()
        if not isinstance(source, Path):
            fw.save_ir(source, source := folder / f"{name}.fwir")
        command = [sys.executable, "-m", "foldwise", "tune", source, "--records", records, "--quiet"]
        command += [f"--budget={budget}", f"--threads={options.threads}"]
        command += [f"--dim={dim}={size}" for dim, size in case.dims().items()]
        environment, start = os.environ | {"FOLDWISE_CACHE": str(folder / name)}, time.perf_counter()
        subprocess.run(command, env=environment, check=True, stdout=None if options.verbose else subprocess.DEVNULL)
        took = time.perf_counter() - start
        graph, backend = resolve_graph(source, case.dims()), CpuBackend("", options.threads, "f32")
        before, after = milliseconds_of_copies(graph, [backend, tuned(backend, records)], 4)
        rows.append([title(name), f"{took:.0f}", f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}"])
    header = ["Model", f"A budget of {budget:g} s took, s", "Before, ms", "After, ms", "Speed-up"]
    publish({"tuning": Table(header, rows)}, options.threads, options.render)


def recovery(options: argparse.Namespace, folder: Path) -> None:
    """How much of ResNet-18's default speed tuning recovers, when every knob starts at its last option."""
    graph, records = resolve_graph(resnet18()), Records(folder / "records.jsonl")
    default, poor = (kind("", options.threads, "f32") for kind in (CpuBackend, PoorBackend))
    records.append([])
    if not options.backwards:
        kernels = [step.kernel for step in plan_program(graph, default).steps]
        knobs = {kernel_key(kernel): taken(poor.outline(kernel, "kernel", {}).space) for kernel in kernels}
        chosen = partial(Record, **asdict(default.settings), processor=processor_name(), outcome="chosen")
        records.append(chosen(key, knobs=each) for key, each in knobs.items())
        poor = tuned(default, records.path)
    budget = tuning.Budget(time.monotonic(), options.budget or 60)
    with tuning.start_lab(tracker=None, key="") as lab:
        report = tuning.tune_graph(graph, poor, lab, records, budget, progress=None)
    if options.verbose:
        print(report)
    times = milliseconds([model_for(graph, each) for each in (default, poor, tuned(poor, records.path))], 4)
    print("default {:.2f} ms, poor knobs {:.2f} ms, tuned from them {:.2f} ms".format(*times))
    print(f"{times[0] / times[2]:.1%} of the default's speed after {report.elapsed:.1f} s")


def distinct_knobs(kernel: Kernel, backend: CpuBackend) -> Iterator[Knobs]:
    """A walk of every setting of the knobs, which gives one for each distinct schedule. No code is generated."""
    pending: list[Knobs] = [{}]
    seen = set()
    while pending:
        knobs = pending.pop()
        written = backend.outline(kernel, "kernel", knobs)
        schedule = repr((written.code, written.phases, written.workspaces, written.packed))
        if schedule not in seen:
            seen.add(schedule)
            yield taken(written.space)
        earlier: dict[str, str] = {}
        for name, (first, *others) in written.space.items():
            pending += [] if name in knobs else [earlier | {name: option} for option in others]
            earlier[name] = first


def shapes(options: argparse.Namespace, folder: Path) -> None:
    """A short run on each awkward shape, beside an exhaustive search of its slowest kernel's knobs."""
    print("| shape | schedules | default, ms | tuned, ms | exhaustive, ms | gain | from the best |")
    print("|---" * 7 + "|")
    backend, gains = CpuBackend("", options.threads, "f32"), []
    for name in options.names or AWKWARD:
        graph, records = resolve_graph(AWKWARD[name]()), folder / f"{name}.jsonl"
        report = fw.tune(graph, budget=options.budget or 10, threads=options.threads, records=records)
        if options.verbose:
            print(report)
        kernel = max((step.kernel for step in plan_program(graph, backend).steps), key=lambda kernel: kernel.flops)
        choices = [{kernel_key(kernel): knobs} for knobs in distinct_knobs(kernel, backend)]
        everything = [backend.with_choices(each) for each in choices]
        ranks = np.argsort(milliseconds([model_for(graph, each) for each in everything], 1))
        finalists = [everything[rank] for rank in ranks[:FINALISTS]]
        best = finalists[np.argmin(milliseconds_of_copies(graph, finalists, 1))]
        default, found, exhaustive = milliseconds_of_copies(graph, [backend, tuned(backend, records), best], 1.5)
        gains.append(default / found)
        times = f"{default:.3f} | {found:.3f} | {exhaustive:.3f}"
        print(f"| {name} | {len(choices)} | {times} | {gains[-1]:.2f}x | {found / exhaustive - 1:+.1%} |", flush=True)
    print(f"geometric mean of the gains over the defaults: {statistics.geometric_mean(gains):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    for part, names in ((models, CASES), (recovery, None), (shapes, AWKWARD)):
        command = parts.add_parser(part.__name__, help=part.__doc__)
        command.set_defaults(run=part)
        command.add_argument("--threads", type=int, default=2)
        if names:
            command.add_argument("--only", dest="names", nargs="+", choices=names, metavar="NAME")
        if part is models:
            command.add_argument("--render", type=Path, metavar="PAGE", help="write the table into this page")
        if part is recovery:
            command.add_argument("--backwards", action="store_true", help=PoorBackend.__doc__)
        command.add_argument("--budget", type=float, metavar="SECONDS")
        command.add_argument("--verbose", action="store_true", help="print the tuner's own report too")
    options = parser.parse_args()
    print(f"{host.cpu()}, {options.threads} threads", flush=True)
    with TemporaryDirectory() as folder:
        options.run(options, Path(folder))


if __name__ == "__main__":
    from benchmarks import tuning as this_module  # workers can find `PoorBackend` only under the module's own name

    this_module.main()
