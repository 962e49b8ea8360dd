"""Time Foldwise beside native ggml, ONNX Runtime and OpenVINO, at equal threads, and check every result.

Needs the `peers` extra, and the `export` extra the first time that a model is used.
"""

import argparse
import json
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from benchmarks import footprint, host, report, timing
from benchmarks.case import BenchmarkError, Case
from benchmarks.catalogue import CASES, GROUPS
from benchmarks.engines import ENGINES, Settings
from benchmarks.footprint import Footprint
from benchmarks.timing import Timing
from foldwise import Error
from foldwise.compiler.files import atomic_write

DEFAULT_GROUPS = ["ops", "resnet50"]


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
    option("--precision", choices=("f32", "exact"), default=Settings.precision, help="Foldwise's (default: f32)")
    option("--rounds", type=positive, default=5, help="turns that each engine gets (default: %(default)s)")
    option("--budget", type=float, default=0.2, metavar="SECONDS", help="length of a turn (default: %(default)s)")
    option("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    mode("--footprint", action="store_true", help="report compile time and memory instead of speed")
    mode("--fetch", action="store_true", help="only download and export the models")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in GROUPS and name not in CASES]:
        parser.error(f"there is no case or group named {', '.join(unknown)}; --help lists them")
    if missing := [peer for peer in ("onnxruntime", "openvino") if peer in arguments.engines and not find_spec(peer)]:
        parser.error(f"cannot find {' or '.join(missing)}; run `pip install -e '.[peers]'`, or choose other --engines")
    return arguments


def run(case: Case, settings: Settings, arguments: argparse.Namespace) -> Sequence[Timing | Footprint]:
    case.fetch()
    if arguments.fetch:
        return []
    if arguments.footprint:
        return [footprint.measure(case, settings)]
    return timing.measure(case, arguments.engines, settings, arguments.rounds, arguments.budget)


def main() -> None:
    arguments = parse_arguments()
    settings = Settings(arguments.threads, arguments.target, arguments.precision)
    cases = dict.fromkeys(case for name in arguments.names for case in GROUPS.get(name) or [CASES[name]])
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in a worker, NumPy's idle threads would spin beside the engine's
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that no frozen worker is left behind

    results, failed = [], []
    for position, case in enumerate(cases, 1):
        print(f"[{position}/{len(cases)}] {case.name}", file=sys.stderr)
        try:
            results += run(case, settings, arguments)
        except (BenchmarkError, OSError) as error:  # a failed download is an OSError
            print(error, file=sys.stderr)
            failed.append(case.name)

    if results:
        describe = report.footprint_report if arguments.footprint else report.timing_report
        print(describe(results, settings))
    if arguments.json:
        record = {"cpu": host.cpu(), **asdict(settings), "results": list(map(asdict, results)), "failed": failed}
        with atomic_write(arguments.json) as file:
            file.write(json.dumps(record, indent=2).encode())
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
