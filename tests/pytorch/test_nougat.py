"""The Nougat example, on a tiny model that is saved as a published one is, against PyTorch's `generate`."""

import sys

import pytest

pytestmark = pytest.mark.external

TOKENS = 63
"""All that the tiny model has room for."""


def draw_page(line):
    from PIL import Image, ImageDraw

    page = Image.new("RGB", (300, 400), "white")
    text = "\n".join(f"{row}. {line[row:]}" for row in range(12))
    ImageDraw.Draw(page).text((20, 20), text, "black", font_size=22)
    return page


def test_its_tokens_are_those_of_pytorch(builds, tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("PIL")
    from examples import nougat

    model = nougat.random_model("tiny")
    height, width = model.config.encoder.image_size
    words = ["<s>", "<pad>", "</s>", "<unk>", *(f"Ġw{number}" for number in range(4, model.config.decoder.vocab_size))]
    processor = transformers.NougatProcessor(
        transformers.NougatImageProcessorPil(size={"height": height, "width": width}),
        transformers.NougatTokenizer(vocab={word: number for number, word in enumerate(words)}),
    )
    pages = [draw_page("Every tensor has a shape"), draw_page("Quite another page, this")]
    pixels = processor(pages, return_tensors="pt").pixel_values
    wanted, other = model.generate(pixels, max_new_tokens=TOKENS)[:, 1:].tolist()
    assert len(set(wanted)) > TOKENS // 3
    assert sum(left != right for left, right in zip(wanted, other, strict=True)) > TOKENS // 2

    model.generation_config.forced_eos_token_id = model.generation_config.eos_token_id  # as mBART's default is
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    pages[0].save(page := tmp_path / "page.png")
    monkeypatch.setattr(sys, "argv", ["nougat.py", str(page), "--model", str(tmp_path), "--compare"])
    nougat.main()

    text, *_, verdict = capsys.readouterr().out.splitlines()
    assert text.split() == [f"w{token}" for token in wanted if token > 3]
    assert verdict.startswith(f"The {TOKENS} tokens are the same")
    assert len(builds) == 2
