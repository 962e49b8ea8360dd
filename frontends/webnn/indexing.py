"""Operators that choose elements. An index below zero counts from the end, and one out of range is clamped."""

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Node
from foldwise.compiler.nn import indexing
from foldwise.frontends.webnn import checks
from foldwise.frontends.webnn.checks import INDICES
from foldwise.frontends.webnn.operand import Operand, operator


class Indexing:
    @operator
    def gather(self, input: Operand, indices: Operand, *, axis: int = 0) -> Node:
        x = checks.tensor("input", input)
        return ops.take(x, _indices(indices), checks.axis(x, axis))

    @operator
    def gather_elements(self, input: Operand, indices: Operand, *, axis: int = 0) -> Node:
        x = checks.tensor("input", input)
        return ops.gather(x, _indices(indices), checks.axis(x, axis))

    @operator
    def gather_nd(self, input: Operand, indices: Operand) -> Node:
        return indexing.gather_nd(checks.tensor("input", input), _tuples(indices))

    @operator
    def scatter_elements(self, input: Operand, indices: Operand, updates: Operand, *, axis: int = 0) -> Node:
        x = checks.tensor("input", input)
        return ops.scatter(x, _indices(indices), checks.tensor("updates", updates), checks.axis(x, axis))

    @operator
    def scatter_nd(self, input: Operand, indices: Operand, updates: Operand) -> Node:
        return indexing.scatter_nd(checks.tensor("input", input), _tuples(indices), checks.tensor("updates", updates))

    @operator
    def triangular(self, input: Operand, *, upper: bool = True, diagonal: int = 0) -> Node:
        upper, diagonal = checks.flag("upper", upper), checks.whole("diagonal", diagonal, -(2**31))
        return indexing.triangular(checks.tensor("input", input), upper=upper, diagonal=diagonal)


def _indices(indices: Operand) -> Node:
    return checks.tensor("indices", indices, INDICES)


def _tuples(indices: Operand) -> Node:
    tuples = _indices(indices)
    if tuples.rank == 0:
        raise ShapeError(f"indices must have rank 1 or more, but is {tuples.type}")
    return tuples
