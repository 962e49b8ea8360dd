"""Convolution and pooling."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Node
from foldwise.compiler.ir.sizes import provably
from foldwise.compiler.nn import convolution, integer_products
from foldwise.compiler.nn.convolution import add_bias
from foldwise.compiler.nn.deformable_convolution import deformable_conv
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.nn.quantization import Quantised
from foldwise.compiler.nn.transposed_convolution import conv_transpose
from foldwise.compiler.ops import Rounding, Window
from foldwise.frontends.onnx.call import Call, converts


def stated_windows(call: Call, sizes: Sequence[int]) -> list[Window]:
    """The windows that the attributes describe, but for the padding that `auto_pad` adds."""
    rank = len(sizes)
    strides, dilations = call.get("strides") or [1] * rank, call.get("dilations") or [1] * rank
    pads = (_auto_pad(call) != "VALID" and call.get("pads")) or [0] * 2 * rank
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        raise ShapeError(
            f"a window over {rank} axes needs {rank} strides, {rank} dilations and {2 * rank} pads, "
            f"but found {strides}, {dilations} and {pads}"
        )
    if call.get("kernel_shape", list(sizes)) != list(sizes):
        raise ShapeError(f"kernel_shape is {call['kernel_shape']}, but the weights have a window of {list(sizes)}")
    return list(map(Window, sizes, strides, dilations, zip(pads[:rank], pads[rank:], strict=True)))


def windows_over(call: Call, x: Node, sizes: Sequence[int]) -> list[Window]:
    _check_image(x, len(sizes))
    windows, padding = stated_windows(call, sizes), _auto_pad(call)
    if not padding.startswith("SAME"):
        return windows
    extra_first = padding == "SAME_LOWER"
    return [window.same(length, extra_first=extra_first) for window, length in zip(windows, x.shape[2:], strict=True)]


def _auto_pad(call: Call) -> str:
    return str(call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""))


def _check_image(x: Node, rank: int) -> None:
    if x.rank != rank + 2 or rank < 1:
        raise ShapeError(f"a window over {rank} axes needs [batch, channels] and that many more, but found {x.type}")


@converts("Conv")
def conv(call: Call, x: Node, weights: Node, bias: Node | None = None) -> Node:
    y = integer_products.conv(x, weights, windows_over(call, x, weights.shape[2:]), call["group"])
    return ops.cast(add_bias(y, bias), x.dtype)


@converts("DeformConv")
def deformed_conv(
    call: Call, x: Node, weights: Node, offsets: Node, bias: Node | None = None, mask: Node | None = None
) -> Node:
    windows = windows_over(call, x, weights.shape[2:])
    y = deformable_conv(x, weights, offsets, mask, windows, call["group"], call["offset_group"])
    return ops.cast(add_bias(y, bias), x.dtype)


@converts("ConvTranspose")
def transposed_conv(call: Call, x: Node, weights: Node, bias: Node | None = None) -> Node:
    _check_image(x, weights.rank - 2)
    windows, padding, lengths = stated_windows(call, weights.shape[2:]), _auto_pad(call), x.shape[2:]
    extras = list(call.get("output_padding") or [0] * len(windows))
    sizes = call.get("output_shape", [])[-len(windows) :]
    if not sizes and padding.startswith("SAME"):
        sizes = [length * window.stride for length, window in zip(lengths, windows, strict=True)]
    for axis, size in enumerate(sizes):
        bare = replace(windows[axis], padding=(0, 0))
        surplus = bare.transposed_size(lengths[axis], extras[axis]) - size
        extras[axis] += max(-surplus, 0)
        before = (max(surplus, 0) + (padding != "SAME_UPPER")) // 2
        windows[axis] = replace(bare, padding=(before, max(surplus, 0) - before))
    return ops.cast(add_bias(conv_transpose(x, weights, windows, call["group"], extras), bias), x.dtype)


def _pooling(call: Call, x: Node) -> tuple[list[Window], Rounding]:
    # A window that would start in the padding at the end is dropped.
    return windows_over(call, x, call["kernel_shape"]), "ceil-inside" if call.get("ceil_mode") else "floor"


@converts("AveragePool")
def average_pool(call: Call, x: Node) -> Node:
    (windows, rounding), count_padding = _pooling(call, x), bool(call.get("count_include_pad"))
    if count_padding and rounding != "floor" and any(window.dilation > 1 for window in windows):
        # ONNX's tests count what a dilated window overhangs, though ONNX Runtime does not.
        axes = zip(windows, x.shape[2:], strict=True)
        windows = [window.covering(length, window.output_size(length, rounding)) for window, length in axes]
    return convolution.average_pool(x, windows, rounding, count_padding=count_padding)


@converts("LpPool")
def lp_pool(call: Call, x: Node) -> Node:
    return ops.cast(_root(convolution.sum_pool(_power(x, call["p"]), *_pooling(call, x)), call["p"]), x.dtype)


@converts("MaxPool")
def max_pool(call: Call, x: Node) -> list[Node]:
    windows, rounding = _pooling(call, x)
    sees_pixels = all(each.dilation == 1 and all(provably(n < each.size) for n in each.padding) for each in windows)
    if call.output_count == 1 and sees_pixels and (source := Quantised.of(x)) and source.with_one_scale():
        return [source.standing_for(convolution.max_pool(source.quants, windows, rounding))]
    pooled = convolution.max_pool(x, windows, rounding)
    if call.output_count == 1:
        return [pooled]
    flat = ops.iota((x.size,), 0)
    indices = convolution.winning_places(x, pooled, windows, ops.reshape(flat, x.shape))
    if call.choice("storage_order", 0, 1):
        by_columns = ops.reshape(flat, (*x.shape[:2], *reversed(x.shape[2:])))
        table = ops.transpose(by_columns, (0, 1, *range(x.rank - 1, 1, -1)))
        indices = ops.take(ops.reshape(table, flat.shape), indices, 0)
    return [pooled, indices]


@converts("MaxUnpool")
def max_unpool(call: Call, x: Node, indices: Node, *unused: Node | None) -> Node:
    _check_image(x, len(call["kernel_shape"]))
    shape = (*x.shape[:2], *map(Window.transposed_size, stated_windows(call, call["kernel_shape"]), x.shape[2:]))
    shape = tuple(call.static("output_shape") or shape)
    zeros = ops.full((math.prod(shape),), 0, x.dtype)
    indices = ops.checked(indices, 0, zeros.size, "an index of MaxUnpool")
    return ops.reshape(ops.scatter(zeros, ops.reshape(indices, [-1]), ops.reshape(x, [-1]), 0), shape)


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(call: Call, x: Node) -> Node:
    axes = range(2, x.rank)
    match call.schema.name:
        case "GlobalAveragePool":
            return ops.mean(x, axes, keep=True)
        case "GlobalMaxPool":
            return ops.reduce("max", x, axes, keep=True)
    return ops.cast(_root(ops.reduce("add", _power(x, call["p"]), axes, keep=True), call["p"]), x.dtype)


def _power(x: Node, p: int) -> Node:
    return ops.apply("pow", ops.apply("abs", widen(x)), p)


def _root(x: Node, p: int) -> Node:
    return ops.apply("pow", x, 1 / p)


@converts("Col2Im")
def columns_to_image(call: Call, x: Node, *unused: Node) -> Node:
    image, block = call.numbers("image_shape"), call.numbers("block_shape")
    windows = stated_windows(call, block)
    counts = [window.output_size(length) for window, length in zip(windows, image, strict=True)]
    rank = len(windows)
    x = ops.reshape(x, (x.shape[0], x.shape[1] // math.prod(block), *block, *counts))
    x = ops.transpose(x, (0, 1, *itertools.chain(*((2 + axis, 2 + rank + axis) for axis in range(rank)))))
    for axis, (window, length) in enumerate(zip(windows, image, strict=True), 2):
        x = ops.OverlapAdd(axis, window.padded(length), window.stride, window.dilation)(x)
        x = ops.narrow(x, axis, window.padding[0], length)
    return x
