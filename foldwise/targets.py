"""From the `target`, `threads` and `precision` that a user gives to a back end."""

from foldwise.compiler.errors import ArgumentError, UnsupportedError
from foldwise.compiler.runtime.threads import usable_cores
from foldwise.schedules.backend import Backend
from foldwise.schedules.cpu import CpuBackend

PRECISIONS = ("f32", "exact", "bf16", "f16")
MOST_THREADS = 1024


def backend_for(target: str, threads: int | None, precision: str) -> Backend | None:
    """`None` stands for the reference interpreter."""
    if precision not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, but found {precision!r}")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
        raise ArgumentError(f"threads must be a whole number from 1 to {MOST_THREADS}, but found {threads!r}")
    kind, _, model = str(target).partition(":")
    if kind == "cpu":
        return CpuBackend(model, threads or len(usable_cores()), precision)
    if target == "reference":
        return None
    raise UnsupportedError(f'there is no target {target!r}; the targets are "cpu", "cpu:MODEL" and "reference"')
