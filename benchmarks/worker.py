"""An engine in a process of its own, which is frozen except while it answers.

After a call, every engine's threads spin for a while in wait of the next. On a shared core that would slow whichever
engine is timed next, so at most one worker runs at any moment.
"""

import multiprocessing
import os
import re
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.case import BenchmarkError, Case
from benchmarks.engines import Engine, Facts, Settings


class Runner:
    """The worker's side: a loaded case, and the questions that can be asked of it."""

    def __init__(self, engine: Engine, case: Case, settings: Settings) -> None:
        self.loaded, self.inputs = engine(case, settings), case.inputs()
        self.kept: dict[str, list[np.ndarray]] = {}

    def facts(self) -> Facts:
        return self.loaded.facts

    def tolerances(self) -> dict[str, float]:
        return {name: variant.tolerance for name, variant in self.loaded.variants.items()}

    def outputs(self, variant: str) -> list[np.ndarray]:
        return self.loaded.variants[variant].run(self.inputs)

    def one_call(self, variant: str) -> float:
        """Its seconds. Its outputs are kept, so that checking them takes no further call."""
        self.kept.pop(variant, None)
        start = time.perf_counter()
        self.kept[variant] = self.outputs(variant)
        return time.perf_counter() - start

    def kept_outputs(self, variant: str) -> list[np.ndarray]:
        return self.kept[variant]

    def seconds(self, variant: str, budget: float) -> list[float]:
        """The time of each call that starts within `budget` seconds, and of one at least."""
        run, inputs = self.loaded.variants[variant].run, self.inputs
        run(inputs)  # wakes the threads, and refills the caches
        times: list[float] = []
        deadline = time.perf_counter() + budget
        while not times or time.perf_counter() < deadline:
            start = time.perf_counter()
            run(inputs)
            times.append(time.perf_counter() - start)
        return times

    def peak_bytes(self, variant: str) -> int:
        """Of the whole process's resident memory, after the first calls. Needs Linux."""
        for _ in range(2):  # ONNX Runtime plans its memory in the first, and follows the plan from the second
            self.outputs(variant)
        [kibibytes] = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return 1024 * int(kibibytes)


def _serve(pipe: Connection, engine: Engine, case: Case, settings: Settings) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"  # `Case.fetch` has run
    try:
        runner = Runner(engine, case, settings)
        while True:
            question, arguments = pipe.recv()
            pipe.send(question(runner, *arguments))
    except Exception:
        pipe.send(BenchmarkError(traceback.format_exc()))
        pipe.poll(None)  # the parent ends this process


class Worker:
    """The parent's side. Entering it starts the process, and returns when the case is loaded."""

    def __init__(self, engine: Engine, case: Case, settings: Settings) -> None:
        self.label = f"{engine.__name__} on {case.name}"
        context = multiprocessing.get_context("spawn")
        self._pipe, self._far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(self._far_end, engine, case, settings))

    def __enter__(self) -> Self:
        self.start()
        try:
            self.await_loading()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.join()
        self._pipe.close()

    def start(self) -> None:
        self.process.start()
        self._far_end.close()

    def await_loading(self) -> None:
        self.facts: Facts = self.ask(Runner.facts)

    def ask(self, question: Callable[..., Any], *arguments: Any) -> Any:
        """Thaw the process, call a method of `Runner` in it, and freeze it again."""
        os.kill(self.process.pid, signal.SIGCONT)
        try:
            self._pipe.send((question, arguments))
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise BenchmarkError(f"{self.label} died with exit code {self.process.exitcode}") from None
        if isinstance(answer, BenchmarkError):
            raise BenchmarkError(f"{self.label} failed:\n{answer}")
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        return answer


@contextmanager
def loaded_together(workers: Sequence[Worker]) -> Iterator[None]:
    """Enter several workers, which load at the same time. Their `compile_seconds` then mean nothing."""
    with ExitStack() as stack:
        for worker in workers:
            worker.start()
            stack.push(worker)
        for worker in workers:
            worker.await_loading()
        yield
