"""Converters with open sizes. Only the open graph is compiled here, so no call can fall back to a graph of its own."""

import copy

import numpy as np
import onnx
import pytest

import foldwise as fw
from foldwise.frontends import onnx as frontend
from tests.onnx.conformance import node_cases
from tests.onnx.support import parse
from tests.support import nmse, random

WEIGHTS = {"w": random(2, 2, 3, 4)}
SHAPES = [(1, 2, 4, 4), (2, 2, 5, 14), (1, 2, 9, 7)]
SIZES_FROM_SHAPE = """
    shape = Shape(x)  times = Constant<value_ints = [1, 1, 3, 1]>()  more = Constant<value_ints = [0, 0, -1, 2]>()
    big = Mul(shape, times)"""
NEAREST_BY_TWO = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()  "


def scaled(attributes, *scales):
    return f"s = Constant<value_floats = {[1.0, 1.0, *map(float, scales)]}>()  y = Resize<{attributes}>(x, , s)"


def sized(attributes):
    return f"{SIZES_FROM_SHAPE}  sizes = Add(big, more)  y = Resize<{attributes}>(x, , , sizes)"


POOL = "kernel_shape = [3, 2], strides = [2, 3]"
BODIES = {
    "resize by two": scaled(NEAREST_BY_TWO, 2, 2),
    "resize by fractions": scaled('nearest_mode = "round_prefer_ceil"', 1.5, 0.75),
    "resize with ties": scaled('nearest_mode = "round_prefer_floor"', 0.5, 2.5),
    "resize, linear": scaled('mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"', 2, 0.25),
    "resize, antialiased": scaled('mode = "linear", antialias = 1', 0.5, 0.5),
    "resize to sizes": sized(NEAREST_BY_TWO),
    "resize, cubic": sized('mode = "cubic", coordinate_transformation_mode = "align_corners"'),
    "resize to numbers": ints("sizes", 6, 3) + 'y = Resize<mode = "linear", axes = [2, 3]>(x, , , sizes)',
    "conv, same": 'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, w)',
    "transposed": "y = ConvTranspose<strides = [2, 3], pads = [1, 0, 1, 2], output_padding = [1, 0]>(x, w)",
    "transposed, same": 'y = ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)',
    "max pool, ceil": f"y = MaxPool<{POOL}, ceil_mode = 1>(x)",
    "average pool, ceil": f"y = AveragePool<{POOL}, ceil_mode = 1, pads = [1, 1, 1, 0]>(x)",
    "average pool, same": f'y = AveragePool<{POOL}, auto_pad = "SAME_UPPER">(x)',
    "indices of a pool": f"p, i = MaxPool<{POOL}, pads = [1, 1, 1, 0]>(x)  y = Cast<to = 1>(i)",
    **{
        f"pad, {mode}": ints("pads", 0, 0, 2, 1, 0, 0, 0, 3) + f'y = Pad<mode = "{mode}">(x, pads)'
        for mode in ("constant", "edge", "reflect", "wrap")
    },
    "pad to a multiple": ints("four", 1, 1, 4, 4)
    + ints("none", 0, 0, 0, 0)
    + "s = Shape(x)  n = Neg(s)  m = Mod(n, four)  pads = Concat<axis = 0>(none, m)  y = Pad(x, pads)",
    "split unevenly": "a, b = Split<axis = 3, num_outputs = 2>(x)  y = Concat<axis = 3>(b, a)",
    "tile": "s = Shape<start = 3>(x)  " + ints("r", 1, 2, 1) + "c = Concat<axis = 0>(r, s)  y = Tile(x, c)",
    "triangle": "y = Trilu<upper = 0>(x)",
    "einsum": 'y = Einsum<equation = "bchw,bcvw->bhv">(x, x)',
    "top k": ints("k", 3) + "y, i = TopK(x, k)",
    "cumulative": "a = Constant<value_int = 2>()  y = CumSum<exclusive = 1, reverse = 1>(x, a)",
    "grid": 'g = Transpose<perm = [0, 2, 3, 1]>(x)  y = GridSample<padding_mode = "reflection">(x, g)',
    "attention": "t = Transpose<perm = [0, 3, 2, 1]>(x)  y = Attention<is_causal = 1>(t, t, t)",
}


