"""Read a page with Nougat, compiled from `torch.export`: `python examples/nougat.py PAGE.png`.

Needs the `examples` and `export` extras. The weights are downloaded on first use (1 GB), unless `--random` is given.
"""

import argparse
import sys
import time
from collections.abc import Iterator

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache, VisionEncoderDecoderModel

import foldwise as fw

KeysAndValues = list[tuple[Tensor, Tensor]]


class Encoder(nn.Module):
    """From a page to the keys and values that each layer of the decoder attends to."""

    def __init__(self, model: VisionEncoderDecoderModel) -> None:
        super().__init__()
        self.swin = model.encoder
        self.attentions = nn.ModuleList(layer.encoder_attn for layer in model.decoder.get_decoder().layers)

    def forward(self, pixels: Tensor) -> KeysAndValues:
        patches = self.swin(pixels).last_hidden_state

        def heads(project: nn.Module, count: int) -> Tensor:
            return project(patches).unflatten(-1, (count, -1)).transpose(1, 2)

        return [(heads(each.k_proj, each.num_heads), heads(each.v_proj, each.num_heads)) for each in self.attentions]


class InPlaceLayer(DynamicLayer):
    """One layer's cache. Unlike a `DynamicLayer`, it does not copy the past to add to it."""

    def __init__(self, keys: Tensor, values: Tensor, past: int) -> None:
        super().__init__()
        self.keys, self.values, self.past = keys, values, past

    def get_seq_length(self) -> int:
        return self.past

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        place = torch.arange(1) + self.past
        self.keys.index_copy_(2, place, keys)
        self.values.index_copy_(2, place, values)
        return self.keys[:, :, : self.past + 1], self.values[:, :, : self.past + 1]


