"""Linking: compiled kernels, their packed weights and the memory plan become one thing that a runtime can run."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, TypeVar

from foldwise.compiler.ir import Node, Shape, Signature
from foldwise.compiler.ir.script import Script
from foldwise.compiler.ir.sizes import Bindings, hint, substitute
from foldwise.compiler.kernels.checks import Checks
from foldwise.compiler.kernels.compiled import CompiledKernel, Packed, Phase
from foldwise.compiler.kernels.kernel import Program, Rounds
from foldwise.compiler.kernels.memory import Place, plan_memory
from foldwise.compiler.kernels.weights import PackedWeight, Recipe, WeightStore
from foldwise.compiler.passes.constants import values_of

T = TypeVar("T")


@dataclass(frozen=True)
class KernelInfo:
    name: str
    """The ops that the kernel fuses, and its result's type."""
    schedule: str
    flops: int
    """The arithmetic of its matmul or convolution as written, whatever algorithm computes it, in all of a call."""
    bytes_moved: int
    location: str
    declined: str = ""
    """Why each earlier schedule rule did not take it."""

    def at(self, sizes: Bindings) -> "KernelInfo":
        return replace(self, flops=substitute(self.flops, sizes), bytes_moved=substitute(self.bytes_moved, sizes))


class Repeat(NamedTuple):
    """The end of a loop. The runner adds 1 to a counter, and goes back unless that has reached the i64 after it."""

    launch: int
    """The first of the loop."""
    counter: int
    """Its offset in the arena."""


@dataclass(frozen=True)
class Launch:
    kernel: int
    """Its number among the executable's kernels."""
    phase: Phase
    arguments: tuple[Place, ...]
    repeat: Repeat | None = None


@dataclass(frozen=True)
class Executable:
    signature: Signature
    kernels: Sequence[KernelInfo]
    launches: Sequence[Launch]
    code: Sequence[bytes]
    weights: Sequence[PackedWeight]
    arena_bytes: int
    """Without the slots."""
    checks: Checks | None = None
    slots: Sequence[Shape] = ()
    """As `MemoryPlan` has them."""
    recipes: Sequence[Recipe] = field(default=(), kw_only=True)
    """How each weight is made, which is what a file holds of it."""

    @property
    def phases(self) -> list[Phase]:
        """Each once, however often it is launched."""
        return list(dict.fromkeys(launch.phase for launch in self.launches))

    @property
    def usual_arena_bytes(self) -> int:
        """With the slots, at the hints of the open sizes."""
        return self.arena_bytes + sum(max(map(hint, slot), default=0) for slot in self.slots)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in set(self.weights))

    def with_weights(self, recipes: Sequence[Recipe], store: WeightStore | None = None) -> "Executable":
        return replace(self, weights=(store or WeightStore()).fetch(recipes), recipes=recipes)


Linked: TypeAlias = Executable | Script[Executable]


def table_words(
    executable: Executable,
    function: Callable[[Phase], T],
    place: Callable[[str, int], tuple[int, int]],
    most_threads: int | None = None,
) -> list[T | int]:
    """The launches, as the CPU's runner reads them. `runtime.cpu` has their form."""
    records: list[list[T | int]] = [
        [
            function(launch.phase),
            min(launch.phase.workers, most_threads or launch.phase.workers),
            launch.phase.workers,
            *(launch.repeat or (-1, -1)),
            *itertools.chain(*itertools.starmap(place, launch.arguments)),
        ]
        for launch in executable.launches
    ]
    return [*itertools.accumulate(map(len, records[:-1]), initial=len(records)), *itertools.chain(*records)]


class Weight(NamedTuple):
    """A constant, as some kernel wants it."""

    node: Node
    packed: Packed | None


def link(program: Program, compiled: Sequence[CompiledKernel], store: WeightStore | None = None) -> Executable:
    """`compiled` has the code of each step."""
    executable, weights = link_without_weights(program, compiled)
    return executable.with_weights([Recipe(values_of(node), packed) for node, packed in weights], store)


def link_without_weights(program: Program, compiled: Sequence[CompiledKernel]) -> tuple[Executable, list[Weight]]:
    """Also gives the weight of each number. They are in the order of first use, so a call reads them as one stream."""
    memory = plan_memory(program, [kernel.workspaces for kernel in compiled])
    kernels, launches = [], list[Launch]()
    starts: dict[Rounds, int] = {}
    ends = {rounds: number for number, step in enumerate(program.steps) for rounds in step.within}
    numbers: dict[Hashable, int] = {}
    weights: list[Weight] = []
    for number, (step, kernel, places) in enumerate(zip(program.steps, compiled, memory.places, strict=True)):
        nodes = {buffer.name: node for buffer, node in step.arguments.items()}
        for rounds in step.within:
            starts.setdefault(rounds, len(launches))
        for phase in kernel.phases:
            for name in [name for name in phase.buffers if name not in places]:
                packed = kernel.packed.get(name)
                weight = Weight(nodes[packed.source if packed else name], packed)
                if (key := (weight.node, packed and (packed.packing, packed.dtype))) not in numbers:
                    numbers[key] = len(weights)
                    weights.append(weight)
                places[name] = Place("weights", numbers[key])
            launches.append(Launch(number, phase, tuple(places[name] for name in phase.buffers)))
        if step.within and ends[rounds := step.within[-1]] == number:
            launches[-1] = replace(launches[-1], repeat=Repeat(starts[rounds], memory.counters[rounds]))
        location = next((node.loc for node in step.nodes if node.loc), "")
        times = math.prod(rounds.count for rounds in step.within)
        flops, bytes_moved = times * step.kernel.flops, times * step.kernel.bytes_moved
        kernels.append(KernelInfo(step.name, kernel.schedule, flops, bytes_moved, location, kernel.declined))
    code = list(dict.fromkeys(kernel.code for kernel in compiled))
    checks = Checks.of(program, memory, [launch.kernel for launch in launches])
    signature = program.graph.signature
    return Executable(signature, kernels, launches, code, (), memory.arena_bytes, checks, memory.slots), weights
