"""The converters, by family. Importing a family registers its ops."""

from foldwise.frontends.onnx.call import CONVERTERS
from foldwise.frontends.onnx.operators import (  # noqa: F401
    aliases,
    branches,
    classical,
    elementwise,
    experts,
    flex_attention,
    fused_activations,
    fused_norms,
    fused_products,
    group_query,
    grouped_weights,
    indexing,
    lookup_weights,
    loops,
    multi_head,
    normalization,
    positions,
    products,
    qlinear,
    quantization,
    randomness,
    recurrent,
    reductions,
    regions,
    reinterpreting,
    sampling,
    selection,
    sequences,
    shapes,
    signal,
    sources,
    windows,
)

__all__ = ["CONVERTERS"]
