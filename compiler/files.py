"""Reading and writing users' files, with failures as `Error`s."""

import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from foldwise.compiler.errors import Error, FormatError
from foldwise.compiler.ir import Array, DType


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` only once it is complete."""
    target = Path(os.path.realpath(path))  # a link stays a link
    is_stream = os.path.exists(path) and not os.path.isfile(path)  # such as a pipe or /dev/null
    draft = path if is_stream else target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("wb") as file:
            yield file
        if not is_stream:
            os.replace(draft, target)
    except OSError as error:
        raise Error(f"cannot write the file: {error.strerror}", location=str(path)) from None
    finally:
        if not is_stream and os.path.exists(draft):
            draft.unlink()


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FormatError(f"cannot read the file: {error.strerror}", location=str(path)) from None
    except UnicodeError:
        raise FormatError("the file is not UTF-8 text", hint="save it as UTF-8", location=str(path)) from None


def read_arrays(path: Path) -> Array | dict[str, Array]:
    """The array of a `.npy` file, or the named arrays of a `.npz` file."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            if isinstance(loaded, np.ndarray):
                return _typed(loaded)
            return {name.removesuffix(".npy"): _typed(loaded[name]) for name in loaded.zip.namelist()}
    except OSError as error:
        raise FormatError(f"cannot read the file: {error.strerror or error}", location=str(path)) from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, TokenError):
        raise FormatError("the file is not a whole .npy or .npz file of numbers", location=str(path)) from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write a `.npz` file. `numpy.savez` would take some names, such as "file", for its own arguments."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _typed(stored: Array) -> Array:
    """NumPy's files have no name for bfloat16, and store it as two raw bytes."""
    array = np.asarray(stored)
    return array.view(DType.bf16.numpy) if array.dtype == np.dtype("V2") else array
