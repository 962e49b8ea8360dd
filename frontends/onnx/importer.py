"""From ONNX nodes to IR nodes, for one set of input shapes. Functions and most subgraphs are inlined."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import FormatError, ShapeError, UnsupportedError
from foldwise.compiler.ir import Constant, Input, Node, Size, TensorType
from foldwise.compiler.ir.lessons import learn
from foldwise.compiler.ir.signature import RANDOM_KEYS
from foldwise.compiler.ir.sizes import OpenSizeError, provably
from foldwise.compiler.location import located
from foldwise.compiler.nn.noise import derived_key
from foldwise.compiler.nn.quantization import DequantizeLinear
from foldwise.frontends.onnx import schemas
from foldwise.frontends.onnx.call import Call, Context
from foldwise.frontends.onnx.contrib import full_name
from foldwise.frontends.onnx.deciding import Decider
from foldwise.frontends.onnx.narrow_types import NARROW_TYPES, narrow_type_of
from foldwise.frontends.onnx.operators import CONVERTERS
from foldwise.frontends.onnx.operators.randomness import RANDOM_OPS
from foldwise.frontends.onnx.reading import StoredModel, node_label, read_attribute, read_initializers, read_opsets
from foldwise.frontends.onnx.routines import Body, Enclosure, Imported
from foldwise.frontends.onnx.size_arithmetic import as_node, work_out
from foldwise.frontends.onnx.support import describe_op, supported_schema
from foldwise.frontends.onnx.values import Value

# Enough for any arithmetic on shapes. Larger constants are left to the compiler, so weights keep their names.
_LARGEST_FOLDED = 64
_TAKE_NARROW_TYPES = {"Cast", "CastLike", "DequantizeLinear", "GatherBlockQuantized", "QuantizeLinear", "Shape", "Size"}
_TAKE_NARROW_TYPES |= {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def import_model(model: StoredModel, types: Mapping[str, TensorType], decider: Decider) -> Imported:
    """An input or an output of a narrow type is its bits, in bytes."""
    with located(model.name):
        inputs = {name: Input(name, each)() for name, each in types.items()}
        codes = {each.name: each.type.tensor_type.elem_type for each in model.graph.input if each.name in inputs}
        narrow = {name: NARROW_TYPES[code] for name, code in codes.items() if code in NARROW_TYPES}
        seen = {name: narrow[name].from_bits(x) if name in narrow else x for name, x in inputs.items()}
        values = ChainMap[str, Value | None]({**model.weights, **seen})
        scope = Scope(model, decider, values, model.opsets, {}, f"{model.name}:", lambda: inputs[RANDOM_KEYS])
        scope.convert_all(model.graph.node)
        outputs = {}
        for name in (str(each.name) for each in model.graph.output):
            if not isinstance(value := scope.lookup(name), Node):
                raise UnsupportedError(f"output {name!r} is a sequence or is absent; only tensors are supported")
            if kind := narrow_type_of(value):
                narrow[name], value = kind, kind.to_bits(value)
            outputs[name] = value
        return Imported(inputs, outputs, decider, {name: each.name for name, each in narrow.items()})


class _Captured(dict[str, Value | None]):
    """The names around a body, whose values enter it when they are first used."""

    def __init__(self, outer: Mapping[str, Value | None], enclosure: Enclosure) -> None:
        self._outer, self._enclosure = outer, enclosure

    def __contains__(self, name: object) -> bool:
        return name in self._outer

    def __missing__(self, name: str) -> Value | None:
        value: Value | None = self._inside(self._outer[name])
        return value

    def _inside(self, value: Any) -> Any:
        if isinstance(value, Node):
            inside, kind = self._enclosure.capture(value), narrow_type_of(value)
            return kind.cast(inside, saturate=False) if kind and not narrow_type_of(inside) else inside
        if isinstance(value, tuple):
            return tuple(map(self._inside, value))
        if isinstance(value, Value):
            return replace(value, **{each.name: self._inside(getattr(value, each.name)) for each in fields(value)})
        return value


@dataclass(frozen=True)
class Scope(Context):
    """A graph or function body that is being imported."""

    model: StoredModel
    decider: Decider
    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]  # of the call to the function that this is in
    prefix: str
    random_keys: Callable[[], Node]
    # Nodes of a body that ONNX defines are not in the user's file, so they all get the location of the op.
    location: str | None = None
    draws: Iterator[int] = field(default_factory=itertools.count)  # shared by all scopes of a model

    def run(self, graph: GraphProto, arguments: Sequence[Value], round: Node | None = None) -> list[Value]:
        weights = read_initializers(graph, self.model.data)
        names = [each.name for each in graph.input if each.name not in weights]
        if len(names) != len(arguments):
            raise FormatError(f"the subgraph takes the inputs {names}, but is given {len(arguments)}")
        inner = replace(
            self,
            values=self.values.new_child({**weights, **dict(zip(names, arguments, strict=True))}),
            random_keys=lambda: derived_key(self.random_keys(), round) if round else self.random_keys(),
        )
        inner.convert_all(graph.node)
        return [inner.lookup(each.name) for each in graph.output]

    def enclose(self, build: Callable[[Context, Enclosure], Mapping[str, Node]]) -> Body:
        def attempt(sizes: dict[str, int]) -> tuple[Enclosure, Mapping[str, Node]]:
            enclosure = Enclosure(self.open_decider, sizes)
            inner = replace(
                self,
                decider=enclosure.decider,
                values=ChainMap({}, _Captured(self.values, enclosure)),
                random_keys=lambda: enclosure.capture(self.random_keys()),
            )
            return enclosure, build(inner, enclosure)

        (enclosure, outputs), margins = learn(attempt, {})
        return enclosure.close(outputs, margins)

    def random_key(self, seed: float | None) -> Node:
        key = ops.reshape(ops.narrow(self.random_keys(), 0, seed is not None, 1), ())
        return derived_key(key, next(self.draws) if seed is None else int(np.float64(seed).view(np.uint64)))

    def lookup(self, name: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise FormatError(f"{name!r} is used, but no input, initialiser or earlier node has that name")
        return value

    def convert_all(self, nodes: Sequence[NodeProto]) -> None:
        for position, node in enumerate(nodes):
            location = self.location or self.prefix + node_label(node, position)
            with located(location):
                results = self._convert(node, location)
                if any(node.output[len(results) :]):
                    raise FormatError(
                        f"{node.op_type} has {len(results)} output(s), but the node names {len(node.output)}"
                    )
                self.values.update((name, value) for name, value in zip(node.output, results, strict=False) if name)

    def _convert(self, node: NodeProto, location: str) -> Sequence[Value | None]:
        # A function's input that its caller left out has a name, but no value.
        operands = [
            self.values[name] if name in self.values else self.lookup(name) if name else None for name in node.input
        ]
        attributes = self._attributes_of(node)
        if (function := self.model.function_of(node)) is not None:
            return replace(self, prefix=f"{location}/")._inline(function, operands, attributes)

        schema = supported_schema(node, self.opsets)
        if schema is None:
            raise UnsupportedError(f"the op {describe_op(node, self.opsets)} is not supported")
        schemas.check_attributes(schema, attributes)
        schemas.check_operands(schema, operands)
        attributes = schemas.default_attributes(schema) | attributes
        narrow = next(filter(None, (narrow_type_of(x) for x in operands if isinstance(x, Node))), None)
        if narrow and schema.name not in _TAKE_NARROW_TYPES:
            raise UnsupportedError(f"{schema.name} of the element type {narrow.name} is not supported")
        if full_name(schema.domain, schema.name) in CONVERTERS:
            return self._apply(schema, operands, attributes, len(node.output))
        body = schemas.function_body(schema, self.opsets[""], attributes, operands, node.output)
        return replace(self, location=location)._inline(body, operands, attributes)

    def _attributes_of(self, node: NodeProto) -> dict[str, AttributeProto]:
        """With those that refer to the enclosing function's filled in, or dropped if its caller gave none."""
        attributes = {}
        for attribute in node.attribute:
            if not attribute.ref_attr_name:
                attributes[attribute.name] = attribute
            elif attribute.ref_attr_name in self.attributes:
                attributes[attribute.name] = renamed = AttributeProto()
                renamed.CopyFrom(self.attributes[attribute.ref_attr_name])
                renamed.name = attribute.name
        return attributes

    def _inline(
        self, function: FunctionProto, operands: Sequence[Value | None], attributes: Mapping[str, AttributeProto]
    ) -> list[Value | None]:
        if any(operands[len(function.input) :]):
            raise FormatError(f"{function.name} takes the inputs {function.input}, but is given {len(operands)}")
        inner = replace(
            self,
            values=ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))),
            opsets={**self.opsets, **read_opsets(function.opset_import)},
            attributes={**{each.name: each for each in function.attribute_proto}, **attributes},
        )
        inner.convert_all(function.node)
        return [inner.values.get(name) for name in function.output]

    def _apply(
        self, schema: OpSchema, operands: Sequence[Value | None], attributes: Mapping[str, AttributeProto], outputs: int
    ) -> Sequence[Value]:
        decoded = {name: read_attribute(each, self.model.data) for name, each in attributes.items()}
        try:
            converter = CONVERTERS[full_name(schema.domain, schema.name)]
            result = converter.convert(Call(schema, operands, decoded, outputs, self), *operands)
        except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
            # Converters check what users get wrong; this is for lengths and ranks that only a damaged file has.
            found = [operand.type if isinstance(operand, Node) else operand for operand in operands]
            raise ShapeError(f"{schema.name} cannot take the inputs {found} with these attributes: {error}") from error
        results = [result] if isinstance(result, Value) else result
        has_more_operands = schema.name in RANDOM_OPS or any(each.HasField("g") for each in attributes.values())
        if has_more_operands or not all(operand is None or _is_small_constant(operand) for operand in operands):
            return results
        return [_folded(each) for each in results]


def _is_small_constant(value: Value) -> bool:
    """Or a shape with open sizes."""
    if not isinstance(value, Node) or not provably(value.size <= _LARGEST_FOLDED):
        return False
    is_joined = value.is_open and isinstance(value.op, ops.Reshape | ops.Concat | ops.Cast)
    return all(map(_is_small_constant, value.operands)) if is_joined else isinstance(value.op, Constant | Size)


def _folded(value: Value) -> Value:
    if not isinstance(value, Node) or not provably(value.size <= _LARGEST_FOLDED):
        return value
    if isinstance(value.op, Constant | DequantizeLinear) or narrow_type_of(value):  # later ops look at how it is stored
        return value
    try:
        return as_node(work_out(value, {}), value.dtype)
    except OpenSizeError:  # it is computed at each call
        return value
