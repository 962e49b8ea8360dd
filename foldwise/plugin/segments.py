"""Cuts a graph into segments, which are compiled one by one.

A segment says nothing of where its tensors are, so the layers of a model are one segment. No two of its arguments
overlap if either is written, so its kernels may run in any order that their data allows.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from foldwise.frontends.ggml.cgraph.steps import Root, Step, Window

Role = Literal["weight", "input", "state", "output", "local"]


class Memory(NamedTuple):
    role: Role
    type: str
    nbytes: int


class Segment(NamedTuple):
    steps: tuple[Step, ...]
    memories: tuple[Memory, ...]


class Occurrence(NamedTuple):
    """A segment in its graph."""

    segment: Segment
    places: tuple[tuple[int, int], ...]
    """For each of its memories, the graph's memory that holds it, and the offset in that."""


def segments_of(steps: Sequence[Step], roots: Sequence[Root], results: Collection[int]) -> list[Occurrence]:
    """`results` are the memories that are read once the graph has run."""
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for memory in {window.memory for window in step.reads}:
            readers[memory].append(position)
    last_uses = {window.memory: position for position, step in enumerate(steps) for window in step.windows}
    weights = {memory for memory, root in enumerate(roots) if root.is_weight}
    weights -= {step.result.memory for step in steps}

    occurrences, made = [], set[int]()
    for start, stop in _cuts(steps, roots, readers):
        own = {step.result.memory for step in steps[start:stop] if roots[step.result.memory].is_made_here} - made
        kept = {memory for memory in own if memory in results or last_uses[memory] >= stop}
        occurrences.append(_occurrence(steps[start:stop], own, kept, weights))
        made |= own
    return occurrences


def _cuts(steps: Sequence[Step], roots: Sequence[Root], readers: dict[int, list[int]]) -> Iterator[tuple[int, int]]:
    start, made = 0, set[int]()
    own: set[int] = set()
    seen: dict[int, set[tuple[int, int]]] = defaultdict(set)
    written: set[int] = set()

    def conflicts(window: Window, is_write: bool) -> bool:
        """Within a segment, an outside memory that is written is one argument. A cache is also written just once."""
        if window.memory in own or not (is_write or window.memory in written):
            return False
        is_reusable = roots[window.memory].is_made_here
        return bool(seen[window.memory] - ({(window.offset, window.span)} if is_reusable else set()))

    def ends_a_layer(position: int) -> bool:
        """A sum that several steps read is stored anyway, so a cut there costs no fusion."""
        result = steps[position].result.memory
        if steps[position].op != "ADD" or sum(reader > position for reader in readers[result]) < 2:
            return False
        return not any(reader > position for memory in own - {result} for reader in readers[memory])

    for position, step in enumerate(steps):
        picks_own_rows = step.op == "GET_ROWS" and step.reads[0].memory in own
        is_hazard = conflicts(step.result, True) or any(conflicts(window, False) for window in step.reads)
        if position > start and (picks_own_rows or is_hazard or ends_a_layer(position - 1)):
            yield start, position
            start, own, seen, written = position, set(), defaultdict(set), set()
        if roots[step.result.memory].is_made_here and step.result.memory not in made:
            own.add(step.result.memory)
            made.add(step.result.memory)
        written.add(step.result.memory)
        for window in step.windows:
            seen[window.memory].add((window.offset, window.span))
    if steps:
        yield start, len(steps)


def _occurrence(steps: Sequence[Step], own: set[int], kept: set[int], weights: set[int]) -> Occurrence:
    written = {step.result.memory for step in steps}
    numbers: dict[tuple[int, ...], int] = {}
    memories: list[Memory] = []
    places: list[tuple[int, int]] = []

    def renumbered(window: Window, overwrites: bool = False) -> Window:
        memory, is_own = window.memory, window.memory in own
        key = (memory,) if is_own else (memory, window.offset, window.span)
        if key not in numbers:
            role: Role = "weight" if memory in weights else "input"
            if is_own:
                role = "output" if memory in kept else "local"
            elif memory in written:
                role = "output" if overwrites and window.is_dense else "state"
            numbers[key] = len(memories)
            memories.append(Memory(role, window.type, window.span))
            places.append((memory, window.offset))
        return Window(numbers[key], window.type, window.ne, window.nb, window.offset if is_own else 0)

    canonical = []
    for step in steps:
        sources = tuple(source and renumbered(source) for source in step.sources)
        canonical.append(Step(step.op, step.params, sources, renumbered(step.result, step.op != "SET_ROWS")))
    return Occurrence(Segment(tuple(canonical), tuple(memories)), tuple(places))
