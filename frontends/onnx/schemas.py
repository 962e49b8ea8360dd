"""What ONNX's schema of an op says: the attributes and operands that a node may have, and the op's function body."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto
from onnx.defs import OpSchema

from foldwise.compiler.errors import FormatError, ShapeError
from foldwise.compiler.ir import Node
from foldwise.compiler.ir.sizes import is_open
from foldwise.frontends.onnx.values import Absent, AnyList, TensorList, Value

_OPTIONAL = OpSchema.FormalParameterOption.Optional


@cache
def default_attributes(schema: OpSchema) -> dict[str, AttributeProto]:
    return {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}


def check_attributes(schema: OpSchema, attributes: Mapping[str, AttributeProto]) -> None:
    declared: Mapping[str, Any] = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared:
            raise FormatError(f"{schema.name} of opset {schema.since_version} has no attribute {name!r}")
        if attribute.type != int(declared[name].type):
            raise FormatError(f"the attribute {name!r} of {schema.name} must be of type {declared[name].type.name}")


def check_operands(schema: OpSchema, operands: Sequence[Value | None]) -> None:
    if not schema.min_input <= len(operands) <= schema.max_input:
        names = [formal.name for formal in schema.inputs]
        raise FormatError(f"{schema.name} takes the inputs {names}, but the node has {len(operands)}")
    formals = _formal_inputs(schema)
    for position, operand in enumerate(operands):
        name, is_optional, kinds = formals[min(position, len(formals) - 1)]
        if operand is None and not is_optional:
            raise FormatError(f"{schema.name} needs the input {name!r}, but the node leaves it out")
        kind = "sequence" if isinstance(operand, AnyList) else "optional" if isinstance(operand, Absent) else "tensor"
        if operand is not None and kind not in kinds:
            raise ShapeError(f"the input {name!r} of {schema.name} cannot be a {kind}")


@cache
def _formal_inputs(schema: OpSchema) -> list[tuple[str, bool, set[str]]]:
    return [
        (formal.name, formal.option == _OPTIONAL, {kind for each in formal.types for kind in _kinds_in(each)})
        for formal in schema.inputs
    ]


def _kinds_in(type_name: str) -> list[str]:
    return ["sequence" if "seq(" in type_name else "tensor", *["optional"] * type_name.startswith("optional")]


def function_body(
    schema: Any,  # an `OpSchema`, whose stubs lack the methods for bodies
    opset: int,
    attributes: Mapping[str, AttributeProto],
    operands: Sequence[Value | None],
    outputs: Sequence[str],
) -> FunctionProto:
    """The function that defines the op. It may depend on attributes, on operands' types and on what is left out."""
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= opset), default=min(versions, default=opset))
    if version in schema.function_opset_versions:
        return _parsed(schema.get_function_with_opset_version(version))
    node = NodeProto(
        op_type=schema.name,
        input=[f"input{position}" if operand else "" for position, operand in enumerate(operands)],
        output=[f"output{position}" if name else "" for position, name in enumerate(outputs)],
        attribute=attributes.values(),
    )
    types = [_type_of(operand).SerializeToString() for operand in operands]
    undefined = f"{schema.name} is not defined for these inputs and attributes"
    try:
        body = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
        raise FormatError(f"{undefined}: {error}") from None
    if not body:
        raise FormatError(undefined)
    return _parsed(body)


def _parsed(body: bytes) -> FunctionProto:
    function = FunctionProto()
    function.ParseFromString(body)
    return function


def _type_of(operand: Value | None) -> TypeProto:
    match operand:
        case Node():
            code = onnx.helper.np_dtype_to_tensor_dtype(operand.dtype.numpy)
            return onnx.helper.make_tensor_type_proto(
                code, [str(each) if is_open(each) else each for each in operand.shape]
            )
        case TensorList(items):
            element = _type_of(next(iter(items), None)).tensor_type.elem_type
            return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(element, None))
    return TypeProto()
