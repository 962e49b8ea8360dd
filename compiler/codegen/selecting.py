"""Top k and non-maximum suppression of one line."""

from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.heap import Heap
from foldwise.compiler.codegen.ordered import Lines
from foldwise.compiler.codegen.scope import Scope
from foldwise.compiler.codegen.terms import Term, alike, differs, i64, in_any_lane, lift, like, select
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Loop
from foldwise.compiler.kernels.expressions import Buffer, Reduction, cast
from foldwise.compiler.ops import Suppress, TopK

_BLOCK = 16  # elements that one comparison may pass over


def heap_words(lines: Lines) -> int:
    """What one line needs."""
    return lines.entry_words * (lines.op.count if isinstance(lines.op, TopK) else lines.along(0).extent)


def emit_top_k(scope: Scope, lines: Lines, memory: Buffer) -> None:
    """The heap has the best so far. Soon few blocks have anything that beats its worst, and the rest cost a load."""
    op = lines.op
    assert isinstance(op, TopK)
    function, along, ranks = scope.function, lines.along(0), Loop("rank", op.count)
    heap = Heap(function, memory, i64(0), lines.entry_words, root_is_first=False)
    element = cast(stored := lines.element(0, along), stored.dtype.arithmetic)

    def value_at(place: Term) -> Term:
        return scope.at(along, place).value(element)

    def may_beat_worst(value: Term) -> Term:
        return tirx.Not(value <= worst.get() if op.descending else value >= worst.get())

    def offer(start: Term | int, stop: Term | int) -> None:
        with function.span(start, stop) as place, function.when(may_beat_worst(value := value_at(place))):
            entry = heap.entry(value, element.dtype, place, op.descending)
            with function.when(heap.is_above(heap[0], entry)):
                heap.sink(0, entry, op.count)
                worst.set(value_at(heap.place_of(heap[0])))

    with function.loop(op.count) as place:
        heap[place] = heap.entry(value_at(place), element.dtype, place, op.descending)
    heap.arrange(op.count)
    worst = function.variable(value_at(heap.place_of(heap[0])))
    blocks, inside = Loop("block", (along.extent - op.count) // _BLOCK), Loop("inside", _BLOCK)
    if blocks.extent != 0:
        first = blocks.index * _BLOCK + op.count
        in_block = element.substitute({along: first + inside.index})
        best = Reduction(element.dtype, "max" if op.descending else "min", (inside,), args=(in_block,))
        with scope.over(blocks) as block, function.when(may_beat_worst(block.value(best))):
            offer(start := function.bind(block.index(first)), start + _BLOCK)
    offer(op.count + blocks.extent * _BLOCK, along.extent)
    with function.loop(op.count) as done:
        rank = function.bind(lift(op.count) - 1 - done)
        place = heap.place_of(heap.pop(rank))
        scope.at(ranks, rank).write(lines.kernel.result, lines.result_position(ranks), place)


def kept_floats(lines: Lines, lanes: int) -> int:
    """What one line needs: a row for each coordinate, which a vector may overhang."""
    return 4 * (lines.kernel.shape[1] + lanes)


def emit_suppress(scope: Scope, lines: Lines, memory: Buffer, kept: Buffer, line: Term, lanes: int = 1) -> None:
    """The candidates leave a heap in order, so those that are never reached are never sorted.

    `kept` is for the boxes of the result, and `line` says which share of the two buffers to use.
    """
    op = lines.op
    assert isinstance(op, Suppress)
    function, along, ranks, result = scope.function, lines.along(0), Loop("rank", op.count), lines.kernel.result
    heap = Heap(function, memory, line * lift(heap_words(lines)), lines.entry_words, root_is_first=True)
    size, count = function.variable(i64(0)), function.variable(i64(0))
    with scope.over(along) as step, function.when(differs(step.value(lines.element(1, along)), 0)):
        heap[size.get()] = heap.entry(step.value(lines.element(0, along)), DType.f32, step.index(along.index), True)
        size.set(size.get() + 1)
    heap.arrange(function.bind(size.get()))

    def corners(number: Term) -> list[Term]:
        return [(4 * line + each) * lift(op.count + lanes) + number for each in range(4)]

    coordinates, only = lines.along(2, "coordinate"), lines.along(3, "only")
    limit = scope.at(only, 0).value(lines.element(3, only))
    with function.repeat_while(tirx.And(size.get() > 0, count.get() < lift(op.count))):
        size.set(size.get() - 1)
        place = function.bind(heap.place_of(heap.pop(function.bind(size.get()))), is_data=True)
        box = [scope.at(coordinates, 4 * place + each).value(lines.element(2, coordinates)) for each in range(4)]
        has_nan = function.bind(reduce(tirx.Or, map(tirx.isnan, box)))  # which `max` and `min` may drop
        box = [function.bind(select(has_nan, like(each, 0), each)) for each in box]
        other, stop = function.variable(i64(0)), function.variable(count.get())
        with function.repeat_while(other.get() < stop.get()):
            others = tirx.Ramp(function.bind(other.get()), i64(1), lanes) if lanes > 1 else other.get()
            runs = (tirx.Ramp(each, i64(1), lanes) if lanes > 1 else each for each in corners(other.get()))
            better = [function.bind(function.read(kept, each)) for each in runs]
            overlaps = tirx.And(others < count.get(), _overlap(function, alike(*box, others)[:4], better, limit))
            with function.when(in_any_lane(overlaps)):
                stop.set(i64(-1))
            other.set(other.get() + lanes)
        with function.when(stop.get() >= 0):
            for position, value in zip(corners(count.get()), box, strict=True):
                function.write(kept, position, value)
            scope.at(ranks, count.get()).write(result, lines.result_position(ranks), place)
            count.set(count.get() + 1)
    with function.span(function.bind(count.get()), op.count) as rank:
        scope.at(ranks, rank).write(result, lines.result_position(ranks), i64(-1))


def _overlap(function: Function, a: Sequence[Term], b: Sequence[Term], limit: Term) -> Term:
    zero = like(a[0], 0)

    def area(box: Sequence[Term]) -> Term:
        height, width = (tirx.max(function.bind(box[axis + 2] - box[axis]), zero) for axis in range(2))
        return function.bind(height * width)

    shared = area([*map(tirx.max, a[:2], b[:2]), *map(tirx.min, a[2:], b[2:])])
    return tirx.And(shared > zero, shared / function.bind(area(a) + area(b) - shared) > limit)
