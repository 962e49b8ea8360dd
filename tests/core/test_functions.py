"""Every scalar function and cast, compiled, against NumPy: on ordinary values and on those at the edges."""

import itertools

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 1e-6, 1e-40, 88.5, -103.0, 300.7, 3e9, -1e30, np.inf, -np.inf, np.nan]
TOLERANCES = {DType.f16: 1e-3, DType.bf16: 8e-3, DType.f32: 1e-6, DType.f64: 1e-14}


def samples(dtype):
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return np.array([*EDGES, *np.linspace(-6, 6, 14)]).astype(dtype.numpy)
    low, high = dtype.limits
    values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 63, 100, high - 1, high]
    return np.array([value for value in values if low <= value <= high], dtype.numpy)


def check(graph, inputs, target):
    expected, got = (fw.compile(graph, each).run(inputs) for each in ("reference", target))
    for name, want in expected.items():
        dtype = DType.of(want.dtype)
        if dtype.is_float:
            tiny = 1e-7 if dtype is DType.f16 else 1e-38
            np.testing.assert_allclose(got[name].astype("f8"), want.astype("f8"), TOLERANCES[dtype], tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], want, err_msg=name)


def stacked(results):
    """Results of one type share a kernel, which keeps the test quick."""
    by_type = itertools.groupby(
        sorted(results.items(), key=lambda item: item[1].dtype.name), lambda item: item[1].dtype
    )
    groups = [dict(group) for _, group in by_type]
    return Graph({" ".join(group): ops.stack(list(group.values()), 0) for group in groups})


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_functions(dtype, compiled_target):
    left, right = (each.ravel() for each in np.meshgrid(samples(dtype), samples(dtype)))
    a, b = ops.input("a", left.shape, dtype), ops.input("b", left.shape, dtype)
    operands = {1: [a], 2: [a, b], 3: [ops.apply("ne", a, b), a, b]}
    accepted = {name: function for name, function in ops.FUNCTIONS.items() if function.accepts(dtype)}
    results = {name: ops.apply(name, *operands[function.arity]) for name, function in accepted.items()}
    check(stacked(results), {"a": left, "b": right}, compiled_target)


@pytest.mark.parametrize("dtype", [DType.bool, DType.i8, DType.u32, DType.i64, DType.bf16, DType.f32], ids=str)
def test_casts(dtype, compiled_target):
    x = ops.input("x", samples(dtype).shape, dtype)
    graph = Graph({other.name: ops.cast(x, other) for other in DType if other is not dtype})
    check(graph, {"x": samples(dtype)}, compiled_target)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("exp", -87, 88), ("expm1", -3, 3), ("erf", -5, 5), ("tanh", -11, 11), ("log", 1e-3, 9), ("log1p", -0.9, 2)],
)
def test_vectorised_functions_are_accurate(name, low, high):
    values = np.linspace(low, high, 100_003, dtype=np.float32)
    got = fw.compile(Graph({"y": ops.apply(name, ops.input("x", values.shape))}))(values)
    np.testing.assert_allclose(got, ops.FUNCTIONS[name].evaluate(values.astype("f8")), rtol=6e-7)
