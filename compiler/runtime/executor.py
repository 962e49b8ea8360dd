"""What a target gives a model to run on."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foldwise.compiler import forks
from foldwise.compiler.artifacts import Artifact
from foldwise.compiler.errors import Error, ShapeError, UnsupportedError
from foldwise.compiler.interpreter import evaluate
from foldwise.compiler.ir import Array, Constant, Graph, Signature, TensorType
from foldwise.compiler.ir.binding import bind
from foldwise.compiler.ir.sizes import Bindings
from foldwise.compiler.kernels.executable import KernelInfo
from foldwise.compiler.runtime.arguments import conform


class Misfit(ShapeError):
    """Partway through a call, its data turned out not to be what the model was built for."""


class Executor(ABC):
    """Runs one graph. Arrays are row-major, of the signature's types, and in its order."""

    signature: Signature
    arena_bytes: int = 0
    artifact: Artifact | None = None
    """What it was made from, which is what a model saves."""

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        return ()

    @abstractmethod
    def at(self, sizes: Bindings) -> "Executor":
        """The same code and weights, for calls with these values of the open sizes. Only then can it be run."""

    def accept(self, name: str, array: Any, needed: TensorType) -> Any:
        """An input as `run` takes it. `array` is NumPy's, or one on a GPU."""
        return conform(name, array, needed)

    def accept_all(self, arrays: Mapping[str, Any]) -> list[Any]:
        return [self.accept(name, arrays[name], needed) for name, needed in self.signature.inputs.items()]

    def new_state(self, needed: TensorType) -> Array:
        """Zeros, in the memory where `run` updates a state most cheaply."""
        try:
            return np.zeros(needed.shape, needed.dtype.numpy)
        except MemoryError:
            raise Error(f"a state of {needed} needs more memory than this machine can give") from None

    @abstractmethod
    def run(self, inputs: Sequence[Array], states: Sequence[Array]) -> list[Array]:
        """Compute the outputs, and update `states` in place."""

    def time_kernels(self, inputs: Sequence[Array], states: Sequence[Array]) -> list[float]:
        """Run once, and give the seconds that each kernel took."""
        raise UnsupportedError("the reference target has no kernels to profile")


class Interpreter(Executor):
    """The "reference" target."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.signature = graph, graph.signature
        self._constants = {node: node.op.array for node in graph if isinstance(node.op, Constant)}

    def at(self, sizes: Bindings) -> "Interpreter":
        sized = copy.copy(self)
        with forks.briefly_delayed():
            try:
                sized.graph = bind(self.graph, sizes)
            except Error as error:
                error.message += f", where {', '.join(f'{symbol.name}={number}' for symbol, number in sizes.items())}"
                raise
        sized.signature = sized.graph.signature
        return sized

    def run(self, inputs: Sequence[Array], states: Sequence[Array]) -> list[Array]:
        graph = self.graph
        stored = dict(zip(graph.states.values(), states, strict=True))
        given = dict(zip(graph.inputs.values(), inputs, strict=True)) | stored | self._constants
        with forks.briefly_delayed():  # ops may import, and BLAS has locks
            values = evaluate(graph.results, {node: array.reshape(node.shape) for node, array in given.items()})
        results = [value.copy() for value in values]
        for state, value in zip(graph.updates, results[len(graph.outputs) :], strict=True):
            stored[state][...] = value.reshape(stored[state].shape)
        return [
            value.reshape(each.shape) for value, each in zip(results, self.signature.outputs.values(), strict=False)
        ]
