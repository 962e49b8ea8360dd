"""Linking: compiled kernels, their packed weights and the memory plan become one thing that a runtime can run."""

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from foldwise.compiler.interpreter import evaluate
from foldwise.compiler.ir import Array, Node, Signature
from foldwise.compiler.kernels.compiled import CompiledKernel, Packed, Phase
from foldwise.compiler.kernels.kernel import Program
from foldwise.compiler.kernels.memory import Place, aligned, allocate, plan_memory


@dataclass(frozen=True)
class KernelInfo:
    name: str
    """The ops that the kernel fuses, and its result's type."""
    schedule: str
    flops: int
    """The arithmetic of its matmul or convolution as written, whatever algorithm computes it."""
    bytes_moved: int
    location: str


@dataclass(frozen=True)
class Launch:
    kernel: int
    """Its number among the executable's kernels."""
    phase: Phase
    arguments: tuple[Place, ...]


@dataclass(frozen=True)
class Executable:
    signature: Signature
    kernels: Sequence[KernelInfo]
    launches: Sequence[Launch]
    code: Sequence[bytes]
    weights: Array
    """Every constant, as bytes."""
    arena_bytes: int

    @property
    def phases(self) -> list[Phase]:
        """Each once, however often it is launched."""
        return list(dict.fromkeys(launch.phase for launch in self.launches))


def link(program: Program, compiled: Sequence[CompiledKernel]) -> Executable:
    """`compiled` has the code of each step."""
    memory, weights = plan_memory(program, [kernel.workspaces for kernel in compiled]), _Weights()
    kernels, launches = [], []
    for number, (step, kernel, places) in enumerate(zip(program.steps, compiled, memory.places, strict=True)):
        nodes = {buffer.name: node for buffer, node in step.arguments.items()}
        for phase in kernel.phases:
            for name in phase.buffers:
                if name not in places:
                    packed = kernel.packed.get(name)
                    places[name] = weights.place(nodes[packed.source if packed else name], packed)
            launches.append(Launch(number, phase, tuple(places[name] for name in phase.buffers)))
        location = next((node.loc for node in step.nodes if node.loc), "")
        kernels.append(KernelInfo(step.name, kernel.schedule, step.kernel.flops, step.kernel.bytes_moved, location))
    code = list(dict.fromkeys(kernel.code for kernel in compiled))
    return Executable(program.graph.signature, kernels, launches, code, weights.pack(), memory.arena_bytes)


class _Weights:
    """Constants in the order of their first use, so that a whole call reads them as one stream."""

    def __init__(self) -> None:
        self._offsets: dict[Hashable, int] = {}
        self._parts: list[tuple[int, Node, Packed | None]] = []
        self._size = 0

    def place(self, node: Node, packed: Packed | None) -> Place:
        key = node, packed and (packed.packing, packed.dtype)
        if key not in self._offsets:
            self._offsets[key] = self._size
            self._parts.append((self._size, node, packed))
            self._size += aligned(packed.size * packed.dtype.itemsize if packed else node.type.nbytes)
        return Place("weights", self._offsets[key])

    def pack(self) -> Array:
        memory = allocate(self._size)

        def write(offset: int, node: Node, packed: Packed | None) -> None:
            (values,) = evaluate([node])
            values = packed.packing.apply(values) if packed else values
            np.ndarray(values.shape, (packed or node).dtype.numpy, memory, offset)[...] = values

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda part: write(*part), self._parts))
        return memory
