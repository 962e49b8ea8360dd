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

from foldwise.compiler.codegen.terms import Term, i64, least, literal, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat, split_at_digits
from foldwise.compiler.kernels.expressions import Buffer, Expr, Load, load
from foldwise.compiler.kernels.stores import Store
from foldwise.schedules.cpu.machine import InstructionSet
from foldwise.schedules.cpu.nests import emit_nest
from foldwise.schedules.cpu.vectors import VectorScope

CACHE_LINE = 64
_MOST_ROWS = 8  # each takes a general register for its address
_MOST_VECTORS = 8
_FMA_LATENCY = 4

Span = tuple[Term | int, Term | int]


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
        """Tiles differ in height by one row at most, so that none is too flat to be fast."""
        return -(-rows // self.height)

    def first_row(self, rows: int, number: Term | int) -> Term:
        short, tall_tiles = divmod(rows, self.count(rows))
        return i64(number) * short + least(number, tall_tiles)

    def cycles(self, rows: int, columns: int) -> float:
        """For one step of the depth, on a core that starts two FMAs and two loads in a cycle."""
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


def tiles_for(isa: InstructionSet, rows: int, columns: int) -> list[Tile]:
    """The tiles that fit in the registers, fastest first."""

    def fitting() -> Iterator[Tile]:
        for vectors in range(1, _MOST_VECTORS + 1):
            height = min((isa.registers - vectors - 1) // vectors, _MOST_ROWS, rows)
            if height and (vectors - 1) * isa.lanes < columns:
                yield Tile(height, vectors, isa.lanes)

    return sorted(fitting(), key=lambda tile: tile.cycles(rows, columns))


@dataclass(frozen=True)
class Product:
    """`sum(left[row, depth] * right[depth, column] for depth)`, in f32."""

    tile: Tile
    row: Loop
    depth: Loop
    columns: int
    left: Load
    """It passes `is_tileable`."""
    right: Buffer
    right_start: Index
    """Where the `[panels, depth, width]` of this product start."""
    finish: Callable[[Expr, Index], Store]
    """What to do with an element of the product, given its column."""

    @property
    def panel_size(self) -> int:
        return self.depth.extent * self.tile.width


def is_tileable(left: Expr, depth: Loop) -> bool:
    """Whether `left` is a load whose index is a part for the row plus a part for the depth."""
    if not isinstance(left, Load) or left.dtype is not DType.f32:
        return False
    return all(digit.source == depth or depth not in digit.source.index.loops for digit, _ in left.index.terms)


def emit_tiles(scope: VectorScope, product: Product, tiles: Span, panels: Span, *, prefetch: bool = False) -> None:
    """The given row tiles times the given panels. With `prefetch`, as many panels after those are fetched meanwhile."""
    function, tile, rows = scope.function, product.tile, product.row.extent
    short, tall_tiles = divmod(rows, tile.count(rows))
    sums = function.local("sums", DType.f32, tile.height * tile.width)
    with function.span(*tiles, "tile") as number:
        first_row = function.bind(tile.first_row(rows, number))
        with function.span(*panels, "panel") as panel:
            right = function.bind(scope.index(product.right_start) + panel * product.panel_size)
            ahead = _Prefetch.of(scope, product, right, number, tiles, panels) if prefetch else None
            if tall_tiles:
                with function.when(number < tall_tiles):
                    _multiply(scope, product, short + 1, first_row, right, sums, ahead)
            with function.otherwise() if tall_tiles else nullcontext():
                _multiply(scope, product, short, first_row, right, sums, ahead)
            height = tile.first_row(rows, number + 1) - first_row if tall_tiles else short
            _finish(scope, product, sums, first_row, height, panel)


@dataclass(frozen=True)
class _Prefetch:
    """The tiles that use a panel share the fetching of a later one, so that memory is busy all the time."""

    start: Term
    step: Term
    """Elements for each step of the depth."""

    @staticmethod
    def of(scope: VectorScope, product: Product, right: Term, number: Term, tiles: Span, panels: Span) -> "_Prefetch":
        count = i64(tiles[1] - tiles[0])
        step = scope.function.bind(tirx.truncdiv(count + (product.tile.width - 1), count))
        later = right + (panels[1] - panels[0]) * product.panel_size
        offset = least((number - tiles[0]) * step, product.tile.width - step) * product.depth.extent
        return _Prefetch(scope.function.bind(later + offset), step)


def _multiply(
    scope: VectorScope,
    product: Product,
    height: int,
    first_row: Term,
    right: Term,
    sums: Buffer,
    ahead: _Prefetch | None,
) -> None:
    function, tile, left = scope.function, product.tile, product.left
    along_depth = Index.of(term for term in left.index.terms if term[0].source == product.depth)
    rows = (scope.at(product.row, first_row + n) for n in range(height))
    row_starts = [function.bind(row.index(left.index - along_depth)) for row in rows]
    *outer, inner = split_at_digits(product.depth, along_depth.digits())
    along_depth, depth = along_depth.substitute({product.depth: flat([*outer, inner])}), flat([*outer, inner])
    most = min(scope.isa.unrolling, inner.extent)
    unrolling = next((count for count in (most, most - 1) if count > 1 and inner.extent % count == 0), most)
    rounds, rest = divmod(inner.extent, unrolling)

    def step(scope: VectorScope) -> None:
        offset, panel_row = function.bind(scope.index(along_depth)), right + scope.index(depth) * tile.width
        vectors = [_read_vector(scope, product.right, panel_row + n * tile.lanes) for n in range(tile.vectors)]
        for start, row in zip(row_starts, totals, strict=True):
            element = function.bind(spread(function.read(left.buffer, start + offset), tile.lanes))
            for vector, total in zip(vectors, row, strict=True):
                total.set(scope.arithmetic.fma(element, vector, total.get()))

    # Inline, an epilogue's constants would push the totals out of the registers.
    with function.outlined("tile"):
        zeros = spread(literal(0, DType.f32), tile.lanes)
        totals = [[function.variable(zeros) for _ in range(tile.vectors)] for _ in range(height)]
        with scope.over(*outer) as run:
            with function.loop(rounds, "k") as counter:
                if ahead:
                    done = run.at(inner, counter * unrolling).index(depth)
                    run.prefetch(product.right, ahead.start + done * ahead.step)
                for n in range(unrolling):
                    step(run.at(inner, counter * unrolling + n))
            for n in range(rest):
                step(run.at(inner, rounds * unrolling + n))
        for number, total in enumerate(itertools.chain(*totals)):
            function.write(sums, tirx.Ramp(i64(number * tile.lanes), i64(1), tile.lanes), total.get())


def _read_vector(scope: VectorScope, buffer: Buffer, start: Term) -> Term:
    stored = scope.function.read(buffer, tirx.Ramp(start, i64(1), scope.isa.lanes))
    return scope.function.bind(scope.arithmetic.from_stored(stored, buffer.dtype))


def _finish(scope: VectorScope, product: Product, sums: Buffer, first_row: Term, height: Term, panel: Term) -> None:
    row, width = Loop("tile_row", product.tile.height), product.tile.width
    for case, first, lane in column_cases(scope, product.columns, width, panel):
        store = product.finish(load(sums, row.index * width + lane.index), first + lane.index)
        with scope.function.loop(height, "row") as counter:
            emit_nest(case.at(row, counter).at(product.row, first_row + counter), [lane], store)


def column_cases(
    scope: VectorScope, columns: int, width: int, number: Term
) -> Iterator[tuple[VectorScope, Index, Loop]]:
    """Run `number` of `width` columns is whole, or is the shorter last one. Gives each case's first column and loop."""
    whole, rest = divmod(columns, width)
    if whole:
        run = Loop("run", whole)
        with scope.function.when(number < whole) if rest else nullcontext():
            yield scope.at(run, number), run.index * width, Loop("lane", width)
    if rest:
        with scope.function.otherwise() if whole else nullcontext():
            yield scope.nested(), Index(whole * width), Loop("lane", rest)
