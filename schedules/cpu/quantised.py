"""Products with quantised weights, in integers. Activations are rounded to int8, with a scale for each group.

A few rows decode the weights in registers, as they stream by. More rows decode each panel once, into the cache.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from foldwise.compiler.codegen.terms import Term, bits_as, convert, i64, lanes_of, least, spread
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Loop, flat
from foldwise.compiler.kernels.contractions import Contraction
from foldwise.compiler.kernels.expressions import Buffer, load
from foldwise.compiler.kernels.packing import Interleaved
from foldwise.compiler.ops import Matmul
from foldwise.compiler.ops.blocks import FORMATS
from foldwise.schedules.cpu.dots import dot_for
from foldwise.schedules.cpu.interleaved import Panel, zero_of
from foldwise.schedules.cpu.nests import emit_nest
from foldwise.schedules.cpu.plan import ALONE, CpuPlan, Team, part
from foldwise.schedules.cpu.staging import finishing_along_rows
from foldwise.schedules.cpu.tiles import column_cases
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.cpu.words import pinned

_VECTORS = 2  # at any count of rows, so that all share one packed copy
_LINE_BYTES = 64
_SCALE, _SUM, _START, _MULTIPLIERS = range(4)


def suits_integers(plan: CpuPlan) -> bool:
    kernel = plan.kernel
    is_quantised = isinstance(kernel.anchor, Matmul) and kernel.operands[1].quantised is not None
    is_allowed = plan.machine.precision != "exact" and plan.isa.architecture == "x86_64"
    return is_quantised and is_allowed and kernel.anchor_dtype is DType.f32


def write_quantised(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        _Schedule(plan, Contraction(kernel)).write()


@dataclass(frozen=True)
class _Group:
    """The weights of one group. `words(n)` has a vector for each of `_VECTORS`, as has each of `factors()`."""

    number: Term
    words: Callable[[int], list[Term]]
    factors: Callable[[], list[list[Term]]]


class _Schedule:
    def __init__(self, plan: CpuPlan, product: Contraction) -> None:
        matrices = product.kernel.operands[1].quantised
        assert matrices
        self.plan, self.product, self.matrix = plan, product, matrices.matrix
        self.format = format = FORMATS[matrices.format]
        self.dot = dot_for(plan.isa, zero_of(format), format.group)
        self.lanes, self.width = plan.isa.lanes, _VECTORS * plan.isa.lanes
        self.words = format.group // 4
        self.record_words = self.words + _MULTIPLIERS + self.dot.chains

        rows, depth, columns = product.row.extent, product.depth.extent, product.column.extent
        heights = range(min(rows, 4 if plan.isa.registers == 16 else 6), 0, -1)
        self.height = plan.knob("height", sorted(heights, key=lambda height: -(-rows // height) * (height + 0.5)))
        self.tile, self.group = Loop("tile", -(-rows // self.height)), Loop("group", depth // format.group)
        self.panel, self.block = Loop("panel", -(-columns // self.width)), Loop("block", depth // format.size)
        self.block_bytes = format.nbytes * self.width
        size = matrices.blocks.size // columns * self.panel.extent * self.width
        self.packed = plan.packed(
            matrices.blocks, Interleaved(matrices.format, self.width, columns, depth), DType.u8, size
        )
        plan.notes += [matrices.format, f"{self.height}x{self.width}"]

    def write(self) -> None:
        plan, batch, tile = self.plan, self.product.batch, self.tile
        size = tile.extent * self.group.extent * self.height * self.record_words
        if tile.extent > 1:
            rounded = plan.workspace(DType.i32, batch.extent * size)
            cycles = batch.extent * self.product.row.extent * self.product.depth.extent
            with plan.phase(plan.workers_for(cycles)) as (scope, team):
                self._round_activations(scope, rounded, [batch, tile], team)

        weights = batch.extent * self.panel.extent * self.width * self.product.depth.extent
        workers = plan.workers_for(weights * max(self.product.row.extent / (4 * self.lanes), 1 / 4))
        shares = min(workers // math.gcd(workers, batch.extent), self.panel.extent)
        with plan.phase(workers) as (scope, team), team.loops(scope.function, [batch.extent, shares]) as (item, share):
            scope = scope.at(batch, item)
            if tile.extent == 1:
                rounded = plan.scratch(scope, team, DType.i32, size)
                self._round_activations(scope, rounded, [], ALONE)
            with scope.function.span(*part(self.panel.extent, shares, share), "panel") as panel:
                scope = scope.at(self.panel, panel)
                if tile.extent == 1:
                    self._multiply(scope.at(tile, 0), rounded, [], self._streamed)
                else:
                    groups = self._unpack(scope, team)
                    with scope.over(tile) as at_tile:
                        self._multiply(at_tile, rounded, [batch, tile], groups)

    def _record(self, scope: VectorScope, outer: list[Loop], group: Term, row: Term | int) -> Term:
        """Where a row's rounded group is: its `words`, and then `_SCALE`, `_SUM`, `_START` and `_MULTIPLIERS`."""
        groups = scope.index(flat(outer)) * self.group.extent + group
        return (groups * self.height + row) * self.record_words

    def _round_activations(self, scope: VectorScope, rounded: Buffer, outer: list[Loop], team: Team) -> None:
        """A tile that overhangs repeats the last row."""
        function, product, size = scope.function, self.product, self.format.group
        lane = Loop("lane", size)
        element = product.left.substitute({product.depth: flat([self.group, lane])})
        counts = [*(loop.extent for loop in outer), self.height, self.group.extent]
        with team.loops(function, counts) as (*counters, row, group):
            for loop, counter in zip(outer, counters, strict=True):
                scope = scope.at(loop, counter)
            first_row = scope.index(self.tile.index) * self.height
            scope = scope.at(product.row, least(first_row + row, product.row.extent - 1)).at(self.group, group)
            x = function.bind(spread(scope.across(lane, 0, size).value(element), size))

            each, record = self.dot.round(scope, x), function.bind(self._record(scope, outer, group, row))
            total = each.scale * convert(each.total, "float32") if self.format.offset else None
            extras = {_SCALE: each.scale, _SUM: total, _START: each.start, _MULTIPLIERS: each.multipliers}
            for place, words in [(0, each.words), *((self.words + place, words) for place, words in extras.items())]:
                if words is not None:
                    lanes = (
                        tirx.Ramp(record + place, i64(1), lanes_of(words)) if lanes_of(words) > 1 else record + place
                    )
                    function.write(rounded, lanes, bits_as(words, "int32"))

    def _decoded(self, scope: VectorScope, ahead: int = 0) -> Iterator[_Group]:
        """Each group of the scope's panel, inside the loop over its blocks. It prefetches `ahead` bytes on."""
        format = self.format
        matrix = Loop("matrix", self.packed.size // (self.panel.extent * self.block.extent * self.block_bytes))
        start = flat([matrix, self.panel, self.block]) * self.block_bytes
        with scope.at(matrix, scope.index(self.matrix)).over(self.block) as scope:
            panel = Panel(scope, format, self.packed, start, self.width)
            lines = range(ahead, ahead + self.block_bytes, _LINE_BYTES) if ahead else range(0)
            for group in range(format.groups):
                for offset in lines[group :: format.groups]:
                    scope.prefetch(self.packed, scope.index(start) + offset, level=1)
                number = scope.index(self.block.index) * format.groups + group
                yield _Group(number, partial(panel.quants, group), partial(panel.factors, group))

    def _streamed(self, scope: VectorScope) -> Iterator[_Group]:
        return self._decoded(scope, self.plan.knob("ahead", [2048, 0, 1024, 4096]))

    def _unpack(self, scope: VectorScope, team: Team) -> Callable[[VectorScope], Iterator[_Group]]:
        """Decode the scope's panel into scratch memory. Gives what reads it back, and meanwhile fetches the next."""
        function, count = scope.function, self.words + 1 + bool(self.format.offset)
        unpacked = self.plan.scratch(scope, team, DType.i32, self.group.extent * count * self.width)

        def places(group: Term, number: int) -> list[Term]:
            first = (group * count + number) * self.width
            return [tirx.Ramp(first + vector * self.lanes, i64(1), self.lanes) for vector in range(_VECTORS)]

        with function.outlined("unpack"):
            for group in self._decoded(scope):
                for number, vectors in enumerate([*map(group.words, range(self.words)), *group.factors()]):
                    for place, vector in zip(places(group.number, number), vectors, strict=True):
                        function.write(unpacked, place, bits_as(vector, "int32"))

        panel_bytes = self.block.extent * self.block_bytes
        lines = -(-panel_bytes // (_LINE_BYTES * self.tile.extent * self.group.extent))

        def read_back(scope: VectorScope) -> Iterator[_Group]:
            next_panel = (scope.index(self.matrix * self.panel.extent + self.panel.index) + 1) * panel_bytes
            with scope.over(self.group) as scope:
                group = scope.index(self.group.index)
                done = least(scope.index(flat([self.tile, self.group])) * (lines * _LINE_BYTES), panel_bytes)
                for line in range(lines):
                    scope.prefetch(self.packed, next_panel + done + line * _LINE_BYTES)

                def words(number: int) -> list[Term]:
                    return [function.bind(function.read(unpacked, place)) for place in places(group, number)]

                factors = range(self.words, count)
                yield _Group(group, words, lambda: [[bits_as(each, "float32") for each in words(n)] for n in factors])

        return read_back

    def _multiply(
        self, scope: VectorScope, rounded: Buffer, outer: list[Loop], groups: Callable[[VectorScope], Iterator[_Group]]
    ) -> None:
        """One tile, and its epilogue."""
        function, product, rows = scope.function, self.product, range(self.height)
        stored = function.local("sums", DType.f32, self.height * self.width)
        with function.outlined("tile"):
            zeros = spread(tirx.const(0, "float32"), self.lanes)
            sums = [[function.variable(zeros) for _ in range(_VECTORS)] for _ in rows]
            for group in groups(scope):
                records = [function.bind(self._record(scope, outer, group.number, row)) for row in rows]
                for row_sums, terms in zip(sums, self._terms(scope, rounded, records, group), strict=True):
                    for total, pairs in zip(row_sums, terms, strict=True):
                        for a, b in pairs:
                            total.set(scope.arithmetic.fma(a, b, total.get()))
            for number, total in enumerate(total for row_sums in sums for total in row_sums):
                function.write(stored, tirx.Ramp(i64(number * self.lanes), i64(1), self.lanes), total.get())

        first_row, in_tile = function.bind(scope.index(self.tile.index) * self.height), Loop("in_tile", self.height)
        for case, first, lane in column_cases(scope, product.column.extent, self.width, scope.index(self.panel.index)):
            store = product.finish(load(stored, in_tile.index * self.width + lane.index), first + lane.index)
            with function.loop(least(self.height, product.row.extent - first_row), "row") as row:
                emit_nest(case.at(in_tile, row).at(product.row, first_row + row), [lane], store)

    def _terms(
        self, scope: VectorScope, rounded: Buffer, records: list[Term], group: _Group
    ) -> list[list[list[tuple[Term, Term]]]]:
        """For each row and vector, the pairs whose products this group adds to the sum."""
        function, dot = scope.function, self.dot

        def repeated(record: Term, place: int) -> Term:
            return function.bind(spread(function.read(rounded, record + place), self.lanes))

        def added(sums: Sequence[Term | None], weights: list[Term], record: Term, step: int) -> list[Term]:
            activations = repeated(record, step)
            return [pinned(function, dot.add(*each, activations)) for each in zip(sums, weights, strict=True)]

        totals = [[repeated(record, self.words + _START)] * _VECTORS for record in records]
        if dot.chains == 1:  # the sums stay in registers while the weights go by
            for step in range(self.words):
                weights = group.words(step)
                totals = [added(sums, weights, record, step) for sums, record in zip(totals, records, strict=True)]
            totals = [[dot.finish(each, None) for each in sums] for sums in totals]
        for chain in range(dot.chains if dot.chains > 1 else 0):  # its weights stay while the rows go by
            steps = {step: group.words(step) for step in range(chain, self.words, dot.chains)}
            for record, row in zip(records, totals, strict=True):
                sums: Sequence[Term] = [None] * _VECTORS
                for step, weights in steps.items():
                    sums = added(sums, weights, record, step)
                multipliers = repeated(record, self.words + _MULTIPLIERS + chain)
                row[:] = [pinned(function, a + dot.finish(b, multipliers)) for a, b in zip(row, sums, strict=True)]

        scales, *offsets = group.factors()
        terms = []
        for record, row in zip(records, totals, strict=True):
            scale = bits_as(repeated(record, self.words + _SCALE), "float32")
            terms.append([[(convert(t, "float32"), s * scale)] for t, s in zip(row, scales, strict=True)])
            for vectors in offsets:
                total = bits_as(repeated(record, self.words + _SUM), "float32")
                for pairs, offset in zip(terms[-1], vectors, strict=True):
                    pairs.append((offset, total))
        return terms
