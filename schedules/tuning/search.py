"""Which knobs to try next on one kernel: best first, one knob at a time, until the whole space has been seen."""

import itertools
import math
from collections.abc import Iterator, Mapping

from foldwise.compiler.kernels.compiled import Knobs
from foldwise.schedules.tuning.records import Record

_PLATEAU_PENALTY = 1.05
"""Knobs that changed nothing may yet matter beside others, but are less promising than those that did."""


def taken(space: Mapping[str, list[str]]) -> Knobs:
    """The option that each knob took."""
    return {name: options[0] for name, options in space.items()}


class Search:
    """It depends on nothing but the trials that it is told of, so recorded ones resume it."""

    def __init__(self, default: Record, incumbent: Knobs) -> None:
        """`incumbent` is what an earlier run chose."""
        self.trials: list[Record] = []
        self._incumbent = incumbent
        self._seen: set[frozenset[tuple[str, str]]] = set()
        self._by_code: dict[str, Record] = {}
        self.add(default)

    def add(self, trial: Record) -> None:
        self.trials.append(trial)
        self._seen |= {frozenset(trial.knobs.items()), frozenset(taken(trial.space).items())}
        if trial.code:
            self._by_code.setdefault(trial.code, trial)

    def with_code(self, code: str) -> Record | None:
        return self._by_code.get(code)

    def propose(self, count: int) -> list[Knobs]:
        """Fewer than `count` if the space has no more."""
        return list(itertools.islice(self._untried(), count))

    def fastest(self, count: int) -> list[Record]:
        """No two have the same code."""
        return sorted((trial for trial in self._by_code.values() if trial.ratio), key=_promise)[:count]

    @property
    def incumbent_ratio(self) -> float:
        return next((trial.ratio for trial in self.trials if trial.knobs == self._incumbent and trial.ratio), 1.0)

    def _untried(self) -> Iterator[Knobs]:
        seen = set(self._seen)
        if frozenset(self._incumbent.items()) not in seen:
            seen.add(frozenset(self._incumbent.items()))
            yield self._incumbent
        ranked = sorted((trial for trial in self.trials if trial.space), key=_promise)
        merit = {setting: _promise(trial) for trial in reversed(ranked) for setting in taken(trial.space).items()}
        for parent in ranked:
            # Options that no trial has had go first, in the order in which their rule ranks them.
            changes = [
                (merit.get((name, option), 0), rank, name, option)
                for name, options in parent.space.items()
                for rank, option in enumerate(options[1:])
            ]
            # Knobs that were never set stay unset, because their defaults follow the knobs before them.
            in_full = taken(parent.space)
            as_set = {name: option for name, option in in_full.items() if name in parent.knobs}
            for *_, name, option in sorted(changes):
                knobs = {**as_set, name: option}
                forms = {frozenset(knobs.items()), frozenset({**in_full, name: option}.items())}
                if seen.isdisjoint(forms):
                    seen |= forms
                    yield knobs


def _promise(trial: Record) -> float:
    """Lower is better."""
    return (trial.ratio or math.inf) * (_PLATEAU_PENALTY if trial.outcome == "duplicate" else 1)
