"""Resampling, one axis at a time.

`positions` says where on the input's axis each output lies; `nearest` and `interpolate` read those positions.
`resize` joins the two for the common cases. Indices and weights are constants, unless they depend on an open size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.interpreter import evaluate
from foldwise.compiler.ir import Array, DType, Node, as_shape
from foldwise.compiler.ir.sizes import OpenSizeError, hint, is_open, larger, provably, smaller
from foldwise.compiler.nn.precision import in_f32
from foldwise.compiler.ops.composite import Composite

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn", "align_corners", "asymmetric"
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUNDINGS: dict[Nearest, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda at: ops.apply("ceil", ops.sub(at, 0.5)),
    "round_prefer_ceil": lambda at: ops.apply("floor", ops.add(at, 0.5)),
    "floor": lambda at: ops.apply("floor", at),
    "ceil": lambda at: ops.apply("ceil", at),
}
_FINEST_STEP = 1024  # of a scale whose product with a size needs no rounding


@dataclass(frozen=True)
class Filter:
    """The weight of an input at each distance from a position. It is zero from `radius` on."""

    radius: int
    weight: Callable[[Node], Node]


LINEAR = Filter(1, lambda distance: ops.sub(1, distance))


def cubic(a: float = -0.75) -> Filter:
    """Keys' cubic: `a` is -0.75 in PyTorch and ggml, and -0.5 in Pillow."""

    def weight(d: Node) -> Node:
        near = ops.add(ops.mul(ops.mul(ops.sub(ops.mul(d, a + 2), a + 3), d), d), 1)
        far = ops.mul(ops.sub(ops.mul(ops.add(ops.mul(ops.sub(d, 5), d), 8), d), 4), a)
        return ops.select(ops.apply("le", d, 1), near, far)

    return Filter(2, weight)


def scaled_size(length: int, scale: float, dtype: DType) -> int:
    """Their product in floats of `dtype`, rounded down."""
    if not is_open(length):
        return math.floor(float(np.multiply(length, scale, dtype=dtype.numpy)))
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator > _FINEST_STEP:
        raise OpenSizeError(f"the open size {length} can be scaled by a multiple of 1/{_FINEST_STEP}, not by {scale}")
    return length * numerator // denominator


@dataclass(frozen=True)
class Bilinear(Composite):
    """Linear resampling of the last two axes, by the ratios of the sizes."""

    keyword = "bilinear"
    height: int
    width: int
    align_corners: bool = False
    f32_positions: bool = False

    def decompose(self, x: Node) -> Node:
        if x.rank < 2 or x.size == 0 or provably(self.height < 1) or provably(self.width < 1):
            raise ShapeError(f"cannot resize {x.type} to {self.height} by {self.width}")
        shape = (*x.shape[:-2], self.height, self.width)
        coordinates: Coordinates = "align_corners" if self.align_corners else "half_pixel"
        return _resampled(x, shape, LINEAR, coordinates, f32_positions=self.f32_positions)


def resize(
    x: Node,
    shape: Sequence[int],
    method: Nearest | Filter,
    coordinates: Coordinates = "half_pixel",
    *,
    scales: Sequence[float | None] | None = None,
    antialias: bool = False,
    exclude_outside: bool = False,
    f32_positions: bool = False,
) -> Node:
    """`x` resampled to `shape`. `scales`, one for each axis, replace the ratios of the sizes in placing the outputs."""
    if len(shape) != x.rank or any(provably(size < 0) for size in shape) or (x.size == 0 and 0 not in shape):
        raise ShapeError(f"cannot resize {x.type} to {list(shape)}")
    if x.type.with_shape(shape).size == 0:
        return ops.full(tuple(shape), 0, x.dtype)
    if method is LINEAR and x.rank > 1 and x.shape[:-2] == tuple(shape[:-2]) and not (antialias or exclude_outside):
        by_sizes = scales is None or list(scales) == list(map(ratio, shape, x.shape))
        is_wide = all(provably(size > 1) for size in shape[-2:])
        is_usual = coordinates in ("half_pixel", "align_corners") or (coordinates == "pytorch_half_pixel" and is_wide)
        if by_sizes and is_usual:
            height, width = as_shape(shape[-2:])
            return Bilinear(height, width, coordinates == "align_corners", f32_positions)(x)
    return _resampled(x, shape, method, coordinates, scales, antialias, exclude_outside, f32_positions)


