"""Runs the web-platform-tests vectors for WebNN, which are kept beside the checkout.

python -m tests.webnn.conformance --target cpu [--shard 1/4] [--operator conv2d]
"""

import argparse
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import foldwise as fw
from foldwise.frontends import webnn

# The cases that do not pass, by their name or by a tag that the data gives them.
KNOWN_MISSES = {
    "int4": "int4 and uint4 are not types of the specification",
    "groups-do-not-divide": "1 input channel in 3 groups is refused: the specification defines no result for it",
    "batchNormalization options.axis=0 + gelu": "an expected value is 34 ULP from the exact one, and 24 is allowed",
}


@dataclass(frozen=True)
class Case:
    operator: str
    data: dict

    @property
    def name(self):
        return f"{self.operator}: {self.data['name']}"

    @property
    def known_miss(self):
        keys = [self.data["name"], *self.data["tags"]]
        return next((KNOWN_MISSES[key] for key in keys if key in KNOWN_MISSES), None)


def load(folder):
    return [Case(path.stem, case) for path in sorted(folder.glob("*.json")) for case in _cases(path)]


def _cases(path):
    return json.loads(path.read_text(encoding="utf-8"))["cases"]


def snake_case(name):
    return re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", name.replace("NaN", "Nan")).lower()


def call(builder, operator, operands):
    def resolve(value):
        if isinstance(value, list):
            return [resolve(item) for item in value]
        return operands.get(value, value) if isinstance(value, str) else value

    arguments = {name: value for argument in operator["arguments"] for name, value in argument.items()}
    arguments |= arguments.pop("options", {})
    method = getattr(builder, snake_case(operator["name"]))
    result = method(**{snake_case(name): resolve(value) for name, value in arguments.items()})
    return result if isinstance(result, list) else [result]


def array_of(tensor):
    shape, dtype = tensor["descriptor"]["shape"], tensor["descriptor"]["dataType"]
    with np.errstate(over="ignore"):
        values = np.array(tensor["data"], dtype)
    return np.full(shape, values[0]) if values.size == 1 else values.reshape(shape)


def distance(got, want, metric):
    """The greatest difference between two arrays of one type and shape."""
    differs = (got != want) & ~((got != got) & (want != want))
    got, want = got[differs], want[differs]
    if got.dtype.kind != "f":
        return max((abs(int(a) - int(b)) for a, b in zip(got, want, strict=True)), default=0)
    if np.isnan(got).any() or np.isnan(want).any():
        return np.inf
    measure = _ordinal if metric == "ULP" else np.float64
    return np.abs(measure(got) - measure(want)).max(initial=0)


def _ordinal(values):
    bits = np.abs(values).view(f"u{values.itemsize}").astype(np.int64)
    return np.where(values < 0, -bits, bits)


def numeric_failure(case, target):
    """Why the case fails, or None."""
    try:
        outputs = _run(case.data["graph"], target)
    except fw.Error as error:
        return error.message
    metric, allowed = case.data["tolerance"]["metric"], case.data["tolerance"]["value"]
    for name, tensor in case.data["graph"]["expectedOutputs"].items():
        got, want = outputs[name], array_of(tensor)
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{name} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        if (off := distance(got, want, metric)) > allowed:
            return f"{name} is off by {off} {metric}, and {allowed} is allowed"
    return None


def _run(graph, target):
    builder, operands, inputs = webnn.GraphBuilder(), {}, {}
    for name, tensor in graph["inputs"].items():
        shape, dtype = tensor["descriptor"]["shape"], tensor["descriptor"]["dataType"]
        if dtype.endswith("int4") or not tensor.get("constant"):  # NumPy has no int4, so let the builder refuse it
            operands[name] = builder.input(name, shape, dtype)
            inputs[name] = array_of(tensor)
        else:
            operands[name] = builder.constant(array_of(tensor))
    for operator in graph["operators"]:
        operands.update(zip(operator["outputs"], call(builder, operator, operands), strict=True))
    built = builder.build({name: operands[name] for name in graph["expectedOutputs"]})
    model = fw.compile(built, target=target, precision="exact")
    return model.run({name: inputs[name] for name in model.input_names})


def validation_failure(case):
    builder, expected = webnn.GraphBuilder(), case.data["expected"]
    descriptors = {name: tensor["descriptor"] for name, tensor in case.data["inputs"].items()}
    try:
        operands = {name: builder.input(name, each["shape"], each["dataType"]) for name, each in descriptors.items()}
        outputs = call(builder, case.data["operator"], operands)
    except fw.Error as error:
        return None if "error" in expected else error.message
    found = [{"dataType": output.data_type, "shape": list(output.shape)} for output in outputs]
    return None if found == expected.get("outputs") else f"gave {found}, not {expected}"


def report(kind, cases, failure_of):
    """Print each miss and the total, and count the misses that are not known ones."""
    missed = surprises = 0
    for case in cases:
        if failure := failure_of(case):
            missed += 1
            surprises += not case.known_miss
            print(f"{'known' if case.known_miss else 'FAILED'}  {case.name}: {case.known_miss or failure}", flush=True)
    print(f"{len(cases) - missed} of {len(cases)} {kind} cases pass")
    return surprises


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--data", type=Path, required=True, help="the folder of the vectors")
    parser.add_argument("--shard", default="1/1", metavar="K/N", help="run every Nth case, from the Kth on")
    parser.add_argument("--operator", action="append", help="run only this file's cases; may be repeated")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"there are no vectors in {options.data}")
    if not (shard := re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", options.shard)):
        parser.error(f"--shard takes K/N, such as 1/4, but found {options.shard}")

    def chosen(folder):
        cases = [case for case in load(folder) if not options.operator or case.operator in options.operator]
        return cases[int(shard[1]) - 1 :: int(shard[2])]

    surprises = report("numeric", chosen(options.data), lambda case: numeric_failure(case, options.target))
    surprises += report("validation", chosen(options.data / "validation"), validation_failure)
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
