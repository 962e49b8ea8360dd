"""Graph to text."""

import itertools
import json
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property

from foldwise.compiler.ir import Constant, Graph, MissingWeight, Node, State, Values
from foldwise.compiler.ops import Recurrence

VERSION = 1
_MOST_INLINE_ELEMENTS = 16


def to_text(graph: Graph) -> str:
    return Printer(graph).text()


def quote(text: str) -> str:
    """A string literal in which any name stays on one line, and harmless to a terminal."""
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else json.dumps(c)[1:-1] for c in text) + '"'


def literal(value: object) -> str:
    if isinstance(value, tuple | list):
        return "(" + ",".join(map(literal, value)) + "," * (len(value) == 1) + ")"
    if isinstance(value, bool):
        return str(value).lower()
    return quote(value) if isinstance(value, str) else repr(value)


def attribute_text(attributes: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={literal(value)}" for name, value in attributes.items())


def _bodies_of(graph: Graph) -> list[Graph]:
    return list(dict.fromkeys(node.op.body for node in graph if isinstance(node.op, Recurrence)))


def _all_nodes(graph: Graph) -> Iterator[Node]:
    yield from graph
    for body in _bodies_of(graph):
        yield from _all_nodes(body)


def _weight_key(node: Node) -> Hashable:
    """Bodies that read one weight each have a node for it."""
    return (node.op.name, id(node.op.values)) if isinstance(node.op, Constant) else node


class Printer:
    """Numbers the nodes of a graph, and gives each of its weights a name of its own."""

    def __init__(self, graph: Graph, around: "Printer | None" = None) -> None:
        """A body, or a script's later graph, numbers its nodes afresh but shares the weights of that `around` it."""
        self.graph = graph
        self.names = {node: f"%{number}" for number, node in enumerate(graph)}
        self._bodies = {body: number for number, body in enumerate(_bodies_of(graph))}
        self.weights: dict[str, Values] = around.weights if around else {}
        """Those of constants, and those that states start from."""
        self._weight_names: dict[Hashable, str] = around._weight_names if around else {}
        self._name_weights()

    @cached_property
    def missing(self) -> set[str]:
        """The names of the weights that have no values."""
        return {node.op.name for node in _all_nodes(self.graph) if isinstance(node.op, MissingWeight)}

    def _name_weights(self) -> None:
        numbers = itertools.count(1)

        def add_weight(node: Node, wanted: str, values: Values) -> None:
            if _weight_key(node) not in self._weight_names:
                name = wanted
                while not name or name in self.weights or name in self.missing:
                    name = f"{wanted or 'weight'}#{next(numbers)}"
                self.weights[name], self._weight_names[_weight_key(node)] = values, name

        for node in _all_nodes(self.graph):
            if isinstance(node.op, Constant) and (node.op.name or node.size > _MOST_INLINE_ELEMENTS):
                add_weight(node, node.op.name, node.op.values)
        for name, values in self.graph.starts.items():
            add_weight(self.graph.states[name], name, values)

    def text(self, comments: Mapping[Node, str] | None = None) -> str:
        """`comments` are printed under their nodes."""
        return "\n".join([f"foldwise-ir {VERSION}", *self._sizes(), *self._block(comments or {})]) + "\n"

    def _block(self, comments: Mapping[Node, str]) -> Iterator[str]:
        yield from self._signature()
        unprinted = dict(self._bodies)
        for node in self.graph:
            if isinstance(node.op, Recurrence) and node.op.body in unprinted:
                yield f"body {unprinted.pop(node.op.body)}"
                yield from (f"  {line}" for line in Printer(node.op.body, self)._block({}))
                yield "end"
            yield self.line(node) + (f" @ {quote(node.loc)}" if node.loc else "")
            yield from (f"  # {comment}" for comment in comments.get(node, "").splitlines())

    def line(self, node: Node) -> str:
        operands = f"({', '.join(self.names[operand] for operand in node.operands)})" if node.operands else ""
        attributes = attribute_text(self._attributes(node))
        return f"{self.names[node]} = {node.op.mnemonic}{operands}{attributes and f' {{{attributes}}}'} : {node.type}"

    def _attributes(self, node: Node) -> Mapping[str, object]:
        if isinstance(node.op, Recurrence):
            return {"body": self._bodies[node.op.body], **node.op.attributes}
        if name := self._weight_names.get(_weight_key(node)):
            return {"name": node.op.name, "start": name} if isinstance(node.op, State) else {"name": name}
        if isinstance(node.op, Constant):
            elements = node.op.array.ravel()
            # NumPy prints the fewest digits that give back the same value in the array's own type.
            return {"values": [float(str(x)) for x in elements] if node.dtype.name == "f32" else elements.tolist()}
        return node.op.attributes

    def _sizes(self) -> Iterator[str]:
        signature = self.graph.signature
        for each in signature.symbols:
            yield f"size {quote(each.name)} from {each.least} to {each.most} usually {each.usual}"
        yield from (f"require {margin} >= 0" for margin in signature.margins)
        yield from (f"position {quote(name)} = {literal(sizes)}" for name, sizes in signature.positions.items())

    def _signature(self) -> Iterator[str]:
        graph, signature = self.graph, self.graph.signature
        for name, node in graph.inputs.items():
            yield f"input {quote(name)} = {self.names[node]} : {signature.inputs[name]}"
        for name, node in graph.states.items():
            update = self.names[graph.updates.get(node, node)]
            yield f"state {quote(name)} = {self.names[node]} -> {update} : {signature.states[name]}"
        for name, node in graph.outputs.items():
            yield f"output {quote(name)} = {self.names[node]} : {signature.outputs[name]}"