def _resampled(
    x: Node,
    shape: Sequence[int],
    method: Nearest | Filter,
    coordinates: Coordinates,
    scales: Sequence[float | None] | None = None,
    antialias: bool = False,
    exclude_outside: bool = False,
    f32_positions: bool = False,
) -> Node:
    result = x if isinstance(method, str) else ops.cast(x, x.dtype.arithmetic if x.dtype.is_float else DType.f32)
    # Shrinking axes go first, so that no step is larger than it need be.
    for axis in sorted(range(x.rank), key=lambda axis: hint(shape[axis]) / hint(x.shape[axis])):
        length, size = x.shape[axis], shape[axis]
        scale = ratio(size, length) if scales is None else scales[axis]
        if (size, scale) == (length, 1):
            continue
        at = (positions_in_f32 if f32_positions else positions)(length, size, coordinates, scale)
        if not isinstance(method, str):
            stretch = _stretch(length, size, scale) if antialias else 1
            result = interpolate(result, axis, at, method, stretch=stretch, exclude_outside=exclude_outside)
        elif scale and scale == ratio(size, length) and _always_repeats(scale, coordinates, method):
            result = ops.repeat(result, ops.replaced((1,) * x.rank, axis, int(scale)))
        else:
            result = nearest(result, axis, at, method)
    return ops.cast(result if result.dtype is x.dtype or x.dtype.is_float else ops.apply("round", result), x.dtype)


def ratio(size: int, length: int) -> float | None:
    """`size / length`, unless that differs from call to call."""
    return hint(size) / hint(length) if size * hint(length) == length * hint(size) else None


def positions(length: int, size: int, coordinates: Coordinates, scale: float | None) -> Node:
    """Where each of `size` outputs lies, in f64, on an axis whose elements are at 0, 1, ..., `length - 1`.

    With no `scale`, it is the ratio of the sizes.
    """
    outputs = ops.cast(ops.iota((size,), 0), DType.f64)
    old, new = ops.scalar(length, DType.f64), ops.scalar(size, DType.f64)

    def unscaled(distance: Node) -> Node:
        """A tie between two inputs must stay one: divide whole numbers last, and trust a scale to f32 only."""
        by_sizes = ops.div(ops.mul(distance, old), new)
        if scale in (None, ratio(size, length)):
            return by_sizes
        by_scale = ops.cast(ops.cast(ops.div(distance, scale), DType.f32), DType.f64)
        return ops.select(ops.apply("eq", ops.div(new, old), scale), by_sizes, by_scale)

    match coordinates:
        case "align_corners":
            return ops.div(ops.mul(outputs, length - 1), larger(size - 1, 1))
        case "asymmetric":
            return unscaled(outputs)
        case "tf_half_pixel_for_nn":
            return unscaled(ops.add(outputs, 0.5))
        case "half_pixel_symmetric":
            from_centre = unscaled(ops.sub(ops.add(outputs, 0.5), ops.mul(new, 0.5)))
            return ops.sub(ops.add(from_centre, ops.mul(old, 0.5)), 0.5)
    at = ops.sub(unscaled(ops.add(outputs, 0.5)), 0.5)
    # PyTorch puts a single output at 0.
    return ops.mul(at, smaller(size - 1, 1)) if coordinates == "pytorch_half_pixel" else at


def positions_in_f32(length: int, size: int, coordinates: Coordinates, scale: float | None) -> Node:
    """As `positions`, but each step is rounded as in ONNX Runtime. That settles ties, and shows along a long axis."""
    outputs = ops.cast(ops.iota((size,), 0), DType.f32)
    old, new = ops.scalar(length, DType.f32), ops.scalar(size, DType.f32)
    factor = ops.div(new, old) if scale is None else ops.scalar(scale, DType.f32)
    match coordinates:
        case "align_corners":
            at = ops.div(ops.mul(outputs, length - 1), larger(size - 1, 1))
        case "asymmetric":
            at = ops.div(outputs, factor)
        case "tf_half_pixel_for_nn":
            at = ops.div(ops.add(outputs, 0.5), factor)
        case "half_pixel_symmetric":  # only its offset is found in f32
            offset = ops.mul(ops.mul(old, 0.5), ops.sub(1, ops.div(new, ops.mul(factor, old))))
            offset, outputs, factor = (ops.cast(each, DType.f64) for each in (offset, outputs, factor))
            at = ops.cast(ops.sub(ops.add(offset, ops.div(ops.add(outputs, 0.5), factor)), 0.5), DType.f32)
        case _:
            at = ops.sub(ops.div(ops.add(outputs, 0.5), factor), 0.5)
            at = ops.mul(at, smaller(size - 1, 1)) if coordinates == "pytorch_half_pixel" else at
    return ops.cast(at, DType.f64)


