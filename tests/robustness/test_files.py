"""Files and names as users have them. Each gives the result of a clean one, or a message that names the cause."""

import io
import json
import os
import shutil
import stat
import subprocess
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import foldwise as fw
from foldwise.compiler.files import read_arrays, write_arrays
from foldwise.compiler.text.printer import quote
from tests.robustness.support import WEIGHTS, X, Y, command, network

ARRAY_FORMS = {
    "Fortran order": np.asfortranarray,
    "big-endian": lambda array: array.astype(">f4"),
    "float64": lambda array: array.astype("f8"),
    "all three": lambda array: np.asfortranarray(array, ">f8"),
    "integers": lambda array: array.astype(">i2"),
}
TEXT_FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "big-endian UTF-16": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}
FILE_NAMES = ["two words", 'it\'s "quoted"', "a=b", "a:b", "back\\slash", "[bold]&<b>", "модель 模型 🙂", "new\nline"]
TENSOR_NAMES = [*FILE_NAMES, "/layer.0/out", "../up", "file", "x.npy", "%0 # {a}"]


@pytest.fixture(autouse=True)
def clean_files(empty_working_folder):
    fw.save_ir(network(), "net.fwir")
    np.save("x.npy", X)


@pytest.fixture
def run(foldwise):
    def run(source="net.fwir", input="x.npy", output="out.npz"):
        foldwise("run", source, f"--input={input}", "--output", output)
        with np.load(output) as arrays:
            return {name: arrays[name].tolist() for name in arrays}

    return run


@pytest.mark.parametrize("form", ARRAY_FORMS)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_inputs(run, form, save):
    with open("input", "wb") as file:
        save(file, ARRAY_FORMS[form](X))
    assert run(input="x=input") == {"y": Y.tolist()}


@pytest.mark.parametrize("form", ["Fortran order", "big-endian"])
def test_weights(run, form):
    np.savez("net.weights.npz", w=ARRAY_FORMS[form](WEIGHTS))
    assert run() == {"y": Y.tolist()}


def test_an_input_from_a_pipe(run):
    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(Path("x.npy").read_bytes())
    with open(reader):
        assert run(input=f"/dev/fd/{reader}") == {"y": Y.tolist()}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_ir_text(run, form):
    Path("net.fwir").write_bytes(TEXT_FORMS[form](fw.dump(network(output="出力 🙂"))))
    assert run() == {"出力 🙂": Y.tolist()}


def npy_of_shape(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def zip_of_text():
    with zipfile.ZipFile("x.npy", "w") as archive:
        archive.writestr("x.txt", "1 2 3")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("net.fwir").write_text(fw.dump(network(output="é")), "cp1252"), "not UTF-8 or UTF-16 text"),
        (lambda: Path("net.fwir").write_bytes(b""), "starts with `foldwise-ir 1`"),
        (lambda: np.savez("net.weights.npz", w=WEIGHTS.astype("f8")), "declared as f32[5,8], but constant gives f64"),
        (lambda: os.remove("net.weights.npz"), "no weights file beside it"),
        (lambda: os.truncate("net.weights.npz", 200), "net.weights.npz: the file is not a whole"),
        (lambda: os.truncate("x.npy", 0), "x.npy: the file is not a whole"),
        (lambda: os.truncate("x.npy", 150), "x.npy: the file is not a whole"),
        (lambda: Path("x.npy").write_bytes(npy_of_shape((2**58,))), "x.npy: cannot read the file: Unable to allocate"),
        (lambda: np.save("x.npy", X.astype(object)), "file of numbers"),
        (zip_of_text, "file of numbers"),
        (lambda: np.save("x.npy", X.astype("c8")), "holds complex64 values"),
        (lambda: np.save("x.npy", X.T), "the reversed shape would fit"),
    ],
)
def test_refusals_name_the_cause(foldwise, spoil, message):
    spoil()
    assert message in foldwise("run", "net.fwir", "--input", "x.npy", status=1)


def write_onnx(path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> net (float[3,8] x) => (float[3,5] y) { z = MatMul(x, w) y = Relu(z) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS.T, "w"))
    Path(path).write_bytes(model.SerializeToString())


@pytest.mark.parametrize("name", [*FILE_NAMES, "net"])
def test_paths_with_upper_case_extensions(foldwise, run, name):
    os.mkdir(name)
    stem = f"{name}/{name}"
    shutil.copy("x.npy", f"{stem}.NPY")
    Path(f"{stem}.PY").write_text("from tests.robustness.support import network")
    write_onnx(f"{stem}.ONNX")
    foldwise("dump", f"{stem}.PY:network", "-o", f"{stem}.FWIR")
    foldwise("compile", f"{stem}.FWIR", "-o", f"{stem}.FW")
    for extension in ("PY:network", "ONNX", "FWIR", "FW"):
        assert run(f"{stem}.{extension}", f"{stem}.NPY", f"{stem}.NPZ") == {"y": Y.tolist()}
    assert "GFLOP/s" in foldwise("bench", f"{stem}.ONNX", "--input", f"x={stem}.NPY", "--profile", "--seconds", "0")
    foldwise("dump", f"{stem}.FW", "-o", f"{stem}.DOT")
    assert Path(f"{stem}.DOT").read_text("utf-8").startswith("digraph")


@pytest.mark.parametrize("name", TENSOR_NAMES)
def test_tensor_names(foldwise, run, name):
    fw.save_ir(network(name, name, name), "net.fwir")
    foldwise("compile", "net.fwir", "-o", "net.fw")
    foldwise("dump", "net.fw", "-o", "again.fwir")
    Path("net.fwir").write_text(foldwise("dump", "net.fw"), "utf-8")
    write_arrays(Path("all.npz"), {name: X})
    for source in ("net.fw", "net.fwir", "again.fwir"):
        assert run(source, f"{name}=x.npy") == run(source, "all.npz") == {name: Y.tolist()}
    assert json.loads(foldwise("bench", "net.fw", "--input", "all.npz", "--json", "--seconds", "0"))["runs"]


@pytest.mark.external
@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", TENSOR_NAMES)
def test_tensor_names_in_dot(name):
    dot = fw.dump(network(name, name, name), "form-kernels", format="dot")
    picture = ElementTree.fromstring(subprocess.check_output(["dot", "-Tsvg"], input=dot.encode()))
    assert f"output {quote(name)}" in picture.itertext()


def test_array_names_that_numpy_confuses():
    write_arrays(Path("both.npz"), {"a": X, "a.npy": Y})
    np.testing.assert_equal(read_arrays(Path("both.npz")), {"a": X, "a.npy": Y})


@pytest.mark.parametrize("name", ["a\0b", "\udcff", "long" * 2**14], ids=["NUL", "surrogate", "long"])
def test_names_that_a_npz_file_cannot_hold(foldwise, name):
    fw.save_ir(network(output=name), "net.fwir")
    assert "a name in a .npz file" in foldwise("run", "net.fwir", "--input", "x.npy", "-o", "out.npz", status=1)


def test_a_path_that_is_not_utf8(foldwise):
    assert foldwise("compile", "net.fwir", "-o", os.fsdecode(b"caf\xe9.fw")).startswith("caf\\udce9.fw")


def test_a_dump_is_utf8_in_any_locale():
    fw.save_ir(network(output="出力"), "net.fwir")
    assert command("dump", "net.fwir", PYTHONIOENCODING="cp1252").stdout == Path("net.fwir").read_text("utf-8")


def test_a_replaced_file_keeps_its_permissions(run):
    Path("out.npz").touch(0o600)
    run()
    assert stat.S_IMODE(os.stat("out.npz").st_mode) == 0o600
