"""IR text: one node a line, and it parses back. `docs/ir.md` defines the format."""

from contextlib import suppress
from pathlib import Path

from foldwise.compiler.errors import FormatError
from foldwise.compiler.files import atomic_write, read_arrays, read_text, write_arrays
from foldwise.compiler.ir import Graph
from foldwise.compiler.text.parser import check_length, parse
from foldwise.compiler.text.printer import Printer, to_text

__all__ = ["Printer", "load", "parse", "save", "to_text"]


def save(graph: Graph, path: Path) -> None:
    """Write the text to `path`, and the weights that it names to a `.weights.npz` file beside it."""
    printer = Printer(graph)
    with atomic_write(path) as file:
        file.write(printer.text().encode())
        file.flush()
        # Neither file is replaced until both are written, since the old text would accept the new weights.
        if printer.weights:
            write_arrays(_weights_path(path), printer.weights)


def load(path: Path) -> Graph:
    with suppress(OSError):  # reading reports it
        check_length(path.stat().st_size, str(path))
    text, weights_path = read_text(path), _weights_path(path)
    weights = read_arrays(weights_path) if weights_path.exists() else {}
    if not isinstance(weights, dict):
        raise FormatError("found one array, but weights need a .npz file of named arrays", location=str(weights_path))
    return parse(text, weights, origin=str(path))


def _weights_path(path: Path) -> Path:
    return path.parent / f"{path.stem}.weights.npz"
