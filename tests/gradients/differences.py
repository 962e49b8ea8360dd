"""Gradients by finite differences, which are the oracle of every gradient test."""

from functools import partial

import numpy as np

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import DType
from tests.support import random


def central_differences(function, arrays, step=1e-6):
    """The gradient of the scalar `function(*arrays)` by each array, one element at a time, in f64."""
    arrays = [np.array(array, np.float64) for array in arrays]
    gradients = [np.zeros_like(array) for array in arrays]
    for array, gradient in zip(arrays, gradients, strict=True):
        for index in np.ndindex(array.shape):
            centre = array[index]
            array[index] = centre + step
            above = function(*arrays)
            array[index] = centre - step
            gradient[index] = (above - function(*arrays)) / (2 * step)
            array[index] = centre
    return gradients


def run(outputs, target, **arrays):
    """The values of a list of tensors. Arrays that the graph has no use for are left out."""
    model = fw.compile(outputs, target=target)
    return list(model.run({name: arrays[name] for name in model.input_names}).values())


def check_gradients(build, arrays, target):
    """Hold `fw.grad`, in f32 on `target`, to differences of the same graph in f64.

    `build(dtype)` gives a result, its inputs, which are named as in `arrays`, and an input "upstream" of its shape.
    """
    result, _, _ = build("float64")
    weights = random(*result.shape, seed=99)
    forward = fw.compile(result, target="reference")

    def loss(*values):
        given = dict(zip(arrays, values, strict=True))
        return (forward(*(given[name] for name in forward.input_names)) * weights).sum()

    result, inputs, upstream = build("float32")
    found = run(fw.grad(result, inputs, upstream=upstream), target, **arrays, upstream=weights)
    for name, got, want in zip(arrays, found, central_differences(loss, arrays.values()), strict=True):
        assert (got.dtype, got.shape) == (np.float32, want.shape)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5 * max(1, np.abs(want).max(initial=0)), err_msg=name)


def core_graph(function, arrays, dtype):
    inputs = [ops.input(f"x{n}", array.shape, DType.of(dtype)) for n, array in enumerate(arrays)]
    result = function(*inputs)
    upstream = ops.input("upstream", result.shape, result.dtype)
    return fw.Tensor(result), [fw.Tensor(node) for node in inputs], fw.Tensor(upstream)


def check_core_gradients(function, arrays, target):
    """`check_gradients` for a function of IR nodes."""
    named = {f"x{n}": array.astype(np.float32) for n, array in enumerate(arrays)}
    check_gradients(partial(core_graph, function, arrays), named, target)
