"""Helpers that tests of every part share."""

from pathlib import Path

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph

REPOSITORY = Path(__file__).resolve().parent.parent


def random(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def nmse(got, want):
    """Normalised mean squared error, as ggml's own tests define it."""
    assert np.shape(got) == np.shape(want)
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return ((got - want) ** 2).sum() / max((want**2).sum(), 1e-300)


def shared_folder(name):
    """A folder of the test data that is kept beside the checkout."""
    folder = REPOSITORY.parent / "shared" / name
    if not folder.is_dir():
        pytest.skip(f"needs the test data in ../shared/{name}")
    return folder


def run_nodes(build, target, *arrays, **options):
    """Compile `build`, a function from nodes to a node, and run it on `arrays`."""
    inputs = [ops.input(f"x{number}", each.shape, DType.of(each.dtype)) for number, each in enumerate(arrays)]
    return fw.compile(Graph({"y": build(*inputs)}, inputs), target, **options)(*arrays)
