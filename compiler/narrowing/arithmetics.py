"""The ways to compute a layer. Each is plain IR, so every target and every export takes it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import gguf
import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.interpreter import evaluate
from foldwise.compiler.ir import Array, DType, Node, Owned
from foldwise.compiler.kernels.packing import GREATEST_SHORT_SUM, RUN_WORDS, short_sum_bounds
from foldwise.compiler.narrowing.layers import Layer
from foldwise.compiler.narrowing.statistics import Fit
from foldwise.compiler.nn.integer_products import centred
from foldwise.compiler.ops.blocks import FORMATS

_LEAST_PEAK = 1e-30


class Arithmetic(ABC):
    def suits(self, layer: Layer) -> bool:
        return True

    @abstractmethod
    def apply(self, layer: Layer, fit: Fit) -> Node:
        """The layer's result."""

    def noise(self, miniature: Layer, fit: Fit) -> float:
        """The mean square of its error on a layer whose input is constant."""
        found, exact = evaluate([self.apply(miniature, fit), miniature.node])
        return float(np.square(found - exact, dtype=np.float64).mean())


@dataclass(frozen=True)
class Bytes(Arithmetic):
    """Each call scales each row of the input, or each image, so nothing is clipped. Weights have a scale per column."""

    words: int = 0
    """If any, the weights are so small that 16 bits hold the sums of that many words. AVX2 is faster then."""

    def suits(self, layer: Layer) -> bool:
        return self.words <= 1 or layer.channels % (4 * self.words) == 0

    def apply(self, layer: Layer, fit: Fit) -> Node:
        x = fit.applied_to(ops.cast(layer.x, DType.f32))
        peak = ops.reduce("max", ops.apply("abs", x), [2], keep=True)
        peak = ops.apply("max", peak if layer.is_pointwise else ops.reduce("max", peak, [1], keep=True), _LEAST_PEAK)
        levels, zero = (127, 128) if fit.is_signed else (255, 0)
        quants = ops.cast(ops.add(ops.apply("round", ops.mul(x, ops.div(levels, peak))), zero), DType.u8)

        weights = layer.weights()
        integers, scales = self._rounded(weights / fit.gain[:, None])
        stored = ops.constant(Owned(integers.reshape(1, -1, len(scales))), name=layer.weights_name)
        total = layer.node.op(centred(quants, ops.constant(zero, DType.u8)), centred(stored, None))
        y = ops.mul(ops.cast(total, DType.f32), layer.at_results(peak) if layer.is_pointwise else peak)
        # This also takes away the error that the rounded weights make of the mean input.
        bias = fit.mean.astype("f4") @ weights - ((fit.mean - fit.centre) * fit.gain).astype("f4") @ integers * scales
        return ops.add(ops.mul(y, ops.constant(scales / levels, DType.f32)), ops.constant(bias.sum(0), DType.f32))

    def _rounded(self, weights: Array) -> tuple[Array, Array]:
        def bounds(values: Array) -> Array:
            return np.asarray(np.max([short_sum_bounds(tap, self.words) for tap in values], 0))

        scales = np.maximum(np.maximum(weights.max((0, 1)), -weights.min((0, 1))) / 127, _LEAST_PEAK)
        if self.words:
            scales = np.maximum(scales, bounds(weights) / (GREATEST_SHORT_SUM - self.words / 2))
        integers, columns = np.rint(weights / scales).astype(np.int8), np.arange(len(scales))
        over = columns[bounds(integers) > GREATEST_SHORT_SUM] if self.words else columns[:0]
        while over.size:  # too many of a sum were rounded up
            scales[over] *= 1.02
            integers[..., over] = np.rint(weights[..., over] / scales[over])
            over = over[bounds(integers[..., over]) > GREATEST_SHORT_SUM]
        return integers, scales


@dataclass(frozen=True)
class Blocks(Arithmetic):
    """Weights in one of ggml's formats. Schedules round the input to bytes in groups of the same size."""

    format: str

    def suits(self, layer: Layer) -> bool:
        return layer.conv is None and layer.channels % FORMATS[self.format].size == 0

    def apply(self, layer: Layer, fit: Fit) -> Node:
        with np.errstate(over="ignore"):
            blocks = gguf.quantize(layer.weights()[0].T, gguf.GGMLQuantizationType[self.format.upper()])
        weights = ops.dequantize(ops.constant(Owned(blocks[None]), name=layer.weights_name), self.format)
        return layer.node.op(layer.x, ops.matrix_transpose(weights))


@dataclass(frozen=True)
class Halves(Arithmetic):
    """Weights of 16 bits, and with `rounds_input` an input of that type too."""

    dtype: DType
    rounds_input: bool = False

    def suits(self, layer: Layer) -> bool:
        return self.rounds_input or (layer.conv is None and layer.node.operands[1].dtype is DType.f32)

    def apply(self, layer: Layer, fit: Fit) -> Node:
        weights = layer.weights().reshape(layer.node.operands[1].shape)
        x = ops.cast(layer.x, self.dtype) if self.rounds_input else layer.x
        return layer.node.op(x, ops.constant(weights, self.dtype, layer.weights_name))


ARITHMETICS: dict[str, Arithmetic] = {
    "int8": Bytes(),
    "int8, 7-bit weights": Bytes(1),
    "int8, 6-bit weights": Bytes(RUN_WORDS),
    "q8_0": Blocks("q8_0"),
    "q4_0": Blocks("q4_0"),
    "f16 weights": Halves(DType.f16),
    "bf16": Halves(DType.bf16, rounds_input=True),
}
