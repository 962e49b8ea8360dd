"""The converters, by family. Importing a family registers its ops."""

from foldwise.frontends.onnx.call import CONVERTERS
from foldwise.frontends.onnx.operators import (  # noqa: F401
    aliases,
    control,
    elementwise,
    experts,
    fused_activations,
    fused_norms,
    fused_products,
    group_query,
    grouped_weights,
    indexing,
    lookup_weights,
    multi_head,
    normalization,
    positions,
    products,
    qlinear,
    quantization,
    recurrent,
    reductions,
    sampling,
    shapes,
    signal,
    sources,
    windows,
)

__all__ = ["CONVERTERS"]
