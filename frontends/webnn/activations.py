"""Activation functions."""

import math

from foldwise.compiler import ops
from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.ir import Node
from foldwise.compiler.nn import activations
from foldwise.compiler.nn.precision import widen
from foldwise.frontends.webnn import checks
from foldwise.frontends.webnn.checks import FLOATS, SIGNED
from foldwise.frontends.webnn.operand import Operand, operator


class Activations:
    @operator
    def clamp(self, input: Operand, *, min_value: float | None = None, max_value: float | None = None) -> Node:
        x = checks.tensor("input", input)
        low = math.nan if min_value is None else checks.element("min_value", min_value, x.dtype)
        high = math.nan if max_value is None else checks.element("max_value", max_value, x.dtype)
        if low > high:
            raise ArgumentError(f"min_value is {low}, which is more than the max_value of {high}")
        for function, bound in (("max", low), ("min", high)):
            if not math.isnan(bound):  # to WebNN too, NaN is no bound
                x = ops.apply(function, x, bound)
        return x

    @operator
    def elu(self, input: Operand, *, alpha: float = 1.0) -> Node:
        return activations.elu(_floats(input), checks.real("alpha", alpha))

    @operator
    def gelu(self, input: Operand) -> Node:
        return activations.gelu(_floats(input))

    @operator
    def hard_sigmoid(self, input: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
        return activations.hard_sigmoid(_floats(input), checks.real("alpha", alpha), checks.real("beta", beta))

    @operator
    def hard_swish(self, input: Operand) -> Node:
        return activations.hard_swish(_floats(input))

    @operator
    def leaky_relu(self, input: Operand, *, alpha: float = 0.01) -> Node:
        return activations.leaky_relu(_floats(input), checks.real("alpha", alpha))

    @operator
    def linear(self, input: Operand, *, alpha: float = 1.0, beta: float = 0.0) -> Node:
        x = _floats(input)
        return ops.cast(ops.add(ops.mul(widen(x), checks.real("alpha", alpha)), checks.real("beta", beta)), x.dtype)

    @operator
    def prelu(self, input: Operand, slope: Operand) -> Node:
        x = checks.tensor("input", input, SIGNED)
        return ops.select(ops.apply("lt", x, 0), ops.mul(x, checks.tensor("slope", slope, [x.dtype])), x)

    @operator
    def relu(self, input: Operand) -> Node:
        return activations.relu(checks.tensor("input", input, SIGNED))

    @operator
    def sigmoid(self, input: Operand) -> Node:
        return activations.sigmoid(_floats(input))

    @operator
    def softplus(self, input: Operand) -> Node:
        return activations.softplus(_floats(input))

    @operator
    def softsign(self, input: Operand) -> Node:
        x = widen(_floats(input))
        return ops.cast(ops.div(x, ops.add(ops.apply("abs", x), 1)), input.node.dtype)

    @operator
    def tanh(self, input: Operand) -> Node:
        return ops.apply("tanh", _floats(input))


def _floats(input: Operand) -> Node:
    return checks.tensor("input", input, FLOATS)
