"""Unmodified programs under `foldwise exec`."""

import re
import shutil
import subprocess
import sys

import pytest

import foldwise as fw
from benchmarks import backend, program_files, programs
from benchmarks.peer_cache import Unavailable
from foldwise.compiler.runtime.arguments import sample_inputs

needs_a_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="the shim needs a C compiler")


def execute(*command, options=()):
    launcher = [sys.executable, "-m", "foldwise", "exec", *options, "--"]
    return subprocess.run(list(map(str, [*launcher, *command])), capture_output=True, text=True, errors="replace")


def peer(make, *arguments):
    try:
        return make(*arguments)
    except Unavailable as error:
        pytest.skip(str(error))


def completion(*arguments):
    program, model = peer(programs.llama, "llama-completion"), peer(program_files.smollm2, "q8_0")
    prompt = ("-p", "Monday, Tuesday, Wednesday,", "-n", 5, "--temp", 0, "-no-cnv")
    return list(map(str, [program, "-m", model, "-t", 2, "-c", 256, *prompt, *arguments]))


@needs_a_compiler
def test_a_program_without_ggml_keeps_its_arguments_and_status_and_gets_a_warning():
    done = execute("sh", "-c", 'echo "$0 $1"; exit 3', "--threads", "a b")
    assert (done.returncode, done.stdout) == (3, "--threads a b\n")
    assert "did not load the backend" in done.stderr


@needs_a_compiler
@pytest.mark.parametrize(("command", "message"), [((), "needs a program"), (("no-such-program",), "cannot run")])
def test_no_program(command, message):
    done = execute(*command)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.external
@pytest.mark.parametrize("flash_attention", ["on", "off"])
def test_llama_runs_its_whole_graph_on_foldwise(flash_attention):
    command = completion("-fa", flash_attention, "-v")
    done = execute(*command)
    assert done.stdout == subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    assert "Thursday, Friday" in done.stdout and "foldwise:" not in done.stderr
    assert re.search(r"splits = 1\b", done.stderr) and "using device FOLDWISE" in done.stderr


@pytest.mark.external
def test_a_graph_may_be_split_with_the_cpu_backend():
    """Writes to a quantised cache are ggml's."""
    done = execute(*completion("-ctk", "q8_0", "-ctv", "q8_0", "-fa", "on", "--no-warmup"))
    assert "Thursday, Friday" in done.stdout and "foldwise:" not in done.stderr


@pytest.mark.external
def test_ctrl_c_stays_the_programs():
    bench = peer(programs.llama, "llama-bench"), "-m", peer(program_files.smollm2, "q8_0"), "-p", 0
    done = execute("timeout", "--preserve-status", "--signal", "INT", 6, *bench, "-n", 64, "-r", 10_000)
    assert done.returncode == 130 and "Traceback" not in done.stderr


@pytest.mark.external
def test_perplexity_is_within_a_hundredth():
    peer(programs.llama, "llama-perplexity")
    native, ours = (peer(backend.perplexity, backend.Side(name, 2), "q8_0") for name in backend.SIDES)
    assert ours == pytest.approx(native, rel=0.01)


@pytest.mark.external
def test_whisper_transcribes_the_same_words():
    model, speech = peer(program_files.whisper_tiny), peer(program_files.speech)
    done = execute(peer(programs.whisper, "whisper-cli"), "-m", model, "-f", speech, "-t", 2, "--no-timestamps")
    assert done.stdout.strip() == program_files.SENTENCE
    assert "using FOLDWISE backend" in done.stderr and "foldwise:" not in done.stderr


@pytest.mark.external
def test_saved_graphs_compile(tmp_path):
    assert (
        execute(*completion("-n", 1, "--no-warmup"), options=["--save-graphs", tmp_path / "new folder"]).returncode == 0
    )
    (path,) = (tmp_path / "new folder").glob("*.fwir")
    model = fw.compile(path)
    assert len(model.state) == 60 and sum("int8" in kernel.schedule for kernel in model.kernels) == 211
    assert model.run(sample_inputs(model.signature))["result_output"].shape == (49152,)


@pytest.mark.external
def test_an_error_becomes_a_message_and_a_status(tmp_path):
    (tmp_path / "file").touch()
    done = execute(*completion(), options=["--save-graphs", tmp_path / "file" / "folder"])
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"foldwise: .*folder", done.stderr) and "failed with error -1" in done.stderr


@pytest.mark.external
@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [(["--target", "reference"], [], "needs a CPU target"), ([], ["--device", "none"], "ran no graph")],
)
def test_a_program_that_goes_on_without_foldwise_is_reported(options, arguments, message):
    done = execute(*completion(*arguments), options=options)
    assert "Thursday" in done.stdout and message in done.stderr
