"""The tuning of one distinct kernel: its trials, and then the choice among the best of them."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial

from foldwise.compiler.cache import cached, digest
from foldwise.compiler.ir.sizes import Bindings
from foldwise.compiler.kernels import Kernel, Step
from foldwise.compiler.kernels.compiled import CompiledKernel, Knobs
from foldwise.schedules.backend import Backend, kernel_key
from foldwise.schedules.tuning.lab import Deadlines, Lab
from foldwise.schedules.tuning.measuring import Subject, compare_kernels
from foldwise.schedules.tuning.records import Record
from foldwise.schedules.tuning.search import Search, taken
from foldwise.schedules.tuning.worker import Failure, Job

_TRIAL_SECONDS = 0.05
_RUNOFF_SECONDS = 0.05  # for each contender
_FINALISTS = 3
_LEAST_GAIN = 0.99
_WITHIN_LUCK = 1.1


class Task:
    def __init__(
        self,
        step: Step,
        incumbent: CompiledKernel,
        backend: Backend,
        weight_bytes: int,
        processor: str,
        sizes: Bindings,
    ):
        """`incumbent` is the code that the model has now, and `weight_bytes` counts all the model's weights."""
        kernel, default = step.kernel, backend.compile(step.kernel, {})
        own_bytes = sum(buffer.nbytes for buffer in step.arguments if buffer.is_constant)
        shapes = {buffer: node.shape for buffer, node in step.arguments.items()}
        at = tuple((symbol, sizes[symbol]) for symbol in kernel.symbols)
        self.subject = Subject(
            backend.symbol(kernel, {}), weight_bytes - own_bytes, at, backend, kernel, shapes, default
        )
        self.name, self.key, self.incumbent = step.name, kernel_key(kernel), incumbent
        self.spent = 0.0
        self.new_trials: list[Record] = []

        symbol = self.subject.symbol
        code = cached(
            f"outline of {symbol}", lambda: _code_digest(backend.outline(kernel, symbol, {})).encode()
        ).decode()
        baseline = digest(code, at)[:16] if at else code
        self._blank = Record(
            self.key, **asdict(backend.settings), processor=processor, outcome="timed", knobs={}, baseline=baseline
        )
        self.search = Search(replace(self._blank, ratio=1.0, space=default.space, code=code), backend.knobs_for(kernel))
        self._compiled = {code: default}
        self._measuring_seconds = 2 * _TRIAL_SECONDS

    def resume(self, record: Record) -> None:
        """A trial holds for as long as the processor, the sizes and the code that it was compared with are the same."""
        is_comparable = (record.processor, record.baseline) == (self._blank.processor, self._blank.baseline)
        if record.outcome != "chosen" and is_comparable:
            self.search.add(record)

    def try_knobs(self, proposals: Sequence[Knobs], lab: Lab, deadlines: Deadlines) -> Iterator[Record]:
        """Each trial, as soon as it has finished. The later proposals may be left for another batch."""
        for trial in self._trials(proposals, lab, deadlines):
            self.search.add(trial)
            self.new_trials.append(trial)
            yield trial

    @property
    def speed_up(self) -> float:
        """What the best trial promises over the incumbent."""
        return (self.search.incumbent_ratio or 1) / (self.search.fastest(1)[0].ratio or 1)

    @property
    def runoff_cost(self) -> float:
        """About how many seconds `runoff` will take."""
        return 1.5 * self._measuring_seconds * len(self._finalists())

    def contenders(self, lab: Lab, deadlines: Deadlines) -> list[CompiledKernel]:
        """The incumbent and then its challengers, or nothing if it has none."""
        finalists = self._finalists()
        self._compile([trial for trial in finalists if trial.code not in self._compiled], lab, deadlines)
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

    def _trials(self, proposals: Sequence[Knobs], lab: Lab, deadlines: Deadlines) -> Iterator[Record]:
        """Proposals are outlined until a batch of them has new code. Only those are compiled."""
        novel: dict[str, Record] = {}
        repeats, width = [], len(lab.builders.runners)
        for start in range(0, len(proposals), width):
            if len(novel) >= lab.batch_size:
                break
            trials = [replace(self._blank, knobs=knobs) for knobs in proposals[start : start + width]]
            for trial, outline in self._build(self.subject.backend.outline, trials, lab, deadlines):
                if isinstance(outline, Failure):
                    yield replace(trial, **asdict(outline))
                    continue
                trial = replace(trial, space=outline.space, code=_code_digest(outline))
                if self.search.with_code(trial.code) or novel.setdefault(trial.code, trial) is not trial:
                    repeats.append(trial)
        yield from self._compile(list(novel.values()), lab, deadlines)
        yield from self._measure([trial for trial in novel.values() if trial.code in self._compiled], lab, deadlines)
        for trial in repeats:
            if twin := self.search.with_code(trial.code):
                yield replace(trial, outcome="duplicate", ratio=twin.ratio)

    def _compile(self, trials: Sequence[Record], lab: Lab, deadlines: Deadlines) -> list[Record]:
        """Gives those that failed. The code stays out of the disk cache, which it would fill with losers."""
        failed = []
        for trial, compiled in self._build(self.subject.backend.generate, trials, lab, deadlines):
            if isinstance(compiled, Failure):
                failed.append(replace(trial, **asdict(compiled)))
            else:
                self._compiled[trial.code] = compiled
        return failed

    def _measure(self, trials: Sequence[Record], lab: Lab, deadlines: Deadlines) -> Iterator[Record]:
        jobs = [partial(compare_kernels, self.subject, [self._compiled[each.code]], _TRIAL_SECONDS) for each in trials]
        start = time.monotonic()
        for done, (number, result) in enumerate(lab.stations.run(jobs, deadlines), 1):
            if isinstance(result, Failure):
                yield replace(trials[number], **asdict(result))
            else:
                self._measuring_seconds = (time.monotonic() - start) / done
                yield replace(trials[number], outcome="timed" if result[0] else "wrong", ratio=result[0])

    def _build(
        self,
        make: Callable[[Kernel, str, Knobs], CompiledKernel],
        trials: Sequence[Record],
        lab: Lab,
        deadlines: Deadlines,
    ) -> Iterator[tuple[Record, CompiledKernel | Failure]]:
        """Every candidate has the default's symbol, so that equal schedules give equal bytes."""
        jobs = [partial(make, self.subject.kernel, self.subject.symbol, trial.knobs) for trial in trials]
        return ((trials[number], result) for number, result in lab.builders.run(jobs, deadlines))

    def _finalists(self) -> list[Record]:
        """An earlier choice that no trial has timed meets the default at least."""
        fastest = self.search.fastest(_FINALISTS)
        bar = min(_LEAST_GAIN * (self.search.incumbent_ratio or math.inf), _WITHIN_LUCK * (fastest[0].ratio or 1))
        return [trial for trial in fastest if trial.ratio and trial.ratio < bar]


def _code_digest(compiled: CompiledKernel) -> str:
    return digest(compiled.code, compiled.phases, compiled.workspaces, compiled.packed)[:16]
