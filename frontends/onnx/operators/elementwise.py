"""Arithmetic, logic, casts and activations."""

import math
from collections.abc import Callable
from functools import reduce

from foldwise.compiler import ops
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import activations
from foldwise.compiler.nn.division import as_divisor, floored_remainder
from foldwise.compiler.nn.normalization import log_partition
from foldwise.compiler.nn.precision import in_f32, widen
from foldwise.frontends.onnx import idioms
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.narrow_types import NARROW_TYPES, narrow_type_of, widened
from foldwise.frontends.onnx.reading import read_dtype
from foldwise.frontends.onnx.rounding import stated_cast
from foldwise.frontends.onnx.values import Value

_SAME_NAME = (
    *("Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Erf"),
    *("Exp", "Expm1", "Floor", "IsNaN", "Log1p", "Mul", "Neg", "Not", "Or", "Round", "Sign", "Sin", "Sinh"),
    *("Sqrt", "Sub", "Tan", "Tanh", "Xor"),
)
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME} | {
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Where": "select",
}


@converts(*_FUNCTIONS)
def function(call: Call, *operands: Node) -> Node:
    return ops.apply(_FUNCTIONS[call.schema.name], *operands)


@converts("Log")
def logarithm(call: Call, x: Node) -> Node:
    parts = idioms.softmax_denominator(x)
    return log_partition(*parts) if parts else ops.apply("log", x)


@converts("Greater", "GreaterOrEqual")
def greater(call: Call, a: Node, b: Node) -> Node:
    return ops.apply("lt" if call.schema.name == "Greater" else "le", b, a)


@converts("Max", "Min")
def extreme(call: Call, *operands: Node) -> Node:
    return reduce(lambda a, b: ops.apply(call.schema.name.lower(), a, b), operands)


@converts("Sum", "Mean")
def total(call: Call, *operands: Node) -> Node:
    result = reduce(ops.add, map(widen, operands))
    return ops.cast(ops.div(result, len(operands)) if call.schema.name == "Mean" else result, operands[0].dtype)


@converts("Pow")
def power(call: Call, base: Node, exponent: Node) -> Node:
    if ops.uniform_value(exponent) in (2, 3) and exponent.size == 1 and exponent.rank <= base.rank:
        # Exporters write the squares of norms and the cube of GELU like this.
        wide = widen(base)
        square = ops.mul(wide, wide)
        return ops.cast(square if ops.uniform_value(exponent) == 2 else ops.mul(square, wide), base.dtype)
    common = DType.f64 if exponent.dtype.is_float and not base.dtype.is_float else base.dtype.arithmetic
    return ops.cast(ops.apply("pow", ops.cast(base, common), ops.cast(exponent, common)), base.dtype)


@converts("Div")
def quotient(call: Call, a: Node, b: Node) -> Node:
    return ops.apply("div", a, as_divisor(b, "Div"))


@converts("Mod")
def modulo(call: Call, a: Node, b: Node) -> Node:
    b = as_divisor(b, "Mod")
    return ops.apply("rem", a, b) if call.choice("fmod", 0, 1) else floored_remainder(a, b)


@converts("BitShift")
def bit_shift(call: Call, x: Node, amount: Node) -> Node:
    return ops.apply("shl" if call.choice("direction", "LEFT", "RIGHT") == "LEFT" else "shr", x, amount)


@converts("IsInf")
def is_infinite(call: Call, x: Node) -> Node:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if call[name]]
    tests = [ops.apply("eq", x, sign * math.inf) for sign in signs] or [ops.full(x.shape, False, DType.bool)]
    return reduce(lambda a, b: ops.apply("or", a, b), tests)


@converts("Clip")
def clip(call: Call, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    for function, bound in (("max", low or call.get("min")), ("min", high or call.get("max"))):
        if bound is not None:
            x = ops.apply(function, x, ops.reshape(bound, ()) if isinstance(bound, Node) else bound)
    return x


@converts("Cast", "CastLike")
def cast(call: Call, x: Node, like: Node | None = None) -> Node:
    if narrow := narrow_type_of(like) if like else NARROW_TYPES.get(call["to"]):
        return narrow.cast(x, saturate=bool(call.get("saturate", True)))
    return stated_cast(widened(x), like.dtype if like else read_dtype(call["to"]))


@converts("Identity")
def identity(call: Call, x: Value) -> Value:
    return x


@converts("Dropout", limits="inference only")
def dropout(call: Call, x: Node, *unused: Node | None) -> list[Node]:
    if call.scalar("training_mode", False) and call.scalar("ratio", 0.5):
        raise UnsupportedError("Dropout in training mode is random, which is not supported")
    return [x, ops.full(x.shape, 1, DType.bool if call.version >= 10 else x.dtype)]


@converts("PRelu")
def parametric_relu(call: Call, x: Node, slope: Node) -> Node:
    return ops.select(ops.apply("lt", x, 0), ops.mul(x, slope), x)


def _celu(x: Node, call: Call) -> Node:
    negative = ops.mul(ops.apply("expm1", ops.div(x, call["alpha"])), call["alpha"])
    return ops.select(ops.apply("lt", x, 0), negative, x)


def _gelu(x: Node, call: Call) -> Node:
    return activations.gelu(x) if call.choice("approximate", "none", "tanh") == "none" else activations.gelu_tanh(x)


def _shrink(x: Node, call: Call) -> Node:
    wide = x if x.dtype.is_float else ops.cast(x, DType.f64)
    above = ops.select(ops.apply("lt", call["lambd"], wide), ops.sub(wide, call["bias"]), 0)
    return ops.select(ops.apply("lt", wide, -call["lambd"]), ops.add(wide, call["bias"]), above)


def _swish(x: Node, call: Call) -> Node:
    return ops.mul(x, activations.sigmoid(x if call["alpha"] == 1 else ops.mul(x, call["alpha"])))


_ACTIVATIONS: dict[str, Callable[[Node, Call], Node]] = {
    "Celu": _celu,
    "Elu": lambda x, call: activations.elu(x, call["alpha"]),
    "Gelu": _gelu,
    "HardSigmoid": lambda x, call: activations.hard_sigmoid(x, call["alpha"], call["beta"]),
    "HardSwish": lambda x, call: activations.hard_swish(x),
    "LeakyRelu": lambda x, call: activations.leaky_relu(x, call["alpha"]),
    "Mish": lambda x, call: ops.mul(x, ops.apply("tanh", activations.softplus(x))),
    "Reciprocal": lambda x, call: ops.div(1, x),
    "Relu": lambda x, call: activations.relu(x),
    "Selu": lambda x, call: ops.mul(activations.elu(x, call["alpha"]), call["gamma"]),
    "Shrink": _shrink,
    "Sigmoid": lambda x, call: activations.sigmoid(x),
    "Softplus": lambda x, call: activations.softplus(x),
    "Softsign": lambda x, call: ops.div(x, ops.add(ops.apply("abs", x), 1)),
    "Swish": _swish,
    "ThresholdedRelu": lambda x, call: ops.select(ops.apply("lt", call["alpha"], x), x, 0),
}


@converts(*_ACTIVATIONS)
def activation(call: Call, x: Node) -> Node:
    return in_f32(_ACTIVATIONS[call.schema.name])(x, call)
