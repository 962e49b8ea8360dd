"""Rules that take out of a call what does not depend on an input."""

from collections.abc import Callable

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.ir import (
    Constant,
    DType,
    Iota,
    MissingWeight,
    Node,
    Owned,
    Placeholder,
    Size,
    TensorType,
    Values,
)
from foldwise.compiler.ir.sizes import is_open
from foldwise.compiler.ir.values import derive
from foldwise.compiler.ops import (
    Broadcast,
    Cast,
    Concat,
    Dequantize,
    Elementwise,
    Gather,
    Map,
    Matmul,
    Pad,
    Reduce,
    Scatter,
    View,
)
from foldwise.compiler.passes.views import base_of

# Folding may make a constant this large out of smaller ones. Past it, computing beats loading.
_MOST_GROWN_ELEMENTS = 1 << 22
# Passes look at the values of small constants. A larger one is computed only when it is packed, and is not kept.
MOST_SMALL_BYTES = 1024


def is_constant(node: Node) -> bool:
    """It may be a view of open size, which cannot be evaluated."""
    return isinstance((base := base_of(node)).op, Constant | Iota) and not base.type.is_open


def is_weight(node: Node) -> bool:
    """Whether its value is known before any call, though perhaps not until the model is linked."""
    return (is_constant(node) or isinstance(base_of(node).op, MissingWeight)) and not node.is_open


def values_of(weight: Node, supply: Callable[[str, TensorType], Values] | None = None) -> Values:
    """`supply` gives those of a missing weight."""
    views = []
    while weight.operands:
        views.append(weight.op)
        (weight,) = weight.operands
    if supply and isinstance(weight.op, MissingWeight):
        values = supply(weight.op.name, weight.type)
    else:
        values = weight.op.values if isinstance(weight.op, Constant) else derive(weight.op)
    for view in reversed(views):
        values = derive(view, values)
    return values


def is_quantised(node: Node) -> bool:
    """Whether `node` only picks and rearranges the elements of a `dequantize`."""
    base = base_of(node)
    return isinstance(base_of(base.operands[0]).op if isinstance(base.op, Gather) else base.op, Dequantize)


def centred_parts(node: Node) -> tuple[Node, Node | None] | None:
    """If `node` is 8-bit integers as i32, less any zero point, those two. A product reads them as they are stored."""
    match node:
        case Node(Cast(DType.i32), [quants]) if quants.dtype.is_byte:
            return quants, None
        case Node(Map("sub"), [Node(Cast(DType.i32), [quants]), zero]) if quants.dtype.is_byte:
            return quants, zero
    return None


def is_centred_weight(node: Node) -> bool:
    """Or a view of one."""
    parts = centred_parts(base_of(node))
    return parts is not None and is_weight(parts[0]) and parts[0].size > 1


def fold_constants(node: Node) -> Node | None:
    if isinstance(node.op, Dequantize | ops.Recurrence) or is_centred_weight(node):
        return None
    if not node.operands or node.is_open or not all(map(is_constant, node.operands)):
        return None
    largest = max(map(base_of, node.operands), key=lambda base: base.size)
    if isinstance(node.op, View):
        # A view is free, so it is folded only if that costs no memory.
        if not isinstance(node.operands[0].op, Constant) or node.size > largest.size:
            return None
    elif max(each.size for each in (node, *node.operands)) > max(_MOST_GROWN_ELEMENTS, _stored_size(node)):
        return None
    values = derive(node.op, *map(values_of, node.operands))
    if node.type.nbytes <= MOST_SMALL_BYTES:
        values = Owned.copy_of(values.read(), node.dtype)  # a view would keep all of its source
    return Constant(values, largest.op.name if isinstance(largest.op, Constant) else "")()


def _stored_size(node: Node) -> int:
    return sum(base.size for base in map(base_of, node.operands) if isinstance(base.op, Constant))


def fold_empty_tensors(node: Node) -> Node | None:
    """After this rule no op computes or reads an empty tensor, so no kernel has a loop that never runs."""
    if node.size == 0:
        is_leaf = isinstance(node.op, Constant | Placeholder)
        if is_leaf or (node.type.is_open and isinstance(node.op, ops.Reshape) and not node.operands[0].operands):
            return None
        empty = np.empty([0 if is_open(size) else size for size in node.shape], node.dtype.numpy)
        return ops.reshape(ops.constant(empty), node.shape)
    if all(operand.size != 0 for operand in node.operands):
        return None
    match node.op:
        case Concat(axis):
            return ops.concat([part for part in node.operands if part.size != 0], axis)
        case Pad(value=value):
            return ops.full(node.shape, value, node.dtype)
        case Reduce(function):
            return ops.full(node.shape, ops.identity(function, node.dtype), node.dtype)
        case Matmul() | ops.Conv():
            return ops.full(node.shape, 0, node.dtype)
        case ops.Attention() as attention:
            return attention.decompose(node)
        case Scatter():
            return node.operands[0]
        case ops.Suppress():
            return ops.full(node.shape, -1, node.dtype)
    return None


def hoist_broadcasts(node: Node) -> Node | None:
    """Compute first, then broadcast, along the axes on which no operand varies."""
    if not isinstance(node.op, Elementwise) or not all(isinstance(x.op, Broadcast) for x in node.operands):
        return None
    sources = [operand.operands[0] for operand in node.operands]
    shape = ops.broadcast_shapes(*(source.shape for source in sources))
    if shape == node.shape:
        return None
    return ops.broadcast(node.op(*(ops.broadcast(source, shape) for source in sources)), node.shape)


def simplify_arithmetic(node: Node) -> Node | None:
    """Only identities that hold for NaN and the infinities too."""
    match node:
        case Node(Map("mul" | "div" | "pow"), [x, one]) if ops.uniform_value(one) == 1:
            return x
        case Node(Map("mul"), [one, x]) if ops.uniform_value(one) == 1:
            return x
        case Node(Map("pow"), [x, exponent]) if ops.uniform_value(exponent) == 2:
            return ops.mul(x, x)
        case Node(Map("pow"), [x, exponent]) if ops.uniform_value(exponent) == 3 and x.dtype is x.dtype.arithmetic:
            return ops.mul(ops.mul(x, x), x)
        case Node(Map("select"), [condition, a, b]) if (truth := ops.uniform_value(condition)) is not None:
            return a if truth else b
        case Node(Cast(dtype), [Node(Cast(wide), [x])]) if wide is x.dtype.arithmetic:
            return ops.cast(x, dtype)
        case Node(Size(value)) if not is_open(value):
            return ops.constant(value, node.dtype)
        case Node(Cast() | Reduce(), [x]) if x.type == node.type:
            return x
    return None
