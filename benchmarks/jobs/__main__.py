"""Time whole jobs of varied sizes beside ONNX Runtime and OpenVINO, from process start, with the process's peak memory.

Needs Linux and the `peers` extra, and the `export` extra the first time that a model is used.
"""

import argparse
import compileall
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import foldwise as fw
from benchmarks.__main__ import positive
from benchmarks.case import F32_TOLERANCE, PEERS, BenchmarkError
from benchmarks.engines import TITLES, Settings
from benchmarks.jobs.catalogue import FLOAT_JOBS, JOBS, LARGE_JOBS, QUANTISED_JOBS
from benchmarks.models import Quantised
from benchmarks.page import publish
from benchmarks.report import Table
from benchmarks.timing import check


@dataclass(frozen=True)
class Outcome:
    first: float
    total: float
    peak_mib: float
    samples: np.ndarray

    @property
    def rest(self) -> float:
        return self.total - self.first


def run_process(job: str, engine: str, model: Path, cache: Path, options: argparse.Namespace) -> Outcome:
    environment = {**os.environ, "FOLDWISE_CACHE": str(cache), "OPENBLAS_NUM_THREADS": "1"}
    result = cache.with_suffix(".npz")
    arguments = [job, engine, model, str(options.threads), str(options.seed), result]
    start = time.time()
    command = [sys.executable, "-m", "benchmarks.jobs.process", *arguments]
    if subprocess.run(command, env=environment, cwd=Path(__file__).parents[2]).returncode:
        raise BenchmarkError(f"{TITLES.get(engine, engine)} failed on {job}")
    with np.load(result) as saved:
        return Outcome(
            saved["clock"][0] - start, saved["clock"][-1] - start, saved["peak_kib"] / 1024, saved["samples"]
        )


def _oracle(job: str, peer: Outcome, folder: Path, options: argparse.Namespace) -> tuple[np.ndarray, float]:
    """The answers in f32, and the NMSE allowed. For a quantised file it is a little over ONNX Runtime's."""
    if job in LARGE_JOBS:  # at this size both peers are themselves past the tolerance
        return run_process(job, "pytorch", folder, folder / "unused", options).samples, F32_TOLERANCE
    if not isinstance(model := JOBS[job].model, Quantised):
        return peer.samples, F32_TOLERANCE
    expected = run_process(job, "onnxruntime", model.original.onnx(), folder / "unused", options).samples
    return expected, 1.1 * check(f"ONNX Runtime on {job}", [peer.samples], [expected], math.inf)


def measure(job: str, options: argparse.Namespace) -> list[list[str]]:
    """Each figure is the best of the rounds, in which the engines take turns."""
    JOBS[job].model.fetch()
    path, outcomes = JOBS[job].model.onnx(), {}
    with TemporaryDirectory() as folder:
        saved = Path(folder, "model.fw")
        fw.compile(path, threads=options.threads).save(saved)
        for number in range(options.rounds):
            ways = {
                "Foldwise, empty cache": ("foldwise", path, f"cache{number}"),
                "Foldwise, warm cache": ("foldwise", path, f"cache{number}"),
                "Foldwise, `.fw` file": ("foldwise", saved, "unused"),
                **{TITLES[peer]: (peer, path, "unused") for peer in PEERS},
            }
            for title, (engine, model, cache) in ways.items():
                outcomes.setdefault(title, []).append(run_process(job, engine, model, Path(folder, cache), options))
        expected, tolerance = _oracle(job, outcomes[TITLES["onnxruntime"]][0], Path(folder), options)
    rows: list[list[str]] = []
    for title, runs in outcomes.items():
        allowed = tolerance if job in FLOAT_JOBS or title.startswith("Foldwise") else math.inf
        nmse = max(check(f"{title} on {job}", [each.samples], [expected], allowed) for each in runs)
        seconds = [f"{min(getattr(each, name) for each in runs):.2f}" for name in ("first", "rest", "total")]
        peak = f"{min(each.peak_mib for each in runs):.0f}"
        rows.append(
            [
                "" if rows else JOBS[job].title,
                title,
                *seconds,
                peak,
                f"{nmse:.{2 * (job in QUANTISED_JOBS)}e}" if nmse else "-",
            ]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--threads", type=positive, default=Settings.threads, help="for every engine")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the sizes and the inputs")
    parser.add_argument("--render", type=Path, metavar="PAGE", help="write the tables into this page")
    options = parser.parse_args()
    if unknown := [job for job in options.jobs if job not in JOBS]:
        parser.error(f"there is no job named {', '.join(unknown)}")
    for folder in ("foldwise", "compiler", "frontends", "schedules"):  # as pip has done for the peers
        compileall.compile_dir(Path(__file__).parents[2] / folder, quiet=1)
    header = ["Job", "Engine", "First answer, s", "The rest, s", "In all, s", "Peak, MiB", "NMSE"]
    tables = {}
    for name, group in (("jobs", FLOAT_JOBS), ("quantised jobs", QUANTISED_JOBS), ("large job", LARGE_JOBS)):
        if rows := [row for job in options.jobs if job in group for row in measure(job, options)]:
            tables[name] = Table(header, rows)
    publish(tables, options.threads, options.render)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, fw.Error) as error:
        sys.exit(str(error))
