"""The converters, by family. Importing a family registers its ops."""

from foldwise.frontends.onnx.call import CONVERTERS
from foldwise.frontends.onnx.operators import (  # noqa: F401
    classical,
    control,
    elementwise,
    flex_attention,
    grouped_weights,
    indexing,
    normalization,
    products,
    qlinear,
    quantization,
    recurrent,
    reductions,
    regions,
    reinterpreting,
    sampling,
    shapes,
    signal,
    sources,
    windows,
)

__all__ = ["CONVERTERS"]
