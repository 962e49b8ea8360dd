"""The record behind the docs page: one JSON file, which holds the latest run of each section."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.case import BenchmarkError
from benchmarks.engines import Settings
from benchmarks.footprint import Footprint
from benchmarks.timing import Timing
from foldwise.compiler.atomic import atomic_write


@dataclass(frozen=True)
class Run:
    cpu: str
    settings: Settings
    rounds: int
    budget: float
    timings: list[Timing] = field(default_factory=list)
    footprints: list[Footprint] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


Record = Mapping[str, Run]


def read(path: Path) -> dict[str, Run]:
    try:
        return {section: _run(fields) for section, fields in json.loads(path.read_bytes()).items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise BenchmarkError(f"{path} is not a record that --record wrote: {error!r}") from None


def write_runs(path: Path, runs: Record) -> None:
    """Add or replace these sections, and keep the others."""
    merged = {**(read(path) if path.exists() else {}), **runs}
    write(path, {section: asdict(merged[section]) for section in sorted(merged)})


def write(path: Path, fields: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(f"{json.dumps(fields, indent=2)}\n".encode())


def _run(fields: dict[str, Any]) -> Run:
    parts = {
        "settings": Settings(**fields["settings"]),
        "timings": [Timing(**timing) for timing in fields["timings"]],
        "footprints": [Footprint(**footprint) for footprint in fields["footprints"]],
    }
    return Run(**fields | parts)
