"""A whole run: profile the model, spend the budget on its kernels, and keep what makes the whole model faster."""

import os
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from foldwise.compiler import forks
from foldwise.compiler.errors import Error
from foldwise.compiler.ir.sizes import Bindings
from foldwise.compiler.kernels import Program
from foldwise.compiler.kernels.compiled import CompiledKernel, Knobs
from foldwise.compiler.kernels.executable import Executable, link
from foldwise.compiler.kernels.weights import WeightStore
from foldwise.schedules.backend import Backend, kernel_key
from foldwise.schedules.tuning.lab import Deadlines, Lab
from foldwise.schedules.tuning.measuring import Call, profile_models
from foldwise.schedules.tuning.records import Records, processor_name
from foldwise.schedules.tuning.report import TunedKernel, TuningReport
from foldwise.schedules.tuning.search import taken
from foldwise.schedules.tuning.task import Task
from foldwise.schedules.tuning.worker import Failure, Job

_PROFILE_SHARE, _CHECK_SHARE, _GRACE_SHARE = 0.01, 0.025, 0.08  # of the budget
_PROFILE_ROUNDS, _CHECK_ROUNDS = 2, 4
_MOST_MODEL_SECONDS = 10.0  # to sample a whole model for, however long the budget
_BATCH_SECONDS = 0.5  # a guess, which keeps a trifling kernel from having its first batch before a large one's second
_CHECKS = 2
_PATIENT_TRIALS, _PATIENT_TRIALS_EACH = 60, 6  # with no gain, after which a run ends
LEAST_GAIN = 0.99
_RUNS_BEFORE_HUNG = 50
_UNHURRIED = Deadlines(limit=3600)

Winners = dict[Task, CompiledKernel]


@dataclass(frozen=True)
class Budget:
    start: float
    """By `time.monotonic`."""
    seconds: float
    patience: float = 20.0
    """A trial of a quick kernel has hung if it takes longer."""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def latest_end(self) -> float:
        """Work that has been paid for may be finished a little late."""
        return self.end + _GRACE_SHARE * self.seconds


