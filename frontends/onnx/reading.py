"""Reading ONNX's messages: models, tensors with their external data, element types and attributes."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
)

from foldwise.compiler import ops
from foldwise.compiler.errors import ArgumentError, Error, FormatError, UnsupportedError
from foldwise.compiler.files import as_path
from foldwise.compiler.ir import DType, Node, Owned, Values
from foldwise.compiler.location import located
from foldwise.compiler.nn.packed_integers import unpack
from foldwise.compiler.open_file import OpenFile
from foldwise.frontends.onnx.narrow_types import NARROW_TYPES
from foldwise.frontends.onnx.ordering import node_label as node_label
from foldwise.frontends.onnx.ordering import sort_function, sort_graph
from foldwise.frontends.onnx.skeleton import Skeleton, skeleton_of
from foldwise.frontends.onnx.tensor_data import TensorData

DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy): dtype for dtype in DType}
_MOST_SPARSE_BYTES = 2**31  # when dense: a few bytes of a file can state any shape


@dataclass(frozen=True)
class StoredModel:
    """What the importer needs of a model. It refers to no part of the `ModelProto`, so weights are held once."""

    name: str
    data: TensorData
    opsets: dict[str, int]
    graph: GraphProto  # without its initialisers
    functions: list[FunctionProto]
    weights: dict[str, Node]

    @cached_property
    def _functions_by_name(self) -> dict[tuple[str, str, str], FunctionProto]:
        return {(each.domain, each.name, each.overload): each for each in self.functions}

    def function_of(self, node: NodeProto) -> FunctionProto | None:
        return self._functions_by_name.get((node.domain, node.op_type, node.overload))


def read_model(source: str | os.PathLike[str] | OpenFile | ModelProto, skeleton: Skeleton | None = None) -> StoredModel:
    """`skeleton` is that of an open file, if it is at hand."""
    if isinstance(source, ModelProto):
        model, data, name = source, TensorData(None), "model"
    elif isinstance(source, OpenFile):
        (model, data), name = _parse(source.path, source, skeleton), source.path.name
    elif isinstance(source, str | os.PathLike):
        path = as_path("model", source)
        (model, data), name = _parse(path), path.name
    else:
        raise ArgumentError(f"an ONNX model is a path or a ModelProto, but found {type(source).__name__}")
    with located(name):
        if not model.graph.output or not model.opset_import:
            raise FormatError("this is not a whole ONNX model: it needs a graph with outputs, and an opset")
        if model.ir_version > onnx.IR_VERSION:  # the parser skips fields that it does not know, whatever they mean
            raise UnsupportedError(
                f"IR version {model.ir_version} is not supported; the newest is {onnx.IR_VERSION}",
                hint="export the model for an older IR version",
            )
        graph = GraphProto(node=model.graph.node, input=model.graph.input, output=model.graph.output)
        functions = list(ModelProto(functions=model.functions).functions)
        weights = read_initializers(model.graph, data)
        sort_graph(graph, weights, f"{name}:")
        for function in functions:
            sort_function(function, f"{name}:")
        for body in (graph, *functions):
            _open_data_files(_attributes_of(body.node), data)
        _open_data_files((default for function in functions for default in function.attribute_proto), data)
    return StoredModel(name, data, read_opsets(model.opset_import), graph, functions, weights)


def _parse(path: Path, file: OpenFile | None = None, skeleton: Skeleton | None = None) -> tuple[ModelProto, TensorData]:
    try:
        if not (file or path.is_file()):  # a pipe can be read only once
            return onnx.load_model_from_string(path.read_bytes()), TensorData(path)
        file = file or OpenFile(path)
        skeleton = skeleton or skeleton_of(file)
        return onnx.load_model_from_string(skeleton.content), TensorData(path, file, skeleton.cuts)
    except OSError as error:
        raise FormatError(f"cannot read the file: {error.strerror}", location=str(path)) from None
    except (DecodeError, ValueError, RecursionError):
        raise FormatError("the file is damaged, or is not an ONNX model", location=str(path)) from None


def _attributes_of(nodes: Iterable[NodeProto]) -> Iterable[AttributeProto]:
    return (attribute for node in nodes for attribute in node.attribute)


def _open_data_files(attributes: Iterable[AttributeProto], data: TensorData) -> None:
    """Nodes may be imported much later, when another model has taken this one's place. An error can wait till then."""
    for attribute in attributes:
        if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR, AttributeProto.GRAPH):
            sparse = (attribute.sparse_tensor, *attribute.g.sparse_initializer)
            parts = (part for each in sparse for part in (each.values, each.indices))
            for tensor in (attribute.t, *attribute.g.initializer, *parts):
                if tensor.data_location == TensorProto.EXTERNAL:
                    with suppress(Error):
                        read_tensor(tensor, data)
            _open_data_files(_attributes_of(attribute.g.node), data)


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each): each.version for each in imports}


