"""Runs a segment on any count of tokens, with code for a few counts only.

Between one write to the KV cache and the next, the tokens of a batch do not meet. So a segment can take them a chunk
at a time, if each of its tensors either has a row for each token or has nothing to do with them.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from foldwise.frontends.ggml.cgraph.calls import ALONG_ROWS
from foldwise.frontends.ggml.cgraph.steps import Step, Window
from foldwise.frontends.ggml.types import block_of
from foldwise.plugin.segments import Segment

CHUNK_SIZES = (256, 64, 16, 4, 1)
_COST_OF_A_CHUNK = 6  # in rows: each streams the weights again

# For an op and the axis of its result that counts the rows, that axis in each source.
_AXES: dict[tuple[str, int], tuple[int | None, ...]] = {
    ("MUL_MAT", 1): (None, 1),
    ("MUL_MAT_ID", 2): (None, 2, 1),
    ("ADD_ID", 2): (2, None, 1),
    ("GET_ROWS", 1): (None, 0),
    ("GET_ROWS", 2): (2, 1),
    ("ROPE", 2): (2, 0, None),
    ("SOFT_MAX", 1): (1, 1, None),
    ("FLASH_ATTN_EXT", 2): (1, None, None, 1, None),
}


class Rows(NamedTuple):
    segment: Segment
    total: int
    pitches: tuple[int, ...]
    """For each memory, the bytes from one row to the next, or 0."""

    def resized(self, count: int) -> Segment:
        def resize(window: Window) -> Window:
            axis = _axis_with_pitch(window, self.pitches[window.memory], self.total)
            return window if axis is None else window.with_axis(axis, window.ne[axis] // self.total * count)

        steps = (
            step._replace(sources=tuple(each and resize(each) for each in step.sources), result=resize(step.result))
            for step in self.segment.steps
        )
        memories = (
            memory._replace(nbytes=memory.nbytes - (self.total - count) * pitch)
            for memory, pitch in zip(self.segment.memories, self.pitches, strict=True)
        )
        return Segment(tuple(steps), tuple(memories))

    def chunks(self) -> list[tuple[int, int]]:
        """The first row and the size of each. If rows can be computed twice, the last may overlap the one before."""
        states = {number for number, memory in enumerate(self.segment.memories) if memory.role == "state"}
        may_repeat = not any(window.memory in states for step in self.segment.steps for window in step.reads)
        chunks: list[tuple[int, int]] = []
        options, start = [], 0
        for size in CHUNK_SIZES:
            while start + size <= self.total:
                chunks.append((start, size))
                start += size
            if may_repeat and start < self.total >= size:
                options.append([*chunks, (self.total - size, size)])
        return min([chunks, *options], key=lambda option: sum(size + _COST_OF_A_CHUNK for _, size in option))


def rows_of(segment: Segment) -> Rows | None:
    for count in dict.fromkeys(reversed(segment.steps[0].result.ne[1:])):
        if count > 1 and (pitches := _pitches(segment, count)):
            return Rows(segment, count, tuple(pitches[memory] for memory in range(len(segment.memories))))
    return None


def _pitches(segment: Segment, count: int) -> Mapping[int, int] | None:
    """From the results back to the inputs. All windows of a memory must agree on where its rows are."""
    pitches: dict[int, int] = {}

    def agrees(window: Window, axis: int | None) -> bool:
        if axis is not None and window.ne[axis] % count:
            return False
        pitch = 0 if axis is None else window.nb[axis] * window.ne[axis] // count
        if axis is not None and not (
            pitch and window.offset + window.with_axis(axis, window.ne[axis] // count).span <= pitch
        ):
            return False
        is_packed = segment.memories[window.memory].role == "weight" or block_of(window.type)[0] > 1
        return pitches.setdefault(window.memory, pitch) == pitch and not (pitch and is_packed)

    for step in reversed(segment.steps):
        axis: int | None = None
        axes: tuple[int | None, ...] | None
        if step.op == "SET_ROWS":
            is_read = any(each.memory == step.result.memory for other in segment.steps for each in other.reads)
            axes = None if is_read or segment.memories[step.result.memory].role != "state" else (1, 0)
        elif pitches.get(step.result.memory) == 0:
            is_repeatable = segment.memories[step.result.memory].role != "state"  # each chunk runs this step again
            axes = (None,) * len(step.sources) if is_repeatable else None
        else:
            axis = max(range(4), key=step.result.nb.__getitem__)
            axes = _source_axes(step, axis, count)
        if axes is None or not agrees(step.result, axis):
            return None
        if not all(agrees(source, each) for source, each in zip(step.sources, axes, strict=False) if source):
            return None
    return pitches


def _source_axes(step: Step, axis: int, count: int) -> tuple[int | None, ...] | None:
    size = step.result.ne[axis]
    if step.op in ("CONT", "CPY", "DUP"):  # elements keep their order, so the rows must be outermost on both sides
        last = max((each for each, extent in enumerate(step.reads[0].ne) if extent > 1), default=0)
        return (last,) if math.prod(step.result.ne[axis + 1 :]) == 1 else None
    if step.op in ALONG_ROWS and axis:
        axes = tuple(axis if source and source.ne[axis] > 1 else None for source in step.sources)
    elif (step.op, axis) in _AXES:
        axes = _AXES[step.op, axis]
    else:
        return None
    pairs = zip(step.sources, axes, strict=False)
    return axes if all(source.ne[each] == size for source, each in pairs if source and each is not None) else None


def _axis_with_pitch(window: Window, pitch: int, count: int) -> int | None:
    return next((axis for axis in range(4) if pitch and window.nb[axis] * window.ne[axis] == pitch * count), None)
