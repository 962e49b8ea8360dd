"""Attention, a few query rows at a time: their scores, softmax and weighted sum never leave the cache."""

import math
from dataclasses import replace

from foldwise.compiler.codegen.terms import Term, equal, is_nan, least, like, quotient, select, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop
from foldwise.compiler.kernels.expressions import Call, Expr, Literal, Load, Reduction, call, cast, load
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.ops import Attention
from foldwise.schedules.cpu.matmul import part
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.staging import emit_panels, finishing_along_rows, runs_along_last_axis, stage
from foldwise.schedules.cpu.tiles import Product, Span, Tile, emit_tiles, is_tileable, tiles_for
from foldwise.schedules.cpu.vectors import VectorScope

_LOG2_E = 1 / math.log(2)
_ZERO = Literal(DType.f32, 0.0)


def write_attention(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        queries, *others = kernel.operands
        batch, row, depth = (
            Loop(name, size) for name, size in zip(("batch", "row", "depth"), queries.shape, strict=True)
        )
        query = queries.at(batch.index, row.index, depth.index)
        if not (is_tileable(query, depth) and runs_along_last_axis(queries, plan.isa.lanes)):
            kernel = replace(kernel, operands=(stage(plan, queries), *others))
        _write(plan, kernel, batch, row, depth)


def _write(plan: CpuPlan, kernel: Kernel, batch: Loop, row: Loop, depth: Loop) -> None:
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
    stride = (-(-key.extent // 16) | 1) * 16  # an odd count of cache lines, so that rows do not evict each other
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
                mean = call("select", Call(DType.bool, "eq", args=(factor, _ZERO)), _ZERO, mean)
            return kernel.finish(mean, batch.index, row.index, column)

        weights = load(scores, block_row * stride + key.index)
        scoring = Product(tile, row, depth, key.extent, query, key_panels, Index(), score)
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
                with function.span(first_row, last_row, "row") as counter:
                    at_row = block.at(row, counter)
                    at_row.write(factors, block_row, _exponentiate(at_row, weights, key, op.zero_rows))
                _emit_panel_by_panel(block, weighing, tiles)


def _emit_panel_by_panel(scope: VectorScope, product: Product, tiles: Span) -> None:
    with scope.function.loop(product.tile.panels(product.columns), "panel") as panel:
        emit_tiles(scope, product, tiles, (panel, panel + 1))


def _exponentiate(scope: VectorScope, score: Load, key: Loop, zero_rows: str) -> Term:
    """Replace a row's scores by `exp(score - peak)`. Gives what to multiply their weighted sum by; 0 for a zero row."""
    function, lanes = scope.function, scope.isa.lanes
    peak = scope.value(Reduction(DType.f32, "max", (key,), args=(score,)))

    def total_of(start: int, count: int, width: int) -> Term:
        total = function.variable(spread(like(peak, 0), width))
        with function.loop(count, "key") as counter:
            run = scope.across(key, start + counter * width, width)
            power = function.bind(run.arithmetic.exp2_of_negative(function.bind((run.value(score) - peak) * _LOG2_E)))
            run.write(score.buffer, score.index, power)
            total.set(total.get() + power)
        return scope.fold_lanes("add", DType.f32, total.get())

    vectors, rest = divmod(key.extent, lanes)
    runs = [
        (start, count, width)
        for start, count, width in [(0, vectors, lanes), (vectors * lanes, 1, rest)]
        if count * width
    ]
    total = function.bind(sum((total_of(*run) for run in runs), start=like(peak, 0)))
    if zero_rows == "none":
        return 1.0 / total
    return select(is_nan(total) if zero_rows == "nan" else equal(peak, -math.inf), like(total, 0), 1.0 / total)
