"""Ops that rearrange elements."""

import itertools
import math
from collections.abc import Sequence

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, SizesDiffer
from foldwise.compiler.ir import Constant, Node
from foldwise.compiler.ir.sizes import is_open, larger, provably, smaller
from foldwise.compiler.nn import padding
from foldwise.frontends.onnx.call import Call, converts


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    """`axes` counted from the front."""
    if any(not -rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
        raise ShapeError(f"axes {list(axes)} must be different axes of a tensor of rank {rank}")
    return [axis % rank for axis in axes]


@converts("Reshape")
def reshape(call: Call, x: Node, shape: Node) -> Node:
    sizes = call.numbers("shape", is_size=True)
    if not call.get("allowzero"):
        for axis, size in enumerate(sizes):
            if is_open(size):  # it stands for itself unless it is 0, and then too if the size that it copies is
                call.context.assume(smaller(size, 1) - (smaller(x.shape[axis], 1) if axis < x.rank else 1))
        sizes = [x.type.extent(axis) if size == 0 else size for axis, size in enumerate(sizes)]
    if sizes.count(-1) == 1 and is_open(x.size, known := -math.prod(sizes)) and known != 0:
        sizes[sizes.index(-1)] = x.size // known  # if that leaves a rest, the error says what must divide
    if (count := math.prod(sizes)) != x.size and -1 not in sizes and call.context.decider.is_from_values(count):
        call.context.assume(x.size - count, count - x.size)  # no lesson can say that a product is some number
        x = ops.narrow(ops.reshape(x, [x.size]), 0, 0, count)
    return ops.reshape(x, sizes)


@converts("Flatten")
def flatten(call: Call, x: Node) -> Node:
    return as_matrix(x, call["axis"])


def as_matrix(x: Node, axis: int) -> Node:
    """The axes before `axis` become the rows, and the others the columns."""
    axis = axis if axis == x.rank else ops.axis_of(x, axis)
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze")
def squeeze(call: Call, x: Node, *unused: Node | None) -> Node:
    given = call.static("axes")
    if given is None:
        axes = [axis for axis, size in enumerate(x.shape) if size <= 1 and size > 0]
    else:
        axes = distinct_axes(given, x.rank)
    if any(x.shape[axis] != 1 for axis in axes):
        message = f"Squeeze needs axes of size 1, but found axes {given} of {x.type}"
        raise SizesDiffer(message, [(x.shape[axis], 1) for axis in axes])
    return ops.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in axes))


@converts("Unsqueeze")
def unsqueeze(call: Call, x: Node, *unused: Node) -> Node:
    axes, sizes = call.numbers("axes"), list(x.shape)
    for axis in sorted(distinct_axes(axes, x.rank + len(axes))):
        sizes.insert(axis, 1)
    return ops.reshape(x, sizes)


@converts("Transpose")
def transpose(call: Call, x: Node) -> Node:
    return ops.transpose(x, call.get("perm", reversed(range(x.rank))))


@converts("Expand")
def expand(call: Call, x: Node, shape: Node) -> Node:
    return ops.broadcast(x, ops.broadcast_shapes(x.shape, tuple(call.numbers("shape", is_size=True))))


@converts("Tile")
def tile(call: Call, x: Node, repeats: Node) -> Node:
    return ops.tile(x, call.numbers("repeats", is_size=True))


@converts("Concat")
def concat(call: Call, *parts: Node) -> Node:
    return ops.concat(parts, call["axis"])


@converts("Split")
def split(call: Call, x: Node, *unused: Node | None) -> list[Node]:
    length, count = x.shape[ops.axis_of(x, call["axis"])], call.output_count
    chunk = -(-length // count)
    ends = [*(smaller(chunk * part, length) for part in range(count)), length]
    sizes = call.static("split", is_size=True) or [end - start for start, end in itertools.pairwise(ends)]
    return split_into(x, call["axis"], sizes)


def split_into(x: Node, axis: int, sizes: Sequence[int]) -> list[Node]:
    if sum(sizes) != x.shape[ops.axis_of(x, axis)]:
        message = f"the sizes {list(sizes)} do not add up to axis {axis} of {x.type}"
        raise SizesDiffer(message, [(sum(sizes), x.shape[axis])])
    starts = itertools.accumulate(sizes, initial=0)
    return [ops.narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@converts("Slice")
def strided_slice(call: Call, x: Node, *unused: Node | None) -> Node:
    starts, ends = (call.numbers(name, is_size=True) for name in ("starts", "ends"))
    axes = distinct_axes(call.static("axes") or range(len(starts)), x.rank)
    steps = call.static("steps") or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ShapeError(f"Slice needs a start, an end and a step that is not 0 for each of the axes {axes}")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = x.shape[axis]
        # Unlike Python, ONNX clamps a start before the axis to its first element even when it steps backwards.
        first = _place(call, start, length, 0, length - (step < 0))
        stop = _place(call, end, length, -(step < 0), length)
        count = larger(-((first - stop) // step), 0)
        if step < 0:
            count = smaller(length, count)
        x = ops.narrow(x, axis, 0 if count == 0 else first, count, 1 if count in (0, 1) else step)
    return x


def _place(call: Call, index: int, length: int, least: int, most: int) -> int:
    """An open index into a fixed axis is taken to be inside it, as a position in a table is. Each call checks that."""
    is_from_the_end = smaller(-index, 1) if provably(index <= 0) else 1 if index < 0 else 0
    place = index + is_from_the_end * length
    if is_open(length) or not is_open(place) or call.context.decider.is_measured(place):
        return smaller(larger(place, least), most)
    call.context.assume(place - least, most - place)
    return place


@converts("Pad")
def pad(call: Call, x: Node, pads: Node | None = None, value: Node | None = None, *unused: Node | None) -> Node:
    amounts = call.numbers("pads", is_size=True)
    axes = distinct_axes(call.static("axes") or range(x.rank), x.rank)
    if len(amounts) != 2 * len(axes):
        raise ShapeError(f"padding the axes {axes} of {x.type} needs {2 * len(axes)} pads, but found {amounts}")
    widths = {axis: (amounts[each], amounts[len(axes) + each]) for each, axis in enumerate(axes)}
    fill: ops.Operand = value if value and value.size else call.get("value", 0)
    if isinstance(fill, Node) and isinstance(fill.op, Constant):
        fill = call.scalar("constant_value")
    mode = call.choice("mode", "constant", "edge", "reflect", "wrap")
    return padding.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)], mode, fill)


@converts("DepthToSpace")
def depth_to_space(call: Call, x: Node) -> Node:
    block = _block_size(call, x)
    if call.choice("mode", "DCR", "CRD") == "DCR":
        blocks = ops.transpose(ops.split_axis(x, 1, block, block, x.shape[1] // block**2), (0, 3, 4, 1, 5, 2))
    else:
        blocks = ops.transpose(ops.split_axis(x, 1, x.shape[1] // block**2, block, block), (0, 1, 4, 2, 5, 3))
    return ops.merge_axes(ops.merge_axes(blocks, 4, 2), 2, 2)


@converts("SpaceToDepth")
def space_to_depth(call: Call, x: Node) -> Node:
    block = _block_size(call, x)
    batch, channels, height, width = x.shape
    blocks = ops.reshape(x, (batch, channels, height // block, block, width // block, block))
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return ops.merge_axes(ops.transpose(blocks, order), 1, 3)


def _block_size(call: Call, x: Node) -> int:
    block: int = call["blocksize"]
    if x.rank != 4 or block < 1:
        raise ShapeError(f"{call.schema.name} needs rank 4 and a positive block size, but found {x.type} and {block}")
    return block
