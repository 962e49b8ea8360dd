"""DLPack's capsules, for the tensors that NumPy cannot read from them: those on a GPU, and those of bf16."""

import ctypes
from typing import Any

import numpy as np

from foldwise.compiler.ir import Array, DType

_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_TYPES = {(_TYPE_CODES[each.value.rstrip("0123456789")], 8 * each.itemsize): each for each in DType}
TYPE_CODE_OF = {dtype.numpy: code for (code, _), dtype in _TYPES.items()}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype(self) -> DType | None:
        return _TYPES.get((self.type_code, self.bits)) if self.lanes == 1 else None


def described_by(capsule: object) -> DLTensor:
    """The tensor inside a DLPack capsule, which stays the capsule's to free."""
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def on_host(value: Any) -> Array:
    """A view of another library's tensor in host memory."""
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        capsule = value.__dlpack__()
        if (tensor := described_by(capsule)).dtype is not DType.bf16:
            raise
    tensor.type_code = _TYPE_CODES["uint"]
    return np.from_dlpack(_Exported(capsule)).view(DType.bf16.numpy)


class _Exported:
    """A capsule, as the tensor that `np.from_dlpack` asks for one."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, /, **options: Any) -> Any:
        return self._capsule