def model_of(name):
    body = f"net (float[batch,2,height,width] x) => (float[?,?,?{',?' * (name != 'einsum')}] y) {{ {BODIES[name]} }}"
    return parse(body, 23, **(WEIGHTS if "(x, w)" in body else {}))


@pytest.mark.parametrize("name", BODIES)
def test_one_graph_gives_what_those_for_each_shape_do(name, target):
    template = frontend.load(model_of(name))
    model = fw.compile(template.graph(), target)
    for shape in SHAPES:
        x = random(*shape)
        assert nmse(model(x), fw.compile(template.instantiate({"x": x}, None), "reference")(x)) < 1e-11


@pytest.mark.external
@pytest.mark.parametrize("name", BODIES)
def test_one_graph_gives_what_onnx_runtime_does(name):
    runtime = pytest.importorskip("onnxruntime")
    proto = model_of(name)
    session = runtime.InferenceSession(proto.SerializeToString())
    model = fw.compile(frontend.load(proto).graph(), "reference")
    for shape in SHAPES[1:]:
        x = random(*shape)
        assert nmse(model(x), session.run(None, {"x": x})[0]) < 1e-10


def test_onnxs_own_bodies_of_a_decoders_step(target):
    proto = parse(
        """net (float[batch,new,16] q, float[batch,new,8] k, int64[batch,new] at, float[batch,2,past,4] keys,
                float[new,total] mask) => (float[batch,new,16] y, float[batch,2,total,4] present) {
            turned = RotaryEmbedding<num_heads = 4>(q, cosines, sines, at)
            y, present, same = Attention<q_num_heads = 4, kv_num_heads = 2>(turned, k, k, mask, keys, keys)
        }""",
        23,
        cosines=random(32, 2),
        sines=random(32, 2, seed=1),
    )
    template = frontend.load(proto)
    model = fw.compile(template.graph(), target)
    for batch, new, past in (1, 5, 0), (2, 1, 5), (3, 7, 19):
        inputs = {"q": random(batch, new, 16), "k": random(batch, new, 8), "keys": random(batch, 2, past, 4)}
        inputs |= {"at": np.tile(np.arange(past, past + new), (batch, 1)), "mask": random(new, past + new)}
        for name, want in fw.compile(template.instantiate(inputs, None), "reference").run(inputs).items():
            assert nmse(model.run(inputs)[name], want) < 1e-11


def test_nearest_by_a_whole_factor_is_a_view():
    graph = frontend.load(model_of("resize by two")).graph()
    assert {node.op.mnemonic for node in graph} == {"input", "reshape", "broadcast"}


def with_open_input(case, axes):
    """The model of a node test, with names for those axes of its first input, and its other inputs as weights."""
    proto, (inputs, _) = copy.deepcopy(case.model), case.data_sets[0]
    for axis in axes:
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    for info, array in zip(proto.graph.input[1:], inputs[1:], strict=True):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), info.name))
    return proto


@pytest.mark.parametrize(
    ("prefix", "axes"),
    [
        ("test_averagepool_2d", (0, 2, 3)),
        ("test_maxpool_2d", (0, 2, 3)),
        ("test_resize_upsample", (2, 3)),
        ("test_depthtospace", (0, 2, 3)),
        ("test_spacetodepth", (0, 2, 3)),
        ("test_gridsample", (2, 3)),
        ("test_gather_elements", (0, 1)),
        ("test_instancenorm", (0, 2, 3)),
        ("test_group_normalization", (0, 2, 3)),
        ("test_rotary_embedding", (0, -2)),
        ("test_center_crop_pad", (0, 1)),
        ("test_mod_mixed_sign_int", (0,)),
    ],
)
def test_node_cases_with_an_open_input(prefix, axes):
    need_a_number = ("expanded", "not_larger", "not_smaller", "half_pixel_symmetric")
    cases = [c for c in node_cases() if c.name.startswith(prefix) and not any(word in c.name for word in need_a_number)]
    assert cases
    for case in cases:
        inputs, outputs = case.data_sets[0]
        loaded = frontend.load(with_open_input(case, [axis % inputs[0].ndim for axis in axes]))
        model = fw.compile(loaded.graph(), "reference")
        for got, want in zip(model.run({model.input_names[0]: inputs[0]}).values(), outputs, strict=True):
            np.testing.assert_allclose(got, want, case.rtol, case.atol, err_msg=case.name)
