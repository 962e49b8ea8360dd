"""Builds versions of a whole model, and times and runs them on the samples."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from statistics import fmean

import numpy as np

from foldwise.compiler import forks
from foldwise.compiler.ir import Array, Graph
from foldwise.compiler.kernels import Program
from foldwise.compiler.kernels.compiled import CompiledKernel
from foldwise.compiler.kernels.executable import Executable, link
from foldwise.compiler.kernels.weights import WeightStore
from foldwise.driver.building import compile_steps, plan_program
from foldwise.schedules.backend import Backend, kernel_key
from foldwise.schedules.cpu import CpuBackend
from foldwise.schedules.tuning.lab import Lab
from foldwise.schedules.tuning.measuring import Call, fitted, profile_models
from foldwise.schedules.tuning.tuner import Budget, require

_MOST_TIMED_CALLS = 3
_SAMPLING_SHARE, _MOST_SAMPLING_SECONDS = 0.008, 3.0  # for each version
_FEWEST_ROUNDS = 4

Outputs = list[Array]
"""Those of a call, and then the states that it leaves."""


@dataclass(frozen=True)
class Version:
    graph: Graph
    backend: Backend
    program: Program
    compiled: Sequence[CompiledKernel]
    executable: Executable

    @cached_property
    def keys(self) -> list[str]:
        return [kernel_key(step.kernel) for step in self.program.steps]


@dataclass
class Workbench:
    backend: Backend
    lab: Lab
    budget: Budget
    show: Callable[[str], None]
    calls: Sequence[Call] = ()
    profile_seconds: float = 0.0
    """What the latest profile took for each version."""
    _store: WeightStore = field(default_factory=WeightStore)

    @property
    def timed_calls(self) -> list[Call]:
        """The smallest, the middle one and the largest, of those that differ in shape."""
        distinct = {tuple(each.shape for each in call.values()): call for call in self.calls}
        ordered = sorted(distinct.values(), key=lambda call: sum(each.size for each in call.values()))
        return [ordered[round(at)] for at in np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_TIMED_CALLS))]

    def build(self, graph: Graph, backend: Backend | None = None, program: Program | None = None) -> Version:
        backend = backend or self.backend
        with forks.delayed():
            program = program or plan_program(graph, backend)
            compiled = compile_steps(program, backend)
            # A station needs no recipe, and one that was sent would bring its source along.
            executable = replace(backend.complete(link(program, compiled, self._store)), recipes=())
        return Version(graph, backend, program, compiled, executable)

    def profile(self, *versions: Version) -> list[list[float]]:
        """The seconds of each step of each version, which take turns. Equal kernels have their mean."""
        start, executables = time.monotonic(), [each.executable for each in versions]
        seconds = min(_SAMPLING_SHARE * self.budget.seconds, _MOST_SAMPLING_SECONDS) * len(versions)
        job = partial(profile_models, self.backend, executables, seconds, _FEWEST_ROUNDS, self.timed_calls)
        profiles = []
        for version, of_steps in zip(versions, require(self.lab, job), strict=True):
            by_key = defaultdict(list)
            for key, each in zip(version.keys, of_steps, strict=True):
                by_key[key].append(each)
            profiles.append([fmean(by_key[key]) for key in version.keys])
        self.profile_seconds = (time.monotonic() - start) / len(versions)
        return profiles

    def runner(self, version: Version) -> Callable[[Sequence[Call]], list[Outputs]]:
        """It makes calls in turn, from the model's first state. Stations only time, so this machine computes."""
        if self.lab.is_remote:
            version = self.build(version.graph, CpuBackend("", 1, self.backend.precision))
        general, starts = version.backend.load(version.executable), version.graph.starts

        def run(calls: Sequence[Call]) -> list[Outputs]:
            states, results = list(map(general.new_state, general.signature.states.values())), []
            for name, state in zip(general.signature.states, states, strict=True):
                state[...] = starts[name].read() if name in starts else 0
            for call in calls:
                executor, inputs, _ = fitted(general, call)
                results.append([*executor.run(inputs, states), *(state.copy() for state in states)])
            return results

        return run


def nmse(found: Outputs, expected: Outputs) -> float:
    """That of the worst output. Where the expected value is not finite, the other must be the same."""
    errors = [0.0]
    for got, wanted in zip(found, expected, strict=True):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        is_finite = np.isfinite(wanted)
        if not (np.isfinite(got[is_finite]).all() and np.array_equal(got[~is_finite], wanted[~is_finite], True)):
            return np.inf
        with np.errstate(all="ignore"):
            error = np.square(got[is_finite] - wanted[is_finite]).sum()
            errors.append(float(np.nan_to_num(error / np.square(wanted[is_finite]).sum(), nan=0, posinf=np.inf)))
    return max(errors)
