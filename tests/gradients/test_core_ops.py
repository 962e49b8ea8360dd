"""Every core op's gradient against finite differences."""

import inspect
from functools import partial

import numpy as np
import pytest

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Op, reachable
from foldwise.compiler.ops import FUNCTIONS, Window
from foldwise.compiler.ops.reducing import COMBINERS
from tests.gradients.differences import check_core_gradients, core_graph
from tests.support import random

X, Y = random(3, 5), random(3, 5, seed=1)
POSITIVE, WITHIN_ONE = np.abs(X) + 0.5, np.tanh(X) * 0.9
WITH_ZEROS = X * [[1, 1, 1, 1, 1], [1, 1, 0, 1, 1], [1, 0, 1, 0, 1]]
INDICES = [[0, 4, 0, -1], [2, 2, 2, 1], [9, 3, -9, 1]]  # repeated, from the back and out of range
UPDATES = random(3, 4, seed=2)

DOMAINS = {
    "sqrt": [POSITIVE],
    "log": [POSITIVE],
    "log1p": [WITHIN_ONE],
    "pow": [POSITIVE, Y],
    "tan": [WITHIN_ONE],
    "asin": [WITHIN_ONE],
    "acos": [WITHIN_ONE],
    "acosh": [POSITIVE + 1],
    "atanh": [WITHIN_ONE],
}


def scattered(function, x, updates):
    return ops.scatter(x, ops.constant(INDICES), updates, 1, function)


# Each case is a function of nodes, and the values of its arguments. New scalar functions and combiners join unasked.
CASES = {
    **{
        name: (partial(ops.apply, name), *DOMAINS.get(name, [X, Y][: function.arity]))
        for name, function in FUNCTIONS.items()
        if function.accepts(DType.f32) and not function.is_predicate and name != "select"
    },
    **{f"reduce {name}": (partial(ops.reduce, name, axes=[0, 2]), random(2, 3, 2)) for name in COMBINERS},
    **{f"scan {name}": (partial(ops.scan, name, axis=1), X) for name in COMBINERS},
    **{f"scatter {name}": (partial(scattered, name), X, UPDATES) for name in ("set", *COMBINERS)},
    "reduce mul with zeros": (partial(ops.reduce, "mul", axes=[1]), WITH_ZEROS),
    "scan mul with zeros": (partial(ops.scan, "mul", axis=1), WITH_ZEROS),
    "scatter mul with zeros": (partial(scattered, "mul"), WITH_ZEROS, UPDATES * np.eye(3, 4)[::-1]),
    "pow of zero and negatives": (lambda x: ops.add(ops.apply("pow", x, 3), ops.apply("pow", x, 0)), WITH_ZEROS),
    "select": (lambda a, b: ops.select(ops.apply("lt", a, 0), a, b), X, Y),
    "cast": (lambda x: ops.cast(ops.Cast(DType.f64)(x), x.dtype), X),
    "reshape": (lambda x: ops.reshape(x, (5, 1, 3)), X),
    "transpose": (lambda x: ops.transpose(x, (2, 0, 1)), random(2, 3, 4)),
    "transpose of rank 6": (lambda x: ops.transpose(x, (4, 0, 5, 3, 1, 2)), random(2, 2, 1, 3, 2, 2)),
    "roll": (lambda x: ops.roll(x, 1, 2), X),
    "broadcast": (lambda x: ops.broadcast(x, (2, 3, 4, 2)), random(3, 1, 2)),
    "slice": (lambda x: ops.narrow(x, 1, 1, 2, 2), X),
    "slice backwards": (lambda x: ops.narrow(x, 1, 4, 2, -3), X),
    "empty slice": (lambda x: ops.concat([x, ops.narrow(x, 1, 0, 0)], 1), X),
    "pad": (lambda x: ops.pad(x, 1, 2, 1, 7.0), X),
    "unfold": (lambda x: ops.unfold(x, 1, Window(3, 2, 2)), random(2, 10, 2)),
    "overlap_add": (ops.OverlapAdd(1, 10, 2, 2), random(2, 3, 3)),
    "concat": (lambda a, b: ops.concat([a, b, a], 1), X, UPDATES),
    "gather": (lambda x: ops.gather(x, ops.constant(INDICES), 1), X),
    "sort": (lambda x: ops.gather(x, ops.argsort(x, 1), 1), X),
    "attention": (ops.Attention(0.7), random(2, 3, 4), random(2, 4, 5), random(2, 5, 2), random(2, 3, 5)),
    "attention with all options": (
        ops.Attention(0.7, "masked", masks=True, softcap=1.5, has_sinks=True),
        *(random(2, 3, 4), random(2, 4, 5), random(2, 5, 2), random(2, 3, 5), random(2, 3, 1)),
    ),
    "loop": (lambda h, x: ops.loop(lambda h, row: [ops.apply("tanh", ops.mul(h, row)), h], [h], [x])[1], X[0], Y),
    "matmul": (ops.matmul, X, random(5, 2)),
    "matmul of one tensor": (lambda x: ops.matmul(x, x), random(3, 3)),
    "matmul across ranks": (ops.matmul, random(2, 3, 4), random(4, 5)),
    "matmul with crossed batches": (ops.matmul, random(2, 1, 2, 2, 3), random(1, 3, 2, 3, 2)),
}

# Only a pass makes the first, and gradients are taken before any pass. The others read integers or bits.
NOT_DIFFERENTIATED = {ops.Conv, ops.Checked, ops.Dequantize, ops.FromBits, ops.Suppress, ops.TopK}


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name, target):
    function, *arrays = CASES[name]
    check_core_gradients(function, arrays, target)


def test_every_core_op_has_a_case():
    results = [core_graph(function, arrays, "float32")[0].node for function, *arrays in CASES.values()]
    covered = {type(node.op) for node in reachable(results)}
    exported = (getattr(ops, name) for name in ops.__all__)
    core = {
        each for each in exported if inspect.isclass(each) and issubclass(each, Op) and not inspect.isabstract(each)
    }
    assert core - covered - NOT_DIFFERENTIATED == set()
