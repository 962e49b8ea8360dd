"""Algorithms that trade multiplications for additions, such as Winograd's and Strassen's. They share one schedule.

Each cuts the left operand into patches, and transforms a patch into some count of points. At each point it
multiplies by weights that were transformed at load, and then it transforms the products back. A job takes a group of
patches through all of that, one block of columns after another, so that nothing in between leaves the cache.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from foldwise.compiler.codegen.terms import Term
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.kernels.contractions import Contraction
from foldwise.compiler.kernels.expressions import Load, load
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.kernels.packing import Packing
from foldwise.schedules.cpu.matmul import suits_tiles
from foldwise.schedules.cpu.plan import CpuPlan, part
from foldwise.schedules.cpu.tiles import Product, Tile, emit_tiles, odd_lines, tiles_for
from foldwise.schedules.cpu.vectors import VectorScope

_TRANSFORM_CYCLES = 4  # for each vector at each point
_WEIGHT_BYTES_PER_CYCLE = 5  # from memory, since a whole model's weights are past any cache

Points = Callable[[Index, Index], Load]
"""The current patch's element at a point and a channel."""


@dataclass(frozen=True)
class Bilinear(ABC):
    kernel: Kernel
    least_gain: ClassVar[float]
    """By how much its estimate must beat the plain product's, which is more accurate and has smaller weights."""

    @property
    @abstractmethod
    def points(self) -> int: ...

    @property
    @abstractmethod
    def loops(self) -> tuple[Loop, Loop, Loop]:
        """The patch, the depth and the column of the product at each point."""

    @abstractmethod
    def packing(self, width: int, panels: int) -> Packing:
        """`[blocks, points, panels, depth, width]`."""

    @abstractmethod
    def transform_input(self, scope: VectorScope, points: Points) -> None:
        """Write the points of the scope's patch."""

    @abstractmethod
    def transform_output(self, scope: VectorScope, points: Points, block: Term, width: int) -> None:
        """From the products of the scope's patch, in that block of `width` columns, to the epilogue."""

    def cycles(self, plan: CpuPlan) -> float:
        patches, depth, columns = (loop.extent for loop in self.loops)
        transforming = patches * (depth + columns) / plan.isa.lanes * _TRANSFORM_CYCLES
        return self.points * (_product_cycles(plan, patches, depth, columns) + transforming)


def _product_cycles(plan: CpuPlan, rows: int, depth: int, columns: int) -> float:
    """Arithmetic and the streaming of weights mostly overlap."""
    arithmetic = tiles_for(plan.isa, rows, columns)[0].cycles(rows, columns)
    return depth * math.hypot(arithmetic, 4 * columns / _WEIGHT_BYTES_PER_CYCLE)


def may_transform(plan: CpuPlan) -> bool:
    if plan.machine.precision == "exact" or not suits_tiles(plan):
        return False
    weights = plan.kernel.operands[1]
    return weights.shape[0] == 1 and weights.constant is not None


B = TypeVar("B", bound=Bilinear)


def choose(plan: CpuPlan, knob: str, algorithms: Sequence[B]) -> B | None:
    """The fastest by estimate, or `None` for the plain product."""
    product = Contraction(plan.kernel)
    cycles: dict[B | None, float] = {each: each.cycles(plan) * each.least_gain for each in algorithms}
    cycles[None] = _product_cycles(plan, product.row.extent, product.depth.extent, product.column.extent)
    return plan.knob(knob, sorted(cycles, key=cycles.__getitem__))


@dataclass(frozen=True)
class _Jobs:
    """A job is one of `groups` of patches, times one of `splits` of the `blocks` of columns."""

    groups: int
    splits: int
    blocks: int
    block_width: int

    @staticmethod
    def choose(plan: CpuPlan, algorithm: Bilinear, tile: Tile, workers: int) -> "_Jobs":
        patches, depth, columns = (loop.extent for loop in algorithm.loops)
        tiles, panels = tile.count(patches), tile.panels(columns)
        # Every group streams all the weights, so large ones want long groups, even if those leave the cache.
        wanted = 12 if depth * columns <= 64**2 else 24 if depth * columns <= 128**2 else 48
        groups = -(-patches // plan.knob("group", [wanted, 12, 24, 48, 96, 192]))
        groups = min(-(-groups // workers) * workers if groups > 1 else 1, tiles)
        splits = workers // math.gcd(workers, groups)
        most_panels = max(plan.knob("block", [64, 32, 128]) // tile.width, 1)
        width = -(-panels // (-(-panels // (most_panels * splits)) * splits)) * tile.width
        return _Jobs(groups, splits, -(-columns // width), width)


def write_bilinear(plan: CpuPlan, algorithm: Bilinear) -> None:
    (patch, depth, columns), weights = algorithm.loops, algorithm.kernel.operands[1].constant
    assert weights is not None
    tile = plan.knob("tile", tiles_for(plan.isa, patch.extent, columns.extent))
    plan.notes.append(str(tile))
    workers = plan.workers_for(algorithm.cycles(plan))
    jobs = _Jobs.choose(plan, algorithm, tile, workers)
    block, point, origin = Loop("block", jobs.blocks), Loop("point", algorithm.points), Loop("origin", patch.extent)
    slab, panels = depth.extent * jobs.block_width, jobs.block_width // tile.width
    packed = plan.packed(weights, algorithm.packing(tile.width, panels), DType.f32, block.extent * point.extent * slab)
    group_size = -(-tile.count(patch.extent) // jobs.groups) * tile.height

    with plan.phase(workers) as (scope, team):

        def planes(channels: int) -> Points:
            """`[points, patches of the group, channels]`."""
            size = odd_lines(group_size * channels)
            buffer = plan.scratch(scope, team, DType.f32, point.extent * size)
            return lambda point, channel: load(buffer, point * size + (patch.index - origin.index) * channels + channel)

        inputs, sums, function = planes(depth.extent), planes(jobs.block_width), scope.function
        left, destination = inputs(point.index, depth.index), sums(point.index, Index())
        product = Product(tile, patch, depth, jobs.block_width, left, packed, flat([block, point]) * slab, destination)
        with team.loops(function, [jobs.groups, jobs.splits]) as (group, split):
            tiles = part(tile.count(patch.extent), jobs.groups, group)
            first, last = (function.bind(tile.first_row(patch.extent, number)) for number in tiles)
            job = scope.at(origin, first)
            with function.span(first, last, "patch") as counter:
                algorithm.transform_input(job.at(patch, counter), inputs)
            with function.span(*part(jobs.blocks, jobs.splits, split), "block") as number:
                with job.at(block, number).over(point) as at_point:
                    emit_tiles(at_point, product, tiles, (0, panels), prefetch=True)
                with function.span(first, last, "patch") as counter:
                    algorithm.transform_output(job.at(patch, counter), sums, number, jobs.block_width)
