"""Attention, in the form that the `fuse-attention` pass knows: matmul, scale, bias, softmax, matmul."""

import math

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.ir import Array, Node
from foldwise.compiler.nn.normalization import softmax


def grouped_matmul(a: Node, b: Node) -> Node:
    """`a @ b` at equal ranks, where each batch size of `b` divides that of `a`.

    Each matrix of `b` serves a group of neighbouring matrices of `a`, as a head of keys serves several of queries.
    """
    many: list[int] = []
    few: list[int] = []
    for size, groups in zip(a.shape[:-2], b.shape[:-2], strict=True):
        is_split = groups not in (1, size)
        many += (groups, size // groups) if is_split else (size,)
        few += (groups, 1) if is_split else (groups,)
    product = ops.matmul(ops.reshape(a, (*many, *a.shape[-2:])), ops.reshape(b, (*few, *b.shape[-2:])))
    return ops.reshape(product, (*a.shape[:-1], b.shape[-1]))


def attention(
    queries: Node,
    keys: Node,
    values: Node,
    scale: float,
    *,
    bias: Node | None = None,
    softcap: float = 0,
    sinks: Node | None = None,
) -> Node:
    """`[..., M, D]`, `[..., N, D]` and `[..., N, E]` to `[..., M, E]`, with batches as in `grouped_matmul`.

    A `softcap` other than 0 keeps the scaled scores within it, by tanh. The rest is as in `attention_weights`.
    """
    scores = grouped_matmul(queries, ops.matrix_transpose(keys))
    if softcap:
        scores, scale = ops.apply("tanh", ops.mul(scores, scale / softcap)), softcap
    return grouped_matmul(attention_weights(scores, scale, bias, sinks), values)


def attention_weights(scores: Node, scale: float = 1, bias: Node | None = None, sinks: Node | None = None) -> Node:
    """The softmax of `scores * scale + bias` along the last axis. A fully masked row gives zeros.

    `sinks` broadcasts to one more score for each row, which takes its share of the weight and is then dropped.
    """
    if scale != 1:
        scores = ops.mul(scores, scale)
    if bias is not None:
        scores = ops.add(scores, ops.cast(bias, scores.dtype))
    if sinks is None:
        return softmax(scores, zero_masked_rows=True)
    sinks = ops.cast(sinks, scores.dtype)
    peak = ops.apply("max", ops.reduce("max", scores, [-1], keep=True), sinks)
    powers = ops.apply("exp", ops.sub(scores, peak))
    total = ops.add(ops.reduce("add", powers, [-1], keep=True), ops.apply("exp", ops.sub(sinks, peak)))
    return ops.select(ops.apply("eq", peak, -math.inf), 0, ops.div(powers, total))


def alibi_slopes(heads: int, max_bias: float) -> Array:
    """A geometric series for the largest power of two of the heads; the others take slopes from between those."""
    whole = 1 << max(heads.bit_length() - 1, 0)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])[:heads]
    return np.asarray(2 ** (-max_bias * steps / whole))
