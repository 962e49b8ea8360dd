"""Attention, a few query rows at a time: their scores, softmax and weighted sum never leave the cache."""

import math
from dataclasses import replace

from tvm import tirx

from foldwise.compiler.codegen.terms import Term, equal, i64, is_nan, least, lift, like, quotient, select, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.ir.sizes import common_factor, hint, is_open, larger, smaller
from foldwise.compiler.kernels.expressions import ZERO, Call, Expr, Load, Reduction, call, cast, load
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.ops import Attention
from foldwise.schedules.cpu.math import in_every_lane
from foldwise.schedules.cpu.nests import emit_nest
from foldwise.schedules.cpu.plan import CpuPlan, Span, part
from foldwise.schedules.cpu.staging import emit_panels, finishing_along_rows, loops_over, runs_along_last_axis, stage
from foldwise.schedules.cpu.tiles import Product, Tile, emit_tiles, is_tileable, odd_lines, tiles_for
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.scores import Scores

_FEWEST_ROWS_TO_PACK_FOR = 3
_MOST_CACHED_BYTES = 2**21  # of a head's keys and values
_ROWS_TO_STREAM_FOR = 96  # if those come from memory for each block


def write_attention(plan: CpuPlan) -> None:
    for has_many_rows in plan.cases(plan.kernel.shape[1] - _FEWEST_ROWS_TO_PACK_FOR):
        if has_many_rows:
            with finishing_along_rows(plan) as kernel:
                _write(plan, with_tileable_queries(plan, kernel))
        else:
            _write_unpacked(plan)


def _write_unpacked(plan: CpuPlan) -> None:
    """For a decoder's step: each row reads the keys and the values where they lie."""
    kernel, formula = plan.kernel, Scores(plan.kernel)
    batch, row, depth = map(Loop, ("batch", "row", "depth"), formula.queries.shape)
    key, column = map(Loop, ("key", "column"), formula.values.shape[1:])
    factors = (
        formula.queries.at(batch.index, row.index, depth.index),
        formula.keys.at(batch.index, depth.index, key.index),
    )
    product = Reduction(DType.f32, "add", (depth,), args=(call("mul", *(cast(x, DType.f32) for x in factors)),))
    cycles = hint(batch.extent * key.extent * (depth.extent + column.extent)) / 2
    with plan.phase(plan.workers_for(cycles)) as (scope, team):
        weight = load(plan.scratch(scope, team, DType.f32, key.extent + plan.isa.lanes), key.index)
        row_values = plan.scratch(scope, team, DType.f32, 2)
        peak, factor = (load(row_values, Index(each)) for each in (0, 1))
        highest: Expr = Reduction(DType.f32, "max", (key,), args=(weight,))
        highest = call("max", highest, formula.sink(batch.index, row.index))
        term = call("mul", weight, cast(formula.values.at(batch.index, key.index, column.index), DType.f32))
        if formula.op.masks:
            term = call("select", formula.is_masked(batch.index, row.index, key.index), ZERO, term)
        mean = _mean(formula.op, Reduction(DType.f32, "add", (key,), args=(term,)), factor)
        with team.loops(scope.function, [batch.extent, row.extent]) as counters:
            job = scope.at(batch, counters[0]).at(row, counters[1])
            emit_nest(
                job, [key], Store(weight.buffer, key.index, formula.of(product, batch.index, row.index, key.index))
            )
            job.store(Store(row_values, peak.index, highest))
            total = _exponentiate(job, weight, key, job.value(peak), 1)
            total = scope.function.bind(total + job.value(formula.sink_power(batch.index, row.index, peak)))
            job.write(row_values, factor.index, _factor(job.value(peak), total, formula.op.zero_rows))
            emit_nest(job, [column], kernel.finish(mean, batch.index, row.index, column.index))


def _mean(op: Attention, total: Expr, factor: Expr) -> Expr:
    mean = call("mul", total, factor)
    return mean if op.zero_rows == "none" else call("select", Call(DType.bool, "eq", args=(factor, ZERO)), ZERO, mean)


