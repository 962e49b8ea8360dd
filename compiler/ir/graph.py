"""A whole computation: its signature, and its nodes as a networkx graph."""

import copy
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from foldwise.compiler import forks
from foldwise.compiler.errors import ArgumentError, ShapeError
from foldwise.compiler.ir.limits import check_nodes
from foldwise.compiler.ir.node import Node
from foldwise.compiler.ir.signature import Signature
from foldwise.compiler.ir.sizes import symbols_of
from foldwise.compiler.ir.sources import Input, State
from foldwise.compiler.ir.types import TensorType
from foldwise.compiler.ir.values import Values


def reachable(roots: Iterable[Node], until: Container[Node] = ()) -> list[Node]:
    """`roots` and all that they are computed from, operands before their users. It looks no further than `until`."""
    found = dict.fromkeys(roots)
    pending = list(found)
    while pending:
        for operand in () if (node := pending.pop()) in until else node.operands:
            if operand not in found:
                found[operand] = None
                pending.append(operand)
    return sorted(found, key=lambda node: node.serial)


class Graph:
    """Named inputs and outputs, and the nodes between them.

    `inputs` fixes the order of the inputs and keeps those that no output needs; others follow in the order in which
    they were made. It may list states too. `updates` gives, for a state node, the value that it has when the next
    call starts.
    """

    def __init__(
        self,
        outputs: Mapping[str, Node],
        inputs: Sequence[Node] = (),
        updates: Mapping[Node, Node] | None = None,
        signature: Signature | None = None,
    ) -> None:
        if not isinstance(outputs, Mapping) or not all(isinstance(each, Node) for each in outputs.values()):
            raise ArgumentError(
                f"a graph needs a dict of IR nodes, but found {outputs!r:.80}",
                hint="`compile` takes tensors as they are",
            )
        if not outputs:
            raise ArgumentError("a graph needs at least one output")
        self.outputs = dict(outputs)
        self.updates = dict(updates or {})
        for state, value in self.updates.items():
            if not isinstance(state.op, State) or state.type != value.type:
                raise ShapeError(f"an update needs a state and a value of its type, but found {state} and {value}")

        nodes = reachable([*inputs, *self.updates, *self.results])
        check_nodes(len(nodes))
        self._results = set(self.results)

        with forks.briefly_delayed():
            import networkx as nx  # slow to import, and a loaded model needs no graph

        # Edges say who uses what. Operand order is `node.operands`, never the order of the edges.
        self.dag: nx.DiGraph[Node] = nx.DiGraph()
        self.dag.add_nodes_from(nodes)
        self.dag.add_edges_from((operand, node) for node in nodes for operand in node.operands)
        self.inputs = _by_name([*inputs, *self.dag], Input)
        self.states = _by_name([*inputs, *self.dag], State)
        self.signature = signature or Signature(_types(self.inputs), _types(self.outputs), _types(self.states))
        self.signature.check_sizes()
        self._check_symbols(nodes)
        self.starts: Mapping[str, Values] = {}
        """What states hold before the first call, if not zeros. No code depends on it, so passes leave it behind."""

    def starting_from(self, starts: Mapping[str, Values]) -> "Graph":
        for name, values in starts.items():
            if (needed := self.signature.states.get(name)) != values.type:
                raise ShapeError(f"state {name!r} is {needed or 'not in the graph'}, but starts as {values.type}")
        graph = copy.copy(self)
        graph.starts = starts
        return graph

    def _check_symbols(self, nodes: Iterable[Node]) -> None:
        """A call must be able to give every open size a value."""
        given = set(self.signature.symbols)
        for node in (node for node in nodes if node.is_open):
            sizes = (*node.shape, *node.op.open_sizes)
            if unknown := {symbol for size in sizes for symbol in symbols_of(size)} - given:
                raise ShapeError(f"{node} has the open size {unknown.pop()}, but no input has", location=node.loc)

    @property
    def results(self) -> list[Node]:
        """What a call must compute: the outputs, then the updates."""
        return [*self.outputs.values(), *self.updates.values()]

    def users(self, node: Node) -> list[Node]:
        return list(self.dag.successors(node))

    def is_shared(self, node: Node) -> bool:
        """Whether anything needs `node` besides a single user."""
        return len(self.dag.succ[node]) + (node in self._results) > 1

    def __iter__(self) -> Iterator[Node]:
        return iter(self.dag)

    def __len__(self) -> int:
        return len(self.dag)

    def __repr__(self) -> str:
        return f"<Graph of {len(self)} nodes: {list(self.inputs)} -> {list(self.outputs)}>"


def _types(nodes: Mapping[str, Node]) -> dict[str, TensorType]:
    return {name: node.type for name, node in nodes.items()}


def _by_name(nodes: Iterable[Node], kind: type[Input] | type[State]) -> dict[str, Node]:
    named: dict[str, Node] = {}
    for node in nodes:
        if isinstance(node.op, kind) and named.setdefault(node.op.name, node) is not node:
            raise ArgumentError(
                f"two {kind.keyword}s are named {node.op.name!r}; each needs its own name", location=node.loc
            )
    return named


def verify(graph: Graph) -> None:
    """Check what every pass must preserve. A failure is a fault in the compiler, not in the user's graph."""
    seen: set[Node] = set()
    for node in graph:
        if not seen.issuperset(node.operands):
            raise AssertionError(f"{node} comes before one of its operands")
        inferred = node.op.infer(*(operand.type for operand in node.operands))
        if inferred != node.type:
            raise AssertionError(f"{node} should have type {inferred}")
        seen.add(node)
    for role in ("inputs", "outputs", "states"):
        for name, node in getattr(graph, role).items():
            declared = getattr(graph.signature, role)[name]
            if (declared.dtype, declared.size) != (node.dtype, node.size):
                raise AssertionError(f"{name!r} is declared as {declared}, but is {node}")
