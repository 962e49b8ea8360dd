"""A wrong argument to a public function gets a `foldwise.Error`, whatever its type."""

import os

import numpy as np
import onnx
import pytest

import foldwise as fw
from foldwise import onnx_backend
from tests.robustness.support import X, network


class BytesPath:
    def __fspath__(self):
        return b"net.fw"


NEVER_RIGHT = [object(), b"net.fw", BytesPath(), np.ones(2), np.ones(0), [None], {1: 2}, -1, float("nan")]
NOT_TEXT = [0, True, []]
NOT_PATHS = [*NOT_TEXT, "", *(f"{stem}.{end}" for stem in ("a\0", "\ud800") for end in ("fw", "fwir", "onnx"))]
NOT_FILES = [f"{stem}.{end}" for stem in ("folder", "long" * 100) for end in ("fw", "fwir", "onnx")]
MISSING = ["absent/net.fw", "absent/net.fwir", "absent/net.onnx", "~nobody at all/net.fw"]
WRONG = {
    "source": [None, *NOT_PATHS, *NOT_FILES, *MISSING, {}, {"y": X}],
    "path": [None, *NOT_PATHS, *NOT_FILES, *MISSING],
    "records": [*NOT_PATHS, "~nobody at all/records"],
    "target": [*NOT_TEXT, "", "gpu", "cpu:z80", "cuda:z80"],
    "threads": [True, False, 0, 1.0, "2", 10**30],
    "precision": [*NOT_TEXT, "", "f64"],
    "dims": [0, "n=1", {"m": 1}, {"n": -1}, {"n": True}, {"n": "1"}, {"n": 1.5}, {"n": 2**70}],
    "after": [None, *NOT_TEXT, "link"],
    "format": [None, *NOT_TEXT, "png"],
    "alone": ["no", True],
    "diff": ["no"],
    "progress": ["no"],
    "budget": [None, True, 0, "1", float("inf"), 10**400],
    "max_error": [True, 0, "0.1", float("inf"), 0.1],
    "output": [*NOT_PATHS, "net.onnx", "folder.fw", "absent/net.fw"],
    "key": NOT_TEXT,
    "tracker": [*NOT_TEXT, "no port"],
    "loss": [None, X],
    "tensors": [None, [X]],
    "upstream": [1.0],
    "inputs": [None, {}, {"x": "text"}, {"x": None}],
    "outputs": [None, {}, {"y": network()["y"]}],
    "model": [None, "net.onnx", onnx.ModelProto()],
    "node": [None, "Relu"],
    "device": [None, "TPU"],
    "opset_version": [None, True, 10**30],
    "folder": [None, *NOT_PATHS, "net.onnx", "long" * 100],
    "to": [None, *NOT_TEXT, "rust"],
    "name": [*NOT_TEXT, "", "a b", "net\n", "ñ", "long" * 100],
    "weights": [None, *NOT_TEXT, "q4_0"],
    "misspelt": [1],
}

RELU = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18]> g (float[n] x) => (float[n] y) {y = Relu(x)}')
LOSS = network()["y"]
SOURCE = {"source": "net.onnx", "dims": {"n": 2}}
CALLS = {
    "compile": (fw.compile, SOURCE, "source target threads precision dims records"),
    "load": (fw.load, {"path": "net.fw"}, "path target threads precision records"),
    "dump": (fw.dump, SOURCE, "source after alone diff format target threads precision dims records"),
    "save_ir": (fw.save_ir, SOURCE | {"path": "net.fwir"}, "source path after alone precision dims"),
    "export": (fw.export, SOURCE | {"folder": "net"}, "source folder to name target weights threads dims records"),
    "tune": (fw.tune, SOURCE, "target budget threads precision records tracker key progress max_error output"),
    "grad": (fw.grad, {"loss": LOSS, "tensors": [LOSS]}, "loss tensors upstream"),
    "run": (lambda inputs: fw.compile(LOSS, "reference").run(inputs), {}, "inputs"),
    "save": (lambda path: fw.compile(LOSS, "reference").save(path), {}, "path"),
    "Graph": (fw.Graph, {}, "outputs"),
    "prepare": (onnx_backend.prepare, {"model": RELU}, "model device dims threads misspelt"),
    "run_node": (onnx_backend.run_node, {"node": RELU.graph.node[0], "inputs": [X]}, "node device opset_version"),
}


@pytest.mark.parametrize(("call", "name"), [(call, name) for call in CALLS for name in CALLS[call][2].split()])
def test_wrong_arguments(call, name):
    for extension in ("fw", "fwir", "onnx"):
        os.mkdir(f"folder.{extension}")
    onnx.save(RELU, "net.onnx")
    fw.compile(LOSS).save("net.fw")
    function, arguments, _ = CALLS[call]
    for value in (*NEVER_RIGHT, *WRONG[name]):
        with pytest.raises(fw.Error):
            function(**arguments | {name: value})
            pytest.fail(f"{name}={value!r} was accepted")


def test_the_message_names_the_argument_and_its_value():
    with pytest.raises(fw.ArgumentError, match=r"path must be the path of a file, .* but found None"):
        fw.load(None)


def test_numpy_scalars_are_right():
    assert fw.dump(LOSS, diff=np.False_, threads=np.int8(2)) == fw.dump(LOSS)


@pytest.mark.parametrize("command", [["run"], ["bench"], ["dump"], ["tune"], ["compile", "-o", "net.fw"]])
def test_a_dimension_with_two_sizes(foldwise, command):
    message = foldwise(*command, "net.onnx", "--dim", "n=1", "--dim", "m=3", "--dim", "n=2", status=1)
    assert "--dim gives 'n' two sizes, 1 and 2" in message


def test_an_input_given_twice(foldwise):
    fw.save_ir(network(), "net.fwir")
    np.save("x.npy", X)
    assert "'x' is given twice" in foldwise("run", "net.fwir", "--input", "x=x.npy", "--input", "x.npy", status=1)
