"""The transforms of a patch and of a filter into points, and of the products at those points into outputs."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from foldwise.compiler.codegen.terms import Term, like
from foldwise.compiler.ir import Array, DType
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.kernels.expressions import Buffer, Expr, Load, load
from foldwise.compiler.kernels.winograd import transforms
from foldwise.schedules.cpu.tiles import LINE
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.cpu.winograd.patches import Patches

Points = Callable[[Index, Index], Load]
"""The current patch's element at a point and a channel."""


def transform_input(scope: VectorScope, patches: Patches, points: Points) -> None:
    """At each of the further taps, or only at the first if patches overlap."""

    def point(y: Index, x: Index) -> Load:
        return points(y * patches.side + x, flat([*patches.taps, patches.channel]))

    with nullcontext(scope.at(patches.taps[0], 0)) if patches.overlap else scope.over(*patches.taps) as at_tap:
        _transform(at_tap, patches.channel, transforms(patches.size).input, _input_rows, patches.pixel, point)


def transform_output(scope: VectorScope, patches: Patches, points: Points, pixels: Buffer) -> None:
    """Into `[size, size, columns of a block]`."""
    channel = Loop("out", pixels.size // patches.size**2)

    def point(y: Index, x: Index) -> Expr:
        return points(y * patches.side + x, channel.index)

    def pixel(y: Index, x: Index) -> Load:
        return load(pixels, (y * patches.size + x) * channel.extent + channel.index)

    _transform(scope, channel, transforms(patches.size).output, _output_rows, point, pixel)


def transform_filter_row(scope: VectorScope, size: int, row: int, tap: Callable[[int, int], Expr]) -> list[Term]:
    """The points in that row, from a filter's tap at each `y` and `x`."""
    matrix = transforms(size).filter
    used = np.flatnonzero(matrix[row]).tolist()
    columns = [_dot(scope, matrix[row, used], [scope.value(tap(y, x)) for y in used]) for x in range(3)]
    return _input_rows(scope, matrix, columns)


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
