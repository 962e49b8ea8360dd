"""Matmul and implicit-GEMM convolution: register tiles, in jobs that are sized for the cache."""

import math
from dataclasses import dataclass, replace

from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import flat
from foldwise.compiler.kernels.contractions import Contraction
from foldwise.compiler.kernels.expressions import Buffer, Load, load
from foldwise.compiler.kernels.packing import Panels
from foldwise.compiler.kernels.stores import Store
from foldwise.schedules.contractions import is_contraction, with_groups_inside
from foldwise.schedules.cpu.nests import nest_phase
from foldwise.schedules.cpu.plan import CpuPlan, part
from foldwise.schedules.cpu.staging import (
    emit_panels,
    finishing_along_rows,
    runs_along_last_axis,
    stage,
    stage_padded,
)
from foldwise.schedules.cpu.tiles import Product, Tile, emit_tiles, is_tileable, tiles_for

_FEWEST_COLUMNS = 3
_FEWEST_ROWS_TO_PACK_FOR = 3
_MOST_ROWS_FOR_NARROW_WEIGHTS = 32  # beyond, widening 16-bit weights in the tile costs more than their bytes save
_FEWEST_ROWS_IN_A_CHUNK = 96  # each chunk streams all the weights again
_MOST_STORED_PATCH_ELEMENTS = 1 << 21
_BYTES_PER_CYCLE = 8  # from beyond the core's own caches


def suits_tiles(plan: CpuPlan) -> bool:
    if not is_contraction(plan) or plan.kernel.anchor_dtype is not DType.f32:
        return False
    product = Contraction(plan.kernel)
    is_worth_packing = plan.kernel.operands[1].constant or product.row.extent >= _FEWEST_ROWS_TO_PACK_FOR
    return bool(is_worth_packing) and product.column.extent >= _FEWEST_COLUMNS


def write_direct(plan: CpuPlan) -> None:
    """Plain loops around a sum: for depthwise convolutions, dot products, integers and f64."""
    nest_phase(plan, *with_groups_inside(plan).as_nest())


def write_tiled(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        whole = Contraction(kernel)
        batch, rows, depth, columns = whole.batch, whole.row.extent, whole.depth.extent, whole.column.extent
        left = _tileable_left(plan, whole)
        tile = plan.knob("tile", tiles_for(plan.isa, rows, columns, left.index.stride(whole.row)))
        plan.notes.append(str(tile))
        right = _panels(plan, whole, tile)
        start = batch.index * (right.size // batch.extent)
        product = Product(tile, whole.row, whole.depth, columns, left, right, start, whole.finish, prefetches_rows=True)

        workers = plan.workers_for(batch.extent * depth * tile.cycles(rows, columns))
        jobs = _Jobs.choose(plan, product, workers // math.gcd(workers, batch.extent))
        prefetch = plan.knob("prefetch", [True, False]) and tile.count(rows) >= 3 * jobs.chunks
        counts = [batch.extent, jobs.chunks, jobs.blocks]
        with plan.phase(workers) as (scope, team), team.loops(scope.function, counts) as (item, chunk, block):
            tiles, panels = (
                part(tile.count(rows), jobs.chunks, chunk),
                part(tile.panels(columns), jobs.blocks, block),
            )
            emit_tiles(scope.at(batch, item), product, tiles, panels, prefetch=prefetch)


@dataclass(frozen=True)
class _Jobs:
    """A job is a chunk of the rows times a block of the columns. The block stays in cache while the rows go by."""

    chunks: int
    blocks: int

    @staticmethod
    def choose(plan: CpuPlan, product: Product, workers: int) -> "_Jobs":
        tile, rows, depth = product.tile, product.row.extent, product.depth.extent
        tiles, panels = tile.count(rows), tile.panels(product.columns)
        left_bytes = 4 * min(rows * depth, product.left.buffer.size)
        panel_bytes = product.panel_size * product.right.dtype.itemsize

        def cycles(split: _Jobs) -> float:
            row_share, column_share = -(-tiles // split.chunks) / tiles, -(-panels // split.blocks) / panels
            traffic = left_bytes * row_share + panel_bytes * panels * column_share
            return depth * tile.cycles(rows, product.columns) * row_share * column_share + traffic / _BYTES_PER_CYCLE

        splits = [_Jobs(count, workers // count) for count in range(1, workers + 1) if workers % count == 0]
        split = plan.knob("split", sorted(splits, key=cycles))
        block_panels = max(plan.knob("block_kib", [128, 32, 64, 256]) * 1024 // panel_bytes, 1)
        blocks = _round_up(-(-panels // block_panels), split.blocks)
        chunks = (
            -(-left_bytes // (plan.knob("chunk_kib", [1024, 128, 256, 4096]) * 1024)) if blocks > split.blocks else 1
        )
        chunks = _round_up(max(min(chunks, rows // _FEWEST_ROWS_IN_A_CHUNK), 1), split.chunks)
        return _Jobs(min(chunks, tiles), min(blocks, panels))

    def __str__(self) -> str:
        return f"{self.chunks}x{self.blocks}"


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _tileable_left(plan: CpuPlan, product: Contraction) -> Load:
    """The left operand as the tile needs it, which may take a copy."""
    source, lanes = product.kernel.operands[0], plan.isa.lanes
    is_contiguous = source.shape[2] < lanes or runs_along_last_axis(source, lanes)
    if not (is_contiguous and is_tileable(product.left, product.depth)):
        if product.conv is None:
            product = product.with_operand(0, stage(plan, source))
        else:
            conv, image = stage_padded(plan, product.conv, source)
            product = Contraction(replace(product.kernel, anchor=conv)).with_operand(0, image)
    left, loops = product.left, [product.batch, product.row, product.depth]
    size = math.prod(loop.extent for loop in loops)
    if (
        product.conv
        and size <= _MOST_STORED_PATCH_ELEMENTS
        and plan.knob("patches", ["implicit", "stored"]) == "stored"
    ):
        patches = plan.workspace(DType.f32, size)
        nest_phase(plan, loops, Store(patches, flat(loops), left))
        return load(patches, flat(loops))
    assert isinstance(left, Load)
    return left


def _panels(plan: CpuPlan, product: Contraction, tile: Tile) -> Buffer:
    right = product.kernel.operands[1]
    size = product.batch.extent * tile.panels(product.column.extent) * product.depth.extent * tile.width
    if right.constant:
        stays_narrow = product.row.extent <= _MOST_ROWS_FOR_NARROW_WEIGHTS
        return plan.packed(
            right.constant, Panels(tile.width), right.constant.dtype if stays_narrow else DType.f32, size
        )
    panels = plan.workspace(DType.f32, size)
    with plan.phase(plan.workers_for(size / 2)) as (scope, team):
        emit_panels(scope, panels, right, product.batch, tile.width, team)
    return panels
