"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.ir import Node
from foldwise.compiler.nn import activations, recurrent
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.operators.shapes import split_into

# Each function, with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: ops.add(ops.mul(x, alpha), beta), (1, 0)),
    "elu": (activations.elu, (1,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: ops.mul(ops.apply("tanh", ops.mul(x, beta)), alpha), (1, 1)),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (lambda x: ops.div(x, ops.add(ops.apply("abs", x), 1)), ()),
    "tanh": (partial(ops.apply, "tanh"), ()),
    "thresholdedrelu": (lambda x, alpha: ops.select(ops.apply("lt", alpha, x), x, 0), (1,)),
}
_CELLS: dict[str, tuple[type[recurrent.Cell], list[str]]] = {
    "RNN": (recurrent.RNN, ["Tanh"]),
    "GRU": (recurrent.GRU, ["Sigmoid", "Tanh"]),
    "LSTM": (recurrent.LSTM, ["Sigmoid", "Tanh", "Tanh"]),
}


@converts(*_CELLS)
def recurrent_network(call: Call, x: Node, weights: Node, recurrent_weights: Node, *rest: Node | None) -> list[Node]:
    both = ([_of_direction(each, n) for n in range(min(each.shape[0], 3))] for each in (weights, recurrent_weights))
    return run_directions(call, call.schema.name, ops.matmul, x, next(both), next(both), *rest)


def run_directions(
    call: Call,
    name: str,
    multiply: recurrent.Multiply,
    x: Node,
    weights: Sequence[Node],
    recurrent_weights: Sequence[Node],
    biases: Node | None = None,
    lengths: Node | None = None,
    hidden: Node | None = None,
    memory: Node | None = None,
    peepholes: Node | None = None,
) -> list[Node]:
    kind, default_activations = _CELLS[name]
    direction = call.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    if {len(weights), len(recurrent_weights)} != {len(backwards)}:
        found = " and ".join(str(each.type) for each in call.operands[1:3] if isinstance(each, Node))
        raise ShapeError(f"a {direction} network needs weights for {len(backwards)} direction(s), not {found}")
    initial = [hidden, memory][: len(kind.state_names)]
    batch_first = call.choice("layout", 0, 1)
    if batch_first:
        x, initial = ops.move_axis(x, 0, 1), [each and ops.move_axis(each, 0, 1) for each in initial]
    lengths = lengths and ops.checked(lengths, 0, x.shape[0] + 1, f"a sequence length of {call.schema.name}")
    functions = _activations(call, call.get("activations", default_activations * 2))

    sequences, states = [], []
    for index, reverse in enumerate(backwards):
        options: dict[str, Any] = {"activations": [next(functions) for _ in default_activations]}
        if biases is not None:
            halves = [biases.shape[-1] // 2] * 2
            options["bias"], options["recurrent_bias"] = split_into(_of_direction(biases, index), 0, halves)
        if kind is recurrent.GRU:
            options["reset_after"] = bool(call["linear_before_reset"])
        if kind is recurrent.LSTM:
            options["peepholes"] = peepholes and _of_direction(peepholes, index)
            options["couple_gates"] = bool(call["input_forget"])
        cell = kind(weights[index], recurrent_weights[index], multiply=multiply, **options)
        start = [each and _of_direction(each, index) for each in initial]
        sequence, state = recurrent.run(cell, x, start, reverse=reverse, lengths=lengths)
        if lengths is not None:  # ONNX Runtime ends an empty sequence with zeros, whatever it started with
            state = [ops.select(ops.apply("eq", ops.merge_axes(lengths, 1, 0), 0), 0, each) for each in state]
        sequences.append(sequence)
        states.append(state)
    y = ops.stack(sequences, 1)
    last = [ops.stack(each, batch_first) for each in zip(*states, strict=True)]
    return [ops.move_axis(y, 2, 0) if batch_first else y, *last]


def _of_direction(x: Node, index: int) -> Node:
    return ops.reshape(ops.narrow(x, 0, index, 1), x.shape[1:])


def _activations(call: Call, names: list[str]) -> Iterator[recurrent.Activation]:
    """Each function takes the next alpha, and the next beta, only if it needs one."""
    parameters = [iter(call.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    for position, name in enumerate(names):
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        # Gates are clipped. The cell state, which an LSTM's third function takes, is not.
        limit = None if call.schema.name.endswith("LSTM") and position % 3 == 2 else call.get("clip")
        yield partial(_activate, function, list(map(next, parameters, defaults)), limit)
    raise ShapeError(f"the activations {names} are too few for this {call.schema.name}")


def _activate(function: Callable[..., Node], parameters: list[float], limit: float | None, x: Node) -> Node:
    return function(x if limit is None else activations.clamp(x, -limit, limit), *parameters)
