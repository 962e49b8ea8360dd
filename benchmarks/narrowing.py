"""Tuning within an error, beside ONNX Runtime's and OpenVINO's own quantisers, on inputs that none of them has seen.

Needs the extras `peers` and `quantisers`.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import foldwise as fw
from benchmarks import quantising
from benchmarks.__main__ import positive
from benchmarks.case import Arrays, BenchmarkError
from benchmarks.catalogue import CASES
from benchmarks.engines import PEER_LOADERS, TITLES, Settings
from benchmarks.jobs.catalogue import Run, picture
from benchmarks.models import MiniLM
from benchmarks.page import publish
from benchmarks.page.titles import title
from benchmarks.report import Table, figure, milliseconds
from benchmarks.timing import check

MODELS = {"minilm_128": True, "vit_base": True, "resnet50_onnx": False, "swin_tiny": True}
"""Whether each is a transformer, for which both peers have other advice."""
_SAMPLES, _FRESH, _ROUNDS = 8, 8, 4
_FIRST_TOKEN, _LAST_TOKEN = 101, 102


def sample_of(name: str, rng: np.random.Generator) -> Arrays:
    if not isinstance(CASES[name], MiniLM):
        return {"x": picture(rng)}
    tokens = np.array([[_FIRST_TOKEN, *rng.integers(1000, 30000, rng.integers(14, 127)), _LAST_TOKEN]])
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


def tuned(source: Path, samples: Sequence[Arrays], folder: Path, options: argparse.Namespace) -> tuple[Path, float]:
    """By the command, from an empty cache. Also gives the seconds that it took."""
    files, result = [folder / f"{number}.npz" for number in range(len(samples))], folder / "tuned.fw"
    for file, sample in zip(files, samples, strict=True):
        np.savez(file, **sample)
    command = [sys.executable, "-m", "foldwise", "tune", source, "--samples", *files, "-o", result, "--quiet"]
    command += [f"--budget={options.budget}", f"--max-error={options.max_error}", f"--threads={options.threads}"]
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | {"FOLDWISE_CACHE": str(folder / "cache")}, check=True, stdout=sys.stderr)
    return result, time.perf_counter() - start


def _turn(run: Run, calls: Sequence[Arrays]) -> list[float]:
    run(calls[0])
    seconds = []
    for inputs in calls:
        start = time.perf_counter()
        run(inputs)
        seconds.append(time.perf_counter() - start)
    return seconds


def rows_of(name: str, folder: Path, options: argparse.Namespace) -> list[list[str]]:
    CASES[name].fetch()
    source, rng, settings = CASES[name].onnx(), np.random.default_rng(0), Settings(options.threads)
    samples, fresh = ([sample_of(name, rng) for _ in range(count)] for count in (_SAMPLES, _FRESH))
    result, took = tuned(source, samples, folder, options)
    files = {"onnxruntime": folder / "peer.onnx", "openvino": folder / "peer.xml"}
    quantising.by_onnxruntime(source, files["onnxruntime"], None if MODELS[name] else samples)
    quantising.by_nncf(source, files["openvino"], samples, is_transformer=MODELS[name])

    models = {"Foldwise, untuned": fw.compile(source, threads=options.threads)}
    models[f"Foldwise, tuned in {took:.0f} s"] = fw.load(result)
    runs = {label: lambda inputs, model=model: list(model.run(inputs).values()) for label, model in models.items()}
    runs |= {
        f"{TITLES[peer]}, int8": PEER_LOADERS[peer](file, settings).variants["f32"].run for peer, file in files.items()
    }
    expected = list(map(PEER_LOADERS["onnxruntime"](source, settings).variants["f32"].run, fresh))
    seconds = np.min([[_turn(run, fresh) for run in runs.values()] for _ in range(_ROUNDS)], 0).mean(1)
    rows: list[list[str]] = []
    for (label, run), each in zip(runs.items(), seconds, strict=True):
        allowed = options.max_error if label.startswith("Foldwise") else np.inf
        error = max(check(label, run(inputs), right, allowed) for inputs, right in zip(fresh, expected, strict=True))
        model = "" if rows else title(name).partition(",")[0]
        rows.append([model, label, milliseconds(1e3 * each), figure(seconds[0] / each), f"{error:.1e}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.narrowing", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--budget", type=float, default=120.0, metavar="SECONDS")
    parser.add_argument("--max-error", type=float, default=1e-2, metavar="NMSE")
    parser.add_argument("--threads", type=positive, default=Settings.threads)
    parser.add_argument("--render", type=Path, metavar="PAGE", help="write the table into this page")
    options, rows = parser.parse_args(), []
    for name in options.models:
        with TemporaryDirectory() as folder:
            rows += rows_of(name, Path(folder), options)
        print(*rows[-4:], sep="\n", file=sys.stderr)
    table = Table(["Model", "Engine", "ms", "Speed-up", "Worst NMSE"], rows)
    publish({"narrowing": table}, options.threads, options.render)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, fw.Error) as error:
        sys.exit(str(error))
