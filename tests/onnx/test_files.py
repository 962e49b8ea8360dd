"""Reading models and their external data, whole or damaged."""

import os
import shutil

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

import foldwise as fw
from foldwise.frontends.onnx.reading import read_attribute
from foldwise.frontends.onnx.tensor_data import TensorData
from foldwise.options.sources import resolve_graph
from tests.onnx.support import compiled, parse
from tests.support import random

X, WEIGHTS = random(2, 3), random(3, 4)


def linear():
    return parse("g (float[2,3] x) => (y) { y = MatMul(x, w) }", w=WEIGHTS)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def with_external_data(folder, **entries):
    model = linear()
    [tensor] = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    return folder / "net.onnx"


def assert_is_linear(model):
    np.testing.assert_allclose(model(X), X @ WEIGHTS, rtol=1e-5)


def test_a_path_is_a_source(folder, target):
    onnx.save(linear(), folder / "net.onnx")
    assert_is_linear(fw.compile(str(folder / "net.onnx"), target))


def test_a_proto_is_neither_changed_nor_kept():
    proto = linear()
    model = compiled(proto)
    assert proto == linear()
    proto.Clear()
    assert_is_linear(model)


def test_weights_keep_their_names_and_nodes_their_places(folder):
    proto = linear()
    proto.graph.node[0].name = "/head/MatMul"
    onnx.save(proto, folder / "net.onnx")
    [product] = resolve_graph(folder / "net.onnx").results
    assert (product.loc, product.operands[1].op.name) == ("net.onnx:/head/MatMul", "w")


def test_external_data_is_found_beside_the_model_from_any_folder(folder, monkeypatch):
    (folder / "data").mkdir()
    (folder / "data" / "w.bin").write_bytes(bytes(16) + WEIGHTS.tobytes() + bytes(5))
    with_external_data(folder, location="data/w.bin", offset=16, length=WEIGHTS.nbytes)
    monkeypatch.chdir(folder.parent)
    assert_is_linear(fw.compile("model/net.onnx", "reference"))


@pytest.mark.parametrize("length", [{}, {"length": 0}])
def test_external_data_needs_no_length(folder, length):
    (folder / "w.bin").write_bytes(bytes(16) + WEIGHTS.tobytes() + bytes(64))
    assert_is_linear(fw.compile(with_external_data(folder, location="w.bin", offset=16, **length), "reference"))


def test_a_later_ir_version_is_refused():
    proto = linear()
    proto.ir_version = onnx.IR_VERSION
    assert_is_linear(compiled(proto))
    proto.ir_version += 1
    with pytest.raises(fw.UnsupportedError, match=f"IR version {proto.ir_version} is not supported"):
        compiled(proto)


