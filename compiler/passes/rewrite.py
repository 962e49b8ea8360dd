"""The driver of every pass: it rebuilds a graph, and owns order, locations, CSE and dead code."""

from collections.abc import Callable, Hashable, Mapping, Sequence

from foldwise.compiler.ir import Constant, Graph, Node
from foldwise.compiler.location import located
from foldwise.compiler.ops import Reshape
from foldwise.compiler.passes.constants import MOST_SMALL_BYTES

Rule = Callable[[Node], Node | None]
"""Gives a node of the same type to use instead, or `None`. The node's operands are already rewritten."""


def rewrite(graph: Graph, rules: Sequence[Rule], replacements: Mapping[Node, Node] | None = None) -> Graph:
    """Apply `rules` until none answers.

    `replacements` serve passes that must see a node's users: each is built from earlier nodes of `graph`.
    """
    rewriter = _Rewriter(rules)
    for node in graph:
        rewriter.done[node] = rewriter.visit((replacements or {}).get(node, node))

    def bare(node: Node) -> Node:
        """The signature keeps the caller's shapes, so a reshape at the boundary says nothing."""
        return without_reshapes(rewriter.done[node])

    return Graph(
        {name: bare(node) for name, node in graph.outputs.items()},
        [bare(node) for node in (*graph.inputs.values(), *graph.states.values())],
        {bare(state): _shaped_like(bare(value), bare(state)) for state, value in graph.updates.items()},
        graph.signature,
    )


def replace_matches(graph: Graph, match: Rule, rules: Sequence[Rule] = ()) -> Graph:
    """`rewrite`, with `match` asked about each node of the graph as it stands."""
    replacements = {}
    for node in graph:
        with located(node.loc):
            if replacement := match(node):
                replacements[node] = replacement
    return rewrite(graph, rules, replacements) if replacements else graph


def without_reshapes(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        node = node.operands[0]
    return node


def _shaped_like(node: Node, other: Node) -> Node:
    return node if node.shape == other.shape else Node(Reshape(other.shape), (node,), other.type, node.loc)


class _Rewriter:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.done: dict[Node, Node] = {}
        self.interned: dict[Hashable, Node] = {}

    def visit(self, node: Node) -> Node:
        """Recursion is only as deep as a replacement: the graph's own nodes are visited in order."""
        if node not in self.done:
            operands = tuple(self.visit(operand) for operand in node.operands)
            key = (identity_of(node), operands)
            if key not in self.interned:
                self.interned[key] = self._apply_rules(Node(node.op, operands, node.type, node.loc))
            self.done[node] = self.interned[key]
        return self.done[node]

    def _apply_rules(self, node: Node) -> Node:
        with located(node.loc):
            for rule in self.rules:
                if replacement := rule(node):
                    return self.visit(replacement)
        self.done[node] = node
        return node


def identity_of(node: Node) -> Hashable:
    """Numbers are compared by their text or their bits, since `0.0 == -0.0` and `1 == True`."""
    if isinstance(node.op, Constant) and node.type.nbytes <= MOST_SMALL_BYTES:
        return node.type, node.op.name, node.op.array.tobytes()
    return node.op, repr(node.op)
