"""Named dimensions, and inputs whose values decide a shape."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler.runtime.executor import Interpreter
from foldwise.frontends import onnx
from tests.onnx.support import compiled, parse
from tests.support import random

SUM = parse("g (float[batch,length] a, float[length] b) => (y) { y = Add(a, b) }")
UNSQUEEZE = parse("g (float[6] x, int64[1] axes) => (y) { y = Unsqueeze(x, axes) }")
RESHAPE = parse("g (float[6] x, int64[2] shape) => (y) { y = Reshape(x, shape) }")


def counting(proto):
    """A model, and the graphs that have been compiled for it."""
    built = []
    return fw.Model(onnx.load(proto), lambda graph: built.append(graph) or Interpreter(graph)), built


def test_dims_bind_at_once():
    assert compiled(SUM, dims={"batch": 2, "length": np.int64(3)}).signature.outputs["y"].shape == (2, 3)


def test_calls_bind_the_rest(target):
    model = compiled(SUM, target, dims={"length": 3})
    for batch in (2, 5, 0):
        np.testing.assert_array_equal(model(random(batch, 3), random(3)), random(batch, 3) + random(3))
    with pytest.raises(fw.ShapeError, match=r"'a' has shape \(2, 4\), but the model needs \(batch, length=3\)"):
        model(random(2, 4), random(4))


def test_one_compile_serves_every_shape():
    model, built = counting(SUM)
    for length in (3, 4, 3, 4, 3):
        model(random(2, length), random(length))
    assert len(built) == 1


def test_threads_may_bring_different_shapes():
    model = compiled(SUM)
    lengths = list(range(1, 25)) * 2
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda length: model(random(2, length), random(length)), lengths)
    for length, result in zip(lengths, results, strict=True):
        np.testing.assert_array_equal(result, random(2, length) + random(length))


def test_axes_with_one_name_may_differ_only_if_the_ops_allow_it():
    np.testing.assert_array_equal(compiled(SUM)(random(2, 3), random(1)), random(2, 3) + random(1))
    with pytest.raises(fw.ShapeError, match=r"'b' has shape \(2,\), but the model needs \(length=3\)"):
        compiled(SUM)(random(2, 3), random(2))


def test_unnamed_dimensions_are_independent_and_can_be_bound():
    proto = parse("g (float[?,?] x) => (y) { y = Transpose(x) }")
    assert compiled(proto)(random(2, 3)).shape == (3, 2)
    assert onnx.load(proto, {"x.0": 4, "x.1": 5}).outputs["y"].shape == (5, 4)


def test_even_the_rank_may_be_open():
    model = compiled(parse("g (float[] x) => (y) { y = Shape(x) }"))
    assert [model(random(*shape)).tolist() for shape in [(2,), (3, 1, 4)]] == [[2], [3, 1, 4]]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"size": 1}, r"'size', but the named dimensions .* are \['batch', 'length'\]"),
        ({"batch": -1}, "not negative"),
        ({"batch": 1.5}, "whole number"),
        ([("batch", 1)], "must be a dict"),
    ],
)
def test_bad_dims(dims, message):
    with pytest.raises(fw.ArgumentError, match=message):
        onnx.load(SUM, dims)


def test_a_graph_keeps_sizes_open_but_no_axis_that_an_input_decides():
    assert str(onnx.load(SUM, {"batch": 1}).graph().signature.outputs["y"]) == "f32[1,length]"
    with pytest.raises(fw.ArgumentError, match="values of input 'axes'"):
        onnx.load(UNSQUEEZE).graph()


def test_an_input_that_gives_sizes_needs_no_compile():
    model, built = counting(RESHAPE)
    for seed, sizes in enumerate([(2, 3), (3, 2), (1, 6)]):
        np.testing.assert_array_equal(model(random(6, seed=seed), sizes), random(6, seed=seed).reshape(sizes))
    assert len(built) == 1


def test_an_input_that_decides_an_axis_is_part_of_the_key_and_no_other_is():
    model, built = counting(UNSQUEEZE)
    axes = np.zeros(1, np.int64)
    for seed, axis in enumerate([0, 1, 0]):
        axes[:] = axis
        np.testing.assert_array_equal(model(random(6, seed=seed), axes), np.expand_dims(random(6, seed=seed), axis))
    assert len(built) == 2


def test_an_input_that_only_one_branch_reads_joins_the_key():
    model = compiled(
        parse(
            """g (bool c, float[6] x, int64[2] shape) => (y) {
                y = If<then_branch = t () => (r) { r = Reshape(x, shape) }, else_branch = e () => (x) {}>(c)
            }"""
        )
    )
    calls = [(False, [2, 3]), (True, [2, 3]), (True, [3, 2]), (False, [3, 2]), (True, [2, 3])]
    assert [model(c, random(6), shape).shape for c, shape in calls] == [(6,), (2, 3), (3, 2), (6,), (2, 3)]


def test_an_input_with_an_initialiser_is_a_weight():
    model = compiled(parse("g (float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=np.float32([2, 3])))
    assert model.input_names == ("x",)
    assert model([1, 2]).tolist() == [2, 6]


def test_a_range_is_checked_at_each_call(target):
    model = compiled(SUM, target, dims={"length": range(2, 9)})
    assert model(random(1, 8), random(8)).shape == (1, 8)
    for length in (1, 9):
        with pytest.raises(fw.ShapeError, match=f"the size 'length' must be from 2 to 8, but is {length}"):
            model(random(1, length), random(length))


def test_arithmetic_on_shapes_needs_no_number():
    model, built = counting(
        parse(
            """g (float[b,n,8] x) => (y) {
                shape = Shape(x)  b = Gather(shape, zero)  n = Gather(shape, one)  twice = Mul(n, two)
                wanted = Concat<axis=0>(b, twice, rest)  z = Reshape(x, wanted)
                count = Cast<to=1>(twice)  y = Div(z, count)
            }""",
            **{name: np.int64([value]) for name, value in [("zero", 0), ("one", 1), ("two", 2), ("rest", -1)]},
        )
    )
    for b, n in ((1, 3), (4, 1), (2, 7)):
        np.testing.assert_array_equal(model(random(b, n, 8)), random(b, n, 8).reshape(b, 2 * n, 4) / np.float32(2 * n))
    assert len(built) == 1


def test_a_size_may_turn_out_to_be_a_sum_of_others_of_which_one_is_empty():
    text = "g (float[past] a, float[new] b, float[total] c) => (y) { both = Concat<axis=0>(a, b)  y = Mul(both, c) }"
    model, built = counting(parse(text))
    for past, new in ((0, 3), (3, 1), (4, 2)):
        assert model(np.ones(past), np.ones(new), np.arange(past + new)).tolist() == list(range(past + new))
    assert len(built) == 1
    assert model(np.ones(2), np.ones(1), [5]).tolist() == [5, 5, 5]  # ONNX lets it broadcast


def test_a_size_may_turn_out_to_be_a_multiple():
    model, built = counting(
        parse(
            """g (float[1,1,n] x) => (y) {
                small = MaxPool<kernel_shape=[4], strides=[4]>(x)  large = Tile(small, repeats)  y = Add(x, large)
            }""",
            repeats=np.int64([1, 1, 4]),
        )
    )
    assert [model(np.ones((1, 1, n))).shape[-1] for n in (4, 8, 40)] == [4, 8, 40]
    assert len(built) == 1
    with pytest.raises(fw.ShapeError, match="cannot broadcast"):
        model(np.ones((1, 1, 9)))


def test_an_input_that_moves_a_window_is_no_reason_to_compile():
    text = "g (int64[1] at) => (y) { end = Add(at, two)  y = Slice(table, at, end) }"
    model, built = counting(parse(text, two=np.int64([2]), table=np.arange(9, dtype="f4")))
    assert [model([at]).tolist() for at in (0, 7, 3)] == [[0, 1], [7, 8], [3, 4]]
    assert len(built) == 1
    assert [model([at]).tolist() for at in (8, -3)] == [[8], [6, 7]]  # ONNX clamps, and counts from the end


def test_a_size_that_was_found_to_be_a_number_may_still_broadcast():
    model = compiled(parse("g (float[n,3] x) => (y) { y = Add(x, w) }", w=random(4, 3)))
    for rows in (4, 1):
        np.testing.assert_array_equal(model(random(rows, 3)), random(rows, 3) + random(4, 3))


@pytest.mark.parametrize("rows", [2, "rows"])
def test_a_position_that_was_found_to_be_a_number_is_still_read(rows, tmp_path):
    text = f"g (int64[1] end, float[{rows},3] x) => (y) {{ part = Slice(table, zero, end)  y = Add(part, x) }}"
    model, x = compiled(parse(text, zero=np.int64([0]), table=np.float32([1, 2, 3, 4])), "cpu"), np.zeros((2, 3))
    assert [model([end], x)[0].tolist() for end in (3, 1)] == [[1, 2, 3], [1, 1, 1]]
    model.save(tmp_path / "model.fw")
    loaded = fw.load(tmp_path / "model.fw")
    assert loaded([3], x)[0].tolist() == [1, 2, 3]
    with pytest.raises(fw.ShapeError, match=r"'end' holds \[1\], but the model needs \[3\]"):
        loaded([1], x)


def test_a_slice_is_clamped_even_if_only_its_shape_is_used(target):
    text = "g (float[n] x) => (y) { n = Shape(x)  part = Slice(table, zero, n)  y = Shape(part) }"
    proto = parse(text, zero=np.int64([0]), table=random(4))
    model = compiled(proto, target)
    assert [model(random(n)).item() for n in (3, 4, 7)] == [3, 4, 4]
    with pytest.raises(fw.ShapeError, match=r"needs -n\+4 >= 0"):
        fw.compile(onnx.load(proto).graph(), target, dims={"n": 7})


@pytest.mark.parametrize(("dtype", "factor"), [("i4", 1664525), ("i8", 2**63 - 1), ("f4", 1e30)])
def test_arithmetic_on_a_size_overflows_as_its_type_does(dtype, factor, target):
    text = "g (float[n] x) => (y) { s = Shape(x)  n = CastLike(s, factor)  m = Mul(n, factor)  y = Div(m, four) }"
    weights = {"factor": np.array([factor], dtype), "four": np.array([4], dtype)}
    model = compiled(parse(text, **weights), target)
    for n in (1, 3000):
        product = np.array([n], dtype) * weights["factor"]
        assert model(random(n)) == (product / 4 if dtype == "f4" else np.sign(product) * (abs(product) // 4))


def test_an_open_size_of_zero_in_a_reshape_copies_the_size_of_the_input(target):
    text = "g (float[a,b,c] x) => (y) { t = Transpose<perm=[1,0,2]>(x)  s = Shape(t)  y = Reshape%s(x, s) }"
    copying, literal = (compiled(parse(text % option), target) for option in ("", "<allowzero=1>"))
    assert copying(np.ones((2, 3, 4))).shape == (3, 2, 4)
    assert copying(np.ones((0, 3, 0))).shape == (3, 3, 0)
    assert literal(np.ones((0, 3, 0))).shape == (3, 0, 0)
    with pytest.raises(fw.ShapeError):
        copying(np.ones((0, 3, 4)))


def test_a_saved_reshape_takes_an_empty_batch_whose_zero_copies_a_zero(tmp_path):
    text = "g (float[b,t,4] x) => (y) { f = Flatten<axis=2>(x)  s = Shape(f)  y = Reshape(x, s) }"
    compiled(parse(text), "cpu").save(tmp_path / "net.fw")
    assert fw.load(tmp_path / "net.fw")(np.ones((0, 3, 4))).shape == (0, 4)


@pytest.mark.parametrize("length", ["n", 0])
def test_the_mean_of_nothing_is_zero(length, target):
    model = compiled(parse(f"g (float[2,{length}] x) => (y) {{ y = ReduceMean(x, axes) }}", axes=np.array([1])), target)
    assert model(np.ones((2, 0))).tolist() == [[0], [0]]


def test_a_call_may_replace_an_initialiser_that_is_an_input(tmp_path):
    proto = parse("g (float[2] x, float[2] w) => (y) { y = Mul(x, w) }", w=np.float32([2, 3]))
    (tmp_path / "net.onnx").write_bytes(proto.SerializeToString())
    for _ in ("compiled", "recalled"):
        model = fw.compile(tmp_path / "net.onnx")
        assert [model([1, 1], **given).tolist() for given in ({"w": [5, 7]}, {})] == [[5, 7], [2, 3]]
        with pytest.raises(fw.ArgumentError, match="takes the inputs"):
            model([1, 1], v=[5, 7])


@pytest.mark.parametrize("name", ["?", "None", "DynamicDimension"])
def test_a_placeholder_does_not_tie_sizes_together(name):
    proto = parse("g (float[a,3,a,a] x) => (y) { y = Relu(x) }")
    for axis in (0, 2, 3):
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    model, built = counting(proto)
    assert [model(random(*shape)).shape for shape in [(1, 3, 4, 5), (2, 3, 7, 6)]] == [(1, 3, 4, 5), (2, 3, 7, 6)]
    assert len(built) == 1
