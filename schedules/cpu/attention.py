"""Attention, a few query rows at a time: their scores, softmax and weighted sum never leave the cache."""

import math
from dataclasses import replace

from foldwise.compiler.codegen.terms import Term, equal, is_nan, least, like, quotient, select, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop
from foldwise.compiler.kernels.expressions import ZERO, Call, Expr, Literal, Load, Reduction, call, cast, load
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.ops import Attention
from foldwise.schedules.cpu.plan import CpuPlan, Span, part
from foldwise.schedules.cpu.staging import emit_panels, finishing_along_rows, loops_over, runs_along_last_axis, stage
from foldwise.schedules.cpu.tiles import Product, Tile, emit_tiles, is_tileable, odd_lines, tiles_for
from foldwise.schedules.cpu.vectors import VectorScope


def write_attention(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        _write(plan, with_tileable_queries(plan, kernel))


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
    op, (queries, keys, values, *biases) = kernel.anchor, kernel.operands
    query = queries.at(batch.index, row.index, depth.index)
    assert isinstance(op, Attention) and isinstance(query, Load)
    rows, key, width = row.extent, Loop("key", values.shape[1]), values.shape[2]

    def cycles(tile: Tile) -> float:
        return depth.extent * tile.cycles(rows, key.extent) + key.extent * tile.cycles(rows, width)

    tile = plan.knob("tile", sorted(tiles_for(plan.isa, rows, max(key.extent, width)), key=cycles))
    plan.notes.append(str(tile))
    workers = plan.workers_for(batch.extent * cycles(tile))
    chunks = min(workers // math.gcd(workers, batch.extent), tile.count(rows))
    stride = odd_lines(tile.panels(key.extent) * tile.width)
    block_tiles = max(plan.knob("scores_kib", [128, 32, 256]) * 256 // (stride * tile.height), 1)
    block_tiles = min(block_tiles, tile.count(rows))
    origin = Loop("origin", rows)
    block_row = row.index - origin.index

    with plan.phase(workers) as (scope, team):
        function = scope.function
        key_panels = plan.scratch(scope, team, DType.f32, tile.panels(key.extent) * tile.width * depth.extent)
        value_panels = plan.scratch(scope, team, DType.f32, tile.panels(width) * tile.width * key.extent)
        scores = plan.scratch(scope, team, DType.f32, block_tiles * tile.height * stride)
        factors = plan.scratch(scope, team, DType.f32, block_tiles * tile.height)

        def score(element: Expr, column: Index) -> Store:
            total = element if op.scale == 1 else call("mul", element, Literal(DType.f32, op.scale))
            for bias in biases:
                total = call("add", total, cast(bias.at(batch.index, row.index, column), DType.f32))
            return Store(scores, block_row * stride + column, total)

        def result(element: Expr, column: Index) -> Store:
            factor = load(factors, block_row)
            mean: Expr = call("mul", element, factor)
            if op.zero_rows != "none":
                mean = call("select", Call(DType.bool, "eq", args=(factor, ZERO)), ZERO, mean)
            return kernel.finish(mean, batch.index, row.index, column)

        weights = load(scores, block_row * stride + key.index)
        stores_products = not biases and op.scale > 0  # such a scale can wait for the exponent
        finish = load(scores, block_row * stride) if stores_products else score
        scoring = Product(tile, row, depth, key.extent, query, key_panels, Index(), finish)
        weighing = Product(tile, row, key, width, weights, value_panels, Index(), result)

        with team.loops(function, [batch.extent, chunks]) as (item, chunk):
            job = scope.at(batch, item)
            emit_panels(job, key_panels, keys, batch, tile.width)
            emit_panels(job, value_panels, values, batch, tile.width)
            start, stop = part(tile.count(rows), chunks, chunk)
            with function.loop(quotient(stop - start + block_tiles - 1, block_tiles), "block") as number:
                first = function.bind(start + number * block_tiles)
                tiles = first, function.bind(least(first + block_tiles, stop))
                first_row, last_row = (tile.first_row(rows, each) for each in tiles)
                block = job.at(origin, first_row)
                _emit_panel_by_panel(block, scoring, tiles)
                # All peaks first, so that no row waits for its own.
                with function.span(first_row, last_row, "row") as counter:
                    block.at(row, counter).store(
                        Store(factors, block_row, Reduction(DType.f32, "max", (key,), args=(weights,)))
                    )
                with function.span(first_row, last_row, "row") as counter:
                    at_row = block.at(row, counter)
                    peak = at_row.value(load(factors, block_row))
                    total = _exponentiate(at_row, weights, key, peak, op.scale if stores_products else 1)
                    at_row.write(factors, block_row, _factor(peak, total, op.zero_rows))
                _emit_panel_by_panel(block, weighing, tiles)


def _emit_panel_by_panel(scope: VectorScope, product: Product, tiles: Span) -> None:
    with scope.function.loop(product.tile.panels(product.columns), "panel") as panel:
        emit_tiles(scope, product, tiles, (panel, panel + 1))


def _exponentiate(scope: VectorScope, score: Load, key: Loop, peak: Term, scale: float) -> Term:
    """Replace a row's scores by `exp(scale * (score - peak))`, and give their sum."""
    function, lanes = scope.function, scope.isa.lanes
    total, start = like(peak, 0), 0
    for width in (4 * lanes, 2 * lanes, lanes, key.extent % lanes):
        if count := width and (key.extent - start) // width:
            sums = function.variable(spread(like(peak, 0), width))
            with function.loop(count, "key") as counter:
                run = scope.across(key, start + counter * width, width)
                exponent = function.bind((run.value(score) - peak) * (scale / math.log(2)))
                power = function.bind(run.arithmetic.exp2_of_negative(exponent))
                run.write(score.buffer, score.index, power)
                sums.set(sums.get() + power)
            total, start = total + scope.fold_lanes("add", DType.f32, sums.get()), start + count * width
    return function.bind(total)


def _factor(peak: Term, total: Term, zero_rows: str) -> Term:
    """What to multiply a row's weighted sum by. 0 marks a row that is to be zeros."""
    if zero_rows == "none":
        return 1.0 / total
    return select(is_nan(total) if zero_rows == "nan" else equal(peak, -math.inf), like(total, 0), 1.0 / total)
