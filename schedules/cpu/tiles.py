"""The register tile. Every fast matmul, convolution and attention is a loop around it.

A tile keeps `height` rows of `vectors` vectors of the product in registers. For each step of the depth it loads one
row of a packed panel of the right operand, and broadcasts one element from each of its rows of the left. Those
rows may lie anywhere in memory, which is why a convolution needs no patch matrix.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from tvm import tirx

from foldwise.compiler.codegen.function import Variable
from foldwise.compiler.codegen.terms import Term, differs, i64, least, lift, literal, quotient, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat, split_at_digits
from foldwise.compiler.ir.sizes import divides, hint, is_open, limits
from foldwise.compiler.kernels.expressions import Buffer, Expr, Load, load
from foldwise.compiler.kernels.packing import RUN_WORDS
from foldwise.compiler.kernels.stores import Store
from foldwise.schedules.cpu.machine import InstructionSet
from foldwise.schedules.cpu.multipliers import FLOATS, Multiplier
from foldwise.schedules.cpu.nests import emit_nest
from foldwise.schedules.cpu.plan import Span
from foldwise.schedules.cpu.small_bytes import SHORT_RUNS, Excess, Steps
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.cpu.words import unknown

LINE = 16
"""The floats in a cache line."""
_MOST_ROWS = 8  # each takes a general register for its address
_MOST_VECTORS = 8
_FMA_LATENCY = 4
_PAGE = 1024  # floats
_CROWDING_COST = 1.025
_STREAMED_BYTES = 2048
OPEN_EXTENT = 960  # any tile fits it, and it is the same whatever the hints, and so is the packing

_Totals = list[list[list[Variable]]]
"""By band, vector and row of the band."""


@dataclass(frozen=True)
class Tile:
    height: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def panels(self, columns: int) -> int:
        return -(-columns // self.width)

    def count(self, rows: int) -> int:
        return -(-rows // self.height)

    def first_row(self, rows: int, number: Term | int) -> Term:
        """Tiles differ in height by one row at most, so that none is too flat to be fast. Of open rows, all are full
        but the last."""
        if is_open(rows):
            return least(i64(number) * self.height, rows)
        short, tall_tiles = divmod(rows, self.count(rows))
        return i64(number) * short + (least(number, tall_tiles) if tall_tiles else 0)

    def cycles(self, rows: int, columns: int) -> float:
        """For one step of the depth, on a core that starts two FMAs and two loads in a cycle."""
        rows, columns = hint(rows), hint(columns)
        short, tall_tiles = divmod(rows, self.count(rows))
        step = self._step_cycles(short + 1) * tall_tiles + self._step_cycles(short) * (self.count(rows) - tall_tiles)
        return step * self.panels(columns)

    def _step_cycles(self, height: int) -> float:
        """The last term is small. It favours fewer loads, above all of the panel, which comes from further away."""
        return (
            max(height * self.vectors / 2, (height + self.vectors) / 2, _FMA_LATENCY) + (height + 3 * self.vectors) / 24
        )

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"


def odd_lines(floats: int) -> int:
    """At least `floats`, in an odd count of lines: runs that far apart fall into different sets of the cache."""
    return (-(-floats // LINE) // 2 * 2 + 1) * LINE


def tiles_for(
    isa: InstructionSet, rows: int, columns: int, row_stride: int | None = None, multiplier: Multiplier = FLOATS
) -> list[Tile]:
    """The tiles that fit in the registers, fastest first. Rows whole pages apart crowd one set of the cache."""
    crowding = _CROWDING_COST if row_stride is not None and row_stride != 0 and divides(_PAGE, row_stride) else 1
    rows, columns = (OPEN_EXTENT if is_open(size) else size for size in (rows, columns))

    def fitting() -> Iterator[Tile]:
        for vectors in range(1, _MOST_VECTORS + 1):
            free = isa.registers - vectors * multiplier.band - multiplier.spare_registers
            height = min(free // vectors // multiplier.band * multiplier.band, _MOST_ROWS, rows)
            if height > 0 and (vectors - 1) * isa.lanes < columns:
                yield Tile(height, vectors, isa.lanes)

    return sorted(fitting(), key=lambda tile: tile.cycles(rows, columns) * (crowding if tile.height > 4 else 1))


@dataclass(frozen=True)
class Product:
    """`sum(left[row, depth] * right[depth, column] for depth)`, where a step of the `depth` is a multiplier's word."""

    tile: Tile
    row: Loop
    depth: Loop
    columns: int
    left: Load
    """The first element of a word. Its index is a part for the row plus a part for the depth."""
    right: Buffer
    right_start: Index
    """Where the `[panels, depth, width]` words of this product start."""
    finish: Callable[[Expr, Index], Store] | Load
    """What to do with an element, given its column. Or just where a row starts, if it has room for whole panels."""
    prefetches_rows: bool = False
    """Whether each tile fetches what the epilogue of the next will read and write."""
    streams: bool = False
    """Whether a panel serves so few tiles that each would wait for memory, unless it fetched its own early."""

    multiplier: Multiplier = FLOATS
    excess: Excess | None = None
    has_short_runs: Expr | None = None
    """Whether `SHORT_RUNS` may take the place of the multiplier."""
    panels_at_once: int = 1
    """For the epilogue, whose long chains of operations overlap only if they lie side by side. It divides the count."""

    @property
    def along_depth(self) -> Index:
        return Index.of(term for term in self.left.index.terms if term[0].source == self.depth)

    def row_start(self, scope: VectorScope) -> Term:
        return scope.function.bind(scope.index(self.left.index - self.along_depth))

    @property
    def panel_row(self) -> int:
        """The elements of a panel for one step."""
        return self.tile.width * self.multiplier.steps

    @property
    def panel_size(self) -> int:
        return self.depth.extent * self.panel_row


