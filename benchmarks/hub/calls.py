"""The calls that an application of each kind makes. The first of each is not timed."""

# ruff: noqa: RUF001, E501

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.hub.files import from_hub, from_npm

Arrays = dict[str, np.ndarray]
Run = Callable[[Arrays], Arrays]
"""ONNX Runtime's, for calls that take earlier results."""

SENTENCES = (
    "spˈiːtʃ ɪz mˌeɪd wˈʌn fɹˈeɪm æɾə tˈaɪm.",
    "həlˈoʊ ðˈɛɹ.",
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",
    "ɐ kəmpˈaɪlɚ ɹˈiːdz ɐ ɡɹˈæf, tʃˈuːzᵻz hˌaʊ tə kəmpjˈuːt ˈiːtʃ pˈɑːɹt ʌv ɪt, ænd ɹˈaɪts ðə məʃˈiːn kˈoʊd.",
    "nˈoʊbɑːdi nˈoʊz hˌaʊ lˈɔŋ ɐ sˈɛntəns wɪl biː ʌntˈɪl ðə mˈɑːdəl hɐz dᵻsˈaɪdᵻd hˌaʊ lˈɔŋ ˈiːtʃ əv ɪts sˈaʊndz ʃˌʊd lˈæst.",
)
"""As phonemes."""


def piper(settings: Path, count: int) -> Iterator[Arrays]:
    """Its noise is set to 0, since two runtimes draw different numbers."""
    numbers = json.loads(settings.read_text(encoding="utf-8"))["phoneme_id_map"]
    for sentence in SENTENCES[:count]:
        ids = [number for each in f"^{sentence}" for number in (*numbers[each], *numbers["_"])] + numbers["$"]
        yield {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": np.float32([0, 1, 0])}


def kokoro(repository: str) -> Iterator[Arrays]:
    styles = np.fromfile(from_npm("kokoro-js@1.2.1", "voices/af_heart.bin"), np.float32).reshape(-1, 1, 256)
    numbers = json.loads(from_hub(repository, "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    for sentence in SENTENCES[:3]:
        ids = [0, *(numbers[each] for each in sentence), 0]
        yield {"input_ids": np.int64([ids]), "style": styles[len(sentence)], "speed": np.float32([1])}


def sentences() -> Iterator[Arrays]:
    for batch, length in ((1, 20), (1, 9), (1, 57), (4, 33), (1, 130), (8, 24)):
        ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def whisper_decoder(run: Run) -> Iterator[Arrays]:
    """A prompt of four tokens, and then greedy steps with the cache."""
    names = [
        f"{layer}.{side}.{part}" for layer in range(4) for side in ("decoder", "encoder") for part in ("key", "value")
    ]
    inputs = {f"past_key_values.{name}": np.zeros((1, 6, 0, 64), np.float32) for name in names}
    states = np.random.default_rng(0).standard_normal((1, 1500, 384), np.float32)
    inputs |= {"encoder_hidden_states": states, "use_cache_branch": np.array([False])}
    yield inputs | {"input_ids": np.int64([[50258, 50259]])}
    inputs["input_ids"] = np.int64([[50258, 50259, 50359, 50363]])
    for step in range(32):
        yield inputs
        outputs = run(inputs)
        kept = (name for name in names if "decoder" in name or not step)
        inputs = inputs | {f"past_key_values.{name}": outputs[f"present.{name}"] for name in kept}
        inputs |= {"input_ids": outputs["logits"][:, -1:].argmax(-1), "use_cache_branch": np.array([True])}


def images(name: str, shapes: Sequence[tuple[int, int, int]]) -> Iterator[Arrays]:
    """A photograph, at each batch, height and width."""
    from skimage import data, transform

    for batch, height, width in shapes:
        image = transform.resize(data.astronaut(), (height, width), order=1, anti_aliasing=False).transpose(2, 0, 1)
        yield {name: np.float32([np.roll(image, 7 * each, 2) for each in range(batch)])}


def pages(name: str, shapes: Sequence[tuple[int, int, int]]) -> Iterator[Arrays]:
    """Lines of print, from -1 to 1."""
    from PIL import Image, ImageDraw, ImageFont

    for batch, height, width in shapes:
        page = Image.new("RGB", (width, height), "white")
        lines = "\n".join(f"Line {n}: the quick brown fox jumps over the lazy dog" for n in range(height // 48))
        ImageDraw.Draw(page).multiline_text((4, 6), lines, "black", ImageFont.load_default(30), spacing=16)
        yield {name: np.float32([np.asarray(page).transpose(2, 0, 1) / 127.5 - 1] * batch)}


def frames(name: str, shapes: Sequence[tuple[int, ...]], scale: float = 1, **others: np.ndarray) -> Iterator[Arrays]:
    """Seeded noise, with inputs that are the same in each call."""
    generator = np.random.default_rng(0)
    for shape in shapes:
        yield {name: generator.standard_normal(shape, np.float32) * np.float32(scale), **others}


def file_bytes() -> Iterator[Arrays]:
    text = np.frombuffer(Path(__file__).read_bytes(), np.uint8)
    for batch in (2, 1, 1, 4, 1, 8):
        yield {"bytes": np.int32([text[100 * each :][:2048] for each in range(batch)])}
