"""Makes the steps of one token or prompt the same as those of the next, so that they need no new code."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from foldwise.frontends.ggml.cgraph.reading import Trace
from foldwise.frontends.ggml.cgraph.steps import Root, Step, Window
from foldwise.schedules.cpu import FEWEST_STREAMED_KEYS

_KEY_COUNTS = tuple(4**power for power in range(6, 16))
_ROWS_OF_A_TABLE = 1024


class Mask(NamedTuple):
    """Before the graph runs, `wide` becomes a copy of `narrow`, with -inf for the keys that were added."""

    narrow: Window
    wide: Window


def widen_attention(trace: Trace) -> list[Mask]:
    """Attention over a growing cache reads a fixed count of keys. Its kernel stops at the last that is not masked."""
    steps, roots = trace.steps, trace.roots
    written = {step.result.memory for step in steps}
    casts = {step.result: step.reads[0] for step in steps if step.op == "CPY" and step.reads[0].ne == step.result.ne}
    users: dict[Window, list[int]] = {}
    for position, step in enumerate(steps):
        if _is_plain_attention(step):
            queries, keys, values, mask = step.reads
            mask = casts.get(mask, mask)  # whisper.cpp makes its mask in f32
            is_cached = all(each.memory in written and not roots[each.memory].is_made_here for each in (keys, values))
            if is_cached and mask.memory not in written and mask.type in ("f16", "f32") and mask.is_dense:
                users.setdefault(mask.with_axis(1, queries.ne[1]), []).append(position)

    masks = []
    for narrow, positions in users.items():
        room = min(_room(window, roots) for position in positions for window in steps[position].reads[1:3])
        count = min(room, next(count for count in _KEY_COUNTS if count >= narrow.ne[0]))
        if count < FEWEST_STREAMED_KEYS:
            continue
        wide = narrow._replace(memory=len(roots), offset=0).with_axis(0, count).densely()
        roots.append(Root(wide, "", 0, 0, 0, is_weight=False, is_made_here=False))
        masks.append(Mask(narrow, wide))
        for position in positions:
            queries, *cache, _ = steps[position].reads
            sources = (queries, *(each.with_axis(1, count) for each in cache), wide)
            steps[position] = steps[position]._replace(sources=sources)
    return masks


def _is_plain_attention(step: Step) -> bool:
    """With a mask but no sinks, ALiBi or soft cap, on floats."""
    if step.op != "FLASH_ATTN_EXT" or len(step.reads) != 4 or not step.sources[3]:
        return False
    are_floats = all(each.type in ("f16", "bf16", "f32") and each.nb[1] for each in step.reads[1:3])
    return are_floats and struct.unpack_from("=ff", step.params, 4) == (0, 0)


def _room(window: Window, roots: Sequence[Root]) -> int:
    """The rows that a view could have before it left its memory."""
    return window.ne[1] + (roots[window.memory].whole.span - window.offset - window.span) // window.nb[1]


def widen_tables(trace: Trace, results: set[int]) -> None:
    """`get_rows` of a result that only we hold, as when llama.cpp picks a prompt's last token, sees spare rows."""
    for position, step in enumerate(trace.steps):
        if step.op == "GET_ROWS":
            table, indices = step.reads
            is_ours = trace.roots[table.memory].is_made_here and table.memory not in results
            if is_ours and table.is_dense and table.ne[1] > 1 and table.ne[2:] == (1, 1):
                wide = table.with_axis(1, -(-table.ne[1] // _ROWS_OF_A_TABLE) * _ROWS_OF_A_TABLE)
                trace.steps[position] = step._replace(sources=(wide, indices))


def drop_dead_steps(trace: Trace, results: set[int]) -> None:
    live, kept = set(results), []
    for step in reversed(trace.steps):
        if step.result.memory in live or not trace.roots[step.result.memory].is_made_here:
            live.update(window.memory for window in step.reads)
            kept.append(step)
    trace.steps = kept[::-1]
