"""Runs an executable on the CPU, with one call into native code.

The entry point reads its launches from a table of integers. `table[n]` is where launch `n`'s record starts, and a
record is the phase's number, its count of workers, and for each argument a number in `bases` and a byte offset.
`bases` holds the addresses of the arena, the weights, the inputs, the states and the outputs.
"""

import ctypes
import itertools
import time
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tvm_ffi_orcjit

from foldwise.compiler.ir import Array
from foldwise.compiler.kernels.executable import Executable
from foldwise.compiler.kernels.memory import allocate
from foldwise.compiler.runtime.executor import Executor
from foldwise.compiler.runtime.outputs import output_maker
from foldwise.compiler.runtime.threads import call_with_pool


class _Frame(NamedTuple):
    """The memory of one call. Calls that overlap each have their own."""

    arena: Array
    bases: "ctypes.Array[ctypes.c_int64]"


class CpuExecutor(Executor):
    def __init__(self, executable: Executable) -> None:
        """The last of the executable's code is its entry point."""
        self.executable, self.signature = executable, executable.signature
        self.kernels, self.arena_bytes = executable.kernels, executable.arena_bytes
        self._outputs = [output_maker(each) for each in self.signature.outputs.values()]
        self._workers = max((launch.phase.workers for launch in executable.launches), default=1)
        self._table = _launch_table(executable)
        self._table_address = self._table.ctypes.data
        self._idle_frames: list[_Frame] = []
        if executable.launches:
            _load_tvm_runtime()
            self._module = tvm_ffi_orcjit.default_session().load_module(list(executable.code))
            self._entry = self._module["run"]

    def run(self, inputs: Sequence[Array], states: Sequence[Array]) -> list[Array]:
        outputs = [make() for make in self._outputs]
        frame = self._frame([*inputs, *states, *outputs])
        self._launch(frame, 0, len(self.executable.launches))
        self._idle_frames.append(frame)
        return outputs

    def time_kernels(self, inputs: Sequence[Array], states: Sequence[Array]) -> list[float]:
        outputs = [make() for make in self._outputs]
        frame, seconds = self._frame([*inputs, *states, *outputs]), [0.0] * len(self.kernels)
        for number, launch in enumerate(self.executable.launches):
            start = time.perf_counter()
            self._launch(frame, number, number + 1)
            seconds[launch.kernel] += time.perf_counter() - start
        self._idle_frames.append(frame)
        return seconds

    def _frame(self, arrays: Sequence[Array]) -> _Frame:
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = _Frame(allocate(self.arena_bytes), (ctypes.c_int64 * (2 + len(arrays)))())
            frame.bases[:2] = [frame.arena.ctypes.data, self.executable.weights.ctypes.data]
        frame.bases[2:] = [array.ctypes.data for array in arrays]
        return frame

    def _launch(self, frame: _Frame, first: int, last: int) -> None:
        if self._workers > 1:
            call_with_pool(self._workers, self._entry, self._table_address, ctypes.addressof(frame.bases), first, last)
        elif last > first:
            self._entry(self._table_address, ctypes.addressof(frame.bases), first, last)


def _launch_table(executable: Executable) -> Array:
    signature, numbers = executable.signature, {phase: number for number, phase in enumerate(executable.phases)}
    first = {
        "input": 2,
        "state": 2 + len(signature.inputs),
        "output": 2 + len(signature.inputs) + len(signature.states),
    }
    records = []
    for launch in executable.launches:
        records.append([numbers[launch.phase], launch.phase.workers])
        for region, at in launch.arguments:
            records[-1] += (first[region] + at, 0) if region in first else (("arena", "weights").index(region), at)
    starts = itertools.accumulate(map(len, records[:-1]), initial=len(records))
    return np.array([*starts, *itertools.chain(*records)], np.int64)


@cache
def _load_tvm_runtime() -> None:
    """The thread pool is in TVM's runtime library. `import tvm` would load the compiler too."""
    spec = find_spec("tvm")
    assert spec and spec.origin
    ctypes.CDLL(str(next(Path(spec.origin).parent.glob("lib/libtvm_runtime.*"))), ctypes.RTLD_GLOBAL)
