"""Loop and Scan. A loop in the graph is fastest; failing that they are written out, or repeated by a script."""

import itertools
from collections.abc import Callable, Sequence

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.sizes import LARGEST_SIZE, is_open, larger, possibly, provably, usually
from foldwise.compiler.ops.recurrence import VariesByStep
from foldwise.frontends.onnx.call import Call, Context, as_tensor, converts
from foldwise.frontends.onnx.deciding import EveryCall, NeedsCall
from foldwise.frontends.onnx.operators.repeating import repeated_loop
from foldwise.frontends.onnx.operators.sequences import stack, unstack
from foldwise.frontends.onnx.routines import Enclosure
from foldwise.frontends.onnx.values import Value

_MOST_ITERATIONS = 4096
_MOST_UNROLLED_EVENTS = 16


@converts("Loop")
def loop(call: Call, trips: Node | None = None, condition: Node | None = None, *initial: Value) -> Sequence[Value]:
    def one_round(inner: Context, _: Enclosure, number: Node, carried: list[Value]) -> list[Value]:
        return inner.run(call["body"], [number, ops.constant(True), *carried], number)

    stacks = len(call["body"].output) - 1 - len(initial)
    in_the_graph = _if_possible(call, lambda: _in_the_graph(call, trips, condition, initial))
    return in_the_graph or repeated_loop(call, trips, condition, initial, one_round, stacks)


def _if_possible(call: Call, build: Callable[[], Sequence[Value]]) -> Sequence[Value] | None:
    """`None` if only a script could repeat it."""
    try:
        with call.context.decider.attempt():
            return build()
    except (NeedsCall, UnsupportedError):
        if not isinstance(call.context.decider, EveryCall):
            raise
    return None


def _in_the_graph(call: Call, trips: Node | None, condition: Node | None, initial: Sequence[Value]) -> Sequence[Value]:
    count = None if trips is None else call.scalar("M", is_size=True)
    if count is not None and possibly(count <= LARGEST_SIZE) and (condition is None or call.scalar("cond")):
        try:
            with call.context.decider.attempt():
                return _counted_loop(call, larger(count, 0), initial)
        except (VariesByStep, ShapeError) as error:
            if is_open(count) and _may_be_learnt(error):
                raise
    return _unrolled_loop(call, count, condition, initial)


def _may_be_learnt(error: Exception) -> bool:
    """A state that a step makes longer never keeps its size."""
    growths = [new - old for old, new in error.pairs] if isinstance(error, SizesDiffer) else []
    return any(is_open(each) and not (provably(each >= 0) and usually(each) > 0) for each in growths)


def _counted_loop(call: Call, count: int, initial: Sequence[Value]) -> list[Node]:
    """It needs tensors that keep their shapes, and a condition that stays true."""

    def step(*values: Node) -> list[Node]:
        *carried, iteration = values
        arguments = [iteration, ops.constant(True), *carried]
        proceed, *results = map(as_tensor, call.context.run(call["body"], arguments, iteration))
        if not call.context.value(proceed).item():
            raise VariesByStep("the loop's condition does not stay true")
        return results

    return ops.loop(step, list(map(as_tensor, initial)), [ops.iota((count,), 0)])


def _unrolled_loop(call: Call, count: int | None, condition: Node | None, initial: Sequence[Value]) -> list[Value]:
    proceed: Value = condition or ops.constant(True)
    carried, emitted, events = list(initial), [], len(call.context.decider.events)
    for iteration in itertools.count() if count is None else range(count):
        if not call.context.value(as_tensor(proceed)).item():
            break
        _check_iterations(iteration + 1)
        if iteration > 1 and len(call.context.decider.events) - events > _MOST_UNROLLED_EVENTS:
            raise UnsupportedError("each round would need graphs of its own")
        number = ops.constant(iteration, DType.i64)
        proceed, *results = call.context.run(call["body"], [number, proceed, *carried], number)
        carried = results[: len(initial)]
        emitted.append(list(map(as_tensor, results[len(initial) :])))
    if not emitted and call.output_count > len(initial):
        _, *results = call.context.run(call["body"], [ops.constant(0, DType.i64), proceed, *carried])
        return [*carried, *(ops.full((0, *y.shape), 0, y.dtype) for y in map(as_tensor, results[len(initial) :]))]
    return [*carried, *(stack(each, 0) for each in zip(*emitted, strict=True))]


@converts("Scan", limits="opset 8's takes no `sequence_lens`")
def scan(call: Call, *operands: Node) -> list[Node]:
    if call.version >= 9:
        return _scan(call, operands, "scan_input_directions")
    if operands[0] is not None:
        raise UnsupportedError("Scan of opset 8 with sequence_lens is not supported")
    batches = zip(*(unstack(x, 0) for x in operands[1:]), strict=True)
    return [stack(each, 0) for each in zip(*(_scan(call, batch, "directions") for batch in batches), strict=True)]


def _scan(call: Call, operands: Sequence[Node], directions: str) -> list[Node]:
    def setting(name: str, position: int) -> int:
        return int(call[name][position]) if name in call.attributes else 0

    def step(*values: Node) -> list[Node]:
        return list(map(as_tensor, call.context.run(call["body"], values[:-1], values[-1])))

    state_count = len(operands) - call["num_scan_inputs"]
    if not 0 <= state_count < len(operands):
        raise ShapeError(f"Scan needs num_scan_inputs from 1 to {len(operands)}, but found {call['num_scan_inputs']}")
    sequences = []
    for position, x in enumerate(operands[state_count:]):
        x = ops.move_axis(x, setting("scan_input_axes", position), 0)
        sequences.append(ops.flip(x, 0) if setting(directions, position) else x)

    def one_round(inner: Context, enclosure: Enclosure, number: Node, states: list[Value]) -> list[Value]:
        rows = [ops.take(enclosure.capture(x), number, 0) for x in sequences]
        return [ops.constant(True), *inner.run(call["body"], [*states, *rows], number)]

    def in_the_graph() -> Sequence[Node]:
        numbered = [*sequences, ops.iota((count,), 0)]
        try:
            with call.context.decider.attempt():
                return ops.loop(step, states, numbered)
        except VariesByStep:
            return _step_by_step(step, states, numbered)

    states, count, stacks = operands[:state_count], sequences[0].shape[0], len(call["body"].output) - state_count
    found = _if_possible(call, in_the_graph)
    found = found or repeated_loop(call, ops.scalar(count, DType.i64), None, states, one_round, stacks)
    results = list(map(as_tensor, found))
    outputs = results[:state_count]
    for position, y in enumerate(results[state_count:]):
        y = ops.flip(y, 0) if setting("scan_output_directions", position) else y
        outputs.append(ops.move_axis(y, 0, setting("scan_output_axes", position)))
    return outputs


def _step_by_step(step: Callable[..., list[Node]], states: Sequence[Node], sequences: Sequence[Node]) -> list[Node]:
    """As `ops.loop`, but each step is imported by itself, and so may look at its own values."""
    _check_iterations(sequences[0].shape[0])
    emitted = []
    for rows in zip(*(unstack(x, 0) for x in sequences), strict=True):
        results = step(*states, *rows)
        states = results[: len(states)]
        emitted.append(results[len(states) :])
    return [*states, *(ops.stack(parts, 0) for parts in zip(*emitted, strict=True))]


def _check_iterations(count: int) -> None:
    if not 1 <= count <= _MOST_ITERATIONS:
        raise UnsupportedError(f"this loop must be unrolled, so it must run from 1 to {_MOST_ITERATIONS} times")
