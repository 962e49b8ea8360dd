"""A convolution's image, cut into squares that overlap by two pixels."""

import math
from dataclasses import dataclass
from functools import cached_property

from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, ravel, unravel
from foldwise.compiler.ir.sizes import divides, hint, provably
from foldwise.compiler.kernels.contractions import padded_pixel
from foldwise.compiler.kernels.expressions import Expr, Load, cast
from foldwise.compiler.kernels.kernel import Kernel, Operand
from foldwise.compiler.ops import Conv, replaced

_SLICES_TO_SHARE = 4


@dataclass(frozen=True)
class Patches:
    """Each makes `size` by `size` outputs of the last two axes. Taps along any others count as depth."""

    kernel: Kernel
    conv: Conv
    size: int

    @property
    def side(self) -> int:
        return self.size + 2

    @property
    def overlap(self) -> int:
        """In a volume, a patch may be followed by those behind it, whose slices its later taps then share.

        This is how many those are. Each line of patches ends with as many that give no outputs.
        """
        conv = self.conv
        if len(conv.kernel) != 3 or (conv.strides[0], conv.dilations[0]) != (1, 1):
            return 0
        return conv.kernel[0] - 1 if hint(conv.output_image[0]) >= _SLICES_TO_SHARE * (conv.kernel[0] - 1) else 0

    @property
    def _grid(self) -> tuple[int, ...]:
        items, (*leading, height, width) = self.kernel.shape[0], self.conv.output_image
        plane = -(-height // self.size), -(-width // self.size)
        return (items, *plane, leading[0] + self.overlap) if self.overlap else (items, *leading, *plane)

    @property
    def patch(self) -> Loop:
        return Loop("patch", math.prod(self._grid))

    @property
    def place(self) -> tuple[Index, ...]:
        """Of `patch`: its item, its output along any further axes, and its number down and across."""
        item, *others = unravel(self.patch.index, self._grid)
        return (item, others[-1], *others[:-1]) if self.overlap else (item, *others)

    @cached_property
    def is_doubled(self) -> tuple[bool, bool]:
        """Down and across, whether pixels 1 and 2 of a patch are the same, 3 and 4, and so on, as after upsampling.

        The transform is then 0 at the point -1, which needs no product.
        """
        return self._is_doubled(len(self.conv.image) - 2), self._is_doubled(len(self.conv.image) - 1)

    def _is_doubled(self, axis: int) -> bool:
        image, length, (before, after) = self.kernel.operands[0], self.conv.image[axis], self.conv.padding[axis]
        if before not in (0, 1) or not provably(length >= 2 + (first := 1 - before)):
            return False
        if not (divides(2, length - first) or (after == 0 and divides(self.size, length - first - 1))):
            return False  # a pair would be half padding
        item, channel, pair = Loop("item", image.shape[0]), self.channel, Loop("pair", (length - first) // 2)
        place = [Loop(f"axis{number}", size).index for number, size in enumerate(self.conv.image)]
        pixels = (ravel(replaced(place, axis, pair.index * 2 + first + each), self.conv.image) for each in (0, 1))
        one, other = (image.at(item.index, pixel, channel.index) for pixel in pixels)
        return (
            isinstance(one, Load) and isinstance(other, Load) and (one.buffer, one.index) == (other.buffer, other.index)
        )

    @property
    def live_points(self) -> int:
        return math.prod(self.side - each for each in self.is_doubled)

    @property
    def taps(self) -> list[Loop]:
        """Those along the further axes."""
        return [Loop(f"tap{axis}", size) for axis, size in enumerate(self.conv.kernel[:-2])]

    @property
    def channel(self) -> Loop:
        return Loop("in", self.kernel.operands[0].shape[2])

    @property
    def depth(self) -> Loop:
        """It counts through `taps` and `channel`."""
        return Loop("depth", self.kernel.operands[1].shape[1] // 9)

    @property
    def columns(self) -> int:
        return self.kernel.operands[1].shape[2]

    def pixel(self, y: Index, x: Index) -> Expr:
        """An element of `patch`, at `taps` and `channel`."""
        return cast(self.pixel_of(self.kernel.operands[0], y, x, self.channel.index), DType.f32)

    def pixel_of(self, image: Operand, y: Index, x: Index, channel: Index) -> Expr:
        """The same of anything that has the pixels of the image."""
        item, *outputs, down, across = self.place
        steps = zip(outputs, self.conv.strides, self.taps, self.conv.dilations, strict=False)
        leading = [output * stride + tap.index * dilation for output, stride, tap, dilation in steps]
        return padded_pixel(self.conv, image, item, [*leading, down * self.size + y, across * self.size + x], channel)

    def __str__(self) -> str:
        return f"F({self.size},3)"
