"""What a compiled target provides."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from foldwise.compiler.artifacts import Settings
from foldwise.compiler.cache import cached, digest
from foldwise.compiler.ir import Graph
from foldwise.compiler.kernels import Kernel
from foldwise.compiler.kernels.compiled import CompiledKernel, Knobs
from foldwise.compiler.kernels.executable import Executable
from foldwise.compiler.passes.loops import unroll
from foldwise.compiler.passes.top_k import sort_for_top_k
from foldwise.compiler.runtime.executor import Executor
from foldwise.compiler.runtime.threads import MOST_THREADS
from foldwise.compiler.strategy import KEY_PREFIX, Strategy, model_key

Listing = Literal["tir", "source", "asm"]


def kernel_key(kernel: Kernel) -> str:
    return digest(kernel.fingerprint)


class Backend(ABC):
    """Its `str` says all that its code depends on. TVM's compiler is imported only when the cache lacks some code."""

    precision: str
    threads: int | None = None
    most_threads: int = MOST_THREADS
    """Code that was compiled for more is run by this many."""
    has_bands = False
    """Whether large images are worth computing in `kernels.bands`."""
    choices: Mapping[str, Knobs] = {}
    """The knobs that tuning chose, by `kernel_key` or `model_key`."""

    @property
    def settings(self) -> Settings:
        """A back end's `str` starts with the name of its target."""
        return Settings(str(self).split()[0], self.threads, self.precision)

    @property
    def runs_here(self) -> bool:
        """False if this machine has a processor of the right kind, but not one that can run the code."""
        return True

    @property
    def shares_weights(self) -> bool:
        """Whether several programs hold one copy of each weight between them."""
        return False

    @property
    def arithmetics(self) -> Sequence[str]:
        """Those of `narrowing.arithmetics` that may be faster here than f32, the likeliest first."""
        return "int8", "f16 weights", "q8_0", "q4_0"

    def strategy_for(self, graph: Graph) -> Strategy:
        is_any_chosen = any(key.startswith(KEY_PREFIX) for key in self.choices)
        return Strategy.of(self.choices.get(model_key(graph), {})) if is_any_chosen else Strategy()

    def with_choices(self, choices: Mapping[str, Knobs]) -> Self:
        tuned = copy.copy(self)
        tuned.choices = choices
        return tuned

    def adapt(self, graph: Graph) -> Graph:
        """`graph` in the ops that this target has. Loops need a runtime that can repeat launches."""
        return sort_for_top_k(unroll(graph))

    def knobs_for(self, kernel: Kernel) -> Knobs:
        return self.choices.get(kernel_key(kernel), {}) if self.choices else {}

    def compile(self, kernel: Kernel, knobs: Knobs) -> CompiledKernel:
        symbol = self.symbol(kernel, knobs)
        stored = cached(symbol, lambda: self.generate(kernel, symbol, knobs).to_bytes())
        return CompiledKernel.from_bytes(stored, kernel.symbols)

    def symbol(self, kernel: Kernel, knobs: Knobs) -> str:
        return "kernel_" + digest(str(self), kernel.fingerprint, sorted(knobs.items()))

    @abstractmethod
    def generate(self, kernel: Kernel, symbol: str, knobs: Knobs) -> CompiledKernel: ...

    def outline(self, kernel: Kernel, symbol: str, knobs: Knobs) -> CompiledKernel:
        """As `generate`, but its `code` need only tell this schedule from others. Many knobs change nothing."""
        return self.generate(kernel, symbol, knobs)

    @abstractmethod
    def listing(self, kernel: Kernel, knobs: Knobs, stage: Listing) -> str: ...

    def complete(self, executable: Executable) -> Executable:
        """Add any code that is not a kernel's."""
        return executable

    @abstractmethod
    def load(self, executable: Executable) -> Executor: ...
