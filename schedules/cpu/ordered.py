"""Ops that go along an axis in order: workers share the lines, and a vector spans neighbouring ones where it can."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from foldwise.compiler.codegen.ordered import Lines, emit_scan, emit_scatter, scatter_base
from foldwise.compiler.codegen.selecting import emit_suppress, emit_top_k, heap_words, kept_floats
from foldwise.compiler.codegen.sorting import emit_argsort, emit_partition
from foldwise.compiler.codegen.terms import i64
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.sizes import common_factor, hint
from foldwise.schedules.cpu.nests import nest_phase
from foldwise.schedules.cpu.plan import CpuPlan, Team
from foldwise.schedules.cpu.vectors import VectorScope


def write_scan(plan: CpuPlan) -> None:
    lines = Lines.of(plan.kernel)
    lanes = common_factor(lines.after.extent, 4 * plan.isa.lanes)
    with _each_line(plan, lines, lanes, cycles=4 * hint(plan.kernel.loop.extent) / lanes) as (scope, _):
        emit_scan(scope, lines, lanes)


def write_scatter(plan: CpuPlan) -> None:
    lines, updates = Lines.of(plan.kernel), plan.kernel.operands[2]
    if not plan.kernel.in_place:
        nest_phase(plan, [plan.kernel.loop], scatter_base(lines))
    moves_whole_slices = lines.after not in lines.element(1, lines.along(1)).loops
    lanes = common_factor(lines.after.extent, 2 * plan.isa.lanes) if moves_whole_slices else 1
    with _each_line(plan, lines, lanes, cycles=2 * hint(updates.loop.extent) / lanes) as (scope, _):
        emit_scatter(scope, lines)


def write_argsort(plan: CpuPlan) -> None:
    lines = Lines.of(plan.kernel)
    count = lines.along(0).extent
    cycles = 10 * hint(plan.kernel.loop.extent) * hint(count).bit_length()
    with _each_line(plan, lines, 1, cycles) as (scope, team):
        emit_argsort(scope, lines, plan.scratch(scope, team, DType.i64, 2 * count * lines.entry_words))


def against_partition(plan: CpuPlan) -> str | None:
    return None if plan.kernel.operands[0].value.dtype is DType.bool else "it does not sort bools"


def write_partition(plan: CpuPlan) -> None:
    lines = Lines.of(plan.kernel)
    with _each_line(plan, lines, 1, cycles=2 * hint(plan.kernel.loop.extent)) as (scope, _):
        emit_partition(scope, lines)


def write_top_k(plan: CpuPlan) -> None:
    lines = Lines.of(plan.kernel)
    cycles = hint(plan.kernel.operands[0].loop.extent) / 4 + 200 * hint(plan.kernel.loop.extent)
    with _each_line(plan, lines, 1, cycles) as (scope, team):
        emit_top_k(scope, lines, plan.scratch(scope, team, DType.i64, heap_words(lines)))


def write_suppress(plan: CpuPlan) -> None:
    lines = Lines.of(plan.kernel)
    with _each_line(plan, lines, 1, cycles=20 * hint(plan.kernel.operands[0].loop.extent)) as (scope, team):
        heap = plan.scratch(scope, team, DType.i64, heap_words(lines))
        kept = plan.scratch(scope, team, DType.f32, kept_floats(lines, plan.isa.lanes))
        emit_suppress(scope, lines, heap, kept, i64(0), plan.isa.lanes)


@contextmanager
def _each_line(plan: CpuPlan, lines: Lines, lanes: int, cycles: float) -> Iterator[tuple[VectorScope, Team]]:
    counts = [lines.before.extent, lines.after.extent // lanes]
    workers = min(plan.workers_for(cycles), hint(math.prod(counts)))
    with plan.phase(workers) as (scope, team), team.loops(scope.function, counts) as (before, after):
        yield scope.at(lines.before, before).across(lines.after, after * lanes, lanes), team
