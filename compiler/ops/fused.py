"""Ops that only passes make, so that a schedule is told what it has and need not guess it from loops."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Array, DType, Op, Shape, TensorType
from foldwise.compiler.ops.reducing import exact, product_dtype
from foldwise.compiler.ops.window import Window


@dataclass(frozen=True)
class Conv(Op):
    """A channels-last convolution over any number of axes, which are flattened so that no rank passes 4.

    `[batch, pixels, groups * inputs] x [groups, taps * inputs, outputs] -> [batch, windows, groups * outputs]`,
    where the pixels have the shape `image`, and the taps the shape `kernel`.
    """

    keyword = "conv"
    image: Shape
    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]

    @staticmethod
    def of(image: Sequence[int], windows: Sequence[Window]) -> "Conv":
        return Conv(tuple(image), *zip(*map(astuple, windows), strict=True))

    @property
    def windows(self) -> list[Window]:
        return [Window(*each) for each in zip(self.kernel, self.strides, self.dilations, self.padding, strict=True)]

    @property
    def output_image(self) -> Shape:
        return tuple(window.output_size(length) for window, length in zip(self.windows, self.image, strict=True))

    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        if len({len(each) for each in (self.image, self.kernel, self.strides, self.dilations, self.padding)}) > 1:
            raise ShapeError("conv needs one image size, kernel size, stride, dilation and padding for each axis")
        if (x.rank, weights.rank) != (3, 3):
            raise ShapeError(f"conv needs operands of rank 3, but found {x} and {weights}")
        (batch, pixels, channels), (groups, depth, outputs) = x.shape, weights.shape
        fits_weights = groups and channels * math.prod(self.kernel) == groups * depth and channels % groups == 0
        if pixels != math.prod(self.image) or not fits_weights:
            raise ShapeError(f"{x} and {weights} do not fit an image of {self.image} and a kernel of {self.kernel}")
        return TensorType(
            product_dtype(x.dtype, weights.dtype), (batch, math.prod(self.output_image), groups * outputs)
        )

    def evaluate(self, x: Array, weights: Array) -> Array:
        batch, groups = len(x), len(weights)
        image = np.pad(exact(x).reshape(batch, *self.image, -1), [(0, 0), *self.padding, (0, 0)])
        taps = exact(weights).reshape(groups, *self.kernel, -1, weights.shape[-1])
        total = np.zeros((groups, batch * math.prod(self.output_image), weights.shape[-1]), image.dtype)
        for tap in np.ndindex(self.kernel):
            places = zip(tap, self.dilations, self.strides, self.output_image, strict=True)
            seen = image[(slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in places))]
            total += seen.reshape(total.shape[1], groups, -1).swapaxes(0, 1) @ taps[(slice(None), *tap)]
        dtype = product_dtype(DType.of(x.dtype), DType.of(weights.dtype))
        return total.swapaxes(0, 1).reshape(batch, -1, groups * weights.shape[-1]).astype(dtype.numpy)


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * queries @ keys + sum(biases)) @ values`, on `[B,M,D]`, `[B,D,N]`, `[B,N,E]` and `[B,M,N]`.

    `zero_rows` names the rows whose weights are zeros in place of NaN: "none", "masked" (every score is -inf) or
    "nan" (any such row).
    """

    keyword = "attention"
    scale: float
    zero_rows: str = "none"

    def infer(self, queries: TensorType, keys: TensorType, values: TensorType, *biases: TensorType) -> TensorType:
        if self.zero_rows not in ("none", "masked", "nan"):
            raise ShapeError(f'zero_rows must be "none", "masked" or "nan", but is {self.zero_rows!r}')
        operands = (queries, keys, values, *biases)
        if all(each.rank == 3 and each.dtype.arithmetic is DType.f32 for each in operands):
            (batch, rows, depth), (_, length, width) = queries.shape, values.shape
            needed = [(batch, depth, length), (batch, length, width)] + [(batch, rows, length)] * len(biases)
            if [each.shape for each in operands[1:]] == needed:
                return TensorType(DType.f32, (batch, rows, width))
        raise ShapeError(f"attention needs floats [B,M,D], [B,D,N], [B,N,E] and any [B,M,N], but found {operands}")

    def evaluate(self, queries: Array, keys: Array, values: Array, *biases: Array) -> Array:
        scores = exact(queries) @ exact(keys) * self.scale + sum(map(exact, biases))
        peak = scores.max(-1, keepdims=True)
        weights = np.exp(scores - peak)
        weights /= weights.sum(-1, keepdims=True)
        if self.zero_rows != "none":
            weights = np.where(np.isnan(weights) if self.zero_rows == "nan" else peak == -np.inf, 0, weights)
        return np.asarray(weights @ exact(values), np.float32)
