"""Small ports on real ggml, under the sanitizers."""

import numpy as np
import pytest

import foldwise as fw
from benchmarks.port import compile_port
from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph, Owned
from foldwise.compiler.nn import convolution
from foldwise.compiler.ops import Window
from tests.differential.generator import random_trial
from tests.differential.ports import compare
from tests.differential.trial import Trial
from tests.models.support import require_ggml
from tests.onnx.support import parse
from tests.ports import graphs, spellings
from tests.ports.support import SANITIZERS, Port, run
from tests.support import nmse, random
from tests.tuning.test_arithmetics import activations, narrowed

pytestmark = pytest.mark.external


@pytest.fixture(autouse=True)
def ggml():
    require_ggml()


def assert_agrees(source, folder, *calls, error=1e-11, **options):
    reference = fw.compile(source, "reference")
    for call, outputs in zip(calls, Port(source, folder, *SANITIZERS, **options).run(*calls), strict=True):
        assert isinstance(outputs, dict), outputs
        for name, want in reference.run(call).items():
            assert outputs[name].dtype == want.dtype and nmse(outputs[name], want) <= error, name


@pytest.mark.parametrize(("weights", "error"), [("f32", 1e-10), ("f16", 1e-5), ("q8_0", 3e-3)])
def test_one_port_serves_several_sizes(tmp_path, weights, error):
    calls = [{"image": random(*shape)} for shape in ((2, 32, 9, 12), (1, 32, 5, 4), (1, 32, 5, 4), (3, 32, 16, 7))]
    assert_agrees(graphs.classifier(), tmp_path, *calls, error=error, weights=weights)


def step(start, count):
    positions = np.arange(start, start + count, dtype="i4")
    mask = np.where(np.arange(start + count) <= positions[:, None], 0, -np.inf).astype("f2")
    return {"ids": positions * 3 + 1, "positions": positions, "mask": mask}


def test_a_decoder_keeps_its_cache(tmp_path):
    assert_agrees(graphs.decoder(), tmp_path, step(0, 5), step(5, 1), step(6, 1), step(7, 3))


def test_a_call_that_fails_changes_no_state_and_a_reset_restores_the_start(tmp_path):
    index, state = ops.input("index", (), DType.i32), ops.state("count", [3])
    picked = ops.take(state, ops.checked(ops.add(index, 1), 0, 3, "the index"), 0)
    graph = Graph({"y": picked}, updates={state: ops.add(state, 1)}).starting_from(
        {"count": Owned(np.float32([5, 6, 7]))}
    )
    good, bad = {"index": np.int32(0)}, {"index": np.int32(2)}
    first, failed, second, again = Port(graph, tmp_path, *SANITIZERS).run(good, bad, good, None, good)
    assert "the index must be from 0 to 2" in failed
    assert [each["y"] for each in (first, second, again)] == [6, 7, 6]


def test_an_integer_that_f32_cannot_hold_fails_the_call_only_if_it_is_used(tmp_path):
    x, is_used = ops.input("x", [2], DType.i64), ops.input("is_used", [2], DType.bool)
    port = Port(Graph({"y": ops.select(is_used, ops.mul(x, x), -1)}, [x, is_used]), tmp_path, *SANITIZERS)
    cases = [(4095, True), (4097, False), (4097, True), (2**24, False)]
    exact, hidden, lost, too_large = port.run(
        *({"x": np.array([3, n]), "is_used": np.array([True, m])} for n, m in cases)
    )
    assert (exact["y"].tolist(), hidden["y"].tolist()) == ([9, 4095**2], [9, -1])
    assert "mul gives an integer that a port cannot hold" in lost and "but found 16777216" in too_large


def test_hostile_names(tmp_path):
    call = {name: random(2, 3, seed=seed) for seed, name in enumerate(graphs.HOSTILE)}
    assert_agrees(graphs.with_hostile_names(), tmp_path, call, call)


def test_recognised_spellings(tmp_path):
    outputs = {name: spell(spellings.X) for name, (spell, _) in spellings.SPELLINGS.items()}
    by_table = {name: outputs.pop(name) for name in ("gelu by tanh", "gelu as it is defined")}
    assert_agrees(Graph(outputs), tmp_path / "exact", {"x": random(2, 3, 5, 8)})
    assert_agrees(Graph(by_table), tmp_path / "f16", {"x": random(2, 3, 5, 8)}, error=3e-7)


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16, DType.i8, DType.u8, DType.i32, DType.bool], ids=str)
def test_every_function_on_every_pair_of_awkward_values(dtype):
    floats = [0, 1, -1, 0.5, -2.5, 1.5, 3, 1e-4, -0.999, 20, -60, 1e20, np.inf, -np.inf, np.nan]
    integers = [0, 1, -1, 2, 3] + ([7, 8, 100, 127, -128, -5] if dtype.itemsize == 1 else [-5, 9])
    with np.errstate(all="ignore"):
        values = np.array(floats if dtype.is_float else integers).astype(dtype.numpy)
    call = dict(zip("ab", np.meshgrid(values, values), strict=True))
    a, b = (ops.input(name, array.shape, dtype) for name, array in call.items())
    if dtype is DType.i32:
        call["b"] = call["b"].clip(-5, 7)
    outputs = {
        name: ops.apply(name, *[ops.apply("eq", a, b), a, b][-function.arity :])
        for name, function in ops.FUNCTIONS.items()
        if function.accepts(dtype) and not (name == "rem" and dtype.is_float)
    }
    outcome = compare(Trial(Graph(outputs), [call]))
    assert not outcome.refusal and outcome.share > 0.9