def is_tileable(left: Expr, depth: Loop) -> bool:
    """Whether `left` is a load whose index is a part for the row plus a part for the depth."""
    if not isinstance(left, Load) or left.dtype is not DType.f32:
        return False
    return all(digit.source == depth or depth not in digit.source.index.loops for digit, _ in left.index.terms)


def emit_tiles(scope: VectorScope, product: Product, tiles: Span, panels: Span, *, prefetch: bool = False) -> None:
    """The given row tiles times the given panels. With `prefetch`, as many panels after those are fetched meanwhile."""
    function, tile, rows = scope.function, product.tile, product.row.extent
    finish, origin, together = product.finish, Loop("tile_origin", rows), product.panels_at_once
    if isinstance(finish, Load):
        sums = finish
    else:
        registers = function.local("sums", product.multiplier.sums, tile.height * tile.width * together)
        sums = load(registers, (product.row.index - origin.index) * (tile.width * together))

    with function.span(*tiles, "tile") as number:
        first_row = function.bind(tile.first_row(rows, number))
        scope = scope.at(origin, first_row)
        further = _steps_with_excess(scope, product, first_row)
        runs = panels if together == 1 else (quotient(panels[0], together), quotient(panels[1], together))
        with function.span(*runs, "run") as run:
            with function.loop(together, "panel") as in_run:
                panel = function.bind(run * together + in_run)
                right = function.bind(scope.index(product.right_start) + panel * lift(product.panel_size))
                ahead = _Prefetch.of(scope, product, right, number, tiles, panels) if prefetch else None
                column = (panel if sums is finish else in_run) * tile.width
                for numbers in _rows_of_tile(scope, tile, rows, number, first_row):
                    _multiply(
                        scope, product, [scope.at(product.row, x) for x in numbers], right, ahead, further, sums, column
                    )
            if isinstance(finish, Load):
                return
            for case, first, lane in column_cases(scope, product.columns, tile.width * together, run):
                store = finish(load(sums.buffer, sums.index + lane.index), first + lane.index)
                with function.span(first_row, tile.first_row(rows, number + 1), "row") as row:
                    if product.prefetches_rows:
                        later = case.at(product.row, least(row + tile.height, rows - 1))
                        _prefetch_run(later, lane, store, but=sums.buffer)
                    emit_nest(case.at(product.row, row), [lane], store)


def _steps_with_excess(scope: VectorScope, product: Product, first_row: Term) -> Steps | None:
    if not product.excess:
        return None
    rows = (least(first_row + n, product.row.extent - 1) for n in range(product.tile.height))
    starts = [product.row_start(scope.at(product.row, row)) for row in rows]
    return product.excess.find(scope, starts, product.depth, product.along_depth)


