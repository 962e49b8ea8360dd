"""Unmodified llama.cpp and whisper.cpp on Foldwise's backend, beside the same programs on their own CPU backend.

`python -m benchmarks.programs` says what they need.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TypeVar

from benchmarks import host, program_files, programs
from benchmarks.__main__ import positive
from benchmarks.peer_cache import Unavailable, run
from benchmarks.report import Table

SIDES = ("native", "foldwise")
TYPES = ("q8_0", "q4_0", "q4_k_m")

# The first prompt fills an empty cache. Each of the others has a length that the cache has not seen.
_PROMPT_WORDS = (40, 7, 23, 90, 170)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Side:
    name: str
    threads: int

    def command(self, program: Path, *arguments: object) -> list[str]:
        launcher = [sys.executable, "-m", "foldwise", "exec", "--threads", self.threads, "--"]
        return list(map(str, [*(launcher if self.name == "foldwise" else []), program, "-t", self.threads, *arguments]))


@dataclass(frozen=True)
class Start:
    prompt_tokens: int
    seconds: float
    peak_mib: float


def tokens_per_second(side: Side, type: str) -> dict[str, float]:
    options = ("-m", program_files.smollm2(type), "-p", 128, "-n", 32, "-r", 3, "-o", "json")
    tests = json.loads(run(*side.command(programs.llama("llama-bench"), *options)).stdout)
    return {
        f"tg{test['n_gen']}" if test["n_gen"] else f"pp{test['n_prompt']}": max(test["samples_ts"]) for test in tests
    }


def encoder_milliseconds(side: Side) -> float:
    done = run(*side.command(programs.whisper("whisper-bench"), "-m", program_files.whisper_tiny()))
    return _figure(r"encode time =\s*([\d.]+) ms", done.stderr)


def perplexity(side: Side, type: str) -> float:
    options = ("-m", program_files.smollm2(type), "-f", program_files.text(), "-c", 256, "-b", 256, "--chunks", 4)
    done = run(*side.command(programs.llama("llama-perplexity"), *options))
    return _figure(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)


def start(side: Side, words: int, cache: str) -> Start:
    prompt = " ".join(program_files.text().read_text(encoding="utf-8").split()[:words])
    options = ("-m", program_files.smollm2("q8_0"), "-p", prompt, "-c", 512, "-n", 8, "--temp", 0, "--ignore-eos")
    command = side.command(programs.llama("llama-completion"), *options, "-no-cnv", "--no-display-prompt")
    environment = {**os.environ, "FOLDWISE_CACHE": cache}
    with TemporaryFile("w+", errors="replace") as log:
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment
        ) as process:
            assert process.stdout
            process.stdout.read(1)
            seconds = time.perf_counter() - began
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        messages = log.read()
    if status:
        raise Unavailable(f"`{' '.join(command)}` failed:\n{messages[-2000:]}")
    return Start(int(_figure(r"prompt eval time =.*?/\s*(\d+) tokens", messages)), seconds, usage.ru_maxrss / 1024)


def _figure(pattern: str, output: str) -> float:
    if not (match := re.search(pattern, output)):
        raise Unavailable(f"nothing matches {pattern!r} in the program's output:\n{output[-2000:]}")
    return float(match[1])


def _alternately(
    sides: Sequence[Side], rounds: int, measure: Callable[..., Result], *arguments: str
) -> list[list[Result]]:
    """Each side's results. The sides take turns, so that a slow spell of the machine falls on both."""
    turns = [[measure(side, *arguments) for side in sides] for _ in range(rounds)]
    return [list(results) for results in zip(*turns, strict=True)]


def _columns(sides: Sequence[Side], unit: str, comparison: str) -> list[str]:
    return [f"{side.name} {unit}" for side in sides] + [comparison] * (len(sides) - 1)