def test_external_data_of_constant_nodes(folder):
    proto = parse("g (float[N,3] x) => (y) { y = MatMul(x, w) }")
    proto.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(WEIGHTS))
    )
    onnx.save(proto, folder / "net.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    model = fw.compile(folder / "net.onnx", "reference")
    assert model(X[:1]).shape == (1, 4)
    assert_is_linear(model)


@pytest.mark.parametrize("route", ["parent", "absolute", "linked file", "linked folder", "similar name"])
def test_external_data_is_never_read_from_outside_the_folder(folder, route):
    outside = folder.with_name("model2")
    outside.mkdir()
    for each in (outside, folder.parent):
        (each / "w.bin").write_bytes(WEIGHTS.tobytes())
    (folder / "link.bin").symlink_to(outside / "w.bin")
    (folder / "link").symlink_to(outside)
    location = {
        "parent": "../w.bin",
        "absolute": outside / "w.bin",
        "linked file": "link.bin",
        "linked folder": "link/w.bin",
        "similar name": "../model2/w.bin",
    }[route]
    with pytest.raises(fw.FormatError, match=r"tensor 'w' .* outside the model's folder"):
        compiled(with_external_data(folder, location=location))


def in_a_cache(folder, location="w.bin"):
    """The path of a model in a snapshot, whose files are links into one folder of blobs."""
    for each in ("blobs", "snapshot"):
        (folder / each).mkdir()
    (folder / "blobs" / "bb").write_bytes(WEIGHTS.tobytes())
    with_external_data(folder / "blobs", location=location).rename(folder / "blobs" / "aa")
    (folder / "snapshot" / "w.bin").symlink_to("../blobs/bb")
    (folder / "snapshot" / "net.onnx").symlink_to("../blobs/aa")
    return folder / "snapshot" / "net.onnx"


def test_external_data_behind_the_links_of_a_cache(folder):
    assert_is_linear(compiled(in_a_cache(folder)))


@pytest.mark.parametrize("route", ["parent", "absolute", "link elsewhere", "model copied"])
def test_a_cache_opens_no_other_route(folder, route):
    locations = {"parent": "../blobs/bb", "absolute": folder / "blobs" / "bb", "link elsewhere": "other.bin"}
    path = in_a_cache(folder, locations.get(route, "w.bin"))
    (folder / "w.bin").write_bytes(WEIGHTS.tobytes())
    path.with_name("other.bin").symlink_to(folder / "w.bin")
    if route == "model copied":
        path.resolve().rename(path)
    with pytest.raises(fw.FormatError, match="outside the model's folder"):
        compiled(path)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_data_file_may_be_a_link_within_the_folder(folder, link):
    (folder / "real.bin").write_bytes(WEIGHTS.tobytes())
    link(folder / "real.bin", folder / "w.bin")
    assert_is_linear(compiled(with_external_data(folder, location="w.bin")))


def sparse(indices, shape=(3, 4)):
    parts = onnx.numpy_helper.from_array(np.float32([5, 7]), "w"), onnx.numpy_helper.from_array(np.int64(indices))
    return onnx.helper.make_sparse_tensor(*parts, shape)


def with_sparse(tensor):
    proto = parse("g () => (y) { y = Identity(w) }")
    proto.graph.sparse_initializer.append(tensor)
    return proto


@pytest.mark.parametrize("indices", [[1, 11], [[0, 1], [2, 3]]])
def test_a_sparse_tensor_is_made_dense(indices):
    want = np.float32([[0, 5, 0, 0], [0, 0, 0, 0], [0, 0, 0, 7]])
    np.testing.assert_array_equal(compiled(with_sparse(sparse(indices)))(), want, strict=True)
    attribute = onnx.helper.make_attribute("sparse_value", sparse(indices))
    np.testing.assert_array_equal(read_attribute(attribute, TensorData(None)).read(), want, strict=True)


@pytest.mark.parametrize(
    "arguments", [([1, 12],), ([-1, 2],), ([1],), ([[0, 4], [1, 1]],), ([1, 2], (3, -4)), ([1, 2], (2**40,))]
)
def test_a_sparse_tensor_that_cannot_be_filled(arguments):
    with pytest.raises(fw.Error, match="the sparse tensor 'w'"):
        compiled(with_sparse(sparse(*arguments)))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "gone.bin"}, "'gone.bin', but .* has no such file"),
        ({}, "has no such file"),
        ({"location": "short.bin"}, "tensor 'w'"),
        ({"location": "w.bin", "offset": 4}, "tensor 'w'"),
        ({"location": "w.bin", "offset": -4}, "tensor 'w'"),
        ({"location": "w.bin", "offset": "four"}, "tensor 'w'"),
        ({"location": "w.bin", "length": 2**60}, "tensor 'w'"),
    ],
)
def test_missing_or_short_external_data(folder, entries, message):
    (folder / "w.bin").write_bytes(WEIGHTS.tobytes())
    (folder / "short.bin").write_bytes(WEIGHTS.tobytes()[:-3])
    with pytest.raises(fw.FormatError, match=message):
        compiled(with_external_data(folder, **entries))


def test_a_proto_has_no_folder_not_even_the_current_one(folder, monkeypatch):
    (folder / "w.bin").write_bytes(WEIGHTS.tobytes())
    proto = onnx.load(with_external_data(folder, location="w.bin"), load_external_data=False)
    monkeypatch.chdir(folder)
    with pytest.raises(fw.FormatError, match="pass the model's path"):
        compiled(proto)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\3\4" + bytes(60)])
