"""Compile a model to one .fw file, for this machine or another."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from foldwise.cli import options as shared
from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.ir.script import parts_of
from foldwise.driver.models import artifact_of
from foldwise.options.sources import is_artifact, resolve_routine
from foldwise.options.targets import backend_for


def add_arguments(parser: ArgumentParser) -> None:
    shared.add_source(parser)
    parser.add_argument("--output", "-o", type=Path, required=True, metavar="FILE.fw")


def main(options: Namespace) -> None:
    if not is_artifact(options.output):
        raise ArgumentError("the output's name must end in .fw", location=str(options.output))
    backend = backend_for(**shared.target_options(options))
    routine = resolve_routine(shared.source_of(options), options.dim)
    starts = {name: start.read() for graph in parts_of(routine) for name, start in graph.starts.items()}
    artifact_of(routine, backend).save(options.output, starts)
    print(f"{options.output}: {options.output.stat().st_size / 2**20:.1f} MiB for {backend or options.target}")
