"""Attention, a tile of queries to a block. Keys go by a tile at a time, under a softmax that is kept up to date.

Scores live in registers and their powers in shared memory, so no score ever reaches global memory.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tvm import tirx

from foldwise.compiler.codegen.cuda import FRAGMENT, WARP, CudaFunction
from foldwise.compiler.codegen.terms import Term, equal, like, literal, select
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Loop
from foldwise.compiler.kernels.expressions import cast
from foldwise.compiler.ops import Attention
from foldwise.schedules.cuda.plan import CudaPlan, ceil_div, power_of_two
from foldwise.schedules.cuda.runs import RunScope
from foldwise.schedules.cuda.staging import Feed, Matrix, Ring, Slab, pipeline
from foldwise.schedules.cuda.tensor_cores import WarpSums, WarpTile
from foldwise.schedules.cuda.tiles import Share, ThreadSums, ThreadTile, Tile

_KEYS = 64
_THREADS_IN_A_ROW = 16  # half a warp, so that they meet by shuffles
_STAGES = 2


def write_attention(plan: CudaPlan) -> None:
    kernel, op = plan.kernel, plan.kernel.anchor
    assert isinstance(op, Attention)
    queries, keys, values, *biases = kernel.operands
    batch, row, depth = map(Loop, ("batch", "row", "depth"), queries.shape)
    key, column = map(Loop, ("key", "column"), values.shape[1:])
    query_matrix = Matrix(queries.at(batch.index, row.index, depth.index), row, depth)
    key_matrix = Matrix(keys.at(batch.index, depth.index, key.index), key, depth)
    value_matrix = Matrix(values.at(batch.index, key.index, column.index), column, key)

    uses_tensor_cores = plan.device.precision == "f16"
    tile = plan.knob("tile", _tiles_for(plan, batch.extent, row.extent, column.extent, uses_tensor_cores))
    plan.notes.append(str(tile) + " tensor-cores" * uses_tensor_cores)
    score_tile = ThreadTile(tile.rows, _KEYS, tile.own_rows, _KEYS // _THREADS_IN_A_ROW)
    scoring, weighing = (_by_warps(each) if uses_tensor_cores else each for each in (score_tile, tile))
    query_slab, key_slab = scoring.slabs(query_matrix, key_matrix)
    # The powers lie as the queries do, which gives a thread the same rows of both products.
    power_slab, value_slab = weighing.slabs(query_matrix, value_matrix)
    key_steps = _KEYS // weighing.depth

    grid = [batch.extent, ceil_div(row.extent, tile.rows), ceil_div(column.extent, tile.columns)]
    with plan.phase(grid, tile.threads) as (scope, (item, down, across)):
        function, scope = scope.function, scope.at(batch, item)
        corner, zero = (down * tile.rows, across * tile.columns), function.as_index(0)
        feed = partial(Feed, scope, plan.device)
        query_ring = Ring(function, "queries", query_slab, _STAGES)
        key_ring = Ring(function, "keys", key_slab, _STAGES)
        value_ring = Ring(function, "values", value_slab, _STAGES)
        softmax = _Softmax(scope, tile.sums(scope, power_slab, value_slab), power_slab)
        board = Ring(function, "board", Slab(DType.f32, tile.rows, _KEYS, True), 1) if uses_tensor_cores else None

        def multiply(by: Tile, sums: ThreadSums, left: Ring, right: Ring, feeds: list[Feed], steps: Term) -> None:
            if board is None:
                pipeline(function, feeds, steps, partial(sums.add_product, left, right))
                return
            fragments = WarpSums(scope, by)
            pipeline(function, feeds, steps, partial(fragments.add_product, left, right))
            fragments.add_to(sums, board)

        with function.loop(ceil_div(key.extent, _KEYS), "keys") as number:
            first_key = function.bind(number * _KEYS)

            def finish_score(product: Term, y: Term, x: Term) -> Term:
                place = scope.at(row, tirx.min(corner[0] + y, row.extent - 1))
                place = place.at(key, tirx.min(first_key + x, key.extent - 1))
                score = tirx.Mul(product, literal(op.scale, DType.f32))
                for bias in biases:
                    score = tirx.Add(score, place.value(cast(bias.at(batch.index, row.index, key.index), DType.f32)))
                return select(first_key + x < key.extent, score, like(score, -math.inf))

            scores = score_tile.sums(scope, query_slab, key_slab)
            feeds = [feed(query_matrix, query_ring, corner[0], zero), feed(key_matrix, key_ring, first_key, zero)]
            multiply(scoring, scores, query_ring, key_ring, feeds, ceil_div(depth.extent, scoring.depth))
            softmax.take(scores, finish_score)
            feeds = [feed(value_matrix, value_ring, corner[1], first_key)]
            steps = tirx.min(ceil_div(key.extent, weighing.depth) - number * key_steps, key_steps)
            multiply(weighing, softmax.means, softmax.powers, value_ring, feeds, steps)

        softmax.normalise(op.zero_rows)
        softmax.means.store(scope, row, column, corner, lambda mean, x: kernel.finish(mean, batch.index, row.index, x))


class _Powers(Ring):
    """One slab as deep as a tile of keys, which the steps of a product read piece by piece."""

    def __init__(self, function: CudaFunction, piece: Slab) -> None:
        super().__init__(function, "powers", replace(piece, depths=_KEYS), stages=1)
        self._piece = piece

    def position(self, step: Term, side: Term, depth: Term) -> Term:
        return super().position(step, side, step * self._piece.depths + depth)


class _Softmax:
    """For each of a thread's rows, the peak of the scores so far, and its own part of the sum of their powers."""

    def __init__(self, scope: RunScope, means: ThreadSums, slab: Slab) -> None:
        function = scope.function
        self._function, self._arithmetic, self.means = function, scope.arithmetic, means
        self.powers = _Powers(function, slab)
        self._peaks, self._totals = (function.local(name, DType.f32, means.rows.count) for name in ("peaks", "totals"))
        with function.unrolled(means.rows.count, "row") as row:
            function.write(self._peaks, row, literal(-math.inf, DType.f32))
            function.write(self._totals, row, literal(0, DType.f32))

    def take(self, scores: ThreadSums, finish: Callable[[Term, Term, Term], Term]) -> None:
        """Put the powers of a tile of scores into shared memory, and rescale what was summed under a lower peak."""
        function, rows, keys = self._function, scores.rows, scores.columns
        with function.unrolled(rows.count, "row") as row:
            old_peak = function.bind(function.read(self._peaks, row))
            own_peak = function.variable(old_peak)
            with function.unrolled(keys.count, "key") as key:
                scores.set(row, key, finish(scores.get(row, key), rows.place(row), keys.place(key)))
                own_peak.set(self._larger(own_peak.get(), scores.get(row, key)))
            peak = self._across_row(own_peak.get(), self._larger, keys)
            function.write(self._peaks, row, peak)
            shift = function.bind(select(equal(peak, -math.inf), like(peak, 0), peak))  # later keys may be unmasked

            def power(score: Term) -> Term:
                return function.bind(self._arithmetic.float_function("exp", tirx.Sub(score, shift)))

            decay = power(old_peak)
            self._update_means(row, lambda mean: tirx.Mul(mean, decay))
            function.write(self._totals, row, tirx.Mul(function.read(self._totals, row), decay))
            with function.unrolled(keys.count, "key") as key:
                weight = power(scores.get(row, key))
                position = self.powers.position(function.as_index(0), rows.place(row), keys.place(key))
                function.write(self.powers.buffer, position, self._arithmetic.to_stored(weight, self.powers.slab.dtype))
                function.write(self._totals, row, tirx.Add(function.read(self._totals, row), weight))

    def normalise(self, zero_rows: str) -> None:
        function = self._function
        with function.unrolled(self.means.rows.count, "row") as row:
            total = self._across_row(function.read(self._totals, row), tirx.Add, self.means.columns)
            factor = function.bind(tirx.Div(like(total, 1), total))
            is_zeros = {"none": tirx.const(False), "masked": equal(total, 0), "nan": tirx.Not(total > 0)}[zero_rows]
            self._update_means(row, lambda mean: select(is_zeros, like(mean, 0), tirx.Mul(mean, factor)))

    def _update_means(self, row: Term, change: Callable[[Term], Term]) -> None:
        with self._function.unrolled(self.means.columns.count, "column") as column:
            self.means.set(row, column, change(self.means.get(row, column)))

    def _across_row(self, value: Term, combine: Callable[[Term, Term], Term], columns: Share) -> Term:
        for bit in range(columns.members.bit_length() - 1):
            value = self._function.bind(combine(value, self._function.exchange(value, 1 << bit)))
        return value

    def _larger(self, a: Term, b: Term) -> Term:
        """It skips a NaN, which reaches the sum of the powers all the same."""
        return self._arithmetic.float_function("fmax", a, b)


def _by_warps(tile: Tile) -> WarpTile:
    """The same tile on as many threads."""
    return WarpTile(tile.rows, tile.columns, FRAGMENT, tile.rows * tile.columns * WARP // (tile.threads * FRAGMENT))


def _tiles_for(plan: CudaPlan, batch: int, rows: int, width: int, uses_tensor_cores: bool) -> list[ThreadTile]:
    """Those of the result that fit in shared memory, best first.

    Values wider than a tile take several blocks, each of which finds the scores again.
    """
    narrowest, widest = (32, 64) if uses_tensor_cores else (16, 128)
    columns = min(max(power_of_two(width), narrowest), widest)
    if uses_tensor_cores:
        shapes = [(32, 4)]
    else:
        shapes = [(32, 4), (16, 2)] if columns == widest else [(64, 8), (64, 4), (32, 4), (16, 2)]

    def cycles(tile: ThreadTile) -> float:
        blocks = batch * ceil_div(rows, tile.rows) * ceil_div(width, columns)
        return ceil_div(blocks, plan.device.multiprocessors) * tile.cycles

    return sorted((ThreadTile(high, columns, own, columns // _THREADS_IN_A_ROW) for high, own in shapes), key=cycles)
