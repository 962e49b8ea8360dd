"""The object that `compile` returns."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from foldwise.compiler import forks
from foldwise.compiler.errors import ArgumentError, FormatError, UnsupportedError
from foldwise.compiler.files import as_path
from foldwise.compiler.ir import Array, Graph, Signature, Template
from foldwise.compiler.ir.script import Routine, Script, with_parts
from foldwise.compiler.ir.signature import RANDOM_KEYS
from foldwise.compiler.ir.sizes import OpenSizeError
from foldwise.compiler.kernels.executable import KernelInfo
from foldwise.compiler.runtime.arguments import as_arrays, by_name
from foldwise.compiler.runtime.dice import Dice
from foldwise.compiler.runtime.executor import Executor, Interpreter, Misfit
from foldwise.compiler.runtime.script import ScriptExecutor
from foldwise.compiler.runtime.variants import Variants

T = TypeVar("T")

_READY = 0x101  # NumPy's flags for row-major and aligned
_HOW_TO_KEEP_STATE = (
    "this model's state is intact, and `kept = model.state` gives its arrays, which numpy.savez can write. Compile or "
    "load a new model from a good file, and then run `for name, array in kept.items(): new.state[name][...] = array`"
)


def _interpreter(routine: Routine) -> Executor:
    parts = with_parts(routine, Interpreter)
    return ScriptExecutor(parts, lambda: routine, _interpreter) if isinstance(parts, Script) else parts


class Model:
    """A compiled model. Any number of threads may call it at once; calls that share state take turns.

    If it has open sizes, its `signature`, `kernels` and `arena_bytes` are those of the latest call.
    """

    def __init__(
        self,
        source: Routine | Template | Executor,
        build: Callable[[Routine], Executor] = _interpreter,
        general: Executor | None = None,
    ) -> None:
        """`general` is what `build` would make of the source with its sizes open, if that is at hand."""
        self._build = build
        self._state_lock = threading.Lock()  # taken only where forks wait, so a child never finds it held
        self._made_state: dict[str, Array] | None = None
        self._starts = {name: each.read() for name, each in source.starts.items()} if isinstance(source, Graph) else {}
        self._template = source if isinstance(source, Template) else None
        self.general = self._latest = general or _general_executor(source, build)
        self._variants: Variants | None = None
        self._forms: list[tuple[object, ...]] | None = None
        self._replacing: dict[frozenset[str], Model] = {}
        if isinstance(source, Template):
            names, self.output_names = source.input_names, source.output_names
        else:
            names, self.output_names = tuple(source.signature.inputs), tuple(source.signature.outputs)
        self.input_names = tuple(name for name in names if name != RANDOM_KEYS)
        self._dice = Dice() if RANDOM_KEYS in names else None
        if isinstance(source, Template) or source.signature.depends_on_call:
            self._variants = Variants(self.general, partial(_graph_of, source), self._template, build)
        elif not source.signature.states and not self._dice and not isinstance(self.general, ScriptExecutor):
            self._forms = [(each.shape, each.dtype.numpy, _READY) for each in source.signature.inputs.values()]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Inputs by name, as NumPy arrays or DLPack tensors. The outputs are the caller's to keep.

        If a CUDA model is given any input on the GPU, its outputs stay there, as DLPack tensors.
        """
        if type(inputs) is dict and len(inputs) == len(self.input_names):
            given: list[Any] = list(map(inputs.get, self.input_names))
            if self._takes_as_they_are(given):
                return dict(zip(self.output_names, self._executor.run(given, ()), strict=False))
        return dict(zip(self.output_names, self._attempt(inputs, self._run), strict=True))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Inputs by position or keyword. Gives an array, or a tuple of them if there are several outputs."""
        if not named and self._takes_as_they_are(inputs):
            outputs = self._executor.run(inputs, ())
        else:
            outputs = list(self.run(by_name(self.input_names, inputs, named)).values())
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def profile(self, inputs: Mapping[str, Any], repeat: int = 10) -> list[tuple[KernelInfo, float]]:
        """Each kernel, with its least time in seconds over `repeat` whole runs. State is left as it was."""
        if isinstance(repeat, bool) or not isinstance(repeat, Integral):
            raise ArgumentError(f"repeat must be a whole number, but found {repeat!r:.80}")
        live = self._state.values()
        with forks.briefly_delayed(), self._state_lock:
            states = [array.copy() for array in live]

        def timed(executor: Executor, arrays: list[Array]) -> list[tuple[KernelInfo, float]]:
            runs = [executor.time_kernels(arrays, states) for _ in range(max(repeat, 1))]
            return list(zip(executor.kernels, map(min, zip(*runs, strict=True)), strict=True))

        return self._attempt(inputs, timed)

    def reseed(self, seed: int | None) -> None:
        """From here on, random ops give the same numbers as after any other `reseed` with this number."""
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
            raise ArgumentError(f"seed must be a whole number or None, but found {seed!r:.80}")
        self._dice = self._dice and Dice(seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.fw` file for `load`, with the state as it is now. Open sizes stay open."""
        with forks.delayed():
            executor = self._build(self._template.graph()) if self._template and not self.general else self.general
            if executor is None or executor.artifact is None:
                raise UnsupportedError("only a model that `compile` or `load` made can be saved")
            with self._state_lock:
                state = self._made_state or self._starts
                try:
                    executor.artifact.save(as_path("path", path), state)
                except FormatError as error:  # the weights can no longer be read
                    error.hint = _HOW_TO_KEEP_STATE if state else error.hint
                    raise

    @property
    def state(self) -> dict[str, Array]:
        """The tensors that persist between calls, by name. Write into the arrays to set them."""
        return dict(self._state)

    def reset(self) -> None:
        """Set every state back to zeros."""
        states = self._state.values()
        with forks.briefly_delayed(), self._state_lock:
            for array in states:
                array[...] = 0

    @property
    def signature(self) -> Signature:
        return self._executor.signature

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        """The kernels that a call runs, in order."""
        return self._executor.kernels

    @property
    def arena_bytes(self) -> int:
        """The memory that a call needs besides its inputs, outputs and weights."""
        return self._executor.arena_bytes

    @property
    def _state(self) -> dict[str, Array]:
        """Made at its first use, so that compiling for a GPU needs none."""
        if self._made_state is None:
            with forks.briefly_delayed(), self._state_lock:
                if self._made_state is None:
                    types = {} if self._template else self.signature.states
                    state = {name: self._executor.new_state(each) for name, each in types.items()}
                    for name, start in self._starts.items():
                        state[name][...] = start
                    self._made_state, self._starts = state, {}
        return self._made_state

    @property
    def _executor(self) -> Executor:
        if self._latest is None:
            raise ArgumentError("the model's shapes are not bound yet", hint="call it once, or compile it with dims=")
        return self._latest

    def _takes_as_they_are(self, arrays: Sequence[Any]) -> bool:
        """The usual call, which needs no conversion and no lock. It is worth a path of its own to a small model."""
        if self._forms is None or len(arrays) != len(self._forms):
            return False
        for array, form in zip(arrays, self._forms, strict=False):
            if type(array) is not np.ndarray or (array.shape, array.dtype, array.flags.num & _READY) != form:
                return False
        return True

    def _run(self, executor: Executor, arrays: list[Array]) -> list[Array]:
        states = list(self._state.values())
        if not states:
            return executor.run(arrays, ())
        with forks.briefly_delayed(), self._state_lock:
            return executor.run([array.copy() if _is_part_of(states, array) else array for array in arrays], states)

    def _attempt(self, inputs: Mapping[str, Any], work: Callable[[Executor, list[Array]], T]) -> T:
        """A call whose data the open model does not take starts again, with a graph of its own."""
        model = self._for_inputs(inputs)
        arrays, variants = as_arrays(model.input_names, inputs), model._variants
        if self._dice:
            arrays[RANDOM_KEYS] = self._dice.throw()

        def work_on(executor: Executor) -> T:
            self._latest = executor
            return work(executor, executor.accept_all(arrays))

        try:
            return work_on(variants.executor_for(arrays) if variants else self._executor)
        except Misfit:
            if not (variants and model._template):
                raise
        return work_on(variants.just_for(arrays))

    def _for_inputs(self, inputs: Mapping[str, Any]) -> "Model":
        """A weight that a call replaces is no weight, so that takes another compile."""
        if not (self._template and isinstance(inputs, Mapping) and len(inputs) > len(self.input_names)):
            return self
        if (names := frozenset(inputs).difference(self.input_names)) not in self._replacing:
            with forks.delayed():
                if not (template := self._template.with_inputs(names)):
                    return self
                self._replacing.setdefault(names, Model(template, self._build))
        return self._replacing[names]

    def __repr__(self) -> str:
        return f"<Model {list(self.input_names)} -> {list(self.output_names)}>"


def _general_executor(source: Routine | Template | Executor, build: Callable[[Routine], Executor]) -> Executor | None:
    """A template can do without one."""
    if not isinstance(source, Template):
        return source if isinstance(source, Executor) else build(source)
    try:
        return None if source.open_graph is None else build(source.open_graph)
    except OpenSizeError:
        return None


def _graph_of(source: Routine | Template | Executor) -> Routine:
    if isinstance(source, Executor):
        assert source.artifact
        return source.artifact.source()
    return source.graph() if isinstance(source, Template) else source


def _is_part_of(states: Sequence[Array], array: Any) -> bool:
    """Such an input would change under the kernels that read it."""
    return isinstance(array, np.ndarray) and any(np.may_share_memory(array, state) for state in states)
