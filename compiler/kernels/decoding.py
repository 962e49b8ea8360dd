"""The elements of quantised blocks, as expressions. Every target decodes by these."""

from collections.abc import Callable, Sequence
from functools import reduce

from foldwise.compiler.ir import DType
from foldwise.compiler.ir.index import Index
from foldwise.compiler.kernels.expressions import Call, Expr, Literal, Position, call, cast, guarded
from foldwise.compiler.ops.blocks import Bits, BlockFormat, Factor, Integers


class Block:
    """One block, wherever `byte` finds the byte at each offset in it."""

    def __init__(self, format: BlockFormat, byte: Callable[[Index], Expr]) -> None:
        self.format, self._byte = format, byte

    def element(self, number: Index) -> Expr:
        format, group = self.format, number // self.format.group
        quant = cast(self._integer(format.quants, number), DType.f32)
        scaled = call("mul", self.factor(format.scale, group), quant)
        return call("add", scaled, self.factor(format.offset, group)) if format.offset else scaled

    def factor(self, factor: Factor, group: Index) -> Expr:
        value = self._power_of_two(factor.start) if factor.is_exponent else cast(self.half(factor.start), DType.f32)
        if factor.parts:
            value = call("mul", value, cast(self._one_of(factor.parts, group), DType.f32))
        return call("neg", value) if factor.is_negated else value

    def half(self, start: int) -> Expr:
        low, high = (cast(self._byte(Index(start + n)), DType.u16) for n in (0, 1))
        return _from_bits(call("or", low, _apply("shl", high, 8)), DType.f16)

    def _power_of_two(self, start: int) -> Expr:
        exponent = self._unsigned(Index(start))
        subnormal = call("shl", Literal(DType.u32, 1 << 21), exponent)
        bits = call("select", _is_below(exponent, 2), subnormal, _apply("shl", _apply("sub", exponent, 1), 23))
        return _from_bits(bits, DType.f32)

    def _one_of(self, parts: Sequence[Integers], number: Index) -> Expr:
        share = self.format.groups // len(parts)
        *first, last = (self._integer(part, number % share) for part in parts)
        for position, value in reversed(list(enumerate(first))):
            last = guarded(number // share - position, 1, value, last)
        return last

    def _integer(self, integers: Integers, number: Index) -> Expr:
        fields, width = [], 0
        for field in integers.fields:
            fields.append(_apply("shl", self._field(field, number), width))
            width += field.width
        bits = reduce(lambda low, high: call("or", low, high), fields)
        if integers.table:
            return _entry(integers.table, bits)
        return _apply("sub", cast(bits, DType.i8 if integers.is_signed else DType.i32), integers.zero)

    def _field(self, field: Bits, number: Index) -> Expr:
        byte, bit = field.locate(number)
        amount = cast(Position(DType.i64, bit), DType.u32) if bit.terms else Literal(DType.u32, bit.offset)
        return _apply("and", call("shr", self._unsigned(byte), amount), (1 << field.width) - 1)

    def _unsigned(self, offset: Index) -> Expr:
        return cast(self._byte(offset), DType.u32)


def _entry(table: Sequence[int], number: Expr) -> Expr:
    """The table is signed bytes, held four to a literal."""
    *first, last = (
        Literal(DType.u32, int.from_bytes(bytes(entry % 256 for entry in table[start : start + 4]), "little"))
        for start in range(0, len(table), 4)
    )
    word: Expr = last
    for position, literal in reversed(list(enumerate(first, 1))):
        word = call("select", _is_below(number, 4 * position), literal, word)
    return cast(call("shr", word, _apply("shl", _apply("and", number, 3), 3)), DType.i8)


def _apply(function: str, x: Expr, amount: int) -> Expr:
    """For functions that an amount of 0 leaves idle."""
    return call(function, x, Literal(x.dtype, amount)) if amount else x


def _is_below(x: Expr, bound: int) -> Expr:
    return Call(DType.bool, "lt", args=(x, Literal(x.dtype, bound)))


def _from_bits(x: Expr, dtype: DType) -> Expr:
    return Call(dtype, "from_bits", args=(x,))
