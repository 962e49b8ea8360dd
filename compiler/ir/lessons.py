"""A model names its open sizes, but may not say how they relate. An import that fails may show that.

A lesson rewrites some sizes so that the same step succeeds. It only ever narrows what a graph is built for: a call
that it leaves out gets a graph of its own.
"""

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from foldwise.compiler.errors import Error, ShapeError, SizesDiffer, UnsupportedError
from foldwise.compiler.ir.binding import narrowed, range_in_which
from foldwise.compiler.ir.graph import Graph
from foldwise.compiler.ir.sizes import (
    LARGEST_SIZE,
    OpenSizeError,
    Symbol,
    assuming,
    common_factor,
    in_order,
    is_open,
    limits,
    provably,
    substitute,
    symbols_of,
    usually,
)

T = TypeVar("T")
Lesson = dict[Symbol, int]

_MOST_LESSONS = 32
_SMALL = (2, 4, 8, 16, 32, 64, 128)
_MULTIPLES = (2, 3, 4, 8, 14, 16, 32, 64, 128)


def learn_graph(build: Callable[[dict[str, int]], Graph], declared: Mapping[str, int]) -> Graph:
    graph, margins = learn(build, declared)
    signature = replace(graph.signature, margins=tuple(dict.fromkeys((*graph.signature.margins, *margins))))
    sources = [*graph.inputs.values(), *graph.states.values()]
    return Graph(graph.outputs, sources, graph.updates, signature).starting_from(graph.starts)


def learn(build: Callable[[dict[str, int]], T], declared: Mapping[str, int]) -> tuple[T, list[int]]:
    """What `build` makes of the sizes, by name, to which it may add. It starts again after each lesson.

    Also gives the margins that each call must check.
    """
    sizes, assumed = dict(declared), list[int]()
    for _ in range(_MOST_LESSONS):
        try:
            with assuming(assumed):
                built = build(sizes)
        except (ShapeError, UnsupportedError) as error:
            failure = error
            symbols = list(dict.fromkeys(each for size in sizes.values() for each in in_order(symbols_of(size))))
            if lesson := _lesson_of(error, symbols):
                sizes = {name: substitute(size, lesson) for name, size in sizes.items()}
                assumed = [substitute(margin, lesson) for margin in assumed]
            elif (margin := _assumption_of(error)) is not None:
                assumed.append(margin)
            else:
                break
        else:
            return built, [each for each in (*_range_margins(declared, sizes), *assumed) if not provably(each >= 0)]
    raise failure


def _range_margins(declared: Mapping[str, int], sizes: Mapping[str, int]) -> list[int]:
    """A size that a lesson has replaced keeps the range that the user gave it."""
    ends = {sizes[name]: limits(size) for name, size in declared.items() if limits(size) != (0, LARGEST_SIZE)}
    return [each for size, (least, most) in ends.items() for each in (size - least, most - size)]


def _lesson_of(error: Error, symbols: list[Symbol]) -> Lesson | None:
    """`symbols` are in the order in which the model declares them."""
    if isinstance(error, SizesDiffer) and (pairs := [pair for pair in error.pairs if is_open(*pair)]):
        a, b = pairs[0]
        gap = (a - b) // common_factor(a, b)
        guesses = itertools.chain(
            _not_empty(gap), _solved(gap, symbols), _narrowed(-gap * gap), _not_small(gap), _multiples(gap), _roots(gap)
        )
        # Sizes that broadcast need not be equal: the last row of something that is not empty is one row.
        ones = (
            _first(_not_empty(size), _makes(size, 1)) or _first(_not_small(size), _makes(size, 1)) for size in (a, b)
        )
        return next(filter(None, ones), None) or _first(guesses, _makes(gap, 0))
    if isinstance(error, OpenSizeError) and (margin := error.margin) is not None:
        guesses = itertools.chain(_not_empty(margin), _narrowed(margin), _narrowed(-1 - margin))
        return _first(guesses, lambda lesson: _is_decided(substitute(margin, lesson)))
    return {each: narrowed(each, 1, each.most) for each in symbols if not each.least} or None