def _cells(figures: Sequence[float], digits: int, compare: Callable[[float, float], str]) -> list[str]:
    """`compare` is given the native figure and Foldwise's, if there are both."""
    return [f"{each:.{digits}f}" for each in figures] + [compare(figures[0], each) for each in figures[1:]]


def llama_report(sides: Sequence[Side], rounds: int) -> Iterator[str | Table]:
    yield f"SmolLM2-135M in llama-bench: the fastest repetition in {rounds} alternating rounds."
    rows = []
    for type in TYPES:
        results = _alternately(sides, rounds, tokens_per_second, type)
        for test in results[0][0]:
            best = [max(turn[test] for turn in turns) for turns in results]
            rows.append([f"{type} {test}", *_cells(best, 0, lambda native, ours: f"{ours / native:.2f}x")])
    yield Table(["test", *_columns(sides, "tokens/s", "speed-up")], rows)


def whisper_report(sides: Sequence[Side], rounds: int) -> Iterator[str | Table]:
    yield f"whisper-tiny in whisper-bench, after its warm-up: the fastest of {rounds} alternating rounds."
    best = [min(turns) for turns in _alternately(sides, rounds, encoder_milliseconds)]
    row = ["f16 encoder", *_cells(best, 0, lambda native, ours: f"{native / ours:.2f}x")]
    yield Table(["test", *_columns(sides, "ms", "speed-up")], [row])


def perplexity_report(sides: Sequence[Side], rounds: int) -> Iterator[str | Table]:
    yield "llama-perplexity, on four chunks of 256 tokens that were sampled from the f16 model."
    rows = []
    for type in TYPES:
        figures = [perplexity(side, type) for side in sides]
        rows.append([type, *_cells(figures, 3, lambda native, ours: f"{ours / native - 1:+.2%}")])
    yield Table(["type", *_columns(sides, "perplexity", "change")], rows)


def start_report(sides: Sequence[Side], rounds: int) -> Iterator[str | Table]:
    yield (
        "llama-completion on q8_0: seconds from its launch to its first token, and its peak of resident memory.\n"
        "Each row is one run, with a prompt of a length that Foldwise's cache has not seen."
    )
    rows: list[list[str]] = []
    with TemporaryDirectory() as cache:
        for words in _PROMPT_WORDS:
            starts = [start(side, words, cache) for side in sides]
            label = f"{starts[0].prompt_tokens} tokens, {'warm' if rows else 'empty'} cache"
            seconds = _cells([each.seconds for each in starts], 2, lambda native, ours: f"{ours - native:+.2f}")
            memory = _cells([each.peak_mib for each in starts], 0, lambda native, ours: f"{ours - native:+.0f}")
            rows.append([label, *seconds, *memory])
    yield Table(["prompt", *_columns(sides, "s", "extra s"), *_columns(sides, "MiB", "extra MiB")], rows)


REPORTS = {"llama": llama_report, "whisper": whisper_report, "perplexity": perplexity_report, "start": start_report}


def _make_models() -> None:
    for type in TYPES:
        program_files.smollm2(type)
    program_files.whisper_tiny()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    option = parser.add_argument
    option("--only", nargs="+", choices=REPORTS, default=list(REPORTS), help="what to measure (default: all)")
    option("--sides", nargs="+", choices=SIDES, default=SIDES, help="those to run (default: both)")
    option("--threads", type=positive, default=2, help="for both sides (default: %(default)s)")
    option("--rounds", type=positive, default=5, help="turns that each side gets (default: %(default)s)")
    arguments = parser.parse_args()
    sides = [Side(name, arguments.threads) for name in SIDES if name in arguments.sides]

    # Linux counts a parent's peak memory towards its child's. So the models are converted in another process.
    with ProcessPoolExecutor(1) as apart:
        apart.submit(_make_models).result()
    print(f"{host.cpu()}, {arguments.threads} threads.")
    for name in arguments.only:
        for paragraph in REPORTS[name](sides, arguments.rounds):
            print(f"\n{paragraph}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except Unavailable as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
