"""Argsort of one line, by one thread."""

from tvm import tirx

from foldwise.compiler.codegen.function import Variable
from foldwise.compiler.codegen.heap import Entries, Entry
from foldwise.compiler.codegen.ordered import Lines
from foldwise.compiler.codegen.scope import Scope
from foldwise.compiler.codegen.terms import Term, convert, differs, i64, least, select
from foldwise.compiler.ir import DType
from foldwise.compiler.kernels.expressions import Buffer, Reduction, call, cast
from foldwise.compiler.ops import Argsort

_SHORTEST_FOR_DIGITS = 256


def emit_partition(scope: Scope, lines: Lines) -> None:
    """An argsort of bools, with no branch: each goes to the next place of its kind."""
    assert isinstance(lines.op, Argsort)
    function, along, moved = scope.function, lines.along(0), lines.along(0, "moved")
    is_early = lines.element(0, along) if lines.op.descending else call("not", lines.element(0, along))
    early_count = scope.value(Reduction(DType.i64, "add", (along,), args=(cast(is_early, DType.i64),)))
    early = function.variable(i64(0))
    with scope.over(along) as step:
        place, taken = function.bind(step.index(along.index)), step.value(cast(is_early, DType.i64))
        target = select(taken > 0, early.get(), early_count + place - early.get())
        step.at(moved, target).write(lines.kernel.result, lines.result_position(moved), place)
        early.set(early.get() + taken)


def emit_argsort(scope: Scope, lines: Lines, memory: Buffer) -> None:
    """The line's entries go to and fro between the two halves of `memory`."""
    assert isinstance(lines.op, Argsort)
    function, along, element = scope.function, lines.along(0), lines.element(0, lines.along(0))
    entries, source = Entries(function, memory, i64(0), lines.entry_words), function.variable(i64(0))
    with function.loop(along.extent) as place:
        entries[place] = entries.entry(scope.at(along, place).value(element), element.dtype, place, lines.op.descending)
    for is_long in function.cases(along.extent - _SHORTEST_FOR_DIGITS):
        (_sort_by_digits if is_long else _sort_by_merging)(entries, i64(along.extent), source)
    with function.loop(along.extent) as place:
        order = entries.place_of(entries[source.get() + place])
        scope.at(along, place).write(lines.kernel.result, lines.result_position(along), order)


def _sort_by_digits(entries: Entries, count: Term, source: Variable) -> None:
    """A radix sort, which passes over the bytes that all keys share."""
    function, starts = entries.function, entries.function.local("starts", DType.i64, 256)
    varying = function.variable(i64(0))
    with function.loop(count) as place:
        varying.set(varying.get() | (entries[place][0] ^ entries[0][0]))
    with (
        function.span(4 * (entries.words == 1), 8, "byte") as byte,
        function.when(differs(varying.get() >> 8 * byte & 255, 0)),
    ):

        def digit(entry: Entry) -> Term:
            return function.bind((entry[0] ^ i64(-(2**63))) >> 8 * byte & 255, is_data=True)

        def advance(at: Term) -> Term:
            function.write(starts, at, (before := function.bind(function.read(starts, at))) + 1)
            return before

        with function.loop(256) as value:
            function.write(starts, value, i64(0))
        with function.loop(count) as place:
            advance(digit(entries[source.get() + place]))
        total = function.variable(count - source.get())
        with function.loop(256) as value:
            times = function.bind(function.read(starts, value))
            function.write(starts, value, total.get())
            total.set(total.get() + times)
        with function.loop(count) as place:
            entry = entries[source.get() + place]
            entries[advance(digit(entry))] = entry
        source.set(count - source.get())


def _sort_by_merging(entries: Entries, count: Term, source: Variable) -> None:
    """From the bottom up. No branch depends on the data."""
    function, run = entries.function, entries.function.variable(i64(1))
    with function.repeat_while(run.get() < count):
        first = function.variable(i64(0))
        with function.repeat_while(first.get() < count):
            ends = (source.get() + least(first.get() + each * run.get(), count) for each in range(3))
            _merge(
                entries, *(function.bind(each, is_data=True) for each in (*ends, count - source.get() + first.get()))
            )
            first.set(first.get() + 2 * run.get())
        source.set(count - source.get())
        run.set(2 * run.get())


def _merge(entries: Entries, first: Term, middle: Term, last: Term, target: Term) -> None:
    function = entries.function
    low, high = function.variable(first), function.variable(middle)

    def put(entry: Entry) -> None:
        entries[target - first - middle + low.get() + high.get()] = entry

    with function.repeat_while(tirx.And(low.get() < middle, high.get() < last)):
        takes_high = function.bind(
            convert(entries.is_before(entries[high.get()], entries[low.get()]), "int64"), is_data=True
        )
        put(entries[low.get() + (high.get() - low.get() & -takes_high)])
        low.set(low.get() + 1 - takes_high)
        high.set(high.get() + takes_high)
    for side, stop in ((low, middle), (high, last)):
        with function.repeat_while(side.get() < stop):
            put(entries[side.get()])
            side.set(side.get() + 1)
