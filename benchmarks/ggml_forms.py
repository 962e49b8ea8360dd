"""The cases as graphs of native ggml, in each of the forms that ggml offers.

ggml is spared all copies: its input is written once, and its output is read where it lies.
"""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from benchmarks import host, native_ggml
from benchmarks.case import F16_TOLERANCE, F32_TOLERANCE, Arrays, BenchmarkError, Variant
from benchmarks.native_ggml import Graph, Tensor

Variants = dict[str, Variant]
Form = Callable[[Graph, str], Tensor]
"""Builds a case's result, with its convolution kernels stored in the given type."""


def fair_version() -> str:
    """ggml's version, if this build has its fast paths. Without them it is several times slower."""
    needed = filter(None, (host.simd(), "LLAMAFILE", "REPACK"))
    if missing := [feature for feature in needed if feature not in native_ggml.features()]:
        raise BenchmarkError(f"this ggml lacks {', '.join(missing)}; delete {native_ggml.FOLDER} to build it again")
    return native_ggml.version()


def conv_2d(weights: np.ndarray, x: np.ndarray, geometry: Sequence[int], threads: int) -> Variants:
    def form(op: str, g: Graph, type: str) -> Tensor:
        return getattr(g, op)(g.weight(weights, type), g.input(x), *geometry)

    return _both_ways(partial(form, "conv_2d"), partial(form, "conv_2d_direct"), x.ndim, threads)


def depthwise_conv_2d(weights: np.ndarray, x: np.ndarray, geometry: Sequence[int], threads: int) -> Variants:
    """Each function gets kernels of the type that it is made for."""

    def form(op: str, g: Graph, type: str) -> Tensor:
        return getattr(g, op)(g.weight(weights, type), g.input(x), *geometry)

    return {
        "im2col f16": _variant(partial(form, "conv_2d_dw"), "f16", x.ndim, threads, F16_TOLERANCE),
        "direct f32": _variant(partial(form, "conv_2d_dw_direct"), "f32", x.ndim, threads),
    }


def conv_3d(weights: np.ndarray, x: np.ndarray, geometry: Sequence[int], threads: int) -> Variants:
    output_channels, input_channels, *taps = weights.shape

    def operands(g: Graph, type: str) -> tuple[Tensor, Tensor]:
        """In ggml's four axes."""
        return g.weight(weights.reshape(-1, *taps), type), g.input(x[0])

    def im2col(g: Graph, type: str) -> Tensor:
        return g.conv_3d(*operands(g, type), input_channels, *geometry)

    def direct(g: Graph, type: str) -> Tensor:
        return g.conv_3d_direct(*operands(g, type), *geometry, input_channels, 1, output_channels)

    return _both_ways(im2col, direct, x.ndim, threads)


def conv_transpose_2d(weights: np.ndarray, x: np.ndarray, stride: int, threads: int) -> Variants:
    def form(g: Graph, type: str) -> Tensor:
        return g.conv_transpose_2d_p0(g.weight(weights, type), g.input(x), stride)

    return {"f16": _variant(form, "f16", x.ndim, threads, F16_TOLERANCE), "f32": _variant(form, "f32", x.ndim, threads)}


def mul_mat(weights: np.ndarray, x: np.ndarray, threads: int) -> Variants:
    return {"f32": _variant(lambda g, type: g.mul_mat(g.weight(weights, type), g.input(x)), "f32", x.ndim, threads)}


def resnet50(weights: Mapping[str, np.ndarray], image: np.ndarray, threads: int) -> Variants:
    """The network of examples/resnet50.py as a ggml port would have it, with batch norms folded into the kernels."""
    from examples.resnet50 import BATCH_NORM_EPSILON, STAGE_DEPTHS

    def form(op: str, g: Graph, type: str) -> Tensor:
        def conv_layer(name: str, x: Tensor, stride: int = 1) -> Tensor:
            mean, variance, gain, shift = (
                weights[f"{name}.normalization.{part}"].reshape(-1, 1, 1)
                for part in ("running_mean", "running_var", "weight", "bias")
            )
            scale = gain / np.sqrt(variance + BATCH_NORM_EPSILON)
            kernel = weights[f"{name}.convolution.weight"] * scale[..., np.newaxis]
            padding = kernel.shape[-1] // 2
            y = getattr(g, op)(g.weight(kernel, type), x, stride, stride, padding, padding, 1, 1)
            return g.add(y, g.weight(shift - mean * scale))

        x = g.relu(conv_layer("resnet.embedder.embedder", g.input(image), stride=2))
        x = g.pool_2d(x, "max", 3, 3, 2, 2, 1, 1)
        for stage, depth in enumerate(STAGE_DEPTHS):
            for layer in range(depth):
                name, stride = f"resnet.encoder.stages.{stage}.layers.{layer}", 2 if stage > 0 and layer == 0 else 1
                y = g.relu(conv_layer(f"{name}.layer.0", x))
                y = g.relu(conv_layer(f"{name}.layer.1", y, stride))
                y = conv_layer(f"{name}.layer.2", y)
                x = g.relu(g.add(y, x if x.ne == y.ne else conv_layer(f"{name}.shortcut", x, stride)))
        features = g.reshape_2d(g.pool_2d(x, "avg", 7, 7, 7, 7, 0, 0), *x.ne[2:])
        logits = g.mul_mat(g.weight(weights["classifier.1.weight"]), features)
        return g.add(logits, g.weight(weights["classifier.1.bias"]))

    return _both_ways(partial(form, "conv_2d"), partial(form, "conv_2d_direct"), 2, threads)


def _both_ways(im2col: Form, direct: Form, rank: int, threads: int) -> Variants:
    """ggml's im2col may round activations to f16 whatever the kernel's type, so only one variant is exact."""
    return {
        "im2col f16": _variant(im2col, "f16", rank, threads, F16_TOLERANCE),
        "im2col f32": _variant(im2col, "f32", rank, threads, F16_TOLERANCE),
        "direct f16": _variant(direct, "f16", rank, threads, F16_TOLERANCE),
        "direct f32": _variant(direct, "f32", rank, threads),
    }


def _variant(form: Form, type: str, rank: int, threads: int, tolerance: float = F32_TOLERANCE) -> Variant:
    """The result is given `rank` axes. The graph lives as long as the process."""
    graph = Graph(threads)
    result = form(graph, type)
    graph.finish(result)
    elements = ctypes.cast(native_ggml.library().get_data(result), ctypes.POINTER(ctypes.c_float))
    output = np.ctypeslib.as_array(elements, (1, *reversed(result.ne))[-rank:])

    def run(_: Arrays) -> list[np.ndarray]:
        graph.run()
        return [output]

    return Variant(run, tolerance)
