"""Decodes a panel of `packing.Interleaved` blocks in registers: each lane of a vector is one column."""

from dataclasses import dataclass, replace
from functools import reduce

from tvm import tirx

from foldwise.compiler.codegen.terms import Term, i64
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index, Loop
from foldwise.compiler.kernels.decoding import Block
from foldwise.compiler.kernels.expressions import Buffer, Expr, Literal, call, load
from foldwise.compiler.ops.blocks import Bits, BlockFormat
from foldwise.schedules.cpu.math import pick
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.cpu.words import instruction, viewed

_EACH_BYTE = 0x01010101
_SPREADER = 0x00204081  # times four bits, it puts one at the foot of each byte


def zero_of(format: BlockFormat) -> int:
    """What `Panel.quants` adds to each quant. It is the middle of their range, which keeps sums small."""
    quants = format.quants
    return -min(quants.table) if quants.table else 1 << quants.width - 1


@dataclass(frozen=True)
class Panel:
    """One block of `width` columns, which starts at byte `start` of `packed`."""

    scope: VectorScope
    format: BlockFormat
    packed: Buffer
    start: Index
    width: int

    def quants(self, group: int, step: int) -> list[Term]:
        """Vectors of words, whose unsigned bytes are four elements of the group."""
        return [self._quants(group * self.format.group + 4 * step, first) for first in self._first_columns]

    def factors(self, group: int) -> list[list[Term]]:
        """Vectors of the scale and, if the format has one, of the offset, for quants that `zero_of` has centred."""
        format, column = self.format, Loop("block_column", self.width)
        block = _InterleavedBlock(self, column.index)
        factors = [scale := block.factor(format.scale, Index(group))]
        if format.offset:
            middle = call("mul", scale, Literal(DType.f32, zero_of(format)))
            factors.append(call("add", block.factor(format.offset, Index(group)), middle))
        scopes = [self.scope.across(column, first, self.scope.isa.lanes) for first in self._first_columns]
        return [[scope.value(factor) for scope in scopes] for factor in factors]

    @property
    def _first_columns(self) -> range:
        return range(0, self.width, self.scope.isa.lanes)

    def _quants(self, element: int, column: int) -> Term:
        quants, fields, width = self.format.quants, [], 0
        for field in quants.fields:
            fields.append(self._field(field, element, column) << width)
            width += field.width
        words = reduce(tirx.bitwise_or, fields)
        if quants.table:
            entries = [tirx.const((entry + zero_of(self.format) + 128) % 256 - 128, "int8") for entry in quants.table]
            entries *= self.scope.isa.lanes // 4
            words = instruction("look_up_bytes", "int8", pick(entries, range(len(entries))), viewed(words, "int8"))
        return self.scope.function.bind(
            viewed(words ^ _word(0x80 * _EACH_BYTE) if quants.is_signed else words, "int32")
        )

    def _field(self, field: Bits, element: int, column: int) -> Term:
        (byte, bit), lanes = field.locate(element), self.scope.isa.lanes
        in_word = (byte - field.start) % 4
        first = self.scope.index(self.start) + ((byte - in_word) * self.width + 4 * column)
        words = viewed(self.scope.function.read(self.packed, tirx.Ramp(first, i64(1), 4 * lanes)), "uint32")
        if field.run == 1 and field.width == 1:
            return (words >> 8 * in_word + bit & 0xF) * _word(_SPREADER) & _word(_EACH_BYTE)
        return words >> bit & _word(((1 << field.width) - 1) * _EACH_BYTE)


class _InterleavedBlock(Block):
    def __init__(self, panel: Panel, column: Index) -> None:
        super().__init__(panel.format, lambda offset: load(panel.packed, panel.start + offset * panel.width + column))
        self._panel, self._column = panel, column

    def half(self, start: int) -> Expr:
        panel = self._panel
        halves = replace(panel.packed, dtype=DType.f16, size=panel.packed.size // 2)
        return load(halves, (panel.start + start * panel.width) // 2 + self._column)


def _word(value: int) -> Term:
    return tirx.const(value, "uint32")
