"""Scan, scatter, argsort and non-maximum suppression."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx

from foldwise.compiler.codegen.ordered import Lines, emit_scan, emit_scatter, precedes, scatter_base
from foldwise.compiler.codegen.selecting import emit_suppress, heap_words, kept_floats
from foldwise.compiler.codegen.terms import Term, convert, lift, literal, quotient, select
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Loop, flat
from foldwise.compiler.ir.sizes import ceil_div, hint, is_open
from foldwise.compiler.kernels.expressions import Buffer, cast
from foldwise.compiler.ops import Scan, identity
from foldwise.schedules.cuda.access import fused
from foldwise.schedules.cuda.nests import nest_phase
from foldwise.schedules.cuda.plan import CudaPlan
from foldwise.schedules.cuda.runs import RunScope

_SHORTEST_LINE_FOR_A_BLOCK = 256


def write_scan(plan: CudaPlan) -> None:
    """A thread for each line, or a block if the lines are few and long."""
    lines = Lines.of(plan.kernel)
    count, length = hint(lines.before.extent * lines.after.extent), hint(lines.along(0).extent)
    is_for_blocks = length >= max(count, _SHORTEST_LINE_FOR_A_BLOCK)
    threads = plan.knob("threads_in_line", [128, 32, 512, 1] if is_for_blocks else [1, 32])
    if threads == 1:
        with _thread_for_each(plan, [lines.before, lines.after]) as scope:
            emit_scan(scope, lines)
        return
    with plan.phase([lines.before.extent, lines.after.extent], threads) as (scope, (before, after)):
        _scan_in_pieces(scope.at(lines.before, before).at(lines.after, after), lines)


def _scan_in_pieces(scope: RunScope, lines: Lines) -> None:
    """Each thread totals a piece of the line, and then scans it from the total of the pieces before."""
    assert isinstance(lines.op, Scan)
    function, result, along, name = scope.function, lines.kernel.result, lines.along(0), lines.op.function
    dtype, piece = DType.f64 if result.dtype.is_float else result.dtype, lift(ceil_div(along.extent, function.threads))
    own_piece = function.thread * piece, tirx.min((function.thread + 1) * piece, lift(along.extent))
    element, start = cast(lines.element(0, along), dtype), literal(identity(name, dtype), dtype)
    total, totals = function.variable(start), function.shared("totals", dtype, function.threads)

    def include(value: Term) -> None:
        total.set(scope.arithmetic.apply(name, dtype, function.bind(total.get()), function.bind(value)))

    with function.span(*own_piece) as place:
        include(scope.at(along, place).value(element))
    function.write(totals, function.thread, total.get())
    function.barrier()
    total.set(start)
    with function.loop(function.thread) as earlier:
        include(function.read(totals, earlier))
    with function.span(*own_piece) as place:
        step = scope.at(along, place)
        include(step.value(element))
        step.write(result, lines.result_position(along), step.arithmetic.cast(total.get(), dtype, result.dtype))


def write_scatter(plan: CudaPlan) -> None:
    """A thread for each line. Updates that hit one element are in one line, so they apply in order, with no atomics."""
    lines = Lines.of(plan.kernel)
    if not plan.kernel.in_place:
        nest_phase(plan, [plan.kernel.loop], scatter_base(lines))
    with _thread_for_each(plan, [lines.before, lines.after]) as scope:
        emit_scatter(scope, lines)


def write_suppress(plan: CudaPlan) -> None:
    """A thread for each line."""
    lines = Lines.of(plan.kernel)
    heap = plan.workspace(DType.i64, lines.before.extent * heap_words(lines))
    kept = plan.workspace(DType.f32, lines.before.extent * kept_floats(lines, 1))
    with _thread_for_each(plan, [lines.before, lines.after]) as scope:
        emit_suppress(scope, lines, heap, kept, convert(scope.index(lines.before.index), "int64"))


def write_argsort(plan: CudaPlan) -> None:
    """A merge sort with a thread for each element, which counts those that go before it.

    The first phase sorts short runs by comparing all pairs. Each later one merges pairs of runs by binary search.
    """
    lines, run = Lines.of(plan.kernel), plan.knob("first_run", [64, 16, 256])
    along, moved = lines.along(0), Loop("moved", lines.along(0).extent)
    if is_open(along.extent):
        _sort_in_blocks(plan, lines, run)
        return
    merges = (ceil_div(along.extent, run) - 1).bit_length()
    orders = [plan.workspace(DType.i64, plan.kernel.loop.extent) for _ in range(min(merges, 2))]
    for merge in range(merges + 1):
        with _thread_for_each(plan, [lines.before, lines.after, along]) as scope:
            if merge == 0:
                element, place = _place_in_run(scope, lines, run)
            else:
                order = orders[(merge - 1) % 2]
                element, place = _place_in_pair(scope, lines, order, _line_start(scope, lines), run << merge - 1)
            target, position = plan.kernel.result, lines.result_position(moved)
            if merge < merges:
                target, position = orders[merge % 2], flat([lines.before, lines.after, moved])
            scope.at(moved, place).write(target, position, convert(element, "int64"))


def _sort_in_blocks(plan: CudaPlan, lines: Lines, first_run: int) -> None:
    """An open length needs an open count of merges. So a block takes each line, and barriers part its merges."""
    along, count = lines.along(0), plan.kernel.loop.extent
    orders, threads = plan.workspace(DType.i64, 2 * count), plan.knob("threads_in_line", [256, 64, 512])
    with plan.phase([lines.before.extent, lines.after.extent], threads) as (scope, (before, after)):
        function, scope = scope.function, scope.at(lines.before, before).at(lines.after, after)
        line = function.bind(_line_start(scope, lines))
        with scope.in_turns(along, function.thread, threads) as turn:
            element, place = _place_in_run(turn, lines, first_run)
            function.write(orders, line + place, convert(element, "int64"))
        function.barrier()
        run, source = function.variable(function.as_index(first_run)), function.variable(line)
        with function.repeat_while(run.get() < lift(along.extent)):
            other_half = function.bind(line + (lift(count) - (source.get() - line)))
            with scope.in_turns(along, function.thread, threads) as turn:
                element, place = _place_in_pair(turn, lines, orders, source.get(), run.get())
                function.write(orders, other_half + place, element)
            function.barrier()
            source.set(other_half)
            run.set(2 * run.get())
        with scope.in_turns(along, function.thread, threads) as turn:
            element = function.read(orders, source.get() + turn.index(along.index))
            turn.write(plan.kernel.result, lines.result_position(along), element)


def _line_start(scope: RunScope, lines: Lines) -> Term:
    """In a workspace that holds one line after another."""
    return scope.index(flat([lines.before, lines.after]) * lines.along(0).extent)


def _place_in_run(scope: RunScope, lines: Lines, run: int) -> tuple[Term, Term]:
    function, along = scope.function, lines.along(0)
    element = function.bind(scope.index(along.index))
    first = function.bind(quotient(element, run) * run)
    place = function.variable(first)
    with (
        function.span(first, tirx.min(first + run, lift(along.extent)), "other") as other,
        function.when(_goes_before(scope, lines, other, element)),
    ):
        place.set(place.get() + 1)
    return element, place.get()


def _place_in_pair(scope: RunScope, lines: Lines, order: Buffer, line: Term, run: Term | int) -> tuple[Term, Term]:
    function, along = scope.function, lines.along(0)
    here = function.bind(scope.index(along.index))
    element, number = function.bind(function.read(order, line + here)), function.bind(tirx.truncdiv(here, run))
    other_run = function.bind((number ^ 1) * run)
    low, high = function.variable(other_run), function.variable(tirx.min(other_run + run, lift(along.extent)))
    with function.repeat_while(low.get() < high.get()):
        middle = function.bind(quotient(low.get() + high.get(), 2))
        with function.when(_goes_before(scope, lines, function.bind(function.read(order, line + middle)), element)):
            low.set(middle + 1)
        with function.otherwise():
            high.set(middle)
    return element, here - (number & 1) * run + low.get() - other_run


def _goes_before(scope: RunScope, lines: Lines, a: Term, b: Term) -> Term:
    """Equal elements keep their order."""
    return select(a < b, tirx.Not(precedes(scope, lines, b, a)), precedes(scope, lines, a, b))


@contextmanager
def _thread_for_each(plan: CudaPlan, loops: Sequence[Loop]) -> Iterator[RunScope]:
    whole, parts = fused("job", loops)
    with plan.thread_for_each(whole) as scope:
        for loop, index in parts.items():
            scope = scope.at(loop, scope.index(index))
        yield scope
