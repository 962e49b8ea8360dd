"""One valid call of each operator, with its answer in NumPy. Arrays among the arguments become inputs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.support import random


@dataclass(frozen=True)
class Call:
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    answers: list[np.ndarray]


def call(*arguments, gives, **options):
    return Call(arguments, options, [np.asarray(each) for each in (gives if isinstance(gives, list) else [gives])])


def declared(builder, value, inputs):
    """`value` with an input of `builder` in place of each array. `inputs` collects the arrays by name."""
    if isinstance(value, list | tuple):
        return [declared(builder, item, inputs) for item in value]
    if isinstance(value, dict):
        return {name: declared(builder, item, inputs) for name, item in value.items()}
    if not isinstance(value, np.ndarray):
        return value
    name = f"input{len(inputs)}"
    inputs[name] = value
    return builder.input(name, value.shape, value.dtype)


def u8(values):
    return np.asarray(values, np.uint8)


def i32(values):
    return np.asarray(values, np.int32)


def f32(values):
    return np.asarray(values, np.float32)


def erf(x):
    return np.vectorize(math.erf)(x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def gru_step(x, weights, recurrent, hidden):
    (xz, xr, xn), (hz, hr, hn) = np.split(x @ weights.T, 3, 1), np.split(hidden @ recurrent.T, 3, 1)
    update = sigmoid(xz + hz)
    return update * hidden + (1 - update) * np.tanh(xn + sigmoid(xr + hr) * hn)


def lstm_step(x, weights, recurrent, hidden, cell):
    admit, emit, retain, new = np.split(x @ weights.T + hidden @ recurrent.T, 4, 1)
    cell = sigmoid(retain) * cell + sigmoid(admit) * np.tanh(new)
    return [sigmoid(emit) * np.tanh(cell), cell]


X, ROW, MATRIX = random(3, 4), random(4), random(4, 2)
POSITIVE = np.abs(X) + 0.5
LEVELS, LEVEL = i32([[1, 2, 3], [3, 2, 1]]), i32([2])
TRUTHS, TRUTH = u8([[0], [7]]), u8([0, 255])
ODDITIES = f32([np.nan, np.inf, -np.inf, 0, 3e38])
IMAGE, FILTER, CHANNELS = random(2, 3, 4, 6), random(2, 3, 3, 3), random(3)
BY_CHANNEL = CHANNELS[:, None, None]
BLOCKS = IMAGE.reshape(2, 3, 2, 2, 3, 2)
POOL = {"window_dimensions": [2, 2], "strides": [2, 2]}
STEPS, HIDDEN, CELL, NOTHING = random(2, 3, 4), random(3, 2), random(3, 2, seed=1), np.zeros((3, 2))
GRU, LSTM = (random(6, 4), random(6, 2)), (random(8, 4), random(8, 2))

ELEMENTWISE = {
    "add": call(X, ROW, gives=X + ROW),
    "sub": call(X, ROW, gives=X - ROW),
    "mul": call(X, ROW, gives=X * ROW),
    "div": call(X, ROW, gives=X / ROW),
    "max": call(X, ROW, gives=np.maximum(X, ROW)),
    "min": call(X, ROW, gives=np.minimum(X, ROW)),
    "pow": call(POSITIVE, ROW, gives=POSITIVE**ROW),
    **{name: call(X, gives=getattr(np, name)(X)) for name in ("abs", "ceil", "cos", "exp", "floor", "sign", "sin")},
    **{name: call(POSITIVE, gives=getattr(np, name)(POSITIVE)) for name in ("log", "reciprocal", "sqrt", "tan")},
    "neg": call(X, gives=-X),
    "erf": call(X, gives=erf(X)),
    "identity": call(X, gives=X),
    "round_even": call(f32([-2.5, -1.5, 0.5, 1.5, 2.5, 2.6, 2**23 + 1]), gives=f32([-2, -2, 0, 2, 2, 3, 2**23 + 1])),
    "cast": call(f32([-1.9, 1.9, 300]), "int32", gives=i32([-1, 1, 300])),
    "equal": call(LEVELS, LEVEL, gives=u8(LEVELS == 2)),
    "not_equal": call(LEVELS, LEVEL, gives=u8(LEVELS != 2)),
    "greater": call(LEVELS, LEVEL, gives=u8(LEVELS > 2)),
    "greater_or_equal": call(LEVELS, LEVEL, gives=u8(LEVELS >= 2)),
    "lesser": call(LEVELS, LEVEL, gives=u8(LEVELS < 2)),
    "lesser_or_equal": call(LEVELS, LEVEL, gives=u8(LEVELS <= 2)),
    "is_nan": call(ODDITIES, gives=u8([1, 0, 0, 0, 0])),
    "is_infinite": call(ODDITIES, gives=u8([0, 1, 1, 0, 0])),
    "logical_not": call(TRUTH, gives=u8([1, 0])),
    "logical_and": call(TRUTHS, TRUTH, gives=u8([[0, 0], [0, 1]])),
    "logical_or": call(TRUTHS, TRUTH, gives=u8([[0, 1], [1, 1]])),
    "logical_xor": call(TRUTHS, TRUTH, gives=u8([[0, 1], [1, 0]])),
    "where": call(TRUTHS, LEVELS, LEVEL, gives=i32([[2, 2, 2], [3, 2, 1]])),
    "quantize_linear": call(f32([1, 3, -9, 900]), f32([2, 1]), u8([4, 5]), gives=u8([4, 6, 0, 255])),
    "dequantize_linear": call(u8([4, 6, 0, 255]), f32([2, 1]), u8([4, 5]), gives=f32([0, 4, -5, 250])),
}

ACTIVATIONS = {
    "clamp": call(X, min_value=-0.5, max_value=0.25, gives=X.clip(-0.5, 0.25)),
    "elu": call(X, alpha=0.5, gives=np.where(X < 0, 0.5 * np.expm1(X), X)),
    "gelu": call(X, gives=X * (1 + erf(X / math.sqrt(2))) / 2),
    "hard_sigmoid": call(X, alpha=0.7, beta=0.4, gives=(0.7 * X + 0.4).clip(0, 1)),
    "hard_swish": call(3 * X, gives=X * (3 * X + 3).clip(0, 6) / 2),
    "leaky_relu": call(X, alpha=0.1, gives=np.where(X < 0, 0.1 * X, X)),
    "linear": call(X, alpha=2, beta=-1, gives=2 * X - 1),
    "prelu": call(X, ROW, gives=np.where(X < 0, ROW * X, X)),
    "relu": call(X, gives=X.clip(0)),
    "sigmoid": call(X, gives=sigmoid(X)),
    "softplus": call(X, gives=np.logaddexp(X, 0)),
    "softsign": call(X, gives=X / (1 + np.abs(X))),
    "tanh": call(X, gives=np.tanh(X)),
    "softmax": call(X, 0, gives=np.exp(X) / np.exp(X).sum(0)),
}

REDUCTIONS = {
    "reduce_l1": call(X, axes=[], gives=np.abs(X)),
    "reduce_l2": call(X, axes=[1], gives=np.linalg.norm(X, axis=1)),
    "reduce_log_sum": call(POSITIVE, gives=np.log(POSITIVE.sum())),
    "reduce_log_sum_exp": call(100 * X, axes=[0], gives=np.logaddexp.reduce(100 * X, 0)),
    "reduce_max": call(X, axes=[1], keep_dimensions=True, gives=X.max(1, keepdims=True)),
    "reduce_mean": call(IMAGE, axes=[3, 0], gives=IMAGE.mean((0, 3))),
    "reduce_min": call(LEVELS, axes=[0], gives=LEVELS.min(0)),
    "reduce_product": call(LEVELS, gives=i32(36)),
    "reduce_sum": call(X, axes=[0], gives=X.sum(0)),
    "reduce_sum_square": call(X, axes=[1], gives=(X * X).sum(1)),
    "arg_max": call(X, 1, output_data_type="int64", gives=X.argmax(1)),
    "arg_min": call(X, 0, keep_dimensions=True, gives=i32(X.argmin(0, keepdims=True))),
    "cumulative_sum": call(LEVELS, 1, exclusive=True, reversed=True, gives=i32([[5, 3, 0], [3, 1, 0]])),
}

REARRANGEMENTS = {
    "concat": call([X, POSITIVE], 1, gives=np.hstack([X, POSITIVE])),
    "expand": call(ROW, [2, 3, 4], gives=np.tile(ROW, (2, 3, 1))),
    "pad": call(X, [1, 0], [2, 3], mode="reflection", value=1, gives=np.pad(X, [(1, 2), (0, 3)], "reflect")),
    "reshape": call(X, [2, 1, 6], gives=X.reshape(2, 1, 6)),
    "reverse": call(X, axes=[1], gives=X[:, ::-1]),
    "slice": call(X, [1, 1], [2, 3], strides=[1, 2], gives=X[1:, 1::2]),
    "split": call(X, [1, 3], axis=1, gives=[X[:, :1], X[:, 1:]]),
    "tile": call(X, [2, 3], gives=np.tile(X, (2, 3))),
    "transpose": call(IMAGE, permutation=[2, 0, 3, 1], gives=IMAGE.transpose(2, 0, 3, 1)),
    "triangular": call(X, upper=False, diagonal=1, gives=np.tril(X, 1)),
    "gather": call(X, i32([[-1, 99], [0, -99]]), axis=1, gives=X[:, [[3, 3], [0, 0]]]),
    "gather_elements": call(LEVELS, i32([[1, 0, -1]]), axis=0, gives=i32([[3, 2, 1]])),
    "gather_nd": call(X, i32([[2, 1], [0, 99]]), gives=X[[2, 0], [1, 3]]),
    "scatter_elements": call(LEVELS, i32([[2], [0]]), i32([[8], [9]]), axis=1, gives=i32([[1, 2, 8], [9, 2, 1]])),
    "scatter_nd": call(LEVELS, i32([[-1]]), i32([[7, 8, 9]]), gives=i32([[1, 2, 3], [7, 8, 9]])),
}

LAYERS = {
    "matmul": call(STEPS, MATRIX, gives=STEPS @ MATRIX),
    "gemm": call(MATRIX, X, c=CHANNELS, alpha=2, beta=3, a_transpose=True, b_transpose=True,
                 gives=2 * (X @ MATRIX).T + 3 * CHANNELS),
    "conv2d": call(IMAGE, FILTER, strides=[1, 2], dilations=[1, 1], padding=[0, 0, 0, 0], groups=1,
                   gives=np.einsum("nchwij,ocij->nohw", sliding_window_view(IMAGE, (3, 3), (2, 3)), FILTER)[..., ::2]),
    "conv_transpose2d": call(IMAGE, FILTER.swapaxes(0, 1), strides=[3, 3], output_sizes=[12, 18],
                             gives=np.einsum("nchw,ocij->nohiwj", IMAGE, FILTER).reshape(2, 2, 12, 18)),
    "average_pool2d": call(IMAGE, **POOL, gives=BLOCKS.mean((3, 5))),
    "l2_pool2d": call(IMAGE, **POOL, output_sizes=[2, 3], gives=np.sqrt((BLOCKS**2).sum((3, 5)))),
    "max_pool2d": call(IMAGE, **POOL, gives=BLOCKS.max((3, 5))),
    "resample2d": call(IMAGE, mode="linear", scales=[0.5, 0.5], gives=BLOCKS.mean((3, 5))),
    "batch_normalization": call(IMAGE, CHANNELS, CHANNELS**2, bias=CHANNELS, epsilon=0.1,
                                gives=(IMAGE - BY_CHANNEL) / np.sqrt(BY_CHANNEL**2 + 0.1) + BY_CHANNEL),
    "instance_normalization": call(IMAGE, scale=CHANNELS, gives=standardised(IMAGE, (2, 3)) * BY_CHANNEL),
    "layer_normalization": call(X, scale=ROW, bias=-ROW, gives=standardised(X, 1) * ROW - ROW),
    "gru_cell": call(X, *GRU, HIDDEN, 2, gives=gru_step(X, *GRU, HIDDEN)),
    "lstm_cell": call(X, *LSTM, HIDDEN, CELL, 2, gives=lstm_step(X, *LSTM, HIDDEN, CELL)),
    "gru": call(STEPS, *(each[None] for each in GRU), 2, 2, direction="backward",
                gives=gru_step(STEPS[0], *GRU, gru_step(STEPS[1], *GRU, NOTHING))[None]),
    "lstm": call(STEPS, *(each[None] for each in LSTM), 2, 2, initial_cell_state=CELL[None],
                 gives=[s[None] for s in lstm_step(STEPS[1], *LSTM, *lstm_step(STEPS[0], *LSTM, NOTHING, CELL))]),
}  # fmt: skip

CALLS = ELEMENTWISE | ACTIVATIONS | REDUCTIONS | REARRANGEMENTS | LAYERS
