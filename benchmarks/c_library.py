"""An exported C library: its speed beside `fw.load`'s, and its example's first answer beside ONNX Runtime's."""

import argparse
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import foldwise as fw
from benchmarks import engines
from benchmarks.__main__ import positive
from benchmarks.case import F32_TOLERANCE, BenchmarkError, Case
from benchmarks.catalogue import CASES
from benchmarks.engines import Settings
from benchmarks.page import publish
from benchmarks.page.titles import title
from benchmarks.report import Table
from benchmarks.timing import check

DEFAULT_CASES = ("resnet50_onnx", "swin_tiny", "minilm_16", "minilm_128", "whisper_encoder", "unet_3d")
_TURN_SECONDS = 0.2

# It prints the seconds and the KiB that Python and the imports took, which a C program with ONNX Runtime would not pay.
_PEER = """
import resource, sys, time
import numpy, onnxruntime
print(time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
threads, model, *inputs, output = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
names = [each.name for each in session.get_inputs()]
numpy.save(output, session.run(None, dict(zip(names, map(numpy.load, inputs))))[0])
print(time.time())
"""
# A child's peak starts at its parent's size, so the parent must be small.
_MEASURE = r"""
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
int main(int argc, char **argv) {
    struct timespec start, end;
    struct rusage usage;
    int status;
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (argc > 1 && fork() == 0) _exit(execv(argv[1], argv + 1));
    wait4(-1, &status, 0, &usage);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f %ld\n", end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec), usage.ru_maxrss);
    return status != 0;
}
"""


def _run(*command: str | Path, source: str = "") -> str:
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, input=source, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"{command[0]} failed: {done.stderr}")
    return done.stdout


@contextmanager
def _library_call(
    folder: Path, threads: int, sizes: Sequence[int], inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> Iterator[Callable[[], None]]:
    whole = ["-Wl,--whole-archive", folder / "libmodel.a", "-Wl,--no-whole-archive"]
    _run("cc", "-shared", *whole, "-lm", "-lpthread", "-o", folder / "libnet.so")
    library, model, session = ctypes.CDLL(str(folder / "libnet.so")), ctypes.c_void_p(), ctypes.c_void_p()
    arguments = [(ctypes.c_int64 * len(sizes))(*sizes)]
    arguments += [(ctypes.c_int64 * len(each))(*(array.ctypes.data for array in each)) for each in (inputs, outputs)]

    def succeed(status: int) -> None:
        if status:
            raise BenchmarkError(f"the library gave status {status}")

    succeed(library.net_load(bytes(folder / "model.weights"), ctypes.byref(model), None, ctypes.c_size_t(0)))
    succeed(library.net_session_new(model, threads, ctypes.byref(session)))
    yield lambda: succeed(library.net_run(session, *arguments))
    library.net_session_free(session)
    library.net_free(model)


def speed(case: Case, folder: Path, expected: Sequence[np.ndarray], threads: int, rounds: int) -> list[str]:
    """Both have the model's sizes open. They take turns, and each turn's first call is not counted."""
    fw.compile(case.onnx(), threads=threads).save(folder / "net.fw")
    model, inputs = fw.load(folder / "net.fw", threads=threads), case.inputs()
    found = model.signature.sizes_of(inputs)
    sizes, outputs = [found[each] for each in model.signature.symbols], list(map(np.zeros_like, expected))
    times: list[list[float]] = [[], []]
    with _library_call(folder, threads, sizes, [inputs[name] for name in model.input_names], outputs) as in_c:
        for _ in range(rounds):
            for call, so_far in zip((in_c, lambda: model.run(inputs)), times, strict=True):
                call()
                end = time.perf_counter() + _TURN_SECONDS
                while (start := time.perf_counter()) < end:
                    call()
                    so_far.append(time.perf_counter() - start)
    check("the library", outputs, expected, F32_TOLERANCE)
    check("fw.load", list(model.run(inputs).values()), expected, F32_TOLERANCE)
    least, median = ([statistic(each) for each in times] for statistic in (min, statistics.median))
    return [title(case.name), *(f"{1e3 * each:.2f}" for each in least), *(f"{b / a:.2f}" for a, b in (least, median))]


def first_answer(
    case: Case, folder: Path, expected: Sequence[np.ndarray], threads: int, rounds: int
) -> list[list[str]]:
    """The medians over fresh processes, with the files in the page cache."""
    _run("cc", folder / "main.c", folder / "libmodel.a", "-lm", "-lpthread", "-o", folder / "run")
    _run("cc", "-x", "c", "-", "-o", folder / "measure", source=_MEASURE)
    files = [folder / f"{number}.npy" for number in range(len(case.inputs()) + 1)]
    for path, array in zip(files, case.inputs().values(), strict=False):
        np.save(path, array)

    def measure(*command: str | Path) -> list[float]:
        files[-1].unlink(missing_ok=True)
        printed = _run(folder / "measure", *command, *files)
        check(str(command[0]), [np.load(files[-1])], expected[:1], F32_TOLERANCE)
        return list(map(float, printed.split()))

    results = []
    for _ in range(rounds):
        ours = measure(folder / "run", "--threads", str(threads), folder / "model.weights")
        imported, imports_kib, answered, seconds, kib = measure(sys.executable, "-c", _PEER, str(threads), case.onnx())
        results.append([ours, [seconds, kib], [answered - imported, kib - imports_kib]])
    titles = ("The example", "ONNX Runtime, in Python", "The same, less Python and its imports")
    medians = zip(titles, np.median(results, axis=0), strict=True)
    return [[name, f"{1e3 * seconds:.0f}", f"{kib / 1024:.0f}"] for name, (seconds, kib) in medians]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.c_library", description=__doc__)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, metavar="CASE", help="the first is also started")
    parser.add_argument("--threads", type=positive, default=Settings.threads)
    parser.add_argument("--rounds", type=positive, default=10)
    parser.add_argument("--render", type=Path, metavar="PAGE", help="write the tables into this page")
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}")
    speeds, starts = [], []
    for case in map(CASES.__getitem__, options.cases):
        case.fetch()
        expected = engines.onnxruntime(case, Settings(options.threads)).variants["f32"].run(case.inputs())
        with tempfile.TemporaryDirectory() as name:
            fw.export(case.onnx(), folder := Path(name), name="net", threads=options.threads)
            starts = starts or first_answer(case, folder, expected, options.threads, options.rounds)
            speeds.append(speed(case, folder, expected, options.threads, options.rounds))
    tables = {
        "library": Table(["Model", "C library, ms", "`fw.load`, ms", "Ratio", "Of the medians"], speeds),
        "first answer": Table([f"{title(options.cases[0])}, from start to exit", "ms", "Peak, MiB"], starts),
    }
    publish(tables, options.threads, options.render)


if __name__ == "__main__":
    main()