class Step(nn.Module):
    """The logits that follow `tokens`. All but the last are in the cache, whose buffers become Foldwise's state."""

    def __init__(self, model: VisionEncoderDecoderModel) -> None:
        super().__init__()
        self.decoder, config = model.decoder, model.config.decoder
        heads = config.decoder_attention_heads
        shape = (1, heads, config.max_position_embeddings, config.d_model // heads)
        self.memory = nn.ModuleList(nn.Module() for _ in range(config.decoder_layers))
        for layer in self.memory:
            layer.keys, layer.values = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def forward(self, tokens: Tensor, page: KeysAndValues) -> Tensor:
        past = tokens.shape[0] - 1
        own = Cache(layers=[InPlaceLayer(layer.keys, layer.values, past) for layer in self.memory])
        cache = EncoderDecoderCache(own, DynamicCache(page))
        # mBART attends to the page only if it is given some patches, but then reads the cache instead.
        unread = torch.zeros(1, 1, 1)
        return self.decoder(tokens[None, -1:], encoder_hidden_states=unread, cache=cache).logits[0, 0]


class Reader:
    """Two compiled programs, which serve every page and every length of text."""

    @torch.no_grad()
    def __init__(self, model: VisionEncoderDecoderModel, threads: int) -> None:
        self.start, self.end = model.generation_config.bos_token_id, model.generation_config.eos_token_id
        encoder = torch.export.export(Encoder(model), (torch.zeros(1, 3, *model.config.encoder.image_size),))
        self.encode = fw.compile(encoder, threads=threads)

        parts = [torch.zeros(each.shape) for each in self.encode.signature.outputs.values()]
        tokens, page = torch.zeros(3, dtype=torch.long), list(zip(parts[::2], parts[1::2], strict=True))
        sizes = torch.export.ShapesCollection()
        sizes[tokens] = [torch.export.Dim("length", min=1, max=model.config.decoder.max_position_embeddings - 1)]
        self.step = fw.compile(torch.export.export(Step(model), (tokens, page), dynamic_shapes=sizes), threads=threads)

    def read(self, pixels: Tensor, most: int) -> Iterator[int]:
        """The likeliest token at each step, up to the end of the text."""
        page, tokens = self.encode(pixels), np.full(most + 1, self.start)
        for length in range(1, most + 1):
            tokens[length] = self.step(tokens[:length], *page).argmax()
            yield int(tokens[length])
            if tokens[length] == self.end:
                return


def random_model(size: str) -> VisionEncoderDecoderModel:
    """In the configuration of nougat-small, or a tiny one."""
    if size == "small":
        swin = {"image_size": [896, 672], "embed_dim": 128, "depths": [2, 2, 14, 2], "num_heads": [4, 8, 16, 32]}
        mbart = {"vocab_size": 50000, "decoder_layers": 4, "max_position_embeddings": 3584}
    else:
        swin = {"image_size": [112, 56], "embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4]}
        mbart = {"vocab_size": 500, "decoder_layers": 2, "max_position_embeddings": 64}
        mbart |= {"d_model": 64, "decoder_attention_heads": 4, "decoder_ffn_dim": 128}
    torch.manual_seed(0)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.DonutSwinConfig(**swin),
        transformers.MBartConfig(**mbart, scale_embedding=True, tie_word_embeddings=False),
    )
    model = VisionEncoderDecoderModel(config).eval()
    model.generation_config = transformers.GenerationConfig(bos_token_id=0, pad_token_id=1, eos_token_id=2)
    # As transformers initialises it, attention is flat, and every page gives the same few tokens.
    for name, weight in model.named_parameters():
        if "embed_positions" in name:
            nn.init.normal_(weight)
        elif weight.ndim > 1:
            nn.init.normal_(weight, std=(3 if "attn.q_proj" in name else 1) * weight[0].numel() ** -0.5)
        else:
            weight.data += 0.05 * torch.randn_like(weight)
    return model


class Stopwatch:
    """Notes when each token arrives. As for any streamer of `generate`, the first is the start token."""

    def __init__(self) -> None:
        self.started, self.times, self.tokens = time.perf_counter(), [], []

    def put(self, token: int | Tensor) -> None:
        self.times.append(time.perf_counter() - self.started)
        self.tokens.append(int(token))

    def end(self) -> None:
        pass

    def __str__(self) -> str:
        _, first, *later = self.times
        each = f"{1e3 * (later[-1] - first) / len(later):.2f} ms" if later else "none"
        return f"encoder and first token {first:.3f} s, each later token {each}, whole page {self.times[-1]:.3f} s"


def compare(model: VisionEncoderDecoderModel, reader: Reader, pixels: Tensor, most: int) -> None:
    greedy = {"do_sample": False, "num_beams": 1, "forced_eos_token_id": None}
    model.generate(pixels, max_new_tokens=2, **greedy)  # Foldwise has already read the page once
    model.generate(pixels, max_new_tokens=most, streamer=(theirs := Stopwatch()), **greedy)
    (ours := Stopwatch()).put(reader.start)
    for token in reader.read(pixels, most):
        ours.put(token)
    print(f"Foldwise: {ours}\nPyTorch:  {theirs}")
    if ours.tokens != theirs.tokens:
        sys.exit(f"The tokens differ. PyTorch's are {theirs.tokens[1:]}")
    print(f"The {len(ours.tokens) - 1} tokens are the same. Threads: {torch.get_num_threads()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the text of a page, as Nougat reads it.")
    option, weights = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    option("page", help="an image file")
    weights("--model", default="facebook/nougat-small", help="a name or a folder (default: %(default)s)")
    weights("--random", choices=["small", "tiny"], help="use seeded random weights, and print the tokens' ids")
    option("--tokens", type=int, default=sys.maxsize, help="the most to generate (default: all that the model can)")
    option("--threads", type=int, default=torch.get_num_threads(), help="(default: %(default)s)")
    option("--compare", action="store_true", help="check the tokens against PyTorch's, and time both")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.threads) < 1:
        parser.error("--tokens and --threads need 1 or more")
    torch.set_num_threads(arguments.threads)

    try:
        image = ImageOps.exif_transpose(Image.open(arguments.page)).convert("RGB")
        if arguments.random:
            model = random_model(arguments.random)
            height, width = model.config.encoder.image_size
            processor = transformers.NougatImageProcessorPil(size={"height": height, "width": width})
        else:
            model = VisionEncoderDecoderModel.from_pretrained(arguments.model, dtype=torch.float32)
            processor = transformers.NougatProcessor.from_pretrained(arguments.model)
    except OSError as error:
        parser.error(str(error))
    pixels = processor(image, return_tensors="pt").pixel_values
    most = min(arguments.tokens, model.config.decoder.max_position_embeddings - 1)

    reader = Reader(model, arguments.threads)
    tokens = list(reader.read(pixels, most))
    print(tokens if arguments.random else processor.decode(tokens, skip_special_tokens=True))
    if arguments.compare:
        compare(model, reader, pixels, most)


if __name__ == "__main__":
    try:
        main()
    except fw.Error as error:
        sys.exit(str(error))