def _prefetch_run(scope: VectorScope, lane: Loop, store: Store, but: Buffer) -> None:
    """The lines that `store` touches along `lane`, less those of constants and of the buffer `but`."""
    for place in (load(store.buffer, store.position), *store.value.loads()):
        if place.buffer != but and not place.buffer.is_constant and place.index.stride(lane) == 1:
            start = scope.function.bind(scope.at(lane, 0).index(place.index))
            for offset in range(0, 1 if is_open(lane.extent) else lane.extent, LINE):
                scope.prefetch(place.buffer, start + offset)


def _rows_of_tile(scope: VectorScope, tile: Tile, rows: int, number: Term, first: Term) -> Iterator[list[Term]]:
    """Each list of rows that tile `number` may have, inside the branch in which it does.

    The last tile of open rows repeats its last row. It is as flat as can be without waiting for its own sums.
    """
    if is_open(rows):
        tall, short = tile.height, min(max(2 * _FMA_LATENCY // tile.vectors, 1), tile.height)
        is_tall = lift(rows) - first > short if short < tall else None
    else:
        short, tall_tiles = divmod(rows, tile.count(rows))
        tall, is_tall = short + 1, number < tall_tiles if tall_tiles else None

    def of_height(height: int) -> list[Term]:
        return [least(first + n, rows - 1) if is_open(rows) else first + n for n in range(height)]

    if is_tall is not None:
        with scope.function.when(is_tall):
            yield of_height(tall)
    with nullcontext() if is_tall is None else scope.function.otherwise():
        yield of_height(short)


@dataclass(frozen=True)
class _Prefetch:
    """The tiles that use a panel share the fetching of a later one, so that memory is busy all the time."""

    start: Term
    step: Term
    """Elements for each step of the depth."""

    @staticmethod
    def of(scope: VectorScope, product: Product, right: Term, number: Term, tiles: Span, panels: Span) -> "_Prefetch":
        count = i64(tiles[1]) - i64(tiles[0])
        step = scope.function.bind(tirx.truncdiv(count + (product.panel_row - 1), count))
        later = right + (i64(panels[1]) - i64(panels[0])) * lift(product.panel_size)
        offset = least((number - tiles[0]) * step, product.panel_row - step) * lift(product.depth.extent)
        return _Prefetch(scope.function.bind(later + offset), step)


def _multiply(
    scope: VectorScope,
    product: Product,
    rows: list[VectorScope],
    right: Term,
    ahead: _Prefetch | None,
    further: Steps | None,
    target: Load,
    column: Term | int,
) -> None:
    """One tile. Each of its `rows` ends up at that `column` of the row that starts at `target`."""
    function, tile, left = scope.function, product.tile, product.left
    along_depth, row_starts = product.along_depth, list(map(product.row_start, rows))
    first_target = function.bind(rows[0].index(target.index) + column)
    target_stride = lift(target.index.stride(product.row))
    *outer, inner = split_at_digits(product.depth, along_depth.digits())
    along_depth, depth = along_depth.substitute({product.depth: flat([*outer, inner])}), flat([*outer, inner])
    most = min(scope.isa.unrolling, limits(inner.extent)[1])
    unrolling = next((count for count in (most, most - 1) if count > 1 and divides(count, inner.extent)), most)
    rounds, rest = divmod(inner.extent, unrolling)
    multiplier = product.multiplier
    bands = [row_starts[first : first + multiplier.band] for first in range(0, len(rows), multiplier.band)]
    is_flat = ahead is not None and is_open(product.row.extent) and len(rows) < tile.height  # and may be the only one
    streams = product.streams or is_flat
    itemsize = product.right.dtype.itemsize
    places = {
        (y, x): tirx.Ramp(first_target + (y * target_stride + x * tile.lanes), i64(1), tile.lanes)
        for y, x in itertools.product(range(len(rows)), range(tile.vectors))
    }

    def words(buffer: Buffer, start: Term, count: int) -> Term:
        elements = count * multiplier.steps
        stored = function.read(buffer, tirx.Ramp(start, i64(1), elements) if elements > 1 else start)
        return function.bind(spread(multiplier.as_words(scope, stored, buffer.dtype), tile.lanes))

    def new_totals() -> _Totals:
        zeros = spread(literal(0, multiplier.sums), tile.lanes)
        return [
            [[function.variable(zeros) for _ in range(multiplier.band)] for _ in range(tile.vectors)] for _ in bands
        ]

    def step(scope: VectorScope, multiplier: Multiplier, totals: _Totals) -> None:
        offset, panel_row = function.bind(scope.index(along_depth)), right + scope.index(depth) * product.panel_row
        for line in range(0, product.panel_row * streams, 4 * LINE // itemsize):
            scope.prefetch(product.right, panel_row + (_STREAMED_BYTES // itemsize + line), level=1)
        add(multiplier, totals, left.buffer, offset, panel_row)

    def add(multiplier: Multiplier, totals: _Totals, source: Buffer, offset: Term, panel_row: Term) -> None:
        starts = range(0, product.panel_row, tile.lanes * multiplier.steps)
        vectors = [words(product.right, panel_row + start, tile.lanes) for start in starts]
        for band, of_band in zip(bands, totals, strict=True):
            elements = [words(source, start + offset, 1) for start in band] * (multiplier.band // len(band))
            for vector, cells in zip(vectors, of_band, strict=True):
                added = multiplier.add(scope, [cell.get() for cell in cells], elements, vector)
                for cell, total in zip(cells, added, strict=True):
                    cell.set(total)

    def some_steps(run: VectorScope, first: Term, count: int, multiplier: Multiplier, totals: _Totals) -> None:
        if ahead and not streams:
            run.prefetch(product.right, ahead.start + run.at(inner, first).index(depth) * ahead.step)
        for n in range(count):
            step(run.at(inner, first + n), multiplier, totals)

    def in_short_runs() -> None:
        """The registers have the short sums, and the totals stay in memory."""
        for place in places.values():
            function.write(target.buffer, place, literal(0, DType.i32))
        with scope.over(*outer) as run, function.loop(inner.extent // RUN_WORDS, "k") as counter:
            some_steps(run, counter * RUN_WORDS, RUN_WORDS, SHORT_RUNS, short := new_totals())
            start = unknown(scope, first_target)
            for y, x in places:
                place = tirx.Ramp(start + (y * target_stride + x * tile.lanes), i64(1), tile.lanes)
                total = function.read(target.buffer, place) + SHORT_RUNS.widened(short[y][x][0].get())
                function.write(target.buffer, place, total)

    def step_by_step() -> None:
        totals = new_totals()
        with scope.over(*outer) as run:
            with function.loop(rounds, "k") as counter:
                some_steps(run, counter * unrolling, unrolling, multiplier, totals)
            if is_open(rest):
                with function.span(rounds * unrolling, inner.extent, "k") as counter:
                    step(run.at(inner, counter), multiplier, totals)
            else:
                for n in range(rest):
                    step(run.at(inner, rounds * unrolling + n), multiplier, totals)
        if product.excess and further:
            for number in further.each(function):
                offset = function.bind(scope.at(product.depth, number).index(product.along_depth))
                panel_row = right + number * product.panel_row
                add(product.excess.multiplier, totals, product.excess.buffer, offset, panel_row)
        for (y, x), place in places.items():
            in_rows = multiplier.in_rows([cell.get() for cell in totals[y // multiplier.band][x]])
            function.write(target.buffer, place, in_rows[y % multiplier.band])

    # Inline, an epilogue's constants would push the totals out of the registers.
    if product.has_short_runs and divides(RUN_WORDS, inner.extent):
        with function.when(differs(scope.nested().value(product.has_short_runs), 0)), function.outlined("tile"):
            in_short_runs()
        with function.otherwise(), function.outlined("tile"):
            step_by_step()
    else:
        with function.outlined("tile"):
            step_by_step()


def column_cases(
    scope: VectorScope, columns: int, width: int, number: Term
) -> Iterator[tuple[VectorScope, Index, Loop]]:
    """Run `number` of `width` columns is whole, or is the shorter last one. Gives each case's first column and loop."""
    whole, rest = divmod(columns, width)
    if whole != 0:
        run = Loop("run", whole)
        with scope.function.when(number < lift(whole)) if rest != 0 else nullcontext():
            yield scope.at(run, number), run.index * width, Loop("lane", width)
    if rest != 0:
        with scope.function.otherwise() if whole != 0 else nullcontext():
            yield scope.nested(), Index(whole * width), Loop("lane", rest)
