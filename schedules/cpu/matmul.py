"""Matmul and implicit-GEMM convolution: register tiles, in jobs that are sized for the cache."""

import math
from dataclasses import dataclass, replace

from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.ir.sizes import common_factor, hint, is_open, larger, provably, smaller
from foldwise.compiler.kernels.contractions import Contraction
from foldwise.compiler.kernels.expressions import ZERO, Buffer, Expr, Load, cast, guarded, load
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.kernels.packing import Panels
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.kernels.tied import TiedMatrix
from foldwise.compiler.ops import Matmul
from foldwise.schedules.contractions import unless_f32, with_groups_inside
from foldwise.schedules.cpu.nests import emit_nest, nest_phase, workers_for
from foldwise.schedules.cpu.picked import RowsByMatrix, picked_matrix
from foldwise.schedules.cpu.plan import CpuPlan, Span, part
from foldwise.schedules.cpu.staging import emit_panels, finishing_along_rows, runs_along_last_axis, with_staged_left
from foldwise.schedules.cpu.tiles import OPEN_EXTENT, Product, Tile, emit_tiles, is_tileable, tiles_for
from foldwise.schedules.cpu.vectors import VectorScope

FEWEST_COLUMNS = 3
_FEWEST_ROWS_TO_PACK_FOR = 3
_MOST_ROWS_FOR_NARROW_WEIGHTS = 32  # beyond, it is cheaper to widen narrow weights once than in every tile
_FEWEST_ROWS_IN_A_CHUNK = 96  # each chunk streams all the weights again
_MOST_STORED_PATCH_ELEMENTS = 1 << 21
_PANELS_TO_SHARE, _MOST_USUAL_TOKENS = 4, 1024
_BYTES_PER_CYCLE = 8  # from beyond the core's own caches


def against_tiles(plan: CpuPlan) -> str | None:
    if objection := unless_f32(plan):
        return objection
    product = Contraction(plan.kernel)
    if _picked_floats(plan):
        return None
    if not plan.kernel.operands[1].constant and hint(product.row.extent) < _FEWEST_ROWS_TO_PACK_FOR:
        return f"under {_FEWEST_ROWS_TO_PACK_FOR} rows do not repay packing an operand that is not constant"
    return f"it has under {FEWEST_COLUMNS} columns" if hint(product.column.extent) < FEWEST_COLUMNS else None


def write_direct(plan: CpuPlan) -> None:
    """Plain loops around a sum: for dot products, integers and f64."""
    nest_phase(plan, *with_groups_inside(plan).as_nest())


def write_tiled(plan: CpuPlan) -> None:
    if picked := _picked_floats(plan):
        _write_grouped(plan, picked)
        return
    right = plan.kernel.operands[1]
    is_packed_in_each_call = isinstance(plan.kernel.anchor, Matmul) and not (right.constant or right.quantised)
    rows = Contraction(plan.kernel).row.extent
    for repays in plan.cases(rows - _FEWEST_ROWS_TO_PACK_FOR if is_packed_in_each_call and is_open(rows) else 0):
        (_write_packed if repays else _write_few_rows)(plan)


def _write_few_rows(plan: CpuPlan) -> None:
    """`write_direct`, told how few the open rows are. Else it gathers columns, as if many rows shared that cost."""
    product = Contraction(plan.kernel)
    loops, store = product.as_nest()
    few = Loop("row", smaller(product.row.extent, _FEWEST_ROWS_TO_PACK_FOR - 1))
    with plan.phase(workers_for(plan, loops, store)) as (scope, team):
        loops = [few if loop == product.row else loop for loop in loops]
        emit_nest(scope, loops, store.substitute({product.row: few.index}), team)


