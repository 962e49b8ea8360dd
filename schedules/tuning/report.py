"""What a tuning run found."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foldwise.compiler.atomic import atomic_write
from foldwise.compiler.errors import ArgumentError, UnsupportedError
from foldwise.compiler.files import as_path

if TYPE_CHECKING:
    from rich.table import Table

_PLOT_FORMATS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class TunedKernel:
    """One distinct kernel. Its times are the seconds that all its uses take inside the whole model."""

    name: str
    uses: int
    before: float
    after: float
    trials: int
    changes: Mapping[str, str]
    """The knobs that this run changed, with their new options."""


@dataclass(frozen=True)
class TunedLayer:
    """A product by weights. Its seconds include the rounding of its input."""

    location: str
    name: str
    arithmetic: str
    before: float
    after: float
    share: float
    """Of the model's error, by estimate."""


@dataclass(frozen=True)
class ChosenArithmetic:
    layers: Sequence[TunedLayer]
    speed_up: float
    max_error: float
    fitted_errors: Sequence[float]
    checked_errors: Sequence[float]
    """The NMSE of each sample's worst output: of those that it was fitted to, and of the others."""
    was_hurried: bool
    """Whether the budget left no time for some arithmetic or attempt."""


@dataclass(frozen=True)
class TuningReport:
    """`print` shows it as a table."""

    before: float
    after: float
    """The whole model's seconds. They equal `before` if nothing was changed."""
    kernels: Sequence[TunedKernel]
    """Those that have knobs, slowest first."""
    outcomes: Mapping[str, int]
    """How many of this run's trials ended in each way."""
    resumed: int
    """The trials of earlier runs that this one built on."""
    elapsed: float
    history: Sequence[tuple[float, float]]
    """After each trial: the seconds elapsed, and the model's seconds if every kernel's best trial held."""
    records: Path
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The values at which the model's open sizes were measured."""
    choices: Mapping[str, str] = field(default_factory=dict)
    """Those that span kernels, and that this run changed."""
    arithmetic: ChosenArithmetic | None = None
    """If an error was allowed."""

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the best time against the time elapsed, as a `.png`, `.svg` or `.pdf` file."""
        path = as_path("path", path)
        figure = figure_for(path)
        axes = figure.subplots()
        elapsed, seconds = zip(*self.history, strict=True)
        axes.step(elapsed, [each * 1e3 for each in seconds], where="post", label="best trials")
        axes.plot(self.elapsed, self.after * 1e3, "o", label="kept, measured in the whole model")
        axes.set(xlabel="elapsed (s)", ylabel="model (ms)", xlim=(0, None))
        axes.legend()
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower())

    def __str__(self) -> str:
        from rich.console import Console

        console = Console(width=200, color_system=None, markup=False, emoji=False)
        with console.capture() as capture:
            if self.arithmetic:
                console.print(_layer_table(self.arithmetic))
            console.print(self._table())
        lines = [line.rstrip() for line in capture.get().splitlines() if line.strip()]
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items())
        trials = f"{sum(self.outcomes.values())} trials{outcomes and f' ({outcomes})'} in {self.elapsed:.1f} s"
        if self.choices:
            lines.append(f"Across kernels: {', '.join(f'{name}={option}' for name, option in self.choices.items())}.")
        if chosen := self.arithmetic:
            fitted, checked = (f"{max(x):.2g} on the {len(x)}" for x in (chosen.fitted_errors, chosen.checked_errors))
            lines.append(
                f"NMSE: at most {fitted} sample(s) that it was fitted to, and {checked} held back. "
                f"{chosen.max_error:g} is allowed."
            )
            lines += ["The budget was too short to try everything."] * chosen.was_hurried
        if self.sizes:
            listed = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
            lines.append(f"Open sizes were measured at {listed}.")
        return "\n".join([*lines, "", f"{trials}, and {self.resumed} from earlier runs. Records: {self.records}"])

    def _table(self) -> Table:
        from rich import box
        from rich.table import Column, Table

        numbers = (
            Column(title, justify="right") for title in ("uses", "trials", "before, ms", "after, ms", "speed-up")
        )
        table = Table("kernel", *numbers, "new knobs", box=box.SIMPLE_HEAD)
        for kernel in self.kernels:
            knobs = " ".join(f"{name}={option}" for name, option in kernel.changes.items())
            table.add_row(kernel.name, str(kernel.uses), str(kernel.trials), *_times(kernel), knobs)
        table.add_row("whole model", "", "", *_times(self))
        return table


def _layer_table(chosen: ChosenArithmetic) -> Table:
    from rich import box
    from rich.table import Column, Table

    numbers = (
        Column(title, justify="right") for title in ("before, ms", "after, ms", "speed-up", "share of the error")
    )
    table = Table("layer", "weights", "arithmetic", *numbers, box=box.SIMPLE_HEAD)
    for layer in chosen.layers:
        table.add_row(layer.location, layer.name, layer.arithmetic, *_times(layer), f"{layer.share:.1%}")
    return table


def figure_for(path: Path) -> Any:
    """An empty figure, if one can be saved under that name."""
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise ArgumentError(f"a plot's name must end in one of {', '.join(_PLOT_FORMATS)}", location=str(path))
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UnsupportedError("a plot needs matplotlib", hint="pip install 'foldwise[tune]'") from None
    return Figure(layout="constrained")


def _times(timed: TunedKernel | TunedLayer | TuningReport) -> tuple[str, ...]:
    speed_up = timed.before / timed.after if timed.after else 1
    return f"{timed.before * 1e3:.3f}", f"{timed.after * 1e3:.3f}", f"{speed_up:.2f}x"
