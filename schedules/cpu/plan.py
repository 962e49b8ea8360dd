"""What a CPU rule writes its schedule into: phases of code, and the memory that they need."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tvm import tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.llvm import launchable
from foldwise.compiler.codegen.terms import Term, i64, lift, quotient, remainder
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.sizes import divides, hint, possibly, provably
from foldwise.compiler.kernels.compiled import Knobs, Phase
from foldwise.compiler.kernels.expressions import Buffer
from foldwise.compiler.kernels.kernel import Kernel
from foldwise.compiler.kernels.memory import aligned
from foldwise.schedules.cpu.machine import Machine
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.plan import Plan

_LEAST_CYCLES_PER_WORKER = 10_000  # a few times what it costs to start one
_JOBS_PER_WORKER = 16  # enough for one job more or less not to matter
_MOST_ITERATIONS_OF_A_SHORT_JOB = 256


Span = tuple[Term | int, Term | int]


def part(count: int, parts: int, number: Term) -> Span:
    """One of `parts` ranges that together make `range(count)`, and differ in length by one at most."""
    if parts == 1:
        return 0, lift(count)
    return quotient(number * lift(count), parts), quotient((number + 1) * lift(count), parts)


@dataclass(frozen=True)
class Team:
    """The workers of a phase. Each runs the same function, with its own number."""

    size: int
    worker: Term

    @contextmanager
    def loops(self, function: Function, counts: Sequence[int]) -> Iterator[list[Term]]:
        """This worker's iterations of a nest. As few outer loops are fused as give each worker an even share."""
        fused, jobs = 0, 1
        while fused < len(counts) and not self._can_share(jobs, counts[fused:]):
            fused, jobs = fused + 1, jobs * counts[fused]
        with ExitStack() as stack:
            job = stack.enter_context(function.span(*part(jobs, self.size, self.worker), "job"))
            counters = []
            for axis, count in enumerate(counts[:fused]):
                counter = quotient(job, math.prod(counts[axis + 1 : fused]))
                counters.append(function.bind(remainder(counter, count) if axis else counter))
            yield counters + [stack.enter_context(function.loop(count)) for count in counts[fused:]]

    def _can_share(self, jobs: int, inner_counts: Sequence[int]) -> bool:
        """An open count of jobs may turn out to be 1, so it will do only if each job is short."""
        enough = _JOBS_PER_WORKER * self.size
        is_short = hint(jobs) >= enough and provably(math.prod(inner_counts) <= _MOST_ITERATIONS_OF_A_SHORT_JOB)
        return divides(self.size, jobs) or provably(jobs >= enough) or is_short


ALONE = Team(1, i64(0))


class CpuPlan(Plan):
    def __init__(self, kernel: Kernel, machine: Machine, symbol: str, knobs: Knobs) -> None:
        super().__init__(kernel, symbol, knobs)
        self.machine, self.isa = machine, machine.isa
        self._margins: list[int] = []

    def cases(self, margin: int) -> Iterator[bool]:
        """Each answer that `margin >= 0` may have. The phases that are written meanwhile run only if it has that."""
        for holds, each in ((True, margin), (False, -1 - margin)):
            if possibly(each >= 0):
                self._margins.append(each)
                yield holds
                self._margins.pop()

    def workers_for(self, cycles: float) -> int:
        threads = self.machine.threads
        if (useful := min(threads, int(cycles / _LEAST_CYCLES_PER_WORKER))) <= 1:
            return 1
        return min(useful, self.knob("threads", [threads >> halvings for halvings in range(threads.bit_length())]))

    @contextmanager
    def phase(self, workers: int) -> Iterator[tuple[VectorScope, Team]]:
        function, team = Function(), Team(workers, tirx.Var("worker", "int64"))
        with function.knowing(self.kernel.symbols), ExitStack() as conditions:
            for margin in (each for each in self._margins if not provably(each >= 0)):
                conditions.enter_context(function.when(lift(margin) >= 0))
            yield VectorScope(function, self.isa), team
        symbol = f"{self.symbol}_{len(self.phases)}"
        self.functions |= launchable(symbol, function, team.worker)
        self.phases.append(Phase(symbol, workers, tuple(function.pointers)))

    def scratch(self, scope: VectorScope, team: Team, dtype: DType, size: int) -> Buffer:
        """A workspace of which each worker has its own."""
        stride = aligned(size * dtype.itemsize) // dtype.itemsize
        return scope.function.part(self.workspace(dtype, team.size * stride), team.worker * lift(stride), size)
