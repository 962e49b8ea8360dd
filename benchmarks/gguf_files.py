"""Time quantised GGUF files under llama.cpp with and without Foldwise's backend, and beside ik_llama.cpp.

Run `python -m benchmarks.programs` and `python -m benchmarks.ik_llama` first.
"""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import ik_llama, program_files, programs
from benchmarks.__main__ import positive
from benchmarks.backend.commands import SIDES, Side
from benchmarks.backend.jobs import perplexity
from benchmarks.page import publish
from benchmarks.peer_cache import Unavailable
from benchmarks.report import Table
from foldwise.compiler.ops.blocks import GGML_FORMATS

FILE_TYPES = ("q8_0", "q4_0", "q4_k_m", "iq4_xs")
WEIGHT_TYPES = [type for type in GGML_FORMATS if type not in ("q8_1", "q8_k")]  # ggml multiplies by no such weights

_PROMPT, _GENERATED = 128, 32
_IK_SETTINGS = [("-rtr", 0), ("-rtr", 1)]  # whether it repacks the weights at load

Rates = tuple[float, float]
"""Tokens per second, for a prompt and for generation."""


def _rates(side: Side, program: Path, model: Path, *options: object) -> Rates:
    sizes = "-p", _PROMPT, "-n", _GENERATED, "-r", 2
    output = side.run(program, "-t", side.threads, "-m", model, "-o", "json", *sizes, *options).output
    prompt, generation = (max(test["samples_ts"]) for test in json.loads(output[output.index("[") :]))
    return prompt, generation


def _best(turns: Sequence[Rates]) -> Rates:
    return max(prompt for prompt, _ in turns), max(generation for _, generation in turns)


def _bandwidth(threads: int, nbytes: int) -> float:
    """Bytes per second, at which NumPy reads that many."""
    parts, seconds = np.array_split(np.ones(nbytes // 4, np.int32), threads), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - start)
    return nbytes / min(seconds)


def _file_row(type: str, sides: Sequence[Side], rounds: int) -> list[str]:
    model, bench = program_files.smollm2(type, "360M"), programs.llama("llama-bench")
    runs = [*((side, bench, model) for side in sides), *((sides[0], ik_llama.bench(), model, *x) for x in _IK_SETTINGS)]
    native, ours, *ik = zip(*([_rates(*each) for each in runs] for _ in range(rounds)), strict=True)
    best = _best(native), _best([turn for turns in ik for turn in turns]), _best(ours)
    cells = [
        cell for a, b, own in zip(*best, strict=True) for cell in (f"{own:.4g}", f"{own / a:.2f}", f"{own / b:.2f}")
    ]
    nbytes = model.stat().st_size
    share = best[-1][1] * nbytes / _bandwidth(sides[0].threads, nbytes)
    theirs, own = (perplexity(side, type, "360M") for side in sides)
    return [type.upper(), *cells, f"{share:.0%}", f"{own / theirs - 1:+.2%}"]


def _type_row(type: str, sides: Sequence[Side], rounds: int) -> list[str]:
    with TemporaryDirectory() as folder:
        program_files.write_llama(model := Path(folder, "model.gguf"), type, width=2048, inner=5632, layers=4)
        turns = [[_rates(side, programs.llama("llama-bench"), model) for side in sides] for _ in range(rounds)]
    native, ours = (_best(each) for each in zip(*turns, strict=True))
    return [type.upper(), *(cell for a, b in zip(native, ours, strict=True) for cell in (f"{b:.4g}", f"{b / a:.2f}"))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gguf_files", description=__doc__)
    parser.add_argument("--files", nargs="*", choices=FILE_TYPES, default=FILE_TYPES, help="of SmolLM2-360M")
    parser.add_argument("--types", nargs="*", choices=WEIGHT_TYPES, default=WEIGHT_TYPES, help="of a seeded model")
    parser.add_argument("--threads", type=positive, default=2, help="for all (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=2, help="turns that each gets (default: %(default)s)")
    parser.add_argument("--render", type=Path, metavar="PAGE", help="write the tables into this page")
    options = parser.parse_args()
    sides, tables = [Side(name, options.threads) for name in SIDES], {}
    if options.files:
        rates = [each for what in ("Prompt", "Generation") for each in (f"{what}, tokens/s", "Over native", "Over ik")]
        header = ["SmolLM2-360M", *rates, "Of bandwidth", "Perplexity"]
        tables["files"] = Table(header, [_file_row(type, sides, options.rounds) for type in options.files])
    if options.types:
        header = ["Type", "Prompt, tokens/s", "Over native", "Generation, tokens/s", "Over native"]
        tables["types"] = Table(header, [_type_row(type, sides, options.rounds) for type in options.types])
    publish(tables, options.threads, options.render)


if __name__ == "__main__":
    try:
        main()
    except Unavailable as error:
        sys.exit(str(error))
