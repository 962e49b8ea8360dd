"""3x3 convolution by Winograd's minimal filtering, which for 4x4 outputs takes 36 multiplications in place of 144."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from foldwise.compiler.codegen.terms import Term, least, like
from foldwise.compiler.ir import Array, DType
from foldwise.compiler.ir.index import Index, Loop, flat, ravel, unravel
from foldwise.compiler.kernels.contractions import padded_pixel
from foldwise.compiler.kernels.expressions import Expr, Load, cast, load
from foldwise.compiler.kernels.packing import Packing, WinogradPanels
from foldwise.compiler.kernels.winograd import transforms
from foldwise.compiler.ops import Conv
from foldwise.schedules.cpu.bilinear import Bilinear, Points, choose, may_transform, write_bilinear
from foldwise.schedules.cpu.nests import emit_nest
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.staging import finishing_along_rows, with_contiguous_left
from foldwise.schedules.cpu.tiles import LINE, column_cases
from foldwise.schedules.cpu.vectors import VectorScope

_SIZES = (2, 4, 6)


@dataclass(frozen=True)
class Winograd(Bilinear):
    """Each patch makes `size` by `size` outputs of the last two axes. Taps along any others count as depth."""

    conv: Conv
    size: int
    least_gain = 1.1

    @property
    def side(self) -> int:
        return self.size + 2

    @property
    def points(self) -> int:
        return self.side**2

    @property
    def grid(self) -> tuple[int, ...]:
        """Items, then the outputs along any further axes, then the patches down and across."""
        *leading, height, width = self.conv.output_image
        return (self.kernel.shape[0], *leading, -(-height // self.size), -(-width // self.size))

    @property
    def loops(self) -> tuple[Loop, Loop, Loop]:
        _, depth, outputs = self.kernel.operands[1].shape
        return Loop("patch", math.prod(self.grid)), Loop("depth", depth // 9), Loop("output", outputs)

    def packing(self, width: int, panels: int) -> Packing:
        return WinogradPanels(self.size, width, panels, channels=self.kernel.operands[0].shape[2])

    def transform_input(self, scope: VectorScope, points: Points) -> None:
        conv, image = self.conv, self.kernel.operands[0]
        item, *outputs, down, across = unravel(self.loops[0].index, self.grid)
        taps, channel = [Loop(f"tap{n}", size) for n, size in enumerate(conv.kernel[:-2])], Loop("in", image.shape[2])
        steps = zip(outputs, conv.strides, taps, conv.dilations, strict=False)
        leading = [output * stride + tap.index * dilation for output, stride, tap, dilation in steps]

        def pixel(y: Index, x: Index) -> Expr:
            place = [*leading, down * self.size + y, across * self.size + x]
            return cast(padded_pixel(conv, image, item, place, channel.index), DType.f32)

        def point(y: Index, x: Index) -> Load:
            return points(y * self.side + x, flat([*taps, channel]))

        with scope.over(*taps) as at_tap:
            _transform(at_tap, channel, transforms(self.size).input, _input_rows, pixel, point)

    def transform_output(self, scope: VectorScope, points: Points, block: Term, width: int) -> None:
        function, size, image = scope.function, self.size, self.conv.output_image
        pixels, channel = scope.regrouping("pixels", size**2 * width), Loop("out", width)

        def point(y: Index, x: Index) -> Expr:
            return points(y * self.side + x, channel.index)

        def pixel(y: Index, x: Index, channel: Index = channel.index) -> Load:
            return load(pixels, (y * size + x) * width + channel)

        _transform(scope, channel, transforms(size).output, _output_rows, point, pixel)
        item, *leading, down, across = unravel(self.loops[0].index, self.grid)
        y, x, row, column = Loop("y", size), Loop("x", size), Loop("h", image[-2]), Loop("w", image[-1])
        top, left = (function.bind(scope.index(index * size)) for index in (down, across))
        with (
            function.loop(least(size, row.extent - top), "y") as dy,
            function.loop(least(size, column.extent - left), "x") as dx,
        ):
            scope = scope.at(y, dy).at(x, dx).at(row, top + dy).at(column, left + dx)
            place = ravel([*leading, row.index, column.index], image)
            for case, first, lane in column_cases(scope, self.kernel.shape[2], width, block):
                element = pixel(y.index, x.index, lane.index)
                emit_nest(case, [lane], self.kernel.finish(element, item, place, first + lane.index))

    def __str__(self) -> str:
        return f"F({self.size},3)"


def find(plan: CpuPlan) -> Winograd | None:
    conv = plan.kernel.anchor
    if not isinstance(conv, Conv) or not may_transform(plan) or plan.kernel.operands[0].shape[2] < LINE:
        return None
    if (conv.kernel[-2:], conv.strides[-2:], conv.dilations[-2:]) != ((3, 3), (1, 1), (1, 1)):
        return None
    return choose(plan, "winograd", [Winograd(plan.kernel, conv, size) for size in _SIZES])


def write_winograd(plan: CpuPlan, algorithm: Winograd) -> None:
    plan.notes.append(str(algorithm))
    with finishing_along_rows(plan) as kernel:
        write_bilinear(plan, replace(algorithm, kernel=with_contiguous_left(plan, kernel)))


def _transform(
    scope: VectorScope,
    channel: Loop,
    matrix: Array,
    multiply: Callable[[VectorScope, Array, Sequence[Term]], list[Term]],
    source: Callable[[Index, Index], Expr],
    target: Callable[[Index, Index], Load],
) -> None:
    """`matrix @ source @ matrix.T` for a cache line of channels at a time: down the columns, then along the rows."""
    size, side = map(int, matrix.shape)
    halfway, lane = scope.function.local("halfway", DType.f32, size * side * LINE), Loop("first", channel.extent)
    y, x = Loop("down", size), Loop("along", side)

    def between(y: Index, x: Index) -> Load:
        return load(halfway, (y * side + x) * LINE + channel.index - lane.index)

    def emit(scope: VectorScope, sources: list[Expr], targets: list[Load]) -> None:
        for place, value in zip(targets, multiply(scope, matrix, list(map(scope.value, sources))), strict=True):
            scope.write(place.buffer, place.index, value)

    ins, outs = list(map(Index, range(side))), list(map(Index, range(size)))
    with scope.in_vectors(channel, LINE) as line:
        line = line.at(lane, line.first_lane)
        with line.over(x) as column:
            emit(column, [source(n, x.index) for n in ins], [between(n, x.index) for n in outs])
        with line.over(y) as row:
            emit(row, [between(y.index, n) for n in ins], [target(y.index, n) for n in outs])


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
