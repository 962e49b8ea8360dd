"""The CPU target. `rules.py` lists its schedules."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from foldwise.compiler.cache import cached
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir import Graph
from foldwise.compiler.kernels import Kernel
from foldwise.compiler.kernels.compiled import CompiledKernel, Knobs
from foldwise.compiler.kernels.executable import Executable
from foldwise.compiler.passes.top_k import select_top_k
from foldwise.compiler.runtime.cpu import CpuExecutor
from foldwise.compiler.runtime.executor import Executor
from foldwise.compiler.tvm_imports import import_tvm
from foldwise.schedules.backend import Backend, Listing
from foldwise.schedules.cpu.machine import Machine, instruction_set


class CpuBackend(Backend):
    has_bands = True

    def __init__(self, model: str, threads: int, precision: str) -> None:
        self.machine, self.precision = Machine(instruction_set(model), threads, precision), precision
        self.threads = threads

    def __str__(self) -> str:
        return str(self.machine)

    @property
    def runs_here(self) -> bool:
        return self.machine.isa.runs_here

    @property
    def shares_weights(self) -> bool:
        return self.machine.shares_weights

    @property
    def arithmetics(self) -> Sequence[str]:
        isa = self.machine.isa
        of_bytes = ("int8, 6-bit weights", "int8, 7-bit weights") if isa.is_x86 and not isa.has_byte_dots else ("int8",)
        return *of_bytes, *["bf16"] * isa.has_bf16_dots, "q8_0", "q4_0", "f16 weights"

    def sharing_weights(self) -> Self:
        sharing = copy.copy(self)
        sharing.machine = replace(self.machine, shares_weights=True)
        return sharing

    def adapt(self, graph: Graph) -> Graph:
        return select_top_k(graph)

    def generate(self, kernel: Kernel, symbol: str, knobs: Knobs) -> CompiledKernel:
        import_tvm()
        from foldwise.schedules.cpu.generate import compile_kernel

        return compile_kernel(kernel, self.machine, symbol, knobs)

    def outline(self, kernel: Kernel, symbol: str, knobs: Knobs) -> CompiledKernel:
        import_tvm()
        from foldwise.schedules.cpu.generate import outline_kernel

        return outline_kernel(kernel, self.machine, symbol, knobs)

    def listing(self, kernel: Kernel, knobs: Knobs, stage: Listing) -> str:
        import_tvm()
        from foldwise.schedules.cpu.generate import list_kernel

        return list_kernel(kernel, self.machine, knobs, stage)

    def runner(self) -> bytes:
        def generate() -> bytes:
            import_tvm()
            from foldwise.schedules.cpu.generate import compile_runner

            return compile_runner(self.machine)

        return cached(f"runner for {self.machine.isa.name}", generate)

    def complete(self, executable: Executable) -> Executable:
        return replace(executable, code=[*executable.code, self.runner()]) if executable.launches else executable

    def load(self, executable: Executable) -> Executor:
        isa = self.machine.isa
        if not isa.runs_here:
            raise UnsupportedError(
                f"this processor cannot run {isa.name} code",
                hint='compile with target="cpu"; `dump` shows the code of any target',
            )
        return CpuExecutor(executable, self.most_threads)
