"""Where jobs run: candidates compile side by side on this machine, and each station measures one at a time."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Self

from foldwise.compiler.errors import Error
from foldwise.compiler.pool import Pool
from foldwise.compiler.runtime.threads import usable_cores
from foldwise.schedules.tuning.worker import Failure, Job, Runner, Worker

_MOST_BUILDERS = 8
_LEAST_LIMIT = 0.1


class RunnerLostError(Exception):
    """A runner is gone for good, through no fault of its job."""


@dataclass(frozen=True)
class Deadlines:
    """When jobs may run, by `time.monotonic`."""

    limit: float
    """The seconds after which a job counts as hung."""
    start_by: float = math.inf
    end_by: float = math.inf


class Crew:
    def __init__(self, runners: Sequence[Runner]) -> None:
        self.runners = list(runners)
        self._threads = Pool(len(runners))

    def run(self, jobs: Sequence[Job], deadlines: Deadlines) -> Iterator[tuple[int, Any]]:
        """Each job's number and its result or `Failure`, as they finish. Jobs that miss the deadlines are left out."""
        waiting, idle = deque(range(len(jobs))), deque(self.runners)
        running: dict[Future[Any], tuple[int, Runner, float]] = {}
        while True:
            while waiting and idle and (now := time.monotonic()) < deadlines.start_by:
                number, runner = waiting.popleft(), idle.popleft()
                limit = min(deadlines.limit, max(deadlines.end_by - now, _LEAST_LIMIT))
                running[self._threads.submit(runner.call, jobs[number], limit)] = number, runner, limit
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number, runner, limit = running.pop(future)
                try:
                    result = future.result()
                except RunnerLostError as error:
                    self._retire(runner, error)
                    waiting.appendleft(number)
                    continue
                idle.append(runner)
                if not (isinstance(result, Failure) and result.outcome == "hung" and limit < deadlines.limit):
                    yield number, result

    def close(self) -> None:
        for runner in self.runners:
            runner.close()
        self._threads.shutdown()

    def _retire(self, runner: Runner, error: RunnerLostError) -> None:
        self.runners.remove(runner)
        runner.close()
        if not self.runners:
            raise Error(
                f"no machine is left to measure on: {error}", hint="finished trials are recorded, and a new run resumes"
            )


class Lab:
    """The two teams never work at once, so that compiling does not disturb a measurement."""

    def __init__(self, builders: Sequence[Runner], stations: Sequence[Runner], is_remote: bool = False) -> None:
        self.builders, self.stations = Crew(builders), Crew(stations)
        self.is_remote = is_remote

    @classmethod
    def start(cls, find_stations: Callable[[], Sequence[Runner]] | None = None) -> Self:
        stations = find_stations() if find_stations else [Worker()]
        return cls([Worker() for _ in usable_cores()[:_MOST_BUILDERS]], stations, find_stations is not None)

    @property
    def batch_size(self) -> int:
        """Enough candidates to keep both teams busy."""
        return 2 * max(len(self.builders.runners), len(self.stations.runners))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.builders.close()
        self.stations.close()
