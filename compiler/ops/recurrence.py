"""The one op that holds a graph: a loop, whose body takes states from one step to the next."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from foldwise.compiler.errors import ShapeError, SizesDiffer, UnsupportedError
from foldwise.compiler.interpreter import evaluate
from foldwise.compiler.ir import Array, Graph, Input, MissingWeight, Node, Op, Placeholder, Signature, TensorType
from foldwise.compiler.ir.binding import margins_of
from foldwise.compiler.ir.graph import reachable
from foldwise.compiler.ir.limits import check_nodes
from foldwise.compiler.ir.node import sizes_in
from foldwise.compiler.ir.sizes import Dim, in_order, is_open, provably, symbols_of
from foldwise.compiler.ops.checked import Checked
from foldwise.compiler.ops.views import reshape

MOST_NESTING = 8


@dataclass(frozen=True)
class Recurrence(Op):
    """Runs `body` `count` times, and gives its output number `result`.

    The operands are the body's inputs, flattened: the first values of the `states`, then `sequences` of which each
    step sees one row, then what every step sees whole. The body's first outputs are the next states, and the loop gives
    the last value of one of those. Of any other output it gives a row for each step.

    Nodes that differ only in `result` are compiled as one loop.
    """

    keyword = "loop"
    body: Graph = field(repr=False)
    count: int
    states: int
    sequences: int
    result: int

    def infer(self, first: TensorType, *others: TensorType) -> TensorType:
        operands, inputs, outputs = (first, *others), self.inputs, self.outputs
        if is_open(self.states, self.sequences, self.result) or provably(self.count < 0):
            raise ShapeError(f"a loop needs a count that is not negative, and numbers for the rest, but found {self}")
        if self.body.states or not 0 <= self.result < len(outputs):
            raise ShapeError(f"a loop's body needs an output number {self.result}, and can have no state node")
        if not (0 <= self.states <= len(outputs) and 0 <= self.sequences <= len(inputs) - self.states):
            raise ShapeError(f"{self.body} does not have {self.states} state(s) and {self.sequences} sequence(s)")
        needed = [self._flat(x, self.is_sequence(number)) for number, x in enumerate(inputs)]
        if list(operands) != needed:
            raise ShapeError(f"the loop's body needs the operands {needed}, but found {list(operands)}")
        for old, new in zip(inputs[: self.states], outputs, strict=False):
            if (old.dtype, old.size) != (new.dtype, new.size):
                raise ShapeError(f"a state must keep its type, but a step makes {new.type} of {old.type}")
        if self.nesting > MOST_NESTING:
            raise UnsupportedError(f"loops are nested past the limit of {MOST_NESTING}")
        check_nodes(self.node_count)
        return self._flat(outputs[self.result], self.result >= self.states)

    def margins(self, *operands: TensorType) -> Sequence[int]:
        return [self.count - 1, *margins_of(self.body)]

    def evaluate(self, *operands: Array) -> Array:
        inputs, wanted, rows = self.inputs, self.outputs[self.result], []
        results, values = [*self.outputs[: self.states], wanted], list(operands)
        for step in range(operator.index(self.count)):
            seen = (x[step] if self.is_sequence(number) else x for number, x in enumerate(values))
            given = {node: x.reshape(node.shape) for node, x in zip(inputs, seen, strict=True)}
            *values[: self.states], row = evaluate(results, given)
            rows += [row] * (self.result >= self.states)
        if self.result < self.states:
            return values[self.result].reshape(wanted.size)
        return np.array(rows, wanted.dtype.numpy).reshape(self.count, wanted.size)

    @property
    def inputs(self) -> list[Node]:
        return list(self.body.inputs.values())

    @property
    def outputs(self) -> list[Node]:
        return list(self.body.outputs.values())

    @property
    def open_sizes(self) -> list[Dim]:
        return sizes_in((self.count, *(symbol.size for symbol in self.body.signature.symbols)))

    @cached_property
    def nesting(self) -> int:
        return 1 + max((node.op.nesting for node in self.body if isinstance(node.op, Recurrence)), default=0)

    @cached_property
    def node_count(self) -> int:
        """With those of inner loops, which may share a body but are each compiled."""
        return len(self.body) + sum(node.op.node_count for node in self.body if isinstance(node.op, Recurrence))

    def is_sequence(self, operand: int) -> bool:
        return self.states <= operand < self.states + self.sequences

    def _flat(self, node: Node, has_rows: bool) -> TensorType:
        return node.type.with_shape((self.count, node.size) if has_rows else (node.size,))


class VariesByStep(UnsupportedError):
    """While a body was being built, something needed the values of one step."""


@dataclass(frozen=True)
class Traced(Placeholder):
    """What a step is given, while `loop` builds the body."""

    keyword = "step"

    def evaluate(self) -> Array:
        raise VariesByStep("a value is needed here, but it differs from one step of a loop to the next")


def loop(step: Callable[..., Sequence[Node]], states: Sequence[Node], sequences: Sequence[Node]) -> list[Node]:
    """The last states, and then each further result of `step`, stacked on a new first axis.

    `step` takes the states and a row of each sequence, and first gives the next states. It may use any other node:
    what does not vary is computed before the loop, and constants stay in the body, where they are weights.
    """
    count = sequences[0].type.extent(0)
    if lengths := [(count, x.shape[0]) for x in sequences if x.type.extent(0) != count]:
        raise SizesDiffer(f"sequences must be equally long, but found {[x.type for x in sequences]}", lengths)
    if count == 1:  # tracing looks at the whole graph so far, which a chain of single cells cannot afford
        results = step(*states, *(reshape(x, x.shape[1:]) for x in sequences))
        return [*results[: len(states)], *(reshape(y, (1, *y.shape)) for y in results[len(states) :])]
    traced = [Traced("", each)() for each in (*(x.type for x in states), *(x.type.with_axis(0) for x in sequences))]
    results = step(*traced)
    _check_states([x.type for x in states], [y.type for y in results[: len(states)]])

    captured = _captured(results, traced)
    inputs = {x: Input(str(number), x.type)() for number, x in enumerate([*traced, *captured])}
    body = body_of(substituted(results, inputs), list(inputs.values()))
    operands = [reshape(x, [x.size]) for x in states]
    operands += [reshape(x, (count, math.prod(x.shape[1:]))) for x in sequences]
    operands += [reshape(x, [x.size]) for x in captured]
    shapes = [(count,) * (number >= len(states)) + y.shape for number, y in enumerate(results)]
    giving = partial(Recurrence, body, count, len(states), len(sequences))
    return [reshape(giving(number)(*operands), shape) for number, shape in enumerate(shapes)]


def _check_states(needed: Sequence[TensorType], found: Sequence[TensorType]) -> None:
    if found != needed:
        shapes = zip(needed, found, strict=False)
        pairs = [(a, b) for old, new in shapes for a, b in zip(old.shape, new.shape, strict=False) if a != b]
        raise SizesDiffer(f"a step must give states of {needed}, but found {found}", pairs)


def body_of(outputs: Sequence[Node], inputs: Sequence[Node]) -> Graph:
    named = {str(number): y for number, y in enumerate(outputs)}
    types = {x.op.name: x.type for x in inputs if isinstance(x.op, Input)}
    enclosing = enclosing_sizes([*inputs, *outputs])
    signature = Signature(types, {name: y.type for name, y in named.items()}, {}, enclosing=enclosing)
    return Graph(named, inputs, signature=signature)


def enclosing_sizes(roots: Iterable[Node]) -> tuple[int, ...]:
    """Each named size that a body of those nodes takes from the graph around it."""
    sizes = (size for node in reachable(roots) if node.is_open for size in (*node.shape, *node.op.open_sizes))
    return tuple(symbol.size for symbol in in_order(symbol for size in sizes for symbol in symbols_of(size)))


def substituted(results: Sequence[Node], given: Mapping[Node, Node]) -> list[Node]:
    """`results`, computed from other nodes of the same types. What depends on none of those stays the same node."""
    new = dict(given)
    for node in reachable(results):
        if node not in new and any(x in new for x in node.operands):
            new[node] = Node(node.op, tuple(new.get(x, x) for x in node.operands), node.type, node.loc)
    return [new.get(node, node) for node in results]


def _captured(results: Sequence[Node], traced: Sequence[Node]) -> list[Node]:
    """What the steps read that is the same for all of them, and yet not constant."""
    varying, from_outside, read = set(traced), set[Node](), list(results)
    for node in reachable(results):
        is_steps_own_check = isinstance(node.op, Checked) and node.serial > traced[0].serial  # no step, no check
        if node in varying or is_steps_own_check or not varying.isdisjoint(node.operands):
            varying.add(node)
            read += node.operands
        elif not from_outside.isdisjoint(node.operands) or (
            isinstance(node.op, Placeholder) and not isinstance(node.op, MissingWeight)
        ):
            from_outside.add(node)
    return [node for node in dict.fromkeys(read) if node in from_outside]
