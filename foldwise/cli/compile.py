"""Compile a model to one .fw file, for this machine or another."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from foldwise.cli import options as shared
from foldwise.compiler.ir.script import parts_of
from foldwise.driver.models import artifact_of
from foldwise.options.sources import artifact_path, resolve_routine
from foldwise.options.targets import backend_for


def add_arguments(parser: ArgumentParser) -> None:
    shared.add_source(parser)
    parser.add_argument("--output", "-o", type=Path, required=True, metavar="FILE.fw")


def main(options: Namespace) -> None:
    path = artifact_path(options.output)
    backend = backend_for(**shared.target_options(options))
    routine = resolve_routine(shared.source_of(options), options.dim)
    starts = {name: start.read() for graph in parts_of(routine) for name, start in graph.starts.items()}
    artifact_of(routine, backend).save(path, starts)
    print(f"{options.output}: {path.stat().st_size / 2**20:.1f} MiB for {backend or options.target}")
