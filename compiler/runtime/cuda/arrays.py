"""Tensors in GPU memory, which come from and go to other libraries by DLPack, with no copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.ir import Array, DType, Shape
from foldwise.compiler.runtime import dlpack
from foldwise.compiler.runtime.cuda.driver import DEVICE_NUMBER, STREAM, device
from foldwise.compiler.runtime.cuda.memory import Loan, Memory, download, upload

_DL_CUDA, _DL_CUDA_MANAGED = 2, 13


@dataclass(frozen=True, eq=False, repr=False)
class DeviceArray:
    """An array on the GPU. `torch.from_dlpack` and `cupy.from_dlpack` share its memory; `np.asarray` copies it."""

    address: int
    shape: Shape
    dtype: np.dtype[Any]
    owner: object
    """What keeps the memory alive."""
    strides: Shape | None = None
    """In elements, unless it is row-major."""

    @staticmethod
    def copy_of(array: Array) -> "DeviceArray":
        array = np.asarray(array, order="C")
        with device().current():
            memory = Memory(array.nbytes)
            upload(memory.address, array)
        return DeviceArray(memory.address, array.shape, array.dtype, memory)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def tobytes(self) -> bytes:
        return np.asarray(self).tobytes()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on the GPU cannot be read without a copy")
        if 0 in self.shape:
            return np.empty(self.shape, dtype or self.dtype)
        strides = [stride * self.dtype.itemsize for stride in self.strides or _row_major(self.shape)]
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, strides, strict=True)]
        span = np.empty(sum(map(abs, reaches)) + self.dtype.itemsize, np.uint8)
        before = -sum(reach for reach in reaches if reach < 0)
        with device().current():
            download(span, self.address - before)
        return np.asarray(np.ndarray(self.shape, self.dtype, span, before, strides), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, DEVICE_NUMBER

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        """The values are complete before a call returns, so `stream` has nothing to wait for."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this array can only be shared where it is, on the GPU; np.asarray copies it to the host")
        if stream not in (None, STREAM) and isinstance(self.owner, Loan):
            self.owner.other_streams.add(stream)
        # NumPy makes the capsule and its deleter, for an array that it never reads.
        capsule = np.asarray(_Unreadable(self)).__dlpack__()
        tensor = dlpack.described_by(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.type_code = dlpack.TYPE_CODE_OF[self.dtype]
        return capsule

    def __repr__(self) -> str:
        return f"<DeviceArray {DType.of(self.dtype)}[{','.join(map(str, self.shape))}]>"


class _Unreadable:
    """A device array's layout as NumPy describes its own."""

    def __init__(self, array: DeviceArray) -> None:
        self.array, itemsize = array, array.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (array.address, False),
            "shape": array.shape,
            "strides": array.strides and tuple(stride * itemsize for stride in array.strides),
            "typestr": np.dtype(f"u{itemsize}").str,
        }


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (_DL_CUDA, _DL_CUDA_MANAGED)


def borrow(name: str, value: Any) -> DeviceArray:
    """A view of another library's tensor. Naming our stream makes that library order its pending writes before it."""
    if (number := value.__dlpack_device__()[1]) != DEVICE_NUMBER:
        raise ArgumentError(
            f"input {name!r} is on GPU {number}, but models run on GPU {DEVICE_NUMBER}",
            hint="choose the GPU with CUDA_VISIBLE_DEVICES",
        )
    capsule = value.__dlpack__(stream=STREAM)
    tensor = dlpack.described_by(capsule)
    dtype = tensor.dtype
    if dtype is None:
        raise ArgumentError(f"input {name!r} holds {getattr(value, 'dtype', 'unknown')} values, which no model takes")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    if strides is not None and _is_row_major(shape, strides):
        strides = None
    return DeviceArray((tensor.data or 0) + tensor.byte_offset, shape, dtype.numpy, capsule, strides)


def _row_major(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _is_row_major(shape: Shape, strides: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, _row_major(shape), strict=True))
