"""Exact products of 8-bit integers less their zero points: the `tiled` schedule, on words of several steps.

The tile multiplies what is stored, and the epilogue makes up for the zero points:
`sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b) - zb * sum(a - za)`.
"""

from dataclasses import dataclass, replace

from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.ir.sizes import divides, hint, provably
from foldwise.compiler.kernels.centred import Centred
from foldwise.compiler.kernels.contractions import Contraction, tabulate
from foldwise.compiler.kernels.expressions import Buffer, Expr, Literal, Load, Reduction, call, cast, guarded, load
from foldwise.compiler.kernels.kernel import Operand
from foldwise.compiler.kernels.packing import BytePanels, ColumnSums
from foldwise.compiler.kernels.stores import Store
from foldwise.compiler.ops import FUNCTIONS
from foldwise.schedules.cpu import small_bytes
from foldwise.schedules.cpu.matmul import FEWEST_COLUMNS, widened, write_jobs
from foldwise.schedules.cpu.multipliers import Multiplier, byte_multiplier
from foldwise.schedules.cpu.nests import nest_phase
from foldwise.schedules.cpu.plan import CpuPlan
from foldwise.schedules.cpu.staging import finishing_along_rows, with_staged_left
from foldwise.schedules.cpu.tiles import Product, Tile, tiles_for

_NO_ZERO: Expr = Literal(DType.i32, 0)


@dataclass(frozen=True)
class Bytes:
    left: Centred
    right: Centred
    left_zero: Expr
    """Of the product's `batch` and `row`."""
    right_zero: Expr
    """Of its `batch` and `column`."""


def find_bytes(plan: CpuPlan) -> Bytes | str:
    product = Contraction(plan.kernel)
    left, right = map(Centred.of, plan.kernel.operands)
    if not (left and right and left.has_narrow_zero):
        return "its operands are not 8-bit integers"
    if plan.machine.shares_weights:
        return "shared weights cannot be shifted at load"
    if hint(product.column.extent) < FEWEST_COLUMNS:
        return f"it has under {FEWEST_COLUMNS} columns"
    left_zero = left.zero.value if product.conv else product.with_operand(0, left.zero).left
    right_zero = product.with_operand(1, right.zero).right
    if left_zero.loops - {product.batch, product.row} or product.depth in right_zero.loops:
        return "a zero point varies along the depth"
    return Bytes(left, right, left_zero, right_zero)


