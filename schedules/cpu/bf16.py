"""Operands that are bf16, or may be rounded to it: the tile takes two steps with each instruction, and sums in f32."""

from dataclasses import replace

from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Loop
from foldwise.compiler.kernels.contractions import Contraction
from foldwise.compiler.kernels.expressions import Load
from foldwise.compiler.kernels.packing import PairedPanels
from foldwise.schedules.cpu.matmul import against_tiles, write_jobs
from foldwise.schedules.cpu.multipliers import Bf16Pairs
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.staging import finishing_along_rows, with_staged_left
from foldwise.schedules.cpu.tiles import Product, tiles_for


def against_pairs(plan: CpuPlan) -> str | None:
    """A pair of steps must be a pair of neighbouring channels."""
    is_rounded = all(each.value.dtype is DType.bf16 for each in plan.kernel.operands)
    if plan.machine.precision != "bf16" and not (is_rounded and plan.machine.precision != "exact"):
        return 'precision is not "bf16"'
    if not plan.isa.has_bf16_dots:
        return "the processor has no bf16 products"
    if plan.machine.shares_weights:
        return "shared weights cannot be rounded at load"
    if objection := against_tiles(plan):
        return objection
    (left, weights), product = plan.kernel.operands, Contraction(plan.kernel)
    if weights.constant is None:
        return "its weights are not constant"
    channels = left.shape[2] // (product.batch.extent if product.conv else 1)
    is_paired = channels % 2 == 0 and channels >= plan.isa.lanes
    return None if is_paired else f"it needs an even count of at least {plan.isa.lanes} channels"


def write_pairs(plan: CpuPlan) -> None:
    with finishing_along_rows(plan) as kernel:
        whole = with_staged_left(plan, Contraction(kernel), DType.bf16)
        batch, columns, weights = whole.batch, whole.column.extent, kernel.operands[1].constant
        pair = Loop("pair", whole.depth.extent // 2)
        first = whole.left.substitute({whole.depth: pair.index * 2})
        assert isinstance(first, Load) and weights
        tile = plan.knob("tile", tiles_for(plan.isa, whole.row.extent, columns))
        plan.notes.append(str(tile))
        size = tile.panels(columns) * whole.depth.extent * tile.width
        panels = plan.packed(weights, PairedPanels(tile.width), DType.bf16, size * batch.extent)
        product = Product(tile, whole.row, pair, columns, first, panels, batch.index * size, whole.finish, True)
        write_jobs(plan, batch, replace(product, multiplier=Bf16Pairs(DType.bf16, DType.bf16)))
