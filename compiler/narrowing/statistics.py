"""What sample calls show of a layer's input, and how that is best fitted into bytes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.ir import Array, DType, Graph, Node
from foldwise.compiler.narrowing.layers import Layer, is_never_negative

_ROWS_SEEN = 256  # of each call
_SCATTERING = 2654435761  # a prime, so the rows differ for as long as there are enough
_DOUBT = 16  # what so few rows say of a channel counts for half
_LEAST_SPREAD = 0.3  # of the median: a channel that the samples left idle may yet come alive


@dataclass(frozen=True)
class Fit:
    """An input is rounded as `(x - centre) * gain`, and the weights make up for both. Each has a value per channel.

    The gain shares the channels' differences in size between the input and the weights (SmoothQuant, Xiao et al.).
    """

    rows: Array
    mean: Array
    centre: Array
    gain: Array
    is_signed: bool

    @staticmethod
    def of(layers: Sequence[Layer], rows: Array) -> "Fit":
        """The `layers` share the input that has those finite `rows`, so it is rounded once for all."""
        count = len(np.unique(rows.sum(1)))
        trust, is_signed = count / (count + _DOUBT), not is_never_negative(layers[0].x)
        mean = rows.mean(0, np.float64) * trust
        centre = mean * (is_signed and not any(each.is_padded for each in layers))
        power = np.square(rows - centre).mean(0)
        spread = _floored(np.sqrt(trust * power + (1 - trust) * power.mean()))
        strength = _floored(np.sqrt(sum(_channel_powers(each.weights()) for each in layers)))
        gain = np.sqrt(strength / spread)
        return Fit(rows, mean, centre.astype(np.float32), (gain / np.median(gain)).astype(np.float32), is_signed)

    def applied_to(self, x: Node) -> Node:
        centre, gain = self._constants
        return ops.mul(ops.sub(x, centre) if self.centre.any() else x, gain)

    @cached_property
    def _constants(self) -> tuple[Node, Node]:
        """Layers share what is computed from the very same nodes."""
        return ops.constant(self.centre), ops.constant(self.gain)


def _channel_powers(weights: Array) -> Array:
    """Each column counts the same, as it has a scale of its own."""
    squares = np.square(weights)
    return np.asarray((squares @ (1 / np.maximum(squares.sum((0, 1)), 1e-30))).sum(0), np.float64)


def _floored(sizes: Array) -> Array:
    return np.asarray(np.maximum(sizes, max(_LEAST_SPREAD * np.median(sizes), sizes.max() / 1e4) or 1))


def observer(graph: Graph, inputs: Iterable[Node]) -> Graph:
    """Its outputs are some rows of each of those inputs of layers."""
    outputs = {}
    for number, x in enumerate(inputs):
        rows = ops.merge_axes(x, 0, 2)
        places = ops.apply("rem", ops.mul(ops.iota((_ROWS_SEEN,), 0), _SCATTERING), rows.shape[0])
        outputs[str(number)] = ops.cast(ops.take(rows, places, 0), DType.f32)
    signature = replace(graph.signature, outputs={name: y.type for name, y in outputs.items()})
    sources = [*graph.inputs.values(), *graph.states.values()]
    return Graph(outputs, sources, graph.updates, signature).starting_from(graph.starts)
