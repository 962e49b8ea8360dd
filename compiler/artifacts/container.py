"""The outer form of a `.fw` file: a JSON header, then named sections. Every byte is under a checksum."""

import json
import mmap
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from foldwise.compiler.errors import FormatError
from foldwise.compiler.files import atomic_write
from foldwise.compiler.ir import Array
from foldwise.compiler.kernels.memory import aligned

VERSION = 1
_MAGIC = b"\x89FOLDW\r\n"
_PREFIX = struct.Struct("<8sIIQ")
"""The magic, the version, and the header's length and checksum."""
_PAGE = 4096
_CHEAP_TO_CHECK = 16 * 2**20

Section = Sequence[Array]
"""The parts of a section. Each is stored row-major, and padded with zeros to the alignment that kernels need."""


def write_container(path: Path, header: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
    """The first section starts on a page boundary."""
    pieces, table, offset = [], {}, 0
    for name, parts in sections.items():
        checksum, start = xxhash.xxh3_64(), offset
        for part in parts:
            content = np.ascontiguousarray(part).reshape(-1).view(np.uint8)
            for piece in (content.data, bytes(aligned(part.nbytes) - part.nbytes)):
                checksum.update(piece)
                pieces.append(piece)
            offset += aligned(part.nbytes)
        sizes = [part.nbytes for part in parts]
        table[name] = {"offset": start, "parts": sizes, "checksum": checksum.hexdigest()}
    text = json.dumps({**header, "body_bytes": offset, "sections": table}).encode()
    text += b" " * (-(_PREFIX.size + len(text)) % _PAGE)
    with atomic_write(path) as file:
        file.writelines([_PREFIX.pack(_MAGIC, VERSION, len(text), xxhash.xxh3_64_intdigest(text)), text, *pieces])


class Container:
    """A mapped file. A large section is not read until it is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = self._map()
        _, version, length, checksum = _PREFIX.unpack_from(content.data)
        if version != VERSION:
            raise self._error(f"this is a .fw file of version {version}, and this release reads version {VERSION}")
        text, self._body = np.split(content[_PREFIX.size :], [length])
        if xxhash.xxh3_64_intdigest(text.data) != checksum:
            raise self.damaged("its header is cut short" if text.size < length else "its header fails its checksum")
        self.header: dict[str, Any] = json.loads(text.tobytes())
        if missing := self.header["body_bytes"] - self._body.size:
            raise self.damaged(f"it has {content.size} bytes, but was written with {content.size + missing}")
        for name, entry in self.header["sections"].items():
            if sum(entry["parts"]) <= _CHEAP_TO_CHECK:
                self.section(name)

    def section(self, name: str) -> Section:
        """Its parts, as read-only bytes."""
        entry, checksum, parts = self.header["sections"][name], xxhash.xxh3_64(), []
        offset = entry["offset"]
        for size in entry["parts"]:
            if offset != aligned(offset) or not 0 <= offset <= offset + size <= self._body.size:
                raise self.damaged(f"its section {name!r} is not where the header says")
            checksum.update(self._body[offset : offset + aligned(size)].data)
            parts.append(self._body[offset : offset + size])
            offset += aligned(size)
        if checksum.hexdigest() != entry["checksum"]:
            raise self.damaged(f"its section {name!r} fails its checksum")
        return parts

    def damaged(self, reason: str) -> FormatError:
        return self._error(f"the file is damaged: {reason}", hint="copy or compile it again")

    def _map(self) -> Array:
        try:
            with self.path.open("rb") as file:
                prefix = file.read(_PREFIX.size)
                if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
                    raise self._error("this is not a .fw file", hint="`foldwise compile` and `model.save` write them")
                return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError as error:
            raise self._error(f"cannot read the file: {error.strerror}") from None

    def _error(self, message: str, hint: str | None = None) -> FormatError:
        return FormatError(message, hint=hint, location=str(self.path))
