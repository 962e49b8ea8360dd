"""3x3 convolution by Winograd's minimal filtering, which for 4x4 outputs takes 36 multiplications in place of 144.

The image is cut into patches, and each is transformed into some count of points. At each point it is multiplied by
transformed weights, and then the products are transformed back. A job takes a group of patches through all of that,
one block of columns after another, so that nothing in between leaves the cache.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

from tvm import tirx

from foldwise.compiler.codegen.terms import Term, equal, least, lift
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat, ravel
from foldwise.compiler.ir.sizes import is_open
from foldwise.compiler.kernels.expressions import ZERO, Buffer, load
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.kernels.winograd import MINUS_ONE
from foldwise.compiler.ops import Conv
from foldwise.schedules.cpu.matmul import against_tiles
from foldwise.schedules.cpu.nests import emit_nest
from foldwise.schedules.cpu.plan import CpuPlan, part
from foldwise.schedules.cpu.staging import finishing_along_rows, with_contiguous_left
from foldwise.schedules.cpu.tiles import LINE, Product, column_cases, emit_tiles, odd_lines
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.cpu.winograd.filters import PackedFilters
from foldwise.schedules.cpu.winograd.guard import Guard
from foldwise.schedules.cpu.winograd.jobs import Jobs, cycles_of, is_packed, plain_cycles, tiles_of
from foldwise.schedules.cpu.winograd.late_filters import FiltersByRows, WholeFilters
from foldwise.schedules.cpu.winograd.patches import Patches
from foldwise.schedules.cpu.winograd.transforms import Points, transform_input, transform_output

_SIZES = (2, 4, 6)
_LEAST_GAIN = 1.1  # over the plain product, which is more accurate and has smaller weights


def find(plan: CpuPlan) -> Patches | str:
    """The fastest size of patch by estimate, unless the plain product is faster."""
    conv, (image, weights) = plan.kernel.anchor, plan.kernel.operands
    assert isinstance(conv, Conv)
    if (conv.kernel[-2:], conv.strides[-2:], conv.dilations[-2:]) != ((3, 3), (1, 1), (1, 1)):
        return "it is not 3x3 with a stride and a dilation of 1"
    if plan.machine.precision == "exact":
        return 'precision is "exact"'
    if objection := against_tiles(plan):
        return objection
    if weights.quantised:
        return "its weights are quantised"
    if is_open(*weights.shape):
        return "its weights have an open size"
    if weights.shape[0] != 1:
        return "it has groups"
    if image.shape[2] < LINE:
        return f"it has under {LINE} channels"
    options = [Patches(plan.kernel, conv, size) for size in _SIZES]
    cycles: dict[Patches | None, float] = {each: cycles_of(plan, each) * _LEAST_GAIN for each in options}
    cycles[None] = plain_cycles(plan)
    chosen = plan.knob("winograd", sorted(cycles, key=cycles.__getitem__))
    return "the plain product is faster, by estimate or by tuning" if chosen is None else chosen


def write_winograd(plan: CpuPlan, patches: Patches) -> None:
    plan.notes.append(str(patches))
    with finishing_along_rows(plan) as kernel:
        _write(plan, replace(patches, kernel=with_contiguous_left(plan, kernel)))


def _write(plan: CpuPlan, patches: Patches) -> None:
    patch, depth = patches.patch, patches.depth
    tile = plan.knob("tile", tiles_of(plan, patches))
    plan.notes.append(str(tile))
    workers = plan.workers_for(cycles_of(plan, patches))
    jobs = Jobs.choose(plan, patches, tile, workers)
    width, panels = jobs.block_width, jobs.block_width // tile.width
    kind = PackedFilters if is_packed(plan, patches) else FiltersByRows if jobs.transform_filters else WholeFilters
    filters = kind(plan, patches, tile, jobs)
    block, point, origin = filters.block, filters.point, Loop("origin", patch.extent)
    group_size, member = jobs.group_size, patch.index - origin.index

    with plan.phase(workers) as (scope, team):

        def scratch(size: int) -> Buffer:
            return plan.scratch(scope, team, DType.f32, size)

        def planes(channels: int, patches: int) -> Points:
            """`[points, patches, channels]`."""
            size = odd_lines(patches * channels)
            buffer = scratch(point.extent * size)
            return lambda point, channel: load(buffer, point * size + member * channels + channel)

        inputs = planes(patches.channel.extent if patches.overlap else depth.extent, group_size + patches.overlap)
        sums, function = planes(width, group_size), scope.function
        _clear_idle_points(scope, patches, point, sums(Index(), Index()).buffer)
        pixels = scope.regrouping("pixels", patches.size**2 * width)
        verdict = load(plan.scratch(scope, team, DType.bool, group_size), member)
        guard = Guard(filters, verdict, scratch)
        left, destination = inputs(point.index, depth.index), sums(point.index, Index())
        right = filters.transformed(scratch)
        product = Product(tile, patch, depth, width, left, right.buffer, right.index, destination)
        with team.loops(function, [jobs.groups, jobs.splits]) as (group, split):
            tiles = part(tile.count(patch.extent), jobs.groups, group)
            first, last = (function.bind(tile.first_row(patch.extent, number)) for number in tiles)
            job, failed = scope.at(origin, first), function.variable(function.as_index(0))
            end = least(last + patches.overlap, patch.extent) if patches.overlap else last
            with function.span(first, end, "patch") as counter:
                at_patch = job.at(patch, counter)
                with _if_it_has_outputs(at_patch, patches, counter < last):
                    failed.set(failed.get() + 1 - function.as_index(guard.judge(at_patch.nested())))
                transform_input(at_patch, patches, inputs)
            with function.span(*part(jobs.blocks, jobs.splits, split), "block") as number:
                at_block = job.at(block, number)
                with (
                    function.when(failed.get() < last - first),
                    filters.over_points(at_block, right) as at_point,
                    _if_live(at_point, patches, point),
                ):
                    emit_tiles(at_point, product, tiles, (0, panels), prefetch=not jobs.transform_filters)
                with function.when(failed.get() > 0):
                    guard.fetch_taps(at_block)
                with (
                    function.span(first, last, "patch") as counter,
                    _if_it_has_outputs(at_patch := at_block.at(patch, counter), patches),
                ):
                    with function.when(at_patch.value(verdict) > 0):
                        transform_output(at_patch.nested(), patches, sums, pixels)
                    with function.otherwise():
                        guard.convolve_directly(at_patch.nested(), pixels)
                    _finish(at_patch, patches, pixels, number)


def _if_it_has_outputs(scope: VectorScope, patches: Patches, *conditions: Term) -> AbstractContextManager[None]:
    if not patches.overlap:
        return nullcontext()
    is_inside = scope.index(patches.place[1]) < lift(patches.conv.output_image[0])
    return scope.function.when(tirx.all(is_inside, *conditions))


def _is_idle(scope: VectorScope, patches: Patches, point: Loop) -> Term:
    place = zip(divmod(point.index, patches.side), patches.is_doubled, strict=True)
    return tirx.any(*(equal(scope.index(index), MINUS_ONE) for index, is_doubled in place if is_doubled))


def _if_live(scope: VectorScope, patches: Patches, point: Loop) -> AbstractContextManager[None]:
    return scope.function.when(tirx.Not(_is_idle(scope, patches, point))) if any(patches.is_doubled) else nullcontext()


def _clear_idle_points(scope: VectorScope, patches: Patches, point: Loop, sums: Buffer) -> None:
    """No product writes their sums."""
    if any(patches.is_doubled):
        element = Loop("sum", sums.size // point.extent)
        with scope.over(point) as at_point, scope.function.when(_is_idle(at_point, patches, point)):
            emit_nest(at_point, [element], Store(sums, flat([point, element]), ZERO))


def _finish(scope: VectorScope, patches: Patches, pixels: Buffer, block: Term) -> None:
    """The epilogue of the scope's patch in that block of columns. `pixels` is `[size, size, columns of a block]`."""
    function, size, image = scope.function, patches.size, patches.conv.output_image
    item, *leading, down, across = patches.place
    leading = [index.within(size) for index, size in zip(leading, image, strict=False)]
    y, x, row, column = Loop("y", size), Loop("x", size), Loop("h", image[-2]), Loop("w", image[-1])
    top, left = (function.bind(scope.index(index * size)) for index in (down, across))
    width = pixels.size // size**2
    with (
        function.loop(least(size, lift(row.extent) - top), "y") as dy,
        function.loop(least(size, lift(column.extent) - left), "x") as dx,
    ):
        scope = scope.at(y, dy).at(x, dx).at(row, top + dy).at(column, left + dx)
        place = ravel([*leading, row.index, column.index], image)
        for case, first, lane in column_cases(scope, patches.columns, width, block):
            element = load(pixels, flat([y, x]) * width + lane.index)
            emit_nest(case, [lane], patches.kernel.finish(element, item, place, first + lane.index))