def _write_packed(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        whole = Contraction(kernel)
        batch, columns = whole.batch, whole.column.extent
        left = _tileable_left(plan, whole)
        tile = plan.knob("tile", _tiles(plan, whole, left))
        plan.notes.append(str(tile))
        right = right_panels(plan, whole, tile)
        start = batch.index * (right.size // batch.extent)
        product = Product(tile, whole.row, whole.depth, columns, left, right, start, whole.finish, prefetches_rows=True)
        if plan.machine.shares_weights and kernel.operands[1].constant and tile.count(whole.row.extent) == 1:
            product = replace(product, streams=True)  # its panels are narrower than it would choose
        write_jobs(plan, batch, product, _narrow_weights(whole, product), kernel.operands[1].quantised is not None)


def _picked_floats(plan: CpuPlan) -> Index | None:
    return None if plan.kernel.operands[1].quantised else picked_matrix(Contraction(plan.kernel))


def _write_grouped(plan: CpuPlan, picked: Index) -> None:
    """The tile does not depend on the count of rows, so that every count shares one packing."""
    with finishing_along_rows(plan) as kernel:
        whole = _with_tileable_left(plan, Contraction(kernel))
        depth, columns, weights = whole.depth, whole.column.extent, whole.right
        assert isinstance(weights, Load)
        tile = plan.knob("tile", tiles_for(plan.isa, OPEN_EXTENT, columns))
        plan.notes += ["grouped", str(tile)]
        panels, panel_size = tile.panels(columns), depth.extent * tile.width
        size = weights.buffer.size // (depth.extent * columns) * panels * panel_size
        right = plan.packed(weights.buffer, Panels(tile.width), weights.dtype, size)

        rows = whole.batch.extent * whole.row.extent
        workers = min(plan.workers_for(depth.extent * tile.cycles(rows, columns)), panels)
        block_panels = max(plan.knob("block_kib", [128, 32, 64, 256]) * 1024 // (panel_size * right.dtype.itemsize), 1)
        blocks = -(-panels // (block_panels * workers))
        with plan.phase(workers) as (scope, team):
            by_matrix = RowsByMatrix(plan, scope, team, whole, picked)
            start = by_matrix.matrix.index * (panels * panel_size)
            with scope.over(by_matrix.matrix) as scope, scope.function.loop(blocks, "block") as block:
                share = part(panels, workers * blocks, team.worker * blocks + block)
                for case, each in by_matrix.tiles(scope, tile.height):
                    left, fitted = each.left, replace(tile, height=each.height)
                    assert isinstance(left, Load)
                    product = Product(fitted, each.row, depth, columns, left, right, start, each.finish, streams=True)
                    emit_tiles(case, product, (0, 1), share)


def write_jobs(
    plan: CpuPlan, batch: Loop, product: Product, narrow: Expr | None = None, is_decoded: bool = False
) -> None:
    """The phase that multiplies. A job may first widen its block of `narrow` weights, and must if `is_decoded`."""
    tile, rows, columns = product.tile, product.row.extent, product.columns
    margin = -1  # a job widens where this is not negative
    if narrow is not None:
        margin = 0 if is_decoded else rows - _MOST_ROWS_FOR_NARROW_WEIGHTS - 1
    wide = replace(product, right=replace(product.right, dtype=product.multiplier.right))
    workers = plan.workers_for(hint(batch.extent * product.depth.extent) * tile.cycles(rows, columns))
    shares = workers // common_factor(workers, batch.extent)
    jobs = _Jobs.choose(plan, product if provably(margin < 0) else wide, shares)
    prefetch = not provably(margin >= 0) and plan.knob("prefetch", [True, False])
    prefetch = prefetch and hint(tile.count(rows)) >= 3 * hint(jobs.chunks)
    counts, runs = [batch.extent, jobs.chunks, jobs.blocks], tile.panels(columns) // product.panels_at_once
    with plan.phase(workers) as (scope, team), team.loops(scope.function, counts) as (item, chunk, block):
        scope, tiles = scope.at(batch, item), part(tile.count(rows), jobs.chunks, chunk)
        first, last = part(runs, jobs.blocks, block)
        panels = first * product.panels_at_once, last * product.panels_at_once
        for widens in scope.function.cases(margin):
            if narrow and widens:
                size = -(-runs // jobs.blocks) * product.panels_at_once * product.panel_size
                scratch = plan.scratch(scope, team, wide.right.dtype, size)
                emit_tiles(*_widen(scope, wide, narrow, panels, scratch), tiles, panels)
            else:
                emit_tiles(scope, product, tiles, panels, prefetch=prefetch)


def _tiles(plan: CpuPlan, product: Contraction, left: Load) -> list[Tile]:
    columns = product.column.extent
    tiles = tiles_for(plan.isa, product.row.extent, columns, left.index.stride(product.row))
    if not (plan.machine.shares_weights and product.kernel.operands[1].constant):
        return tiles
    return sorted(tiles, key=lambda tile: tile.width != shared_width(plan, columns))


def shared_width(plan: CpuPlan, columns: int) -> int:
    """That of the panels which serve any count of rows."""
    return tiles_for(plan.isa, OPEN_EXTENT, columns)[0].width


def with_tied_panels(plan: CpuPlan) -> Kernel:
    """The kernel, reading each `TiedMatrix` from the panels that its product has."""

    def redirect(expr: Expr) -> Expr:
        if not (isinstance(expr, Load) and isinstance(matrix := expr.buffer, TiedMatrix)):
            return expr
        if matrix.columns < FEWEST_COLUMNS:
            return expr
        width, depth = shared_width(plan, matrix.columns), matrix.size // matrix.columns
        panels = plan.packed(matrix, Panels(width), matrix.dtype, _round_up(matrix.columns, width) * depth)
        step, column = divmod(expr.index, matrix.columns)
        return load(panels, (column // width * depth + step) * width + column % width)

    return plan.kernel.transform(redirect)


def _panel_loops(product: Product) -> list[Loop]:
    return [Loop("panel", product.tile.panels(product.columns)), product.depth, Loop("lane", product.panel_row)]


def _narrow_weights(whole: Contraction, product: Product) -> Expr | None:
    """The element at `_panel_loops`, if the weights are not f32."""
    panel, _, lane = _panel_loops(product)
    if whole.kernel.operands[1].quantised:
        column = flat([panel, lane])
        element = whole.right.substitute({whole.column: column.within(product.columns)})
        return guarded(column, product.columns, element, ZERO)
    return widened(product)


def widened(product: Product) -> Expr | None:
    """The element at `_panel_loops`, if the panels are narrower than what the tile multiplies."""
    stored, needed = load(product.right, product.right_start + flat(_panel_loops(product))), product.multiplier.right
    return None if stored.dtype is needed else cast(stored, needed)


def _widen(
    scope: VectorScope, product: Product, narrow: Expr, panels: Span, wide: Buffer
) -> tuple[VectorScope, Product]:
    panel, *inner = loops = _panel_loops(product)
    first = Loop("first_panel", panel.extent)
    scope, start = scope.at(first, panels[0]), first.index * -product.panel_size
    with scope.function.span(*panels, "panel") as number:
        emit_nest(scope.at(panel, number), inner, Store(wide, start + flat(loops), narrow))
    return scope, replace(product, right=wide, right_start=start)


@dataclass(frozen=True)
class _Jobs:
    """A job is a chunk of the rows times a block of the columns. The block stays in cache while the rows go by."""

    chunks: int
    blocks: int

    @staticmethod
    def choose(plan: CpuPlan, product: Product, workers: int) -> "_Jobs":
        tile, rows, depth = product.tile, product.row.extent, product.depth.extent
        tiles, panels = tile.count(rows), tile.panels(product.columns) // product.panels_at_once
        left_bytes = product.left.dtype.itemsize * smaller(
            rows * depth * product.multiplier.steps, product.left.buffer.size
        )
        panel_bytes = hint(product.panel_size) * product.panels_at_once * product.right.dtype.itemsize
        # An open count of rows may be small, and then only the columns can be shared.
        few_rows = is_open(rows) and hint(panels) >= _PANELS_TO_SHARE * workers and hint(rows) <= _MOST_USUAL_TOKENS

        def cycles(split: _Jobs) -> float:
            row_share, column_share = _share(hint(tiles), split.chunks), _share(hint(panels), split.blocks)
            traffic = hint(left_bytes) * row_share + panel_bytes * hint(panels) * column_share
            arithmetic = hint(depth) * tile.cycles(rows, product.columns) * row_share * column_share
            return (arithmetic + traffic / _BYTES_PER_CYCLE) * (split.chunks if few_rows else 1)

        splits = [_Jobs(count, workers // count) for count in range(1, workers + 1) if workers % count == 0]
        split = plan.knob("split", sorted(splits, key=cycles))
        block_panels = max(plan.knob("block_kib", [128, 32, 64, 256]) * 1024 // panel_bytes, 1)
        blocks, chunks = _round_up(-(-panels // block_panels), split.blocks), 1
        if hint(blocks) > split.blocks:
            chunks = -(-left_bytes // (plan.knob("chunk_kib", [1024, 128, 256, 4096]) * 1024))
        chunks = _round_up(larger(smaller(chunks, rows // _FEWEST_ROWS_IN_A_CHUNK), 1), split.chunks)
        return _Jobs(chunks if is_open(tiles) else smaller(chunks, tiles), smaller(blocks, panels))

    def __str__(self) -> str:
        return f"{self.chunks}x{self.blocks}"


def _share(count: int, parts: int) -> float:
    return -(-count // parts) / count


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _with_tileable_left(plan: CpuPlan, product: Contraction) -> Contraction:
    """With its left operand as the tile needs it, which may take a copy."""
    source, lanes = product.kernel.operands[0], plan.isa.lanes
    is_contiguous = hint(source.shape[2]) < lanes or runs_along_last_axis(source, lanes)
    return product if is_contiguous and is_tileable(product.left, product.depth) else with_staged_left(plan, product)


def _tileable_left(plan: CpuPlan, product: Contraction) -> Load:
    product = _with_tileable_left(plan, product)
    left, loops = product.left, [product.batch, product.row, product.depth]
    size = math.prod(loop.extent for loop in loops)
    if (
        product.conv
        and provably(size <= _MOST_STORED_PATCH_ELEMENTS)
        and plan.knob("patches", ["implicit", "stored"]) == "stored"
    ):
        patches = plan.workspace(DType.f32, size)
        nest_phase(plan, loops, Store(patches, flat(loops), left))
        return load(patches, flat(loops))
    assert isinstance(left, Load)
    return left


def right_panels(plan: CpuPlan, product: Contraction, tile: Tile) -> Buffer:
    right = product.kernel.operands[1]
    size = product.batch.extent * tile.panels(product.column.extent) * product.depth.extent * tile.width
    if right.constant:
        return plan.packed(right.constant, Panels(tile.width), right.constant.dtype, size)
    if right.quantised:
        return Buffer("decoded", DType.f32, size)  # never stored whole
    panels = plan.workspace(DType.f32, size)
    with plan.phase(plan.workers_for(hint(size) / 2)) as (scope, team):
        emit_panels(scope, panels, right, product.batch, tile.width, team)
    return panels
