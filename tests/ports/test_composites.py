"""Composite ops: their values, their text, their expansion, and the spellings that are recognised as them."""

import math

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops, text
from foldwise.compiler.ir import DType, Graph
from foldwise.compiler.nn import activations as act
from foldwise.compiler.nn.composites import COMPOSITES
from foldwise.compiler.nn.convolution import Pool
from foldwise.compiler.nn.normalization import GroupNorm, LayerNorm, RmsNorm, Softmax
from foldwise.compiler.nn.packed_integers import Unpack
from foldwise.compiler.nn.quantization import DequantizeLinear
from foldwise.compiler.nn.reductions import Mean
from foldwise.compiler.nn.resize import Bilinear
from foldwise.compiler.nn.rope import Rope
from foldwise.compiler.nn.small_floats import Decode
from foldwise.compiler.ops.composite import Composite
from foldwise.compiler.passes.composites import expand_composites
from foldwise.compiler.passes.recognise import recognise_composites
from foldwise.compiler.passes.simplify import simplify
from tests.ports.spellings import NEAR_MISSES, SPELLINGS, X
from tests.support import nmse, random

POSITIONS = np.array([3, 0, 7, 1], np.int32)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1)


def turned(x):
    pairs = (x[..., :3] + 1j * x[..., 3:]) * np.exp(1j * POSITIONS[:, None, None] * 100.0 ** (-np.arange(3) / 3))
    return np.concatenate([pairs.real, pairs.imag], -1)


def stretched(x):
    return np.apply_along_axis(lambda row: np.interp(np.linspace(0, 5, 11), np.arange(6), row), -1, x)


BY_NUMPY = {
    act.LeakyRelu(0.2): lambda x: np.maximum(x, 0.2 * x),
    act.Elu(1.5): lambda x: np.where(x < 0, 1.5 * np.expm1(x), x),
    act.Sigmoid(): lambda x: (np.tanh(x / 2) + 1) / 2,
    act.Silu(): lambda x: x / (1 + np.exp(-x)),
    act.Softplus(): lambda x: np.logaddexp(x, 0),
    act.HardSigmoid(): lambda x: np.clip(x + 3, 0, 6) / 6,
    act.HardSwish(): lambda x: x * np.clip(x + 3, 0, 6) / 6,
    act.Gelu(): lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    act.GeluTanh(): lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    Softmax(1): lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
    Mean((1, 3)): lambda x: x.mean((1, 3), keepdims=True),
    RmsNorm((3,), 0.1): lambda x: x / np.sqrt((x**2).mean(3, keepdims=True) + 0.1),
    LayerNorm((2, 3), 0.1): lambda x: standardised(x, (2, 3)),
    GroupNorm(2, 0.1): lambda x: standardised(x.reshape(2, 2, -1), 2).reshape(x.shape),
    Pool("max", (2, 3), (2, 3), (1, 1), ((0, 0), (0, 0))): lambda x: x.reshape(2, 4, 2, 2, 2, 3).max((3, 5)),
    Pool("mean", (2,), (2,), (1,), ((0, 0),)): lambda x: x.reshape(2, 4, 4, 3, 2).mean(4),
    Bilinear(4, 11, True): stretched,
    Rope(6, False, 100.0): turned,
    DequantizeLinear(): lambda x: (np.trunc(x) - 3) / 4,
    Decode("float4_e2m1fn"): lambda x: np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[np.abs(x).clip(0, 7).astype(int)],
    Unpack(4, True): lambda x: np.stack([(np.trunc(x).clip(0) + 8) % 16 - 8, 0 * x], -1).reshape(2, 4, 4, 12),
}
OPERANDS = {
    Rope: lambda x: [x, ops.constant(POSITIONS)],
    DequantizeLinear: lambda x: [ops.cast(x, DType.i8), ops.constant(0.25, DType.f32), ops.constant(3, DType.i8)],
    Decode: lambda x: [ops.cast(ops.apply("min", ops.apply("abs", x), 7), DType.u8)],
    Unpack: lambda x: [ops.cast(x, DType.u8)],
}


def graph_of(op):
    return Graph({"y": op(*OPERANDS.get(type(op), lambda x: [x])(ops.input("x", (2, 4, 4, 6))))})


def composites_in(graph):
    return [node.op for node in graph if isinstance(node.op, Composite)]


def test_every_composite_has_a_case():
    assert set(map(type, BY_NUMPY)) == set(COMPOSITES)


@pytest.mark.parametrize("op", BY_NUMPY, ids=lambda op: op.keyword)
def test_a_composite_keeps_its_meaning_as_text_and_expanded(op):
    x, graph = 3 * random(2, 4, 4, 6), graph_of(op)
    printer = text.Printer(graph)
    parsed, expanded = text.parse(printer.text(), printer.weights), expand_composites(graph)
    assert (composites_in(parsed), composites_in(expanded)) == ([op], [])
    for each in (parsed, expanded):
        assert nmse(fw.compile(each, "reference")(x), BY_NUMPY[op](x.astype("f8"))) < 1e-12


@pytest.mark.parametrize(
    "op",
    [
        Softmax(4),
        GroupNorm(3, 0.1),
        Pool("median", (2,), (1,), (1,), ((0, 0),)),
        Pool("max", (2, 2), (1,), (1,), ((0, 0),)),
        Bilinear(0, 3),
        Rope(8, False, 100.0),
    ],
    ids=str,
)
def test_attributes_that_do_not_fit_are_refused(op):
    with pytest.raises(fw.ShapeError):
        graph_of(op)


def recognised(y):
    graph = Graph({"y": y}, [X])
    found = recognise_composites(simplify(expand_composites(graph)))
    x = random(2, 3, 5, 8)
    assert nmse(fw.compile(found, "reference")(x), fw.compile(graph, "reference")(x)) < 1e-11
    return composites_in(found)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_recognised(name):
    spell, op = SPELLINGS[name]
    assert recognised(spell(X)) == [op]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_what_only_looks_like_one_is_left(name):
    assert all(isinstance(op, Mean) for op in recognised(NEAR_MISSES[name](X)))


def test_a_norm_that_rounds_each_part_to_16_bits_is_left():
    spell, _ = SPELLINGS["layer norm"]
    assert not any(isinstance(op, LayerNorm) for op in recognised(spell(ops.cast(X, DType.f16))))
