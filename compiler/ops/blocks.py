"""ggml's quantised formats, as data. A row is a series of blocks, and an element is `scale * quant + offset`."""

from dataclasses import dataclass
from typing import TypeVar

from foldwise.compiler.ir.index import Index

Number = TypeVar("Number", int, Index)


@dataclass(frozen=True)
class Bits:
    """A series of `width`-bit fields from byte `start` on.

    `run` neighbouring fields lie in as many neighbouring bytes, at bit `shift`. The next run takes the higher bits of
    the same bytes, until those are full.
    """

    start: int
    width: int
    run: int = 1
    shift: int = 0

    def locate(self, number: Number) -> tuple[Number, Number]:
        """The byte and the bit at which that field starts."""
        runs, in_a_byte = number // self.run, 8 // self.width
        byte = runs // in_a_byte * self.run + number % self.run + self.start
        return byte, runs % in_a_byte * self.width + self.shift


@dataclass(frozen=True)
class Integers:
    """Each is its `fields`, lowest bits first, less `zero`; or, if there is a `table`, that entry of it."""

    fields: tuple[Bits, ...]
    zero: int = 0
    is_signed: bool = False
    table: tuple[int, ...] = ()

    @property
    def width(self) -> int:
        return sum(field.width for field in self.fields)


@dataclass(frozen=True)
class Factor:
    """A block's f16 at byte `start`, times an integer for each group. Each of `parts` has an equal share of those."""

    start: int
    parts: tuple[Integers, ...] = ()
    is_negated: bool = False
    is_exponent: bool = False
    """It is no f16, but one byte `e` that stands for `2 ** (e - 128)`."""


@dataclass(frozen=True)
class BlockFormat:
    size: int
    """In elements."""
    nbytes: int
    quants: Integers
    scale: Factor
    offset: Factor | None = None
    group: int = 32
    """The elements that share one scale and one offset."""

    @property
    def groups(self) -> int:
        return self.size // self.group


def _integers(*fields: Bits, zero: int = 0) -> Integers:
    return Integers(fields, zero)


def _signed_bytes(start: int) -> Integers:
    return Integers((Bits(start, 8),), is_signed=True)


_K_SCALES = Factor(0, (_integers(Bits(4, 6, 4)), _integers(Bits(12, 4, 4), Bits(4, 2, 4, 6))))
_K_OFFSETS = Factor(2, (_integers(Bits(8, 6, 4)), _integers(Bits(12, 4, 4, 4), Bits(8, 2, 4, 6))), is_negated=True)
_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

FORMATS: dict[str, BlockFormat] = {
    "q4_0": BlockFormat(32, 18, _integers(Bits(2, 4, 16), zero=8), Factor(0)),
    "q4_1": BlockFormat(32, 20, _integers(Bits(4, 4, 16)), Factor(0), Factor(2)),
    "q5_0": BlockFormat(32, 22, _integers(Bits(6, 4, 16), Bits(2, 1), zero=16), Factor(0)),
    "q5_1": BlockFormat(32, 24, _integers(Bits(8, 4, 16), Bits(4, 1)), Factor(0), Factor(2)),
    "q8_0": BlockFormat(32, 34, _signed_bytes(2), Factor(0)),
    "q2_k": BlockFormat(
        256,
        84,
        _integers(Bits(16, 2, 32)),
        Factor(80, (_integers(Bits(0, 4, 16)),)),
        Factor(82, (_integers(Bits(0, 4, 16, 4)),), is_negated=True),
        group=16,
    ),
    "q3_k": BlockFormat(
        256,
        110,
        _integers(Bits(32, 2, 32), Bits(0, 1, 32), zero=4),
        Factor(108, (_integers(Bits(96, 4, 8), Bits(104, 2, 4), zero=32),)),
        group=16,
    ),
    "q4_k": BlockFormat(256, 144, _integers(Bits(16, 4, 32)), _K_SCALES, _K_OFFSETS),
    "q5_k": BlockFormat(256, 176, _integers(Bits(48, 4, 32), Bits(16, 1, 32)), _K_SCALES, _K_OFFSETS),
    "q6_k": BlockFormat(
        256, 210, _integers(Bits(0, 4, 64), Bits(128, 2, 32), zero=32), Factor(208, (_signed_bytes(192),)), group=16
    ),
    "iq4_nl": BlockFormat(32, 18, Integers((Bits(2, 4, 16),), table=_NON_LINEAR), Factor(0)),
    "mxfp4": BlockFormat(32, 17, Integers((Bits(1, 4, 16),), table=_DOUBLED_E2M1), Factor(0, is_exponent=True)),
}
