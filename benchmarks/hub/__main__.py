"""Run public ONNX files as they come, beside ONNX Runtime at equal threads, and check that they agree.

Needs the `peers` extra.
"""

import argparse
import re
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import foldwise as fw
from benchmarks.__main__ import positive
from benchmarks.comparison import geometric_mean
from benchmarks.hub.agreement import judge
from benchmarks.hub.calls import Arrays, Run
from benchmarks.hub.catalogue import FILES, PublicFile
from benchmarks.page import publish
from benchmarks.report import Table, figure, milliseconds


def peer(path: Path | bytes, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def _turn(load: Callable[[], Run], calls: Sequence[Arrays]) -> list[float]:
    """The model is loaded afresh, so each size is one that it has not seen."""
    run, seconds = load(), []
    for inputs in calls:
        start = time.perf_counter()
        run(inputs)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def measure(file: PublicFile, threads: int, rounds: int) -> tuple[float, float, float, float]:
    """Foldwise's seconds, ONNX Runtime's, the NMSE, and the most that it may be."""
    path = file.path()
    sides = [lambda: fw.compile(path, threads=threads).run, lambda: peer(path, threads)]
    calls = list(file.calls(sides[1]()))
    error, allowed = judge(file, sides[0](), partial(peer, threads=threads), calls)
    own, theirs = np.min([[_turn(load, calls) for load in sides] for _ in range(rounds)], axis=0).sum(-1)
    return own, theirs, error, allowed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hub", description=__doc__)
    parser.add_argument("--match", default="", metavar="REGEX", help="only the files in whose names it is found")
    parser.add_argument("--threads", type=positive, default=2, help="for both (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each gets (default: %(default)s)")
    parser.add_argument("--render", type=Path, metavar="PAGE", help="write the table into this page")
    options = parser.parse_args()
    rows, ratios, wrong = [], [], []
    for file in (each for each in FILES if re.search(options.match, each.name)):
        own, theirs, error, allowed = measure(file, options.threads, options.rounds)
        ratios.append(theirs / own)
        rows.append([file.name, file.kind, milliseconds(1e3 * own), milliseconds(1e3 * theirs), figure(ratios[-1])])
        rows[-1] += [f"{error:.0e}", f"{allowed:.0e}"]
        wrong += [] if error <= allowed < np.inf else [file.name]
        print(*rows[-1], sep="  ", file=sys.stderr)
    table = Table(["File", "Kind", "Foldwise, ms", "ONNX Runtime, ms", "Ratio", "NMSE", "Allowed"], rows)
    behind = sum(ratio < 1 for ratio in ratios)
    summary = (
        f"The geometric mean is {figure(geometric_mean(ratios))}, and Foldwise is behind on {behind} of {len(rows)}."
    )
    publish({"hub": f"{table}\n\n{summary}"}, options.threads, None if wrong else options.render)
    sys.exit(f"These disagree: {', '.join(wrong)}" if wrong else 0)


if __name__ == "__main__":
    main()
