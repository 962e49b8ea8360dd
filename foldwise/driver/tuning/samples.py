"""The calls on which a run measures a model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from foldwise.compiler.errors import ArgumentError, Error
from foldwise.compiler.files import as_path, read_arrays
from foldwise.compiler.ir import Signature
from foldwise.compiler.ir.signature import RANDOM_KEYS
from foldwise.compiler.runtime.arguments import as_arrays, conform, sample_inputs
from foldwise.schedules.tuning.measuring import Call

Sample: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
"""One call's inputs by name, or a file of them."""


def calls_of(samples: Sequence[Sample], signature: Signature) -> list[Call]:
    """With no samples, one of seeded values at the usual sizes."""
    keys = {RANDOM_KEYS: np.zeros(2, np.uint64)} if RANDOM_KEYS in signature.inputs else {}
    names, calls = [name for name in signature.inputs if name not in keys], []
    for number, sample in enumerate(samples or [sample_inputs(signature)], 1):
        try:
            calls.append(_conformed(as_arrays(names, _read(sample, names)) | keys, signature))
        except Error as error:
            error.location = error.location or (f"sample {number}" if isinstance(sample, Mapping) else str(sample))
            raise
    return calls


def _read(sample: Sample, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(sample, Mapping):
        return sample
    if isinstance(arrays := read_arrays(as_path("a sample", sample)), dict):
        return arrays
    if len(names) != 1:
        raise ArgumentError(f"found one array, but a sample needs a .npz file with the inputs {list(names)}")
    return {names[0]: arrays}


def _conformed(arrays: Mapping[str, Any], signature: Signature) -> Call:
    sizes = signature.sizes_of(arrays)
    signature.check_admits({symbol.name: size for symbol, size in sizes.items()})
    call = {name: conform(name, arrays[name], each) for name, each in signature.substitute(sizes).inputs.items()}
    if spoilt := [name for name, array in call.items() if np.isnan(array).any()]:
        raise ArgumentError(f"input {spoilt[0]!r} holds NaN, but errors can be measured only on numbers")
    return call
