"""A small model, and processes that meet a fault while they work on it."""

import os
import subprocess
import sys

import numpy as np

from foldwise.frontends import ggml
from tests.support import REPOSITORY

X = np.arange(-12, 12, dtype="f4").reshape(3, 8)
WEIGHTS = np.arange(40, dtype="f4").reshape(5, 8)
Y = np.maximum(X @ WEIGHTS.T, 0)

RUN_COMMAND = "import sys; from foldwise.cli import main; sys.exit(main())"
# The kernel then ends the process, with no chance to clean up, in the very write that passes `full_after`.
KILLED_WHEN_FULL = """
import resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
"""


def network(input="x", weight="w", output="y", weights=WEIGHTS):
    return {output: ggml.relu(ggml.mul_mat(ggml.constant(weights, name=weight), ggml.input(input, X.shape[::-1])))}


def start(program, *arguments, **environment):
    # With -B, a limit on the size of files cannot cut Python's own bytecode short.
    return subprocess.Popen(
        [sys.executable, "-B", "-c", program, *arguments],
        env={**os.environ, "PYTHONPATH": str(REPOSITORY), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert "Traceback" not in errors, errors
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def command(*arguments, fault="", **environment):
    """`foldwise ARGUMENTS`, in a process that first runs the code `fault`."""
    return finish(start(f"{fault}\n{RUN_COMMAND}", *arguments, **environment))


def full_after(size):
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, resource.RLIM_INFINITY))"
