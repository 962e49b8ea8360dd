"""Export a PyTorch model to ONNX. Needs the `export` extra.

A model that is not `from_pretrained` has seeded random weights.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from torch import nn


class FirstOutput(nn.Module):
    """A Hugging Face model as a function from one tensor to one tensor."""

    def __init__(self, model: nn.Module, method: str = "forward") -> None:
        super().__init__()
        self.model, self.method = model, method

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return getattr(self.model, self.method)(x)[0]


class UNet3d(nn.Module):
    """A segmentation network for volumes: each level halves the resolution and doubles the channels."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128), classes: int = 3) -> None:
        super().__init__()
        narrow = widths[-2::-1]
        self.down = nn.ModuleList(map(self.double_conv, (1, *widths[:-1]), widths))
        self.enlarge = nn.ModuleList(nn.ConvTranspose3d(2 * width, width, 2, stride=2) for width in narrow)
        self.up = nn.ModuleList(self.double_conv(2 * width, width) for width in narrow)
        self.head = nn.Conv3d(widths[0], classes, 1)

    @staticmethod
    def double_conv(inputs: int, outputs: int) -> nn.Module:
        layers: list[nn.Module] = []
        for channels in (inputs, outputs):
            layers += [nn.Conv3d(channels, outputs, 3, padding=1), nn.InstanceNorm3d(outputs, affine=True)]
            layers.append(nn.LeakyReLU())
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for level in self.down[:-1]:
            skips.append(level(x))
            x = nn.functional.max_pool3d(skips[-1], 2)
        x = self.down[-1](x)
        for enlarge, level in zip(self.enlarge, self.up, strict=True):
            x = level(torch.cat([skips.pop(), enlarge(x)], dim=1))
        return self.head(x)


class DecodingStep(nn.Module):
    """A language model whose cache of keys and values is among its inputs and outputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, is_real: torch.Tensor, places: torch.Tensor, *past: torch.Tensor) -> tuple:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        is_seen = (torch.arange(is_real.shape[1]) <= places[..., None]) & (is_real[:, None] > 0)
        mask = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)[:, None]
        logits = self.model(tokens, attention_mask=mask, position_ids=places, past_key_values=cache).logits
        return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))


def jittered(model: nn.Module) -> nn.Module:
    """Biases start as zeros and gains as ones. Left so, they could be optimised away, and would check nothing."""
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def resnet50() -> nn.Module:
    return FirstOutput(transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"))


def vit_base() -> nn.Module:
    return FirstOutput(transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"))


def whisper_encoder() -> nn.Module:
    return FirstOutput(transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder)


def swin_tiny() -> nn.Module:
    return FirstOutput(jittered(transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000))))


def nougat_encoder() -> nn.Module:
    config = transformers.DonutSwinConfig(
        image_size=[896, 672], embed_dim=128, depths=[2, 2, 14, 2], num_heads=[4, 8, 16, 32]
    )
    return FirstOutput(jittered(transformers.DonutSwinModel(config)))


def vae_decoder() -> nn.Module:
    """Stable Diffusion 1.x's."""
    from diffusers import AutoencoderKL

    widths = (128, 256, 512, 512)
    autoencoder = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=2,
    )
    return FirstOutput(jittered(autoencoder), "decode")


def mobilenet_v2() -> nn.Module:
    model = transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000))
    # With untrained batch norm statistics, activations dwindle to denormals, which would skew every timing.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    jittered(model).train()(torch.randn(4, 3, 224, 224))
    return FirstOutput(model)


def wav2vec2_base() -> nn.Module:
    return FirstOutput(transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"))


def unet_3d() -> nn.Module:
    return jittered(UNet3d())


def distilgpt2() -> nn.Module:
    load = transformers.AutoModelForCausalLM.from_pretrained
    return DecodingStep(load("distilbert/distilgpt2", attn_implementation="eager"))


MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": resnet50,
    "vit_base": vit_base,
    "whisper_encoder": whisper_encoder,
    "swin_tiny": swin_tiny,
    "nougat_encoder": nougat_encoder,
    "vae_decoder": vae_decoder,
    "mobilenet_v2": mobilenet_v2,
    "wav2vec2_base": wav2vec2_base,
    "unet_3d": unet_3d,
    "distilgpt2": distilgpt2,
}


@torch.no_grad()
def seeded(name: str) -> nn.Module:
    torch.manual_seed(0)
    return MODELS[name]().eval()


@torch.no_grad()
def export(name: str, path: Path, input_shape: Sequence[int]) -> None:
    model, example = seeded(name), torch.randn(input_shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        torch.onnx.export(model, (example,), draft, input_names=["x"], external_data=False, verbose=False)
        draft.replace(path)


@torch.no_grad()
def export_open(name: str, path: Path) -> None:
    """With named sizes, by the tracing exporter, which made most of the files on model hubs."""
    cache = {f"past{number}": (torch.randn(2, 12, 4, 64), {0: "batch", 2: "past"}) for number in range(12)}
    tokens, along = torch.ones(2, 3, dtype=torch.long), {0: "batch", 1: "new"}
    step = {"tokens": (tokens, along), "is_real": (tokens.repeat(1, 3)[:, :7], {0: "batch", 1: "total"})}
    inputs = {
        "resnet50": {"x": (torch.randn(2, 3, 64, 96), {0: "batch", 2: "height", 3: "width"})},
        "wav2vec2_base": {"x": (torch.randn(2, 4000), {0: "batch", 1: "samples"})},
        "distilgpt2": step | {"places": (tokens + 4, along)} | cache,
    }[name]
    examples, axes = zip(*inputs.values(), strict=True)
    options = {"input_names": list(inputs), "dynamic_axes": dict(zip(inputs, axes, strict=True))}
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        torch.onnx.export(MODELS[name]().eval(), examples, draft, dynamo=False, opset_version=17, **options)
        draft.replace(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("file", type=Path)
    parser.add_argument("input_shape", type=int, nargs="*", help="with none, sizes are left open")
    arguments = parser.parse_args()
    if arguments.input_shape:
        export(arguments.name, arguments.file, arguments.input_shape)
    else:
        export_open(arguments.name, arguments.file)
