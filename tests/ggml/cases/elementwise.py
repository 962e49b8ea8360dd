import math

import numpy as np

from tests.ggml.case import EXACT, HALF, case, indices
from tests.support import random


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


SMOOTH = {
    "abs": np.abs,
    "cos": np.cos,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "exp": np.exp,
    "expm1": np.expm1,
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_quick": lambda x: x * sigmoid(1.702 * x),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "sin": np.sin,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sqr": np.square,
    "tanh": np.tanh,
}
STEPPED = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round": lambda x: np.sign(x) * np.floor(np.abs(x) + 0.5),
    "sgn": np.sign,
    "step": lambda x: x > 0,
    "trunc": np.trunc,
}
GATES = {"reglu": "relu", "geglu": "gelu", "swiglu": "silu", "geglu_erf": "gelu_erf", "geglu_quick": "gelu_quick"}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}

X, Y = 3 * random(2, 3, 10), 3 * random(2, 3, 10, seed=1)
TIES = np.array([-2.5, -1.5, -0.5, -0.3, 0, 0.49999997, 0.5, 1.5, 2.5, 2.7, 8388609], "float32")


def table_nmse(name):
    return HALF if name in ("gelu", "gelu_quick") else EXACT


def gated(name, activation):
    f, details = SMOOTH[activation], {"ggml_nmse": table_nmse(activation)}
    yield case(name, X, gives=lambda x: f(x[..., :5]) * x[..., 5:], **details)
    yield case(f"{name}_swapped", X, gives=lambda x: f(x[..., 5:]) * x[..., :5], **details)
    yield case(f"{name}_split", X, Y, gives=lambda x, y: f(x) * y, **details)


def tiling(name, f):
    return case(name, random(2, 6, 4, 6), random(3, 1, 2), gives=lambda a, b: f(a, np.tile(b, (2, 2, 4, 3))))


def xielu(x):
    above = np.logaddexp(0, 0.6) * x * x
    below = (np.expm1(np.minimum(x, -1e-6)) - x) * (0.5 + np.logaddexp(0, 0.8))
    return np.where(x > 0, above, below) + 0.5 * x


def swiglu_oai(x, y):
    gate = np.minimum(x, 2)
    return gate * sigmoid(1.7 * gate) * (np.clip(y, -2, 2) + 1)


CASES = [
    *(case(name, X, gives=f, ggml_nmse=table_nmse(name)) for name, f in SMOOTH.items()),
    *(case(name, TIES[:-1], gives=f) for name, f in STEPPED.items()),
    case("round", TIES[-1:], gives=lambda x: x, note="odd-whole"),
    case("sqrt", np.abs(X), gives=np.sqrt),
    case("log", np.abs(X), gives=np.log),
    case("unary", X, "tanh", gives=np.tanh),
    case("silu", X.astype("float16"), gives=SMOOTH["silu"], ggml_nmse=HALF, note="f16"),
    case("softplus", np.array([-100, 100], "float32"), gives=SMOOTH["softplus"], note="large"),
    case("leaky_relu", X, 0.1, False, gives=lambda x: np.where(x > 0, x, 0.1 * x)),
    case("leaky_relu", X, 0.1, True, gives=lambda x: np.where(x > 0, x, 0.1 * x), note="inplace"),
    case("xielu", X, 0.8, 0.6, 0.5, -1e-6, gives=xielu),
    *(each for name, activation in GATES.items() for each in gated(name, activation)),
    case("glu", X, "reglu", True, gives=lambda x: np.maximum(x[..., 5:], 0) * x[..., :5]),
    case("glu_split", X, Y, "reglu", gives=lambda x, y: np.maximum(x, 0) * y),
    case("swiglu_oai", X, Y, 1.7, 2.0, gives=swiglu_oai),
    case("swiglu_clamp", X, Y, 2.0, gives=lambda x, y: SMOOTH["silu"](np.minimum(x, 2)) * np.clip(y, -2, 2)),
    *(tiling(name, f) for name, f in BINARY.items()),
    case("add", X.astype("float16"), random(10), gives=np.add, ggml_nmse=HALF, note="f16-and-f32"),
    case("add", random(3, 4), random(1, 1, 1, 4), gives=lambda a, b: a + b[0, 0], note="trailing-ones"),
    case("add", indices([[1, 2], [3, 4]]), indices([10, 20]), gives=np.add, in_ggml=False, note="i32"),
    case(
        "mul",
        random(2, 4, 2, 3, 2, 6),
        random(2, 1, 3, 1, 3),
        gives=lambda a, b: a * np.tile(b, (2, 2, 1, 2, 2)),
        in_ggml=False,
        note="rank-6",
    ),
    case("add_cast", X.astype("float16"), Y, "f32", gives=np.add),
    case(
        "add_id",
        random(2, 3, 5),
        random(4, 5),
        indices([[3, 0, -1], [1, 1, 2]]),
        gives=lambda a, b, ids: a + b[ids] * (ids >= 0)[..., None],
    ),
    case("scale", X, -0.5, gives=lambda x: x * -0.5),
    case("scale_bias", X, 2.0, 3.0, gives=lambda x: x * 2 + 3),
    case("clamp", X, -1.0, 2.0, gives=lambda x: np.clip(x, -1, 2)),
    case("fill", X, 1.5, gives=lambda x: np.full_like(x, 1.5)),
    case("cast", X, "f16", gives=lambda x: x.astype("float16"), note="f16"),
    case("cast", X, "i32", gives=np.trunc, note="i32"),
    case("arange", 0.5, 4.0, 0.75, gives=lambda: np.arange(0.5, 4, 0.75)),
]
