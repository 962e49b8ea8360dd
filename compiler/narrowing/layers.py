"""A layer is a product by one matrix of constant floats, in a graph whose convolutions are fused."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.ir import Array, DType, Graph, Node
from foldwise.compiler.ir.sizes import is_open
from foldwise.compiler.location import located
from foldwise.compiler.passes.constants import is_constant, values_of
from foldwise.compiler.passes.rewrite import rewrite
from foldwise.compiler.passes.views import base_of

_FEWEST_WEIGHTS = 256
_MOST_DEPTH = 2**15  # a longer sum of bytes could overflow
_MINIATURE_ROWS, _MINIATURE_COLUMNS = 64, 32


@dataclass(frozen=True)
class Layer:
    node: Node
    """A matmul or a conv of `[items, rows, channels]` by `[1, taps * channels, columns]`."""

    @property
    def x(self) -> Node:
        return self.node.operands[0]

    @property
    def conv(self) -> ops.Conv | None:
        return self.node.op if isinstance(self.node.op, ops.Conv) else None

    @property
    def channels(self) -> int:
        return self.x.shape[2]

    @property
    def is_padded(self) -> bool:
        return self.conv is not None and any(each != (0, 0) for each in self.conv.padding)

    @property
    def is_pointwise(self) -> bool:
        """Whether each row of the result comes from one row of `x`."""
        return self.conv is None or (set(self.conv.kernel) == {1} and not self.is_padded)

    @property
    def weights_name(self) -> str:
        return str(getattr(base_of(self.node.operands[1]).op, "name", ""))

    def weights(self) -> Array:
        """As f32 `[taps, channels, columns]`."""
        stored = values_of(self.node.operands[1]).read()
        return np.asarray(stored, np.float32).reshape(-1, self.channels, stored.shape[-1])

    def at_results(self, of_rows: Node) -> Node:
        """Of a pointwise layer's `[items, rows, 1]`, the rows that its strides do not skip."""
        if self.conv is None:
            return of_rows
        seen = ops.split_axis(of_rows, 1, *self.conv.image)
        for axis, (count, stride) in enumerate(zip(self.conv.output_image, self.conv.strides, strict=True), 1):
            seen = ops.narrow(seen, axis, 0, count, stride)
        return ops.reshape(seen, (*self.node.shape[:2], 1))

    def miniature(self, rows: Array, weights: Array) -> "Layer":
        """Some of its columns, on constant `rows` of its input, which a convolution takes for pixels."""
        op, count = self.node.op, _MINIATURE_ROWS
        if self.conv:
            side = math.ceil(count ** (1 / len(self.conv.kernel)))
            op = ops.Conv.of([size + side - 1 for size in self.conv.kernel], list(map(ops.Window, self.conv.kernel)))
            op = replace(op, padding=((0, int(self.is_padded)),) * len(op.image))
            count = math.prod(op.image)
        columns = weights[..., :: max(weights.shape[-1] // _MINIATURE_COLUMNS, 1)]
        picked = rows[np.random.default_rng(0).integers(len(rows), size=count)]
        return Layer(op(ops.constant(picked[None]), ops.constant(columns.reshape(1, -1, columns.shape[-1]))))


def layers_of(graph: Graph) -> list[Layer]:
    return [Layer(node) for node in graph if isinstance(node.op, ops.Matmul | ops.Conv) and _is_layer(node)]


def _is_layer(node: Node) -> bool:
    x, weights = node.operands
    if node.dtype is not DType.f32 or weights.is_open or not is_constant(weights) or is_open(x.shape[2]):
        return False
    return weights.shape[0] == 1 and weights.size >= _FEWEST_WEIGHTS and weights.shape[1] <= _MOST_DEPTH


def with_layers(graph: Graph, results: Mapping[Layer, Callable[[], Node]], places: Mapping[Layer, str] = {}) -> Graph:
    """With other ways to compute some layers. Their nodes keep the layer's location, unless `places` has another."""
    replacements = {}
    for layer, result in results.items():
        with located(places.get(layer, layer.node.loc)):
            replacements[layer.node] = result()
    return rewrite(graph, (), replacements).starting_from(graph.starts)


def is_never_negative(x: Node) -> bool:
    """As after a ReLU, whatever the inputs are."""
    match base := base_of(x):
        case Node(ops.Map("max"), [a, b]):
            return any((floor := ops.uniform_value(each)) is not None and floor >= 0 for each in (a, b))
        case Node(ops.Map("min"), [a, b]):
            return (ceiling := ops.uniform_value(b)) is not None and ceiling >= 0 and is_never_negative(a)
        case Node(ops.Reduce("max") | ops.Concat()):
            return all(map(is_never_negative, base.operands))
    return False