def domain_of(message: NodeProto | OperatorSetIdProto) -> str:
    """The standard domain has two spellings."""
    return "" if message.domain == "ai.onnx" else message.domain


def read_dtype(code: int, owner: str = "") -> DType:
    if code in DTYPES:
        return DTYPES[code]
    of_owner = f" of {owner}" if owner else ""
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise FormatError(f"the element type{of_owner} is {code}, which ONNX does not define")
    raise UnsupportedError(f"the element type {TensorProto.DataType.Name(code)}{of_owner} is not supported")


def read_initializers(graph: GraphProto, data: TensorData) -> dict[str, Node]:
    weights = {each.name: _read_weight(each, data) for each in graph.initializer}
    for each in graph.sparse_initializer:
        weights[each.values.name] = ops.constant(_read_sparse(each, data), name=str(each.values.name))
    return weights


def _read_weight(tensor: TensorProto, data: TensorData) -> Node:
    if (narrow := NARROW_TYPES.get(tensor.data_type)) is None or min(tensor.dims, default=0) < 0:
        return ops.constant(read_tensor(tensor, data), name=str(tensor.name))
    count, stored = math.prod(tensor.dims), TensorProto()
    stored.CopyFrom(tensor)
    stored.data_type, stored.dims[:] = TensorProto.UINT8, [min(-(-count * narrow.width // 8), 2**62)]
    bits = _read_weight(stored, data)
    elements = unpack(bits, narrow.width, count, narrow.dtype.is_signed) if narrow.width < 8 else bits
    return ops.reshape(narrow.from_bits(elements) if narrow.dtype.is_float else elements, tensor.dims)


def read_tensor(tensor: TensorProto, data: TensorData) -> Values:
    return data.values_of(tensor, read_dtype(tensor.data_type, f"tensor {tensor.name!r}"))


def _read_sparse(tensor: SparseTensorProto, data: TensorData) -> Values:
    """As a dense tensor. Each value has a position in the flattened tensor, or else a row of coordinates."""
    owner, shape = f"the sparse tensor {tensor.values.name!r}", tuple(tensor.dims)
    values = read_tensor(tensor.values, data).read()
    if math.prod(shape) * values.itemsize > _MOST_SPARSE_BYTES:
        raise UnsupportedError(f"{owner} has the sizes {list(shape)}, which take more than 2 GiB when it is made dense")
    try:
        dense = np.zeros(shape, values.dtype)
        if values.size:
            indices = read_tensor(tensor.indices, data).read()
            if values.ndim != 1 or indices.shape not in (values.shape, (values.size, len(shape))):
                raise ValueError(f"it has values of shape {values.shape}, but indices of shape {indices.shape}")
            coordinates, sizes = (tuple(indices.T), shape) if indices.ndim == 2 else ((indices,), (dense.size,))
            dense.flat[np.ravel_multi_index(coordinates, sizes)] = values
    except (ValueError, TypeError) as error:
        raise FormatError(f"cannot fill {owner} of sizes {list(shape)}: {error}") from None
    return Owned(dense)


def read_attribute(attribute: AttributeProto, data: TensorData) -> Any:
    match attribute.type:
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [each.decode(errors="replace") for each in attribute.strings]
        case AttributeProto.TENSOR:
            return read_tensor(attribute.t, data)
        case AttributeProto.SPARSE_TENSOR:
            return _read_sparse(attribute.sparse_tensor, data)
    return onnx.helper.get_attribute_value(attribute)
