"""Feeds a reader mutated files. Only `foldwise.Error` may come out, with no crash, hang or huge allocation."""

import argparse
import itertools
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.differential.sandbox import Failure, Sandbox
from tests.fuzzing.readers import READERS, try_seed


def fuzz(name, seeds, failures):
    """Counts each outcome. The first file of each kind of failure is kept in the folder `failures`."""
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder, Sandbox(cpu_seconds=15, spare_bytes=2**31) as sandbox:
        for seed in seeds:
            try:
                outcomes["accepted" if sandbox.call(try_seed, name, Path(folder), seed) else "refused"] += 1
            except Failure as failure:
                outcomes[failure.kind] += 1
                if outcomes[failure.kind] == 1:
                    print(f"seed {seed}: {failure}", flush=True)
                    failures.mkdir(parents=True, exist_ok=True)
                    for case in Path(folder).iterdir():
                        shutil.copy(case, failures / f"seed{seed}{case.suffix}")
    return outcomes


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--failures", type=Path, default=Path("build/fuzzing"), help="the folder for them")
    options = parser.parse_args()
    end = time.monotonic() + options.seconds
    seeds = itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(options.first_seed))
    outcomes = fuzz(options.reader, seeds, options.failures)
    print(f"{outcomes.total()} files:", ", ".join(f"{count} {kind}" for kind, count in outcomes.most_common()))
    return bool(outcomes.keys() - {"accepted", "refused"})


if __name__ == "__main__":
    sys.exit(main())