def test_a_file_of_another_kind(folder, content):
    (folder / "net.onnx").write_bytes(content)
    with pytest.raises(fw.FormatError, match=r"net\.onnx: .* not a.* ONNX model"):
        compiled(folder / "net.onnx")


def test_a_missing_file_and_a_folder(folder):
    for path in (folder / "gone.onnx", folder):
        with pytest.raises(fw.FormatError, match="cannot read the file"):
            compiled(path)


def test_every_truncation_is_a_format_error(folder):
    proto = linear()
    del proto.opset_import[1:]  # the file would be whole without these last bytes
    whole = proto.SerializeToString()
    for length in range(len(whole)):
        (folder / "net.onnx").write_bytes(whole[:length])
        with pytest.raises(fw.FormatError):
            compiled(folder / "net.onnx")


def test_a_damaged_byte_gives_a_model_or_an_error(folder):
    whole = parse(
        """g (float[1,2,4,4] x) => (y) <int64[2] flat = {1, -1}> {
            c = Conv<pads = [1, 1, 1, 1], auto_pad = "NOTSET">(x, w)
            n = MeanVarianceNormalization(c)
            r = Reshape(n, flat)
            y = Softmax<axis = 1>(r)
        }""",
        w=random(1, 2, 1, 1),
    ).SerializeToString()
    refusals = 0
    for position in range(len(whole)):
        for byte in (0, 3, 255):
            (folder / "net.onnx").write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
            try:
                compiled(folder / "net.onnx")(random(1, 2, 4, 4))
            except fw.Error:
                refusals += 1
    assert refusals > len(whole)


def test_a_tensor_with_too_few_bytes():
    proto = linear()
    proto.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(fw.FormatError, match="tensor 'w'"):
        compiled(proto)


LARGE = random(3, 200)


def large_in_every_place():
    proto = parse(
        """g (float[N,3] x) => (y) <bool yes = {1}> {
            c = Constant<value = float[1] {0}>()
            b = If(yes) <then_branch = a () => (u) { u = Identity(inner) }, else_branch = b () => (v) { v = Neg(c) }>
            all = Sum(w, c, b)
            y = MatMul(x, all)
        }""",
        w=LARGE,
    )
    proto.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(2 * LARGE, "c"))
    proto.graph.node[1].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(4 * LARGE, "inner"))
    return proto


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_are_those_of_the_files_that_were_opened(folder, is_external):
    options = {"all_tensors_to_one_file": False, "convert_attribute": True, "save_as_external_data": is_external}
    onnx.save(large_in_every_place(), folder / "net.onnx", **options)
    model = fw.compile(folder / "net.onnx", "reference")
    shutil.rmtree(folder)
    np.testing.assert_allclose(model(X), X @ (7 * LARGE), atol=1e-4)


def test_a_file_for_each_tensor_takes_few_descriptors(folder):
    weights = {f"w{number}": LARGE + number for number in range(200)}
    proto = parse(f"g () => (y) {{ y = Max({', '.join(weights)}) }}", **weights)
    onnx.save(proto, folder / "net.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = len(os.listdir("/dev/fd"))
    model = fw.compile(folder / "net.onnx", "reference")
    assert len(os.listdir("/dev/fd")) < before + 100
    np.testing.assert_array_equal(model(), LARGE + 199)


def test_a_file_with_large_tensors_is_judged_as_its_proto_is(folder):
    """Each byte but the tensor's own is changed in turn."""

    def outcome(read):
        try:
            return compiled(read())(X).tobytes()
        except (fw.Error, DecodeError):
            return "refused"

    whole = parse("g (float[2,3] x) => (y) { y = MatMul(x, w) }", w=LARGE).SerializeToString()
    start, outcomes = whole.index(LARGE.tobytes()), set()
    for position in (*range(start), *range(start + LARGE.nbytes, len(whole))):
        for byte in (0, 10, 34, 75, 255):
            (folder / "net.onnx").write_bytes(whole[:position] + bytes([byte]) + whole[position + 1 :])
            outcomes.add(found := outcome(lambda: folder / "net.onnx"))
            assert found == outcome(lambda: onnx.load(folder / "net.onnx", load_external_data=False))
    assert {"refused"} < outcomes
