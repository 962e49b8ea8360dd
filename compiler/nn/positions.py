"""Positions that a model looks up in a table: rotary angles, and T5's biases by distance."""

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn.activations import clamp
from foldwise.compiler.nn.precision import in_f32


@in_f32
def rotate_by(x: Node, cosines: Node, sines: Node, *, interleaved: bool) -> Node:
    """As `rope.rotate`, given the cosines and sines of the angles."""
    count = cosines.shape[-1]
    pair_shape, partner_axis = ((count, 2), -1) if interleaved else ((2, count), -2)
    for_both = ops.replaced(pair_shape, partner_axis % 2, 1)
    cosines, sines = (ops.split_axis(ops.cast(each, x.dtype), -1, *for_both) for each in (cosines, sines))
    pairs = ops.split_axis(ops.narrow(x, -1, 0, 2 * count), -1, *pair_shape)
    signs = ops.constant([[-1, 1]] if interleaved else [[-1], [1]], x.dtype)
    turned = ops.add(ops.mul(pairs, cosines), ops.mul(ops.flip(pairs, partner_axis), ops.mul(sines, signs)))
    turned, unturned = ops.merge_axes(turned, x.rank - 1, 2), x.shape[-1] - 2 * count
    return turned if unturned == 0 else ops.concat([turned, ops.narrow(x, -1, 2 * count, unturned)], -1)


def bias_by_distance(table: Node, length: int, furthest: int, *, is_bidirectional: bool) -> Node:
    """`[heads, queries, keys]` from `[heads, buckets]`, whose buckets widen with the distance up to the `furthest`.

    Later keys have the second half of the buckets if `is_bidirectional`, and else count as being at no distance.
    """
    buckets = table.shape[1] // 2 if is_bidirectional else table.shape[1]
    exact = buckets // 2
    if not 0 < exact < furthest:
        raise ShapeError(f"{table.shape[1]} buckets cannot cover the distances up to {furthest}")
    ahead = ops.sub(ops.iota((2 * length - 1,), 0), length - 1)
    distance = ops.apply("abs", ahead) if is_bidirectional else ops.apply("max", ops.neg(ahead), 0)
    # A distance that is exactly where a bucket starts must not fall short of it by rounding.
    starts = np.ceil(exact * (furthest / exact) ** (np.arange(1, buckets - exact) / (buckets - exact)) - 1e-6)
    is_reached = ops.apply("le", ops.constant(starts, DType.i64), ops.merge_axes(distance, 1, 0))
    bucket = ops.add(clamp(distance, 0, exact), ops.reduce("add", ops.cast(is_reached, DType.i64), [1]))
    if is_bidirectional:
        bucket = ops.select(ops.apply("lt", 0, ahead), ops.add(bucket, buckets), bucket)
    diagonal = ops.add(ops.sub(ops.iota((length, length), 1), ops.iota((length, length), 0)), length - 1)
    return ops.take(ops.take(table, bucket, 1), diagonal, 1)
