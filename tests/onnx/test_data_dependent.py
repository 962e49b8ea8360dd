"""Sizes, branches and loops that depend on data. The oracle is ONNX's own reference evaluator, or NumPy."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import foldwise as fw
from foldwise.cli import main
from foldwise.compiler.runtime.variants import Variants
from tests.onnx.support import parse
from tests.support import random

ZERO, ONE = np.float32(0), np.float32(1)
NUMBERS = {
    "zero": ZERO,
    "one": ONE,
    "first": np.int64([0]),
    "i0": np.int64(0),
    "i1": np.int64(1),
    "yes": np.bool_(True),
}
COUNT = "up = Greater(x, zero) ones = Cast<to=7>(up) n = ReduceSum<keepdims=0>(ones) ns = Unsqueeze(n, first)"

MODELS = {
    "masked update": """(float[n] y) {
        up = Greater(x, zero) at = NonZero(up) places = Transpose(at) picked = GatherND(x, places) roots = Sqrt(picked)
        again = NonZero(up) same = Transpose(again) y = ScatterND(x, same, roots) }""",
    "compress": "(float[?] y) { up = Greater(x, zero) y = Compress(x, up) }",
    "unique": """(float[?] y, int64[?] a, int64[?] b, int64[?] c) { r = Round(x) s = Abs(r) y, a, b, c = Unique(s) }""",
    "slice": f"(float[?] y) {{ {COUNT} more = Add(ns, i1) y = Slice(x, first, more) }}",
    "range": "(float[?] y) { a = Abs(x) top = ReduceSum<keepdims=0>(a) y = Range(zero, top, one) }",
    "expand": f"""(float[?,?] y) {{ {COUNT} more = Add(ns, i1) s = Shape(x)
        to = Concat<axis=0>(more, s) y = Expand(x, to) }}""",
    "branch of two shapes": """(float[?] y, float[n] z) { total = ReduceSum<keepdims=0>(x) c = Greater(total, zero)
        y, z = If(c) <then_branch = t () => (float[?] a, float[n] b) { a = Concat<axis=0>(x, x) b = Neg(x) },
                      else_branch = e () => (float[?] a, float[n] b) { a = Exp(x) b = Identity(x) }> }""",
    "branch on a count": """(float[?] y) { up = Greater(x, zero) kept = Compress(x, up) n = Size(kept) c = Equal(n, i0)
        y = If(c) <then_branch = t () => (float[?] a) { a = Abs(x) },
                   else_branch = e () => (float[?] b) { top = ReduceMax(kept) b = Div(kept, top) }> }""",
    "while": """(float[n] y, float[?,n] z) { y, z = Loop("", yes, x) <body = b (int64 i, bool c, float[n] v) =>
        (bool go, float[n] w, float[n] row) { w = Add(v, one) row = Mul(v, x) low = ReduceMin<keepdims=0>(w)
        go = Less(low, one) }> }""",
    "growing state": f"""(float[?] y) {{ {COUNT} y = Loop(n, yes, x) <body = b (int64 i, bool c, float[?] v) =>
        (bool go, float[?] w) {{ go = Identity(c) top = ReduceMax(v) next = Add(top, one)
        w = Concat<axis=0>(v, next) }}> }}""",
    "appended sequence": """(float[?] y) { n = Size(x) empty = SequenceEmpty<dtype=1>() all = Loop(n, yes, empty)
        <body = b (int64 i, bool c, seq(float[?]) s) => (bool go, seq(float[?]) t) { go = Identity(c)
        stop = Add(i, i1) stops = Unsqueeze(stop, first) part = Slice(x, first, stops) t = SequenceInsert(s, part) }>
        y = ConcatFromSequence<axis=0>(all) }""",
    "last few": f"(float[?] y) {{ {COUNT} back = Neg(ns) s = Shape(x) y = Slice(x, back, s) }}",
    "state that grows by an input": f"""(float[?] y) {{ {COUNT} y = Loop(n, yes, x) <body = b (int64 i, bool c,
        float[?] v) => (bool go, float[?] w) {{ go = Identity(c) w = Concat<axis=0>(v, x) }}> }}""",
    "branch on a count of a count": """(float[?] y) { up = Greater(x, zero) kept = Compress(x, up)
        total = ReduceSum<keepdims=0>(x) c = Greater(total, zero)
        y = If(c) <then_branch = t () => (float[?] a) { high = Greater(kept, one) a = Compress(kept, high) },
                   else_branch = e () => (float[?] b) { b = Neg(x) }> }""",
    "scan with a branch": """(float y, float[n] z) { y, z = Scan(zero, x) <num_scan_inputs = 1,
        body = b (float s, float r) => (float t, float u) { c = Greater(r, zero) u = Neg(s)
        t = If(c) <then_branch = t () => (float a) { a = Add(s, r) },
                   else_branch = e () => (float d) { d = Neg(s) }> }> }""",
    "rows of one": """(float[?] y) { s = Shape(x) ones = ConstantOfShape<value = int64[1] {1}>(s)
        all = SplitToSequence(x, ones) at = ArgMax<keepdims=0>(x) y = SequenceAt(all, at) }""",
    "indexed sequence": """(float y) { all = SplitToSequence<keepdims=0>(x) at = ArgMax<keepdims=0>(x)
        y = SequenceAt(all, at) }""",
}
SAMPLES = [random(5), np.abs(random(9)), -np.abs(random(3)), np.float32([2.5]), 2 * random(14)]


def model_of(text, opset=18, **weights):
    return parse(f"g (float[n] x) => {text}", opset, **{name: np.asarray(x) for name, x in (NUMBERS | weights).items()})


def assert_same(found, expected):
    for got, want in zip(found.values(), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def expected_of(proto, x):
    if any(node.op_type == "Loop" and not node.input[0] for node in proto.graph.node):
        steps = np.arange(max(np.ceil(1 - x.min()), 1), dtype=np.float32)[:, None]
        return [x + len(steps), (x + steps) * x]
    return ReferenceEvaluator(proto).run(None, {"x": x})


@pytest.fixture
def compiles(monkeypatch):
    """Each graph that a call has needed."""
    graphs, compile = [], Variants._compile
    monkeypatch.setattr(
        Variants, "_compile", lambda self, key, graph: graphs.append(graph) or compile(self, key, graph)
    )
    return graphs


@pytest.mark.parametrize("name", MODELS)
def test_one_compile_serves_all_data(name, compiles):
    model = fw.compile(proto := model_of(MODELS[name]))
    for x in SAMPLES:
        assert_same(model.run({"x": x}), expected_of(proto, x))
    assert not compiles


@pytest.mark.parametrize("name", MODELS)
def test_a_graph_for_each_call_gives_the_same(name):
    """With no rank there is no open form."""
    proto = model_of(MODELS[name])
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    model = fw.compile(proto, "reference")
    for x in SAMPLES * 2:
        assert_same(model.run({"x": x}), expected_of(proto, x))


@pytest.mark.parametrize("name", ["masked update", "branch on a count", "while"])
def test_files_hold_a_script(name, tmp_path, compiles):
    onnx.save(proto := model_of(MODELS[name]), tmp_path / "net.onnx")
    fw.compile(tmp_path / "net.onnx").save(tmp_path / "net.fw")
    fw.save_ir(tmp_path / "net.onnx", tmp_path / "net.fwir", "simplify")
    again = [fw.compile(tmp_path / "net.onnx"), fw.load(tmp_path / "net.fw"), fw.load(tmp_path / "net.fw", "reference")]
    for model in (*again, fw.compile(tmp_path / "net.fwir", "reference")):
        for x in SAMPLES:
            assert_same(model.run({"x": x}), expected_of(proto, x))
    assert not compiles
    assert fw.dump(tmp_path / "net.fw") == fw.dump(proto).replace("model", "net.onnx")


def test_a_size_that_was_not_expected_starts_the_call_again(tmp_path):
    proto = model_of("(float[?] y) { low = ReduceMin(x) end = Cast<to=7>(low) y = Slice(x, first, end) }")
    model, x = fw.compile(proto, "reference"), np.float32([-2, 5, 6, 7, 8])
    assert model(x).tolist() == [-2, 5, 6]
    assert model(np.abs(x)).tolist() == [2, 5]
    model.save(tmp_path / "net.fw")
    with pytest.raises(fw.ShapeError, match="not built for"):
        fw.load(tmp_path / "net.fw")(x)


def test_a_split_by_1_may_drop_its_axis():
    text = "g (float[4,3] x) => (float[3] y) { all = SplitToSequence<keepdims=0>(x, i1) y = SequenceAt(all, i0) }"
    x = random(4, 3)
    assert fw.compile(parse(text, i0=np.array(0), i1=np.array(1)), "reference")(x).tolist() == x[0].tolist()


def test_two_sequences_may_change_places():
    proto = model_of(f"""(float[?] y) {{ {COUNT} none = SequenceEmpty() a, b = Loop(n, yes, none, none)
        <body = b (int64 i, bool c, seq(float[?]) s, seq(float[?]) t) => (bool go, seq(float[?]) u, seq(float[?]) w) {{
        go = Identity(c) less = Neg(x) u = SequenceInsert(t, x) w = SequenceInsert(s, less) }}>
        y = ConcatFromSequence<axis=0>(a) }}""")
    assert fw.compile(proto, "reference")(np.float32([1, 2])).tolist() == [-1, -2, 1, 2]


def test_a_branch_knows_the_narrow_type_of_an_outer_value():
    text = """(float[n] y) { q = Cast<to=17>(x) total = ReduceSum<keepdims=0>(x) c = Greater(total, zero)
        y = If(c) <then_branch = t () => (float[n] a) { rounded = CastLike(x, q) a = Cast<to=1>(rounded) },
                   else_branch = e () => (float[n] b) { b = Neg(x) }> }"""
    assert fw.compile(model_of(text, 21), "reference")(np.float32([1.1, 3.3])).tolist() == [1.125, 3.25]


def test_a_loop_of_no_rounds_checks_no_index():
    text = """g (float[3] x, int64 rounds, int64 at) => (float y) { y = Loop(rounds, "", zero)
        <body = b (int64 i, bool c, float v) => (bool go, float w) {
        go = Identity(c) e = Gather(x, at) w = Add(v, e) }> }"""
    model = fw.compile(parse(text, zero=np.asarray(ZERO)))
    assert [model([1, 2, 3], rounds, at) for rounds, at in ((2, 1), (0, 99))] == [4, 0]
    with pytest.raises(fw.Error, match="99"):
        model([1, 2, 3], 2, 99)


def test_branches_of_two_ranks_are_compiled_when_they_are_taken():
    model = fw.compile(
        model_of("""(float[] y) { total = ReduceSum<keepdims=0>(x) c = Greater(total, zero) y = If(c)
        <then_branch = t () => (float[1,n] a) { a = Unsqueeze(x, first) },
        else_branch = e () => (float[n] b) { b = Neg(x) }> }"""),
        "reference",
    )
    assert [model(np.full(100, each, np.float32)).shape for each in (1, -1, 2)] == [(1, 100), (100,), (1, 100)]


def test_a_reshape_by_data_is_checked():
    proto = parse("g (float[24] x, float[2] s) => (float[?,?] y) { to = Cast<to=7>(s) y = Reshape(x, to) }")
    model = fw.compile(proto, "reference")
    assert [model(random(24), np.float32(each)).shape for each in ([4, 6], [2, 12], [-1, 3])] == [
        (4, 6),
        (2, 12),
        (8, 3),
    ]
    with pytest.raises(fw.ShapeError, match="cannot reshape"):
        model(random(24), np.float32([4, 5]))


def test_outputs_are_the_callers_own():
    model = fw.compile(model_of(MODELS["growing state"]), "reference")
    x = -np.ones(3, np.float32)
    assert not np.shares_memory(model(x), x)


def test_non_maximum_suppression(compiles):
    proto = parse(
        """g (float[b,n,4] boxes, float[b,3,n] scores) => (int64[?,3] y) {
            y = NonMaxSuppression(boxes, scores, k, iou, low) }""",
        k=np.int64([2**63 - 1]),
        iou=np.float32([0.3]),
        low=np.float32([0.2]),
    )
    model, oracle = fw.compile(proto), ReferenceEvaluator(proto)
    for batch, count, shift in ((1, 30, 0), (2, 7, 0), (1, 5, -9)):
        inputs = {"boxes": random(batch, count, 4), "scores": random(batch, 3, count) + np.float32(shift)}
        assert model.run(inputs)["y"].tolist() == oracle.run(None, inputs)[0].tolist()
    assert not compiles


def test_a_box_with_a_nan_overlaps_nothing():
    proto = parse(
        """g (float[1,3,4] boxes, float[1,1,3] scores) => (int64[?,3] y) {
            y = NonMaxSuppression(boxes, scores, k, iou) }""",
        k=np.int64([3]),
        iou=np.float32([0.1]),
    )
    model, whole, broken = fw.compile(proto), [0, 0, 1, 1], [0, np.nan, np.nan, np.nan]
    for boxes, kept in (([whole, broken, whole], [0, 1]), ([broken, whole, whole], [0, 1])):
        assert model(np.float32([boxes]), np.float32([[[3, 2, 1]]]))[:, 2].tolist() == kept


def test_the_commands_take_a_script(tmp_path, capsys):
    onnx.save(model_of(MODELS["branch of two shapes"]), path := tmp_path / "net.onnx")
    assert main(["bench", str(path), "--profile", "--seconds", "0"]) == 0
    assert main(["compile", str(path), "-o", str(tmp_path / "net.fw")]) == 0
    assert main(["dump", str(path), "--after", "plan-memory"]) == 0
    assert '["branch"' in capsys.readouterr().out
    assert main(["export", str(path), "--to", "c", "-o", str(tmp_path / "net")]) == 1
    assert "needs a model that is one graph, but what follows net.onnx:If" in capsys.readouterr().err


def test_a_damaged_script_is_refused(tmp_path):
    text = fw.dump(model_of(MODELS["while"]))
    for old, new in (('"repeat"', '"branch"'), ('"v0"', '"v99"'), ("foldwise-ir 1", ""), ("[", "{")):
        (tmp_path / "net.fwir").write_text(text.replace(old, new, 1))
        with pytest.raises(fw.FormatError):
            fw.compile(tmp_path / "net.fwir", "reference")
