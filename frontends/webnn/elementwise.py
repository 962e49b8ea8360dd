"""Arithmetic, comparisons and logic, element by element. Truth is a uint8, and anything but 0 is true."""

import math
from collections.abc import Sequence

from numpy.typing import DTypeLike

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Node
from foldwise.frontends.webnn import checks
from foldwise.frontends.webnn.checks import FLOATS, SIGNED, TRUTH
from foldwise.frontends.webnn.operand import Operand, operator


class Elementwise:
    @operator
    def add(self, a: Operand, b: Operand) -> Node:
        return ops.apply("add", *_pair(a, b))

    @operator
    def sub(self, a: Operand, b: Operand) -> Node:
        return ops.apply("sub", *_pair(a, b))

    @operator
    def mul(self, a: Operand, b: Operand) -> Node:
        return ops.apply("mul", *_pair(a, b))

    @operator
    def div(self, a: Operand, b: Operand) -> Node:
        return ops.apply("div", *_pair(a, b))

    @operator
    def max(self, a: Operand, b: Operand) -> Node:
        return ops.apply("max", *_pair(a, b))

    @operator
    def min(self, a: Operand, b: Operand) -> Node:
        return ops.apply("min", *_pair(a, b))

    @operator
    def pow(self, a: Operand, b: Operand) -> Node:
        return ops.apply("pow", *_pair(a, b))

    @operator
    def abs(self, input: Operand) -> Node:
        return _unary("abs", input, SIGNED)

    @operator
    def neg(self, input: Operand) -> Node:
        return _unary("neg", input, SIGNED)

    @operator
    def sign(self, input: Operand) -> Node:
        return _unary("sign", input, SIGNED)

    @operator
    def ceil(self, input: Operand) -> Node:
        return _unary("ceil", input)

    @operator
    def floor(self, input: Operand) -> Node:
        return _unary("floor", input)

    @operator
    def round_even(self, input: Operand) -> Node:
        return _unary("round", input)

    @operator
    def sqrt(self, input: Operand) -> Node:
        return _unary("sqrt", input)

    @operator
    def exp(self, input: Operand) -> Node:
        return _unary("exp", input)

    @operator
    def log(self, input: Operand) -> Node:
        return _unary("log", input)

    @operator
    def erf(self, input: Operand) -> Node:
        return _unary("erf", input)

    @operator
    def sin(self, input: Operand) -> Node:
        return _unary("sin", input)

    @operator
    def cos(self, input: Operand) -> Node:
        return _unary("cos", input)

    @operator
    def tan(self, input: Operand) -> Node:
        return _unary("tan", input)

    @operator
    def reciprocal(self, input: Operand) -> Node:
        return ops.div(1, checks.tensor("input", input, FLOATS))

    @operator
    def identity(self, input: Operand) -> Node:
        return checks.tensor("input", input)

    @operator
    def cast(self, input: Operand, data_type: DTypeLike) -> Node:
        return ops.cast(checks.tensor("input", input), checks.data_type(data_type))

    @operator
    def equal(self, a: Operand, b: Operand) -> Node:
        return _test("eq", *_pair(a, b))

    @operator
    def not_equal(self, a: Operand, b: Operand) -> Node:
        return _test("ne", *_pair(a, b))

    @operator
    def lesser(self, a: Operand, b: Operand) -> Node:
        return _test("lt", *_pair(a, b))

    @operator
    def lesser_or_equal(self, a: Operand, b: Operand) -> Node:
        return _test("le", *_pair(a, b))

    @operator
    def greater(self, a: Operand, b: Operand) -> Node:
        return _test("lt", *reversed(_pair(a, b)))

    @operator
    def greater_or_equal(self, a: Operand, b: Operand) -> Node:
        return _test("le", *reversed(_pair(a, b)))

    @operator
    def is_nan(self, a: Operand) -> Node:
        return _test("isnan", checks.tensor("a", a, FLOATS))

    @operator
    def is_infinite(self, a: Operand) -> Node:
        return _test("eq", ops.apply("abs", checks.tensor("a", a, FLOATS)), math.inf)

    @operator
    def logical_not(self, a: Operand) -> Node:
        return _test("not", _is_true("a", a))

    @operator
    def logical_and(self, a: Operand, b: Operand) -> Node:
        return _test("and", _is_true("a", a), _is_true("b", b))

    @operator
    def logical_or(self, a: Operand, b: Operand) -> Node:
        return _test("or", _is_true("a", a), _is_true("b", b))

    @operator
    def logical_xor(self, a: Operand, b: Operand) -> Node:
        return _test("xor", _is_true("a", a), _is_true("b", b))

    @operator
    def where(self, condition: Operand, true_value: Operand, false_value: Operand) -> Node:
        if_true = checks.tensor("true_value", true_value)
        if_false = checks.tensor("false_value", false_value, [if_true.dtype])
        return ops.select(_is_true("condition", condition), if_true, if_false)


def _unary(function: str, input: Operand, allowed: Sequence[DType] = FLOATS) -> Node:
    return ops.apply(function, checks.tensor("input", input, allowed))


def _pair(a: Operand, b: Operand) -> tuple[Node, Node]:
    first = checks.tensor("a", a)
    return first, checks.tensor("b, like a,", b, [first.dtype])


def _is_true(role: str, operand: Operand) -> Node:
    return ops.apply("ne", checks.tensor(role, operand, TRUTH), 0)


def _test(function: str, *operands: ops.Operand) -> Node:
    return ops.cast(ops.apply(function, *operands), DType.u8)
