"""Nodes that a file has out of order."""

import itertools

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends.onnx.reading import read_model
from tests.onnx.support import compiled, parse

X = np.float32([1, -2])


def test_any_order_of_a_graph_its_subgraph_and_its_function():
    outer = [
        "a = Neg(x)",
        "b = local.Cube(x)",
        "y = If<then_branch = t () => (u) { %s }, else_branch = e () => (a) {}>(yes)",
    ]
    for step, nodes in zip(itertools.cycle((1, -1)), itertools.permutations(outer)):
        branch = " ".join(["s = Add(a, b)", "u = Mul(s, a)"][::step])
        cube = " ".join(["r = Mul(p, p)", "q = Mul(r, p)"][::step])
        proto = parse(
            f"""g (float[2] x) => (y) <bool yes = {{1}}> {{ {" ".join(nodes) % branch} }}
            <domain: "local", opset_import: ["": 18]> Cube (p) => (q) {{ {cube} }}"""
        )
        before = proto.SerializeToString()
        np.testing.assert_array_equal(compiled(proto)(X), (X**3 - X) * -X)
        assert proto.SerializeToString() == before


def test_a_subgraph_may_give_an_outer_name_or_reuse_one():
    text = """g (float[2] x) => (y) <bool yes = {1}> {
        y = If<then_branch = t () => (y) { y = Neg(x) }, else_branch = e () => (x) {}>(yes)
        y = If<then_branch = t () => (late) {}, else_branch = e () => (x) {}>(yes)
    }"""
    first, second = (parse(text) for _ in range(2))
    del first.graph.node[1], second.graph.node[0]
    second.graph.node.add(op_type="Neg", input=["x"], output=["late"])
    assert compiled(first)(X).tolist() == compiled(second)(X).tolist() == [-1, 2]


def test_only_what_must_move_does_and_labels_keep_their_positions():
    proto = parse("g (float[2] x) => (y) { a = Neg(x)  y = Add(c, b)  b = Abs(x)  c = Relu(a)  d = Exp(x) }")
    assert [node.name for node in read_model(proto).graph.node] == ["Neg#0", "Abs#2", "Relu#3", "Add#1", "Exp#4"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Neg(x)  y = Add(a, b)  b = Abs(y)", "model:Add#1: .* the cycle Add#1 -> Abs#2 -> Add#1"),
        ("y = If<then_branch = t () => (u) { u = Neg(y) }, else_branch = e () => (x) {}>(x)", "If#0 -> If#0"),
        ("y = Neg(a)  a = Abs(x)  a = Exp(x)", "model:Exp#2: .* more than one makes 'a'"),
    ],
)
def test_nodes_that_have_no_order(nodes, message):
    with pytest.raises(fw.FormatError, match=message):
        compiled(parse(f"g (float[2] x) => (y) {{ {nodes} }}"))
