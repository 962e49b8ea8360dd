"""Where a node, or an error, comes from."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

_stated: ContextVar[str | None] = ContextVar("location", default=None)
_GRAPH_BUILDERS = ("foldwise.compiler.", "foldwise.frontends.")


@contextmanager
def located(location: str) -> Iterator[None]:
    """Attribute the nodes and errors made inside the block to `location`."""
    token = _stated.set(location)
    try:
        yield
    finally:
        _stated.reset(token)


def current_location() -> str:
    """The stated location, or else the line of user code that is building a graph, or else ""."""
    if (stated := _stated.get()) is not None:
        return stated
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_GRAPH_BUILDERS):
        frame = frame.f_back
    if frame is None or frame.f_globals.get("__name__", "").startswith("foldwise."):
        return ""
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
