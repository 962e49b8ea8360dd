"""The jobs. Each sends its requests to a function that runs a model, and yields the first output of every answer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.case import Arrays
from benchmarks.models import Exported, MiniLM, Quantised, Reshaped

Run = Callable[[Arrays], list[np.ndarray]]
_LARGE_LATENT = (1, 4, 128, 128)


class _WithOpenSizes(Exported):
    def onnx(self) -> Path:
        return super().onnx().with_stem(f"{self.export}_open")


@dataclass(frozen=True)
class Job:
    title: str
    model: Exported | MiniLM | Quantised
    requests: Callable[[Run, np.random.Generator], Iterator[np.ndarray]]


def _sentences(run: Run, rng: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(40):
        tokens = rng.integers(1000, 30000, (rng.integers(1, 9), rng.integers(5, 129)))
        lengths = rng.integers(1, tokens.shape[1] + 1, (len(tokens), 1))
        mask = (np.arange(tokens.shape[1]) < lengths).astype(np.int64)
        yield run({"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)})[0]


def _tokens(run: Run, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The text is given, so that every engine does the same work whatever it predicts."""
    past, done = [np.zeros((1, 12, 0, 64), np.float32)] * 12, 0
    for count in (12, *[1] * 59):
        inputs = {"tokens": rng.integers(0, 50000, (1, count)), "is_real": np.ones((1, done + count), np.int64)}
        inputs["places"] = np.arange(done, done + count)[None]
        logits, *past = run(inputs | {f"past{number}": each for number, each in enumerate(past)})
        done += count
        yield logits


def _images(run: Run, rng: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(20):
        yield run({"x": rng.standard_normal((1, 3, *rng.integers(160, 449, 2)), np.float32)})[0]


def picture(rng: np.random.Generator) -> np.ndarray:
    """Noise at every scale, as a photograph has, for a model of 224x224 pixels."""
    pixels = np.zeros((1, 3, 7, 7), np.float32)
    while pixels.shape[-1] < 224:
        pixels = (pixels + rng.standard_normal(pixels.shape, np.float32) / 2).repeat(2, 2).repeat(2, 3)
    return pixels


def _pictures(run: Run, rng: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(100):
        yield run({"x": picture(rng)})[0]


def _clips(run: Run, rng: np.random.Generator) -> Iterator[np.ndarray]:
    for _ in range(10):
        yield run({"x": rng.standard_normal((1, rng.integers(16_000, 80_001)), np.float32)})[0]


def _latent(run: Run, rng: np.random.Generator) -> Iterator[np.ndarray]:
    yield run({"x": rng.standard_normal(_LARGE_LATENT, np.float32)})[0]


def _exported(name: str) -> Exported:
    return _WithOpenSizes(name, name, ())


def _calibrated(name: str) -> Quantised:
    return Quantised(Exported(name, name, (1, 3, 224, 224)), "qdq")


FLOAT_JOBS = {
    "minilm": Job("MiniLM, 40 batches of sentences", MiniLM("minilm", 0), _sentences),
    "distilgpt2": Job("distilgpt2, 60 tokens", _exported("distilgpt2"), _tokens),
    "resnet50": Job("ResNet-50, 20 images", _exported("resnet50"), _images),
    "wav2vec2": Job("wav2vec2-base, 10 clips", _exported("wav2vec2_base"), _clips),
}
QUANTISED_JOBS = {
    "minilm_int8": Job("MiniLM, dynamic int8", Quantised(MiniLM("minilm", 0), "published"), _sentences),
    "minilm_int4": Job("MiniLM, 4 bits", Quantised(MiniLM("minilm", 0), "nbits"), _sentences),
    "resnet50_int8": Job("ResNet-50, QDQ, 100 images", _calibrated("resnet50"), _pictures),
    "mobilenet_int8": Job("MobileNetV2, QDQ, 100 images", _calibrated("mobilenet_v2"), _pictures),
}
LARGE_JOBS = {"vae": Job("VAE decoder, 1024x1024", Reshaped("vae", "vae_decoder", _LARGE_LATENT), _latent)}
JOBS = FLOAT_JOBS | QUANTISED_JOBS | LARGE_JOBS
