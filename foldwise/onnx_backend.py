"""The standard `onnx.backend` interface. Keyword arguments are those of `foldwise.compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto
from onnx.backend import base

from foldwise.api import compile
from foldwise.compiler.errors import ArgumentError, Error
from foldwise.compiler.ir import Template
from foldwise.compiler.ir.binding import Dims
from foldwise.compiler.ir.script import Routine
from foldwise.compiler.runtime.arguments import as_arrays, by_name
from foldwise.compiler.runtime.model import Model
from foldwise.frontends.onnx import load
from foldwise.options.checks import check_choice, check_count, check_dims

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's test runner passes its tolerances on to the backend.
_RUNNER_OPTIONS = ("rtol", "atol")
_COMPILE_OPTIONS = ("target", "threads", "precision", "dims", "records", "seed")
_MOST_OPSET = 2**31 - 1


class BackendRep(base.BackendRep):
    """A compiled model."""

    def __init__(self, model: Model, output_names: Sequence[str]) -> None:
        self.model = model
        self._output_names = output_names  # as the file lists them, which may be with repeats
        self._outputs = base.namedtupledict("Outputs", output_names)

    def run(self, inputs: Any, **unused: Any) -> tuple[Any, ...]:
        """Inputs are a list, a dict by name or a single array. Outputs are indexed by position or by name."""
        outputs = self.model.run(_named(self.model.input_names, inputs))
        return self._outputs(*(outputs[name] for name in self._output_names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return isinstance(device, str) and device in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Whether the model imports. What depends on a shape that only a call binds is not checked."""
        try:
            _imported(model, options.get("dims"))
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise ArgumentError(f'the device must be "CPU", but is {device!r}', hint="choose any other with target=")
        options = {name: value for name, value in options.items() if name not in _RUNNER_OPTIONS}
        for name in options:
            check_choice("an option", name, _COMPILE_OPTIONS)
        source = _imported(model, options.pop("dims", None))
        return BackendRep(compile(source, **options), [each.name for each in model.graph.output])

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or else the newest. Its outputs' types are inferred."""
        if not isinstance(node, NodeProto):
            raise ArgumentError(f"node must be a NodeProto, but found {node!r:.80}")
        version = options.pop("opset_version", onnx.defs.onnx_opset_version())
        check_count("opset_version", version, _MOST_OPSET)
        names = [name for name in node.input if name]
        arrays = as_arrays(list(dict.fromkeys(names)), _named(names, inputs))
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [_described(name, array) for name, array in arrays.items()],
            [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = onnx.helper.make_opsetid("", version)
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=[opset]), arrays, device, **options)


def _imported(model: ModelProto, dims: Dims | None) -> Routine | Template:
    if not isinstance(model, ModelProto):
        raise ArgumentError(f"model must be a ModelProto, but found {model!r:.80}", hint="read a file with onnx.load")
    check_dims(dims)
    return load(model, dims)


def _named(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    return by_name(names, inputs if isinstance(inputs, list | tuple) else [inputs], {})


def _described(name: str, array: np.ndarray[Any, Any]) -> onnx.ValueInfoProto:
    try:
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    except (KeyError, ValueError):
        raise ArgumentError(f"input {name!r} holds {array.dtype} values, which ONNX has no type for") from None
    return onnx.helper.make_tensor_value_info(name, element_type, array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