def write_bytes(plan: CpuPlan, found: Bytes) -> None:
    multiplier = _multiplier(plan, found)
    with finishing_along_rows(plan) as kernel:
        whole, left_zero = _with_stored_left(plan, Contraction(kernel), found, multiplier)
        batch, columns, word = whole.batch, whole.column.extent, Loop("word", whole.depth.extent // multiplier.steps)
        tile = plan.knob("tile", tiles_for(plan.isa, whole.row.extent, columns, multiplier=multiplier))
        plan.notes.append(str(tile))
        panels = _panels(plan, whole, found.right, tile, multiplier.steps)

        corrections, excess, has_short_runs = [], None, None
        if not _is_zero(right_zero := _plus(found.right_zero, _shift(found.right, DType.i8))):
            row_sums = _sums(plan, whole, whole.row, call("sub", cast(whole.left, DType.i32), left_zero))
            corrections.append(call("mul", right_zero, row_sums))
        if isinstance(multiplier, small_bytes.SmallBytes):
            is_needed, has_short_runs = small_bytes.judge(plan, found.right.quants, _channels(Contraction(kernel)))
            floor = small_bytes.floor_under(left_zero, is_needed)
            small, excess = small_bytes.split(plan, whole.kernel.operands[0], floor, is_needed)
            whole, left_zero = whole.with_operand(0, small), _combined("sub", left_zero, floor)
        if not _is_zero(left_zero):
            corrections.append(call("mul", left_zero, _column_sums(plan, whole, found.right)))

        def finish(element: Expr, column: Index) -> Store:
            for each in corrections:
                element = call("sub", element, each.substitute({whole.column: column}))
            return whole.finish(element, column)

        left = whole.left.substitute({whole.depth: word.index * multiplier.steps})
        assert isinstance(left, Load)
        start = batch.index * (panels.size // batch.extent)
        product = Product(tile, whole.row, word, columns, left, panels, start, finish, prefetches_rows=True)
        fitting = (count for count in (4, 2, 1) if divides(count, tile.panels(columns)))
        product = replace(product, multiplier=multiplier, excess=excess, has_short_runs=has_short_runs)
        product = replace(product, panels_at_once=plan.knob("finished", fitting))
        write_jobs(plan, batch, product, widened(product))


def _multiplier(plan: CpuPlan, found: Bytes) -> Multiplier:
    """A few channels are an image's, whose pixels are spread evenly over their range."""
    product, usual = Contraction(plan.kernel), byte_multiplier(plan.isa)
    is_deep = provably(_channels(product) >= 4 * plan.isa.lanes) and provably(
        product.depth.extent <= small_bytes.MOST_DEPTH
    )
    if plan.isa.is_x86 and not plan.isa.has_byte_dots and is_deep and not found.left_zero.loops:
        options = {"small": small_bytes.SmallBytes(DType.u8, DType.i8), "widened": usual}
        return options[plan.knob("bytes", options)]
    return usual


def _with_stored_left(
    plan: CpuPlan, product: Contraction, found: Bytes, multiplier: Multiplier
) -> tuple[Contraction, Expr]:
    """The product of what the tile reads, with channels in whole words, and the zero point that its left has then."""
    dtype, (image, _) = multiplier.left, product.kernel.operands
    zero = row_zero = _NO_ZERO
    if dtype.itemsize > 1:
        left = replace(image, value=cast(image.value, dtype))
    else:
        left, shift = _shifted(found.left, dtype), _shift(found.left, dtype)
        zero, row_zero = _plus(found.left.zero.value, shift), _plus(found.left_zero, shift)
    channels, fill = _channels(product), replace(image, value=cast(zero, dtype))
    right = _shifted(found.right, DType.i8)
    operands = (
        _in_whole_words(left, 2, channels, multiplier.steps, fill),
        _in_whole_words(right, 1, channels, multiplier.steps, replace(right, value=Literal(DType.i8, 0))),
    )
    product = Contraction(replace(product.kernel, operands=operands))
    # Splitting copies it anyway, and can shift it on the way.
    source = found.left.quants if isinstance(multiplier, small_bytes.SmallBytes) else operands[0]
    if not (source.whole_buffer and operands[0] is left and isinstance(product.with_operand(0, source).left, Load)):
        product = with_staged_left(plan, product, dtype, fill.value)
    return product, row_zero


def _channels(product: Contraction) -> int:
    """The steps of the depth that lie together."""
    return product.kernel.operands[0].shape[2] // (product.batch.extent if product.conv else 1)


def _in_whole_words(operand: Operand, axis: int, channels: int, steps: int, fill: Operand) -> Operand:
    """With each run of `channels` along the axis padded to a multiple of `steps`."""
    padded = -(-channels // steps) * steps
    if padded == channels:
        return operand

    def element(*index: Index) -> Expr:
        run, channel = divmod(index[axis], padded)
        inside = (*index[:axis], run * channels + channel.within(channels), *index[axis + 1 :])
        return guarded(channel, channels, operand.at(*inside), fill.at(*inside))

    shape = operand.shape
    return tabulate((*shape[:axis], shape[axis] // channels * padded, *shape[axis + 1 :]), element)


def _panels(plan: CpuPlan, product: Contraction, right: Centred, tile: Tile, steps: int) -> Buffer:
    columns = product.column.extent
    panel, word = Loop("panel", tile.panels(columns)), Loop("word", product.depth.extent // steps)
    *_, lane, step = loops = [product.batch, panel, word, Loop("lane", tile.width), Loop("step", steps)]
    size = product.batch.extent * panel.extent * product.depth.extent * tile.width
    if constant := right.quants.constant:
        packing = BytePanels(tile.width, steps, _channels(Contraction(plan.kernel)))
        return plan.packed(constant, packing, DType.i8, size)
    column, panels = flat([panel, lane]), plan.workspace(DType.i8, size)
    element = product.right.substitute({product.depth: flat([word, step]), product.column: column.within(columns)})
    nest_phase(plan, loops, Store(panels, flat(loops), guarded(column, columns, element, Literal(DType.i8, 0))))
    return panels


def _column_sums(plan: CpuPlan, product: Contraction, right: Centred) -> Expr:
    if constant := right.quants.constant:
        sums = plan.packed(constant, ColumnSums(), DType.i32, product.batch.extent * product.column.extent)
        return load(sums, flat([product.batch, product.column]))
    return _sums(plan, product, product.column, cast(product.right, DType.i32))


def _sums(plan: CpuPlan, product: Contraction, line: Loop, element: Expr) -> Expr:
    """Over the depth, for each row or column, from a phase of their own."""
    loops, sums = [product.batch, line], plan.workspace(DType.i32, product.batch.extent * line.extent)
    nest_phase(plan, loops, Store(sums, flat(loops), Reduction(DType.i32, "add", (product.depth,), args=(element,))))
    return load(sums, flat(loops))


def _shift(operand: Centred, dtype: DType) -> int:
    """What takes its quants into the range of the other 8-bit type."""
    return int(dtype.limits[0] - operand.quants.value.dtype.limits[0])


def _shifted(operand: Centred, dtype: DType) -> Operand:
    quants = operand.quants
    flipped = call("xor", cast(quants.value, DType.u8), Literal(DType.u8, 0x80))
    return replace(quants, value=cast(flipped, dtype)) if _shift(operand, dtype) else quants


def _plus(zero: Expr, amount: int) -> Expr:
    return _combined("add", zero, Literal(DType.i32, amount))


def _combined(function: str, a: Expr, b: Expr) -> Expr:
    if isinstance(a, Literal) and isinstance(b, Literal) and abs(a.value) < 2**30:
        return Literal(DType.i32, int(FUNCTIONS[function].evaluate(a.value, b.value)))
    return call(function, a, b)


def _is_zero(zero: Expr) -> bool:
    return isinstance(zero, Literal) and zero.value == 0
