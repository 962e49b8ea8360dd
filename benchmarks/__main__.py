"""Time Foldwise beside native ggml, ONNX Runtime and OpenVINO, at equal threads, and check every result.

Needs the `peers` extra, and the `export` extra the first time that a model is used.
"""

import argparse
import os
import signal
import sys
import textwrap
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks import page, record, report
from benchmarks.agenda import Agenda
from benchmarks.case import PEERS, BenchmarkError
from benchmarks.catalogue import CASES, GROUPS
from benchmarks.engines import BF16_ENGINES, ENGINES, Settings
from benchmarks.record import Run
from benchmarks.sections import SECTIONS
from foldwise import Error

DEFAULT_GROUPS = ["ops", "resnet50"]
FIXED_BY_SECTIONS = ("names", "threads", "engines", "precision", "peak", "json")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs 1 or more, but found {text}")
    return int(text)


def describe_groups() -> str:
    lines = [f"groups, and their cases (default: {' '.join(DEFAULT_GROUPS)}):"]
    for group, cases in GROUPS.items():
        names, label = " ".join(case.name for case in cases), f"  {group:11}"
        lines += textwrap.wrap(names, 100, initial_indent=label, subsequent_indent=" " * len(label))
    return "\n".join(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=describe_groups(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    option("names", nargs="*", default=DEFAULT_GROUPS, metavar="CASE|GROUP", help="what to measure")
    option("--threads", type=positive, default=Settings.threads, help="for every engine (default: %(default)s)")
    option("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="those to time (default: all)")
    option("--target", default=Settings.target, help="Foldwise's, such as cpu:haswell (default: %(default)s)")
    precisions = ("f32", "exact", "bf16")
    option("--precision", choices=precisions, default="f32", help="Foldwise's; bf16 is OpenVINO's too (default: f32)")
    option("--peak", action="store_true", help="also time an FMA loop and `exact`, for the shares of the peak")
    option("--rounds", type=positive, default=5, help="turns that each engine gets (default: %(default)s)")
    option("--budget", type=float, default=0.2, metavar="SECONDS", help="length of a turn (default: %(default)s)")
    option("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    mode("--footprint", action="store_true", help="report compile time and memory instead of speed")
    mode("--fetch", action="store_true", help="only download and export the models")
    mode("--record", type=Path, metavar="FILE", help="measure sections of the docs page, and put them in this record")
    option("--sections", nargs="+", choices=SECTIONS, metavar="NAME", help=f"of {', '.join(SECTIONS)} (default: all)")
    mode("--render", type=Path, metavar="FILE", help="write this record's figures into the performance.md beside it")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in GROUPS and name not in CASES]:
        parser.error(f"there is no case or group named {', '.join(unknown)}; --help lists them")
    if arguments.sections and not arguments.record:
        parser.error("--sections needs --record FILE")
    given = [name for name in FIXED_BY_SECTIONS if getattr(arguments, name) != parser.get_default(name)]
    if arguments.record and given:
        parser.error(
            f"--record takes no {' or '.join(given)}: each of its --sections has cases and settings of its own"
        )
    if arguments.peak and arguments.precision == "bf16":
        parser.error("--peak is that of f32, so it does not go with --precision bf16")
    missing = [peer for peer in PEERS if peer in arguments.engines and not find_spec(peer)]
    if missing and not arguments.render:
        parser.error(f"cannot find {' or '.join(missing)}; run `pip install -e '.[peers]'`, or choose other --engines")
    return arguments


def agenda_of(arguments: argparse.Namespace) -> Agenda:
    cases = dict.fromkeys(case for name in arguments.names for case in GROUPS.get(name) or [CASES[name]])
    settings = Settings(arguments.threads, arguments.target, arguments.precision)
    engines = [engine for engine in arguments.engines if settings.precision != "bf16" or engine in BF16_ENGINES]
    if arguments.peak and settings.precision == "f32":
        engines.append("exact")
    task = "fetch" if arguments.fetch else "footprint" if arguments.footprint else "timing"
    return Agenda(list(cases), settings, engines, task, arguments.peak)


def show(run: Run) -> None:
    if run.timings:
        print(report.timing_report(run.timings, run.settings), flush=True)
    if run.footprints:
        print(report.footprint_report(run.footprints, run.settings), flush=True)


def measure_cases(arguments: argparse.Namespace) -> list[str]:
    """The cases that failed."""
    run = agenda_of(arguments).carry_out(arguments.rounds, arguments.budget)
    show(run)
    if arguments.json:
        results = [asdict(result) for result in (*run.timings, *run.footprints)]
        record.write(arguments.json, {"cpu": run.cpu, **asdict(run.settings), "results": results, "failed": run.failed})
    return run.failed


def measure_sections(arguments: argparse.Namespace) -> list[str]:
    """The cases that failed."""
    record.write_runs(arguments.record, {})  # a file that will not do is refused before any time is spent
    failed = []
    for name in arguments.sections or SECTIONS:
        print(f"section {name}", file=sys.stderr)
        agenda = replace(SECTIONS[name], settings=replace(SECTIONS[name].settings, target=arguments.target))
        run = agenda.carry_out(arguments.rounds, arguments.budget)
        record.write_runs(arguments.record, {name: run})
        show(run)
        failed += run.failed
    return failed


def main() -> None:
    arguments = parse_arguments()
    if arguments.render:
        page.render(arguments.render)
        return
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in a worker, NumPy's idle threads would spin beside the engine's
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that no frozen worker is left behind
    if failed := (measure_sections if arguments.record else measure_cases)(arguments):
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except (Error, BenchmarkError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
