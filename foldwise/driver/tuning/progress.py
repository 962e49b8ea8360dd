"""A tuning run's progress on the terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from foldwise.schedules.tuning.tuner import Budget

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def display(budget: Budget, progress: bool | None) -> Iterator[Callable[[str], None]]:
    """A bar on a terminal. Anywhere else a line now and then, if it is asked for."""
    console, last_line = Console(stderr=True), time.monotonic() - _SECONDS_BETWEEN_LINES

    def draw(activity: str) -> None:
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(budget.seconds, budget.elapsed, width=20)
        row.add_row(bar, Text(f"{budget.elapsed:.0f} of {budget.seconds:.0f} s: {activity}", no_wrap=True))
        live.update(row, refresh=True)

    def write(activity: str) -> None:
        nonlocal last_line
        if progress and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"{budget.elapsed:.0f} of {budget.seconds:.0f} s: {activity}", file=sys.stderr)

    if progress is False or not console.is_terminal:
        yield write
        return
    # It is drawn only between trials: a thread that redrew it would disturb them.
    with Live(console=console, auto_refresh=False, transient=True) as live:
        yield draw
