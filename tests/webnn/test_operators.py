"""Each of the 95 operators against NumPy, and with each of its arguments spoilt."""

import contextlib
import inspect

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import webnn
from tests.webnn.calls import CALLS, declared


def test_every_operator_has_a_call():
    methods = {name for name in dir(webnn.GraphBuilder) if not name.startswith("_")}
    assert methods - {"input", "constant", "build"} == set(CALLS)
    assert len(CALLS) == 95


@pytest.mark.parametrize("name", CALLS)
def test_operator_matches_numpy(name, target):
    b, call, inputs = webnn.GraphBuilder(), CALLS[name], {}
    result = getattr(b, name)(*declared(b, call.arguments, inputs), **declared(b, call.options, inputs))
    operands = result if isinstance(result, list) else [result]
    graph = b.build({f"output{position}": operand for position, operand in enumerate(operands)})
    outputs = fw.compile(graph, target=target).run(inputs).values()
    for operand, got, want in zip(operands, outputs, call.answers, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want.astype(np.float32), rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
        assert (operand.dtype, operand.shape) == (got.dtype, got.shape)


def wrong_values(b):
    numbers = [-1, 0, 1.5, 2**31 - 1, 2**32, 10**400, np.nan, np.inf]
    lists = [[], [0, 0], [-1, 1], [1.5, 2], [2**32 - 1] * 2, [2**32 - 1] * 4, [None, None], [[1], [1]]]
    operands = [b.input("scalar", []), b.input("bytes", [2, 7], "int8"), b.input("rank5", [1, 2, 1, 2, 7])]
    return [None, "text", {}, np.ones((2, 2)), *numbers, *lists, *operands]


@pytest.mark.parametrize("name", CALLS)
def test_any_argument_gives_a_valid_operand_or_an_error(name):
    b, call, inputs = webnn.GraphBuilder(), CALLS[name], {}
    method = getattr(b, name)
    signature = inspect.signature(method)
    valid = signature.bind(*declared(b, call.arguments, inputs), **declared(b, call.options, inputs)).arguments
    for value in wrong_values(b):
        for parameter in signature.parameters:
            with contextlib.suppress(fw.Error):
                result = method(**{**valid, parameter: value})
                for operand in result if isinstance(result, list) else [result]:
                    assert 1 <= np.prod(operand.shape) < 2**31, (parameter, value)
