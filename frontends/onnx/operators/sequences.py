"""Sequences and optionals."""

from collections.abc import Sequence

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.limits import check_nodes
from foldwise.compiler.ir.sizes import USUAL_HINT, OpenSizeError, ceil_div, is_open
from foldwise.compiler.nn.reductions import cumulative
from foldwise.compiler.ops.recurrence import VariesByStep
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.deciding import NeedsCall
from foldwise.frontends.onnx.operators.shapes import split_into
from foldwise.frontends.onnx.values import Absent, AnyList, Appended, JoinedList, TensorList, Value


def stack(parts: Sequence[Node], axis: int) -> Node:
    return ops.move_axis(ops.stack(parts, 0), 0, axis)


def unstack(x: Node, axis: int) -> list[Node]:
    check_nodes(x.shape[axis])
    shape = x.type.with_axis(axis).shape
    return [ops.reshape(part, shape) for part in split_into(x, axis, [1] * x.shape[axis])]


@converts("SequenceEmpty", "SequenceConstruct")
def construct_sequence(call: Call, *items: Node) -> TensorList:
    return TensorList(items)


@converts("SplitToSequence")
def split_to_sequence(call: Call, x: Node, split: Node | None = None) -> AnyList:
    axis = ops.axis_of(x, call["axis"])
    rows, length = ops.move_axis(x, axis, 0), x.shape[axis]
    is_by_ones = split is None or (not split.rank and call.scalar("split") == 1)
    if is_by_ones and not call["keepdims"]:  # which PyTorch and ONNX Runtime heed with a split of 1 too
        return JoinedList(rows) if is_open(length) else TensorList(tuple(unstack(x, axis)))
    if split is not None and split.rank:
        try:
            return TensorList(tuple(split_into(x, axis, call.numbers("split"))))
        except (NeedsCall, OpenSizeError):
            if ops.uniform_value(split) == 1:
                return JoinedList(ops.move_axis(ops.merge_axes(rows, 1, 0), 1, axis + 1))
            return JoinedList(rows, axis, ops.cast(split, DType.i64))
    chunk = call.scalar("split", 1)
    if is_open(length):
        left = ops.sub(length, ops.mul(ops.iota((ceil_div(length, chunk),), 0), chunk))
        return JoinedList(rows, axis, ops.apply("min", left, chunk))
    check_nodes(len(range(0, length, chunk)))
    return TensorList(tuple(split_into(x, axis, [min(chunk, length - start) for start in range(0, length, chunk)])))


@converts("ConcatFromSequence")
def concat_sequence(call: Call, sequence: AnyList) -> Node:
    axis = call["axis"]
    if isinstance(sequence, JoinedList) and sequence.lengths is None:
        if call["new_axis"]:
            return ops.move_axis(sequence.rows, 0, axis)
        axis = ops.axis_of(sequence.rows, axis + (axis >= 0)) - 1
        return ops.merge_axes(ops.move_axis(sequence.rows, 0, axis), axis, 2)
    if isinstance(sequence, JoinedList) and not call["new_axis"] and ops.axis_of(sequence.rows, axis) == sequence.axis:
        return ops.move_axis(sequence.rows, 0, axis)
    items = _items(call, sequence)
    return stack(items, axis) if call["new_axis"] else ops.concat(items, axis)


@converts("SequenceLength")
def sequence_length(call: Call, sequence: AnyList) -> Node:
    return ops.scalar(sequence.count if isinstance(sequence, JoinedList) else len(_items(call, sequence)), DType.i64)


@converts("SequenceAt")
def sequence_at(call: Call, sequence: AnyList, position: Node) -> Node:
    if not isinstance(sequence, JoinedList):
        items = _items(call, sequence)
        try:
            return items[_position(call, len(items), len(items) - 1)]
        except (NeedsCall, OpenSizeError, VariesByStep):
            sequence = JoinedList.of(items)
    position = ops.checked(ops.reshape(position, ()), -sequence.count, sequence.count, "a position in a sequence")
    if sequence.lengths is None:
        return ops.take(sequence.rows, position, 0)
    starts = cumulative("add", sequence.lengths, 0, exclusive=True, reverse=False)
    start, length = (
        call.context.value(ops.take(x, position, 0), USUAL_HINT).item() for x in (starts, sequence.lengths)
    )
    return ops.move_axis(ops.narrow(sequence.rows, 0, start, length), 0, sequence.axis)


@converts("SequenceInsert")
def sequence_insert(call: Call, sequence: AnyList, item: Node, position: Node | None = None) -> AnyList:
    if isinstance(sequence, Appended) and position is None:
        return Appended(sequence.origin, (*sequence.items, item))
    if isinstance(sequence, JoinedList) and position is None:
        last = JoinedList.of([item], [sequence.axis] if sequence.lengths else [])
        lengths = sequence.lengths and last.lengths and ops.concat([sequence.lengths, last.lengths], 0)
        return JoinedList(ops.concat([sequence.rows, last.rows], 0), sequence.axis, lengths)
    items = _items(call, sequence)
    at = _position(call, len(items), len(items))
    return TensorList((*items[:at], item, *items[at:]))


@converts("SequenceErase")
def sequence_erase(call: Call, sequence: AnyList, position: Node | None = None) -> TensorList:
    items = _items(call, sequence)
    at = _position(call, len(items), len(items) - 1)
    return TensorList((*items[:at], *items[at + 1 :]))


def _items(call: Call, sequence: AnyList) -> tuple[Node, ...]:
    if not isinstance(sequence, TensorList):
        raise UnsupportedError(f"this {call.schema.name} needs a sequence whose length is a number")
    return sequence.items


def _position(call: Call, length: int, last: int) -> int:
    """The position that the call names, counted from the front, or else `last`."""
    position = int(call.scalar("position", last))
    if not -length <= position <= last:
        raise ShapeError(f"a sequence of {length} tensors has no position {position}")
    return position + length if position < 0 else position


@converts("Optional")
def optional(call: Call, x: Value | None = None) -> Value:
    return x or Absent()


@converts("OptionalHasElement")
def has_element(call: Call, x: Value | None = None) -> Node:
    return ops.constant(x not in (None, Absent()))


@converts("OptionalGetElement")
def get_element(call: Call, x: Value) -> Value:
    if isinstance(x, Absent):
        raise ShapeError("the optional has no element")
    return x
