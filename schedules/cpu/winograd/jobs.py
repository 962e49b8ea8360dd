"""What a convolution by patches costs, and how it is cut into jobs."""

import math
from dataclasses import dataclass

from foldwise.compiler.ir.sizes import common_factor, hint, is_open
from foldwise.compiler.kernels.contractions import Contraction
from foldwise.schedules.cpu.matmul import shared_width
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.tiles import Tile, tiles_for
from foldwise.schedules.cpu.winograd.patches import Patches

_TRANSFORM_CYCLES = 4  # for each vector at each point
_FILTER_CYCLES = 3  # the same, of filters
_SURVEY_CYCLES = 20  # for a vector of filters
_WEIGHT_BYTES_PER_CYCLE = 5  # from memory, since a whole model's weights are past any cache
_LONG_GROUP = 48
_MOST_WHOLE_BYTES = 10 * 2**20  # of filters that are all transformed at once in a call
_ROW_OF_POINTS_BYTES = 400 * 2**10  # of a block's filters, which should stay in a core's own cache


def is_packed(plan: CpuPlan, patches: Patches) -> bool:
    """Whether the filters are transformed at load. If not, each call transforms them."""
    has_room = not plan.kernel.spares_memory or _are_filters_small(patches)
    return plan.kernel.operands[1].constant is not None and not plan.machine.shares_weights and has_room


def tiles_of(plan: CpuPlan, patches: Patches) -> list[Tile]:
    """Fastest first. Shared weights lie in the panels that the plain product would read at any other size."""
    tiles = tiles_for(plan.isa, patches.patch.extent, patches.columns)
    if plan.machine.shares_weights and plan.kernel.operands[1].constant:
        return [tile for tile in tiles if tile.width == shared_width(plan, patches.columns)]
    return tiles


def cycles_of(plan: CpuPlan, patches: Patches) -> float:
    count, depth, columns = hint(patches.patch.extent), patches.depth.extent, patches.columns
    points, arithmetic = patches.side**2, tiles_of(plan, patches)[0].cycles(count, columns)
    inputs = patches.channel.extent if patches.overlap else depth
    transforming = points * count * (inputs + columns) / plan.isa.lanes * _TRANSFORM_CYCLES
    points = patches.live_points
    if is_packed(plan, patches):
        return points * depth * _streaming(arithmetic, 4 * columns) + transforming
    passes = 1 if _are_filters_small(patches) else -(-count // _LONG_GROUP)
    vectors = columns / plan.isa.lanes
    surveying = _streaming(vectors * _SURVEY_CYCLES, 9 * columns * _weight_size(plan))
    return depth * (surveying + points * (passes * vectors * _FILTER_CYCLES + arithmetic)) + transforming


def plain_cycles(plan: CpuPlan) -> float:
    product = Contraction(plan.kernel)
    rows, columns = product.row.extent, product.column.extent
    arithmetic = tiles_for(plan.isa, rows, columns)[0].cycles(rows, columns)
    return product.depth.extent * _streaming(arithmetic, columns * _weight_size(plan))


def _weight_size(plan: CpuPlan) -> int:
    shared = plan.kernel.operands[1].constant if plan.machine.shares_weights else None
    return shared.dtype.itemsize if shared else 4


def _streaming(arithmetic: float, weight_bytes: int) -> float:
    """Arithmetic and the streaming of weights mostly overlap."""
    return math.hypot(arithmetic, weight_bytes / _WEIGHT_BYTES_PER_CYCLE)


def _are_filters_small(patches: Patches) -> bool:
    return 4 * patches.side**2 * patches.depth.extent * patches.columns <= _MOST_WHOLE_BYTES


@dataclass(frozen=True)
class Jobs:
    """A job is one of `groups` of patches, times one of `splits` of the `blocks` of columns."""

    groups: int
    group_size: int
    splits: int
    blocks: int
    block_width: int
    transform_filters: bool
    """Whether each transforms the filters of its blocks for itself."""

    @staticmethod
    def choose(plan: CpuPlan, patches: Patches, tile: Tile, workers: int) -> "Jobs":
        count, depth, columns = patches.patch.extent, patches.depth.extent, patches.columns
        tiles, panels = tile.count(count), tile.panels(columns)
        ways = ["whole", "rows"] if _are_filters_small(patches) else ["rows"]
        by_rows = (
            not is_packed(plan, patches)
            and plan.knob("filters", ways[:: 1 if hint(count) > _LONG_GROUP else -1]) == "rows"
        )
        # Every group streams all the weights, so large ones want long groups, even if those leave the cache.
        wanted = (
            _LONG_GROUP
            if by_rows or depth * columns > 128**2
            else 24
            if depth * columns > 64**2 or patches.overlap
            else 12
        )
        wanted = plan.knob("group", [wanted, 12, 24, 48, 96, 192])
        groups = -(-tiles // -(-wanted // tile.height)) if is_open(count) else -(-count // wanted)
        if hint(groups) > 1:
            groups = -(-groups // workers) * workers
        groups = groups if is_open(count) else min(groups, tiles)
        splits = workers // common_factor(workers, groups)
        size = -(-wanted // tile.height) if is_open(count) else -(-tiles // groups)
        widest = min(_ROW_OF_POINTS_BYTES // (4 * patches.side * depth), 64) if by_rows else 64
        most_panels = max(plan.knob("block", [widest, 64, 32, 128]) // tile.width, 1)
        width = -(-panels // (-(-panels // (most_panels * splits)) * splits)) * tile.width
        return Jobs(groups, size * tile.height, splits, -(-columns // width), width, by_rows)
