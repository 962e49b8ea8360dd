"""Whole models. Exports are made on first use, and kept in the user's cache."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.case import ALL_ENGINES, ONNX_ENGINES, Arrays, BenchmarkError, Case, Variant, random
from benchmarks.peer_cache import ROOT, run

if TYPE_CHECKING:
    from foldwise import Tensor

_MINILM = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Exported(Case):
    """A model of `benchmarks.export`, which every engine reads from the same ONNX file."""

    export: str
    input_shape: tuple[int, ...]

    engines = ONNX_ENGINES

    def fetch(self) -> None:
        if self.onnx().exists():
            return
        command = [sys.executable, "-m", "benchmarks.export", self.export, self.onnx(), *map(str, self.input_shape)]
        done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
        if done.returncode:
            raise BenchmarkError(f"cannot export {self.export}; is the `export` extra installed?\n{done.stderr}")

    def inputs(self) -> Arrays:
        return {"x": random(*self.input_shape)}

    def onnx(self) -> Path:
        return ROOT / "models" / f"{self.export}.onnx"

    def source(self) -> "Path | Tensor":
        return self.onnx()


@dataclass(frozen=True)
class Reshaped(Exported):
    """A further export of a model, for an input of another shape."""

    def onnx(self) -> Path:
        return super().onnx().with_stem(f"{self.export}_{'x'.join(map(str, self.input_shape))}")


@dataclass(frozen=True)
class BuiltResNet(Exported):
    """ResNet-50 as examples/resnet50.py writes it. Native ggml gets the same weights, and the others their export."""

    engines = ALL_ENGINES

    def fetch(self) -> None:
        from examples import resnet50

        super().fetch()
        resnet50.load_weights()

    def source(self) -> "Tensor":
        from examples import resnet50

        return resnet50.resnet50(resnet50.load_weights())

    def ggml_variants(self, threads: int) -> dict[str, Variant]:
        from benchmarks import ggml_forms
        from examples import resnet50

        return ggml_forms.resnet50(resnet50.load_weights(), self.inputs()["x"], threads)


@dataclass(frozen=True)
class MiniLM(Case):
    """A published ONNX file with dynamic axes."""

    length: int
    batch: int = 1

    engines = ONNX_ENGINES

    def fetch(self) -> None:
        self.onnx()

    def inputs(self) -> Arrays:
        tokens = np.random.default_rng(self.length).integers(1000, 30000, (self.batch, self.length))
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}

    def dims(self) -> dict[str, int]:
        return {"batch_size": self.batch, "sequence_length": self.length}

    def onnx(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(_MINILM, "onnx/model.onnx"))

    def source(self) -> Path:
        return self.onnx()


@dataclass(frozen=True)
class Quantised:
    """An ONNX file that is made from an f32 model, or published beside it."""

    original: Exported | MiniLM
    form: str
    """Either "published", or the name of a function of `benchmarks.quantising`."""

    def fetch(self) -> None:
        self.original.fetch()
        if not self.onnx().exists():
            run(sys.executable, "-m", "benchmarks.quantising", self.form, self.original.onnx(), self.onnx())

    def onnx(self) -> Path:
        if self.form != "published":
            return ROOT / "models" / f"{self.original.name}_{self.form}.onnx"
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(_MINILM, "onnx/model_quantized.onnx"))
