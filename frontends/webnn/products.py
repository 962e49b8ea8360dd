"""Matrix products."""

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Node
from foldwise.compiler.nn.precision import widen
from foldwise.frontends.webnn import checks
from foldwise.frontends.webnn.checks import FLOATS
from foldwise.frontends.webnn.operand import Operand, operator


class Products:
    @operator
    def matmul(self, a: Operand, b: Operand) -> Node:
        left = checks.tensor("a", a, FLOATS)
        right = checks.tensor("b, like a,", b, [left.dtype])
        if min(left.rank, right.rank) < 2:
            raise ShapeError(f"a and b must have rank 2 or more, but are {left.type} and {right.type}")
        return ops.cast(_product(left, right), left.dtype)

    @operator
    def gemm(
        self,
        a: Operand,
        b: Operand,
        *,
        c: Operand | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        a_transpose: bool = False,
        b_transpose: bool = False,
    ) -> Node:
        """`alpha * a @ b + beta * c`."""
        left = checks.tensor("a", a, FLOATS, rank=2)
        right = checks.tensor("b, like a,", b, [left.dtype], rank=2)
        alpha, beta = checks.real("alpha", alpha), checks.real("beta", beta)
        a_transpose, b_transpose = checks.flag("a_transpose", a_transpose), checks.flag("b_transpose", b_transpose)
        result = _scaled(_product(left, right, a_transpose, b_transpose), alpha)
        if c is not None:
            addend = widen(checks.tensor("c, like a,", c, [left.dtype]))
            result = ops.add(result, ops.broadcast(_scaled(addend, beta), result.shape))
        return ops.cast(result, left.dtype)


def _product(a: Node, b: Node, a_transpose: bool = False, b_transpose: bool = False) -> Node:
    left = ops.matrix_transpose(a) if a_transpose else a
    right = ops.matrix_transpose(b) if b_transpose else b
    if left.shape[-1] != right.shape[-2]:
        raise ShapeError(
            f"a, {a.type}{' transposed' if a_transpose else ''}, has {left.shape[-1]} columns, "
            f"but b, {b.type}{' transposed' if b_transpose else ''}, has {right.shape[-2]} rows"
        )
    return ops.matmul(left, right)


def _scaled(x: Node, factor: float) -> Node:
    return x if factor == 1 else ops.mul(x, factor)
