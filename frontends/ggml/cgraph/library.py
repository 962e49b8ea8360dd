"""The ggml that this process has loaded, and the layouts of its structures. Ops and types are known by name only."""

import ctypes
import os
import re
from ctypes import POINTER, c_char, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from foldwise.compiler.errors import ArgumentError, UnsupportedError
from foldwise.compiler.ir import Array, TensorType

KNOWN_VERSIONS = (*((0, minor) for minor in range(9, 22)), (1, 0))

IS_INPUT, IS_OUTPUT, IS_TRAINED, IS_COMPUTED = 1, 2, 4, 16
_HOLDS_WEIGHTS, _IS_SCRATCH = 1, 2
_OBJECT_BYTES = 32


class RawTensor(ctypes.Structure):
    _fields_ = [
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("padding", c_char * 8),
    ]


class RawGraph(ctypes.Structure):
    """`uid` exists from ggml 0.10 on."""

    _fields_ = [
        *((name, c_int) for name in ("size", "n_nodes", "n_leafs")),
        *((name, POINTER(c_void_p)) for name in ("nodes", "grads", "grad_accs", "leafs")),
        ("use_counts", POINTER(c_int32)),
        ("slots", c_size_t),
        ("slot_is_used", POINTER(c_uint32)),
        ("slot_keys", POINTER(c_void_p)),
        ("order", c_int),
        ("uid", c_uint64),
    ]

    def uses(self, tensor: int) -> int:
        """By nodes of the whole graph, of which this may be a part."""
        first = (tensor >> 4) % self.slots
        for slot in (each % self.slots for each in range(first, first + self.slots)):
            if not self.slot_is_used[slot >> 5] >> (slot & 31) & 1:
                break
            if self.slot_keys[slot] == tensor:
                return int(self.use_counts[slot])
        return 0


class Library:
    def __init__(self, shared: ctypes.CDLL) -> None:
        self._shared = shared
        if not hasattr(shared, "ggml_version"):
            raise _unknown("a ggml that has no version")
        text = self.function("version", c_char_p)().decode()
        self.version = tuple(map(int, re.findall(r"\d+", text)[:2]))
        has_our_tensor = self.function("tensor_overhead", c_size_t)() == ctypes.sizeof(RawTensor) + _OBJECT_BYTES
        if self.version not in KNOWN_VERSIONS or not has_our_tensor:
            raise _unknown(f"ggml {text}")
        self._describe = self.function("op_desc", c_char_p, c_void_p)
        self._usage = self.function("backend_buffer_get_usage", c_int, c_void_p)
        self.is_host = self.function("backend_buffer_is_host", ctypes.c_bool, c_void_p)
        type_name = self.function("type_name", c_char_p, c_int)
        self.type_name = cache(lambda number: type_name(number).decode().lower())

    def function(self, name: str, result: Any, *parameters: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *parameters)((f"ggml_{name}", self._shared))

    def op_name(self, tensor: int) -> str:
        """Such as "MUL_MAT". For UNARY and GLU it is the function's, such as "RELU"."""
        return str(self._describe(tensor).decode())

    def holds_weights(self, buffer: int | None) -> bool:
        return bool(buffer) and self._usage(buffer) == _HOLDS_WEIGHTS

    def is_scratch(self, buffer: int | None) -> bool:
        """Whether ggml's allocator reuses it within a graph, so that only outputs can be read afterwards."""
        return not buffer or self._usage(buffer) == _IS_SCRATCH

    def uid(self, graph: int) -> int:
        """Graphs with the same one are the same, unless it is 0."""
        return int(RawGraph.from_address(graph).uid) if self.version >= (0, 10) else 0


def array_at(address: int, type: TensorType) -> Array:
    """A view of ggml's memory."""
    memory = memoryview((c_char * type.nbytes).from_address(address))
    return np.frombuffer(memory, type.dtype.numpy).reshape(type.shape)


def _unknown(found: str) -> UnsupportedError:
    return UnsupportedError(f"found {found}, whose layout is unknown; the known versions are 0.9 to 0.21, and 1.0")


def loaded_library() -> Library:
    """The one ggml in this process's memory."""
    maps = Path("/proc/self/maps")
    paths = set(re.findall(rb"/.*/libggml-base\.so.*", maps.read_bytes())) if maps.exists() else set()
    if len(paths) != 1:
        found = ", ".join(sorted(map(os.fsdecode, paths))) or "none"
        raise ArgumentError(f"this process needs exactly one libggml-base.so loaded, but has {found}")
    return Library(ctypes.CDLL(os.fsdecode(paths.pop())))
