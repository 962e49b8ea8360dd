"""The jobs that a station runs. Their results are plain JSON values, since they may cross a network."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import Error
from foldwise.compiler.ir import Array, DType, Graph, Owned, Shape
from foldwise.compiler.ir.sizes import Symbol, substitute
from foldwise.compiler.kernels import Kernel, Program, Step
from foldwise.compiler.kernels.compiled import CompiledKernel
from foldwise.compiler.kernels.executable import Executable, link
from foldwise.compiler.kernels.expressions import Buffer
from foldwise.compiler.kernels.memory import allocate
from foldwise.compiler.kernels.weights import WeightStore
from foldwise.compiler.runtime.executor import Executor
from foldwise.compiler.stages import lower, optimise
from foldwise.schedules.backend import Backend

T = TypeVar("T")
Call = Mapping[str, Array]
"""All its inputs, as the model takes them."""

_SWEEP_ROW = 2**18
_MOST_SWEPT_BYTES = 96 * 2**20  # enough to empty a last-level cache
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 300
_HOPELESS = 1.5
_TOLERANCE = 2e-4  # Winograd's error is a tenth of it
_TOLERANCES = {"f16": 2**-9, "bf16": 2**-6}  # twice their epsilons
_PERIOD = 65521  # a prime, so that no two rows of a tensor are alike


@dataclass(frozen=True)
class Subject:
    """A kernel apart from its model."""

    symbol: str
    other_weight_bytes: int
    """What the model reads between one run of this kernel and the next."""
    sizes: tuple[tuple[Symbol, int], ...]
    """At which it is measured."""
    backend: Backend = field(compare=False)
    kernel: Kernel = field(compare=False)
    shapes: dict[Buffer, Shape] = field(compare=False)
    default: CompiledKernel = field(compare=False)


def compare_kernels(subject: Subject, candidates: Sequence[CompiledKernel], seconds: float) -> list[float | None]:
    """Each candidate's time over the default's, the two being interleaved; `None` if its numbers are wrong."""
    rig = _rig(subject)
    executors = {number: rig.load(candidate) for number, candidate in enumerate(candidates)}
    right = {number: executor for number, executor in executors.items() if rig.is_right(executor)}
    if not right:
        return [None] * len(candidates)

    def is_settled(samples: list[list[float]]) -> bool:
        return min(map(min, samples[1:])) > _HOPELESS * min(samples[0])

    timers = [partial(rig.time, executor) for executor in (rig.default, *right.values())]
    default, *times = map(_typical, _interleave(timers, seconds, _FEWEST_ROUNDS, is_settled))
    ratios = {number: float(each / default) for number, each in zip(right, times, strict=True)}
    return [ratios.get(number) for number in executors]


def profile_models(
    backend: Backend, executables: Sequence[Executable], seconds: float, rounds: int, calls: Sequence[Call]
) -> list[list[float]]:
    """The seconds of each kernel of each executable, as a mean over the calls, in whole runs that are interleaved."""

    def time_calls(runs: Sequence[tuple[Executor, list[Array], list[Array]]]) -> Array:
        return np.asarray(np.mean([executor.time_kernels(*arrays) for executor, *arrays in runs], 0))

    loaded = map(backend.load, executables)
    timers = [partial(time_calls, [fitted(executor, call) for call in calls]) for executor in loaded]
    return [_typical(samples).tolist() for samples in _interleave(timers, seconds, rounds)]


def fitted(executor: Executor, call: Call) -> tuple[Executor, list[Array], list[Array]]:
    """It at the sizes of a call, with the inputs and new states."""
    executor = executor.at(executor.signature.sizes_of(call)) if executor.signature.symbols else executor
    return executor, executor.accept_all(call), list(map(executor.new_state, executor.signature.states.values()))


def _interleave(
    timers: Sequence[Callable[[], T]],
    seconds: float,
    rounds: int,
    is_settled: Callable[[list[list[T]]], bool] = lambda samples: False,
) -> list[list[T]]:
    """At least `rounds` samples from each timer. The order turns round each time, so that drift favours none."""
    samples: list[list[T]] = [[] for _ in timers]
    order, end = list(range(len(timers))), time.monotonic() + seconds
    for done in range(_MOST_ROUNDS):
        if done >= rounds and (time.monotonic() > end or is_settled(samples)):
            break
        for number in order:
            samples[number].append(timers[number]())
        order.reverse()
    return samples


def _typical(samples: Sequence[float] | Sequence[Array]) -> Array:
    """The lower quartile: disturbances only add time, but the very least time is itself a fluke."""
    return np.maximum(np.quantile(samples, 0.25, axis=0, method="lower"), 1e-9)


class _Rig:
    """Runs a kernel on seeded values, as a model of one step whose result is its state."""

    def __init__(self, subject: Subject) -> None:
        kernel, self.subject = subject.kernel, subject
        generator, at = np.random.default_rng(0), partial(substitute, values=dict(subject.sizes))
        # Weights are scaled as in a trained model, so that no activation saturates and hides an error.
        scale = max(at(kernel.flops) / (2 * at(kernel.loop.extent)), 1) ** -0.5
        self._inputs, arguments = [], {}
        for buffer, sizes in subject.shapes.items():
            shape = tuple(map(at, sizes))
            values = _seeded(generator, buffer.dtype, at(buffer.size), scale if buffer.is_constant else 1).reshape(
                shape
            )
            if buffer.is_constant:
                arguments[buffer] = ops.constant(Owned(values))
            else:
                arguments[buffer] = ops.input(buffer.name, shape, buffer.dtype)
                self._inputs.append(values)
        result = ops.state("result", (at(kernel.result.size),), kernel.result.dtype)
        inputs = [node for buffer, node in arguments.items() if not buffer.is_constant]
        if kernel.symbols:  # a model's open sizes are those of its inputs
            inputs.append(ops.input("sizes", (0, *(symbol.size for symbol in kernel.symbols))))
            self._inputs.append(np.zeros(0, np.float32))
        graph = Graph({"nothing": ops.constant(np.zeros(0))}, [*inputs, result])
        self._program = Program(graph, [Step(kernel, result, (result,), arguments)], {}, {})

        self._sweep = _sweeper(subject.backend, min(subject.other_weight_bytes, _MOST_SWEPT_BYTES))
        self._stale = _seeded(generator, result.dtype, result.size, 1)
        self._result = _aligned_copy(self._stale)
        self._store = WeightStore()
        self.default = self.load(subject.default)
        self._expected = self._compute(self.default).copy()

    def load(self, compiled: CompiledKernel) -> Executor:
        backend = self.subject.backend
        executor = backend.load(backend.complete(link(self._program, [compiled], self._store)))
        return executor.at(dict(self.subject.sizes)) if self.subject.sizes else executor

    def is_right(self, executor: Executor) -> bool:
        """No element may be further from the default's than a small part of the largest."""
        got, expected, dtype = self._compute(executor), self._expected, self.subject.kernel.result.dtype
        if not dtype.is_float:
            return np.array_equal(got, expected)
        got, expected = (each.astype(dtype.arithmetic.numpy, copy=False) for each in (got, expected))
        is_finite = np.isfinite(expected)
        if not is_finite.any():
            raise Error("its numbers cannot be checked, because none of the default's is finite")
        tolerance = max(_TOLERANCES.get(name, _TOLERANCE) for name in (dtype.name, self.subject.backend.precision))
        largest = np.abs(expected).max(where=is_finite, initial=0)
        return np.allclose(got, expected, rtol=0, atol=tolerance * largest, equal_nan=True)

    def time(self, executor: Executor) -> float:
        """With the caches as in the model: the other weights have passed through, and the operands are fresh."""
        run = partial(executor.time_kernels, self._inputs, [self._result])
        if self.subject.other_weight_bytes < _MOST_SWEPT_BYTES:
            run()
        if self._sweep:
            self._sweep()
            for array in (self._result, *self._inputs):
                array.reshape(-1).view(np.uint8).max(initial=0)
        return run()[0]

    def _compute(self, executor: Executor) -> Array:
        self._result[...] = self._stale  # an element that is never written must not pass for a right one
        executor.run(self._inputs, [self._result])
        return self._result


