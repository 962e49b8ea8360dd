"""Runs a script's commands. Its graphs do all the arithmetic, and this only hands arrays from one to the next."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import ml_dtypes
import numpy as np

from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Array, DType, Graph, Shape, TensorType
from foldwise.compiler.ir.script import CONDITION, SIZES, Invoke, Measure, Routine, Script
from foldwise.compiler.ir.signature import Signature
from foldwise.compiler.ir.sizes import Bindings, Symbol, substitute
from foldwise.compiler.kernels.executable import KernelInfo
from foldwise.compiler.runtime.arguments import conform
from foldwise.compiler.runtime.executor import Executor, Misfit
from foldwise.compiler.runtime.variants import Variants

_Arrays = dict[str, Any]
_Run = Callable[[Executor, list[Array]], list[Array]]


class ScriptExecutor(Executor):
    def __init__(
        self, script: Script[Executor], source: Callable[[], Routine], build: Callable[[Routine], Executor]
    ) -> None:
        """`source` and `build` are for a graph that meets an empty tensor."""
        self._script, self.signature = script, script.signature
        self._sizes: Bindings = {}
        self._routines: list[list[Variants]] = []
        self._latest: list[list[Executor]] = [[]]  # shared with each copy
        for number, command in enumerate(script.commands):
            self._routines.append([])
            for arm, routine in enumerate(command.routines if isinstance(command, Invoke) else ()):
                inner = partial(_routine_of, source, number, arm)
                general = ScriptExecutor(routine, inner, build) if isinstance(routine, Script) else routine
                self._routines[-1].append(Variants(general, inner, None, build))
                self._latest[0].append(general)
                self.arena_bytes += general.arena_bytes

    @property
    def kernels(self) -> Sequence[KernelInfo]:
        """Those that the latest call ran. Before any, all."""
        return [kernel for executor in self._latest[0] for kernel in executor.kernels]

    def at(self, sizes: Bindings) -> "ScriptExecutor":
        sized = copy.copy(self)
        sized.signature, sized._sizes = self.signature.substitute(sizes), sizes
        return sized

    def accept(self, name: str, array: Any, needed: TensorType) -> Any:
        if name in self._script.seen_as:
            narrow, array = getattr(ml_dtypes, self._script.seen_as[name]), np.asarray(array)
            numbers = array if array.dtype == narrow else conform(name, array, TensorType(DType.f32, array.shape))
            array = numbers.astype(narrow, copy=False).view(np.uint8)
        return super().accept(name, np.asarray(array), needed)

    def run(self, inputs: Sequence[Array], states: Sequence[Array]) -> list[Array]:
        outputs, seen_as = self._run_with(lambda part, arrays: part.run(arrays, ()), inputs), self._script.seen_as
        return [
            y.view(getattr(ml_dtypes, seen_as[name])) if name in seen_as else y
            for name, y in zip(self._script.outputs, outputs, strict=True)
        ]

    def time_kernels(self, inputs: Sequence[Array], states: Sequence[Array]) -> list[float]:
        seconds: list[float] = []

        def timed(part: Executor, arrays: list[Array]) -> list[Array]:
            seconds.extend(part.time_kernels(arrays, ()))
            return part.run(arrays, ())

        self._run_with(timed, inputs)
        return seconds

    def _run_with(self, run: _Run, inputs: Sequence[Array]) -> list[Array]:
        ran: list[Executor] = []

        def noted(part: Executor, arrays: list[Array]) -> list[Array]:
            ran.append(part)
            return run(part, arrays)

        outputs = self.follow(noted, inputs)
        self._latest[0] = ran
        return outputs

    def follow(self, run: _Run, inputs: Sequence[Array]) -> list[Array]:
        values, sizes = {f"v{number}": x for number, x in enumerate(inputs)}, dict(self._sizes)
        for command, routines in zip(self._script.commands, self._routines, strict=True):
            if isinstance(command, Measure):
                sizes = _measured(command.values, values, sizes)
            else:
                values |= _invoke(command, routines, {n: values[x] for n, x in command.operands.items()}, sizes, run)
        return [values[name] for name in self._script.outputs.values()]


def _routine_of(source: Callable[[], Routine], number: int, arm: int) -> Routine:
    return cast(Invoke[Graph], cast(Script[Graph], source()).commands[number]).routines[arm]


def _measured(signature: Signature, values: _Arrays, known: Bindings) -> dict[Symbol, int]:
    try:
        sizes = signature.sizes_of(values, known)
        if not signature.admits(sizes):
            signature.check_admits({symbol.name: number for symbol, number in sizes.items()})
    except ShapeError as error:
        raise Misfit(f"the data gives a size that the model was not built for: {error.message}") from None
    return sizes


def _invoke(
    command: Invoke[Executor], routines: Sequence[Variants], operands: _Arrays, sizes: Bindings, run: _Run
) -> _Arrays:
    def numbers(shape: Shape) -> list[int]:
        return [substitute(size, sizes) for size in shape]

    def call(arm: int) -> _Arrays:
        operands[SIZES] = np.array(numbers(command.sizes[arm]), np.int64)
        try:
            executor = routines[arm].executor_for(operands)
            arrays = executor.accept_all(operands)
        except ShapeError as error:
            raise Misfit(error.message, hint=error.hint, location=error.location or command.location) from None
        outputs = executor.follow(run, arrays) if isinstance(executor, ScriptExecutor) else run(executor, arrays)
        return dict(zip(executor.signature.outputs, outputs, strict=True))

    if command.verb == "branch":
        return call(0 if operands[CONDITION].item() else 1)
    if command.verb == "repeat":
        return _repeat(command, routines[0].input_names, operands, partial(call, 0))
    if all(0 in numbers(each.shape) for each in command.results.values()):
        return {name: np.empty(numbers(each.shape), each.dtype.numpy) for name, each in command.results.items()}
    return call(0)


def _repeat(
    command: Invoke[Executor], inputs: Sequence[str], operands: _Arrays, call: Callable[[], _Arrays]
) -> _Arrays:
    rows: Mapping[str, list[Array]] = {name: [] for name in command.results if name not in inputs}
    if not operands[CONDITION].item():
        return {name: operands[name].copy() for name in command.results}
    while operands[CONDITION].item():
        operands |= call()
        for name, each in rows.items():
            each.append(operands[name])
    for name, each in rows.items():
        if len(shapes := {row.shape[1:] for row in each}) > 1:
            message = f"a loop's rounds must give results of one shape, but found {sorted(shapes)[:2]}"
            raise Misfit(message, location=command.location)
        operands[name] = np.concatenate(each)
    return {name: operands[name] for name in command.results}
