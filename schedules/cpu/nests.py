"""The rule that always applies: any store as a vectorised, parallel nest of loops.

Loops on which a reduction depends go outside, so that a softmax or a norm finds each row's statistics once and
then writes the row while it is still in cache.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from foldwise.compiler.codegen.terms import Term
from foldwise.compiler.ir.index import Index, Loop
from foldwise.compiler.ir.sizes import hint, is_open, limits, smaller
from foldwise.compiler.kernels.expressions import Expr, Guarded, Load, Reduction, load
from foldwise.compiler.kernels.stores import Store, outermost_reductions, refine
from foldwise.schedules.cpu.plan import ALONE, CpuPlan, Team
from foldwise.schedules.cpu.transposes import find_transposition
from foldwise.schedules.cpu.vectors import VectorScope, cost, cost_per_element

_MOST_VECTORS = 4  # at a time, to hide the latency of a polynomial
_MOST_REDUCED_VECTORS = 8
_MOST_STRETCHES = 8
_LEAST_USES_OF_A_COPY = 64
_OPEN_LOOP_IN_VECTORS = 32


def write_kernel(plan: CpuPlan) -> None:
    store = plan.kernel.store
    value = store.value.transform(partial(_spread_out, plan, max((hint(x.size) for x in plan.kernel.reads), default=0)))
    nest_phase(plan, [plan.kernel.loop], replace(store, value=value))


def _spread_out(plan: CpuPlan, largest: int, expr: Expr) -> Expr:
    """A small operand that changes every few elements would cut vectors short, as a group's mean does with channels
    last. A copy with each value repeated does not."""
    if not isinstance(expr, Load) or is_open(expr.buffer.size):
        return expr
    loop, size = plan.kernel.loop, expr.buffer.size
    for digit, weight in expr.index.terms:
        run = digit.stride
        if (digit.source, weight) != (loop, 1) or is_open(run) or not 1 < run < _MOST_VECTORS * plan.isa.lanes:
            continue
        if run * size * _LEAST_USES_OF_A_COPY <= largest and expr.dtype is expr.dtype.arithmetic:
            copy, place = plan.workspace(expr.dtype, run * size), Loop("place", run * size)
            nest_phase(plan, [place], Store(copy, place.index, load(expr.buffer, place.index // run)))
            return load(copy, expr.index * run + loop.index % run)
    return expr


def nest_phase(plan: CpuPlan, loops: Sequence[Loop], store: Store) -> None:
    with plan.phase(workers_for(plan, loops, store)) as (scope, team):
        emit_nest(scope, loops, store, team)


def workers_for(plan: CpuPlan, loops: Sequence[Loop], store: Store) -> int:
    work = cost(store.value, None, 1) + _iterations(loops)
    return plan.workers_for(work / plan.isa.lanes)


def emit_nest(scope: VectorScope, loops: Sequence[Loop], store: Store, team: Team = ALONE) -> None:
    """The iterations must be independent, and harmless to repeat: a last vector overlaps the one before it."""
    loops, store = refine(loops, store)
    if transposition := find_transposition(loops, store, scope.isa.lanes):
        shortest = smaller(transposition.read.extent, transposition.written.extent)
        for fills_a_tile in scope.function.cases(shortest - transposition.tile):
            if fills_a_tile:
                transposition.emit(scope.nested(), team)
            else:
                _emit_rows(scope.nested(), loops, None, store, team)
        return

    lane = _choose_lane(loops, store, scope.isa.lanes)
    reductions = outermost_reductions(store.value)
    stretches = _stretches(lane, store.value, scope.isa.lanes) if lane else []
    others = [loop for loop in loops if loop != lane]
    is_cut = len(stretches) > 1 and all(set(loops) <= each.loops for each in reductions)
    if not (lane and is_cut and _iterations(others) >= team.size):
        _emit_rows(scope, others, lane, store, team)
        return
    with team.loops(scope.function, [loop.extent for loop in others]) as counters:
        for loop, counter in zip(others, counters, strict=True):
            scope = scope.at(loop, counter)
        for stretch in stretches:
            part = Loop(f"{lane.name}_part", len(stretch))
            _emit_rows(scope, [], part, store.substitute({lane: part.index + stretch.start}), ALONE)


def _emit_rows(scope: VectorScope, others: list[Loop], lane: Loop | None, store: Store, team: Team) -> None:
    reductions, loops = outermost_reductions(store.value), [*others, lane] if lane else others
    rows = [loop for loop in loops if not reductions or any(loop in each.loops for each in reductions)]
    along_rows = [loop for loop in loops if loop not in rows]
    width = 1
    if lane:
        other_jobs = _iterations([loop for loop in rows if loop != lane])
        most = _MOST_REDUCED_VECTORS if reductions and lane in rows else _MOST_VECTORS
        width = _width(lane, scope.isa.lanes, most, jobs=-(-team.size // other_jobs) if lane in rows else 1)
    for fills_a_vector in scope.function.cases(lane.extent - width if lane else 0):
        widths = {loop: width if fills_a_vector and loop == lane else 1 for loop in loops}
        _emit_loops(scope.nested(), rows, along_rows, widths, store, team)


def _emit_loops(
    scope: VectorScope, rows: list[Loop], along_rows: list[Loop], widths: dict[Loop, int], store: Store, team: Team
) -> None:
    def counts(loops: list[Loop]) -> list[int]:
        return [-(-loop.extent // widths[loop]) for loop in loops]

    def enter(scope: VectorScope, loops: list[Loop], counters: list[Term]) -> VectorScope:
        for loop, counter in zip(loops, counters, strict=True):
            scope = scope.at_vector(loop, counter, widths[loop])
        return scope.nested()

    with team.loops(scope.function, counts(rows)) as counters:
        row = enter(scope, rows, counters)
        row.hoist_reductions(store.value, along_rows)
        with ALONE.loops(scope.function, counts(along_rows)) as counters:
            enter(row, along_rows, counters).store(store)


def _choose_lane(loops: Sequence[Loop], store: Store, lanes: int) -> Loop | None:
    stores = _iterations(loops)

    def total(lane: Loop | None) -> float:
        is_scattered = lane and store.position.stride(lane) != 1
        return cost(store.value, lane, lanes) + stores * (2 if is_scattered else cost_per_element(None, lane, lanes))

    return min([*reversed(loops), None], key=total)


def _width(lane: Loop, lanes: int, most_vectors: int, jobs: int) -> int:
    """The most lanes that repeat little work in the last vector, and still leave `jobs` iterations.

    It is a power of two, since LLVM takes the other long vectors apart lane by lane.
    """
    if is_open(lane.extent):  # a loop that turns out to be shorter goes one by one
        surely = max(limits(lane.extent)[0], hint(lane.extent) // _OPEN_LOOP_IN_VECTORS)
        return next((lanes * n for n in (8, 4, 2) if n <= most_vectors and lanes * n * jobs <= surely), lanes)
    if lane.extent < lanes:
        return lane.extent
    widths = [lanes * count for count in (8, 4, 2) if count <= most_vectors and lanes * count * jobs <= lane.extent]
    return next((width for width in widths if -lane.extent % width < max(lanes, lane.extent // 16)), lanes)


def _stretches(lane: Loop, value: Expr, lanes: int) -> list[range]:
    """Cuts `lane` where guards stop or start to hold, so that most vectors need no mask and the rest a constant one."""
    if is_open(lane.extent):
        return []
    cuts = {0, lane.extent}
    reduced = {loop for expr in value.walk() if isinstance(expr, Reduction) for loop in expr.over}
    for guard in value.walk():
        if isinstance(guard, Guarded) and set(guard.index.loops) - reduced == {lane}:
            stride, (low, high) = guard.index.stride(lane), guard.index.substitute({lane: Index()}).bounds
            if stride is not None and not is_open(stride, low, high, guard.extent) and stride > 0:
                first, last = -(low // stride), (guard.extent - 1 - high) // stride + 1
                if low < high:  # a window, whose edges get a whole vector each
                    first, last = first and max(first, lanes), min(last, lane.extent - lanes * (last < lane.extent))
                cuts |= {cut for cut in (first, last) if 0 < cut < lane.extent}
    stretches = list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))
    return stretches if len(stretches) <= _MOST_STRETCHES and lane.extent > lanes else [range(lane.extent)]


def _iterations(loops: Sequence[Loop]) -> int:
    return math.prod(hint(loop.extent) for loop in loops)
