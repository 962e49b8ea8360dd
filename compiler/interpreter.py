"""Runs a graph with NumPy, op by op: the oracle that compiled code is held to."""

from collections.abc import Mapping, Sequence

import numpy as np

from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.ir import Array, Node, reachable


def evaluate(results: Sequence[Node], given: Mapping[Node, Array] | None = None) -> list[Array]:
    """The values of `results`, with those of inputs and states `given`. They may be views of what was given."""
    values = dict(given or {})
    nodes = reachable(results, until=values)
    last_user: dict[Node, Node | None] = {operand: node for node in nodes for operand in node.operands}
    last_user.update(dict.fromkeys(results))
    with np.errstate(all="ignore"):
        for node in nodes:
            if node not in values:
                try:
                    values[node] = np.asarray(node.op.evaluate(*(values[operand] for operand in node.operands)))
                except ArgumentError as error:
                    error.location = node.loc or error.location
                    raise
            for operand in node.operands:
                if last_user[operand] is node:
                    values.pop(operand, None)
    return [values[node] for node in results]
