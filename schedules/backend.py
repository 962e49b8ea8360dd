"""What a compiled target provides."""

from abc import ABC, abstractmethod
from typing import Literal

from foldwise.compiler.cache import cached, digest
from foldwise.compiler.kernels import Kernel
from foldwise.compiler.kernels.compiled import CompiledKernel, Knobs
from foldwise.compiler.kernels.executable import Executable
from foldwise.compiler.runtime.executor import Executor

Listing = Literal["tir", "source", "asm"]


class Backend(ABC):
    """Its `str` says all that its code depends on. TVM's compiler is imported only when the cache lacks some code."""

    precision: str

    def compile(self, kernel: Kernel, knobs: Knobs) -> CompiledKernel:
        symbol = self.symbol(kernel, knobs)
        return CompiledKernel.from_bytes(cached(symbol, lambda: self.generate(kernel, symbol, knobs).to_bytes()))

    def symbol(self, kernel: Kernel, knobs: Knobs) -> str:
        return "kernel_" + digest(str(self), kernel.fingerprint, sorted(knobs.items()))

    @abstractmethod
    def generate(self, kernel: Kernel, symbol: str, knobs: Knobs) -> CompiledKernel: ...

    @abstractmethod
    def listing(self, kernel: Kernel, knobs: Knobs, stage: Listing) -> str: ...

    def complete(self, executable: Executable) -> Executable:
        """Add any code that is not a kernel's."""
        return executable

    @abstractmethod
    def load(self, executable: Executable) -> Executor: ...
