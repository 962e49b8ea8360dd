"""What tuning has learnt, as a file of JSON lines that only grows. `docs/tuning.md` defines the format."""

import json
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from foldwise.compiler.artifacts import Settings
from foldwise.compiler.cache import cache_folder
from foldwise.compiler.errors import ArgumentError, Error, FormatError
from foldwise.compiler.kernels.compiled import Knobs

VERSION = 1
_LOCK_SECONDS = 60

RecordsPath: TypeAlias = str | os.PathLike[str] | None
Outcome: TypeAlias = Literal["timed", "duplicate", "wrong", "failed", "crashed", "hung", "chosen"]


@dataclass(frozen=True)
class Record:
    """A trial of some knobs on one kernel or, if its outcome is "chosen", the decision to compile with them."""

    kernel: str
    target: str
    threads: int | None
    precision: str
    processor: str
    outcome: Outcome
    knobs: Knobs
    ratio: float | None = None
    """Its time, divided by that of the default knobs when the two were interleaved."""
    space: dict[str, list[str]] = field(default_factory=dict)
    code: str = ""
    """A digest, by which knobs that change nothing are known."""
    baseline: str = ""
    """The same for the default knobs, which changes whenever the schedules do."""
    detail: str = ""

    @property
    def settings(self) -> Settings:
        return Settings(self.target, self.threads, self.precision)


class Records:
    """The file at `path`, or by default the one in the cache folder."""

    def __init__(self, path: RecordsPath = None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise ArgumentError(f"records must be the path of a file, but found {path!r:.80}")
        self._is_default = path is None
        self.path = cache_folder() / "records.jsonl" if path is None else Path(path).expanduser()

    def read(self, settings: Settings) -> list[Record]:
        """Oldest first. The default file need not exist, but a missing one that was named is a mistake."""
        try:
            status = self.path.stat()
            records = _read(self.path.resolve(), status.st_mtime_ns, status.st_size)
        except OSError as error:
            if self._is_default:
                return []
            raise FormatError(f"cannot read the records: {error.strerror}", location=str(self.path)) from None
        return [record for record in records if record.settings == settings]

    def choices(self, settings: Settings, processor: str) -> dict[str, Knobs]:
        """Each kernel's latest choice on this model of processor or, failing that, on any."""
        chosen = [record for record in self.read(settings) if record.outcome == "chosen"]
        chosen.sort(key=lambda record: record.processor == processor)
        return {record.kernel: record.knobs for record in chosen}

    def append(self, records: Iterable[Record]) -> None:
        """With no records, it makes sure that the file exists and can be written."""
        from filelock import FileLock  # slow to import

        lines = "".join(json.dumps({"version": VERSION, **asdict(record)}) + "\n" for record in records).encode()
        try:
            if self.path.exists() and not self.path.is_file():
                raise OSError("this is not a regular file")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b", buffering=0) as file, FileLock(f"{self.path.resolve()}.lock", _LOCK_SECONDS):
                if lines and file.seek(0, os.SEEK_END):
                    file.seek(-1, os.SEEK_END)
                    if file.read(1) != b"\n":  # a writer died in the middle of a line
                        lines = b"\n" + lines
                while lines:  # a disk that fills takes a part, and fails only the next write
                    lines = lines[file.write(lines) :]
        except OSError as error:
            raise Error(f"cannot write the records: {error.strerror or error}", location=str(self.path)) from None


@cache
def processor_name() -> str:
    """Processors with one instruction set differ in their caches, and so in their best knobs."""
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.machine()


@lru_cache(maxsize=4)
def _read(path: Path, *stamp: int) -> Sequence[Record]:
    """`stamp` changes with the file, so that it is parsed, and its damage reported, once for many models."""
    records, skipped = [], []
    for number, line in enumerate(path.read_bytes().split(b"\n"), 1):
        try:
            records += [_parse(line)] if line.strip() else []
        except FormatError as error:
            skipped.append(f"{path}:{number}: skipped a record {error.message}")
    if skipped:
        warnings.warn(skipped[0] + (f", and {len(skipped) - 1} more" if skipped[1:] else ""), stacklevel=2)
    return records


def _parse(line: bytes) -> Record:
    """Fields that this release does not know are ignored."""
    try:
        values: dict[str, Any] = json.loads(line)
        if values["version"] != VERSION:
            raise FormatError(f"of version {values['version']!r:.20}; this release reads version {VERSION}")
        record = Record(**{each.name: values[each.name] for each in fields(Record) if each.name in values})
        if _is_sound(record):
            return record
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise FormatError("that is damaged")


def _is_sound(record: Record) -> bool:
    texts = [record.kernel, record.target, record.precision, record.processor, record.code, record.baseline]
    texts += [record.detail, *record.knobs.values(), *(option for each in record.space.values() for option in each)]
    return (
        all(isinstance(text, str) for text in texts)
        and all(isinstance(options, list) and options for options in record.space.values())
        and (record.threads is None or type(record.threads) is int)
        and record.outcome in get_args(Outcome)
        and (record.outcome != "timed" if record.ratio is None else 0 < record.ratio <= sys.float_info.max)
    )
