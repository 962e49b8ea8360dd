"""What open sizes cost: each model of `benchmarks.jobs`, beside itself compiled for just the sizes of one request."""

import argparse
import itertools
import time
from collections.abc import Iterator

import numpy as np

import foldwise as fw
from benchmarks import host
from benchmarks.__main__ import positive
from benchmarks.case import F32_TOLERANCE, Arrays
from benchmarks.comparison import geometric_mean
from benchmarks.engines import Settings
from benchmarks.jobs.catalogue import FLOAT_JOBS, JOBS, Job
from benchmarks.report import Table
from benchmarks.timing import check
from foldwise.options.sources import resolve_graph


def requests_of(job: Job, model: fw.Model, count: int) -> list[Arrays]:
    seen: list[Arrays] = []

    def run(inputs: Arrays) -> list[np.ndarray]:
        seen.append(inputs)
        return list(model.run(inputs).values())

    list(itertools.islice(job.requests(run, np.random.default_rng(0)), count))
    return seen


def measure(name: str, options: argparse.Namespace) -> Iterator[tuple[str, float, float]]:
    """The sizes of a request, and the fastest of its interleaved calls with them open and with them fixed."""
    job = JOBS[name]
    job.model.fetch()
    model = fw.compile(job.model.onnx(), threads=options.threads)
    signature = model.signature
    for inputs in requests_of(job, model, options.requests):
        dims = {symbol.name: size for symbol, size in signature.sizes_of(inputs).items()}
        fixed = fw.compile(resolve_graph(job.model.onnx()), threads=options.threads, dims=dims)
        check(name, list(model.run(inputs).values())[:1], list(fixed.run(inputs).values())[:1], F32_TOLERANCE)
        times: list[list[float]] = [[], []]
        for _ in range(options.calls):
            for each, so_far in zip((model, fixed), times, strict=True):
                start = time.perf_counter()
                each.run(inputs)
                so_far.append(time.perf_counter() - start)
        yield f"{name}: {', '.join(f'{key}={size}' for key, size in dims.items())}", *map(min, times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.open_sizes", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(FLOAT_JOBS), metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--threads", type=positive, default=Settings.threads)
    parser.add_argument("--requests", type=positive, default=2, help="the first so many of each job")
    parser.add_argument("--calls", type=positive, default=15)
    options = parser.parse_args()
    results = [result for name in options.jobs for result in measure(name, options)]
    rows = [[title, f"{1e3 * open:.1f}", f"{1e3 * fixed:.1f}", f"{open / fixed:.2f}"] for title, open, fixed in results]
    rows.append(["Geometric mean", "", "", f"{geometric_mean([open / fixed for _, open, fixed in results]):.2f}"])
    print(f"{host.cpu()}, {options.threads} threads.\n\n{Table(['Request', 'Open, ms', 'Fixed, ms', 'Ratio'], rows)}")


if __name__ == "__main__":
    main()
