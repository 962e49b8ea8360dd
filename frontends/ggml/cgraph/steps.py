"""A ggml graph as plain data: steps that read and write windows of memory. Views are no steps; they are windows."""

import math
from functools import lru_cache
from typing import NamedTuple

from foldwise.frontends.ggml.types import block_of


class Window(NamedTuple):
    """A tensor that starts `offset` bytes into a `memory`. An axis of size 1 has a stride of 0."""

    memory: int
    type: str
    ne: tuple[int, ...]
    nb: tuple[int, ...]
    offset: int = 0

    def with_sizes(self, ne: tuple[int, ...], nb: tuple[int, ...] = ()) -> "Window":
        return Window(self.memory, self.type, ne, _strides(ne, nb or self.nb), self.offset)

    def with_axis(self, axis: int, size: int) -> "Window":
        return self.with_sizes((*self.ne[:axis], size, *self.ne[axis + 1 :]))

    def densely(self) -> "Window":
        """The same sizes, with no gaps."""
        size, nbytes = block_of(self.type)
        rows = (math.prod(self.ne[:axis]) // size * nbytes for axis in range(1, len(self.ne)))
        return self.with_sizes(self.ne, (nbytes, *rows))

    @property
    def is_dense(self) -> bool:
        return self == self.densely()

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        return _span(self.type, self.ne, self.nb)


# A program such as whisper.cpp builds a graph for every token, and nearly all of its shapes recur.
@lru_cache(maxsize=4096)
def _strides(ne: tuple[int, ...], nb: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(step * (size != 1) for size, step in zip(ne, nb, strict=True))


@lru_cache(maxsize=4096)
def _span(type: str, ne: tuple[int, ...], nb: tuple[int, ...]) -> int:
    if 0 in ne:
        return 0
    size, nbytes = block_of(type)
    along = nb.index(nbytes) if size > 1 and nbytes in nb else None
    counts = (count // size if axis == along else count for axis, count in enumerate(ne))
    return nbytes + sum((count - 1) * step for count, step in zip(counts, nb, strict=True))


class Step(NamedTuple):
    op: str
    params: bytes
    """ggml's `op_params`."""
    sources: tuple[Window | None, ...]
    """ggml's `src`, less any that only says where the result goes."""
    result: Window

    @property
    def reads(self) -> list[Window]:
        return [source for source in self.sources if source]

    @property
    def windows(self) -> list[Window]:
        return [*self.reads, self.result]


class Root(NamedTuple):
    """A tensor that is no view, and so owns a memory."""

    whole: Window
    name: str
    address: int
    buffer: int
    flags: int
    is_weight: bool
    is_made_here: bool
    """Whether a step of this graph gives it its first value."""
