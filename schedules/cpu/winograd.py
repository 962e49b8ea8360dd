"""3x3 convolution by Winograd's minimal filtering, which for 4x4 outputs takes 36 multiplications in place of 144.

A job transforms a group of patches of the image. Then, for one block of output channels after another, it
multiplies at each of the transform's points, and transforms back into the epilogue. All of that stays in cache.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from foldwise.compiler.codegen.terms import Term, least, like
from foldwise.compiler.ir import Array, DType
from foldwise.compiler.ir.index import Index, Loop, flat, ravel, unravel
from foldwise.compiler.kernels.contractions import Contraction, padded_pixel
from foldwise.compiler.kernels.expressions import Buffer, Expr, cast, load
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.kernels.packing import WinogradPanels
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.kernels.winograd import transforms
from foldwise.compiler.ops import Conv
from foldwise.schedules.cpu.matmul import part, suits_tiles
from foldwise.schedules.cpu.nests import emit_nest
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.staging import finishing_along_rows, runs_along_last_axis, stage
from foldwise.schedules.cpu.tiles import Product, Span, Tile, column_cases, emit_tiles, tiles_for
from foldwise.schedules.cpu.vectors import VectorScope

_LINE = 16  # floats: the transforms work on a cache line at a time
_SIZES = (2, 4, 6)
_TRANSFORM_CYCLES = 4  # for each vector at each point
_WEIGHT_BYTES_PER_CYCLE = 5  # from memory, since a whole model's weights are past any cache
_LEAST_GAIN = 1.1


@dataclass(frozen=True)
class _Shape:
    """A convolution cut into patches that each make `size` by `size` outputs."""

    kernel: Kernel
    conv: Conv
    size: int

    @property
    def side(self) -> int:
        return self.size + 2

    @property
    def grid(self) -> tuple[int, ...]:
        """Items, then the outputs along any further axes, then the patches down and across."""
        *leading, height, width = self.conv.output_image
        return (self.kernel.shape[0], *leading, -(-height // self.size), -(-width // self.size))

    @property
    def patch(self) -> Loop:
        return Loop("patch", math.prod(self.grid))

    @property
    def depth(self) -> Loop:
        """The input channels, for each tap along any further axes."""
        return Loop("depth", self.kernel.operands[1].shape[1] // 9)

    @property
    def outputs(self) -> int:
        return self.kernel.shape[2]

    def cycles(self, plan: CpuPlan) -> float:
        patches, inputs, points = self.patch.extent, self.depth.extent, self.side**2
        products = points * inputs * tiles_for(plan.isa, patches, self.outputs)[0].cycles(patches, self.outputs)
        transforming = points * patches * (inputs + self.outputs) / plan.isa.lanes * _TRANSFORM_CYCLES
        return _overlapped(products, 4 * points * inputs * self.outputs) + transforming


def _overlapped(cycles: float, weight_bytes: int) -> float:
    return math.hypot(cycles, weight_bytes / _WEIGHT_BYTES_PER_CYCLE)


def _choose_size(plan: CpuPlan) -> int:
    """0 stands for the direct convolution."""
    kernel, conv = plan.kernel, plan.kernel.anchor
    if not isinstance(conv, Conv) or plan.machine.precision == "exact" or not suits_tiles(plan):
        return 0
    (_, _, inputs), (groups, depth, outputs) = (operand.shape for operand in kernel.operands)
    if (conv.kernel[-2:], conv.strides[-2:], conv.dilations[-2:]) != ((3, 3), (1, 1), (1, 1)):
        return 0
    if groups > 1 or inputs < _LINE or not kernel.operands[1].constant:
        return 0
    rows = Contraction(kernel).row.extent
    direct = _overlapped(depth * tiles_for(plan.isa, rows, outputs)[0].cycles(rows, outputs), 4 * depth * outputs)
    cycles = {0: direct} | {size: _Shape(kernel, conv, size).cycles(plan) * _LEAST_GAIN for size in _SIZES}
    return plan.knob("winograd", sorted(cycles, key=cycles.__getitem__))


def pays(plan: CpuPlan) -> bool:
    return _choose_size(plan) > 0


def write_winograd(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        image, weights = kernel.operands
        if not runs_along_last_axis(image, _LINE):
            kernel = replace(kernel, operands=(stage(plan, image), weights))
        assert isinstance(kernel.anchor, Conv)
        _Writer(plan, _Shape(kernel, kernel.anchor, _choose_size(plan))).write()


class _Writer:
    def __init__(self, plan: CpuPlan, shape: _Shape) -> None:
        self.plan, self.shape = plan, shape
        patches, outputs = shape.patch.extent, shape.outputs
        self.tile: Tile = plan.knob("tile", tiles_for(plan.isa, patches, outputs))
        plan.notes += [f"F({shape.size},3)", str(self.tile)]
        self.workers = plan.workers_for(shape.cycles(plan))
        self.origin = Loop("origin", patches)
        """The group's first patch."""

        # Every group streams all the weights, so deep convolutions want long groups even if those leave the cache.
        wanted = 24 if shape.depth.extent * outputs <= 128 * 128 else 48
        tiles, most_patches = self.tile.count(patches), plan.knob("group", [wanted, 12, 24, 48, 96])
        self.groups = min(-(-patches // most_patches), tiles)
        if self.groups > 1:
            self.groups = min(-(-self.groups // self.workers) * self.workers, tiles)
        self.group_size = -(-tiles // self.groups) * self.tile.height
        self.splits = self.workers // math.gcd(self.workers, self.groups)
        most_panels = max(plan.knob("block", [64, 32, 128]) // self.tile.width, 1)
        blocks = -(-self.tile.panels(outputs) // (most_panels * self.splits)) * self.splits
        self.block_width = -(-self.tile.panels(outputs) // blocks) * self.tile.width
        self.blocks = -(-outputs // self.block_width)

    def write(self) -> None:
        plan, shape, tile, points = self.plan, self.shape, self.tile, self.shape.side**2
        constant = shape.kernel.operands[1].constant
        assert constant is not None
        slab = shape.depth.extent * self.block_width
        packing = WinogradPanels(
            shape.size, tile.width, self.block_width // tile.width, shape.kernel.operands[0].shape[2]
        )
        filters = plan.packed(constant, packing, DType.f32, self.blocks * points * slab)
        block, point = Loop("block", self.blocks), Loop("point", points)

        with plan.phase(self.workers) as (scope, team):
            function = scope.function
            inputs = plan.scratch(scope, team, DType.f32, points * self._plane(shape.depth.extent))
            sums = plan.scratch(scope, team, DType.f32, points * self._plane(self.block_width))
            product = Product(
                tile,
                shape.patch,
                shape.depth,
                self.block_width,
                load(inputs, self._position(point.index, shape.depth.index, shape.depth.extent)),
                filters,
                flat([block, point]) * slab,
                lambda element, column: Store(sums, self._position(point.index, column, self.block_width), element),
            )
            with team.loops(function, [self.groups, self.splits]) as (group, split):
                tiles = part(tile.count(shape.patch.extent), self.groups, group)
                first, last = (function.bind(tile.first_row(shape.patch.extent, number)) for number in tiles)
                job = scope.at(self.origin, first)
                self._transform_inputs(job, (first, last), inputs)
                with function.span(*part(self.blocks, self.splits, split), "block") as number:
                    with job.at(block, number).over(point) as at_point:
                        emit_tiles(at_point, product, tiles, (0, tile.panels(self.block_width)), prefetch=True)
                    self._transform_outputs(job, (first, last), sums, number)

    def _plane(self, channels: int) -> int:
        """An odd count of lines, so that the planes fall into different sets of the cache."""
        return (-(-self.group_size * channels // _LINE) | 1) * _LINE

    def _position(self, point: Index, channel: Index, channels: int) -> Index:
        return point * self._plane(channels) + (self.shape.patch.index - self.origin.index) * channels + channel

    def _transform_inputs(self, scope: VectorScope, patches: Span, inputs: Buffer) -> None:
        shape, conv, image, function = self.shape, self.shape.conv, self.shape.kernel.operands[0], scope.function
        item, *outputs, down, across = unravel(shape.patch.index, shape.grid)
        taps, channel = [Loop(f"tap{n}", size) for n, size in enumerate(conv.kernel[:-2])], Loop("in", image.shape[2])
        steps = zip(outputs, conv.strides, taps, conv.dilations, strict=False)
        leading = [output * stride + tap.index * dilation for output, stride, tap, dilation in steps]

        def pixel(y: Index, x: Index) -> Expr:
            place = [*leading, down * shape.size + y, across * shape.size + x]
            return cast(padded_pixel(conv, image, item, place, channel.index), DType.f32)

        def place(y: Index, x: Index) -> tuple[Buffer, Index]:
            return inputs, self._position(y * shape.side + x, flat([*taps, channel]), shape.depth.extent)

        with function.span(*patches, "patch") as patch, scope.at(shape.patch, patch).over(*taps) as at_tap:
            _transform(at_tap, channel, transforms(shape.size).input, _input_rows, pixel, place)

    def _transform_outputs(self, scope: VectorScope, patches: Span, sums: Buffer, block: Term) -> None:
        shape, width, function = self.shape, self.block_width, scope.function
        pixels, channel = function.local("pixels", DType.f32, shape.size**2 * width), Loop("out", width)
        item, *leading, down, across = unravel(shape.patch.index, shape.grid)
        y, x = Loop("y", shape.size), Loop("x", shape.size)
        row, column = (Loop(name, size) for name, size in zip("hw", shape.conv.output_image[-2:], strict=True))

        def point(y: Index, x: Index) -> Expr:
            return load(sums, self._position(y * shape.side + x, channel.index, width))

        def place(y: Index, x: Index) -> tuple[Buffer, Index]:
            return pixels, (y * shape.size + x) * width + channel.index

        with function.span(*patches, "patch") as patch:
            scope = scope.at(shape.patch, patch)
            _transform(scope, channel, transforms(shape.size).output, _output_rows, point, place)
            top, left = (function.bind(scope.index(index * shape.size)) for index in (down, across))
            with (
                function.loop(least(shape.size, row.extent - top), "y") as dy,
                function.loop(least(shape.size, column.extent - left), "x") as dx,
            ):
                scope = scope.at(y, dy).at(x, dx).at(row, top + dy).at(column, left + dx)
                pixel = ravel([*leading, row.index, column.index], shape.conv.output_image)
                for case, first, lane in column_cases(scope, shape.outputs, width, block):
                    element = load(pixels, flat([y, x]) * width + lane.index)
                    emit_nest(case, [lane], shape.kernel.finish(element, item, pixel, first + lane.index))


def _transform(
    scope: VectorScope,
    channel: Loop,
    matrix: Array,
    multiply: Callable[[VectorScope, Array, Sequence[Term]], list[Term]],
    element: Callable[[Index, Index], Expr],
    place: Callable[[Index, Index], tuple[Buffer, Index]],
) -> None:
    """`matrix @ elements @ matrix.T` for each channel: first down the columns, then along the rows."""
    function, (size, side), width = scope.function, map(int, matrix.shape), min(_LINE, channel.extent)
    halfway, start = function.local("halfway", DType.f32, size * side * width), Loop("start", channel.extent)
    y, x = Loop("down", size), Loop("along", side)

    def between(y: Index, x: Index) -> Index:
        return (y * side + x) * width + channel.index - start.index

    with function.loop(-(-channel.extent // width), "line") as line:
        first = function.bind(least(line * width, channel.extent - width))
        scope = scope.at(start, first).across(channel, first, width)
        with scope.over(x) as column:
            values = [column.value(element(Index(n), x.index)) for n in range(side)]
            for n, value in enumerate(multiply(column, matrix, values)):
                column.write(halfway, between(Index(n), x.index), value)
        with scope.over(y) as row:
            values = [row.value(load(halfway, between(y.index, Index(n)))) for n in range(side)]
            for n, value in enumerate(multiply(row, matrix, values)):
                row.write(*place(y.index, Index(n)), value)


def _input_rows(scope: VectorScope, matrix: Array, values: Sequence[Term]) -> list[Term]:
    """The rows of the points `p` and `-p` are the sum and the difference of the same two parts."""
    results = [_dot(scope, matrix[0], values)]
    for plus, minus in zip(matrix[1:-1:2], matrix[2:-1:2], strict=True):
        common, opposed = _dot(scope, (plus + minus) / 2, values), _dot(scope, (plus - minus) / 2, values)
        results += [common + opposed, common - opposed]
    return [*results, _dot(scope, matrix[-1], values)]


def _output_rows(scope: VectorScope, matrix: Array, values: Sequence[Term]) -> list[Term]:
    """Even powers need only the sum of the values at `p` and `-p`, and odd powers their difference."""
    pairs = list(zip(values[1:-1:2], values[2:-1:2], strict=True))
    folded = [
        [scope.function.bind(term) for term in terms] for terms in zip(*((a + b, a - b) for a, b in pairs), strict=True)
    ]
    return [
        _dot(scope, np.r_[row[0], row[1:-1:2], row[-1]], [values[0], *folded[power % 2], values[-1]])
        for power, row in enumerate(matrix)
    ]


def _dot(scope: VectorScope, weights: Array, values: Sequence[Term]) -> Term:
    terms = [(float(weight), value) for weight, value in zip(weights, values, strict=True) if weight]
    (weight, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total * weight
    for weight, value in others:
        total = total + value if weight == 1 else scope.arithmetic.fma(value, like(value, weight), total)
    return scope.function.bind(total)
