"""Label a photograph with ResNet-50, written with the ggml builder: `python examples/resnet50.py [IMAGE]`.

Needs the `examples` extra. The weights are those of microsoft/resnet-50, downloaded on first use (100 MB).
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import foldwise as fw
from foldwise.frontends import ggml

REPOSITORY = "microsoft/resnet-50"
STAGE_DEPTHS = (3, 4, 6, 3)
BATCH_NORM_EPSILON = 1e-5

Weights = Mapping[str, np.ndarray]


def batch_norm(weights: Weights, name: str, x: ggml.Tensor) -> ggml.Tensor:
    """Written out in full: the compiler folds it into the convolution before it."""
    mean, variance, gain, shift = (
        ggml.constant(weights[f"{name}.{part}"].reshape(-1, 1, 1))
        for part in ("running_mean", "running_var", "weight", "bias")
    )
    deviation = ggml.sqrt(ggml.scale_bias(variance, 1.0, BATCH_NORM_EPSILON))
    return ggml.add(ggml.mul(ggml.div(ggml.sub(x, mean), deviation), gain), shift)


def conv_layer(weights: Weights, name: str, x: ggml.Tensor, stride: int = 1) -> ggml.Tensor:
    kernel = ggml.constant(weights[f"{name}.convolution.weight"])
    padding = kernel.ne[0] // 2
    y = ggml.conv_2d(kernel, x, stride, stride, padding, padding, 1, 1)
    return batch_norm(weights, f"{name}.normalization", y)


def bottleneck(weights: Weights, name: str, x: ggml.Tensor, stride: int) -> ggml.Tensor:
    y = ggml.relu(conv_layer(weights, f"{name}.layer.0", x))
    y = ggml.relu(conv_layer(weights, f"{name}.layer.1", y, stride))
    y = conv_layer(weights, f"{name}.layer.2", y)
    if y.ne != x.ne:
        x = conv_layer(weights, f"{name}.shortcut", x, stride)
    return ggml.relu(ggml.add(y, x))


def resnet50(weights: Weights, batch: int = 1) -> ggml.Tensor:
    """The logits for the images in the input "x"."""
    x = ggml.input("x", ne=(224, 224, 3, batch))
    x = ggml.relu(conv_layer(weights, "resnet.embedder.embedder", x, stride=2))
    x = ggml.pool_2d(x, "max", 3, 3, 2, 2, 1, 1)
    for stage, depth in enumerate(STAGE_DEPTHS):
        for layer in range(depth):
            stride = 2 if stage > 0 and layer == 0 else 1
            x = bottleneck(weights, f"resnet.encoder.stages.{stage}.layers.{layer}", x, stride)
    features = ggml.reshape_2d(ggml.pool_2d(x, "avg", 7, 7, 7, 7, 0, 0), x.ne[2], batch)
    logits = ggml.mul_mat(ggml.constant(weights["classifier.1.weight"]), features)
    return ggml.add(logits, ggml.constant(weights["classifier.1.bias"]))


def load_weights() -> Weights:
    return load_file(hf_hub_download(REPOSITORY, "model.safetensors"))


def load_settings(file_name: str) -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(REPOSITORY, file_name)).read_text(encoding="utf-8"))


def preprocess(image: Image.Image) -> np.ndarray:
    """Resize, crop to the centre and normalise as the model's own settings say. Gives `[1, 3, 224, 224]`."""
    settings = load_settings("preprocessor_config.json")
    side = settings["size"]
    shortest = int(side / settings["crop_pct"])
    width, height = (shortest * length // min(image.size) for length in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    resized = image.convert("RGB").resize((width, height), settings["resample"])
    pixels = np.asarray(resized.crop((left, top, left + side, top + side))) / 255
    normalised = (pixels - settings["image_mean"]) / settings["image_std"]
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[np.newaxis], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print ResNet-50's five likeliest labels for a photograph.")
    parser.add_argument("image", nargs="?", type=Path, help="an image file (default: scikit-image's cat)")
    path = parser.parse_args().image
    try:
        image = ImageOps.exif_transpose(Image.open(path)) if path else Image.fromarray(skimage.data.cat())
    except OSError as error:
        parser.error(f"cannot read the image: {error}")

    model = fw.compile(ggml.soft_max(resnet50(load_weights())))
    [probabilities] = model(preprocess(image))
    labels = load_settings("config.json")["id2label"]
    for index in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[index]:6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
