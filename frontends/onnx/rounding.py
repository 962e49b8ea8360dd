"""16-bit floats are for storage, so a chain of ops on them is computed in f32 and rounded once, at its end.

That is more accurate than rounding after each op, and leaves no cast between ops that the compiler would fuse.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph, Input, Node, reachable
from foldwise.compiler.location import located
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.ops.composite import Composite
from foldwise.compiler.ops.recurrence import body_of

_Bodies = dict[tuple[Graph, tuple[DType, ...]], Graph]
"""By the old body and the new types of its inputs, since the results of one loop must go on sharing a body."""


class _StatedCast(ops.Cast):
    """The mark is on the op, because a loop's body has copies of the nodes. `round_once` leaves none."""


def stated_cast(x: Node, dtype: DType) -> Node:
    """A cast that the model states. Any other to a 16-bit float is dropped, unless it makes an output."""
    return x if x.dtype is dtype else _StatedCast(dtype)(x)


def round_once(results: Sequence[Node]) -> dict[Node, Node]:
    """Each of `results`, rounded to 16 bits only at itself and at the casts that the model states."""
    rebuilt, rounded = _rebuilt(results, {}, {}), {}
    for node in results:
        with located(node.loc):
            rounded[node] = ops.cast(rebuilt[node], node.dtype)
    return rounded


def _rebuilt(roots: Iterable[Node], given: Mapping[Node, Node], bodies: _Bodies) -> dict[Node, Node]:
    rebuilt = dict(given)
    for node in reachable(roots):
        if node not in given:
            with located(node.loc):
                rebuilt[node] = _unrounded(node, [rebuilt[each] for each in node.operands], bodies)
    return rebuilt


def _unrounded(node: Node, operands: list[Node], bodies: _Bodies) -> Node:
    if isinstance(node.op, ops.Cast):
        return ops.cast(operands[0], node.dtype if isinstance(node.op, _StatedCast) else node.dtype.arithmetic)
    if isinstance(node.op, ops.Recurrence):
        return _unrounded_loop(node.op, operands, bodies)
    has_widened = any(new.dtype is not old.dtype for new, old in zip(operands, node.operands, strict=True))
    computes = isinstance(node.op, ops.Map | ops.Reduce | ops.Scan | ops.OverlapAdd | Composite)
    # A matmul takes mixed types, and ops that only move elements take any one type: weights stay as they are stored.
    if computes or (has_widened and not isinstance(node.op, ops.Matmul)):
        operands = list(map(widen, operands))
    return node if tuple(operands) == node.operands else node.op(*operands)


def _unrounded_loop(op: ops.Recurrence, operands: list[Node], bodies: _Bodies) -> Node:
    """The chain goes on from step to step, so states are carried in f32."""
    operands = [*map(widen, operands[: op.states]), *operands[op.states :]]
    key = op.body, tuple(x.dtype for x in operands)
    if key not in bodies:
        inputs = {
            old: Input(name, old.type.with_dtype(new.dtype))()
            for (name, old), new in zip(op.body.inputs.items(), operands, strict=True)
        }
        rebuilt = _rebuilt(op.outputs, inputs, bodies)
        results = [rebuilt[y] for y in op.outputs]
        bodies[key] = body_of([*map(widen, results[: op.states]), *results[op.states :]], list(inputs.values()))
    return replace(op, body=bodies[key])(*operands)
