"""Contractions of any size and layout, for the tests of the CUDA schedules."""

import itertools

from foldwise.compiler import ops
from foldwise.compiler.ir import DType
from foldwise.compiler.nn import activations, convolution, normalization
from tests.support import random

_numbers = itertools.count()


def variable(*shape, dtype=DType.f32):
    return ops.input(f"x{next(_numbers)}", shape, dtype)


def weights(*shape, dtype=DType.f32):
    return ops.constant(random(*shape), dtype)


def matmul(rows, depth, columns, is_constant=True, flips="", dtype=DType.f32):
    """With a bias. `flips` names which of the operands "a" and "b" and the result "y" are stored transposed."""

    def stored(name, make, *shape):
        return ops.matrix_transpose(make(*shape[::-1], dtype=dtype)) if name in flips else make(*shape, dtype=dtype)

    a, b = stored("a", variable, rows, depth), stored("b", weights if is_constant else variable, depth, columns)
    y = ops.add(ops.matmul(a, b), weights(columns))
    return ops.matrix_transpose(y) if "y" in flips else y


def conv(image, outputs, window, groups=1, is_channels_last=True):
    """With a relu. `image` has its channels first, however it is stored."""
    items, channels, *sides = image
    x = ops.move_axis(variable(items, *sides, channels), -1, 1) if is_channels_last else variable(*image)
    filters = weights(outputs, channels // groups, *[window.size] * len(sides))
    y = activations.relu(convolution.conv(x, filters, [window] * len(sides), groups))
    return ops.move_axis(y, 1, -1) if is_channels_last else y


def attention(heads, rows, keys, depth, mask=None):
    query, key, value = (ops.transpose(variable(count, heads, depth), (1, 0, 2)) for count in (rows, keys, keys))
    scores = ops.mul(ops.matmul(query, ops.matrix_transpose(key)), depth**-0.5)
    scores = ops.add(scores, variable(rows, keys) if mask is None else mask)
    return ops.matmul(normalization.softmax(scores, zero_masked_rows=True), value)
