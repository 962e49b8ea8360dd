"""How calls scale with threads, and with callers that share one model, beside ONNX Runtime. Needs the `peers` extra."""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import engines
from benchmarks.__main__ import positive
from benchmarks.case import F32_TOLERANCE
from benchmarks.catalogue import CASES
from benchmarks.page import publish
from benchmarks.page.titles import title
from benchmarks.report import Table, figure
from benchmarks.timing import check
from foldwise.compiler.runtime.threads import usable_cores

MODELS = ("resnet50_onnx", "mobilenet_v2", "minilm_16", "minilm_128", "swin_tiny")
_TURN_SECONDS = 0.4


def calls_per_second(call: Callable[[], object], callers: int) -> float:
    def caller(_: int) -> float:
        call()
        count, start = 0, time.perf_counter()
        while count < 2 or time.perf_counter() - start < _TURN_SECONDS:
            call()
            count += 1
        return count / (time.perf_counter() - start)

    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(caller, range(callers)))


def rows_of(name: str, cores: int, rounds: int) -> list[list[str]]:
    case, counts = CASES[name], sorted({cores >> halvings for halvings in range(cores.bit_length())})
    case.fetch()
    ways = [*((threads, 1) for threads in counts), *((cores // callers, callers) for callers in counts[1:])]
    inputs, rows, alone = case.inputs(), [], None
    for threads, callers in ways:
        loaded = (engine(case, engines.Settings(threads)) for engine in (engines.foldwise, engines.onnxruntime))
        calls = [partial(each.variants["f32"].run, inputs) for each in loaded]
        check(f"Foldwise on {name}", *(call() for call in calls), F32_TOLERANCE)
        own, theirs = np.max([[calls_per_second(call, callers) for call in calls] for _ in range(rounds)], 0)
        alone = alone or own
        figures = f"{own:.1f}", figure(own / alone), figure(own / theirs)
        rows.append(["" if rows else title(name), str(threads), str(callers), *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=MODELS, metavar="CASE")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--render", type=Path, metavar="PAGE", help="write the table into this page")
    options, cores = parser.parse_args(), len(usable_cores())
    header = ["Model", "Threads", "Callers", "Calls a second", "Over one thread", "Over ONNX Runtime"]
    rows = [row for name in options.models for row in rows_of(name, cores, options.rounds)]
    publish({"threads": Table(header, rows)}, cores, options.render)


if __name__ == "__main__":
    main()
