"""The `plan-memory` pass: every tensor and workspace gets a place, and those never alive together share one."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from foldwise.compiler.errors import Error
from foldwise.compiler.ir import Array, Node, Shape
from foldwise.compiler.ir.limits import check_stored
from foldwise.compiler.ir.sizes import Bindings, hint, is_open, provably, substitute
from foldwise.compiler.kernels.expressions import size_buffer
from foldwise.compiler.kernels.in_place import overwritten
from foldwise.compiler.kernels.kernel import Program, Rounds

ALIGNMENT = 64
_MOST_COMPARISONS = 2e7  # of two blocks at a step: a second or two
_FEW_ALIVE = 16
_LARGE = 2**16


class Place(NamedTuple):
    """A byte offset in the arena, or the number of a weight or of an array of the signature."""

    region: Literal["arena", "weights", "input", "state", "output", "slot", "size"]
    at: int

    def __str__(self) -> str:
        return f"{self.region}+{self.at}" if self.region == "arena" else f"{self.region} {self.at}"


@dataclass(frozen=True)
class MemoryPlan:
    arena_bytes: int
    places: list[dict[str, Place]]
    """For each step, the place of each of its buffers but the constant ones."""
    slots: list[Shape]
    """Blocks of open size follow the others, in slots. Each slot is as large as the largest of these at the call."""
    counters: dict[Rounds, int]
    """Where in the arena each loop's counter is."""


@dataclass(eq=False)
class Block:
    """Memory that is in use from one step to another."""

    size: int
    first_step: int
    last_step: int
    offset: int = 0


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(size: int) -> Array:
    """Aligned zeros."""
    try:
        memory = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise Error(f"the model needs {size / 2**30:.1f} GiB in one piece, which this machine cannot give") from None
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def plan_memory(program: Program, workspaces: Sequence[Mapping[str, int]]) -> MemoryPlan:
    homes: dict[Node, Place | Block] = {**_signature_places(program)}
    blocks: list[Block] = []
    needs: list[dict[str, Place | Block]] = []
    repeated: defaultdict[Rounds, dict[int, list[Place | Block]]] = defaultdict(dict)
    symbols = program.graph.signature.symbols

    def new_block(size: int, step: int) -> Block:
        blocks.append(Block(aligned(size), step, step))
        return blocks[-1]

    for number, (step, workspace) in enumerate(zip(program.steps, workspaces, strict=True)):
        if step.kernel.in_place:
            homes[step.root] = homes[overwritten(step)]
        elif step.root not in homes:
            homes[step.root] = new_block(step.root.type.nbytes, number)
        need = {buffer.name: homes[node] for buffer, node in step.arguments.items() if not buffer.is_constant}
        need[step.kernel.result.name] = homes[step.root]
        for home in need.values():
            if isinstance(home, Block):
                home.last_step = number
        counted = {rounds.number: homes[rounds.counter] for rounds in step.within}
        for rounds in step.within:
            repeated[rounds][number] = [*need.values(), homes[rounds.counter]]
        for position, symbol in enumerate(step.kernel.symbols):
            need[size_buffer(position).name] = counted.get(symbol) or Place("size", symbols.index(symbol))
        needs.append(need | {name: new_block(size, number) for name, size in workspace.items()})

    for used in repeated.values():
        _keep_through_loop(itertools.chain(*used.values()), min(used), max(used))
    if program.findings and isinstance(findings := homes[program.findings], Block):
        findings.last_step = len(program.steps) - 1
    arena_bytes = assign_offsets([block for block in blocks if not is_open(block.size)])
    check_stored("the arena", arena_bytes)
    slots = _assign_slots([block for block in blocks if is_open(block.size)])
    places = [{name: _place(home) for name, home in need.items()} for need in needs]
    return MemoryPlan(arena_bytes, places, slots, {rounds: _place(homes[rounds.counter]).at for rounds in repeated})


def _keep_through_loop(used: Iterable[Place | Block], first: int, last: int) -> None:
    """What a loop shares with the steps around it must outlast each round."""
    for block in used:
        if isinstance(block, Block) and not first <= block.first_step <= block.last_step <= last:
            block.first_step, block.last_step = min(block.first_step, first), max(block.last_step, last)


