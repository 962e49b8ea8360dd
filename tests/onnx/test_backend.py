"""The standard `onnx.backend` interface."""

import numpy as np
import onnx
import pytest

import foldwise as fw
from foldwise import onnx_backend
from tests.onnx.support import parse

MODEL = parse("g (float[N] a, float[N] b) => (total, gap, total) { total = Add(a, b) gap = Sub(a, b) }")
A, B = np.float32([3, 5]), np.float32([1, 2])


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}])
def test_inputs_and_outputs_go_by_position_or_name(inputs, target):
    outputs = onnx_backend.prepare(MODEL, target=target).run(inputs)
    assert [each.tolist() for each in outputs] == [[4, 7], [2, 3], [4, 7]]
    assert outputs["gap"] is outputs[1]


def test_options_are_those_of_compile_and_of_onnxs_runner():
    prepared = onnx_backend.prepare(MODEL, target="reference", dims={"N": 2}, rtol=1e-3, atol=1e-7)
    assert prepared.model.signature.inputs["a"].shape == (2,)


def test_run_model_takes_a_lone_array():
    [y] = onnx_backend.run_model(parse("g (float[2] x) => (y) { y = Neg(x) }"), A, target="reference")
    assert y.tolist() == [-3, -5]


def test_run_node(target):
    clip = onnx.helper.make_node("Clip", ["x", "", "top"], ["y"])
    assert onnx_backend.run_node(clip, [A, np.float32(4)], target=target)["y"].tolist() == [3, 4]
    square = onnx.helper.make_node("Mul", ["x", "x"], ["y"])
    assert onnx_backend.run_node(square, [A, A], target=target)["y"].tolist() == [9, 25]
    old = onnx.helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert onnx_backend.run_node(old, [A], opset_version=11, target=target)["y"].shape == (1, 2)


def test_compatibility():
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(parse("g (float[2,2] x) => (y) { y = ImageDecoder(x) }"))
    assert not onnx_backend.is_compatible(MODEL, "CUDA")
    with pytest.raises(fw.ArgumentError, match="'CUDA'"):
        onnx_backend.prepare(MODEL, "CUDA")


def test_too_few_inputs():
    with pytest.raises(fw.ArgumentError, match=r"takes the inputs \['a', 'b'\]"):
        onnx_backend.run_model(MODEL, [A], target="reference")
