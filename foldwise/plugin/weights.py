"""The program's weights as kernels want them. Each packing is made once, and kept until ggml changes the original."""

import ctypes
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_uint8, c_void_p
from typing import Any, NamedTuple

import numpy as np

from foldwise.compiler.ir import Array, MissingWeight, Node
from foldwise.compiler.ir.index import Loop
from foldwise.compiler.kernels.executable import Weight
from foldwise.compiler.kernels.memory import aligned, allocate
from foldwise.compiler.passes.views import base_of, trace
from foldwise.compiler.runtime.threads import usable_cores
from foldwise.frontends.ggml.cgraph.library import array_at
from foldwise.plugin.callbacks import callback

# The functions of a `ggml_backend_buffer` that change it, by slot, with their parameters after the buffer.
_CHANGES: dict[int, tuple[Any, ...]] = {
    0: (),  # free_buffer
    3: (c_void_p, c_uint8, c_size_t, c_size_t),  # memset_tensor
    4: (c_void_p, c_void_p, c_size_t, c_size_t),  # set_tensor
}


class Need(NamedTuple):
    """How a routine wants a weight."""

    weight: Weight
    source: Node
    form: Hashable
    """Equal for weights that are made alike from their sources. `None` if the source will do as it is."""

    @staticmethod
    def of(weight: Weight) -> "Need":
        source, packed, position = base_of(weight.node), weight.packed, Loop("i", weight.node.size).index
        found = trace(weight.node, position)
        if not isinstance(source.op, MissingWeight) or found[0] is not source:
            return Need(weight, source, weight.node)
        if not packed and found[1] == position:
            return Need(weight, source, None)
        return Need(weight, source, (found[1], weight.node.type, packed and (packed.packing, packed.dtype)))

    @property
    def memory(self) -> int | None:
        """The segment's memory that it is made from, unless it is a constant of the routine's own."""
        return int(self.source.op.name) if isinstance(self.source.op, MissingWeight) else None


class Request(NamedTuple):
    need: Need
    buffer: int
    address: int


class Weights:
    def __init__(self) -> None:
        self.version = 0
        """It rises whenever packed weights are dropped."""
        self._packed: dict[int, dict[Hashable, Array]] = {0: {}}
        self._originals: dict[int, dict[int, int | None]] = {}
        self._watchers = {slot: self._watcher(slot) for slot in _CHANGES}

    def fetch(self, requests: Sequence[Request]) -> list[Array]:
        """Those that are new lie in one piece of memory, in this order."""
        for buffer in {request.buffer for request in requests} - set(self._packed):
            self._watch(buffer)
        keys = [(self._packed[each.buffer], (each.address, each.need.form)) for each in requests]
        new = {(id(known), key): each for (known, key), each in zip(keys, requests, strict=True) if key not in known}
        memory, jobs = allocate(sum(aligned(each.need.weight.nbytes) for each in new.values())), []
        for request in new.values():
            part, memory = np.split(memory, [aligned(request.need.weight.nbytes)])
            jobs.append((request, part))
        with ThreadPoolExecutor(len(usable_cores())) as pool:
            list(pool.map(lambda job: _pack(*job), jobs))
        for request, part in jobs:
            self._packed[request.buffer][request.address, request.need.form] = part
        return [known[key] for known, key in keys]

    def forget(self, buffer: int) -> None:
        if buffer and buffer in self._packed:
            del self._packed[buffer]
            self.version += 1
            for slot, function in self._originals.pop(buffer).items():
                _slot(buffer, slot).value = function

    def _watch(self, buffer: int) -> None:
        """A host buffer tells no backend when it changes, so we stand in for its functions until it first does."""
        self._packed[buffer] = {}
        self._originals[buffer] = {slot: _slot(buffer, slot).value for slot in _CHANGES}
        for slot, watcher in self._watchers.items():
            _slot(buffer, slot).value = watcher

    def _watcher(self, slot: int) -> int:
        signature: tuple[Any, ...] = (None, c_void_p, *_CHANGES[slot])

        def change(buffer: int, *arguments: int) -> None:
            self.forget(buffer)
            if original := _slot(buffer, slot).value:
                ctypes.CFUNCTYPE(*signature)(original)(buffer, *arguments)

        return callback(*signature)(change)


def _slot(buffer: int, number: int) -> c_void_p:
    return c_void_p.from_address(buffer + number * ctypes.sizeof(c_void_p))


def _pack(request: Request, memory: Array) -> None:
    source, given = request.need.source, {}
    if request.address:
        given[source] = array_at(request.address, source.type)
    request.need.weight.write(memory, 0, given)