_rig = lru_cache(maxsize=1)(_Rig)
_sweepers: dict[tuple[str, int], Callable[[], object]] = {}


def _sweeper(backend: Backend, size: int) -> Callable[[], object] | None:
    """A product that streams about `size` bytes of weights through the caches of every core."""
    rows = size // _SWEEP_ROW
    rows -= rows % 2 ** max(rows.bit_length() - 3, 0)  # few sizes, so that a model's kernels share one
    if rows < 2:
        return None
    if (key := (str(backend), rows)) not in _sweepers:
        vector = np.ones((1, 1024), np.float32)
        weights = ops.constant(Owned(np.ones((vector.size, rows * _SWEEP_ROW // vector.nbytes), np.float32)))
        program = lower(optimise(Graph({"y": ops.matmul(ops.input("x", vector.shape), weights)}), exact=False))
        compiled = [backend.compile(step.kernel, {}) for step in program.steps]
        executor = backend.load(backend.complete(link(program, compiled)))
        if len(_sweepers) > 3:
            del _sweepers[next(iter(_sweepers))]
        _sweepers[key] = partial(executor.run, [vector], [])
    return _sweepers[key]


def _seeded(generator: np.random.Generator, dtype: DType, size: int, scale: float) -> Array:
    """Bytes stay below 60, so that the scales in quantised blocks read as small finite numbers."""
    count = min(size, _PERIOD)
    period: Array
    if dtype.is_float:
        period = generator.normal(0, scale, count)
    else:
        period = generator.integers(0, 2 if dtype is DType.bool else 60, count)
    return _aligned_copy(np.resize(period.astype(dtype.numpy), size))


def _aligned_copy(array: Array) -> Array:
    copy = allocate(array.nbytes).view(array.dtype)
    copy[...] = array
    return copy
