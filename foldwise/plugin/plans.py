"""A whole graph as one table of launches, bound to the program's memory.

ggml lets a result overwrite tensors that are dead in its own node order, which fusion does not keep. So tensors that
only this graph reads live in our arena, and a result that overlaps an operand of its segment is copied there last.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from foldwise.compiler.ir import Array
from foldwise.compiler.kernels.memory import Block, aligned, assign_offsets
from foldwise.compiler.runtime.cpu import Record, Table
from foldwise.frontends.ggml.cgraph.reading import Trace
from foldwise.frontends.ggml.types import dtype_of
from foldwise.plugin.catalogue import Catalogue, Loaded
from foldwise.plugin.segments import Occurrence, segments_of
from foldwise.plugin.weights import Request, Weights
from foldwise.plugin.widening import Mask, drop_dead_steps, widen_attention, widen_tables

ABSOLUTE, ARENA = 0, 1
"""The bases that a plan's places count from."""

Place = tuple[int, int]


@dataclass(frozen=True)
class Plan:
    table: Table
    arena_bytes: int
    constants: Sequence[Array]
    """What the table points into."""


def plan_of(trace: Trace, catalogue: Catalogue, weights: Weights) -> Plan:
    """`trace` is used up."""
    results = {window.memory for _, window in trace.results}
    masks = widen_attention(trace) if catalogue.backend.precision != "exact" else []
    widen_tables(trace, results)
    drop_dead_steps(trace, results)
    return _Linker(trace, results, masks, catalogue).link(weights)


class _Linker:
    def __init__(self, trace: Trace, results: set[int], masks: Sequence[Mask], catalogue: Catalogue) -> None:
        self._roots, self._results, self._masks, self._catalogue = trace.roots, results, masks, catalogue
        self._occurrences = segments_of(trace.steps, trace.roots, results)
        has_weights = any(root.is_weight for root in trace.roots)
        takes_tokens = has_weights and any(step.op in ("GET_ROWS", "SET_ROWS") for step in trace.steps)
        self._chunks = catalogue.load([each.segment for each in self._occurrences], rows_vary=takes_tokens)
        self._constants: list[Array] = []
        self._blocks = self._arena_blocks()
        self._scratch = assign_offsets(list(self._blocks.values()))

    def link(self, weights: Weights) -> Plan:
        runs = [(each, chunk) for each, chunks in zip(self._occurrences, self._chunks, strict=True) for chunk in chunks]
        self._constants += weights.fetch(
            [request for each, chunk in runs for request in self._requests(each, chunk.routine)]
        )
        addresses = iter([array.ctypes.data for array in self._constants])
        records = [record for mask in self._masks for record in self._widen(mask)]
        last_writes = {memory: number for number, each in enumerate(self._occurrences) for memory in _written(each)}
        for number, (occurrence, chunks) in enumerate(zip(self._occurrences, self._chunks, strict=True)):
            for chunk in chunks:
                places = [
                    self._place(*place, shift) for place, shift in zip(occurrence.places, chunk.shifts, strict=True)
                ]
                records += self._launches(chunk.routine, places, addresses)
            for memory in _written(occurrence):
                if memory in self._blocks and memory in self._results and last_writes[memory] == number:
                    root = self._roots[memory]
                    records.append(self._copy((ABSOLUTE, root.address), self._place(memory), root.whole.span))
        scratch = max((chunk.routine.arena_bytes for _, chunk in runs), default=0)
        return Plan(Table(self._catalogue.runner, records), self._scratch + scratch, self._constants)

    def _arena_blocks(self) -> dict[int, Block]:
        blocks = {mask.wide.memory: Block(0, 0, 0) for mask in self._masks}
        seen: set[int] = set()
        for number, occurrence in enumerate(self._occurrences):
            for (memory, offset), each in zip(occurrence.places, occurrence.segment.memories, strict=True):
                is_new = each.role == "output" and self._roots[memory].is_made_here and memory not in seen
                if is_new and (memory not in self._results or self._overlaps_an_operand(memory, occurrence)):
                    blocks[memory] = Block(0, number, number)
                if block := blocks.get(memory):
                    block.size, block.last_step = max(block.size, aligned(offset + each.nbytes)), number
                seen.add(memory)
        return blocks

    def _overlaps_an_operand(self, memory: int, occurrence: Occurrence) -> bool:
        start = self._roots[memory].address
        stop = start + self._roots[memory].whole.span
        for (other, offset), each in zip(occurrence.places, occurrence.segment.memories, strict=True):
            first = self._roots[other].address + offset
            if other != memory and each.role != "local" and first < stop and start < first + each.nbytes:
                return True
        return False

    def _place(self, memory: int, offset: int = 0, shift: int = 0) -> Place:
        if block := self._blocks.get(memory):
            return ARENA, block.offset + offset + shift
        return ABSOLUTE, self._roots[memory].address + offset + shift

    def _requests(self, occurrence: Occurrence, routine: Loaded) -> Iterator[Request]:
        for need in routine.needs.values():
            if need.memory is None:
                yield Request(need, 0, 0)
            elif need.form is not None:
                memory, offset = occurrence.places[need.memory]
                yield Request(need, self._roots[memory].buffer, self._roots[memory].address + offset)

    def _launches(self, routine: Loaded, places: Sequence[Place], packed: Iterator[int]) -> Iterator[Record]:
        """`packed` has the address that answers each of `_requests`, in turn."""
        weights = {
            offset: places[need.memory] if need.form is None and need.memory is not None else (ABSOLUTE, next(packed))
            for offset, need in routine.needs.items()
        }
        for function, workers, arguments in routine.launches:
            yield Record(
                function,
                workers,
                [
                    (ARENA, self._scratch + at)
                    if region == "arena"
                    else weights[at]
                    if region == "weights"
                    else places[at]
                    for region, at in arguments
                ],
            )

    def _widen(self, mask: Mask) -> Iterator[Record]:
        narrow, wide = mask
        dtype = dtype_of(wide.type)
        kept, whole = (window.ne[0] * dtype.itemsize for window in mask)
        masked = np.full(wide.ne[0], -np.inf, dtype.numpy)
        self._constants.append(masked)
        for i2, i3 in itertools.product(*map(range, wide.ne[2:])):
            source, target = (self._place(w.memory, w.offset, i2 * w.nb[2] + i3 * w.nb[3]) for w in mask)
            yield self._copy(target, source, kept, wide.ne[1], (whole, narrow.nb[1]))
            rest = target[0], target[1] + kept
            yield self._copy(rest, (ABSOLUTE, masked.ctypes.data), whole - kept, wide.ne[1], (whole, 0))

    def _copy(
        self, target: Place, source: Place, size: int, rows: int = 1, pitches: tuple[int, int] = (0, 0)
    ) -> Record:
        numbers = [(ABSOLUTE, number) for number in (*pitches, size, rows)]
        return Record(self._catalogue.copy, 1, [target, source, *numbers])


def _written(occurrence: Occurrence) -> list[int]:
    memories = zip(occurrence.places, occurrence.segment.memories, strict=True)
    return [memory for (memory, _), each in memories if each.role in ("output", "state")]
