"""Models of one node, and what ONNX Runtime makes of a model."""

import numpy as np
import onnx
import pytest
from onnx import helper


def one_node(schema, operands, attributes, outputs=1, inputs=1):
    """The model and its arguments. Operands after the first `inputs` are initialisers, and `None` is left out."""
    names = ["" if each is None else f"x{number}" for number, each in enumerate(operands)]
    arrays = {name: np.asarray(each) for name, each in zip(names, operands, strict=True) if name}
    while names and not names[-1]:
        names.pop()
    arguments = dict(list(arrays.items())[:inputs])
    results = [f"y{number}" for number in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(schema.name, names, results, domain=schema.domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
            for name, each in arguments.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [onnx.numpy_helper.from_array(each, name) for name, each in arrays.items() if name not in arguments],
    )
    opset = helper.make_opsetid(schema.domain, schema.since_version if schema.domain else max(schema.since_version, 7))
    return helper.make_model(graph, opset_imports=[opset], ir_version=10), arguments


def session_of(proto):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(proto.SerializeToString(), options)


def assert_same(model, arguments, wanted, tolerance=1e-4, label=""):
    for got, want in zip(model.run(arguments).values(), wanted, strict=True):
        np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=label, strict=True)
