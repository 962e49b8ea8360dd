"""Time `torch.compile` with Foldwise beside eager mode and Inductor with freezing, in f32.

Needs Linux, a C++ compiler for Inductor, and the `pytorch-models` extra.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.case import BenchmarkError
from benchmarks.page import publish
from benchmarks.pytorch.catalogue import ARCHITECTURES
from benchmarks.report import Table
from benchmarks.timing import check

ENGINES = ("foldwise", "eager", "inductor")
TIMED = [name for name, each in ARCHITECTURES.items() if each.timed]

_TOLERANCE = 1e-9
_TURN_SECONDS = 0.5
_SETTLING_SECONDS = 0.25  # OpenMP's threads spin for a while after a call


@dataclass
class Outcome:
    first_seconds: float
    call_seconds: float = float("inf")
    peak_mib: float = 0


def _answer(process: subprocess.Popen[str]) -> float:
    if not (line := process.stdout.readline()):
        raise BenchmarkError(f"`{' '.join(process.args)}` failed")
    return float(line)


def measure(name: str, options: argparse.Namespace) -> tuple[dict[str, Outcome], float]:
    """Each engine has a process and empty caches, and compiles while the others wait. Also Foldwise's NMSE."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        caches = {"FOLDWISE_CACHE": f"{folder}/foldwise", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        processes, outcomes = {}, {}
        for engine in ENGINES:
            arguments = name, engine, str(options.threads), f"{folder}/{engine}.pt"
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.pytorch.process", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | caches,
                cwd=Path(__file__).parents[2],
            )
            processes[engine] = stack.enter_context(process)
            outcomes[engine] = Outcome(_answer(process))
        for _ in range(options.rounds):
            for engine, process in processes.items():
                time.sleep(_SETTLING_SECONDS)
                print(_TURN_SECONDS, file=process.stdin, flush=True)
                outcomes[engine].call_seconds = min(outcomes[engine].call_seconds, _answer(process))
        for engine, process in processes.items():
            process.stdin.close()
            outcomes[engine].peak_mib = _answer(process)
        outputs = {engine: [each.numpy() for each in torch.load(f"{folder}/{engine}.pt")] for engine in ENGINES}
    check(f"Inductor on {name}", outputs["inductor"], outputs["eager"], _TOLERANCE)
    return outcomes, check(f"Foldwise on {name}", outputs["foldwise"], outputs["eager"], _TOLERANCE)


def table_of(options: argparse.Namespace) -> Table:
    rows, ratios = [], []
    for name in options.models:
        outcomes, nmse = measure(name, options)
        ours, eager, inductor = outcomes.values()
        ratios.append([peer.call_seconds / ours.call_seconds for peer in (eager, inductor)])
        rows.append(
            [
                f"{ARCHITECTURES[name].title}, {'x'.join(map(str, ARCHITECTURES[name].timed))}",
                f"{1000 * ours.call_seconds:.1f}",
                *(f"{ratio:.2f}" for ratio in ratios[-1]),
                f"{ours.first_seconds:.1f} / {inductor.first_seconds:.1f}",
                " / ".join(f"{each.peak_mib:.0f}" for each in outcomes.values()),
                f"{nmse:.0e}",
            ]
        )
        print(*rows[-1], sep=" | ", file=sys.stderr)
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True)]
    header = ["Model", "Foldwise, ms", "vs eager", "vs Inductor", "First call, s: Foldwise / Inductor"]
    header += ["Peak, MiB: Foldwise / eager / Inductor", "NMSE"]
    return Table(header, [*rows, ["Geometric mean", "", *means, "", "", ""]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    option = parser.add_argument
    option("--models", nargs="+", choices=TIMED, default=TIMED)
    option("--threads", type=int, default=2, help="for every engine (default: %(default)s)")
    option("--rounds", type=int, default=4, help="turns that each engine gets (default: %(default)s)")
    option("--render", type=Path, metavar="PAGE", help="write the table into this page, such as docs/performance.md")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    version = torch.__version__.partition("+")[0]
    publish({"pytorch": table_of(options)}, options.threads, options.render, f"PyTorch {version}")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
