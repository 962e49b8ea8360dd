"""How each engine loads a case. An engine is imported only in the process that runs it."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.case import BF16_TOLERANCE, F32_TOLERANCE, Arrays, Case, Variant


@dataclass(frozen=True)
class Settings:
    threads: int = 2
    """For every engine."""
    target: str = "cpu"
    """Foldwise's alone."""
    precision: str = "f32"
    """Foldwise's, and if it is bf16, OpenVINO's too."""

    @property
    def arithmetic(self) -> str:
        return "bf16" if self.precision == "bf16" else "f32"

    @property
    def tolerance(self) -> float:
        return BF16_TOLERANCE if self.precision == "bf16" else F32_TOLERANCE


@dataclass(frozen=True)
class Facts:
    """Only Foldwise tells more than its version."""

    version: str
    flops: int = 0
    compile_seconds: float = 0


@dataclass(frozen=True)
class Loaded:
    facts: Facts
    variants: dict[str, Variant] = field(repr=False)


def foldwise(case: Case, settings: Settings) -> Loaded:
    from importlib.metadata import version

    import foldwise as fw

    source = case.source()
    start = time.perf_counter()
    model = fw.compile(source, dims=case.dims(), **asdict(settings))
    seconds = time.perf_counter() - start
    facts = Facts(version("foldwise"), sum(kernel.flops for kernel in model.kernels), seconds)
    variant = Variant(lambda inputs: list(model.run(inputs).values()), settings.tolerance)
    return Loaded(facts, {settings.arithmetic: variant})


def exact(case: Case, settings: Settings) -> Loaded:
    """Foldwise without Winograd."""
    return foldwise(case, replace(settings, precision="exact"))


def ggml(case: Case, settings: Settings) -> Loaded:
    from benchmarks import ggml_forms

    return Loaded(Facts(ggml_forms.fair_version()), case.ggml_variants(settings.threads))


def onnxruntime(case: Case, settings: Settings) -> Loaded:
    return _in_onnxruntime(case.onnx(), settings)


def _in_onnxruntime(model: Path | bytes, settings: Settings) -> Loaded:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = settings.threads
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return Loaded(Facts(ort.__version__), {"f32": Variant(lambda inputs: session.run(None, inputs))})


def openvino(case: Case, settings: Settings) -> Loaded:
    return _in_openvino(case.onnx(), settings)


def _in_openvino(model: Path | bytes, settings: Settings, *, shares_outputs: bool = True) -> Loaded:
    sys.modules["openvino_telemetry"] = None  # OpenVINO reports each import unless this one fails
    import openvino as ov

    core = ov.Core()
    properties = {
        "INFERENCE_NUM_THREADS": settings.threads,
        "INFERENCE_PRECISION_HINT": settings.arithmetic,  # the default is bf16 where the CPU has it
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(model), "CPU", properties).create_infer_request()

    def run(inputs: Arrays) -> list[np.ndarray]:
        # Sharing spares OpenVINO a copy each way, although the next call then overwrites the outputs.
        return list(request.infer(inputs, share_inputs=True, share_outputs=shares_outputs).values())

    return Loaded(Facts(ov.__version__.split("-")[0]), {settings.arithmetic: Variant(run, settings.tolerance)})


Engine = Callable[[Case, Settings], Loaded]

ENGINES: dict[str, Engine] = {engine.__name__: engine for engine in (foldwise, ggml, onnxruntime, openvino)}
PEER_LOADERS = {"onnxruntime": _in_onnxruntime, "openvino": partial(_in_openvino, shares_outputs=False)}
"""For a program that keeps an answer, or passes it to the next call."""
BF16_ENGINES = ("foldwise", "openvino")
TITLES = {
    "foldwise": "Foldwise",
    "exact": "Foldwise exact",
    "ggml": "ggml",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
