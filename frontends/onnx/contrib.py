"""The schemas of ONNX Runtime's own ops, which the `onnx` package does not have, and what their converters share."""

from collections.abc import Callable
from typing import cast

from onnx import helper
from onnx.defs import OpSchema, get_schema

from foldwise.compiler.errors import FormatError, SizesDiffer, UnsupportedError
from foldwise.compiler.ir import Node
from foldwise.frontends.onnx.call import CONVERTERS, Call, F, converts
from foldwise.frontends.onnx.schemas import default_attributes

MICROSOFT = "com.microsoft"
SCHEMAS: dict[str, OpSchema] = {}

_STANDARD_OPSET = 20
_Option = OpSchema.FormalParameterOption
_OPTIONS = {"?": _Option.Optional, "*": _Option.Variadic}


def converts_contrib(
    names: str, inputs: str, *, limits: str = "", domain: str = MICROSOFT, **attributes: object
) -> Callable[[F], F]:
    """As `converts`. An input that ends in `?` is optional, and one that ends in `*` repeats.

    Each attribute is given by its default, or else by its `OpSchema.AttrType`.
    """
    formals = [
        OpSchema.FormalParameter(each.rstrip("?*"), "T", param_option=_OPTIONS.get(each[-1], _Option.Single))
        for each in inputs.split()
    ]
    declared = [
        OpSchema.Attribute(name, each, required=False)
        if isinstance(each, OpSchema.AttrType)
        else OpSchema.Attribute(name, helper.make_attribute(name, each))
        for name, each in attributes.items()
    ]
    for name in names.split():
        SCHEMAS[full_name(domain, name)] = OpSchema(
            name, domain, 1, inputs=formals, type_constraints=[("T", ["tensor(float)"], "")], attributes=declared
        )
    return converts(*(full_name(domain, name) for name in names.split()), limits=limits)


def full_name(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


def named_inputs(call: Call) -> dict[str, Node]:
    """Those that the node does not leave out."""
    pairs = zip(call.schema.inputs, call.operands, strict=False)
    return {formal.name: operand for formal, operand in pairs if isinstance(operand, Node)}


def refuse(call: Call, *inputs: str, **attributes: object) -> None:
    """These inputs must be left out, and these attributes too unless they have these values."""
    found = [f"the input {name}" for name in inputs if name in named_inputs(call)]
    found += [f"{name}={call[name]!r}" for name, value in attributes.items() if call.get(name, value) != value]
    if found:
        raise UnsupportedError(f"{call.schema.name} with {' and '.join(found)} is not supported")


def shaped(call: Call, name: str, *shape: int | None) -> Node:
    """An input that must have this shape, in which `None` is any size."""
    x = named_inputs(call).get(name)
    if x is None:
        raise FormatError(f"{call.schema.name} needs the input {name!r} here, but the node leaves it out")
    pairs = [(needed, found) for needed, found in zip(shape, x.shape, strict=False) if needed is not None]
    if x.rank != len(shape) or any(needed != found for needed, found in pairs):
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        message = f"{call.schema.name} needs {name} of shape [{sizes}], but found {x.type}"
        raise SizesDiffer(message, pairs if x.rank == len(shape) else ())
    return x


def shaped_if_given(call: Call, name: str, *shape: int | None) -> Node | None:
    return shaped(call, name, *shape) if name in named_inputs(call) else None


def as_standard(call: Call, op_type: str, *operands: Node | None, **attributes: object) -> Node:
    """A standard op of one result, with its own defaults for the attributes that are left out."""
    schema = get_schema(op_type, _STANDARD_OPSET)
    defaults = {name: helper.get_attribute_value(each) for name, each in default_attributes(schema).items()}
    inner = Call(schema, operands, defaults | attributes, 1, call.context)
    return cast(Node, CONVERTERS[op_type].convert(inner, *operands))
