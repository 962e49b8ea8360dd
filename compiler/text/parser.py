"""Text to graph."""

import ast
import inspect
import json
import math
import re
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import UnionType
from typing import Any

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import Error, FormatError
from foldwise.compiler.ir import (
    Array,
    Constant,
    DType,
    Graph,
    Input,
    Iota,
    MissingWeight,
    Node,
    Op,
    Signature,
    State,
    TensorType,
)
from foldwise.compiler.location import located
from foldwise.compiler.text.printer import VERSION

_STRING = r'"(?:[^"\\]|\\.)*+"'
_TYPE = r"\s*:\s*(?P<dtype>\w+)\[(?P<shape>[0-9, ]*)\]"
_COMMENT = r"\s*(?:#.*)?"
_HEADER = re.compile(rf"foldwise-ir\s+([0-9]{{1,9}}){_COMMENT}")
_DECLARATION = re.compile(
    rf"(?P<role>input|state|output)\s+(?P<name>{_STRING})\s*=\s*(?P<node>%\w+)(?:\s*->\s*(?P<update>%\w+))?"
    rf"{_TYPE}{_COMMENT}"
)
_NODE = re.compile(
    rf"(?P<node>%\w+)\s*=\s*(?P<op>\w+)(?:\s*\((?P<operands>[^)]*)\))?(?:\s*\{{(?P<attributes>(?:{_STRING}|[^\"}}])*+)\}})?"
    rf"{_TYPE}(?:\s*@\s*(?P<loc>{_STRING}))?{_COMMENT}"
)
_WORDS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan, **DType.__members__}
_OPS: dict[str, type[Op]] = {
    op.keyword: op
    for op in (Iota, *vars(ops).values())
    if inspect.isclass(op) and issubclass(op, Op) and not inspect.isabstract(op) and op is not ops.Map
}


