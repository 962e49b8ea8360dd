"""A graph as DOT or SVG, with the nodes of each kernel drawn as a group."""

from collections.abc import Sequence

import graphviz

from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir import Graph, Node
from foldwise.compiler.ops import View
from foldwise.compiler.text.printer import Printer, quote


def draw(graph: Graph, groups: Sequence[tuple[str, Sequence[Node]]], format: str) -> str:
    """A node that several kernels compute is drawn in the first, and a view with its first user."""
    printer, homes = Printer(graph), dict[Node, int]()
    for number, (_, nodes) in reversed(list(enumerate(groups))):
        homes |= dict.fromkeys(nodes, number)
    for node in reversed(list(graph)):
        if isinstance(node.op, View) and (users := [user for user in graph.users(node) if user in homes]):
            homes.setdefault(node, homes[users[0]])

    picture = graphviz.Digraph(node_attr={"fontname": "monospace", "fontsize": "10", "shape": "box"})
    clusters = [
        graphviz.Digraph(f"cluster_{number}", graph_attr={"label": f"kernel {number}: {name}", "bgcolor": "aliceblue"})
        for number, (name, _) in enumerate(groups)
    ]
    names = {node: f"n{number}" for number, node in enumerate(graph)}
    for node, name in names.items():
        style = "dashed" if isinstance(node.op, View) else "solid" if node.operands else "rounded"
        (clusters[homes[node]] if node in homes else picture).node(name, _label(printer.line(node)), style=style)
    for cluster in clusters:
        picture.subgraph(cluster)
    picture.edges((names[operand], names[node]) for operand, node in graph.dag.edges)
    for number, (name, node) in enumerate(graph.outputs.items()):
        picture.node(f"output{number}", _label(f"output {quote(name)}"), style="rounded,bold")
        picture.edge(names[node], f"output{number}")

    try:
        return str(picture.source if format == "dot" else picture.pipe(format=format, encoding="utf-8"))
    except graphviz.ExecutableNotFound:
        raise UnsupportedError("SVG needs Graphviz's `dot` program", hint="install it, or ask for DOT") from None


def _label(text: str) -> str:
    """DOT would read backslashes, angle brackets and entities in a user's names."""
    return str(graphviz.escape(text.replace("&", "&amp;")))
