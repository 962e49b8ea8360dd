"""Search for a faster way to compile a model: for all later compiles, or within an error for one file."""

import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from foldwise import api
from foldwise.cli import options as shared
from foldwise.schedules.tuning.remote import DEFAULT_KEY
from foldwise.schedules.tuning.report import figure_for


def add_arguments(parser: ArgumentParser) -> None:
    shared.add_source(parser)
    parser.add_argument("--budget", type=float, default=60.0, metavar="SECONDS", help="for the whole run. Default: 60")
    parser.add_argument(
        "--samples",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE.npz",
        help="one call's inputs each",
    )
    parser.add_argument(
        "--max-error", type=float, metavar="NMSE", help="narrow layers for as long as outputs keep to it"
    )
    parser.add_argument("--output", "-o", type=Path, metavar="FILE.fw", help="write the tuned model")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="best time against elapsed time: .png, .svg or .pdf")
    parser.add_argument("--tracker", metavar="HOST:PORT", help="measure on the servers of this tracker")
    parser.add_argument("--key", default=DEFAULT_KEY, help="which of its servers")
    parser.add_argument("--quiet", action="store_true", help="show no progress")


def main(options: Namespace) -> None:
    start = time.monotonic()
    if options.plot:
        figure_for(options.plot)  # to fail now, and not after the run
    source = shared.source_of(options)
    # Building the graph counts too, but cannot make a sound budget into one that is refused.
    budget = max(options.budget - (time.monotonic() - start), min(options.budget, 1e-3))
    given = {name: getattr(options, name) for name in ("samples", "max_error", "output", "tracker", "key")}
    try:
        report = api.tune(source, budget=budget, progress=not options.quiet, **given, **shared.compile_options(options))
    except KeyboardInterrupt:
        print("Finished trials are recorded, and the same command resumes.", file=sys.stderr)
        raise
    print(report)
    if options.plot:
        report.plot(options.plot)
