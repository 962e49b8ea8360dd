"""Where the rows of an image lie in each tensor that is computed from it row by row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from foldwise.compiler import ops
from foldwise.compiler.ir import Graph, Node, Shape


@dataclass(frozen=True)
class Cut:
    """A tensor seen as `[outer, rows, inner]`."""

    outer: int
    rows: int

    def axis_in(self, shape: Shape) -> int | None:
        """The one axis that holds the rows, perhaps with more."""
        for axis in range(len(shape)):
            if (
                self.outer % math.prod(shape[:axis]) == 0
                and math.prod(shape[: axis + 1]) % (self.outer * self.rows) == 0
            ):
                return axis
        return None

    def band_shape(self, shape: Shape, rows: int) -> Shape:
        axis = self.axis_in(shape)
        assert axis is not None
        return ops.replaced(shape, axis, shape[axis] // self.rows * rows)

    def is_refined_by(self, other: "Cut") -> bool:
        """Whether each row is a whole number of the other's, as after upsampling."""
        return self.outer == other.outer and other.rows % self.rows == 0


Cuts = Mapping[Node, Cut]


def image_bytes(node: Node) -> int:
    """Of a convolution's input or result, whichever is larger. Any other node has none."""
    if not isinstance(node.op, ops.Conv) or node.is_open or not node.op.image:
        return 0
    return max(node.type.nbytes, node.operands[0].type.nbytes)


def cuts_of(graph: Graph, least_bytes: int) -> Cuts:
    cuts: dict[Node, Cut] = {}
    for node in graph:
        if image_bytes(node) >= least_bytes:
            cut = _of_conv(node, cuts)
        else:
            cut = None if node.is_open or cuts.keys().isdisjoint(node.operands) else _inherited(node, cuts)
        if cut and cut.rows > 1 and cut.axis_in(node.shape) is not None:
            cuts[node] = cut
    return cuts


def _of_conv(node: Node, cuts: Cuts) -> Cut | None:
    conv, (x, weights) = node.op, node.operands
    assert isinstance(conv, ops.Conv)
    reach = (conv.kernel[0] - 1) * conv.dilations[0]
    fits = x not in cuts or cuts[x].is_refined_by(Cut(x.shape[0], conv.image[0]))
    is_inside = max(conv.padding[0]) <= reach  # so that every band reads some of the image
    return Cut(node.shape[0], conv.output_image[0]) if fits and is_inside and weights not in cuts else None


def _inherited(node: Node, cuts: Cuts) -> Cut | None:
    x = next(each for each in node.operands if each in cuts)
    cut, axis = cuts[x], cuts[x].axis_in(x.shape)
    assert axis is not None
    before = cut.outer // math.prod(x.shape[:axis])
    match node.op:
        case ops.Reshape():
            return cut
        case ops.Transpose(axes):
            axis = axes.index(axis)
        case ops.Broadcast() if x.rank == node.rank:
            pass
        case ops.Reduce(_, axes) if axis not in axes:
            pass
        case ops.Slice(other) | ops.Pad(other) | ops.Concat(other) if other != axis:
            pass
        case ops.Elementwise():
            pass
        case _:
            return None
    sources = [each for each in node.operands if each in cuts]
    found = Cut(before * math.prod(node.shape[:axis]), max(cuts[each].rows for each in sources))
    if found.axis_in(node.shape) != axis:
        return None
    return found if all(cuts[each].is_refined_by(seen_in(each, node, found)) for each in sources) else None


def seen_in(operand: Node, node: Node, cut: Cut) -> Cut:
    """The rows of a `node` that is no reshape and no convolution, in one of its operands."""
    axis = cut.axis_in(node.shape)
    assert axis is not None
    before = cut.outer // math.prod(node.shape[:axis])
    source = node.op.axes[axis] if isinstance(node.op, ops.Transpose) else axis
    return Cut(before * math.prod(operand.shape[:source]), cut.rows)
