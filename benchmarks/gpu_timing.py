"""Time Foldwise and PyTorch on one case with the GPU's own timers, and check what each computes."""

import copy
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import foldwise as fw
from benchmarks.case import F16_TOLERANCE, F32_TOLERANCE
from benchmarks.gpu_cases import Pair
from benchmarks.report import ABSENT, Table, figure
from benchmarks.timing import check
from foldwise.compiler.runtime.cuda.driver import STREAM, device

PEERS = ("eager", "torch.compile")

METHOD = """\
Each time is the median of interleaved calls, between two CUDA events, from a tensor on the GPU to a tensor on the GPU.
The GPU is idle when a call starts, so the host's share of it counts. "kernels" is the sum of `model.profile`.
In f32, PyTorch may not use TF32. In f16, both accumulate in f32; PyTorch keeps every tensor in f16, and Foldwise takes
and gives f32. Eager mode calls cuBLAS and cuDNN, and torch.compile replays CUDA graphs.
Every result was checked against PyTorch in f64.
"vs" is the peer's time over Foldwise's: above 1, Foldwise is faster."""

_PRECISIONS = {"f32": (torch.float32, F32_TOLERANCE), "f16": (torch.float16, F16_TOLERANCE)}
_WARM_UP_CALLS = 3  # torch.compile records its graph at the second call, and replays it from the third


@dataclass(frozen=True)
class GpuTiming:
    case: str
    precision: str
    median_ms: dict[str, float]
    nmse: dict[str, float]
    kernels_ms: float
    flops: int


class Stopwatch:
    """Times work in the default stream, which Foldwise and PyTorch both use."""

    def __init__(self) -> None:
        self._gpu = gpu = device()
        with gpu.current():
            self._events = [gpu.call(gpu.api.cuEventCreate, 0) for _ in range(2)]
        for event in self._events:
            gpu.release_with(self, gpu.api.cuEventDestroy, event)

    def milliseconds(self, run: Callable[[], Any]) -> float:
        call, api, (start, end) = self._gpu.call, self._gpu.api, self._events
        with self._gpu.current():
            call(api.cuCtxSynchronize)
            call(api.cuEventRecord, start, STREAM)
            run()
            call(api.cuEventRecord, end, STREAM)
            call(api.cuStreamSynchronize, STREAM)
            return call(api.cuEventElapsedTime, start, end)


def make_pytorch_fair() -> None:
    """As fast as it can be without computing less precisely than Foldwise."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


@torch.no_grad()
def measure(
    name: str,
    pair: Pair,
    precision: str,
    calls: int,
    peers: Sequence[str] = PEERS,
    torch_device: str = "cuda",
    budget: float = 0,
) -> GpuTiming:
    def converted(dtype: torch.dtype) -> tuple[torch.nn.Module, torch.Tensor]:
        x = pair.x.to(torch_device, dtype if pair.x.is_floating_point() else None)
        return copy.deepcopy(pair.module).to(torch_device, dtype), x

    oracle, wide_x = converted(torch.float64)
    expected = _on_host(oracle(wide_x))
    dtype, tolerance = _PRECISIONS[precision]
    module, x = converted(dtype)
    model, own_x = fw.compile(pair.source, "cuda", precision=precision, records=os.devnull), pair.x.to(torch_device)
    torch.compiler.reset()  # or it would stop compiling once it had met a few layers of one class
    compiled = torch.compile(module, mode="reduce-overhead", dynamic=False)
    runs = {"Foldwise": lambda: model(own_x), "eager": lambda: module(x), "torch.compile": lambda: compiled(x)}
    if budget:
        with TemporaryDirectory() as folder:
            options = {"precision": precision, "records": Path(folder, "records.jsonl")}
            fw.tune(pair.source, "cuda", budget=budget, **options)
            runs["tuned"] = partial(fw.compile(pair.source, "cuda", **options), own_x)

    stopwatch, times = Stopwatch(), {engine: [] for engine in ("Foldwise", *peers, *["tuned"] * bool(budget))}
    for _ in range(_WARM_UP_CALLS + calls):
        for engine, so_far in times.items():
            so_far.append(stopwatch.milliseconds(runs[engine]))
    return GpuTiming(
        name,
        precision,
        median_ms={engine: statistics.median(each[_WARM_UP_CALLS:]) for engine, each in times.items()},
        nmse={
            engine: check(f"{engine} on {name} in {precision}", [_on_host(runs[engine]())], [expected], tolerance)
            for engine in times
        },
        kernels_ms=1e3 * sum(seconds for _, seconds in model.profile({"x": own_x}, repeat=calls)),
        flops=sum(kernel.flops for kernel in model.kernels),
    )


def _on_host(output: Any) -> np.ndarray:
    return torch.from_dlpack(output).to("cpu", torch.float64).numpy()


def report(timings: Sequence[GpuTiming]) -> str:
    heading = f"{device().name} ({device().architecture}); PyTorch {torch.__version__}."
    return "\n\n".join([heading, str(table(timings)), METHOD])


def table(timings: Sequence[GpuTiming]) -> Table:
    header = ["case", "precision", "Foldwise ms", "kernels ms", "TFLOP/s"]
    header += [title for peer in PEERS for title in (f"{peer} ms", f"vs {peer}")] + ["tuned ms"]
    rows = []
    for timing in timings:
        own = timing.median_ms["Foldwise"]
        teraflops = timing.flops / own / 1e9
        row = [timing.case, timing.precision, f"{own:.3f}", f"{timing.kernels_ms:.3f}", f"{teraflops:.1f}"]
        for peer in map(timing.median_ms.get, PEERS):
            row += [ABSENT, ABSENT] if peer is None else [f"{peer:.3f}", f"{peer / own:.2f}"]
        rows.append([*row, figure(timing.median_ms.get("tuned"), ".3f")])
    return Table(header, rows)