def test_a_long_sort_is_stable(tmp_path):
    x, values = ops.input("x", (2, 9000)), np.round(random(2, 9000) * 300)
    values[0, ::70], values[0, 5::90] = np.nan, np.inf
    outputs = {"up": ops.argsort(x, 1), "down": ops.argsort(x, 1, descending=True)}
    assert_agrees(Graph(outputs), tmp_path, {"x": values}, error=0)


def test_views_that_do_not_fold(tmp_path):
    x = ops.input("x", (2, 3, 2, 4, 3, 2, 5))
    thin = ops.narrow(ops.narrow(ops.narrow(x, 1, 1, 1), 3, 2, 1), 5, 0, 1)
    outputs = {
        "reversed": ops.transpose(x, range(6, -1, -1)),
        "sum": ops.add(x, thin),
        "cut": ops.narrow(thin, 6, 0, 3, 2),
    }
    assert_agrees(Graph(outputs), tmp_path, {"x": random(*x.shape)}, error=0)


def test_convolutions_of_every_kind(tmp_path):
    call, outputs = {}, {}
    for axes, groups in [(1, 1), (1, 4), (2, 2), (3, 1), (3, 2), (4, 1)]:
        name, windows = (
            f"{axes} axes in {groups}",
            [Window(2 + at % 2, 1 + at % 2, 1, (at % 2, 1)) for at in range(axes)],
        )
        call[name] = random(2, 4, *range(4, 4 + axes))
        weights = ops.constant(random(4, 4 // groups, *(each.size for each in windows)))
        outputs[name] = convolution.conv(ops.input(name, call[name].shape), weights, windows, groups)
    assert_agrees(Graph(outputs), tmp_path, call)


def test_the_example_refuses_wrong_files_without_aborting(tmp_path):
    fw.export(graphs.classifier(), tmp_path, "ggml")
    fw.export(graphs.classifier(), other := tmp_path / "f16", "ggml", weights="f16")
    program, weights = compile_port(list(tmp_path.glob("*.c")), tmp_path / "run", *SANITIZERS), tmp_path / "model.gguf"
    (short := tmp_path / "short.gguf").write_bytes(weights.read_bytes()[:-100])
    for name, shape in {"good": (1, 32, 4, 4), "narrow": (1, 3, 4, 4), "empty": (0, 32, 4, 4)}.items():
        np.save(tmp_path / name, np.ones(shape, "f4"))
    for file, image, message in [
        (short, "good", "cut short"),
        (other / "model.gguf", "good", "another type or shape"),
        (tmp_path / "good.npy", "good", "not a readable GGUF file"),
        (weights, "narrow", "axis 1 has the size 3, but the model needs 32"),
        (weights, "empty", "batch: it must be from 1"),
    ]:
        done = run([program, file, tmp_path / f"{image}.npy", tmp_path / "y.npy"])
        assert done.returncode == 1 and message in done.stderr and "Sanitizer" not in done.stderr
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize(("is_open", "count"), [(False, 30), (True, 15)])
def test_random_graphs(is_open, count):
    outcomes = [compare(random_trial(seed, is_open, "cpu")) for seed in range(count)]
    shares = [each.share for each in outcomes if each.share is not None]
    assert len(shares) >= 0.8 * count
    assert np.mean(shares) > 0.7


def test_a_quantised_layer_whose_sums_pass_2_to_the_24(tmp_path):
    text = """g (float[1,256,4,4] x) => (float[1,3,4,4] y) {
        q = QuantizeLinear(x, s)  a = DequantizeLinear(q, s)  b = DequantizeLinear(w, s)
        y = Conv<pads=[1,1,1,1]>(a, b) }"""
    source = parse(text, s=np.float32(0.01), w=np.full((3, 256, 3, 3), 120, np.int8))
    assert_agrees(source, tmp_path, {"x": 2 + random(1, 256, 4, 4) / 4})


@pytest.mark.parametrize(
    ("name", "kind"),
    [("int8", "matmul"), ("int8", "strided"), ("int8", "padded"), ("q4_0", "matmul"), ("bf16", "padded")],
)
def test_a_narrowed_layer_keeps_its_arithmetic(tmp_path, name, kind):
    graph, layer = narrowed(name, kind)
    assert_agrees(graph, tmp_path, {"x": activations(*layer.x.shape, seed=2)}, error=1e-7)
