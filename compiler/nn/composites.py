"""Every composite op."""

from foldwise.compiler.nn import (
    activations,
    convolution,
    normalization,
    packed_integers,
    quantization,
    reductions,
    resize,
    rope,
    small_floats,
)
from foldwise.compiler.ops.composite import Composite

_MODULES = (
    activations,
    convolution,
    normalization,
    packed_integers,
    quantization,
    reductions,
    resize,
    rope,
    small_floats,
)
COMPOSITES: tuple[type[Composite], ...] = tuple(
    dict.fromkeys(
        each
        for module in _MODULES
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, Composite) and hasattr(each, "keyword")
    )
)
