"""ggml's tables of functions for a backend, filled with callbacks.

The device calls itself a GPU, so that it is given whole graphs, but its buffers are ggml's own host ones.
"""

import ctypes
import gc
import os
from collections.abc import Mapping
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache

from foldwise.frontends.ggml.cgraph.library import Library, RawTensor, loaded_library
from foldwise.plugin.callbacks import callback, keep, reporting_errors
from foldwise.plugin.engine import Engine, Stream
from foldwise.plugin.options import COMPUTED, LOADED, Options
from foldwise.plugin.support import Support

NAME = "FOLDWISE"
_GPU = 1
_SUCCESS, _FAILURE = 0, -1
_GUID = int.from_bytes(b"foldwise", "little")


class _Properties(ctypes.Structure):
    """Flags of capabilities follow, which ggml has cleared."""

    _fields_ = [("name", c_void_p), ("description", c_void_p), ("free", c_size_t), ("total", c_size_t), ("type", c_int)]


def _table(size: int, slots: Mapping[int, int]) -> int:
    return ctypes.addressof(keep((c_void_p * size)(*map(slots.get, range(size)))))


def _text(text: str) -> int:
    return ctypes.addressof(keep(ctypes.create_string_buffer(text.encode())))


@cache
@reporting_errors(0)
def register() -> int:
    """The address of a `ggml_backend_reg`, or 0."""
    options = Options.from_environment()
    options.announce(LOADED)
    device = _Device(loaded_library(), options)
    gc.freeze()  # or collections between two tokens would go through all that was imported
    return device.registry


class _Device:
    def __init__(self, library: Library, options: Options) -> None:
        self._library, self._options = library, options
        self._engine = Engine(library, options)
        self._support = Support(library)
        self._streams: dict[int, Stream] = {}
        self._has_computed = False
        self._name, self._description = _text(NAME), _text(f"Foldwise on {self._engine.target}")
        self._memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

        self._get_name = callback(c_void_p, c_void_p)(lambda _: self._name)
        self._free = callback(None, c_void_p)(self._streams.pop)
        self._compute = callback(c_int, c_void_p, c_void_p, otherwise=_FAILURE)(self._compute_graph)
        set_threads = callback(None, c_void_p, c_int)(self._set_threads)
        extensions = {b"ggml_backend_set_n_threads": set_threads}
        self.registry = _table(
            6,
            {
                0: 3 if library.version >= (1, 0) else 2,  # the version of this interface
                1: self._get_name,
                2: callback(c_size_t, c_void_p)(lambda _: 1),
                3: callback(c_void_p, c_void_p, c_size_t)(lambda *_: self._device),
                4: callback(c_void_p, c_void_p, c_char_p)(lambda _, name: extensions.get(name)),
            },
        )
        host_buffers = library.function("backend_cpu_buffer_type", c_void_p)
        is_host = library.function("backend_buft_is_host", c_bool, c_void_p)
        self._device = _table(
            17,
            {
                0: self._get_name,
                1: callback(c_void_p, c_void_p)(lambda _: self._description),
                2: callback(None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))(self._get_memory),
                3: callback(c_int, c_void_p)(lambda _: _GPU),
                4: callback(None, c_void_p, POINTER(_Properties))(self._get_properties),
                5: callback(c_void_p, c_void_p, c_char_p)(self._new_backend),
                6: callback(c_void_p, c_void_p)(lambda _: host_buffers()),
                9: callback(c_bool, c_void_p, c_void_p)(self._supports),
                10: callback(c_bool, c_void_p, c_void_p)(lambda _, buffer_type: is_host(buffer_type)),
                15: self.registry,
            },
        )

    def _get_memory(self, _: int, free: "ctypes._Pointer[c_size_t]", total: "ctypes._Pointer[c_size_t]") -> None:
        free[0] = total[0] = self._memory

    def _get_properties(self, _: int, properties: "ctypes._Pointer[_Properties]") -> None:
        filled = properties.contents
        filled.name, filled.description, filled.type = self._name, self._description, _GPU
        filled.free = filled.total = self._memory

    def _new_backend(self, device: int, _: bytes) -> int:
        """The struct is its guid, its functions, its device and a context."""
        functions = 16 if self._library.version >= (0, 10) else 14
        slots = {0: _table(2, {0: _GUID}), 1: self._get_name, 2: self._free, functions - 3: self._compute}
        backend = _table(functions + 3, slots | {functions + 1: device})
        self._streams[backend] = Stream(self._engine)
        return backend

    def _supports(self, _: int, node: int) -> bool:
        if self._support.covers(node):
            return True
        if target := RawTensor.from_address(node).view_src:  # another backend is about to write there
            self._engine.weights.forget(RawTensor.from_address(target).buffer)
        return False

    def _set_threads(self, backend: int, threads: int) -> None:
        self._streams[backend].threads = threads

    def _compute_graph(self, backend: int, graph: int) -> int:
        if not self._has_computed:
            self._has_computed = True
            self._options.announce(COMPUTED)
        self._streams[backend].compute(graph)
        return _SUCCESS
