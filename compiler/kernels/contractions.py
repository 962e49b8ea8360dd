"""A matmul or a convolution as one product of matrices, whose left operand may be a patch matrix that is never made."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from foldwise.compiler.ir import Shape
from foldwise.compiler.ir.index import Index, Loop, ravel, unravel
from foldwise.compiler.kernels.expressions import Expr, Literal, Reduction, call, cast, guarded
from foldwise.compiler.kernels.kernel import Kernel, Operand
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.ops import Conv


def tabulate(shape: Shape, element: Callable[..., Expr]) -> Operand:
    """The tensor whose element at each index is `element(*index)`."""
    loop = Loop("p", math.prod(shape))
    return Operand(shape, loop, element(*unravel(loop.index, shape)))


def padded_pixel(conv: Conv, image: Operand, item: Index, place: Sequence[Index], channel: Index) -> Expr:
    """An element of the `[batch, pixels, channels]` image, where `place` counts from the start of its padding."""
    unpadded = [index - before for index, (before, _) in zip(place, conv.padding, strict=True)]
    inside = [index.within(size) for index, size in zip(unpadded, conv.image, strict=True)]
    element = image.at(item, ravel(inside, conv.image), channel)
    for index, size in zip(reversed(unpadded), reversed(conv.image), strict=True):
        element = guarded(index, size, element, Literal(element.dtype, 0))
    return element


@dataclass(frozen=True)
class Contraction:
    """`[batch, row, depth] x [batch, depth, column]`. The batch of a convolution is its groups."""

    kernel: Kernel

    @property
    def conv(self) -> Conv | None:
        return self.kernel.anchor if isinstance(self.kernel.anchor, Conv) else None

    @property
    def batch(self) -> Loop:
        return Loop("batch", self.kernel.operands[1].shape[0])

    @property
    def row(self) -> Loop:
        return Loop("row", self.kernel.loop.extent // (self.batch.extent * self.column.extent))

    @property
    def depth(self) -> Loop:
        return Loop("depth", self.kernel.operands[1].shape[1])

    @property
    def column(self) -> Loop:
        return Loop("column", self.kernel.operands[1].shape[2])

    @property
    def loops(self) -> list[Loop]:
        """Those over the result, in its order."""
        return [self.row, self.batch, self.column] if self.conv else [self.batch, self.row, self.column]

    @property
    def left(self) -> Expr:
        image, conv = self.kernel.operands[0], self.conv
        if conv is None:
            return image.at(self.batch.index, self.row.index, self.depth.index)
        inputs = image.shape[2] // self.batch.extent
        item, *outputs = unravel(self.row.index, (image.shape[0], *conv.output_image))
        *taps, channel = unravel(self.depth.index, (*conv.kernel, inputs))
        axes = zip(outputs, conv.strides, taps, conv.dilations, strict=True)
        place = [output * stride + tap * dilation for output, stride, tap, dilation in axes]
        return padded_pixel(conv, image, item, place, self.batch.index * inputs + channel)

    @property
    def right(self) -> Expr:
        return self.kernel.operands[1].at(self.batch.index, self.depth.index, self.column.index)

    def with_operand(self, side: int, operand: Operand) -> "Contraction":
        operands = (operand, self.kernel.operands[1]) if side == 0 else (self.kernel.operands[0], operand)
        return Contraction(replace(self.kernel, operands=operands))

    def finish(self, element: Expr, column: Index) -> Store:
        """The epilogue of the product's `element` in that column of `batch` and `row`."""
        if self.conv is None:
            return self.kernel.finish(element, self.batch.index, self.row.index, column)
        item, pixel = unravel(self.row.index, self.kernel.shape[:2])
        return self.kernel.finish(element, item, pixel, self.batch.index * self.column.extent + column)

    def as_nest(self) -> tuple[list[Loop], Store]:
        """The whole kernel as plain loops around a sum."""
        dtype = self.kernel.anchor_dtype
        product = call("mul", cast(self.left, dtype), cast(self.right, dtype))
        total = Reduction(dtype, "add", (self.depth,), args=(product,))
        return self.loops, self.finish(total, self.column.index)
