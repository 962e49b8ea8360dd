"""Determinants, by Gaussian elimination."""

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer
from foldwise.compiler.ir import Node
from foldwise.compiler.nn.precision import in_f32
from foldwise.compiler.nn.search import arg_extreme


@in_f32
def determinant(x: Node) -> Node:
    """`[..., n, n]` to `[...]`."""
    if x.rank < 2 or not x.dtype.is_float:
        raise ShapeError(f"a determinant needs matrices of floats, but found {x.type}")
    if x.shape[-2] != x.shape[-1]:
        raise SizesDiffer(f"a determinant needs square matrices, but found {x.type}", [(x.shape[-2], x.shape[-1])])
    ones = ops.full((*x.shape[:-2], 1, 1), 1, x.dtype)
    product = ones if x.size == 0 else ops.loop(_eliminate, [x, ones], [ops.iota(x.shape[-1:], 0)])[1]
    return ops.reshape(product, x.shape[:-2])


def _eliminate(x: Node, product: Node, step: Node) -> list[Node]:
    """Clears column `step` below the diagonal, with its largest element as the pivot. Rows above no longer matter."""
    rows, current = ops.iota((x.shape[-2], 1), 0), ops.reshape(step, [1])
    sizes = ops.select(ops.apply("lt", rows, step), -1, ops.apply("abs", ops.take(x, current, -1)))
    chosen = arg_extreme("max", sizes, -2, keep=True)
    pivot_row = ops.gather(x, ops.broadcast(chosen, (*x.shape[:-2], 1, x.shape[-1])), -2)
    pivot = ops.take(pivot_row, current, -1)
    swapped = ops.select(ops.apply("eq", rows, chosen), ops.take(x, current, -2), x)
    factors = ops.div(ops.take(swapped, current, -1), ops.select(ops.apply("eq", pivot, 0), 1, pivot))
    signed = ops.select(ops.apply("eq", chosen, step), pivot, ops.neg(pivot))
    return [ops.sub(swapped, ops.mul(factors, pivot_row)), ops.mul(product, signed)]
