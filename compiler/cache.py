"""The disk cache of compiled code. It only ever saves time: a damaged, full or read-only one is no error."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from foldwise.compiler.errors import Error
from foldwise.compiler.files import atomic_write

_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("FOLDWISE_CACHE") or platformdirs.user_cache_path("foldwise"))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """`make()`, or what it gave before for this key and this release of the compiler."""
    path = cache_folder() / "code" / digest(_compiler_version(), key)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest():
            return stored[_CHECKSUM_BYTES:]
    data = make()
    with suppress(OSError, Error):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(hashlib.sha256(data).digest() + data)
    return data


@cache
def _compiler_version() -> str:
    """A digest of the source that generates code, so that no edit of it can meet stale code."""
    root = Path(__file__).parent.parent
    folders = ("compiler/codegen", "compiler/ir", "compiler/kernels", "schedules")
    return digest(*(path.read_bytes() for folder in folders for path in sorted((root / folder).rglob("*.py"))))
