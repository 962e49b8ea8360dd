"""From an imported graph to one whose every op the translator takes."""

from functools import reduce

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir import Constant, DType, Graph, Node
from foldwise.compiler.ir.binding import settle
from foldwise.compiler.ir.sizes import is_open, provably
from foldwise.compiler.ir.values import derive
from foldwise.compiler.nn.activations import Elu, HardSigmoid
from foldwise.compiler.nn.convolution import Pool
from foldwise.compiler.nn.normalization import GroupNorm, LayerNorm, RmsNorm
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.nn.quantization import DequantizeLinear
from foldwise.compiler.passes.composites import expand_composites
from foldwise.compiler.passes.constants import is_centred_weight, is_constant, values_of
from foldwise.compiler.passes.fuse_attention import match_attention
from foldwise.compiler.passes.fuse_im2col import fuse_im2col
from foldwise.compiler.passes.loops import unroll
from foldwise.compiler.passes.recognise import recognise_composites
from foldwise.compiler.passes.rewrite import replace_matches, rewrite, without_reshapes
from foldwise.compiler.passes.simplify import simplify
from foldwise.compiler.passes.views import VIEW_RULES, base_of
from foldwise.exporting.ggml.images import can_pool
from foldwise.exporting.ggml.ranges import LARGEST


def prepare(graph: Graph) -> Graph:
    """Dimensions are folded later, where each op says which layout it needs."""
    for node in graph:
        if isinstance(node.op, ops.Recurrence) and is_open(node.op.count):
            _refuse_open(node, "a loop", node.op.count)
    graph = simplify(settle(expand_composites(unroll(graph), _ggml_has)), keep_weights=True)
    graph = expand_composites(recognise_composites(graph), _ggml_has)
    graph = simplify(rewrite(graph, [_spelt_out]), keep_weights=True)
    graph = fuse_im2col(graph, exact=True)

    def fused(node: Node) -> Node | None:
        found = match_attention(graph, node, exact=True)
        return found if found and isinstance(found.op, ops.Attention) and not found.op.fills else None

    return replace_matches(graph, fused, VIEW_RULES)


def _ggml_has(node: Node) -> bool:
    """Whether one of its ops means the same as this composite."""
    if any(each.size == 0 for each in (node, *node.operands)):
        return False
    match node.op:
        case Pool() as pool:
            return can_pool(pool, node.operands[0])
        case LayerNorm(axes, epsilon) | RmsNorm(axes, epsilon):
            return epsilon >= 0 and bool(axes)
        case GroupNorm(epsilon=epsilon):
            return epsilon >= 0
        case Elu(alpha):
            return alpha == 1
        case HardSigmoid() as op:
            return op.is_usual
        case DequantizeLinear():
            return False
    return node.dtype.is_float


def _spelt_out(node: Node) -> Node | None:
    """Ops that ggml lacks, in terms of those that it has."""
    match node:
        case Node(ops.Dequantize() as op, [blocks]) if is_constant(blocks) and not blocks.is_open:
            stored = blocks.viewed or blocks
            return Constant(derive(op, values_of(blocks)), stored.op.name if isinstance(stored.op, Constant) else "")()
        case Node(ops.Cast() as op, [quants]) if is_centred_weight(node):
            return Constant(derive(op, values_of(quants)), getattr(base_of(quants).op, "name", ""))()
        case Node(ops.Cast(DType.f32), [total]) if total.dtype is DType.i32:
            if isinstance((product := without_reshapes(total)).op, ops.Matmul | ops.Conv):  # floats have no limit
                return ops.reshape(product.op(*(ops.cast(x, DType.f32) for x in product.operands)), node.shape)
        case Node(ops.Slice(axis, start, count, step), [x]) if not provably(step > 0):
            return ops.take(x, ops.add(ops.mul(ops.iota((count,), 0), step), start), axis)
        case Node(ops.Attention() as op) if op.fills or op.has_sinks:
            return op.decompose(node)
        case Node(ops.Scan(function, axis), [x]) if function != "add":
            return ops.cast(_scanned(node, function, widen(x), axis), x.dtype)
        case Node(ops.Reduce("mul", axes), [x]):
            return ops.cast(reduce(lambda y, axis: _multiplied(node, y, axis), axes, widen(x)), x.dtype)
        case Node(ops.OverlapAdd() as op, [x]):
            return ops.cast(_overlapped(node, op, widen(x)), x.dtype)
        case Node(ops.Scatter(axis, "mul" | "max" | "min" as function), [x, indices, updates]):
            return _scattered(function, x, indices, updates, axis)
        case Node(ops.Map("and" | "or" | "xor" as function), [a, b]) if node.dtype.is_integer:
            return _bit_by_bit(function, a, b)
        case Node(ops.Map("pow"), [base, exponent]) if node.dtype.is_integer:
            return _whole_power(base, exponent)
        case Node(ops.Map("shl" | "shr" as function), [x, count]):
            return _shifted(x, count, to_left=function == "shl")
    return None