class Tuner:
    """`show` is told what is being done, whenever that changes. Kernels are tried at the sizes of the middle call."""

    def __init__(
        self,
        backend: Backend,
        lab: Lab,
        records: Records,
        budget: Budget,
        show: Callable[[str], None],
        calls: Sequence[Call],
    ) -> None:
        self._calls = calls
        self._backend, self._lab, self._records, self._budget, self._show = backend, lab, records, budget, show
        self._history: list[tuple[float, float]] = []

    def tune(self, program: Program, compiled: Sequence[CompiledKernel]) -> TuningReport:
        """`compiled` has the code that each step has now."""
        self._show("profiling")
        list(self._lab.builders.run([os.getpid] * len(self._lab.builders.runners), _UNHURRIED))  # let them start first
        model = _Model(program, compiled, self._backend, self._lab, self._budget, self._calls)
        sizes = program.graph.signature.sizes_of(self._calls[len(self._calls) // 2])
        tasks = self._tasks(model, sizes)
        resumed = sum(len(task.search.trials) - 1 for task in tasks)

        self._search(tasks, model)
        winners, before, after = self._check(self._runoffs(tasks, model), model)
        self._records.append(task.choice(code, before[task.key], after[task.key]) for task, code in winners.items())
        return TuningReport(
            before.total(),
            after.total(),
            [_summary(task, winners.get(task), model.uses[task.key], before, after) for task in tasks],
            Counter(trial.outcome for task in tasks for trial in task.new_trials),
            resumed,
            self._budget.elapsed,
            self._history,
            self._records.path,
            {symbol.name: size for symbol, size in sizes.items()},
        )

    def _tasks(self, model: "_Model", sizes: Bindings) -> list[Task]:
        """The distinct kernels that have something to choose, slowest first."""
        processor, tasks = require(self._lab, processor_name), {}
        for key, step, code in zip(model.keys, model.program.steps, model.compiled, strict=True):
            has_options = any(options[1:] for options in code.space.values())
            knows_its_round = any(rounds.number in step.kernel.symbols for rounds in step.within)
            if key not in tasks and has_options and not (step.kernel.in_place or knows_its_round):
                with forks.delayed():
                    tasks[key] = Task(step, code, self._backend, model.executable.weight_bytes, processor, sizes)
        for record in self._records.read(self._backend.settings):
            if record.kernel in tasks:
                tasks[record.kernel].resume(record)
        return sorted(tasks.values(), key=lambda task: -model.seconds[task.key])

    def _search(self, tasks: Sequence[Task], model: "_Model") -> None:
        """The next batch is always for the kernel that has had the least time for its share of the model's."""
        self._history.append((self._budget.elapsed, model.seconds.total()))
        unfinished = list(tasks)
        while unfinished and not self._has_stalled(len(tasks)):
            stop = self._budget.end - _CHECKS * model.check_cost - sum(task.runoff_cost for task in tasks)
            if (start := time.monotonic()) >= stop:
                return
            task = min(unfinished, key=lambda task: (task.spent + _BATCH_SECONDS) / model.promised(task))
            if not (proposals := task.search.propose(4 * self._lab.batch_size, _advice_for(task, tasks))):
                unfinished.remove(task)
            deadlines = Deadlines(self._limit(task, model), stop, stop + _GRACE_SHARE * self._budget.seconds / 2)
            for trial in task.try_knobs(proposals, self._lab, deadlines):
                self._records.append([trial])
                self._note_progress(task, tasks, model)
            task.spent += time.monotonic() - start

    def _has_stalled(self, tasks: int) -> bool:
        patience = max(_PATIENT_TRIALS, _PATIENT_TRIALS_EACH * tasks)
        return len(self._history) > patience and self._history[-1][1] > LEAST_GAIN * self._history[-1 - patience][1]

    def _runoffs(self, tasks: Sequence[Task], model: "_Model") -> Winners:
        """The kernels with most to gain go first, in case time runs out."""
        self._show("measuring the best again")
        end = self._budget.latest_end - _CHECKS * model.check_cost
        deadlines = Deadlines(
            max((self._limit(task, model) for task in tasks), default=0), end, self._budget.latest_end
        )
        ordered = sorted(tasks, key=lambda task: -model.saving(task))
        fields = [(task, contenders) for task in ordered if (contenders := task.contenders(self._lab, deadlines))]
        winners = {}
        for number, ratios in self._lab.stations.run([task.runoff(each) for task, each in fields], deadlines):
            task, contenders = fields[number]
            if not isinstance(ratios, Failure) and (winner := task.winner(contenders, ratios)):
                winners[task] = winner
        return winners

    def _check(self, winners: Winners, model: "_Model") -> tuple[Winners, "_Profile", "_Profile"]:
        """The winners that stay, with the model's profile before and after. The model must be faster twice."""
        self._show("checking the whole model")
        passed, may_drop = 0, True
        while winners and (profiles := model.compare({task.key: code for task, code in winners.items()})):
            before, after = profiles
            faster = {task: code for task, code in winners.items() if after[task.key] < before[task.key]}
            if may_drop and len(faster) < len(winners):
                winners, passed = faster, 1
            elif after.total() >= before.total() or _share_left(winners, before, after) > LEAST_GAIN:
                break
            elif (passed := passed + 1) == _CHECKS:
                return winners, before, after
            may_drop = False
        return {}, model.seconds, model.seconds

    def _limit(self, task: Task, model: "_Model") -> float:
        return self._budget.patience + _RUNS_BEFORE_HUNG * model.seconds[task.key] / model.uses[task.key]

    def _note_progress(self, task: Task, tasks: Sequence[Task], model: "_Model") -> None:
        before = model.seconds.total()
        best = before - sum(map(model.saving, tasks))
        self._history.append((self._budget.elapsed, best))
        self._show(f"{len(self._history) - 1} trials, {before * 1e3:.3f} -> {best * 1e3:.3f} ms; {task.name}")


class _Profile(dict[str, float]):
    """The seconds of each distinct kernel, over all its uses."""

    def total(self) -> float:
        return sum(self.values())


class _Model:
    """The model as it was before the run, and its profile."""

    def __init__(
        self,
        program: Program,
        compiled: Sequence[CompiledKernel],
        backend: Backend,
        lab: Lab,
        budget: Budget,
        calls: Sequence[Call],
    ) -> None:
        self._calls = calls
        self.program, self.compiled, self._backend, self._lab = program, compiled, backend, lab
        self.keys = [kernel_key(step.kernel) for step in program.steps]
        self.uses = Counter(self.keys)
        self._store = WeightStore()
        sampling = min(_PROFILE_SHARE * budget.seconds, _MOST_MODEL_SECONDS)
        self._check_seconds = min(_CHECK_SHARE * budget.seconds, _MOST_MODEL_SECONDS)

        require(lab, os.getpid)  # its start is no part of the cost below
        start = time.monotonic()
        self.executable = self._link({})
        (seconds,) = require(lab, partial(profile_models, backend, [self.executable], sampling, _PROFILE_ROUNDS, calls))
        self.seconds = self._by_kernel(seconds)
        run = self.seconds.total() * len(calls)
        setting_up = max(time.monotonic() - start - max(sampling, _PROFILE_ROUNDS * run), 0)
        self.check_cost = 2 * setting_up + max(self._check_seconds, 2 * _CHECK_ROUNDS * run)
        """About how many seconds `compare` takes."""

    def promised(self, task: Task) -> float:
        """The kernel's seconds in the model, if its best trial holds."""
        return self.seconds[task.key] / task.speed_up

    def saving(self, task: Task) -> float:
        return self.seconds[task.key] - self.promised(task)

    def compare(self, changes: Mapping[str, CompiledKernel]) -> list[_Profile]:
        """The profiles without and with the changes, or nothing if the changed model does not run."""
        executables = [self.executable, self._link(changes)]
        job = partial(profile_models, self._backend, executables, self._check_seconds, _CHECK_ROUNDS, self._calls)
        ((_, result),) = self._lab.stations.run([job], Deadlines(limit=60 + 10 * self.check_cost))
        return [] if isinstance(result, Failure) else list(map(self._by_kernel, result))

    def _link(self, changes: Mapping[str, CompiledKernel]) -> Executable:
        compiled = [changes.get(key, code) for key, code in zip(self.keys, self.compiled, strict=True)]
        with forks.delayed():
            # A station needs no recipe, and one that was sent would bring its source along.
            return replace(self._backend.complete(link(self.program, compiled, self._store)), recipes=())

    def _by_kernel(self, seconds: Sequence[float]) -> _Profile:
        profile = _Profile(dict.fromkeys(self.keys, 0.0))
        for key, each in zip(self.keys, seconds, strict=True):
            profile[key] += each
        return profile


def _share_left(winners: Winners, before: _Profile, after: _Profile) -> float:
    """Of the time of the kernels that change."""
    return sum(after[task.key] for task in winners) / sum(before[task.key] for task in winners)


def _advice_for(task: Task, tasks: Sequence[Task]) -> list[Knobs]:
    """What has paid on the kernels that have the same knobs."""
    knobs = task.subject.default.space.keys()
    alike = [other for other in tasks if other is not task and other.subject.default.space.keys() == knobs]
    return [advice for other in sorted(alike, key=lambda other: -other.speed_up) if (advice := other.search.advice)]


def require(lab: Lab, job: Job) -> Any:
    ((_, result),) = lab.stations.run([job], _UNHURRIED)
    if isinstance(result, Failure):
        raise Error(f"cannot tune, because running the model {result.outcome}: {result.detail}")
    return result


def _summary(task: Task, winner: CompiledKernel | None, uses: int, before: _Profile, after: _Profile) -> TunedKernel:
    old, new = taken(task.incumbent.space), taken(winner.space) if winner else {}
    changes = {name: option for name, option in new.items() if old.get(name) != option}
    return TunedKernel(task.name, uses, before[task.key], after[task.key], len(task.new_trials), changes)
