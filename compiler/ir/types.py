"""Element types and tensor types. Shapes are in NumPy order, and a size in one may be open."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.ir.sizes import Dim, provably

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = bool | int | float

MAX_RANK = 32
MAX_ELEMENTS = 2**48


class DType(Enum):
    """An element type. Its name is its spelling in IR text, and its value is NumPy's."""

    bool = "bool"
    i8 = "int8"
    i16 = "int16"
    i32 = "int32"
    i64 = "int64"
    u8 = "uint8"
    u16 = "uint16"
    u32 = "uint32"
    u64 = "uint64"
    f16 = "float16"
    bf16 = "bfloat16"
    f32 = "float32"
    f64 = "float64"

    @staticmethod
    def of(spelling: "DType | DTypeLike") -> "DType":
        """The type that `"f32"`, `"float32"` or `np.float32` names."""
        if isinstance(spelling, DType):
            return spelling
        if isinstance(spelling, str) and spelling in DType.__members__:
            return DType[spelling]
        try:
            return DType(spelling if isinstance(spelling, str) else np.dtype(spelling).name)
        except (TypeError, ValueError):
            known = ", ".join(DType.__members__)
            raise UnsupportedError(f"element type {spelling} is not supported; the types are {known}") from None

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if self is DType.bf16 else self.value)
        return dtype

    @cached_property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> "Truth":
        return "float" in self.value

    @property
    def is_integer(self) -> "Truth":
        return "int" in self.value

    @property
    def is_byte(self) -> "Truth":
        return self.is_integer and self.itemsize == 1

    @property
    def is_signed(self) -> "Truth":
        return self.value.startswith("int")

    @property
    def arithmetic(self) -> "DType":
        """The type that values are computed in: 16-bit floats are for storage only."""
        return DType.f32 if self in (DType.f16, DType.bf16) else self

    @property
    def limits(self) -> "tuple[Scalar, Scalar]":
        """The lowest and the highest value, infinities included."""
        if self.is_integer:
            return int(np.iinfo(self.numpy).min), int(np.iinfo(self.numpy).max)
        return (-math.inf, math.inf) if self.is_float else (False, True)

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


Truth: TypeAlias = bool  # inside DType, `bool` is the member


def as_shape(sizes: Iterable[int]) -> Shape:
    """Python integers, so that NumPy's neither overflow nor show up in text."""
    try:
        return tuple(size if isinstance(size, Dim) else operator.index(size) for size in sizes)
    except TypeError:
        raise ShapeError(f"sizes and axes must be a sequence of whole numbers, but found {sizes!r}") from None


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", as_shape(self.shape))
        if any(provably(size < 0) for size in self.shape):
            raise ShapeError(f"{self} has a negative size")
        if self.rank > MAX_RANK:
            raise UnsupportedError(f"a tensor of rank {self.rank} is past the limit of {MAX_RANK}")
        if math.prod(size or 1 for size in self.shape if not isinstance(size, Dim)) > MAX_ELEMENTS:
            raise UnsupportedError(f"{self} is past the limit of 2^48 elements")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __hash__(self) -> int:
        return hash(self.shape)

    @cached_property
    def is_open(self) -> bool:
        return Dim in map(type, self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Iterable[int]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def with_axis(self, axis: int, *sizes: int) -> "TensorType":
        """This type with `axis` replaced by axes of the given sizes."""
        return self.with_shape((*self.shape[:axis], *sizes, *self.shape[axis + 1 :]))

    def with_dtype(self, dtype: DType) -> "TensorType":
        return TensorType(dtype, self.shape)

    def extent(self, axis: int) -> int:
        """The size of `axis`, which must exist."""
        if not 0 <= axis < self.rank:
            raise ShapeError(f"{self} has no axis {axis}")
        return self.shape[axis]

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
