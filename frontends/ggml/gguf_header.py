"""One GGUF file's metadata and list of tensors, checked against each other and against the file's size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
from gguf import GGUFValueType
from numpy.typing import DTypeLike

from foldwise.compiler.errors import FormatError
from foldwise.compiler.ir import Array, Shape
from foldwise.compiler.ir.types import MAX_RANK

_TYPE_NAMES = {type.value: type.name.lower() for type in gguf.GGMLQuantizationType}
_BLOCKS = {type.name.lower(): block for type, block in gguf.GGML_QUANT_SIZES.items()}

_MAGIC = b"GGUF"
_VERSIONS = gguf.gguf_reader.READER_SUPPORTED_VERSIONS
_FIXED_BYTES = 24
_LEAST_BYTES = {"keys": 13, "tensors": 24, "strings or arrays": 8}


@dataclass(frozen=True)
class Stored:
    """A tensor as a file holds it."""

    path: Path
    type: str
    ne: Shape
    data: Array
    """Mapped bytes. There are none if the type is one that the `gguf` package does not know."""
    is_big_endian: bool


@dataclass(frozen=True)
class _Entry:
    name: str
    type: str
    ne: Shape
    start: int
    stop: int


class Header(gguf.GGUFReader):
    """Reads the header only. Its base believes every count, and fails a whole file for one tensor of a new type."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, _Entry] = {}
        self.nbytes = self._position = 0
        try:
            self._check_start()
            super().__init__(path)
        except OSError as error:
            raise self.refusal(f"cannot read the file: {error.strerror}") from None
        except (KeyError, ValueError, RecursionError) as error:
            reason = error.args[0] if isinstance(error, KeyError) else error
            raise self.refusal(f"the header is damaged at byte {self._position}: {reason}") from None

    def refusal(self, message: str, hint: str | None = None) -> FormatError:
        return FormatError(message, hint=hint, location=str(self.path))

    def require_bytes(self, subject: str, start: int, stop: int) -> None:
        if stop > len(self.data):
            raise self.refusal(
                f"{subject} needs bytes {start} to {stop}, but the file has only {len(self.data)}",
                hint="the file is cut short or damaged; was its download interrupted?",
            )

    def _check_start(self) -> None:
        if self.path.exists() and not self.path.is_file():
            found = "directory" if self.path.is_dir() else "pipe or device"
            raise self.refusal(f"a GGUF file is needed, but this is a {found}")
        with self.path.open("rb") as file:
            start = file.read(_FIXED_BYTES)
        if not _MAGIC.startswith(start[:4]):
            raise self.refusal(f"a GGUF file starts with {_MAGIC!r}, but this one starts with {start[:4]!r}")
        if len(start) < _FIXED_BYTES:
            raise self.refusal(f"a GGUF file has at least {_FIXED_BYTES} bytes, but this one has {len(start)}")
        version = min(int.from_bytes(start[4:8], "little"), int.from_bytes(start[4:8], "big"))
        if version not in _VERSIONS:
            raise self.refusal(
                f"GGUF version {' or '.join(map(str, _VERSIONS))} is needed, but the file has version {version}",
                hint="convert the model again with a current llama.cpp" if version == 1 else None,
            )

    def _require_room(self, offset: int, count: int, things: str) -> None:
        self.require_bytes(f"a list of {count} {things}", offset, offset + count * _LEAST_BYTES[things])

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Literal["I", "S", "<"] | None = None
    ) -> Array:
        element = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        self._position = offset
        self.require_bytes("the header", offset, offset + int(count) * element.itemsize)
        return np.frombuffer(self.data, element, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        self._require_room(offs, int(count), "keys")
        self.fields.clear()  # of the version and the counts, which are not metadata
        end = super()._build_fields(offs, count)
        for key, field in self.fields.items():
            self.metadata[key] = _plain(field.types[0], iter(field.parts[3:]))
        self.fields.clear()  # or the base would refuse an alignment that is no power of two
        return end

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Array], list[int], list[GGUFValueType]]:
        """An array of numbers is read at once, as a single part."""
        if int(raw_type) == GGUFValueType.ARRAY:
            kind, count = self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)
            if dtype := self.gguf_scalar_to_np.get(GGUFValueType(kind.item())):
                numbers = self._get(orig_offs + 12, dtype, count.item())
                return 12 + numbers.nbytes, [kind, count, numbers], [2], [GGUFValueType.ARRAY]
            self._require_room(orig_offs + 12, count.item(), "strings or arrays")
        return super()._get_field_parts(orig_offs, int(raw_type))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        self._require_room(offs, int(count), "tensors")
        for _ in range(count):
            field = self._get_tensor_info_field(offs)
            if field.name in self.entries:
                raise self.refusal(f"names must be unique, but a second tensor {field.name!r} is listed at byte {offs}")
            self.entries[field.name] = self._entry(field)
            offs += sum(part.nbytes for part in field.parts)
        self.nbytes = offs
        return offs, []

    def _entry(self, field: gguf.ReaderField) -> _Entry:
        *_, sizes, number, offset = field.parts
        if len(sizes) > MAX_RANK:
            raise self.refusal(f"tensor {field.name!r} has {len(sizes)} axes, which is past the limit of {MAX_RANK}")
        type, ne = _TYPE_NAMES.get(number.item(), f"number {number.item()}"), tuple(sizes.tolist())
        size, nbytes = _BLOCKS.get(type, (1, 0))
        if math.prod(ne[:1]) % size:
            raise self.refusal(f"a row of {type} needs a multiple of {size} elements, but {field.name!r} has ne={ne}")
        return _Entry(field.name, type, ne, offset.item(), offset.item() + math.prod(ne) // size * nbytes)


def stored_tensors(header: Header, first: Header) -> dict[str, Stored]:
    """The tensors of one part of a file, whose first part is `first`. A file that is not split is both."""
    alignment = _alignment(header, first)
    _check_places(header, alignment)
    data = np.asarray(header.data)[_padded(header.nbytes, alignment) :]
    is_big_endian = header.endianess is gguf.GGUFEndian.BIG
    return {
        name: Stored(header.path, entry.type, entry.ne, data[entry.start : entry.stop], is_big_endian)
        for name, entry in header.entries.items()
    }


def _plain(kind: int, parts: Iterator[Array]) -> Any:
    """The value that starts at the next of `parts`. `ReaderField.contents` would flatten nested arrays."""
    if kind == GGUFValueType.STRING:
        _, text = next(parts), next(parts)
        return text.tobytes().decode(errors="surrogateescape")  # some vocabularies hold parts of characters
    if kind != GGUFValueType.ARRAY:
        return next(parts).item()
    kind, count = next(parts).item(), next(parts).item()
    if kind in (GGUFValueType.STRING, GGUFValueType.ARRAY):
        return [_plain(kind, parts) for _ in range(count)]
    return next(parts).tolist()


def _alignment(header: Header, first: Header) -> int:
    key = gguf.Keys.General.ALIGNMENT
    if key in header.metadata:
        declared = header.metadata[key]
        if type(declared) is not int or declared < 1:
            raise header.refusal(f"{key} must be a positive integer, but is {declared!r:.40}")
        return declared
    if key in first.metadata:
        # GGUFWriter gives later parts the first one's alignment, and llama.cpp the default. Only the size tells which.
        inherited = _alignment(first, first)
        data_bytes = max((entry.stop for entry in header.entries.values()), default=0)
        if _padded(header.nbytes, inherited) + _padded(data_bytes, inherited) == len(header.data):
            return inherited
    return gguf.GGUF_DEFAULT_ALIGNMENT


def _check_places(header: Header, alignment: int) -> None:
    base = _padded(header.nbytes, alignment)
    entries = sorted(header.entries.values(), key=lambda entry: entry.start)
    for entry in entries:
        header.require_bytes(f"tensor {entry.name!r}", base + entry.start, base + entry.stop)
        if entry.start % alignment:
            raise header.refusal(f"tensor {entry.name!r} has offset {entry.start}, but needs a multiple of {alignment}")
    for before, after in pairwise(entry for entry in entries if entry.stop > entry.start):
        if after.start < before.stop:
            raise header.refusal(
                f"tensors cannot overlap, but {after.name!r} starts at byte {base + after.start} "
                f"and {before.name!r} takes bytes {base + before.start} to {base + before.stop}"
            )


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment
