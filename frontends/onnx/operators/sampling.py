"""Reading an image between its pixels."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer
from foldwise.compiler.ir import Array, DType, Node
from foldwise.compiler.ir.sizes import is_open, larger, possibly
from foldwise.compiler.nn import resize
from foldwise.compiler.nn.activations import clamp
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.nn.scaled_sizes import scaled_in_f32
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.operators.shapes import distinct_axes

_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
)


@converts("Resize")
def resize_image(call: Call, x: Node, *unused: Node | None) -> Node:
    if call.version < 11:
        return upsample(call, x)
    axes = distinct_axes(call.get("axes", range(x.rank)), x.rank)
    shape, scales = _output_size(call, x, axes)
    method: resize.Nearest | resize.Filter
    match call.choice("mode", "nearest", "linear", "cubic"):
        case "nearest":
            method = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        case mode:
            method = resize.LINEAR if mode == "linear" else resize.cubic(call["cubic_coeff_a"])
    coordinates = call.choice("coordinate_transformation_mode", *_COORDINATES, "tf_crop_and_resize")
    if coordinates == "tf_crop_and_resize":
        return _crop_and_resize(call, x, axes, shape, scales, method)
    antialias, exclude_outside = bool(call.get("antialias")), bool(call["exclude_outside"])
    return resize.resize(
        x,
        shape,
        method,
        coordinates,
        scales=scales,
        antialias=antialias,
        exclude_outside=exclude_outside,
        f32_positions=True,
    )


def _output_size(call: Call, x: Node, axes: Sequence[int]) -> tuple[list[int], list[float] | None]:
    """The size of every axis, and its scale unless those are the ratios of the sizes."""
    sizes, factors, lengths = call.static("sizes", is_size=True), call.static("scales"), [x.shape[n] for n in axes]
    given = sizes or factors or []
    is_positive = all(possibly(each > 0) and each != math.inf for each in given) or (bool(sizes) and x.size == 0)
    if bool(sizes) == bool(factors) or len(given) != len(axes) or not is_positive:
        raise ShapeError(
            f"resizing the axes {axes} of {x.type} needs a positive scale for each, or else a size for each, "
            f"but found scales {factors} and sizes {sizes}"
        )
    if not sizes:
        sizes = [_scaled(call, length, scale) for length, scale in zip(lengths, given, strict=True)]
    elif (policy := call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")) != "stretch":
        ratios = [size / length for size, length in zip(sizes, lengths, strict=True)]
        common = float(np.float32(min(ratios) if policy == "not_larger" else max(ratios)))
        factors, sizes = [common] * len(axes), [math.floor(float(np.float32(common * n)) + 0.5) for n in lengths]
    shape = [sizes[axes.index(axis)] if axis in axes else length for axis, length in enumerate(x.shape)]
    return shape, [factors[axes.index(axis)] if axis in axes else 1.0 for axis in range(x.rank)] if factors else None


def _scaled(call: Call, length: int, scale: float) -> int:
    """In f32, as the scales are: 0.7 is a little less than 7 / 10, yet 10 elements are to become 7."""
    if not is_open(length):
        return resize.scaled_size(length, scale, DType.f32)
    size, margins = scaled_in_f32(length, scale)
    call.context.assume(*margins)
    return size


def _crop_and_resize(
    call: Call,
    x: Node,
    axes: Sequence[int],
    shape: Sequence[int],
    scales: Sequence[float] | None,
    method: resize.Nearest | resize.Filter,
) -> Node:
    box = call.numbers("roi")
    result = x if isinstance(method, str) else ops.cast(x, x.dtype.arithmetic if x.dtype.is_float else DType.f32)
    inside = ops.constant(True)
    for axis, start, end in zip(axes, box[: len(axes)], box[len(axes) :], strict=True):
        last, size = x.shape[axis] - 1, shape[axis]
        if (start, end, size) == (0, 1, last + 1):
            continue
        at = _crop_positions(start, end, last, size)
        if isinstance(method, str):
            result = resize.nearest(result, axis, ops.constant(at), method)
        else:
            stretch = max(1 / scales[axis] if scales else x.shape[axis] / size, 1) if call.get("antialias") else 1
            result = resize.interpolate(
                result, axis, ops.constant(at), method, stretch=stretch, exclude_outside=call["exclude_outside"]
            )
        within = ((at >= 0) & (at <= last)).reshape(ops.replaced((1,) * x.rank, axis, size))
        inside = ops.apply("and", inside, ops.constant(within))
    if result.dtype.is_float and not x.dtype.is_float:
        result = ops.apply("round", result)
    return ops.select(inside, ops.cast(result, x.dtype), call["extrapolation_value"])


def _crop_positions(start: float, end: float, last: int, size: int) -> Array:
    """Rounded as in ONNX Runtime, since that decides whether one at the edge is inside."""
    first, final, span = np.array([start, end, float(last)], np.float32)
    if size > 1:
        at = first * span + np.arange(size, dtype=np.float32) * (final - first) * span / np.float32(size - 1)
    else:
        at = np.full(size, (first + final) * span / 2)
    return np.asarray(at, np.float64)


@converts("Upsample")
def upsample(call: Call, x: Node, *unused: Node) -> Node:
    """And the `Resize` of opset 10, which may also shrink."""
    shape, factors = _output_size(call, x, range(x.rank))
    scales = factors or []
    resized = partial(resize.resize, coordinates="asymmetric", f32_positions=True)
    if (mode := call.choice("mode", "nearest", "linear", "cubic")) != "nearest":
        return resized(x, shape, resize.LINEAR if mode == "linear" else resize.cubic(), scales=scales)
    # ONNX leaves the rounding open. ONNX Runtime rounds up along an axis that shrinks, and down along any other.
    shrunk = [size if scale < 1 else length for size, length, scale in zip(shape, x.shape, scales, strict=True)]
    x = resized(x, shrunk, "ceil", scales=[min(scale, 1) for scale in scales])
    return resized(x, shape, "floor", scales=[max(scale, 1) for scale in scales])


@converts("GridSample")
def grid_sample(call: Call, x: Node, grid: Node) -> Node:
    rank = x.rank - 2
    if rank < 1 or grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        message = f"sampling {x.type} needs a grid [{x.shape[0]}, {rank} sizes, {rank}], but found {grid.type}"
        raise SizesDiffer(message, zip((*x.shape[:1], rank), grid.shape[:1] + grid.shape[-1:], strict=False))
    points = ops.reshape(widen(grid), (grid.shape[0], 1, math.prod(grid.shape[1:-1]), rank))
    # A point's coordinates are in the reverse order of the axes.
    coordinates = [ops.merge_axes(ops.narrow(points, 3, each, 1), 2, 2) for each in reversed(range(rank))]
    pixels = ops.cast(ops.merge_axes(x, 2, rank), x.dtype.arithmetic if x.dtype.is_float else points.dtype)
    terms = []
    for corner in itertools.product(
        *(_taps(call, at, size) for at, size in zip(coordinates, x.shape[2:], strict=True))
    ):
        position, weight = corner[0]
        for (index, factor), size in zip(corner[1:], x.shape[3:], strict=True):
            position, weight = ops.add(ops.mul(position, size), index), ops.mul(weight, factor)
        values = ops.gather(pixels, ops.broadcast(position, (*x.shape[:2], points.shape[2])), 2)
        terms.append(ops.select(ops.apply("eq", weight, 0), 0, ops.mul(values, ops.cast(weight, values.dtype))))
    return ops.cast(ops.reshape(reduce(ops.add, terms), x.shape[:2] + grid.shape[1:-1]), x.dtype)


def _taps(call: Call, coordinate: Node, size: int) -> list[tuple[Node, Node]]:
    """The index and the weight of each pixel that a coordinate in [-1, 1] reads along an axis of `size`."""
    mode = call.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    low, span = (0, size - 1) if call["align_corners"] else (-0.5, size)
    at = ops.add(ops.mul(ops.add(coordinate, 1), ops.mul(ops.scalar(span, coordinate.dtype), 0.5)), low)

    def padded(position: Node) -> Node:
        if padding == "reflection" and span != 0:
            phase = ops.apply("rem", ops.apply("abs", ops.sub(position, low)), larger(2 * span, 1))
            position = ops.sub(ops.add(ops.scalar(span, at.dtype), low), ops.apply("abs", ops.sub(phase, span)))
        return clamp(position, 0, size - 1)

    if padding != "zeros" and mode != "cubic":
        at = padded(at)
    base = ops.apply("round" if mode == "nearest" else "floor", at)
    fraction = ops.sub(at, base)
    if mode == "nearest":
        weights = {0: ops.full(at.shape, 1, at.dtype)}
    elif mode == "linear":
        weights = {0: ops.sub(1, fraction), 1: fraction}
    else:
        weights = {offset: _cubic_weight(fraction, offset) for offset in (-1, 0, 1, 2)}
    taps = []
    for offset, weight in weights.items():
        position = ops.add(base, offset)
        index = padded(position)
        if padding == "zeros":
            weight = ops.select(ops.apply("eq", index, position), weight, 0)
        taps.append((ops.cast(index, DType.i64), weight))
    return taps


def _cubic_weight(fraction: Node, offset: int) -> Node:
    """Keys' cubic with a = -0.75, for the pixel `offset` after the one that a position is `fraction` past."""
    distance = ops.apply("abs", ops.sub(fraction, offset))
    first, *coefficients = (1.25, -2.25, 0, 1) if offset in (0, 1) else (-0.75, 3.75, -6, 3)
    weight = ops.constant(first, fraction.dtype)
    for coefficient in coefficients:
        weight = ops.add(ops.mul(weight, distance), coefficient)
    return weight