def _assumption_of(error: Error) -> int | None:
    """For a comparison that no range decides, as of a sum of two sizes: the margin of the way that it usually goes."""
    if not isinstance(error, OpenSizeError) or error.margin is None:
        return None
    return error.margin if usually(error.margin) >= 0 else -1 - error.margin


def _first(guesses: Iterator[Lesson], helps: Callable[[Lesson], bool]) -> Lesson | None:
    return next((lesson for lesson in guesses if lesson and helps(lesson)), None)


def _makes(size: int, number: int) -> Callable[[Lesson], bool]:
    return lambda lesson: substitute(size, lesson) == number


def _is_decided(margin: int) -> bool:
    return provably(margin >= 0) or provably(margin < 0)


def _not_empty(size: int) -> Iterator[Lesson]:
    """One at a time first, since a decoder's past must be free to be empty."""
    raised = {each: narrowed(each, 1, each.most) for each in in_order(symbols_of(size)) if not each.least}
    yield from ({symbol: value} for symbol, value in raised.items())
    yield raised


def _not_small(size: int) -> Iterator[Lesson]:
    """Strides may leave nothing of a small input, and a slice is then clamped where it otherwise is not."""
    for least in _SMALL:
        symbols = [each for each in in_order(symbols_of(size)) if each.least < least <= min(each.usual, each.most - 1)]
        yield from ({each: narrowed(each, least, each.most)} for each in symbols)
        yield {each: narrowed(each, least, each.most) for each in symbols}


def _solved(gap: int, symbols: list[Symbol]) -> Iterator[Lesson]:
    """A size is a number, or a sum of others."""
    for symbol in reversed(symbols):
        at_zero, at_one = (substitute(gap, {symbol: value}) for value in (0, 1))
        step = at_one - at_zero
        is_linear = not is_open(step) and step != 0 and gap == at_zero + step * symbol.size
        if is_linear and (value := -at_zero // step) != 0 and provably(value >= 0):
            yield {symbol: value}


def _narrowed(margin: int) -> Iterator[Lesson]:
    """The run of values around the usual one in which `margin >= 0`."""
    if len(symbols_of(margin)) == 1:
        (symbol,) = symbols_of(margin)
        holds_usually = substitute(margin, {symbol: symbol.usual}) >= 0
        if holds_usually and len(run := range_in_which(margin, symbol, symbol.usual)) > 1:
            yield {symbol: narrowed(symbol, run.start, run.stop - 1)}


def _roots(gap: int) -> Iterator[Lesson]:
    """The few values for which a size that a stride has divided is a number, however far from the usual one."""
    if len(symbols_of(gap)) == 1:
        (symbol,) = symbols_of(gap)
        rising = gap if substitute(gap, {symbol: symbol.most}) > 0 else -gap
        values = range(symbol.least, symbol.most + 1)
        first, stop = (bisect_left(values, level, key=lambda at: substitute(rising, {symbol: at})) for level in (0, 1))
        if first < stop:
            yield {symbol: narrowed(symbol, values[first], values[stop - 1])}


def _multiples(gap: int) -> Iterator[Lesson]:
    """As a U-Net needs, which halves an image and doubles it again."""
    for keeps_usual, count in itertools.product((True, False), _MULTIPLES):
        roomy = (each for each in in_order(symbols_of(gap)) if each.most >= 2 * count)
        lesson = {each: _multiple_of(count, each) for each in roomy if not (keeps_usual and each.usual % count)}
        yield from ({symbol: size} for symbol, size in reversed(lesson.items()))
        yield lesson


def _multiple_of(count: int, symbol: Symbol) -> int:
    least, usual = max(-(-symbol.least // count), 1), max(symbol.usual // count, 1)
    return count * Symbol(f"{symbol.name}/{count}", least, symbol.most // count, usual).size
