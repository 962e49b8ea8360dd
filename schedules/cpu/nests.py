"""The rule that always applies: any store as a vectorised, parallel nest of loops.

Loops on which a reduction depends go outside, so that a softmax or a norm finds each row's statistics once and
then writes the row while it is still in cache.
"""

import math
from collections.abc import Sequence

from foldwise.compiler.codegen.terms import Term, least
from foldwise.compiler.ir.index import Loop
from foldwise.compiler.kernels.stores import Store, outermost_reductions, refine
from foldwise.schedules.cpu.plan import ALONE, CpuPlan, Team
from foldwise.schedules.cpu.transposes import LARGEST_TILE, RegisterTransposition
from foldwise.schedules.cpu.vectors import VectorScope, cost, cost_per_element

_MOST_REDUCED_VECTORS = 8


def write_kernel(plan: CpuPlan) -> None:
    nest_phase(plan, [plan.kernel.loop], plan.kernel.store)


def nest_phase(plan: CpuPlan, loops: Sequence[Loop], store: Store) -> None:
    with plan.phase(workers_for(plan, loops, store)) as (scope, team):
        emit_nest(scope, loops, store, team)


def workers_for(plan: CpuPlan, loops: Sequence[Loop], store: Store) -> int:
    work = cost(store.value, None, 1) + math.prod(loop.extent for loop in loops)
    return plan.workers_for(work / plan.isa.lanes)


def emit_nest(scope: VectorScope, loops: Sequence[Loop], store: Store, team: Team = ALONE) -> None:
    """The iterations must be independent, and harmless to repeat: a last vector overlaps the one before it."""
    loops, store = refine(loops, store)
    if transposition := RegisterTransposition.find(loops, store, min(scope.isa.lanes, LARGEST_TILE)):
        transposition.emit(scope, team)
        return

    lane = _choose_lane(loops, store, scope.isa.lanes)
    reductions = outermost_reductions(store.value)
    ordered = sorted(loops, key=lambda loop: loop == lane)
    rows = [loop for loop in ordered if not reductions or any(loop in each.loops for each in reductions)]
    along_rows = [loop for loop in ordered if loop not in rows]
    widths = dict.fromkeys(loops, 1)
    if lane:
        other_jobs = math.prod(loop.extent for loop in rows if loop != lane)
        most = _MOST_REDUCED_VECTORS if reductions and lane in rows else 2
        widths[lane] = _width(lane, scope.isa.lanes, most, jobs=-(-team.size // other_jobs) if lane in rows else 1)

    def counts(loops: list[Loop]) -> list[int]:
        return [-(-loop.extent // widths[loop]) for loop in loops]

    def enter(scope: VectorScope, loops: list[Loop], counters: list[Term]) -> VectorScope:
        for loop, counter in zip(loops, counters, strict=True):
            first = counter * widths[loop]
            overhangs = loop.extent % widths[loop]
            scope = scope.across(loop, least(first, loop.extent - widths[loop]) if overhangs else first, widths[loop])
        return scope.nested()

    with team.loops(scope.function, counts(rows)) as counters:
        row = enter(scope, rows, counters)
        row.hoist_reductions(store.value, along_rows)
        with ALONE.loops(scope.function, counts(along_rows)) as counters:
            enter(row, along_rows, counters).store(store)


def _choose_lane(loops: Sequence[Loop], store: Store, lanes: int) -> Loop | None:
    stores = math.prod(loop.extent for loop in loops)

    def total(lane: Loop | None) -> float:
        is_scattered = lane and store.position.stride(lane) != 1
        return cost(store.value, lane, lanes) + stores * (2 if is_scattered else cost_per_element(None, lane, lanes))

    return min([*reversed(loops), None], key=total)


def _width(lane: Loop, lanes: int, most_vectors: int, jobs: int) -> int:
    """The most lanes that repeat little work in the last vector, and still leave `jobs` iterations."""
    if lane.extent < lanes:
        return lane.extent
    widths = [lanes * count for count in range(most_vectors, 0, -1) if lanes * count * jobs <= lane.extent]
    return next((width for width in widths if -lane.extent % width < max(lanes, lane.extent // 16)), lanes)
