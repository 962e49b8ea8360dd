"""One level of Strassen's algorithm: seven products of halves in place of eight.

A patch is two neighbouring rows. The depth is cut in the middle, and each block of columns is too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from foldwise.compiler.codegen.terms import Term, least
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop
from foldwise.compiler.kernels import strassen
from foldwise.compiler.kernels.contractions import Contraction
from foldwise.compiler.kernels.expressions import Expr, Literal, call, cast, guarded, load
from foldwise.compiler.kernels.packing import Packing, StrassenPanels
from foldwise.schedules.cpu.bilinear import Bilinear, Points, choose, may_transform, write_bilinear
from foldwise.schedules.cpu.nests import emit_nest
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.staging import finishing_along_rows, with_contiguous_left
from foldwise.schedules.cpu.tiles import LINE, column_cases
from foldwise.schedules.cpu.vectors import VectorScope


@dataclass(frozen=True)
class Strassen(Bilinear):
    least_gain = 1.04

    @property
    def points(self) -> int:
        return len(strassen.LEFT)

    @property
    def loops(self) -> tuple[Loop, Loop, Loop]:
        whole = Contraction(self.kernel)
        patches, depth, columns = (-(-loop.extent // 2) for loop in (whole.row, whole.depth, whole.column))
        return Loop("patch", patches), Loop("half_depth", depth), Loop("half_column", columns)

    def packing(self, width: int, panels: int) -> Packing:
        return StrassenPanels(width, panels)

    def transform_input(self, scope: VectorScope, points: Points) -> None:
        whole, (patch, depth, _) = Contraction(self.kernel), self.loops

        def quarter(row: Index, half: int) -> Expr:
            place = {whole.row: row.within(whole.row.extent), whole.depth: depth.index + half * depth.extent}
            return guarded(row, whole.row.extent, cast(whole.left.substitute(place), DType.f32), Literal(DType.f32, 0))

        quarters = [quarter(patch.index * 2 + row, half) for row in (0, 1) for half in (0, 1)]
        with scope.in_vectors(depth, LINE) as line:
            for point, signs in enumerate(strassen.LEFT):
                target = points(Index(point), depth.index)
                line.write(target.buffer, target.index, line.value(_signed_sum(signs, quarters)))

    def transform_output(self, scope: VectorScope, points: Points, block: Term, width: int) -> None:
        whole, function, patch = Contraction(self.kernel), scope.function, self.loops[0]
        rows, column = scope.regrouping("rows", 4 * width), Loop("half_column", width)
        products = [points(Index(point), column.index) for point in range(self.points)]
        with scope.in_vectors(column, scope.isa.lanes) as vector:
            for quarter, signs in enumerate(strassen.RESULT):
                vector.write(rows, column.index + quarter * width, vector.value(_signed_sum(signs, products)))

        first_row, half = function.bind(scope.index(patch.index * 2)), Loop("half", 2)
        with function.loop(least(2, whole.row.extent - first_row), "row") as counter:
            row = scope.at(half, counter).at(whole.row, first_row + counter)
            for case, first, lane in column_cases(row, whole.column.extent, 2 * width, block):
                element = load(rows, half.index * (2 * width) + lane.index)
                emit_nest(case, [lane], whole.finish(element, first + lane.index))

    def __str__(self) -> str:
        return "one level"


def _signed_sum(signs: Sequence[int], terms: Sequence[Expr]) -> Expr:
    (_, total), *others = sorted(
        (each for each in zip(signs, terms, strict=True) if each[0]), key=lambda each: -each[0]
    )
    for sign, term in others:
        total = call("add" if sign > 0 else "sub", total, term)
    return total


def pays(plan: CpuPlan) -> bool:
    if not may_transform(plan) or plan.kernel.operands[1].value.dtype is not DType.f32:
        return False  # 16-bit weights would take 3.5 times the memory
    whole = Contraction(plan.kernel)
    if (whole.conv and set(whole.conv.kernel) != {1}) or whole.depth.extent % 2 or whole.depth.extent < 2 * LINE:
        return False
    return choose(plan, "strassen", [Strassen(plan.kernel)]) is not None


def write_strassen(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        write_bilinear(plan, Strassen(with_contiguous_left(plan, kernel)))
