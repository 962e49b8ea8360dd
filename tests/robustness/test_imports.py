"""Each way in imports only what it needs, because imports are most of a short program's time."""

import json
import subprocess
import sys

import pytest

import foldwise as fw
from foldwise.frontends import ggml

COMPILER = {"tvm", "onnx", "gguf", "rich", "graphviz", "matplotlib", "filelock"}
TUNER = {"foldwise.schedules.tuning.lab", "foldwise.schedules.tuning.report"}
OTHER_COMMANDS = {"foldwise.cli.bench", "foldwise.cli.tune"}
UNNEEDED_TO_RUN = COMPILER | TUNER | OTHER_COMMANDS | {"foldwise.schedules.cuda"}
UNNEEDED_TO_START = UNNEEDED_TO_RUN | {"numpy", "networkx", "tvm_ffi", "importlib.metadata", "foldwise.cli.run"}

LIST_MODULES_AT_EXIT = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))"


@pytest.mark.parametrize(
    ("program", "unneeded"),
    [
        ("import foldwise; foldwise.Error", UNNEEDED_TO_START),
        ("from foldwise.cli import main; main(['--help'])", UNNEEDED_TO_START),
        ("import foldwise; foldwise.load('net.fw')([1, 2])", UNNEEDED_TO_RUN | {"networkx"}),
        ("import foldwise; foldwise.load('net.fw')([1, 2]); foldwise.compile('net.fw')", UNNEEDED_TO_RUN),
        ("from foldwise.cli import main; sys.exit(main(['compile', 'net.fw', '-o', 'copy.fw']))", UNNEEDED_TO_RUN),
    ],
)
def test_only_what_is_needed_is_imported(program, unneeded, tmp_path):
    fw.compile(ggml.relu(ggml.input("x", (2,)))).save(tmp_path / "net.fw")
    output = subprocess.check_output([sys.executable, "-c", f"{LIST_MODULES_AT_EXIT}\n{program}"], cwd=tmp_path)
    assert not unneeded & set(json.loads(output.splitlines()[-1]))


def test_every_public_name_is_there():
    assert [getattr(fw, name).__name__ for name in fw.__all__] == fw.__all__
    assert set(fw.__all__) <= set(dir(fw)) and not hasattr(fw, "absent")