def with_tileable_queries(plan: CpuPlan, kernel: Kernel) -> Kernel:
    queries, *others = kernel.operands
    *_, depth = loops = loops_over(queries.shape)
    if is_tileable(queries.at(*(loop.index for loop in loops)), depth) and runs_along_last_axis(
        queries, plan.isa.lanes
    ):
        return kernel
    return replace(kernel, operands=(stage(plan, queries), *others))


def _write(plan: CpuPlan, kernel: Kernel) -> None:
    batch, row, depth = map(Loop, ("batch", "row", "depth"), kernel.operands[0].shape)
    formula = Scores(kernel)
    op, keys, values = formula.op, formula.keys, formula.values
    query = formula.queries.at(batch.index, row.index, depth.index)
    assert isinstance(query, Load)
    rows, key, width = row.extent, Loop("key", values.shape[1]), values.shape[2]

    def cycles(tile: Tile) -> float:
        return hint(depth.extent) * tile.cycles(rows, key.extent) + hint(key.extent) * tile.cycles(rows, width)

    tile = plan.knob("tile", sorted(tiles_for(plan.isa, rows, larger(key.extent, width)), key=cycles))
    plan.notes.append(str(tile))
    workers = plan.workers_for(hint(batch.extent) * cycles(tile))
    chunks = min(workers // common_factor(workers, batch.extent), hint(tile.count(rows)))
    stride = odd_lines(tile.panels(key.extent) * tile.width)
    block_tiles = larger(plan.knob("scores_kib", [128, 32, 256]) * 256 // (stride * tile.height), 1)
    if 4 * hint(key.extent * (depth.extent + width)) > _MOST_CACHED_BYTES:
        block_tiles = larger(block_tiles, _ROWS_TO_STREAM_FOR // tile.height)
    block_tiles = smaller(block_tiles, tile.count(rows))
    origin = Loop("origin", rows)
    block_row = row.index - origin.index

    with plan.phase(workers) as (scope, team):
        function = scope.function
        key_panels = plan.scratch(scope, team, DType.f32, tile.panels(key.extent) * tile.width * depth.extent)
        value_panels = plan.scratch(scope, team, DType.f32, tile.panels(width) * tile.width * key.extent)
        scores = plan.scratch(scope, team, DType.f32, block_tiles * tile.height * stride)
        factors = plan.scratch(scope, team, DType.f32, block_tiles * tile.height)

        def score(element: Expr, column: Index) -> Store:
            return Store(scores, block_row * stride + column, formula.of(element, batch.index, row.index, column))

        def result(element: Expr, column: Index) -> Store:
            return kernel.finish(_mean(op, element, load(factors, block_row)), batch.index, row.index, column)

        weights = load(scores, block_row * stride + key.index)
        stores_products = formula.are_scaled_products and op.scale > 0  # such a scale can wait for the exponent
        finish = load(scores, block_row * stride) if stores_products else score
        scoring = Product(tile, row, depth, key.extent, query, key_panels, Index(), finish)
        weighing = Product(tile, row, key, width, weights, value_panels, Index(), result)
        if op.masks:
            padded = tile.panels(width) * tile.width
            sums = load(plan.scratch(scope, team, DType.f32, factors.size * padded), block_row * padded)
            weighing = replace(weighing, finish=sums)
        highest: Expr = Reduction(DType.f32, "max", (key,), args=(weights,))
        if formula.sinks:
            highest = call("max", highest, formula.sink(batch.index, row.index))

        with team.loops(function, [batch.extent, chunks]) as (item, chunk):
            job = scope.at(batch, item)
            emit_panels(job, key_panels, keys, batch, tile.width)
            emit_panels(job, value_panels, values, batch, tile.width)
            start, stop = part(tile.count(rows), chunks, chunk)
            with function.loop(quotient(stop - start + lift(block_tiles - 1), block_tiles), "block") as number:
                first = function.bind(start + number * lift(block_tiles))
                tiles = first, function.bind(least(first + lift(block_tiles), stop))
                first_row, last_row = (tile.first_row(rows, each) for each in tiles)
                block = job.at(origin, first_row)
                _emit_panel_by_panel(block, scoring, tiles)
                # All peaks first, so that no row waits for its own.
                with function.span(first_row, last_row, "row") as counter:
                    block.at(row, counter).store(Store(factors, block_row, highest))
                with function.span(first_row, last_row, "row") as counter:
                    at_row = block.at(row, counter)
                    peak = at_row.value(stored_peak := load(factors, block_row))
                    total = _exponentiate(at_row, weights, key, peak, op.scale if stores_products else 1)
                    if formula.sinks:
                        power = formula.sink_power(batch.index, row.index, stored_peak)
                        total = function.bind(total + at_row.value(power))
                    at_row.write(factors, block_row, _factor(peak, total, op.zero_rows))
                _emit_panel_by_panel(block, weighing, tiles)
                if op.masks:
                    with function.span(first_row, last_row, "row") as counter:
                        at_row, column = block.at(row, counter), Loop("column", width)
                        leave_out_masked(at_row, weighing, formula.is_masked(batch.index, row.index, key.index))
                        emit_nest(at_row, [column], result(load(sums.buffer, sums.index + column.index), column.index))


def leave_out_masked(scope: VectorScope, weighing: Product, is_masked: Expr) -> None:
    """Mend the sums of the scope's row, if a masked value has made them NaN despite its weight of 0."""
    function, key, sums = scope.function, weighing.depth, weighing.finish
    assert isinstance(sums, Load)
    panel, lane = Loop("panel", weighing.tile.panels(weighing.columns)), Loop("lane", weighing.tile.width)
    total = load(sums.buffer, sums.index + flat([panel, lane]))
    value = load(weighing.right, flat([panel, key, lane]))
    with scope.over(panel) as at_panel:
        run = at_panel.across(lane, 0, lane.extent)
        with function.when(tirx.Not(in_every_lane(tirx.Not(is_nan(run.value(total)))))):
            mended = function.variable(like(run.value(total), 0))
            with run.over(key) as at_key, function.when(equal(at_key.value(is_masked), 0)):
                mended.set(run.arithmetic.fma(at_key.value(weighing.left), at_key.value(value), mended.get()))
            run.write(total.buffer, total.index, mended.get())


def _emit_panel_by_panel(scope: VectorScope, product: Product, tiles: Span) -> None:
    with scope.function.loop(product.tile.panels(product.columns), "panel") as panel:
        emit_tiles(scope, product, tiles, (panel, panel + 1))


def _exponentiate(scope: VectorScope, score: Load, key: Loop, peak: Term, scale: float) -> Term:
    """Replace a row's scores by `exp(scale * (score - peak))`, and give their sum."""
    function, lanes = scope.function, scope.isa.lanes
    total, start = like(peak, 0), 0
    # Rows have room for whole vectors, so the last of an open row may overhang.
    for width in (4 * lanes, lanes) if is_open(key.extent) else (4 * lanes, 2 * lanes, lanes, key.extent % lanes):
        overhangs = is_open(key.extent) and width == lanes
        if (count := width and (key.extent - start + (width - 1) * overhangs) // width) != 0:
            sums = function.variable(spread(like(peak, 0), width))
            with function.loop(count, "key") as counter:
                run = scope.across(key, lift(start) + counter * width, width)
                exponent = function.bind((run.value(score) - peak) * (scale / math.log(2)))
                power = function.bind(run.arithmetic.exp2_of_negative(exponent))
                run.write(score.buffer, score.index, power)
                if overhangs:
                    power = select(run.index(key.index) < spread(i64(key.extent), width), power, like(power, 0))
                sums.set(sums.get() + power)
            total, start = total + scope.fold_lanes("add", DType.f32, sums.get()), start + count * width
    return function.bind(total)


def _factor(peak: Term, total: Term, zero_rows: str) -> Term:
    """What to multiply a row's weighted sum by. 0 marks a row that is to be zeros."""
    if zero_rows == "none":
        return 1.0 / total
    return select(is_nan(total) if zero_rows == "nan" else equal(peak, -math.inf), like(total, 0), 1.0 / total)
