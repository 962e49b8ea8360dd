"""Frontends write a top k as the start of a sort. A target that can select is given it as one op."""

from functools import partial

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph, Node
from foldwise.compiler.passes.loops import in_bodies_too
from foldwise.compiler.passes.rewrite import replace_matches


def select_top_k(graph: Graph) -> Graph:
    return in_bodies_too(partial(replace_matches, match=_as_top_k), graph)


def sort_for_top_k(graph: Graph) -> Graph:
    return in_bodies_too(partial(replace_matches, match=_as_sort), graph)


def _as_top_k(node: Node) -> Node | None:
    """Bools are sorted in linear time already."""
    match node:
        case Node(ops.Slice(axis, 0, count, 1), [Node(ops.Cast(), [order]) | order]):
            if isinstance(sort := order.op, ops.Argsort) and sort.axis == axis:
                (x,) = order.operands
                if x.dtype is not DType.bool:
                    return ops.cast(ops.TopK(axis, sort.descending, count)(x), node.dtype)
    return None


def _as_sort(node: Node) -> Node | None:
    if not isinstance(op := node.op, ops.TopK):
        return None
    return ops.narrow(ops.argsort(node.operands[0], op.axis, descending=op.descending), op.axis, 0, op.count)
