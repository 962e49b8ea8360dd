"""Convolution in which data moves each tap, over any number of axes."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer
from foldwise.compiler.ir import DType, Node, Shape
from foldwise.compiler.nn.activations import clamp
from foldwise.compiler.nn.convolution import check_conv
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.ops import Window


def deformable_conv(
    x: Node, weights: Node, offsets: Node, mask: Node | None, windows: Sequence[Window], groups: int, offset_groups: int
) -> Node:
    """As `conv`. Taps are read between pixels, and the image is 0 outside.

    `offsets` are `[batch, offset_groups * taps * axes, *output image]`, and `mask` has a factor for each of those taps.
    """
    check_conv(x, weights, windows, groups, math.prod(weights.shape[1:2]) * groups)
    (batch, channels, *lengths), taps = x.shape, weights.shape[2:]
    if offset_groups < 1 or channels % offset_groups:
        raise ShapeError(f"the {channels} channels of {x.type} do not make {offset_groups} equal groups of offsets")
    image = tuple(map(Window.output_size, windows, lengths))
    _check_shape("offsets", offsets, (batch, offset_groups * math.prod(taps) * len(windows), *image))
    if mask is not None:
        _check_shape("a mask", mask, (batch, offset_groups * math.prod(taps), *image))

    shape = (batch, offset_groups, *taps, *image)
    moves = ops.reshape(widen(offsets), (batch, offset_groups, math.prod(taps), len(windows), math.prod(image)))
    neighbours = []
    for axis, (window, length) in enumerate(zip(windows, lengths, strict=True)):
        tap, output = ops.iota(shape, 2 + axis), ops.iota(shape, 2 + len(taps) + axis)
        usual = ops.sub(ops.add(ops.mul(output, window.stride), ops.mul(tap, window.dilation)), window.padding[0])
        at = ops.add(ops.cast(usual, moves.dtype), ops.reshape(ops.narrow(moves, 3, axis, 1), shape))
        neighbours.append(_neighbours(at, length, math.prod(lengths[axis + 1 :])))

    # Channels come last, so that each index reads a run of them.
    pixels = ops.matrix_transpose(ops.reshape(x, (batch, offset_groups, channels // offset_groups, math.prod(lengths))))
    points, terms = (batch, offset_groups, math.prod(shape[2:]), 1), []
    for corner in itertools.product(*neighbours):
        places, factors = zip(*corner, strict=True)
        place = ops.broadcast(ops.reshape(reduce(ops.add, places), points), (*points[:3], pixels.shape[3]))
        weight = ops.reshape(reduce(ops.mul, factors), points)
        terms.append(ops.select(ops.apply("eq", weight, 0), 0, ops.mul(widen(ops.gather(pixels, place, 2)), weight)))
    columns = reduce(ops.add, terms)
    if mask is not None:
        columns = ops.mul(columns, ops.reshape(widen(mask), points))
    depth, outputs = math.prod(weights.shape[1:]), weights.shape[0]
    product = ops.matmul(
        ops.reshape(weights, (1, groups, outputs // groups, depth)),
        ops.reshape(ops.matrix_transpose(columns), (batch, groups, depth, math.prod(image))),
    )
    return ops.reshape(product, (batch, outputs, *image))


def _neighbours(at: Node, length: int, stride: int) -> list[tuple[Node, Node]]:
    """The pixel on each side of a position: its index times `stride`, and its weight."""
    below, both = ops.apply("floor", at), []
    fraction = ops.sub(at, below)
    for pixel, weight in (below, ops.sub(1, fraction)), (ops.add(below, 1), fraction):
        inside = clamp(pixel, 0, length - 1)
        both.append(
            (ops.mul(ops.cast(inside, DType.i64), stride), ops.select(ops.apply("eq", inside, pixel), weight, 0))
        )
    return both


def _check_shape(role: str, x: Node, needed: Shape) -> None:
    if x.shape != needed:
        message = f"this deformable convolution needs {role} of shape {list(needed)}, but found {x.type}"
        raise SizesDiffer(message, zip(needed, x.shape, strict=False))