def slot_offsets(start: int, slots: Sequence[Shape], sizes: Bindings) -> list[int]:
    """Where in the arena each slot starts, and then where the last ends."""
    values = {size: substitute(size, sizes) for size in set(itertools.chain(*slots))}
    return list(itertools.accumulate((max(0, *map(values.__getitem__, slot)) for slot in slots), initial=start))


def _assign_slots(blocks: list[Block]) -> list[Shape]:
    """A block's offset becomes the number of its slot. It prefers one that is surely large enough."""
    busy: list[int] = []  # a bit for each step
    slots: list[Shape] = []
    for block in sorted(blocks, key=lambda block: -hint(block.size)):
        life = (2 << block.last_step) - (1 << block.first_step)
        free = [number for number, steps in enumerate(busy) if not steps & life]
        roomy = next((n for n in free if any(provably(size >= block.size) for size in slots[n])), None)
        block.offset = next(iter(free), len(slots)) if roomy is None else roomy
        if not free:
            busy, slots = [*busy, 0], [*slots, ()]
        busy[block.offset] |= life
        slots[block.offset] += (block.size,) * (roomy is None)
    return slots


def _signature_places(program: Program) -> dict[Node, Place]:
    graph = program.graph
    places = {node: Place("input", number) for number, node in enumerate(graph.inputs.values())}
    for number, state in enumerate(graph.states.values()):
        places[state] = places[program.updates.get(state, state)] = Place("state", number)
    for number, name in enumerate(graph.outputs):
        if name in program.outputs:
            places[program.outputs[name]] = Place("output", number)
    for step in reversed(program.steps):  # a chain of scatters that ends in an output runs there
        if step.kernel.in_place and step.root in places:
            places.setdefault(overwritten(step), places[step.root])
    return places


def _place(home: Place | Block) -> Place:
    return Place("slot" if is_open(home.size) else "arena", home.offset) if isinstance(home, Block) else home


def assign_offsets(blocks: list[Block]) -> int:
    """Gives the bytes that they need in all."""
    if not _is_crowded(blocks):
        _fit_largest_first(blocks)
        return _end_of(blocks)
    large, small = ([block for block in blocks if (block.size >= _LARGE) == each] for each in (True, False))
    (_reuse_equal_sizes if _is_crowded(large) else _fit_largest_first)(large)
    _reuse_equal_sizes(small, _end_of(large))
    return _end_of(blocks)


def _end_of(blocks: list[Block]) -> int:
    return max((block.offset + block.size for block in blocks), default=0)


def _is_crowded(blocks: list[Block]) -> bool:
    lives = np.zeros(max((block.last_step for block in blocks), default=0) + 2)
    for block in blocks:
        lives[block.first_step] += 1
        lives[block.last_step + 1] -= 1
    return bool((lives.cumsum() ** 2).sum() > _MOST_COMPARISONS + _FEW_ALIVE**2 * len(lives))


def _reuse_equal_sizes(blocks: list[Block], top: int = 0) -> None:
    """In linear time, however many are alive at once."""
    ends: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for block in sorted(blocks, key=lambda block: block.first_step):
        same_size = ends[block.size]
        if same_size and same_size[0][0] < block.first_step:
            _, block.offset = heapq.heappop(same_size)
        else:
            block.offset, top = top, top + block.size
        heapq.heappush(same_size, (block.last_step, block.offset))


def _fit_largest_first(blocks: list[Block]) -> None:
    """Each at the lowest offset that is free for all of its life."""
    alive: dict[int, list[Block]] = {}
    for block in sorted(blocks, key=lambda block: -block.size):
        life = range(block.first_step, block.last_step + 1)
        for other in sorted({other for step in life for other in alive.get(step, ())}, key=lambda other: other.offset):
            if block.offset + block.size <= other.offset:
                break
            block.offset = max(block.offset, other.offset + other.size)
        for step in life:
            alive.setdefault(step, []).append(block)
