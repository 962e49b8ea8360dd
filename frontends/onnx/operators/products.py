"""Matrix products, and determinants."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from foldwise.compiler import ops
from foldwise.compiler.errors import FormatError, ShapeError, SizesDiffer
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import integer_products
from foldwise.compiler.nn.determinant import determinant
from foldwise.frontends.onnx.call import Call, converts

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@converts("MatMul")
def matmul(call: Call, a: Node, b: Node) -> Node:
    return ops.cast(integer_products.matmul(a, b), a.dtype)


@converts("Gemm")
def gemm(call: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    if b.rank != 2:
        raise ShapeError(f"Gemm needs a matrix as B, but found {b.type}")
    left = ops.matrix_transpose(a) if call["transA"] and a.rank > 1 else a
    result = integer_products.matmul(left, ops.matrix_transpose(b) if call["transB"] else b)
    alpha, beta = call["alpha"], call["beta"]
    if result.dtype.is_integer and not (alpha.is_integer() and beta.is_integer()):
        result = ops.cast(result, DType.f64)
    if alpha != 1:
        result = ops.mul(result, alpha)
    if c is not None and beta != 0:
        c = ops.cast(c, result.dtype)
        result = ops.add(result, ops.broadcast(c if beta == 1 else ops.mul(c, beta), result.shape))
    return ops.cast(result, a.dtype)


@converts("Det")
def det(call: Call, x: Node) -> Node:
    return determinant(x)


@converts("Einsum")
def einsum(call: Call, *operands: Node) -> Node:
    """Operands are multiplied from left to right, each pair as one batched matmul."""
    terms, output = _parse_equation(call["equation"], operands)
    result, labels = _diagonals(operands[0], terms[0])
    for position in range(1, len(operands)):
        needed = set(output).union(*terms[position + 1 :])
        result, labels = _contract(result, labels, *_diagonals(operands[position], terms[position]), needed)
    result, labels = _sum_except(result, labels, set(output))
    return ops.cast(ops.transpose(result, map(labels.index, output)), operands[0].dtype)


def _parse_equation(equation: str, operands: Sequence[Node]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of each operand, and of the result. Those of an ellipsis are numbers, counted backwards."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = left.split(",")
    if len(written) != len(operands) or not all(_TERM.fullmatch(term) for term in (*written, right)):
        raise FormatError(f"{equation!r} is not an Einsum equation for {len(operands)} operand(s)")

    def labels(term: str, hidden: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(map(str, range(hidden, 0, -1)) if ellipsis else ()), *after]

    hidden = [x.rank - len(term.replace("...", "")) for x, term in zip(operands, written, strict=True)]
    terms = list(map(labels, written, hidden))
    counts = Counter(filter(str.isalpha, left))
    output = labels(
        right if arrow else "..." + "".join(sorted(each for each in counts if counts[each] == 1)), max(hidden)
    )
    has_ranks = all(len(term) == x.rank for term, x in zip(terms, operands, strict=True))
    if not has_ranks or len(set(output) & set().union(*terms)) < len(output):
        raise ShapeError(f"the equation {equation!r} does not fit the operands {[x.type for x in operands]}")
    return terms, output


def _diagonals(x: Node, labels: list[str]) -> tuple[Node, list[str]]:
    """`x` with one axis for each label that is repeated."""
    for label, count in Counter(labels).items():
        if count > 1:
            same = [axis for axis, each in enumerate(labels) if each == label]
            size = x.shape[same[0]]
            if any(x.shape[axis] != size for axis in same):
                message = f"the axes {same} of {x.type} share the label {label!r}, so they need one size"
                raise SizesDiffer(message, [(size, x.shape[axis]) for axis in same])
            others = [axis for axis in range(x.rank) if axis not in same]
            merged = ops.merge_axes(ops.transpose(x, same + others), 0, count)
            x = ops.narrow(merged, 0, 0, size, sum(math.prod([size] * power) for power in range(count)))
            labels = [label, *(labels[axis] for axis in others)]
    return x, labels


def _sum_except(x: Node, labels: list[str], kept: set[str]) -> tuple[Node, list[str]]:
    summed = [axis for axis, label in enumerate(labels) if label not in kept]
    return ops.reduce("add", x, summed), [label for label in labels if label in kept]


def _contract(a: Node, left: list[str], b: Node, right: list[str], needed: set[str]) -> tuple[Node, list[str]]:
    a, left = _sum_except(a, left, needed.union(right))
    b, right = _sum_except(b, right, needed.union(left))
    sizes = dict(zip(left, a.shape, strict=True))
    for label, size in zip(right, b.shape, strict=True):
        (sizes[label],) = ops.broadcast_shapes((sizes.get(label, 1),), (size,))

    def grouped(x: Node, labels: list[str], *groups: list[str]) -> Node:
        x = ops.broadcast(x, (sizes[label] for label in labels))
        x = ops.transpose(x, (labels.index(label) for group in groups for label in group))
        return ops.reshape(x, (math.prod(sizes[label] for label in group) for group in groups))

    batch = [label for label in left if label in right and label in needed]
    depth = [label for label in left if label in right and label not in needed]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    product = ops.matmul(grouped(a, left, batch, rows, depth), grouped(b, right, batch, depth, columns))
    labels = batch + rows + columns
    return ops.reshape(product, (sizes[label] for label in labels)), labels
