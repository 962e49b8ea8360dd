"""The FMA peak of Foldwise's instruction set: an engine that ignores its case, and runs a loop of nothing but FMAs."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.case import Arrays, BenchmarkError, Case, Variant
from benchmarks.engines import Facts, Loaded, Settings

STEPS = 2**22
"""About 10 ms, beside which starting a thread costs little. Every count up to it is exact in f32."""

# Each sum depends only on itself, and there are enough of them to fill the pipelines.
_SOURCE = """
#include <pthread.h>

typedef float vector __attribute__((vector_size(4 * LANES)));
static volatile float one = 1;

static void *count(void *total) {
    vector gain = (vector){0} + one, step = (vector){0} + one, sums[SUMS];
    for (int i = 0; i < SUMS; i++) sums[i] = step * (float)i;
    for (int n = 0; n < STEPS; n++)
        _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * gain + step;
    for (int i = 0; i < SUMS; i++)
        for (int lane = 0; lane < LANES; lane++) *(double *)total += sums[i][lane] - i;
    return 0;
}

double multiply_adds(void) {
    pthread_t threads[THREADS];
    double totals[THREADS] = {0};
    int started = 1;
    while (started < THREADS && !pthread_create(&threads[started], 0, count, &totals[started])) started++;
    count(&totals[0]);
    for (int i = 1; i < started; i++) {
        pthread_join(threads[i], 0);
        totals[0] += totals[i];
    }
    return totals[0];
}
"""


def fma_loop(case: Case, settings: Settings) -> Loaded:
    from foldwise.schedules.cpu.machine import instruction_set

    isa = instruction_set(settings.target.partition(":")[2])
    sums = isa.registers * 3 // 4
    sizes = {"LANES": isa.lanes, "SUMS": sums, "STEPS": STEPS, "THREADS": settings.threads}
    flags = [f"-D{name}={size}" for name, size in sizes.items()]
    if isa.architecture == "x86_64":
        flags.append(f"-march={isa.llvm_cpu}")
    multiply_adds = _compiled(flags).multiply_adds
    multiply_adds.restype = ctypes.c_double
    needed = isa.lanes * sums * STEPS * settings.threads

    def run(_: Arrays) -> list[np.ndarray]:
        if (counted := multiply_adds()) != needed:
            raise BenchmarkError(f"the FMA loop counted {counted:.0f} multiply-adds, but {needed} are right")
        return []

    return Loaded(Facts(isa.name, flops=2 * needed), {"f32": Variant(run)})


def _compiled(flags: list[str]) -> ctypes.CDLL:
    if not shutil.which("cc"):
        raise BenchmarkError("the FMA loop needs a C compiler, but there is no `cc` on the PATH")
    with TemporaryDirectory() as folder:
        library = Path(folder) / "peak.so"
        command = ["cc", "-O3", "-ffp-contract=fast", "-shared", "-fPIC", "-pthread", *flags, "-xc", "-", "-o", library]
        done = subprocess.run(command, input=_SOURCE, capture_output=True, text=True)
        if done.returncode:
            raise BenchmarkError(f"cannot compile the FMA loop:\n{done.stderr}")
        return ctypes.CDLL(str(library))
