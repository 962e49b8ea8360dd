"""Calls and forks, while other threads compile or update state."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler.runtime.executor import Interpreter
from foldwise.compiler.runtime.variants import Variants
from foldwise.frontends import onnx
from foldwise.frontends.onnx import template
from tests.onnx.support import parse
from tests.robustness.support import finish, start

# Each value of `axes` needs a graph of its own.
UNSQUEEZE = parse("g (float[n] x, int64[1] axes) => (y) { y = Unsqueeze(x, axes) }")
PATIENCE = 60

PRELUDE = """
import faulthandler, os, signal, sys, threading, numpy as np, foldwise as fw
from foldwise.compiler import ops
faulthandler.dump_traceback_later(200, exit=True)  # ends a hang

def in_a_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1]

def in_a_thread(work):
    (thread := threading.Thread(target=work)).start()
    return thread

def when_a_fork_begins():
    os.register_at_fork(before=(event := threading.Event()).set)
    return event

def multiplies(size):
    y = ops.matmul(ops.input("x", (3, size)), ops.constant(np.ones((size, 5), "f4")))
    return (fw.compile(fw.Graph({"y": y}))(np.ones((3, size))) == size).all()
"""


def outcome(program, **environment):
    done = finish(start(PRELUDE + program, **environment))
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("stage", ["import", "build"])
def test_a_known_call_does_not_wait_for_a_new_one(stage, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()

    def paused(function):
        def call(*arguments):
            has_begun.set()
            assert may_end.wait(PATIENCE)
            return function(*arguments)

        return call

    steps = {"build": Interpreter}
    model = fw.Model(onnx.load(UNSQUEEZE), lambda graph: steps["build"](graph))
    model([1], [0])
    if stage == "import":
        monkeypatch.setattr(template, "import_model", paused(template.import_model))
    else:
        steps["build"] = paused(Interpreter)
    with ThreadPoolExecutor(1) as pool:
        new = pool.submit(model, [1, 2], [1])
        assert has_begun.wait(PATIENCE)
        assert model([3], [0]).tolist() == [[3]]
        may_end.set()
        assert new.result().tolist() == [[1], [2]]


def test_threads_that_meet_one_new_call_compile_it_once(monkeypatch):
    source, built, missed = onnx.load(UNSQUEEZE), [], threading.Barrier(4, timeout=PATIENCE)
    model, compile = fw.Model(source, lambda graph: built.append(graph) or Interpreter(graph)), Variants._compile
    monkeypatch.setattr(Variants, "_compile", lambda *arguments: (missed.wait(), compile(*arguments))[1])
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(model, np.eye(4), [[0]] * 4)), np.eye(4)[:, None])
    assert len(built) == 1


def test_the_child_compiles_though_a_thread_was_importing_the_compiler(tmp_path):
    program = """
fw.compile
is_importing, forking = threading.Event(), when_a_fork_begins()
def pause(event, arguments):
    if event == "import" and arguments[0] == "tvm.runtime" and not is_importing.is_set():
        is_importing.set()
        forking.wait()
sys.addaudithook(pause)
thread = in_a_thread(lambda: print(multiplies(7), flush=True))
is_importing.wait()
status = in_a_child(lambda: multiplies(9))
thread.join()
print(status, multiplies(11))
"""
    assert outcome(program, FOLDWISE_CACHE=str(tmp_path)) == ["True", "0", "True"]


def test_forks_among_threads_that_never_stop_compiling(tmp_path):
    program = """
import itertools, onnx.parser
from foldwise.frontends.onnx import load
text = '<ir_version: 10, opset_import: ["": 18]> g (float[n] x) => (y) { y = Neg(x) }'
model, sizes, stop = fw.compile(load(onnx.parser.parse_model(text))), itertools.count(2), threading.Event()
negates = lambda size: (model(np.ones(size)) == -1).all()
def repeat(check):
    while not stop.is_set():
        assert check(next(sizes))
threads = [in_a_thread(lambda check=check: repeat(check)) for check in (negates, multiplies)]
print(*(in_a_child(lambda: negates(1) and negates(900 + n) and multiplies(900 + n)) for n in range(4)))
stop.set()
for thread in threads:
    thread.join()
"""
    assert outcome(program, FOLDWISE_CACHE=str(tmp_path)) == ["0"] * 4


def test_the_child_never_sees_half_of_a_call():
    program = """
from foldwise.compiler.runtime.executor import Interpreter
is_halfway, forking = threading.Event(), when_a_fork_begins()
class Halting(Interpreter):
    def run(self, inputs, states):
        states[0] += 1
        is_halfway.set()
        forking.wait()
        multiplies(7)  # a compile inside a call must not wait for the fork that waits for the call
        states[1] += 1
        return [states[0] + states[1]]
a, b = ops.state("a", (1,)), ops.state("b", (1,))
model = fw.Model(fw.Graph({"y": ops.add(a, b)}), Halting)
in_a_thread(model)
is_halfway.wait()
print(in_a_child(lambda: model.state["a"] == model.state["b"] == 1 and model() == 4))
"""
    assert outcome(program) == ["0"]


def test_calls_go_on_while_a_fork_waits_for_a_compile():
    program = """
from foldwise.compiler import forks
count = ops.state("count", (1,))
model = fw.compile(fw.Graph({"y": count}, updates={count: ops.add(count, 1)}))
is_compiling, has_called = threading.Event(), threading.Event()
def compile():
    with forks.delayed():
        is_compiling.set()
        has_called.wait()
def call():
    while not forks._gate._forking:
        os.sched_yield()
    model()
    has_called.set()
in_a_thread(compile), in_a_thread(call)
is_compiling.wait()
print(in_a_child(lambda: model() == 1))
"""
    assert outcome(program) == ["0"]


def test_a_thread_may_fork_in_its_own_compile():
    program = """
from foldwise.compiler import forks
with forks.delayed():
    print(in_a_child(lambda: multiplies(7)))
print(in_a_child(lambda: multiplies(7)))
"""
    assert outcome(program) == ["0", "0"]
