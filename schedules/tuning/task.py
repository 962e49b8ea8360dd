"""The tuning of one distinct kernel: its trials, and then the choice among the best of them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial

from foldwise.compiler.cache import digest
from foldwise.compiler.kernels import Step
from foldwise.compiler.kernels.compiled import CompiledKernel, Knobs
from foldwise.schedules.backend import Backend, kernel_key
from foldwise.schedules.tuning.lab import Lab, Window
from foldwise.schedules.tuning.measuring import Subject, compare_kernels
from foldwise.schedules.tuning.records import Record
from foldwise.schedules.tuning.search import Search, taken
from foldwise.schedules.tuning.worker import Failure, Job

_TRIAL_SECONDS = 0.05
_RUNOFF_SECONDS = 0.05  # for each contender
_FINALISTS = 3
_LEAST_GAIN = 0.99


class Task:
    def __init__(self, step: Step, incumbent: CompiledKernel, backend: Backend, weight_bytes: int, processor: str):
        """`incumbent` is the code that the model has now, and `weight_bytes` counts all the model's weights."""
        kernel, default = step.kernel, backend.compile(step.kernel, {})
        own_bytes = sum(buffer.nbytes for buffer in step.arguments if buffer.is_constant)
        shapes = {buffer: node.shape for buffer, node in step.arguments.items()}
        self.subject = Subject(backend.symbol(kernel, {}), weight_bytes - own_bytes, backend, kernel, shapes, default)
        self.name, self.key, self.incumbent = step.name, kernel_key(kernel), incumbent
        self.spent = 0.0
        self.new_trials: list[Record] = []

        code = _code_digest(default)
        self._blank = Record(
            self.key, **asdict(backend.settings), processor=processor, outcome="timed", knobs={}, baseline=code
        )
        self.search = Search(replace(self._blank, ratio=1.0, space=default.space, code=code), backend.knobs_for(kernel))
        self._compiled = {code: default}
        self._measuring_seconds = 2 * _TRIAL_SECONDS

    def resume(self, record: Record) -> None:
        """A trial holds for as long as the processor and the code that it was compared with are the same."""
        is_comparable = (record.processor, record.baseline) == (self._blank.processor, self._blank.baseline)
        if record.outcome != "chosen" and is_comparable:
            self.search.add(record)

    def try_knobs(self, batch: Sequence[Knobs], lab: Lab, window: Window) -> Iterator[Record]:
        """Each trial, as soon as it has finished."""
        for trial in self._trials(batch, lab, window):
            self.search.add(trial)
            self.new_trials.append(trial)
            yield trial

    @property
    def speed_up(self) -> float:
        """What the best trial promises over the incumbent."""
        return self.search.incumbent_ratio / (self.search.fastest(1)[0].ratio or 1)

    @property
    def runoff_cost(self) -> float:
        """About how many seconds `runoff` will take."""
        return 1.5 * self._measuring_seconds * len(self._finalists())

    def contenders(self, lab: Lab, window: Window) -> list[CompiledKernel]:
        """The incumbent and then its challengers, or nothing if it has none."""
        finalists = self._finalists()
        missing = [trial for trial in finalists if trial.code not in self._compiled]
        for number, compiled in lab.builders.run([self._compile_job(trial.knobs) for trial in missing], window):
            if not isinstance(compiled, Failure):
                self._compiled[missing[number].code] = compiled
        challengers = [self._compiled[trial.code] for trial in finalists if trial.code in self._compiled]
        return [self.incumbent, *challengers] if challengers else []

    def runoff(self, contenders: Sequence[CompiledKernel]) -> Job:
        """The best of many trials is partly the luckiest, so it is measured again."""
        return partial(compare_kernels, self.subject, contenders, _RUNOFF_SECONDS * (len(contenders) + 1))

    def winner(self, contenders: Sequence[CompiledKernel], ratios: Sequence[float | None]) -> CompiledKernel | None:
        """The contender that clearly beat both the default and the incumbent, or the default if it beat them all."""
        timed = [(ratio, each) for ratio, each in zip(ratios[1:], contenders[1:], strict=True) if ratio]
        ratio, best = min(timed, key=lambda pair: pair[0], default=(1.0, self.subject.default))
        if ratio > _LEAST_GAIN:
            ratio, best = 1.0, self.subject.default
        is_better = ratios[0] is None or ratio < _LEAST_GAIN * ratios[0]
        return best if is_better and taken(best.space) != taken(self.incumbent.space) else None

    def choice(self, winner: CompiledKernel, before: float, after: float) -> Record:
        knobs = {} if winner is self.subject.default else taken(winner.space)
        detail = f"{self.name}: {before * 1e3:.3f} ms -> {after * 1e3:.3f} ms"
        return replace(self._blank, outcome="chosen", knobs=knobs, detail=detail)

    def _trials(self, batch: Sequence[Knobs], lab: Lab, window: Window) -> Iterator[Record]:
        novel: dict[str, Record] = {}
        repeats = []
        for number, compiled in lab.builders.run(list(map(self._compile_job, batch)), window):
            trial = replace(self._blank, knobs=batch[number])
            if isinstance(compiled, Failure):
                yield replace(trial, **asdict(compiled))
                continue
            trial = replace(trial, space=compiled.space, code=_code_digest(compiled))
            if trial.code in novel or self.search.with_code(trial.code):
                repeats.append(trial)
            else:
                novel[trial.code], self._compiled[trial.code] = trial, compiled
        yield from self._measure(list(novel.values()), lab, window)
        for trial in repeats:
            if twin := self.search.with_code(trial.code):
                yield replace(trial, outcome="duplicate", ratio=twin.ratio)

    def _measure(self, trials: Sequence[Record], lab: Lab, window: Window) -> Iterator[Record]:
        jobs = [partial(compare_kernels, self.subject, [self._compiled[each.code]], _TRIAL_SECONDS) for each in trials]
        start = time.monotonic()
        for done, (number, result) in enumerate(lab.stations.run(jobs, window), 1):
            if isinstance(result, Failure):
                yield replace(trials[number], **asdict(result))
            else:
                self._measuring_seconds = (time.monotonic() - start) / done
                yield replace(trials[number], outcome="timed" if result[0] else "wrong", ratio=result[0])

    def _compile_job(self, knobs: Knobs) -> Job:
        """Under the default's symbol, so that equal code is equal bytes; and not through the cache, which it would
        fill with losers."""
        return partial(self.subject.backend.generate, self.subject.kernel, self.subject.symbol, knobs)

    def _finalists(self) -> list[Record]:
        bar = _LEAST_GAIN * self.search.incumbent_ratio
        return [trial for trial in self.search.fastest(_FINALISTS) if trial.ratio and trial.ratio < bar]


def _code_digest(compiled: CompiledKernel) -> str:
    return digest(compiled.code, compiled.phases, compiled.workspaces, compiled.packed)[:16]
