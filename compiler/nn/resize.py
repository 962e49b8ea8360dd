"""Resampling, one axis at a time. Where each output reads, and with what weight, is worked out here as constants.

`positions` says where on the input's axis each output lies; `nearest` and `interpolate` read those positions.
`resize` joins the two for the common cases.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Array, DType, Node
from foldwise.compiler.nn.precision import in_f32

Coordinates = Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUNDINGS: dict[Nearest, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class Filter:
    """The weight of an input at each distance from a position. It is zero from `radius` on."""

    radius: int
    weight: Callable[[Array], Array]


LINEAR = Filter(1, lambda distance: 1 - distance)


def cubic(a: float = -0.75) -> Filter:
    """Keys' cubic: `a` is -0.75 in PyTorch and ggml, and -0.5 in Pillow."""

    def weight(d: Array) -> Array:
        return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))

    return Filter(2, weight)


def resize(
    x: Node,
    shape: Sequence[int],
    method: Nearest | Filter,
    coordinates: Coordinates = "half_pixel",
    *,
    scales: Sequence[float] | None = None,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Node:
    """`x` resampled to `shape`. `scales`, one for each axis, replace the ratios of the sizes in placing the outputs."""
    if len(shape) != x.rank or min(shape, default=0) < 0 or (x.size == 0 and 0 not in shape):
        raise ShapeError(f"cannot resize {x.type} to {list(shape)}")
    if x.type.with_shape(shape).size == 0:
        return ops.full(tuple(shape), 0, x.dtype)
    result = x if isinstance(method, str) else ops.cast(x, x.dtype.arithmetic if x.dtype.is_float else DType.f32)
    # Shrinking axes go first, so that no step is larger than it need be.
    for axis in sorted(range(x.rank), key=lambda axis: shape[axis] / x.shape[axis]):
        length, size = x.shape[axis], shape[axis]
        scale = size / length if scales is None else scales[axis]
        if (size, scale) == (length, 1):
            continue
        at = positions(length, size, coordinates, scale)
        if isinstance(method, str):
            result = nearest(result, axis, at, method)
        else:
            stretch = max(1 / scale, 1) if antialias else 1
            result = interpolate(result, axis, at, method, stretch=stretch, exclude_outside=exclude_outside)
    return ops.cast(result if result.dtype is x.dtype or x.dtype.is_float else ops.apply("round", result), x.dtype)


def positions(length: int, size: int, coordinates: Coordinates, scale: float) -> Array:
    """Where each of `size` outputs lies on an axis whose elements are at 0, 1, ..., `length - 1`."""
    outputs = np.arange(size, dtype=np.float64)
    if coordinates == "align_corners":
        return outputs * (length - 1) / max(size - 1, 1)
    if coordinates == "pytorch_half_pixel" and size == 1:
        return outputs

    def unscaled(distance: Array) -> Array:
        """A tie between two inputs must stay one: divide whole numbers last, and trust a scale to f32 only."""
        if scale == size / length:
            return np.asarray(distance * length / size)
        return np.asarray(distance / scale, np.float32).astype(np.float64)

    if coordinates == "asymmetric":
        return unscaled(outputs)
    if coordinates == "half_pixel_symmetric":
        return unscaled(outputs + 0.5 - size / 2) + length / 2 - 0.5
    return unscaled(outputs + 0.5) - 0.5


def nearest(x: Node, axis: int, at: Array, rounding: Nearest) -> Node:
    """The elements of `axis` that the positions `at` round to."""
    length = x.shape[axis]
    indices = np.clip(_ROUNDINGS[rounding](at), 0, length - 1).astype(np.int64)
    factor = len(indices) // length
    if np.array_equal(indices, np.arange(length).repeat(factor)):
        return ops.repeat(x, ops.replaced((1,) * x.rank, axis, factor))
    return _pick(x, axis, indices)


@in_f32
def interpolate(
    x: Node, axis: int, at: Array, kernel: Filter, *, stretch: float = 1, exclude_outside: bool = False
) -> Node:
    """Floats `x` at the positions `at` of `axis`. A kernel stretched as much as the axis shrinks prevents aliasing.

    Past its ends the axis repeats its edge, or with `exclude_outside` has no weight.
    """
    length, reach = x.shape[axis], math.ceil(kernel.radius * stretch)
    indices = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]  # [tap, output]
    distances = np.abs(indices - at) / stretch
    weights = np.where(distances < kernel.radius, kernel.weight(distances), 0)
    if exclude_outside:
        weights = np.where((indices >= 0) & (indices < length), weights, 0)
    totals = weights.sum(axis=0)
    weights = weights / np.where(totals == 0, 1, totals)

    along = ops.replaced((1,) * x.rank, axis, len(at))
    terms = [
        ops.mul(_pick(x, axis, np.clip(tap, 0, length - 1)), ops.constant(weight.reshape(along), x.dtype))
        for tap, weight in zip(indices, weights, strict=True)
        if weight.any()
    ]
    return reduce(ops.add, terms) if terms else ops.full(ops.replaced(x.shape, axis, len(at)), 0, x.dtype)


def _pick(x: Node, axis: int, indices: Array) -> Node:
    """`ops.take`, as a view where the indices are evenly spaced."""
    steps = set(np.diff(indices).tolist()) or {1}
    if len(indices) and len(steps) == 1 and 0 not in steps:
        return ops.narrow(x, axis, int(indices[0]), len(indices), steps.pop())
    return ops.take(x, ops.constant(indices), axis)
