"""Quantises an ONNX file with the peers' own tools: `FORM SOURCE RESULT`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks.case import Arrays
from benchmarks.jobs.catalogue import picture
from benchmarks.peer_cache import made


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Arrays]) -> None:
        self._rest = iter(samples)

    def get_next(self) -> Arrays | None:
        return next(self._rest, None)


def by_onnxruntime(source: Path, result: Path, samples: Sequence[Arrays] | None) -> None:
    """Static with `samples`, and otherwise dynamic. Its weights have a scale for each channel."""
    with TemporaryDirectory() as folder:
        quantization.quant_pre_process(source, prepared := Path(folder, "model.onnx"), skip_symbolic_shape=True)
        if samples:
            quantization.quantize_static(prepared, result, _Samples(samples), per_channel=True)
        else:  # seven bits, as its manual advises for processors without VNNI
            quantization.quantize_dynamic(prepared, result, ["MatMul"], per_channel=True, reduce_range=True)


def by_nncf(source: Path, result: Path, samples: Sequence[Arrays], *, is_transformer: bool) -> None:
    sys.modules["openvino_telemetry"] = None  # both report each import unless this one fails
    import nncf
    import openvino

    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    model = nncf.quantize(openvino.Core().read_model(source), nncf.Dataset(samples), model_type=kind)
    openvino.save_model(model, result, compress_to_fp16=False)


def qdq(source: Path, result: Path) -> None:
    """For a model of one image."""
    rng = np.random.default_rng(1)
    by_onnxruntime(source, result, [{"x": picture(rng)} for _ in range(16)])


def nbits(source: Path, result: Path) -> None:
    """Four bits in blocks of 32. The file allows int8 activations, with which the peers are fastest."""
    quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    onnx.save(quantiser.model.model, result)


if __name__ == "__main__":
    form, source, result = sys.argv[1:]
    made(Path(result), lambda draft: {"qdq": qdq, "nbits": nbits}[form](Path(source), draft))