def nearest(x: Node, axis: int, at: Node, rounding: Nearest) -> Node:
    """The elements of `axis` that the positions `at` round to."""
    length = x.shape[axis]
    indices = _clipped(ops.cast(_ROUNDINGS[rounding](at), DType.i64), length)
    if not indices.is_open and not is_open(length) and _is_repeat(_values(indices), length):
        return ops.repeat(x, ops.replaced((1,) * x.rank, axis, indices.size // length))
    return _pick(x, axis, indices)


@in_f32
def interpolate(
    x: Node, axis: int, at: Node, kernel: Filter, *, stretch: float = 1, exclude_outside: bool = False
) -> Node:
    """Floats `x` at the positions `at` of `axis`. A kernel stretched as much as the axis shrinks prevents aliasing.

    Past its ends the axis repeats its edge, or with `exclude_outside` has no weight.
    """
    length, reach = x.shape[axis], math.ceil(kernel.radius * stretch)
    offsets = ops.constant(np.arange(1 - reach, reach + 1)[:, None])
    indices = ops.add(ops.cast(ops.apply("floor", at), DType.i64), offsets)  # [tap, output]
    inside = _clipped(indices, length)
    distances = ops.div(ops.apply("abs", ops.sub(ops.cast(indices, DType.f64), at)), stretch)
    weights = ops.select(ops.apply("lt", distances, kernel.radius), kernel.weight(distances), 0)
    if exclude_outside:
        weights = ops.select(ops.apply("eq", inside, indices), weights, 0)
    totals = ops.reduce("add", weights, [0])
    weights = ops.cast(ops.div(weights, ops.select(ops.apply("eq", totals, 0), 1, totals)), x.dtype)

    along = ops.replaced((1,) * x.rank, axis, at.size)
    terms = [
        ops.mul(_pick(x, axis, tap), weight)
        for tap, weight in zip(_rows(inside, (at.size,)), _rows(weights, along), strict=True)
        if weight.is_open or _values(weight).any()
    ]
    return reduce(ops.add, terms) if terms else ops.full(ops.replaced(x.shape, axis, at.size), 0, x.dtype)


def _stretch(length: int, size: int, scale: float | None) -> float:
    if scale is None:
        raise OpenSizeError(f"antialiasing needs a fixed ratio of sizes, but {length} becomes {size}")
    return max(1 / scale, 1)


def _always_repeats(scale: float, coordinates: Coordinates, rounding: Nearest) -> bool:
    """Unless corners are aligned, a whole factor treats all elements between the ends alike, so three stand for all."""
    if not float(scale).is_integer() or coordinates == "align_corners":
        return False
    at = positions(3, 3 * int(scale), coordinates, scale)
    return _is_repeat(_values(_clipped(_ROUNDINGS[rounding](at), 3)), 3)


def _is_repeat(indices: Array, length: int) -> bool:
    return np.array_equal(indices, np.arange(length).repeat(len(indices) // length))


def _clipped(indices: Node, length: int) -> Node:
    return ops.apply("min", ops.apply("max", indices, 0), length - 1)


def _values(fixed: Node) -> Array:
    return evaluate([fixed], {})[0]


def _rows(table: Node, shape: Sequence[int]) -> list[Node]:
    if table.is_open:
        return [ops.reshape(ops.narrow(table, 0, row, 1), shape) for row in range(table.shape[0])]
    return [ops.constant(row.reshape(shape)) for row in _values(table)]


def _pick(x: Node, axis: int, indices: Node) -> Node:
    """`ops.take`, as a view where the indices are known to be evenly spaced."""
    if indices.is_open:
        return ops.take(x, indices, axis)
    values = _values(indices)
    steps = set(np.diff(values).tolist()) or {1}
    if len(values) and len(steps) == 1 and 0 not in steps:
        return ops.narrow(x, axis, int(values[0]), len(values), steps.pop())
    return ops.take(x, ops.constant(values), axis)
