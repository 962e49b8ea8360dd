"""Pooling boxes of `[batch, channels, height, width]` into `[boxes, channels, *bins]`, as detectors do.

A box is a row of left, top, right and bottom, in pixels. Each axis is worked out alone, as `[boxes, bins, taps]` of
pixels, and one gather then reads all channels for each pair of taps.
"""

from collections.abc import Callable, Sequence

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn.activations import clamp
from foldwise.compiler.nn.precision import widen

_TAPS = (3, 4)  # the axes of `[boxes, rows, columns, row taps, column taps, channels]`
_MOST_TAPS = 4096

Measure = Callable[[Node], int]
"""Gives an integer scalar as a size."""


def align(
    x: Node, boxes: Node, images: Node, bins: Sequence[int], function: str, samples: int, least: float, measure: Measure
) -> Node:
    """The "mean" of bilinear samples in each bin, or the "max" of the weighted pixels that they are made of.

    A bin has `samples` along each axis or, if that is 0, one for each pixel. No side of a box is less than `least`.
    """
    _check(x, boxes, images, bins)
    pixels, weights = [], []
    for length, count, (start, end) in zip(x.shape[2:], bins, _sides(boxes), strict=True):
        extent = ops.div(ops.apply("max", ops.sub(end, start), least), count)
        if samples:
            used, most = ops.full(start.shape, samples, DType.i64), samples
        else:
            used, most = _bounded(ops.cast(ops.apply("ceil", extent), DType.i64), measure)
        pixel, weight = _samples(start, extent, (start.shape[0], count, most), used, length, function)
        if function == "mean" and not samples:
            pixel, weight = _by_pixel(pixel, weight, most + 2)
        pixels.append(pixel)
        weights.append(weight)
    terms = ops.mul(widen(_read(x, images, pixels)), ops.mul(*_crossed(weights)))
    pooled = ops.reduce("add" if function == "mean" else function, terms, _TAPS)
    return ops.cast(ops.move_axis(pooled, 3, 1), x.dtype)


def max_pool(x: Node, boxes: Node, images: Node, bins: Sequence[int], measure: Measure) -> Node:
    """The greatest pixel in each bin of boxes that are rounded to pixels. A bin outside the image gives 0."""
    _check(x, boxes, images, bins)
    rounded = ops.mul(ops.apply("sign", boxes), ops.apply("floor", ops.add(ops.apply("abs", boxes), 0.5)))
    pixels, has_pixels = [], []
    for length, count, (start, end) in zip(x.shape[2:], bins, _sides(rounded), strict=True):
        extent = ops.div(ops.apply("max", ops.add(ops.sub(end, start), 1), 1), count)
        number = ops.cast(ops.iota((count, 1), 0), boxes.dtype)
        edges = ops.apply("floor", ops.mul(number, extent)), ops.apply("ceil", ops.mul(ops.add(number, 1), extent))
        first, stop = (ops.cast(clamp(ops.add(each, start), 0, length), DType.i64) for each in edges)
        used, most = _bounded(ops.sub(stop, first), measure)
        taps = ops.apply("min", ops.iota((most,), 0), ops.sub(used, 1))  # spare taps repeat the last
        pixels.append(clamp(ops.add(first, taps), 0, length - 1))
        has_pixels.append(ops.apply("lt", 0, used))
    pooled = ops.reduce("max", _read(x, images, pixels), _TAPS, keep=True)
    pooled = ops.select(ops.apply("and", *_crossed(has_pixels)), pooled, 0)
    return ops.move_axis(ops.merge_axes(pooled, 3, 3), 3, 1)


def _check(x: Node, boxes: Node, images: Node, bins: Sequence[int]) -> None:
    if x.rank != 4 or len(bins) != 2 or min(bins) < 1:
        raise ShapeError(f"pooling boxes needs images of rank 4 and two counts of bins, but found {x.type} and {bins}")
    if images.rank != 1 or boxes.shape != (images.size, 4):
        message = f"each box needs 4 coordinates and the index of its image, but found {boxes.type} and {images.type}"
        raise SizesDiffer(message, zip(boxes.shape, (images.size, 4), strict=False))


