"""Functions, branches and loops leave no trace in the IR."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import onnx as frontend
from tests.onnx.support import compiled, mnemonics, parse
from tests.support import random

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def test_functions_nest_and_pass_on_attributes_and_left_out_inputs(target):
    proto = parse(
        f"""g (float[4] x) => (given, default) <float one = {{1}}> {{
            given = local.Outer<slope = 0.5>(x, one)
            default = local.Outer(x)
        }}
        {LOCAL} Outer<slope: float = 0.25>(x, top) => (y) {{
            t = local.Inner<a: float = @slope>(x)
            y = Clip(t, "", top)
        }}
        {LOCAL} Inner<a>(t) => (x) {{ x = LeakyRelu<alpha: float = @a>(t) }}"""
    )
    given, default = compiled(proto, target)([-4, 0, 1, 3])
    assert (given.tolist(), default.tolist()) == ([-2, 0, 1, 1], [-1, 0, 1, 3])


def test_a_function_does_not_see_its_callers_names():
    proto = parse(f"g (float[4] x) => (y) {{ [call] y = local.F(x) }} {LOCAL} F(a) => (b) {{ [sum] b = Add(a, x) }}")
    with pytest.raises(fw.FormatError, match="model:call/sum: 'x' is used"):
        compiled(proto)


def test_a_recursive_function():
    with pytest.raises(fw.FormatError, match="functions call themselves"):
        compiled(parse(f"g (float[4] x) => (y) {{ y = local.F(x) }} {LOCAL} F(a) => (b) {{ b = local.F(a) }}"))


@pytest.mark.parametrize(("rows", "ops"), [(1, ["input", "neg"]), (2, ["input", "abs"])])
def test_a_branch_on_a_shape_imports_only_the_side_taken(rows, ops):
    proto = parse(
        f"""g (float[{rows},3] x) => (y) <int64[1] one = {{1}}, int64[1] first = {{0}}> {{
            rows = Shape<end = 1>(x)
            is_single = Equal(rows, one)
            y = If(is_single) <
                then_branch = t () => (r) {{ row = Squeeze(x, first) r = Neg(row) }},
                else_branch = e () => (r) {{ r = Abs(x) }}
            >
        }}"""
    )
    assert mnemonics(proto) == ops


LOOP = """g (float[3] x) => (last, all) <int64 trips = {%d}, int64 limit = {2}, bool go = {1}> {
    last, all = Loop(trips, go, x) <body = b (i, unused, value) => (more, next, value) {
        more = Less(i, limit)
        next = Add(value, x)
    }>
}"""


@pytest.mark.parametrize(("trips", "runs"), [(2, 2), (2**63 - 1, 3)])
def test_a_loop_ends_at_its_count_or_its_condition(trips, runs, target):
    last, stacked = compiled(parse(LOOP % trips), target)([1, 2, 3])
    np.testing.assert_array_equal([*stacked, last], np.outer(range(1, runs + 2), [1, 2, 3]))


COUNTED = """g (float[steps,3] x) => (last, all) <bool go = {1}, float[3] start = {1, 2, 3}, int64[1] front = {0}> {
    steps = Shape<end = 1>(x)
    last, all = Loop(steps, go, start) <body = b (i, still, value) => (more, next, value) {
        more = Identity(still)
        %s
    }>
}"""
ADD_ROW = "row = Gather(x, i)  next = Add(value, row)"


@pytest.mark.parametrize("dims", [None, {"steps": 5000}], ids=["open", "fixed"])
def test_a_counted_loop_stays_a_loop(dims):
    template = frontend.load(parse(COUNTED % ADD_ROW), dims)
    model = fw.compile(template.graph() if dims is None else template)
    assert len(model.kernels) < 20
    for steps in (5000,) if dims else (1, 2, 37):
        x = np.arange(3 * steps).reshape(steps, 3) % 5
        last, stacked = model(x)
        np.testing.assert_array_equal([*stacked, last], np.cumsum([[1, 2, 3], *x], 0))


def test_a_count_that_is_an_input_is_read_at_each_call():
    text = 'g (int64 n, float[2] x) => (y) { y = Loop(n, "", x) <body = b (i, c, v) => (c, w) { w = Add(v, v) }> }'
    model = fw.compile(frontend.load(parse(text)).graph())
    assert [model(n, [1, 3]).tolist() for n in (0, 1, 4)] == [[1, 3], [2, 6], [16, 48]]
    assert compiled(parse(text))(-1, [1, 3]).tolist() == [1, 3]


def test_what_a_loop_counts_beside_its_data_may_be_a_shape():
    text = """g (float[2,2] x) => (y) <int64 trips = {3}, int64[1] one = {1}> {
        n, z = Loop(trips, "", one, x) <body = b (i, c, k, v) => (c, m, w) { m = Add(k, one)  w = Add(v, v) }>
        y = Reshape(z, n) }"""
    assert compiled(parse(text))([[1, 2], [3, 4]]).tolist() == [8, 16, 24, 32]


def test_a_loop_whose_shapes_depend_on_the_step_is_unrolled():
    body = "n = Unsqueeze(i, front)  seen = Slice(x, front, n)  next = ReduceSum<keepdims = 0>(seen, front)"
    last, _ = compiled(parse(COUNTED % body))(np.ones((4, 3)))
    assert last.tolist() == [3, 3, 3]


def test_so_is_one_whose_state_grows():
    text = """g (float[n] x) => (y) { n = Size(x)
        y = Loop(n, "", x) <body = b (i, c, v) => (c, w) { w = Concat<axis = 0>(v, x) }> }"""
    assert compiled(parse(text))([1, 2]).tolist() == [1, 2] * 3


def test_a_loop_that_never_ends():
    proto = parse('g (float x) => (y) { y = Loop("", "", x) <body = b (i, c, value) => (c, value) {}> }')
    with pytest.raises(fw.UnsupportedError, match="would never end"):
        compiled(proto).save("never.fw")


def test_sequences_inside_a_model(target):
    proto = parse(
        """g (float[3,2] x) => (y, count) <int64 first = {0}, int64 last = {-1}> {
            rows = SplitToSequence<keepdims = 0>(x)
            end = SequenceAt(rows, last)
            longer = SequenceInsert(rows, end, first)
            rolled = SequenceErase(longer)
            negated = SequenceMap<body = b (row) => (r) { r = Neg(row) }>(rolled)
            y = ConcatFromSequence<axis = 1, new_axis = 1>(negated)
            count = SequenceLength(longer)
        }"""
    )
    y, count = compiled(proto, target)(random(3, 2))
    np.testing.assert_array_equal(y, -np.roll(random(3, 2), 1, 0).T)
    assert count == 4
