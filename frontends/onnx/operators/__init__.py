"""The converters, by family. Importing a family registers its ops."""

from foldwise.frontends.onnx.call import CONVERTERS
from foldwise.frontends.onnx.operators import (  # noqa: F401
    branches,
    elementwise,
    grouped_weights,
    indexing,
    loops,
    normalization,
    products,
    qlinear,
    quantization,
    randomness,
    recurrent,
    reductions,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    sources,
    windows,
)

__all__ = ["CONVERTERS"]
