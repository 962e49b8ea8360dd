"""An open length times an f32 scale, rounded to f32 and then down, in the integer arithmetic that sizes have."""

import math
from fractions import Fraction

import numpy as np

from foldwise.compiler.ir.sizes import larger, smaller

_EXACT_FLOATS = 2**24
_MOST_MULTIPLES = 2**14  # each doubling adds two terms to a size that needs them


def scaled_in_f32(length: int, scale: float) -> tuple[int, list[int]]:
    """The size, and margins that must not be negative for it to be right."""
    exact = Fraction(scale)
    if 1 in exact.as_integer_ratio():
        return length * exact.numerator // exact.denominator, []
    near = max((exact.limit_denominator(2**bits) for bits in range(25)), key=lambda each: _longest(exact, each))
    longest, shortfall = _longest(exact, near), 0
    # Rounding restores a whole number that the product misses by 2^-25 of itself. Any more, and it only may.
    if near - exact > near / (2 * _EXACT_FLOATS):
        longest = min(longest, _MOST_MULTIPLES * near.denominator)
        shortfall = _shortfall(length, scale, near, longest)
    return (length * near.numerator - shortfall) // near.denominator, [longest - length]


def _longest(scale: Fraction, near: Fraction) -> int:
    """Up to this length, the rounded product is less than `1 / near.denominator` from `length * near`.

    So both have the same whole part, unless the latter is a whole number.
    """
    drift = abs(scale - near) + scale / _EXACT_FLOATS
    return min(math.ceil(1 / (near.denominator * drift)) - 1, _EXACT_FLOATS - 1)


def _shortfall(length: int, scale: float, near: Fraction, longest: int) -> int:
    """1 in the runs of lengths where the product falls short of a whole `length * near`, as 41 * (1 / 41) does."""
    multiples = np.arange(longest // near.denominator + 1)
    products = (multiples * near.denominator).astype(np.float32) * np.float32(scale)
    changes = np.diff((products < multiples * near.numerator).astype(int), prepend=0)
    steps = (
        int(changes[each]) * ((length + _EXACT_FLOATS - int(each) * near.denominator) // _EXACT_FLOATS)
        for each in np.flatnonzero(changes)
    )
    return smaller(larger(sum(steps), 0), 1)  # limits that proofs can see
