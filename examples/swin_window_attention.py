"""Swin's shifted-window attention in the ggml builder, at its natural rank 6, which ggml itself cannot hold.

`python examples/swin_window_attention.py` prints the same computation in steps of at most four dimensions.
"""

from dataclasses import dataclass

import numpy as np

import foldwise as fw
from foldwise.frontends import ggml


@dataclass(frozen=True)
class Layer:
    """The defaults are those of Swin-tiny's first stage."""

    batch: int = 2
    height: int = 56
    width: int = 56
    channels: int = 96
    heads: int = 3
    window: int = 7
    shift: int = 3


def random_weights(layer: Layer) -> dict[str, np.ndarray]:
    shapes = {"position_bias": (layer.heads, layer.window**2, layer.window**2)}
    for name in ("query", "key", "value", "output"):
        shapes |= {f"{name}.weight": (layer.channels, layer.channels), f"{name}.bias": (layer.channels,)}
    generator = np.random.default_rng(0)
    return {name: generator.normal(0, shape[-1] ** -0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def seam_mask(layer: Layer) -> np.ndarray:
    """`[rows, columns, 1, tokens, tokens]`: keeps apart the pixels that only the shift has brought into one window."""
    wrapped_rows, wrapped_columns = (np.arange(side) >= side - layer.shift for side in (layer.height, layer.width))
    regions = 2 * wrapped_rows[:, np.newaxis] + wrapped_columns
    rows, columns = layer.height // layer.window, layer.width // layer.window
    tokens = regions.reshape(rows, layer.window, columns, layer.window).swapaxes(1, 2).reshape(rows, columns, 1, -1)
    return np.where(tokens[..., np.newaxis] == tokens[..., np.newaxis, :], 0, -np.inf).astype(np.float32)


def partition(image: ggml.Tensor, window: int) -> ggml.Tensor:
    """ne `(channels, width, height, batch)` to `(channels, tokens, columns, rows, batch)`."""
    channels, width, height, batch = image.ne
    columns, rows = width // window, height // window
    tiles = ggml.reshape(image, (channels, window, columns, window, rows, batch))
    return ggml.reshape(ggml.permute(tiles, 0, 1, 3, 2, 4, 5), (channels, window * window, columns, rows, batch))


def unpartition(windows: ggml.Tensor, window: int) -> ggml.Tensor:
    channels, _, columns, rows, batch = windows.ne
    tiles = ggml.reshape(windows, (channels, window, window, columns, rows, batch))
    return ggml.reshape(ggml.permute(tiles, 0, 1, 3, 2, 4, 5), (channels, columns * window, rows * window, batch))


def window_attention(layer: Layer, weights: dict[str, np.ndarray]) -> ggml.Tensor:
    """Attention within each shifted window of the input "x", whose shape is `[batch, height, width, channels]`."""
    constants = {name: ggml.constant(array, name=name) for name, array in weights.items()}
    head_size = layer.channels // layer.heads

    def linear(name: str, x: ggml.Tensor) -> ggml.Tensor:
        return ggml.add(ggml.mul_mat(constants[f"{name}.weight"], x), constants[f"{name}.bias"])

    def split_heads(x: ggml.Tensor) -> ggml.Tensor:
        """To ne `(head size, tokens, heads, columns, rows, batch)`."""
        return ggml.permute(ggml.reshape(x, (head_size, layer.heads, *x.ne[1:])), 0, 2, 1, 3, 4, 5)

    image = ggml.input("x", ne=(layer.channels, layer.width, layer.height, layer.batch))
    windows = partition(ggml.roll(image, 0, -layer.shift, -layer.shift, 0), layer.window)
    query, key, value = (split_heads(linear(name, windows)) for name in ("query", "key", "value"))

    scores = ggml.scale(ggml.mul_mat(key, query), head_size**-0.5)
    scores = ggml.add(scores, constants["position_bias"])
    scores = ggml.add(scores, ggml.constant(seam_mask(layer), name="seam_mask"))
    mixed = ggml.mul_mat(ggml.transpose(value), ggml.soft_max(scores))

    merged = ggml.reshape(ggml.permute(mixed, 0, 2, 1, 3, 4, 5), windows.ne)
    return ggml.roll(unpartition(linear("output", merged), layer.window), 0, layer.shift, layer.shift, 0)


def build() -> ggml.Tensor:
    return window_attention(Layer(), random_weights(Layer()))


if __name__ == "__main__":
    print(fw.dump(build(), after="fold-dims"))
