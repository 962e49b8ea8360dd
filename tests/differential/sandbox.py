"""Calls functions in a child process, so that a crash, a hang or a huge allocation is only a failure."""

import faulthandler
import multiprocessing
import os
import resource
import signal
import traceback
from pathlib import Path

_SECONDS_OF_WAITING = 600  # for a hang that uses no processor


class Failure(Exception):
    """`kind` stays the same while a failing case is made smaller."""

    def __init__(self, kind, detail=""):
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    def __str__(self):
        return f"{self.kind}\n{self.detail}".strip()


class Sandbox:
    """The caps hold for each call. Time is the processor's, so a busy machine fails nothing."""

    def __init__(self, cpu_seconds=60, spare_bytes=None):
        self._caps, self._child = (cpu_seconds, spare_bytes), None

    def call(self, function, *arguments):
        """What `function` returns, or else a `Failure`. A child that has died is replaced at the next call."""
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other_end = context.Pipe()
            self._child = context.Process(target=_serve, args=(other_end, *self._caps), daemon=True)
            self._child.start()
            other_end.close()
        self._pipe.send((function, arguments))
        if not self._pipe.poll(_SECONDS_OF_WAITING):
            os.kill(self._child.pid, signal.SIGUSR1)
            self._child.join(1)
            self.close()
            raise Failure("hang")
        try:
            result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._child.join()
            code = self._child.exitcode
            self.close()
            raise Failure("hang" if code == -signal.SIGPROF else f"crash with exit code {code}") from None
        if isinstance(result, Failure):
            raise result
        return result

    def close(self):
        if self._child:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def _serve(pipe, cpu_seconds, spare_bytes):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.register(signal.SIGUSR1)  # shows where each thread is waiting
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        if spare_bytes:
            _cap_memory(spare_bytes)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            result = function(*arguments)
        except Failure as failure:
            result = failure
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            result = Failure(f"{type(error).__name__} in {place.name}", traceback.format_exc(-6)[-3000:])
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(result)


def _cap_memory(spare_bytes):
    """Only Linux both tells what is in use and enforces the cap."""
    if (statistics := Path("/proc/self/statm")).exists():
        used = int(statistics.read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]))
