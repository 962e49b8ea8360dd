"""ONNX Runtime's own ops: their schemas, what is refused, and the helpers of the other tests of them."""

import numpy as np
import onnx
import pytest
from onnx import helper

import foldwise as fw
from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.runtime.variants import Variants
from foldwise.frontends import onnx as frontend
from foldwise.frontends.onnx.contrib import MICROSOFT, SCHEMAS
from tests.support import random


def one_node(op, inputs, outputs=1, *, weights=(), sizes=None, domain=MICROSOFT, opset=18, **attributes):
    """A model and its arguments. `inputs` are by name, and `sizes` has the declared shapes of those that are open."""
    schema = SCHEMAS.get(f"{domain}.{op}" if domain else op) or onnx.defs.get_schema(op)
    formals = [each.name for each in schema.inputs]
    names = [name if name in inputs else "" for name in formals[: max(map(formals.index, inputs)) + 1]]
    results = [f"y{number}" for number in range(outputs)]
    arguments = {name: array for name, array in inputs.items() if name not in weights}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), (sizes or {}).get(name, x.shape))
        for name, x in arguments.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        op,
        declared,
        [onnx.ValueInfoProto(name=name) for name in results],
        [onnx.numpy_helper.from_array(inputs[name], name) for name in weights],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), arguments


def by_foldwise(proto, arguments, target="reference"):
    return list(fw.compile(proto, target).run(arguments).values())


def by_onnxruntime(proto, arguments):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, arguments)


def assert_close(found, expected, tolerance=2e-5):
    for each, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(each, wanted, rtol=tolerance, atol=tolerance, strict=True)


def agree(op, inputs, outputs=1, *, target="reference", tolerance=2e-5, **options):
    proto, arguments = one_node(op, inputs, outputs, **options)
    assert_close(by_foldwise(proto, arguments, target), by_onnxruntime(proto, arguments), tolerance)


def integers(stop, *shape, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, stop, shape).astype(dtype)


def compiled_once(proto, monkeypatch, **options):
    """For the CPU. A call that needs another compile fails the test."""
    model = fw.compile(proto, "cpu", **options)
    assert model.general
    monkeypatch.setattr(Variants, "_compile", lambda *_: pytest.fail("this call needs a compile of its own"))
    return model


def rules_of(model):
    return [kernel.schedule.split()[0] for kernel in model.kernels]


@pytest.mark.external
def test_schemas_are_those_of_onnxruntime():
    state = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")
    theirs = {(each.domain, each.name): each for each in state.get_all_operator_schema()}
    for ours in (each for each in SCHEMAS.values() if not each.domain.startswith("ai.onnx.")):
        if ours.name.startswith(("QLinear", "Quantize", "Dequantize", "Dynamic", "QGemm", "MatMulN", "GatherBlock")):
            continue  # these are declared more loosely
        their = theirs[ours.domain, ours.name]
        forms = [[(each.name, each.option.name) for each in schema.inputs] for schema in (ours, their)]
        assert forms[0] == forms[1], ours.name
        assert ours.attributes.keys() == their.attributes.keys(), ours.name
        for name, attribute in their.attributes.items():
            default = onnx.AttributeProto.FromString(attribute._default_value)
            assert ours.attributes[name].type.name == attribute.type.name, (ours.name, name)
            assert not default.type or ours.attributes[name].default_value == default, (ours.name, name)


X, LENGTH = random(1, 2, 16), np.int32([1])
PROJECTED = {"input": X, "weights": random(16, 48)}
HEADS = {"query": X, "key": X, "value": X}
GROUPED = {**HEADS, "seqlens_k": LENGTH, "total_sequence_length": np.array(2, np.int32)}
ROTARY = {"input": X, "position_ids": np.int64([0]), "cos_cache": random(4, 4), "sin_cache": random(4, 4)}
EXPERTS = {
    "input": X,
    "router_probs": random(2, 3),
    "fc1_experts_weights": random(3, 16, 16),
    "fc2_experts_weights": random(3, 16, 16),
}
ONE, GROUP = {"num_heads": 1}, {"num_heads": 1, "kv_num_heads": 1}


@pytest.mark.parametrize(
    ("op", "inputs", "options", "named"),
    [
        ("Attention", PROJECTED, {**ONE, "past_present_share_buffer": 1}, "past_present_share_buffer=1"),
        ("MultiHeadAttention", {**HEADS, "past_sequence_length": LENGTH}, ONE, "past_sequence_length"),
        ("MultiHeadAttention", HEADS, {**ONE, "outputs": 4}, "qk"),
        ("MultiHeadAttention", {**HEADS, "query": random(1, 3, 16)}, {**ONE, "unidirectional": 1}, "unidirectional"),
        ("GroupQueryAttention", GROUPED, {**GROUP, "k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ("GroupQueryAttention", GROUPED, {**GROUP, "sliding_window_cache": 1}, "sliding_window_cache"),
        ("GroupQueryAttention", GROUPED, {**GROUP, "qk_output": 1}, "qk_output"),
        ("RotaryEmbedding", ROTARY, {"scale": 2.0}, "scale"),
        ("RotaryEmbedding", ROTARY, {"rotary_embedding_dim": 4, "num_heads": 2}, "rotary_embedding_dim"),
        ("FusedGemm", {"A": X[0], "B": X[0].T}, {"activation": "Mish"}, "Mish"),
        ("MatMulBnb4", dict.fromkeys(("A", "B", "absmax"), X), {"transB": 0}, "transB=0"),
        ("CDist", {"A": X[0], "B": X[0]}, {"metric": "cosine"}, "cosine"),
        ("MoE", EXPERTS, {"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ("MoE", EXPERTS, {"activation_type": "geglu"}, "geglu"),
        ("QMoE", EXPERTS, {"quant_type": "fp4"}, "fp4"),
        ("QMoE", EXPERTS, {"expert_weight_bits": 3, "normalize_routing_weights": 1}, "expert_weight_bits=3"),
        ("QMoE", EXPERTS, {}, "normalize_routing_weights=0"),
    ],
)
def test_what_is_not_implemented_is_named(op, inputs, options, named):
    with pytest.raises(UnsupportedError, match=named):
        by_foldwise(*one_node(op, inputs, **options))


@pytest.mark.parametrize(
    ("op", "inputs", "options", "message"),
    [
        ("Attention", PROJECTED, {"num_heads": 3}, "among 3 heads"),
        ("Attention", {**PROJECTED, "mask_index": np.int32([[1, 1, 1]])}, ONE, r"mask_index of shape \[1, 2\]"),
        ("GroupQueryAttention", GROUPED, {"num_heads": 4, "kv_num_heads": 3}, "multiple of kv_num_heads"),
        ("GroupQueryAttention", {**GROUPED, "total_sequence_length": LENGTH}, GROUP, "at least the 2 new tokens"),
    ],
)
def test_operands_that_do_not_fit(op, inputs, options, message):
    with pytest.raises(ShapeError, match=message):
        by_foldwise(*one_node(op, inputs, **options))


def test_an_op_is_known_only_in_its_own_domain():
    proto, _ = one_node("BiasGelu", {"A": X, "B": X[0, 0]})
    proto.graph.node[0].domain = ""
    with pytest.raises(UnsupportedError, match="BiasGelu"):
        frontend.load(proto)
