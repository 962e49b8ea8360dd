"""A whole run for the CUDA target, in worker processes that each start the emulator if there is no GPU."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import Graph
from foldwise.compiler.kernels.expressions import call
from foldwise.schedules.cuda import CudaBackend
from foldwise.schedules.tuning.records import Records
from foldwise.schedules.tuning.tuner import Budget
from foldwise.schedules.tuning.worker import Worker
from tests.cuda.emulator import gpu_or_emulator
from tests.support import nmse, random
from tests.tuning.support import products, tune


@cache
def keep_gpu():
    stack = ExitStack()
    stack.enter_context(gpu_or_emulator())
    return stack


class Backend(CudaBackend):
    """Its code is wrong when the knobs set `planted`, a knob and an option."""

    planted = None

    def generate(self, kernel, symbol, knobs):
        if self.planted in knobs.items():
            kernel = replace(kernel, value=call("abs", kernel.value))
        return super().generate(kernel, symbol, knobs)

    def load(self, executable):
        keep_gpu()
        return super().load(executable)


def run(graph, path, backend):
    tune(None, path, graph, backend=backend, stations=[Worker()], budget=Budget(time.monotonic(), 600, patience=120))
    return [each for each in Records(path).read(backend.settings) if each.outcome not in ("chosen", "duplicate")]


def test_every_candidate_is_checked(path, cuda_with_arena):
    graph, backend = Graph({"y": ops.neg(ops.input("x", (5, 3)))}), Backend("", "f32")
    backend.planted = ("threads0", "64")
    trials = run(graph, path, backend)
    assert {"timed", "wrong"} == {trial.outcome for trial in trials}
    assert all((trial.outcome == "wrong") == (backend.planted in trial.knobs.items()) for trial in trials)


@pytest.mark.external
def test_every_candidate_for_a_product_is_right(path, cuda_with_arena):
    graph, x = products(40), random(4, 6)
    assert {trial.outcome for trial in run(graph, path, Backend("", "f32"))} == {"timed"}
    assert nmse(fw.compile(graph, "cuda", records=path)(x), fw.compile(graph, "reference")(x)) < 1e-12
