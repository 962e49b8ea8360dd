"""Ops whose data says how many elements they give."""

import math

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.sizes import USUAL_HINT, larger, provably, smaller
from foldwise.frontends.onnx.call import Call, converts


def _true_places(call: Call, mask: Node) -> Node:
    """In row-major order. Those of a constant are one."""
    mask = ops.reshape(mask if mask.dtype is DType.bool else ops.apply("ne", mask, 0), [mask.size])
    if not (mask.is_open or call.context.decider.sources(mask)):
        return ops.constant(np.flatnonzero(call.context.value(mask)))
    count = call.context.decider.count(ops.reduce("add", ops.cast(mask, DType.i64), [0]), mask.size)
    return call.context.decider.first_like(ops.narrow(ops.argsort(mask, 0, descending=True), 0, 0, count))


def _coordinates(places: Node, shape: tuple[int, ...]) -> list[Node]:
    """Floats divide in vectors, which integers do not, and f64 is exact for any place in a tensor."""
    rest, found = ops.cast(places, DType.f64), list[Node]()
    for size in reversed(shape[1:]):
        whole = ops.apply("floor", ops.div(rest, larger(size, 1)))
        rest, found = whole, [ops.sub(rest, ops.mul(whole, size)), *found]
    return [ops.cast(each, DType.i64) for each in (rest, *found)] if found else [places]


@converts("NonZero")
def non_zero(call: Call, x: Node) -> Node:
    places = _true_places(call, x)
    return ops.stack(_coordinates(places, x.shape), 0) if x.rank else ops.full((0, places.size), 0, DType.i64)


@converts("Compress")
def compress(call: Call, x: Node, condition: Node) -> Node:
    if "axis" not in call.attributes:
        x = ops.reshape(x, [x.size])
    axis, kept = ops.axis_of(x, call.get("axis", 0)), _true_places(call, condition)
    if not provably(condition.size <= x.shape[axis]):
        kept = ops.checked(kept, 0, x.shape[axis], f"an index that Compress keeps of axis {axis}")
    return ops.take(x, kept, axis)


@converts("Unique")
def unique(call: Call, x: Node) -> list[Node]:
    """A stable sort brings equal slices together, with the first of each before the rest."""
    x = x if "axis" in call.attributes else ops.reshape(x, [x.size])
    axis = ops.axis_of(x, call.get("axis", 0))
    length = x.shape[axis]
    if length == 0:
        return [x, *[ops.full((0,), 0, DType.i64)] * 3]
    rows = ops.reshape(ops.move_axis(x, axis, 0), (length, math.prod(x.type.with_axis(axis).shape)))
    order = _lexicographic_order(rows)
    ordered = ops.take(rows, order, 0)
    differs = ops.reduce("max", ops.apply("ne", ordered, ops.roll(ordered, 0, 1)), [1])
    is_first = ops.apply("or", differs, ops.apply("eq", ops.iota((length,), 0), 0))
    starts = _true_places(call, is_first)
    groups = ops.sub(ops.scan("add", ops.cast(is_first, DType.i64), 0), 1)
    ends = ops.select(ops.apply("eq", ops.iota(starts.shape, 0), starts.size - 1), length, ops.roll(starts, 0, -1))
    firsts, counts = ops.take(order, starts, 0), ops.sub(ends, starts)
    if not call["sorted"]:
        by_place = ops.argsort(firsts, 0)
        firsts, counts = ops.take(firsts, by_place, 0), ops.take(counts, by_place, 0)
        groups = ops.take(_inverse(by_place, ops.iota(starts.shape, 0)), groups, 0)
    return [ops.take(x, firsts, axis), firsts, _inverse(order, groups), counts]


def _lexicographic_order(rows: Node) -> Node:
    def by_column(order: Node, column: Node) -> list[Node]:
        return [ops.take(order, ops.argsort(ops.take(column, order, 0), 0), 0)]

    if rows.shape[1] == 1:
        return ops.argsort(ops.reshape(rows, rows.shape[:1]), 0)
    return ops.loop(by_column, [ops.iota(rows.shape[:1], 0)], [ops.flip(ops.matrix_transpose(rows), 0)])[0]


def _inverse(order: Node, values: Node) -> Node:
    """Each value, at the place that `order` took it from."""
    return ops.scatter(ops.full(values.shape, 0, values.dtype), order, values, 0)


@converts("NonMaxSuppression")
def suppress(
    call: Call,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    limit: Node | None = None,
    least: Node | None = None,
) -> Node:
    if (boxes.rank, scores.rank) != (3, 3) or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        message = (
            f"boxes [batch, n, 4] and scores [batch, classes, n] are needed, but found {boxes.type} and {scores.type}"
        )
        raise SizesDiffer(message, zip(boxes.shape, (*scores.shape[::2], 4), strict=False))
    if any(x and x.size != 1 for x in (most, limit, least)):
        raise ShapeError("NonMaxSuppression needs one number for its count, and for each threshold")
    batch, classes, length = scores.shape
    count = smaller(larger(call.context.value(_bounded(most), USUAL_HINT).item(), 0), length) if most else 0
    first, second = (ops.narrow(ops.cast(boxes, DType.f32), 2, start, 2) for start in (0, 2))
    if call.choice("center_point_box", 0, 1):
        corners = [ops.sub(first, ops.div(second, 2)), ops.add(first, ops.div(second, 2))]
    else:
        corners = [ops.apply("min", first, second), ops.apply("max", first, second)]
    by_class = ops.broadcast(ops.reshape(ops.concat(corners, 2), (batch, 1, 4 * length)), (batch, classes, 4 * length))
    rows = ops.reshape(ops.cast(scores, DType.f32), (batch * classes, length))
    candidates = ops.apply("lt", ops.reshape(least, ()), rows) if least else ops.full(rows.shape, True, DType.bool)
    limits = ops.broadcast(ops.reshape(limit, ()) if limit else ops.constant(0, DType.f32), (batch * classes, 1))
    chosen = ops.Suppress(count)(rows, candidates, ops.reshape(by_class, (batch * classes, 4 * length)), limits)
    places = _true_places(call, ops.apply("le", 0, chosen))
    image, kind, _ = _coordinates(places, (batch, classes, count))
    return ops.stack([image, kind, ops.take(ops.reshape(chosen, [chosen.size]), places, 0)], 1)


def _bounded(count: Node) -> Node:
    """Exporters say "all" with the largest integer, which no size can be."""
    return ops.apply("max", ops.apply("min", ops.cast(count, DType.i64), 2**31 - 1), 0)
