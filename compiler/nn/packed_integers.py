"""Integers of a few bits, packed lowest first as ONNX stores them, and the blocks in which such weights stay packed."""

from dataclasses import dataclass

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.ir import Constant, DType, Node, Values, reachable
from foldwise.compiler.ir.values import derive
from foldwise.compiler.ops.blocks import LINEAR_SIZES, linear_name
from foldwise.compiler.ops.composite import Composite
from foldwise.compiler.passes.views import base_of


@dataclass(frozen=True)
class Unpack(Composite):
    """Each byte of the last axis as its integers of `width` bits."""

    keyword = "unpack"
    width: int
    is_signed: bool = False

    def decompose(self, packed: Node) -> Node:
        shifts = ops.constant(np.arange(8 - self.width, -1, -self.width), DType.u8)
        topmost = ops.apply("shl", ops.reshape(packed, (*packed.shape, 1)), shifts)
        integers = ops.apply("shr", ops.cast(topmost, DType.i8) if self.is_signed else topmost, 8 - self.width)
        return ops.merge_axes(integers, packed.rank - 1, 2)


def width_of(integers: Node) -> int:
    return op.width if isinstance(op := base_of(integers).op, Unpack) else 8 * integers.dtype.itemsize


def unpack(packed: Node, width: int, count: int, is_signed: bool = False) -> Node:
    """The first `count` integers of each row."""
    return ops.narrow(Unpack(width, is_signed)(packed), -1, 0, count)


def narrowed(integers: Node, width: int) -> Node:
    """The same bytes, which must fit in `width` bits, as a tensor whose `width_of` says so."""
    each = ops.reshape(ops.cast(integers, DType.u8), (*integers.shape, 1))
    return ops.reshape(unpack(each, width, 1, integers.dtype.is_signed), integers.shape)


def pack(integers: Node, width: int) -> Node:
    """The lowest bits of each, for rows that fill whole bytes."""
    fields = ops.split_axis(
        ops.apply("and", integers, (1 << width) - 1), -1, integers.shape[-1] * width // 8, 8 // width
    )
    return ops.reduce("add", ops.apply("shl", fields, ops.constant(np.arange(0, 8, width), DType.u8)), [-1])


def dequantize_groups(packed: Node, width: int, scales: Node, zeros: Node | None, *, is_exact: bool) -> Node:
    """Unsigned `[..., groups, bytes]` with `[..., groups]` parameters, as f32 rows. The usual zero is their middle.

    A group has a multiple of 16 elements. Unless `is_exact`, what they are multiplied by may be rounded to int8.
    """
    *leading, groups, nbytes = packed.shape
    size = max(each for each in LINEAR_SIZES if nbytes * 8 // width % each == 0)
    quants = ops.split_axis(packed, -1, nbytes * 8 // width // size, size * width // 8)
    parameters = [ops.broadcast(_bytes_of(x), (*quants.shape[:-1], 4)) for x in (scales, zeros) if x is not None]
    blocks = ops.concat([*parameters, quants], quants.rank - 1)
    blocks = ops.reshape(blocks, (*leading, groups * blocks.shape[-2] * blocks.shape[-1]))
    return ops.dequantize(made_at_load(blocks, packed), linear_name(width, size, zeros is not None, is_exact))


def _bytes_of(parameter: Node) -> Node:
    bits = ops.FromBits(DType.u32)(ops.cast(ops.reshape(parameter, (*parameter.shape, 1, 1)), DType.f32))
    return ops.cast(ops.apply("shr", bits, ops.constant([0, 8, 16, 24], DType.u32)), DType.u8)


def made_at_load(node: Node, namesake: Node) -> Node:
    """As one constant, if it is made of constants. Folding would stop at the steps that are larger than the result."""
    values: dict[Node, Values] = {}
    for each in reachable([node]):
        if each.is_open or not (each.operands or isinstance(each.op, Constant)):
            return node
        operands = (values[x] for x in each.operands)
        values[each] = each.op.values if isinstance(each.op, Constant) else derive(each.op, *operands)
    names = (each.op.name for each in reachable([namesake]) if isinstance(each.op, Constant))
    return Constant(values[node], next(names, ""))()