def _sides(boxes: Node) -> list[tuple[Node, Node]]:
    """The start and the end along each axis of the image, as `[boxes, 1, 1]`."""
    left, top, right, bottom = (ops.merge_axes(ops.narrow(boxes, 1, each, 1), 2, 0) for each in range(4))
    return [(top, bottom), (left, right)]


def _bounded(taps: Node, measure: Measure) -> tuple[Node, int]:
    """Counts of taps that depend on the boxes, and a size that is at least each."""
    taps = ops.checked(ops.apply("max", taps, 0), 0, _MOST_TAPS + 1, "the count of pixels along a bin of a box")
    every = ops.concat([ops.reshape(taps, [taps.size]), ops.constant([1], DType.i64)], 0)  # there may be no box
    return taps, measure(ops.sub(ops.reduce("max", every, [0]), 1)) + 1


def _samples(
    start: Node, extent: Node, shape: tuple[int, int, int], used: Node, length: int, function: str
) -> tuple[Node, Node]:
    """The pixel on each side of each sample, and its weight. Samples past the `used` ones repeat the last."""
    dtype, number = start.dtype, ops.iota(shape, 2)
    count = ops.cast(ops.apply("max", used, 1), dtype)
    within = ops.div(ops.mul(ops.add(ops.apply("min", ops.cast(number, dtype), ops.sub(count, 1)), 0.5), extent), count)
    at = ops.add(ops.add(start, ops.mul(ops.cast(ops.iota(shape, 1), dtype), extent)), within)
    is_near = ops.apply("and", ops.apply("le", -1, at), ops.apply("le", at, length))
    counts = ops.apply("and", is_near, ops.apply("lt", number if function == "mean" else 0, used))

    at = ops.merge_axes(clamp(at, 0, length - 1), 3, 0)
    below, side = ops.apply("floor", at), ops.iota((2,), 0)
    fraction = ops.sub(at, below)
    weight = ops.select(ops.apply("eq", side, 0), ops.sub(1, fraction), fraction)
    weight = ops.merge_axes(ops.select(ops.merge_axes(counts, 3, 0), weight, 0), 2, 2)
    pixel = ops.apply("min", ops.add(ops.cast(below, DType.i64), side), length - 1)
    return ops.merge_axes(pixel, 2, 2), ops.div(weight, count) if function == "mean" else weight


def _by_pixel(pixel: Node, weight: Node, span: int) -> tuple[Node, Node]:
    """One tap for each of `span` pixels. Neighbouring samples share pixels, so that leaves about half."""
    merged = ops.add(ops.narrow(pixel, 2, 0, 1), ops.iota((span,), 0))
    is_same = ops.apply("eq", ops.merge_axes(merged, 3, 0), ops.merge_axes(pixel, 2, 0))
    total = ops.reduce("add", ops.select(is_same, ops.merge_axes(weight, 2, 0), 0), [3])
    return ops.apply("min", merged, ops.narrow(pixel, 2, pixel.shape[2] - 1, 1)), total


def _crossed(axes: Sequence[Node]) -> tuple[Node, Node]:
    """What is known of the rows, and of the columns, shaped to broadcast against what `_read` gives."""
    (boxes, rows, row_taps), (_, columns, column_taps) = (each.shape for each in axes)
    return (
        ops.reshape(axes[0], (boxes, rows, 1, row_taps, 1, 1)),
        ops.reshape(axes[1], (boxes, 1, columns, 1, column_taps, 1)),
    )


def _read(x: Node, images: Node, pixels: Sequence[Node]) -> Node:
    batch, _, height, width = x.shape
    images = ops.checked(ops.cast(images, DType.i64), 0, batch, "the index of a box's image")
    row, column = _crossed(pixels)
    place = ops.add(ops.mul(ops.add(ops.mul(ops.reshape(images, (images.size, *[1] * 5)), height), row), width), column)
    return ops.take(ops.merge_axes(ops.move_axis(x, 1, 3), 0, 3), ops.merge_axes(place, 4, 2), 0)
