from importlib.util import find_spec

import pytest

from benchmarks import native_ggml
from benchmarks.models import Exported


def fetch(case):
    """The case, with its model on disk. An export takes PyTorch and up to a minute, so tests never start one."""
    if missing := [module for module in ("huggingface_hub", "onnxruntime") if find_spec(module) is None]:
        pytest.skip(f"needs {' and '.join(missing)}, from the `peers` extra")
    if isinstance(case, Exported) and not case.onnx().exists():
        pytest.skip(f"needs the export that `python -m benchmarks --fetch {case.name}` makes")
    case.fetch()
    return case


def require_ggml():
    try:
        native_ggml.build()
    except native_ggml.Unavailable as error:
        pytest.skip(str(error))
