"""The ResNet-50 example, on its real weights and a real photograph."""

import subprocess
import sys

import pytest

import foldwise as fw
from benchmarks.catalogue import CASES
from benchmarks.engines import Settings, onnxruntime
from tests.models.support import fetch
from tests.support import REPOSITORY, nmse

pytestmark = pytest.mark.external


@pytest.fixture
def resnet50():
    for module in ("huggingface_hub", "PIL", "safetensors", "skimage"):
        pytest.importorskip(module)
    from examples import resnet50

    return resnet50


def label(*arguments):
    command = [sys.executable, REPOSITORY / "examples" / "resnet50.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_labels_the_cat(resnet50):
    done = label()
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert len(lines) == 5
    assert any(breed in lines[0] for breed in ("tabby", "tiger cat", "Egyptian cat"))


def test_it_labels_an_image_file(resnet50, tmp_path):
    resnet50.Image.fromarray(resnet50.skimage.data.coffee()).save(tmp_path / "coffee.png")
    done = label(tmp_path / "coffee.png")
    assert done.returncode == 0, done.stderr
    assert "espresso" in done.stdout.splitlines()[0]


def test_a_file_that_is_no_image_is_refused(resnet50, tmp_path):
    (tmp_path / "notes.png").write_text("no image")
    done = label(tmp_path / "notes.png")
    assert done.returncode == 2
    assert "cannot read the image" in done.stderr


def test_its_logits_are_those_of_onnx_runtime(resnet50):
    inputs = {"x": resnet50.preprocess(resnet50.Image.fromarray(resnet50.skimage.data.cat()))}
    [want] = onnxruntime(fetch(CASES["resnet50"]), Settings()).variants["f32"].run(inputs)
    model = fw.compile(resnet50.resnet50(resnet50.load_weights()))
    assert nmse(model(**inputs), want) < 1e-9