def parse(text: str, weights: Mapping[str, Array] | None = None, origin: str = "IR text") -> Graph:
    """A constant whose name is not in `weights` becomes a `MissingWeight`."""
    lines = [(f"{origin}:{number}", line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(place, line) for place, line in lines if line and not line.startswith("#")]
    with _reading(origin):
        _check_version(lines[0][1] if lines else "")
    reader = _Reader(weights or {})
    declarations = []
    for place, line in lines[1:]:
        with _reading(place):
            if match := _NODE.fullmatch(line):
                reader.define(match)
            elif match := _DECLARATION.fullmatch(line):
                declarations.append((place, match))
            else:
                raise FormatError(f"expected `%name = op(operands) {{attributes}} : type`, but found {line[:80]!r}")
    for place, match in declarations:
        with _reading(place):
            reader.declare(match)
    with _reading(origin):
        return reader.graph()


@contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise FormatError(error.message, hint=error.hint, location=place) from None
    except (ValueError, SyntaxError, OverflowError, RecursionError, MemoryError) as error:
        raise FormatError(f"cannot read a value: {str(error).partition(' (')[0]}", location=place) from None


def _check_version(line: str) -> None:
    match = _HEADER.fullmatch(line)
    if not match:
        raise FormatError(f"IR text starts with `foldwise-ir {VERSION}`, but found {line[:40]!r}")
    if int(match[1]) != VERSION:
        raise FormatError(f"this is IR text of version {match[1]}, and this release reads version {VERSION}")


class _Reader:
    def __init__(self, weights: Mapping[str, Array]) -> None:
        self.weights = weights
        self.nodes: dict[str, Node] = {}
        self.signature = Signature({}, {}, {})
        self.sources: list[Node] = []
        self.outputs: dict[str, Node] = {}
        self.updates: dict[Node, Node] = {}

    def define(self, match: re.Match[str]) -> None:
        if match["node"] in self.nodes:
            raise FormatError(f"{match['node']} is defined twice")
        declared = _type(match)
        op = self._op(match["op"], _attributes(match["attributes"] or ""), declared)
        operands = [self._node(name) for name in (match["operands"] or "").replace(",", " ").split()]
        try:
            inspect.signature(op.infer).bind(*operands)
        except TypeError:
            raise FormatError(f"{op.mnemonic} cannot take {len(operands)} operand(s)") from None
        with located(json.loads(match["loc"] or '""')):
            node = self.nodes[match["node"]] = op(*operands)
        if node.type != declared:
            raise FormatError(f"{match['node']} is declared as {declared}, but {op.mnemonic} gives {node.type}")

    def declare(self, match: re.Match[str]) -> None:
        role, name, node, declared = match["role"], json.loads(match["name"]), self._node(match["node"]), _type(match)
        types = getattr(self.signature, role + "s")
        if name in types:
            raise FormatError(f"{role} {name!r} is declared twice")
        if (declared.dtype, declared.size) != (node.dtype, node.size):
            raise FormatError(f"{role} {name!r} is declared as {declared}, but {match['node']} is {node.type}")
        types[name] = declared
        if role == "output":
            self.outputs[name] = node
        elif node.op == (Input if role == "input" else State)(name, node.type):
            self.sources.append(node)
        else:
            raise FormatError(f"{match['node']} must be the {role} node named {name!r}")
        if match["update"] and self._node(match["update"]) is not node:
            self.updates[node] = self._node(match["update"])

    def graph(self) -> Graph:
        graph = Graph(self.outputs, self.sources, self.updates, self.signature)
        for name, node in (*graph.inputs.items(), *graph.states.items()):
            if node not in self.sources:
                raise FormatError(f"{node.op.mnemonic} {name!r} has no line in the signature")
        return graph

    def _node(self, name: str) -> Node:
        if name not in self.nodes:
            raise FormatError(f"{name} is used, but no earlier line defines it")
        return self.nodes[name]

    def _op(self, keyword: str, attributes: dict[str, Any], declared: TensorType) -> Op:
        match keyword, list(attributes.items()):
            case "input" | "state", [("name", str(name))]:
                return (Input if keyword == "input" else State)(name, declared)
            case "constant", [("name", str(name))]:
                return Constant(self.weights[name], name) if name in self.weights else MissingWeight(name, declared)
            case "constant", [("values", values)] if _fits(values, tuple[_element_type(declared.dtype), ...]):  # type: ignore[misc]
                with np.errstate(over="ignore"):
                    return Constant(np.array(values, declared.dtype.numpy).reshape(declared.shape))
            case "input" | "state" | "constant", _:
                raise FormatError(f'{keyword} needs {{name="..."}}; a constant may have {{values=(...)}} of its type')
            case _, [] if keyword in ops.FUNCTIONS:
                return ops.Map(keyword)
        if keyword not in _OPS:
            raise FormatError(f"there is no op {keyword!r}" + " with attributes" * (keyword in ops.FUNCTIONS))
        signature = inspect.signature(_OPS[keyword])
        try:
            signature.bind(**attributes)
        except TypeError:
            needed = list(signature.parameters)
            raise FormatError(f"{keyword} takes the attributes {needed}, but found {list(attributes)}") from None
        for name, value in attributes.items():
            if not _fits(value, signature.parameters[name].annotation):
                raise FormatError(f"{value!r} is of the wrong type for {keyword}'s {name}")
        return _OPS[keyword](**attributes)


def _type(match: re.Match[str]) -> TensorType:
    return TensorType(DType.of(match["dtype"]), tuple(map(int, match["shape"].replace(",", " ").split())))


def _element_type(dtype: DType) -> type:
    return float if dtype.is_float else int if dtype.is_integer else bool


def _attributes(text: str) -> dict[str, Any]:
    source = f"attributes({text})"
    call = ast.parse(source, mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise FormatError(f"attributes must be `name=value` pairs, but found {text[:80]!r}")
    return {str(keyword.arg): _value(keyword.value, source) for keyword in call.keywords}


def _value(expression: ast.expr, source: str) -> Any:
    match expression:
        case ast.Constant(str()):
            return json.loads(ast.get_source_segment(source, expression) or "")
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(word) if word in _WORDS:
            return _WORDS[word]
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _value(operand, source), int | float):
            return -number
        case ast.Tuple(elements):
            return tuple(_value(element, source) for element in elements)
    raise FormatError(f"{ast.unparse(expression)[:80]} is not a number, string, type or tuple")


def _fits(value: object, annotation: Any) -> bool:
    if typing.get_origin(annotation) is tuple:
        return isinstance(value, tuple) and all(_fits(each, typing.get_args(annotation)[0]) for each in value)
    if isinstance(annotation, UnionType):
        return isinstance(value, annotation)
    return type(value) is annotation or (annotation is float and type(value) is int)
