"""On a machine with an NVIDIA GPU, run the CUDA tests, then tune Foldwise and time it beside PyTorch, all offline.

Needs the extras `cuda`, `export` and `test`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from benchmarks.__main__ import positive
from benchmarks.case import BenchmarkError, Case
from benchmarks.catalogue import GROUPS as CPU_GROUPS
from benchmarks.operations import Matmul
from foldwise import Error
from foldwise.compiler.atomic import atomic_write
from foldwise.compiler.runtime.cuda.driver import device

GROUPS: dict[str, list[Case]] = {
    "ops": [*CPU_GROUPS["ops"], Matmul("matmul_4096x4096x4096", 4096, 4096, 4096)],
    "models": CPU_GROUPS["models"],
    "unseen": CPU_GROUPS["unseen"],
}
CASES = {case.name: case for cases in GROUPS.values() for case in cases}
PRECISIONS = ("f32", "f16")


def parse_arguments() -> argparse.Namespace:
    listing = "; ".join(f"{group}: {' '.join(case.name for case in cases)}" for group, cases in GROUPS.items())
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__, epilog=listing)
    option, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    option("names", nargs="*", default=list(GROUPS), metavar="CASE|GROUP", help="what to time (default: everything)")
    option("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="for both sides (default: both)")
    option("--calls", type=positive, default=50, help="timed calls of each engine (default: %(default)s)")
    option("--eager-only", action="store_true", help="leave out torch.compile, which takes minutes for a model")
    option("--budget", type=float, default=30.0, metavar="SECONDS", help="to tune each case for; 0 tunes none")
    option("--json", type=Path, default=Path("gpu.json"), metavar="FILE", help="for every figure (default: gpu.json)")
    mode("--tests-only", action="store_true", help="time nothing")
    mode("--no-tests", action="store_true", help="only time")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in GROUPS and name not in CASES]:
        parser.error(f"there is no case or group named {', '.join(unknown)}; --help lists them")
    return arguments


def checking_commands(sanitizer: str | None) -> Iterator[tuple[str, list[str]]]:
    """Each run of the tests, with its name."""
    tests = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", "external", "-k", "cuda"]
    if sanitizer is None:
        yield "tests (compute-sanitizer was not found)", tests
        return
    # NVIDIA's bindings ask the driver for every function that they know, and each refusal would count as an error.
    options = ["--error-exitcode=1", "--report-api-errors=no", "--launch-timeout=0"]
    for tool in ("memcheck", "racecheck"):
        yield f"tests under {tool}", [sanitizer, f"--tool={tool}", *options, *tests]


def run_tests() -> list[str]:
    """The names of the runs that failed."""
    failed = []
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    for name, command in checking_commands(sanitizer):
        print(f"== {name}", file=sys.stderr)
        if subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=sys.stderr).returncode:
            failed.append(name)
    return failed


def run_benchmarks(arguments: argparse.Namespace, torch_device: str = "cuda") -> list[str]:
    """The cases that failed. One that does is reported, and the rest are still timed."""
    from benchmarks import gpu_cases, gpu_timing

    gpu_timing.make_pytorch_fair()
    peers = ["eager"] if arguments.eager_only else gpu_timing.PEERS
    timings, failed = [], []
    for case in dict.fromkeys(case for name in arguments.names for case in GROUPS.get(name) or [CASES[name]]):
        print(f"== {case.name}", file=sys.stderr)
        try:
            with tempfile.TemporaryDirectory() as scratch:
                pair = gpu_cases.pair_of(case, Path(scratch))
                for precision in arguments.precisions:
                    timing = gpu_timing.measure(
                        case.name, pair, precision, arguments.calls, peers, torch_device, arguments.budget
                    )
                    timings.append(timing)
        except Exception:  # PyTorch's exporter and compiler raise many kinds
            traceback.print_exc()
            failed.append(case.name)
    if timings:
        print(gpu_timing.report(timings))
    record = {"gpu": device().name, "results": list(map(asdict, timings)), "failed": failed}
    with atomic_write(arguments.json) as file:
        file.write(json.dumps(record, indent=2).encode())
    return failed


def require_pytorch() -> None:
    if not find_spec("torch"):
        raise BenchmarkError("cannot find torch; run `pip install -e '.[export]'`, or pass --tests-only")
    import torch

    if not torch.cuda.is_available():
        raise BenchmarkError(f"PyTorch {torch.__version__} cannot use this GPU; install a build of it for CUDA 13")


def main() -> None:
    arguments = parse_arguments()
    print(f"== {device().name}", file=sys.stderr)  # with no GPU this stops the tests from passing on the emulator
    if not arguments.tests_only:
        require_pytorch()
    failed = [] if arguments.no_tests else run_tests()
    failed += [] if arguments.tests_only else run_benchmarks(arguments)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, Error) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
