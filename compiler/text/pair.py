"""IR text and its weights on disk: two files that must change as one.

No rename replaces two files. So the new weights go first to a spare file, and the text is replaced by one whose last
line names that spare. Nothing then reads the usual weights file, which can be replaced in turn, and the line removed.
"""

import os
import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from foldwise.compiler.atomic import atomic_write
from foldwise.compiler.errors import Error
from foldwise.compiler.files import read_text, read_weights, write_arrays
from foldwise.compiler.ir import Values
from foldwise.compiler.ir.script import Routine
from foldwise.compiler.text.parser import check_length
from foldwise.compiler.text.script import RoutinePrinter, parse_routine

_SPARE_LINE = re.compile(r"^weights ([0-9a-f]{16})$", re.MULTILINE)


def save(routine: Routine, path: Path) -> None:
    """Write the text to `path`, and the weights that it names to a `.weights.npz` file beside it."""
    printer, weights_path = RoutinePrinter(routine), _weights_path(path)
    text, tag = printer.text(), secrets.token_hex(8)
    spares = {tag, *_spares_named_by(path)}
    # Old weights must not pass for those that the new text lacks.
    has_stale_weights = os.path.exists(weights_path) and printer.missing
    try:
        if printer.weights or has_stale_weights:
            if os.path.isfile(path):
                _write_through_spare(path, text, printer.weights, tag)
            else:
                write_arrays(weights_path, printer.weights)
        _write_text(path, text)
    finally:
        for unused in spares - _spares_named_by(path):
            with suppress(OSError):
                _weights_path(path, unused).unlink()


def load(path: Path) -> Routine:
    text = _read_text(path)
    spare = _SPARE_LINE.search(text)
    weights_path = _weights_path(path, spare and spare[1])
    weights = read_weights(weights_path) if spare or weights_path.exists() else {}
    return parse_routine(_SPARE_LINE.sub("", text), weights, origin=str(path))


def _write_through_spare(path: Path, text: str, weights: Mapping[str, Values], tag: str) -> None:
    usual, spare = _weights_path(path), _weights_path(path, tag)
    write_arrays(spare, weights, mode_of=usual)
    _write_text(path, f"{text}weights {tag}\n")
    with atomic_write(usual) as file, spare.open("rb") as source:
        shutil.copyfileobj(source, file)


def _spares_named_by(path: Path) -> set[str]:
    try:
        return set(_SPARE_LINE.findall(_read_text(path) if os.path.isfile(path) else ""))
    except Error:
        return set()


def _read_text(path: Path) -> str:
    with suppress(OSError):  # reading reports it
        check_length(path.stat().st_size, str(path))
    return read_text(path)


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def _weights_path(path: Path, spare: str | None = None) -> Path:
    return path.parent / (f"{path.stem}.{spare}.weights.npz" if spare else f"{path.stem}.weights.npz")
