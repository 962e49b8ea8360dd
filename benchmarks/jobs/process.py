"""Does one job with one engine, as a user's program would: `JOB ENGINE MODEL THREADS SEED RESULT.npz`."""

import re
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import engines
from benchmarks.jobs.catalogue import JOBS, Run

_SAMPLED = 4096  # elements of each answer, since keeping all would count as the engine's memory


def load(job: str, engine: str, path: Path, threads: int) -> Run:
    if engine == "foldwise":
        import foldwise as fw

        model = (fw.load if path.suffix == ".fw" else fw.compile)(path, threads=threads)
        return lambda inputs: list(model.run(inputs).values())
    if engine == "pytorch":
        import torch

        from benchmarks.export import seeded

        module = torch.no_grad(seeded(JOBS[job].model.export).forward)
        return lambda inputs: [module(*map(torch.from_numpy, inputs.values())).numpy()]
    return engines.PEER_LOADERS[engine](path, engines.Settings(threads)).variants["f32"].run


def main(job: str, engine: str, model: str, threads: str, seed: str, result: str) -> None:
    run, clock, samples = load(job, engine, Path(model), int(threads)), [], []
    for answer in JOBS[job].requests(run, np.random.default_rng(int(seed))):
        clock.append(time.time())
        samples.append(answer.ravel()[:: answer.size // _SAMPLED | 1].copy())
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    np.savez(result, clock=clock, peak_kib=int(peak[1]), samples=np.concatenate(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