def _bit_by_bit(function: str, a: Node, b: Node) -> Node:
    """In two's complement, the bit after those that a port's integers have stands for the sign."""
    places = 2.0 ** np.arange(LARGEST.bit_length() + 1)

    def bits(x: Node) -> Node:
        halves = ops.mul(ops.reshape(ops.cast(x, DType.f32), (x.size, 1)), ops.constant(0.5 / places, DType.f32))
        return ops.apply("le", 0.5, ops.sub(halves, ops.apply("floor", halves)))

    values = ops.constant([*places[:-1], -places[-1]], DType.f32)
    terms = ops.mul(ops.cast(ops.apply(function, bits(a), bits(b)), DType.f32), values)
    return ops.reshape(ops.cast(ops.reduce("add", terms, [1]), a.dtype), a.shape)


def _whole_power(base: Node, exponent: Node) -> Node:
    """By squaring. A negative exponent leaves nothing of any base but 1 and -1."""
    number, count = ops.uniform_value(exponent), ops.cast(exponent, DType.f32)
    steps = min(8 * base.dtype.itemsize, LARGEST.bit_length()) if number is None else int(number).bit_length()
    is_negative, result = ops.apply("lt", count, 0), ops.full(base.shape, 1, base.dtype)
    square = ops.select(is_negative, ops.select(ops.apply("eq", ops.apply("abs", base), 1), base, 0), base)
    count = ops.apply("abs", count)
    for _ in range(steps):
        half = ops.apply("floor", ops.mul(count, 0.5))
        result = ops.select(ops.apply("lt", ops.add(half, half), count), ops.mul(result, square), result)
        square, count = ops.mul(square, square), half
    return result


def _shifted(x: Node, count: Node, *, to_left: bool) -> Node:
    """A product with a power of two is exact."""
    width, count = 8 * x.dtype.itemsize, ops.cast(count, DType.f32)
    powers = 2.0 ** np.arange(width)
    factors = ops.constant([*powers, 0] if to_left else [*(1 / powers), 2.0**-width], DType.f32)
    steps = ops.select(ops.apply("lt", count, 0), width, ops.apply("min", count, width))
    y = ops.apply("floor", ops.mul(ops.cast(x, DType.f32), ops.take(factors, ops.cast(steps, DType.i32), 0)))
    if to_left and width < LARGEST.bit_length():
        y = ops.sub(y, ops.mul(ops.apply("floor", ops.mul(y, 2.0**-width)), 2.0**width))
    return ops.cast(ops.cast(y, DType.i64), x.dtype)


def _refuse_open(node: Node, what: str, size: int) -> None:
    if is_open(size):
        raise UnsupportedError(
            f"ggml has no op for {what}, so a port writes out its steps, but their number is the open size {size}",
            hint="give that size a number with dims= or --dim",
            location=node.loc,
        )


def _scanned(node: Node, function: str, x: Node, axis: int) -> Node:
    """Each step doubles the reach."""
    _refuse_open(node, f"a running {function}", length := x.shape[axis])
    for reach in (2**step for step in range((length - 1).bit_length())):
        early, late = (ops.narrow(x, axis, start, length - reach) for start in (0, reach))
        x = ops.concat([ops.narrow(x, axis, 0, reach), ops.apply(function, early, late)], axis)
    return x


def _multiplied(node: Node, x: Node, axis: int) -> Node:
    """Each step halves the axis."""
    _refuse_open(node, "a product along an axis", x.shape[axis])
    while (length := x.shape[axis]) > 1:
        x, half = ops.pad(x, axis, 0, length % 2, 1), (length + 1) // 2
        x = ops.mul(ops.narrow(x, axis, 0, half), ops.narrow(x, axis, half, half))
    return x


def _overlapped(node: Node, op: ops.OverlapAdd, x: Node) -> Node:
    """A scatter adds each tap of each window to its place."""
    pairs = x.shape[op.axis : op.axis + 2]
    places = ops.add(ops.mul(ops.iota(pairs, 0), op.dilation), ops.mul(ops.iota(pairs, 1), op.stride))
    zeros = ops.full(node.shape, 0, x.dtype)
    return ops.scatter(zeros, ops.along_axis(places, zeros, op.axis), ops.merge_axes(x, op.axis, 2), op.axis, "add")


def _scattered(function: str, x: Node, indices: Node, updates: Node, axis: int) -> Node:
    """Each element meets every update."""
    length = x.shape[axis]
    numbers = ops.broadcast(ops.along_axis(ops.iota((length,), 0), x, axis), x.shape)
    places, updates = (ops.merge_axes(each, axis + 1, 0) for each in (ops.gather(numbers, indices, axis), updates))
    is_aimed = ops.apply("eq", places, ops.merge_axes(numbers, axis, 0))
    others: ops.Operand = 1 if function == "mul" else ops.merge_axes(x, axis, 0)
    return ops.apply(function, x, ops.reduce(function, ops.select(is_aimed, updates, others), [axis]))
