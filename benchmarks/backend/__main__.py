"""Time whole commands of llama.cpp, whisper.cpp and stable-diffusion.cpp, with and without Foldwise's backend.

Run `python -m benchmarks.programs` and `python -m benchmarks.diffusion` first. Linux counts a parent's peak memory
towards its child's, so this process must not be the one that makes their models.
"""

import argparse
import compileall
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.backend.commands import SIDES, Finished, Side
from benchmarks.backend.jobs import JOBS, RATES, TYPES, Job, perplexity
from benchmarks.peer_cache import Unavailable
from benchmarks.report import Table


def _job_row(job: Job, sides: Sequence[Side], rounds: int) -> list[str]:
    """The first run has a cache of its own, which is empty. The sides then take turns, at new sizes in each round."""
    with TemporaryDirectory() as cache:
        os.environ["FOLDWISE_CACHE"] = cache
        first, _ = job.run(sides[1], 0)
        entries = set(Path(cache).rglob("*"))
        turns = [[job.run(side, 1 + number) for side in sides] for number in range(1 if job.is_long else rounds)]
        compiles = "no" if set(Path(cache).rglob("*")) == entries else "yes"
    pairs: list[tuple[Finished, Finished]] = [(native, ours) for (native, _), (ours, _) in turns]
    native, ours = sorted(pairs, key=lambda pair: pair[0].seconds / pair[1].seconds)[len(pairs) // 2]
    seconds = f"{native.seconds:.2f}", f"{ours.seconds:.2f}", f"{native.seconds / ours.seconds:.2f}"
    memory = (f"{max(pair[side].peak_mib for pair in pairs):.0f}" for side in (0, 1))
    return [job.label, *seconds, *memory, f"{first.seconds:.0f}", compiles, job.compare(*(x for _, x in turns[0]))]


def _jobs_table(names: Sequence[str], sides: Sequence[Side], rounds: int) -> Table:
    header = ["Command", "Native, s", "Foldwise, s", "Ratio", "Native, MiB", "Foldwise, MiB"]
    rows = []
    for name in names:
        rows.append(_job_row(JOBS[name], sides, rounds))
        print(*rows[-1], sep=" | ", file=sys.stderr)
    return Table([*header, "First run, s", "Compiles again", "Answers"], rows)


def _steady_table(sides: Sequence[Side], rounds: int) -> Table:
    rows = []
    for rates in RATES:
        turns = [[rates(side) for side in sides] for _ in range(rounds)]
        for label in turns[0][0]:
            native, ours = (max(turn[side][label] for turn in turns) for side in (0, 1))
            rows.append([label, f"{native:.4g}", f"{ours:.4g}", f"{ours / native:.2f}"])
    return Table(["Per second", "Native", "Foldwise", "Ratio"], rows)


def _perplexity_table(sides: Sequence[Side], rounds: int) -> Table:
    rows = [[type.upper(), *(f"{perplexity(side, type):.3f}" for side in sides)] for type in TYPES]
    return Table(["SmolLM2-135M's perplexity", "Native", "Foldwise"], rows)


_OTHER_TABLES = {"steady": _steady_table, "perplexity": _perplexity_table}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    option, everything = parser.add_argument, [*JOBS, *_OTHER_TABLES]
    option("--only", nargs="+", choices=everything, default=everything, help="what to measure (default: all)")
    option("--threads", type=int, default=2, help="for both sides (default: %(default)s)")
    option("--rounds", type=int, default=3, help="turns that each side gets (default: %(default)s)")
    option("--render", type=Path, metavar="PAGE", help="write the tables into this page, such as docs/performance.md")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    for folder in ("foldwise", "compiler", "frontends", "schedules"):  # as pip would have
        compileall.compile_dir(Path(__file__).parents[2] / folder, quiet=1)

    sides, tables = [Side(name, options.threads) for name in SIDES], {}
    if names := [name for name in JOBS if name in options.only]:
        tables["commands"] = _jobs_table(names, sides, options.rounds)
    with TemporaryDirectory() as cache:
        os.environ["FOLDWISE_CACHE"] = cache
        tables |= {name: make(sides, options.rounds) for name, make in _OTHER_TABLES.items() if name in options.only}
    from benchmarks.page import publish  # its imports are large

    publish(tables, options.threads, options.render)


if __name__ == "__main__":
    try:
        main()
    except Unavailable as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
