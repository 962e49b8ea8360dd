"""Giving a graph's open sizes numbers or narrower ranges."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any

import numpy as np

from foldwise.compiler.errors import ArgumentError, ShapeError
from foldwise.compiler.ir.graph import Graph
from foldwise.compiler.ir.node import Node, Op
from foldwise.compiler.ir.sizes import LARGEST_SIZE, Bindings, Dim, Symbol, provably, substitute, symbols_of
from foldwise.compiler.ir.types import TensorType
from foldwise.compiler.location import located

Dims = Mapping[str, int | range]
"""What users give: a number or a range for some of the named sizes."""

# A size that must be this long is read in windows, as the samples of a sound are, and usually holds many of them.
_LONG_WINDOW, _USUAL_WINDOWS = 256, 128


def bind(graph: Graph, values: Bindings) -> Graph:
    """Numbers that do not suit some node raise its error."""
    if not values:
        return graph
    nodes = bound_nodes(graph, values)
    return Graph(
        {name: nodes[node] for name, node in graph.outputs.items()},
        [nodes[node] for node in (*graph.inputs.values(), *graph.states.values())],
        {nodes[state]: nodes[value] for state, value in graph.updates.items()},
        graph.signature.substitute(values),
    ).starting_from(graph.starts)


def bound_nodes(graph: Graph, values: Bindings) -> dict[Node, Node]:
    nodes: dict[Node, Node] = {}
    bound_body = cache(partial(bind, values=values))  # the results of one loop must go on sharing a body
    for node in graph:
        with located(node.loc):
            nodes[node] = (
                bound_op(node.op, values, bound_body)(*map(nodes.get, node.operands)) if node.is_open else node
            )
    return nodes


def bound_op(op: Op, values: Bindings, bound_body: Callable[[Graph], Graph] | None = None) -> Any:
    def bound(value: Any) -> Any:
        if isinstance(value, Graph):
            return bound_body(value) if bound_body else bind(value, values)
        if isinstance(value, TensorType):
            return value.with_shape(bound(value.shape))
        if isinstance(value, tuple):
            return tuple(map(bound, value))
        return substitute(value, values) if isinstance(value, Dim) else value

    return replace(op, **{each.name: bound(getattr(op, each.name)) for each in fields(op)})


def narrowed(symbol: Symbol, least: int, most: int) -> int:
    """The same size, within those limits too."""
    least, most = max(least, symbol.least), min(most, symbol.most)
    usual = max(symbol.usual, least * (_USUAL_WINDOWS if least >= _LONG_WINDOW and most == LARGEST_SIZE else 1))
    return least if least == most else Symbol(symbol.name, least, most, min(usual, most)).size


def values_of(dims: Dims, symbols: list[Symbol]) -> dict[Symbol, int]:
    if not isinstance(dims, Mapping):
        raise ArgumentError(f"dims must be a dict of sizes by name, but found {dims!r:.80}")
    by_name, values = {symbol.name: symbol for symbol in symbols}, {}
    for name, size in dims.items():
        if name not in by_name:
            raise ArgumentError(f"dims names {name!r}, but the named dimensions of the model's inputs are {[*by_name]}")
        is_number = isinstance(size, int | np.integer) and not isinstance(size, bool)
        wanted = range(size, size + 1) if is_number else size  # type: ignore[arg-type, operator]
        if not isinstance(wanted, range) or not wanted or wanted.step != 1 or wanted.start < 0:
            needed = "a whole number that is not negative, or a range of them in steps of 1"
            raise ArgumentError(f"dimension {name!r} needs {needed}, but found {size!r:.80}")
        symbol = by_name[name]
        if is_number and symbol.most == LARGEST_SIZE and wanted.start >= symbol.least:
            values[symbol] = wanted.start
        elif wanted.start > symbol.most or wanted.stop <= symbol.least:
            raise ArgumentError(f"dimension {name!r} must be from {symbol.least} to {symbol.most}, but found {size}")
        else:
            values[symbol] = narrowed(symbol, wanted.start, wanted.stop - 1)
    return values


def settle(graph: Graph) -> Graph:
    """`graph` for just the sizes at which every op has elements to work on, which is what kernels assume.

    A condition on one size becomes its range, so that later proofs can use it. Others are left for each call.
    """
    if not graph.signature.symbols:
        return graph
    margins = list(dict.fromkeys(margins_of(graph)))
    values = {symbol: _within(symbol, margins) for symbol in graph.signature.symbols}
    try:
        graph = bind(graph, {symbol: size for symbol, size in values.items() if size != symbol.size})
    except ShapeError:  # the conditions contradict each other, so they are all left for each call
        values = {}
    left = dict.fromkeys(substitute(margin, values) for margin in margins)
    signature = replace(graph.signature, margins=tuple(each for each in left if not provably(each >= 0)))
    return Graph(graph.outputs, [*graph.inputs.values(), *graph.states.values()], graph.updates, signature)


def range_in_which(margin: int, symbol: Symbol, around: int) -> range:
    """The values of its one `symbol` for which `margin >= 0`, taken to be one run that includes `around`."""

    def holds(value: int) -> bool:
        return substitute(margin, {symbol: value}) >= 0

    start = symbol.least + bisect_left(range(symbol.least, around), True, key=holds)
    return range(start, around + bisect_left(range(around, symbol.most + 1), True, key=lambda at: not holds(at)))


def margins_of(graph: Graph) -> Iterator[int]:
    """Only views, and the operands of a concat, a scatter or a reduction, may be empty."""
    yield from graph.signature.margins
    for node in graph:
        if node.is_open and node.size != 0:
            is_computed = bool(node.operands) and not node.op.is_view
            nonempty = (
                [node, *node.operands * (node.op.keyword not in ("concat", "scatter", "reduce"))] if is_computed else []
            )
            nonempty += [node] * (node in graph.results)
            sizes = [*node.shape, *(size - 1 for each in nonempty if each.size != 0 for size in each.shape)]
            sizes += node.op.margins(*(operand.type for operand in node.operands))
            yield from (size for size in sizes if isinstance(size, Dim))


def _within(symbol: Symbol, margins: list[int]) -> int:
    """It stays open. Where the conditions leave it no range, they are left for each call."""
    least, most = symbol.least, symbol.most
    for margin in margins:
        if symbols_of(margin) == {symbol} and not provably(margin >= 0):
            for around in (most, least):
                if substitute(margin, {symbol: around}) >= 0:
                    found = range_in_which(margin, symbol, around)
                    least, most = max(least, found.start), min(most, found.stop - 1)
                    break
    return narrowed(symbol, least, most) if least < most else symbol.size
