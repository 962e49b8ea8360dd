"""Small ONNX models, for the cases that have no file."""

from collections.abc import Sequence

from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.helper import make_node

from benchmarks.case import Arrays

__all__ = ["make_node", "model"]

OPSET = 20


def model(nodes: Sequence[NodeProto], inputs: Arrays, weights: Arrays) -> bytes:
    """A model in f32 whose outputs are the results of all its nodes."""
    graph = helper.make_graph(
        nodes,
        "benchmark",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in inputs.items()],
        [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None) for node in nodes],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)]).SerializeToString()
