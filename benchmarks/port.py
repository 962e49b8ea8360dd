"""ResNet-50 as `foldwise export --to ggml` writes it, beside the hand-written graphs, on the same native ggml."""

import argparse
import ctypes
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import foldwise as fw
from benchmarks import ggml_forms, native_ggml
from benchmarks.__main__ import positive
from benchmarks.case import F16_TOLERANCE, F32_TOLERANCE, Arrays, BenchmarkError, Variant
from benchmarks.catalogue import CASES
from benchmarks.engines import Settings, onnxruntime
from benchmarks.page import publish
from benchmarks.peer_cache import run
from benchmarks.report import Table
from benchmarks.timing import check
from foldwise.options.sources import Source

INCLUDE = native_ggml.SOURCE / "ggml" / "include"


def compile_port(sources: Sequence[Path], output: Path, *options: str) -> Path:
    """By the manual's command, with every warning an error."""
    libraries = native_ggml.build().parent
    paths = f"-I{INCLUDE}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"
    needed = "-lggml", "-lggml-base", "-lggml-cpu", "-lm", "-lpthread"
    run("cc", "-Wall", "-Wextra", "-Werror", *options, *sources, *paths, *needed, "-o", output)
    return output


def exported(source: Source, folder: Path, weights: str, threads: int, like: np.ndarray) -> Callable[[Arrays], list]:
    """A call of the port's `run`, which copies its one input in and its one output out."""
    fw.export(source, folder, "ggml", name="net", weights=weights)
    port = ctypes.CDLL(str(compile_port([folder / "model.c"], folder / "port.so", "-shared", "-fPIC")))
    port.net_load.restype, port.net_run.restype = ctypes.c_void_p, ctypes.c_bool
    model, output = ctypes.c_void_p(port.net_load(bytes(folder / "model.gguf"), None, threads)), np.empty_like(like)

    def call(inputs: Arrays) -> list[np.ndarray]:
        if not (model and port.net_run(model, inputs["x"].ctypes, output.ctypes)):
            raise BenchmarkError(f"the port in {folder} does not run")
        return [output]

    return call


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.port", description=__doc__)
    parser.add_argument("--threads", type=positive, default=Settings.threads)
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--render", type=Path, metavar="PAGE", help="write the table into this page")
    options = parser.parse_args()
    (case := CASES["resnet50"]).fetch()
    inputs, version = case.inputs(), ggml_forms.fair_version()
    expected = onnxruntime(case, Settings(threads=1)).variants["f32"].run(inputs)
    by_hand = {f"hand-written, {name}": each for name, each in case.ggml_variants(options.threads).items()}
    ports = {}
    with TemporaryDirectory() as folder:
        for weights, tolerance in (("f32", F32_TOLERANCE), ("f16", F16_TOLERANCE)):
            call = exported(case.onnx(), Path(folder, weights), weights, options.threads, expected[0])
            ports[f"exported, {weights}"] = Variant(call, tolerance)

    variants = by_hand | ports
    errors = {name: check(name, each.run(inputs), expected, each.tolerance) for name, each in variants.items()}
    times: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(options.rounds):
        for name, each in variants.items():
            start = time.perf_counter()
            each.run(inputs)
            times[name].append(time.perf_counter() - start)
    best = min(min(times[name]) for name in by_hand)
    rows = [
        [name, f"{1e3 * min(all):.1f}", f"{best / min(all):.2f}", f"{errors[name]:.0e}"] for name, all in times.items()
    ]
    table = Table(["ResNet-50", "ms", "Over the best by hand", "NMSE"], rows)
    publish({"port": table}, options.threads, options.render, f"ggml {version}")


if __name__ == "__main__":
    main()
