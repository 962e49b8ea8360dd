"""Which knobs to try next on one kernel: small changes to the best trials first, until the whole space is seen."""

import math
from collections.abc import Iterator, Mapping, Sequence

from foldwise.compiler.kernels.compiled import Knobs
from foldwise.schedules.tuning.records import Record

_CLEAR_GAIN = 0.97
_MOST_CROSSED = 2
_HASTE = 4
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

    def propose(self, count: int, elsewhere: Sequence[Knobs] = ()) -> list[Knobs]:
        """Untried knobs, most promising first; fewer than `count` if the space has no more.

        `elsewhere` has the knobs that paid on other kernels, best first.
        """
        proposals: list[Knobs] = []
        seen = set(self._seen)
        for parent, changes in self._candidates(elsewhere):
            knobs = {**_as_set(parent), **changes}
            forms = {frozenset(knobs.items()), frozenset({**taken(parent.space), **changes}.items())}
            if seen.isdisjoint(forms):
                seen |= forms
                proposals.append(knobs)
            if len(proposals) == count:
                break
        return proposals

    @property
    def advice(self) -> Knobs:
        """The knobs of the best trial, if it clearly beat the default."""
        best = self.fastest(1)[0]
        return _as_set(best) if _promise(best) < _CLEAR_GAIN else {}

    def fastest(self, count: int) -> list[Record]:
        """No two have the same code."""
        return sorted((trial for trial in self._by_code.values() if trial.ratio), key=_promise)[:count]

    @property
    def incumbent_ratio(self) -> float | None:
        """`None` until it has been timed."""
        return next(
            (trial.ratio for trial in self.trials if self._incumbent in (trial.knobs, taken(trial.space))), None
        )

    def _candidates(self, elsewhere: Sequence[Knobs]) -> Iterator[tuple[Record, Knobs]]:
        """Each is an earlier trial and the changes to make to it."""
        ranked = sorted((trial for trial in self.trials if trial.space), key=_promise)
        best = ranked[0]
        if self._incumbent:
            yield self.trials[0], self._incumbent
        for other in self.fastest(_MOST_CROSSED + 1):  # what paid alone may pay together
            if _promise(other) < _CLEAR_GAIN:
                yield best, {name: option for name, option in _as_set(other).items() if name not in best.knobs}
        for knobs in elsewhere[:_MOST_CROSSED]:
            yield best, {name: option for name, option in knobs.items() if option in best.space.get(name, ())}

        merit = {setting: _promise(trial) for trial in reversed(ranked) for setting in taken(trial.space).items()}
        for parent in ranked:
            # Options that no trial has had go first, in the order in which their rule ranks them. A knob whose
            # ranking has already proved wrong is gone through faster.
            changes = [
                (merit.get((name, option), 0), rank / (_HASTE if name in parent.knobs else 1), name, option)
                for name, options in parent.space.items()
                for rank, option in enumerate(options[1:])
            ]
            yield from ((parent, {name: option}) for *_, name, option in sorted(changes))


def _as_set(trial: Record) -> Knobs:
    """Knobs that were never set stay unset, because their defaults follow the knobs before them."""
    return {name: option for name, option in taken(trial.space).items() if name in trial.knobs}


def _promise(trial: Record) -> float:
    """Lower is better."""
    return (trial.ratio or math.inf) * (_PLATEAU_PENALTY if trial.outcome == "duplicate" else 1)
