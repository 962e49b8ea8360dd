"""The choices that only a whole model can judge: its strategy, and knobs whose effect reaches the next kernel."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property

from foldwise.compiler import forks
from foldwise.compiler.kernels.compiled import Knobs
from foldwise.compiler.strategy import model_key
from foldwise.driver.building import plan_program
from foldwise.driver.tuning.workbench import Outputs, Version, Workbench, nmse
from foldwise.schedules.backend import kernel_key
from foldwise.schedules.tuning.records import Record, Records, processor_name
from foldwise.schedules.tuning.tuner import LEAST_GAIN, require

_SHARE = 0.55  # of the budget that is left
_SWEPT_KNOBS = ("winograd", "threads")
"""The first decides how many weights pass through the caches, and the second whose cache a result is in."""
_LONGEST_FOR_FEWER_THREADS = 1e-4
_CLEAR_GAIN = 0.97
_MOST_NMSE = {"f32": 1e-7, "exact": 1e-7}
_MOST_NARROW_NMSE = 1e-3

Choices = Mapping[str, Knobs]


class WholeModelSearch:
    def __init__(self, bench: Workbench, version: Version, records: Records) -> None:
        self._bench, self._records = bench, records
        self._first = self._best = version
        self._end = bench.budget.elapsed + _SHARE * (bench.budget.seconds - bench.budget.elapsed)
        self.speed_up = 1.0
        self.choices: dict[str, str] = {}

    def run(self) -> Version:
        self._sweep(_SWEPT_KNOBS[0])
        graph = self._best.graph
        for change in self._best.backend.strategy_for(graph).alternatives():
            if self._has_time():
                self._try_strategy(change)
        self._sweep(_SWEPT_KNOBS[1])
        return self._best

    def _has_time(self) -> bool:
        return self._bench.budget.elapsed + 4 * self._bench.profile_seconds < self._end

    def _try_strategy(self, change: Knobs) -> None:
        best = self._best
        choices = {model_key(best.graph): best.backend.strategy_for(best.graph).changed(change).knobs}
        backend = best.backend.with_choices({**best.backend.choices, **choices})
        with forks.delayed():
            program = plan_program(best.graph, backend)
        if [kernel_key(step.kernel) for step in program.steps] == best.keys:
            return
        self._bench.show("trying " + ", ".join(f"{name}={option}" for name, option in change.items()))
        if self._keep(self._bench.build(best.graph, backend, program), choices):
            self.choices |= change

    def _sweep(self, knob: str) -> None:
        """Each option is set on all kernels at once. Each kernel then takes the one under which it ran fastest."""
        best = self._best
        spaces = {
            key: code.space[knob][1:] for key, code in zip(best.keys, best.compiled, strict=True) if knob in code.space
        }
        if not any(spaces.values()) or not self._has_time():
            return
        if knob == "threads":
            (profile,) = self._bench.profile(best)
            brief = {key for key, each in zip(best.keys, profile, strict=True) if each < _LONGEST_FOR_FEWER_THREADS}
            spaces = {key: options for key, options in spaces.items() if key in brief}
        ratios, winners = dict.fromkeys(spaces, _CLEAR_GAIN), dict[str, Knobs]()
        for option in dict.fromkeys(option for options in spaces.values() for option in options):
            if self._has_time():
                self._bench.show(f"trying {knob}={option}")
                changes = {key: {knob: option} for key, options in spaces.items() if option in options}
                before, after = (self._by_kernel(each) for each in self._bench.profile(best, self._with(changes)))
                for key in (key for key in changes if after[key] < ratios[key] * before[key]):
                    ratios[key], winners[key] = after[key] / before[key], changes[key]
        if winners and self._keep(self._with(winners), winners):
            counts = Counter(each[knob] for each in winners.values())
            self.choices[knob] = " and ".join(f"{option} in {count} kernel(s)" for option, count in counts.items())

    def _with(self, choices: Choices) -> Version:
        best = self._best
        return self._bench.build(
            best.graph, best.backend.with_choices({**best.backend.choices, **choices}), best.program
        )

    def _by_kernel(self, profile: Sequence[float]) -> dict[str, float]:
        return dict(zip(self._best.keys, profile, strict=True))

    def _keep(self, version: Version, choices: Choices) -> bool:
        """If it gives the same outputs, and is faster both times that it is timed."""
        bench, gains = self._bench, []
        for _ in range(2):
            before, after = map(sum, bench.profile(self._best, version))
            if after >= LEAST_GAIN * before:
                return False
            gains.append(before / after)
        is_rounded = any(each.schedule.startswith(("bytes", "int8")) for each in version.compiled)
        most = _MOST_NARROW_NMSE if is_rounded else _MOST_NMSE.get(bench.backend.precision, _MOST_NARROW_NMSE)
        if nmse(bench.runner(version)(bench.calls[:1])[0], self._expected) > most:
            return False
        self._best, self.speed_up = version, self.speed_up * min(gains)
        where = {**asdict(bench.backend.settings), "processor": require(bench.lab, processor_name)}
        detail = f"whole model: {before * 1e3:.3f} ms -> {after * 1e3:.3f} ms"
        self._records.append(
            Record(key, **where, outcome="chosen", knobs=x, detail=detail) for key, x in choices.items()
        )
        return True

    @cached_property
    def _expected(self) -> Outputs:
        return self._bench.runner(self._first)(self._bench.calls[:1])[0]
