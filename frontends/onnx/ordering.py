"""Puts each node after those whose outputs it reads. ONNX asks for that order, but converters often append a node."""

from collections import ChainMap
from collections.abc import Iterable, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from foldwise.compiler.errors import FormatError

_Names = ChainMap[str, None]


def node_label(node: NodeProto, position: int) -> str:
    return str(node.name) or f"{node.op_type}#{position}"


def sort_graph(graph: GraphProto, weights: Iterable[str], prefix: str) -> None:
    """In place, with its subgraphs. `prefix` starts the location of an error."""
    _sort_subgraph(graph, ChainMap(dict.fromkeys(weights)), prefix)


def sort_function(function: FunctionProto, prefix: str) -> None:
    _sort(function, ChainMap(dict.fromkeys(function.input)), f"{prefix}{function.name}/")
    _sort_attributes(function.attribute_proto, ChainMap(), f"{prefix}{function.name}/")


def _sort_attributes(attributes: Iterable[AttributeProto], outer: _Names, prefix: str) -> list[str]:
    graphs = (each.g for each in attributes if each.type == AttributeProto.GRAPH)
    return [name for graph in graphs for name in _sort_subgraph(graph, outer, prefix)]


def _sort_subgraph(graph: GraphProto, outer: _Names, prefix: str) -> list[str]:
    """Gives the names that it reads from the graphs around it."""
    declared = (*graph.input, *graph.initializer, *(each.values for each in graph.sparse_initializer))
    known = outer.new_child(dict.fromkeys(each.name for each in declared))
    read = _sort(graph, known, prefix)
    return [*read, *(each.name for each in graph.output if each.name not in known.maps[0])]


def _sort(body: GraphProto | FunctionProto, known: _Names, prefix: str) -> list[str]:
    """Adds the nodes' outputs to `known`, and gives the names that they read from outside the body."""
    reads, outer, unknown = [], list[str](), list[str]()
    for position, node in enumerate(body.node):
        inner = _sort_attributes(node.attribute, known, f"{prefix}{node_label(node, position)}/")
        reads.append(names := [name for name in (*node.input, *inner) if name])
        for name in names:
            if name not in known.maps[0]:
                (outer if name in known else unknown).append(name)
        known.maps[0].update(dict.fromkeys(node.output))
    if any(name in known.maps[0] for name in unknown):
        order = _order(body.node, reads, prefix)
        for position, node in enumerate(body.node):
            node.name = node_label(node, position)  # so that errors point to its place in the file
        nodes = GraphProto(node=[body.node[position] for position in order]).node
        del body.node[:]
        body.node.extend(nodes)
    return outer + [name for name in unknown if name not in known.maps[0]]


def _order(nodes: Sequence[NodeProto], reads: Sequence[Sequence[str]], prefix: str) -> list[int]:
    """Of the nodes that are ready, the first in the file goes next."""
    import networkx as nx  # slow to import, and most files are in order

    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if makers.setdefault(name, position) != position:
                raise FormatError(
                    f"the nodes are out of order, and more than one makes {name!r}",
                    location=prefix + node_label(node, position),
                )
    uses: nx.DiGraph[int] = nx.DiGraph()
    uses.add_nodes_from(range(len(nodes)))
    uses.add_edges_from((makers[name], user) for user, names in enumerate(reads) for name in names if name in makers)
    try:
        return list(nx.lexicographical_topological_sort(uses))
    except nx.NetworkXUnfeasible:
        cycle = [node_label(nodes[maker], maker) for maker, _ in nx.find_cycle(uses)]
        raise FormatError(
            f"the node depends on its own output, through the cycle {' -> '.join([*cycle, cycle[0]])}",
            location=prefix + cycle[0],
        ) from None
