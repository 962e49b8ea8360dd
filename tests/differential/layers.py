"""First layers at the sizes from which the fast rules apply. Each makes its own input."""

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.ir import DType
from foldwise.compiler.nn import convolution, integer_products
from foldwise.compiler.ops import Window
from foldwise.compiler.ops.blocks import GGML_FORMATS
from foldwise.frontends import ggml
from tests.quantised.blocks import weights


def filters(moves, shape):
    """Mostly as training leaves them, since Winograd takes no others."""
    if moves.chance(0.25):
        return moves.leaf(shape, is_input=False)
    values = moves.rng.standard_normal(shape) * 10.0 ** moves.pick([-2, 0])
    return ops.constant(np.abs(values) if moves.chance(0.1) else values, moves.pick([DType.f32] * 4 + [DType.f16]))


def wide_convolution(moves):
    channels, outputs = moves.pick([16, 17, 32, 48]), moves.pick([24, 32, 40, 67])
    image = [moves.number(2, 3)] * moves.chance(0.15) + [moves.extent(*range(6, 23)) for _ in range(2)]
    x = moves.leaf((moves.extent(1, 2), channels, *image), is_input=True)
    windows = [Window(3, padding=(moves.number(len(image) - 2, 2), moves.number(0, 1))) for _ in image]
    weights = filters(moves, (outputs, channels, *[3] * len(image)))
    if moves.chance(0.4):  # each call then transforms them
        weights = ops.mul(weights, moves.leaf((), weights.dtype, is_input=True))
    return convolution.conv(x, weights, windows)


def depthwise_convolution(moves):
    channels = moves.pick([3, 16, 40])
    x = moves.leaf((moves.extent(1, 2), channels, moves.extent(7, 20), moves.extent(7, 20)), is_input=True)
    weights = filters(moves, (channels * moves.number(1, 2), 1, 3, 3))
    return convolution.conv(x, weights, [Window(3, moves.number(1, 2), padding=(1, 1))] * 2, channels)


def selection(moves):
    """The few largest, the true ones, or the boxes that do not overlap."""
    rows, length = moves.extent(1, 3), moves.pick([5, 40, 300])
    scores, count = moves.leaf((rows, length), is_input=True), moves.pick([1, 4, 5])
    if moves.chance(0.3):
        return ops.TopK(1, moves.chance(), count)(scores)
    is_high = ops.apply("lt", 0, scores)
    if moves.chance(0.4):
        return ops.argsort(is_high, 1, descending=moves.chance())
    boxes, limit = moves.leaf((rows, 4 * length), is_input=True), ops.full((rows, 1), 0.125, DType.f32)
    return ops.Suppress(count)(ops.cast(scores, DType.f32), is_high, ops.cast(boxes, DType.f32), limit)


def wide_product(moves):
    rows, depth, columns = moves.extent(1, 2, 7, 64, 130), moves.pick([64, 200, 256]), moves.pick([33, 128, 200])
    return ops.matmul(moves.leaf((rows, depth), is_input=True), filters(moves, (depth, columns)))


def product_of_bytes(moves):
    def centred(shape, is_input, zeros=()):
        dtype = moves.pick([DType.u8, DType.i8])
        zero = moves.leaf(zeros, dtype, 127, is_input=moves.chance(0.3)) if moves.chance(0.8) else None
        return integer_products.centred(moves.leaf(shape, dtype, moves.pick([30, 127]), is_input), zero)

    channels, outputs = moves.pick([3, 17, 32, 70]), moves.pick([2, 16, 35, 64])
    if moves.chance():
        a, b = centred((moves.extent(1, 2, 11, 40), channels), True), centred((channels, outputs), None, (outputs,))
        return ops.cast(ops.matmul(a, b), DType.f32)
    x = centred((moves.extent(1, 2), channels, moves.extent(5, 9), moves.extent(5, 9)), True)
    windows = [Window(moves.number(1, 3), moves.number(1, 2), padding=(moves.number(0, 1), 1)) for _ in range(2)]
    weights = centred((outputs, channels, *(each.size for each in windows)), False)
    return ops.cast(convolution.conv(x, weights, windows), DType.f32)


def quantised_product(moves):
    if moves.chance(0.4):
        return product_of_bytes(moves)
    format = moves.pick(list(GGML_FORMATS))
    depth = GGML_FORMATS[format].size * moves.number(1, 3)
    table = ops.dequantize(
        ops.constant(weights(format, (moves.pick([5, 16, 40]), depth), moves.number(0, 999))), format
    )
    return ops.matmul(moves.leaf((moves.extent(1, 2, 5, 37), depth), is_input=True), ops.matrix_transpose(table))


def attention_over_a_cache(moves):
    tokens, cells, size = moves.extent(1, 3, 9), moves.pick([moves.extent(5, 70), 256, 301]), moves.pick([8, 20])
    heads, groups = moves.pick([(1, 1), (2, 2), (4, 2)])
    q = ggml.Tensor(moves.leaf((heads, tokens, size), is_input=True))
    k, v = (ggml.Tensor(moves.leaf((groups, cells, size), moves.pick([DType.f16, DType.f32]))) for _ in range(2))
    is_seen = ops.apply("lt", ops.iota((tokens, cells), 1), moves.number(0, cells))
    if moves.chance():
        is_seen = ops.apply("and", is_seen, moves.leaf((tokens, cells), DType.bool))
    mask = ggml.Tensor(ops.select(is_seen, ops.constant(0, DType.f16), -np.inf)) if moves.chance(0.85) else None
    sinks = moves.ggml_leaf(heads) if moves.chance(0.3) else None
    return ggml.flash_attn_ext(q, k, v, mask, 0.3, 0, moves.pick([0, 0, 2.5]), sinks=sinks).node


LAYERS = (wide_convolution, wide_convolution, wide_product, quantised_product, attention_over_a_cache)
OPEN_LAYERS = (*LAYERS, depthwise_convolution)
RARER_LAYERS = (depthwise_convolution, selection)
