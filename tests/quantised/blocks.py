"""Random blocks of each format, with what the `gguf` package decodes them to."""

import gguf
import numpy as np

from foldwise.compiler.ops.blocks import FORMATS


def decoded(blocks, type):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type.upper()])


def any_bytes(type, shape, seed=0):
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type.upper()]]
    return np.random.default_rng(seed).integers(0, 256, (*shape[:-1], shape[-1] // size * nbytes), np.uint8)


def weights(type, shape, seed=0):
    """Any quants, under scales of one order of magnitude."""
    format, blocks, generator = FORMATS[type], any_bytes(type, shape, seed), np.random.default_rng(seed)
    each = blocks.reshape(-1, format.nbytes)
    for factor in filter(None, (format.scale, format.offset)):
        if factor.is_exponent:
            each[:, factor.start] = generator.integers(120, 124, len(each))
        else:
            halves = generator.uniform(-0.01, 0.01, (len(each), 1)).astype(np.float16)
            each[:, factor.start : factor.start + 2] = halves.view(np.uint8)
    return blocks
