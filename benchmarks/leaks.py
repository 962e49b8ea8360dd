"""Resident memory over many calls of one model, and over many compiles of models that are then dropped.

Run it as `python -m benchmarks.leaks`. It needs Linux.
"""

import gc
import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

import foldwise as fw
from foldwise.frontends import ggml

_READINGS = 5
_ROWS = 64


def network(width: int) -> ggml.Tensor:
    """Each width has kernels of its own."""
    weights = ggml.constant(np.ones((width, 256), np.float32))
    return ggml.soft_max(ggml.relu(ggml.mul_mat(weights, ggml.input("x", (256, _ROWS)))))


def report(title: str, count: int, step: Callable[[int], object]) -> None:
    """Growth is counted from the end of the first share of the steps, which imports and warms up."""
    share, readings = count // _READINGS, []
    for first in range(0, share * _READINGS, share):
        for number in range(first, first + share):
            step(number)
        readings.append(_usage())
    resident, mappings, objects = (np.subtract(readings[-1], readings[0]) / (share * (_READINGS - 1))).tolist()
    print(f"{count} {title}: {', '.join(f'{reading[0] / 2**20:.1f}' for reading in readings)} MiB resident")
    print(f"  each adds {resident:.0f} bytes, {mappings:.2f} mappings and {objects:.2f} Python allocations", flush=True)


def _usage() -> tuple[int, int, int]:
    gc.collect()
    [kibibytes] = re.findall(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes), Path("/proc/self/maps").read_bytes().count(b"\n"), sys.getallocatedblocks()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--compiles", type=int, default=200)
    options = parser.parse_args()
    if min(options.calls, options.compiles) < _READINGS:
        parser.error(f"each count must be at least {_READINGS}")
    x = np.ones((_ROWS, 256), np.float32)

    def compile_and_call(number: int) -> None:
        fw.compile(network(16 + number))(x)

    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, FOLDWISE_CACHE=cache):
        model = fw.compile(network(15))
        report("calls", options.calls, lambda _: model(x))
        report("compiles", options.compiles, compile_and_call)
        # These generate no code, so what they add comes from loading it.
        report("compiles from the cache", options.compiles, compile_and_call)


if __name__ == "__main__":
    main()
