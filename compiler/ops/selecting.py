"""Ops that pick a few elements of each line, and so need not sort all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Array, DType, Op, TensorType
from foldwise.compiler.ops.indexed import Argsort
from foldwise.compiler.ops.views import Slice


@dataclass(frozen=True)
class TopK(Op):
    """The first `count` indices of an `Argsort`."""

    keyword = "top_k"
    axis: int
    descending: bool
    count: int

    def infer(self, x: TensorType) -> TensorType:
        return self._first.infer(x.with_dtype(DType.i64))

    def margins(self, *operands: TensorType) -> Sequence[int]:
        return self._first.margins(*operands)

    def evaluate(self, x: Array) -> Array:
        return self._first.evaluate(Argsort(self.axis, self.descending).evaluate(x))

    @property
    def _first(self) -> Slice:
        return Slice(self.axis, 0, self.count)


@dataclass(frozen=True)
class Suppress(Op):
    """Non-maximum suppression of each row: the indices of up to `count` boxes, best first, and then -1.

    The operands are `[rows, n]` scores, which of those are candidates, `[rows, 4 * n]` boxes, and a `[rows, 1]` limit.
    A box is the two coordinates of its low corner and then those of its high one. It is dropped if its intersection
    with a better one that was kept, over their union, is above the limit.
    """

    keyword = "suppress"
    axis: ClassVar[int] = 1
    descending: ClassVar[bool] = True
    count: int

    def infer(self, scores: TensorType, candidates: TensorType, boxes: TensorType, limit: TensorType) -> TensorType:
        rows, length = scores.extent(0), scores.extent(1)
        needed = [TensorType(DType.f32, (rows, each)) for each in (length, length, 4 * length, 1)]
        needed[1] = needed[1].with_dtype(DType.bool)
        if (found := [scores, candidates, boxes, limit]) != needed:
            raise ShapeError(f"suppress needs the operands {needed}, but found {found}")
        return TensorType(DType.i64, (rows, self.count))

    def evaluate(self, scores: Array, candidates: Array, boxes: Array, limit: Array) -> Array:
        result = np.full((len(scores), self.count), -1, np.int64)
        for row, left in enumerate(Argsort(1, True).evaluate(scores)):
            left, corners = left[candidates[row, left]], boxes[row].reshape(-1, 2, 2)
            for place in range(self.count):
                if not left.size:
                    break
                result[row, place], left = left[0], left[1:]
                left = left[~_overlaps(corners[result[row, place]], corners[left], limit[row])]
        return result


def _overlaps(box: Array, others: Array, limit: Array) -> Array:
    def area(low: Array, high: Array) -> Array:
        return np.asarray(np.maximum(high - low, 0).prod(-1))

    shared = area(np.maximum(box[0], others[:, 0]), np.minimum(box[1], others[:, 1]))
    return np.asarray((shared > 0) & (shared / (area(*box) + area(others[:, 0], others[:, 1]) - shared) > limit))
