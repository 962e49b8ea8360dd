"""Runs all of ONNX's node tests. Each runs in a worker process, so that a crash or a hang is counted like a miss.

python -m tests.onnx.conformance --target cpu [--jobs 2] [--match REGEX]
"""

import argparse
import faulthandler
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import cache

import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import foldwise as fw
from foldwise import onnx_backend
from tests.onnx.unsupported import NOISY_EXPECTATIONS, RANDOM, refusal_for

HANG_SECONDS = 120


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):  # some cases divide by zero on purpose
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def check(case, target):
    """Raises `fw.Error` for a refusal, and `AssertionError` for an answer outside ONNX's own tolerance."""
    prepared = onnx_backend.prepare(case.model, target=target)
    for inputs, outputs in case.data_sets:
        atol = 1 if RANDOM.match(case.name) else case.atol
        Runner.assert_similar_outputs(_arrays(outputs), prepared.run(_arrays(inputs)), case.rtol, atol)


def _arrays(values):
    return [onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values]


def outcome(case, target):
    """The verdict, and why. A refusal that is not listed fails, and so does a pass that is."""
    listed = refusal_for(case.name)
    try:
        check(_with_exact_expectation(case) if case.name in NOISY_EXPECTATIONS else case, target)
    except fw.UnsupportedError as error:
        if listed and re.search(listed.message, str(error)):
            return "refused", listed.reason
        return "FAILED", f"a refusal that is not listed: {error}"
    except Exception:
        return "FAILED", traceback.format_exc(limit=-3)
    if listed:
        return "FAILED", f"passes, but is listed under {listed.reason!r}"
    if RANDOM.match(case.name):
        return "random", ""
    return "corrected" if case.name in NOISY_EXPECTATIONS else "passed", ""


def _with_exact_expectation(case):
    exact = NOISY_EXPECTATIONS[case.name]
    return replace(case, data_sets=[(inputs, [exact(inputs[0])]) for inputs, _ in case.data_sets])


def _guarded_outcome(case, target):
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    return outcome(case, target)


def _run_in_worker(cases, target):
    """The outcome of each case. A worker that dies is replaced."""
    outcomes = []
    while len(outcomes) < len(cases):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            is_alive = True
            while is_alive and len(outcomes) < len(cases):
                case = cases[len(outcomes)]
                try:
                    verdict, why = worker.submit(_guarded_outcome, case, target).result()
                except BrokenProcessPool:
                    verdict, why, is_alive = "FAILED", "the process crashed or hung", False
                if verdict == "FAILED":
                    print(f"FAILED {case.name}: {why}", flush=True)
                outcomes.append((verdict, why))
    return outcomes


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="how many worker processes")
    parser.add_argument("--match", default="", help="run only the cases whose names match this regular expression")
    options = parser.parse_args(arguments)

    cases = [case for case in node_cases() if re.search(options.match, case.name)]
    with ThreadPoolExecutor(options.jobs) as pool:
        shares = [
            pool.submit(_run_in_worker, cases[job :: options.jobs], options.target) for job in range(options.jobs)
        ]
    outcomes = [each for share in shares for each in share.result()]
    for reason, count in Counter(why for verdict, why in outcomes if verdict == "refused").most_common():
        print(f"{count:5} refused: {reason}")
    totals = Counter(verdict for verdict, _ in outcomes)
    print(
        f"of {len(cases)} cases, {totals['passed']} passed, {totals['refused']} were refused, "
        f"{totals['corrected']} match the exact result but not ONNX's, {totals['random']} are random, "
        f"and {totals['FAILED']} failed"
    )
    return int(totals["FAILED"] > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main())
