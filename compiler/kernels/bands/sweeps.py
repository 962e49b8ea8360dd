"""The passes over an image that a graph needs, and how each reduction is made of the bands' own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foldwise.compiler import ops
from foldwise.compiler.ir import Graph, Node
from foldwise.compiler.kernels.bands.cuts import Cuts
from foldwise.compiler.nn.reductions import mean
from foldwise.compiler.passes.concats import concat_as_tree

Whole = Callable[[Node], Node]
"""The new graph's node for one that has no bands."""


class Part(NamedTuple):
    """What one band gives a `Total`."""

    total: Node
    elements: int
    mean: Node | None = None


@dataclass(frozen=True)
class Total:
    """A reduction across the rows of `subject * scale`, or with a `centre`, of `(subject - centre)**2 * scale`."""

    node: Node
    subject: Node
    scale: float = 1
    centre: Node | None = None

    @property
    def _op(self) -> ops.Reduce:
        assert isinstance(self.node.op, ops.Reduce)
        return self.node.op

    def of_band(self, band: Node) -> Part:
        """Squares are taken about the band's own mean, since that of the image is not known yet."""
        count = math.prod(band.shape[axis] for axis in self._op.axes)
        if self.centre is None:
            return Part(self._op(band if self.scale == 1 else ops.mul(band, self.scale)), count)
        centred = ops.sub(band, middle := mean(band, self._op.axes))
        return Part(self._op(ops.mul(ops.mul(centred, self.scale), centred)), count, middle)

    def combined(self, parts: Sequence[Part], whole: Whole) -> Node:
        axis = self._op.axes[0]
        terms = concat_as_tree([part.total for part in parts], axis)
        if self.centre:
            offsets = ops.sub(concat_as_tree([part.mean for part in parts if part.mean], axis), whole(self.centre))
            weights = ops.constant([part.elements * self.scale for part in parts], terms.dtype)
            terms = ops.add(terms, ops.mul(ops.mul(offsets, ops.along_axis(weights, terms, axis)), offsets))
        return self._op(terms)


@dataclass
class Sweep:
    subject: Node
    totals: list[Total] = field(default_factory=list)
    is_joined: bool = False
    """Whether something needs the subject in one piece."""


def sweeps_of(graph: Graph, cuts: Cuts) -> list[Sweep]:
    """In the order in which they are first needed."""
    sweeps: dict[Node, Sweep] = {}
    for node in (node for node in graph if node not in cuts):
        if total := _total(node, cuts):
            sweeps.setdefault(total.subject, Sweep(total.subject)).totals.append(total)
        else:
            for x in (x for x in node.operands if x in cuts):
                sweeps.setdefault(x, Sweep(x)).is_joined = True
    for y in (y for y in graph.results if y in cuts):
        sweeps.setdefault(y, Sweep(y)).is_joined = True
    return list(sweeps.values())


def _total(node: Node, cuts: Cuts) -> Total | None:
    if not isinstance(node.op, ops.Reduce) or (x := node.operands[0]) not in cuts or x.dtype is not x.dtype.arithmetic:
        return None
    if node.op.function != "add" or not x.dtype.is_float:
        return Total(node, x)
    match x:
        case Node(
            ops.Map("mul"), [scaled, Node(ops.Map("sub"), [subject, Node(ops.Broadcast(), [centre])]) as centred]
        ):
            factor, scale = _unscaled(scaled)
            is_level = centre.rank == x.rank and all(centre.shape[axis] == 1 for axis in node.op.axes)
            if factor is centred and is_level and subject in cuts and centre not in cuts:
                return Total(node, subject, scale, centre)
    return Total(node, *_unscaled(x))


def _unscaled(x: Node) -> tuple[Node, float]:
    match x:
        case Node(ops.Map("mul"), [factor, scale]) if (number := ops.uniform_value(scale)) is not None:
            return factor, float(number)
    return x, 1
