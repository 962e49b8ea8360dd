"""From the `target`, `threads` and `precision` that a user gives to a back end."""

import numpy as np

from foldwise.compiler.errors import ArgumentError, UnsupportedError
from foldwise.compiler.runtime.threads import usable_cores
from foldwise.schedules.backend import Backend
from foldwise.schedules.cpu import CpuBackend
from foldwise.schedules.tuning.records import Records, RecordsPath, processor_name

PRECISIONS = ("f32", "exact", "bf16", "f16")
MOST_THREADS = 1024


def backend_for(target: str, threads: int | None, precision: str, records: RecordsPath = None) -> Backend | None:
    """With the knobs that tuning has chosen. `None` stands for the reference interpreter."""
    backend = untuned_backend(target, threads, precision)
    return backend and backend.with_choices(Records(records).choices(backend.settings, processor_name()))


def untuned_backend(target: str, threads: int | None, precision: str) -> Backend | None:
    if precision not in PRECISIONS:
        raise ArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, but found {precision!r}")
    if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= MOST_THREADS):
        raise ArgumentError(f"threads must be a whole number from 1 to {MOST_THREADS}, but found {threads!r}")
    kind, _, model = str(target).partition(":")
    if kind == "cpu":
        return CpuBackend(model, int(threads or 0) or len(usable_cores()), precision)
    if kind == "cuda":
        from foldwise.schedules.cuda import CudaBackend  # slow to import

        return CudaBackend(model, precision)
    if target == "reference":
        return None
    known = '"cpu", "cpu:MODEL", "cuda", "cuda:sm_NN" and "reference"'
    raise UnsupportedError(f"there is no target {target!r}; the targets are {known}")
