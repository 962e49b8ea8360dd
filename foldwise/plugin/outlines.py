"""What stays the same from one token or prompt to the next, so that it needs no new code and no new plan."""

import struct
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from foldwise.frontends.ggml.cgraph.reading import Trace
from foldwise.frontends.ggml.cgraph.steps import Root, Step, Window
from foldwise.frontends.ggml.leaves import row_size
from foldwise.schedules.cpu import FEWEST_STREAMED_KEYS

_KEY_COUNTS = tuple(4**power for power in range(6, 16))
_ROWS_OF_A_TABLE = 1024


class Mask(NamedTuple):
    """Before the graph runs, `wide` becomes a copy of a narrower mask, with -inf for the keys that were added."""

    wide: Window
    memory: int
    offset: int
    row_bytes: int
    """The number of the variable that holds them."""


class Outline:
    """A trace, less the numbers that change with each token. A negative offset `~n` stands for `variables[n]`."""

    def __init__(self, trace: Trace, results: set[int], *, widens_attention: bool) -> None:
        self.steps, self.roots, self.results = list(trace.steps), list(trace.roots), results
        self.masks: list[Mask] = []
        self.variables: list[int] = []
        if widens_attention:
            self.steps = self._live_steps()  # a mask is widened only for attention that runs
            self._widen_attention()
        self.steps = [self._with_variable_offset(self._with_spare_rows(step)) for step in self._live_steps()]

    @property
    def key(self) -> Hashable:
        """Outlines with equal keys can share a plan."""
        homes = [(root.address, root.buffer, root.is_weight, root.is_made_here) for root in self.roots]
        return tuple(self.steps), tuple(self.masks), tuple(homes), frozenset(self.results)

    def _variable(self, value: int) -> int:
        self.variables.append(value)
        return len(self.variables) - 1

    def _widen_attention(self) -> None:
        """Attention over a growing cache has a fixed count of keys. Its kernel stops at the last that is not masked."""
        steps, roots = self.steps, self.roots
        for narrow, positions in self._users_of_masks().items():
            room = min(_room(window, roots) for position in positions for window in steps[position].reads[1:3])
            count = min(room, next(count for count in _KEY_COUNTS if count >= narrow.ne[0]))
            if count >= FEWEST_STREAMED_KEYS:
                wide = narrow._replace(memory=len(roots), offset=0).with_axis(0, count).densely()
                roots.append(Root(wide, "", 0, 0, 0, is_weight=False, is_made_here=False))
                size = self._variable(row_size(narrow.type, narrow.ne[0]))
                self.masks.append(Mask(wide, narrow.memory, narrow.offset, size))
                for position in positions:
                    queries, *cache, _ = steps[position].reads
                    sources = (queries, *(each.with_axis(1, count) for each in cache), wide)
                    steps[position] = steps[position]._replace(sources=sources)

    def _users_of_masks(self) -> dict[Window, list[int]]:
        written = {step.result.memory for step in self.steps}
        caches = {memory for memory in written if not self.roots[memory].is_made_here}
        casts = {step.result: step.reads[0] for step in self.steps if _is_cast(step, self.roots)}
        users: dict[Window, list[int]] = {}
        for position, step in enumerate(self.steps):
            if _is_plain_attention(step):
                queries, keys, values, mask = step.reads
                mask = casts.get(mask, mask)  # whisper.cpp makes its mask in f32
                is_matrix = mask.type in ("f16", "f32") and mask.ne[2:] == (1, 1) and mask.is_dense
                if is_matrix and mask.memory not in written and {keys.memory, values.memory} <= caches:
                    users.setdefault(mask.with_axis(1, queries.ne[1]), []).append(position)
        return users

    def _live_steps(self) -> list[Step]:
        live, kept = set(self.results), []
        for step in reversed(self.steps):
            if step.result.memory in live or not self.roots[step.result.memory].is_made_here:
                live.update(window.memory for window in step.reads)
                kept.append(step)
        return kept[::-1]

    def _with_spare_rows(self, step: Step) -> Step:
        """`get_rows` of a result that only we hold, as when llama.cpp picks a prompt's last token, sees more rows."""
        if step.op != "GET_ROWS":
            return step
        table, indices = step.reads
        is_ours = self.roots[table.memory].is_made_here and table.memory not in self.results
        if not (is_ours and table.is_dense and table.ne[1] > 1 and table.ne[2:] == (1, 1)):
            return step
        rows = -(-table.ne[1] // _ROWS_OF_A_TABLE) * _ROWS_OF_A_TABLE
        return step._replace(sources=(table.with_axis(1, rows), indices))

    def _with_variable_offset(self, step: Step) -> Step:
        """whisper.cpp writes each token to its cache through a view that starts a row further on."""
        if step.op != "CPY" or self.roots[step.result.memory].is_made_here:
            return step
        return step._replace(result=step.result._replace(offset=~self._variable(step.result.offset)))


def _is_cast(step: Step, roots: Sequence[Root]) -> bool:
    return step.op == "CPY" and step.reads[0].ne == step.result.ne and roots[step.result.memory].is_made_here


def _is_plain_attention(step: Step) -> bool:
    """With a mask but no sinks, ALiBi or soft cap, on floats."""
    if step.op != "FLASH_ATTN_EXT" or len(step.sources) != 4:
        return False
    are_floats = all(each.type in ("f16", "bf16", "f32") and each.nb[1] for each in step.reads[1:3])
    return are_floats and struct.unpack_from("=ff", step.params, 4) == (0, 0)


def _room(window: Window, roots: Sequence[Root]) -> int:
    """The rows that a view could have before it left its memory."""
    return window.ne[1] + (roots[window.memory].whole.span - window.offset - window.span) // window.nb[1]
