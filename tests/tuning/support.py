"""A back end whose knobs, times and faults are scripted, so that tests can know what the tuner should find."""

import os
import pickle
import resource
import time
from dataclasses import dataclass, field, replace

from foldwise.compiler import ops
from foldwise.compiler.ir import Graph
from foldwise.compiler.kernels.expressions import call
from foldwise.compiler.runtime.cpu import CpuExecutor
from foldwise.driver.tuning import tune_graph
from foldwise.schedules.cpu import CpuBackend
from foldwise.schedules.plan import Plan
from foldwise.schedules.tuning import measuring
from foldwise.schedules.tuning.lab import Lab
from foldwise.schedules.tuning.records import Records, processor_name
from foldwise.schedules.tuning.tuner import Budget
from foldwise.schedules.tuning.worker import attempt
from tests.support import random

OPTIONS = {"a": "12", "b": "123", "c": "12"}
"""The knob "shape" is a letter, and the options of the knob "size" depend on it. The knob "idle" changes nothing."""


@dataclass
class Script:
    """Its keys are schedules, as in "b2", perhaps with a kernel's size, as in "b2/40". The default is "a1"."""

    alone: dict[str, float] = field(default_factory=dict)
    """Milliseconds, if not 1."""
    in_model: dict[str, float] = field(default_factory=dict)
    """Milliseconds, if not as alone."""
    faults: dict[str, str] = field(default_factory=dict)
    pause: float = 0.0
    """Real seconds that loading a candidate takes."""


class ScriptedBackend(CpuBackend):
    def __init__(self, script):
        super().__init__("", 1, "f32")
        self.script = script

    def __str__(self):
        return f"{super().__str__()} scripted"

    def generate(self, kernel, symbol, knobs):
        plan = Plan(kernel, symbol, knobs)
        shape = plan.knob("shape", OPTIONS)
        name = shape + plan.knob("size", OPTIONS[shape])
        plan.knob("idle", [0, 1])
        fault = self.script.faults.get(name)
        if fault == "refuses":
            raise ValueError("no such schedule")
        if fault == "wrong":
            compiled = super().generate(replace(kernel, value=call("abs", kernel.value)), symbol, {})
        elif knobs:
            compiled = self.compile(kernel, {})
        else:
            compiled = super().generate(kernel, symbol, {})
        if fault == "writes nothing":
            compiled = replace(compiled, phases=())
        workspaces = compiled.workspaces | {name: 0}  # so that it counts as other code
        if name != "a1":
            workspaces.pop("a1", None)
        space = plan.compiled(b"").space
        return replace(compiled, schedule=f"{name}/{kernel.loop.extent}", space=space, workspaces=workspaces)

    outline = generate

    def load(self, executable):
        return ScriptedExecutor(executable, self.script)


class ScriptedExecutor(CpuExecutor):
    def __init__(self, executable, script):
        super().__init__(executable)
        self.script = script
        time.sleep(script.pause)

    def run(self, inputs, states):
        match self.script.faults.get(self.kernels[0].schedule[:2]):
            case "crashes":
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.abort()
            case "hangs":
                time.sleep(3600)
        return super().run(inputs, states)

    def time_kernels(self, inputs, states):
        times = self.script.alone | ({} if states else self.script.in_model)
        return [times.get(each.schedule, times.get(each.schedule[:2], 1)) / 1e3 for each in self.kernels]


class InProcess:
    """A runner that spares a test the seconds that a worker takes to start."""

    def call(self, job, limit):
        return attempt(pickle.loads(pickle.dumps(job)))

    def close(self):
        pass


def products(*widths):
    """A kernel of `4 * width` elements for each width."""
    inputs = [ops.input(f"x{number}", (4, 6)) for number in range(len(widths))]
    weights = [ops.constant(random(6, width, seed=number)) for number, width in enumerate(widths)]
    return Graph({f"y{number}": ops.matmul(x, w) for number, (x, w) in enumerate(zip(inputs, weights, strict=True))})


def tune(script, path, graph=None, *, builders=None, stations=None, backend=None, budget=None, **options):
    """By default the budget is ample, and the run ends when it has seen every candidate."""
    records, backend = Records(path), backend or ScriptedBackend(script)
    records.append([])
    measuring._rig.cache_clear()  # as a new worker's would be
    backend = backend.with_choices(records.choices(backend.settings, processor_name()))
    budget = budget or Budget(time.monotonic(), 1000)
    with Lab(builders or [InProcess()], stations or [InProcess()]) as lab:
        return tune_graph(graph or products(10), backend, lab, records, budget, progress=False, **options)


def recorded(path):
    return Records(path).read(ScriptedBackend(Script()).settings)


def chosen(path):
    """The schedules that `compile` would now take."""
    choices = Records(path).choices(ScriptedBackend(Script()).settings, processor_name())
    return sorted(map(_schedule, choices.values()))


def outcomes(path):
    """Of each schedule's first trial."""
    trials = [each for each in reversed(recorded(path)) if each.outcome not in ("chosen", "duplicate")]
    return {_schedule(each.knobs): each.outcome for each in trials}


def _schedule(knobs):
    shape, size = knobs.get("shape", "a"), knobs.get("size", "1")
    return shape + (size if size in OPTIONS[shape] else "1")


def wait_for_trials(path, count, is_running=lambda: True):
    end = time.monotonic() + 300
    while not (path.exists() and path.read_bytes().count(b"\n") >= count):
        assert is_running() and time.monotonic() < end
        time.sleep(0.02)
