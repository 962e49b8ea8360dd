"""The ways to round a group of activations to int8, and to sum its products with quantised weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from foldwise.compiler.codegen.terms import Term, bits_as, convert, lanes_of, like, select
from foldwise.compiler.ir import DType
from foldwise.compiler.kernels.roundings import ROUNDER
from foldwise.schedules.cpu.machine import InstructionSet
from foldwise.schedules.cpu.math import intrinsic, pick
from foldwise.schedules.cpu.vectors import VectorScope
from foldwise.schedules.cpu.words import add_byte_dots, instruction, viewed

_LEAST_PEAK = 1e-30  # the reciprocal of a much smaller one is not finite
_GREATEST_QUANT = 127


@dataclass(frozen=True)
class Rounded:
    words: Term
    scale: Term
    total: Term
    """The integer sum of the group, in units of `scale`."""
    start: Term
    """The word that a sum of products starts from, which makes up for the weights' `zero`."""
    multipliers: Term | None = None
    """A word for each chain."""


@dataclass(frozen=True)
class Dot(ABC):
    """Weights are bytes that stand for themselves less `zero`, unsigned on x86. Activations are signed bytes."""

    isa: InstructionSet
    zero: int
    chains: int = 1
    """If there are several, a group's words are dealt out to them, and they are summed apart."""

    @abstractmethod
    def round(self, scope: VectorScope, x: Term) -> Rounded: ...

    @abstractmethod
    def add(self, total: Term | None, weights: Term, activations: Term) -> Term: ...

    def finish(self, total: Term, multipliers: Term | None) -> Term:
        """A chain's total as 32-bit integers."""
        return total


class WholeDots(Dot):
    """One instruction does it all."""

    def round(self, scope: VectorScope, x: Term) -> Rounded:
        words, scale, _, total = _round_evenly(scope, x)
        return Rounded(words, scale, total, total * -self.zero)

    def add(self, total: Term, weights: Term, activations: Term) -> Term:
        return add_byte_dots(self.isa, total, weights, activations)


class NarrowSums(Dot):
    """Weights so small that a group sums in the two halves of a word, at one multiplication for every four steps."""

    def round(self, scope: VectorScope, x: Term) -> Rounded:
        words, scale, halves, total = _round_evenly(scope, x)
        return Rounded(words, scale, total, viewed(halves * like(halves, -self.zero), "int32"))

    def add(self, total: Term | None, weights: Term, activations: Term) -> Term:
        pairs = instruction("multiply_bytes", "int16", viewed(weights, "int8"), viewed(activations, "int8"))
        return viewed(pairs if total is None else viewed(total, "int16") + pairs, "int32")

    def finish(self, total: Term, multipliers: Term | None) -> Term:
        halves = viewed(total, "int16")
        factors = like(halves, 1) if multipliers is None else viewed(multipliers, "int16")
        return instruction("multiply_halves", "int32", halves, factors)


class ShortSums(NarrowSums):
    """Whole bytes of weights would overflow 16 bits, so a half-word sums only four products.

    Those four activations get an integer scale of their own, at which their positive and their negative ones each
    add up to 128 at most. Applying it is free, since the halves are widened by a multiplication anyway.
    """

    _GREATEST_SPAN = 126  # rounding adds up to 2
    _GREATEST_MULTIPLIER = 4096

    def round(self, scope: VectorScope, x: Term) -> Rounded:
        bind, half = scope.function.bind, lanes_of(x) // 2

        def sum_of_four(each: Term) -> Term:
            folded = bind(_fold(each))
            return folded + pick([folded], [lane ^ 1 for lane in range(half)])

        spans = bind((sum_of_four(intrinsic("fabs", x)) + intrinsic("fabs", sum_of_four(x))) * 0.5)
        peak = _peak(scope, spans)
        # Each multiplier is rounded up, to between 1 and the greatest.
        nudged = bind(
            scope.arithmetic.fma(spans, _ratio(self._GREATEST_MULTIPLIER - 0.02, peak), like(spans, 0.51)) + ROUNDER
        )
        gains = bind(_ratio(self._GREATEST_MULTIPLIER * self._GREATEST_SPAN, peak) / (nudged - ROUNDER))
        words, sums = _nearest(scope, x, pick([gains, gains], range(2 * half)), 2 * self.chains)
        multipliers = bind(convert(pick([bits_as(nudged, "int32")], range(0, half, 2)), "int16"))
        total = bind(scope.fold_lanes("add", DType.i32, convert(sums, "int32") * convert(multipliers, "int32")))
        scale = peak * (1 / (self._GREATEST_MULTIPLIER * self._GREATEST_SPAN))
        return Rounded(words, scale, total, total * -self.zero, viewed(multipliers, "int32"))


def dot_for(isa: InstructionSet, zero: int, largest: int, group: int) -> Dot:
    """For weights that lie within `largest` of `zero`, and sums of `group` products."""
    if isa.has_byte_dots:
        return WholeDots(isa, zero)
    is_narrow = largest * _GREATEST_QUANT * group // 2 < 2**15
    return NarrowSums(isa, zero) if is_narrow else ShortSums(isa, zero, group // 8)


def _round_evenly(scope: VectorScope, x: Term) -> tuple[Term, Term, Term, Term]:
    """As ggml does. Gives the words, the scale, the sums of the words' first and second pairs, and their total."""
    peak = _peak(scope, x)
    words, halves = _nearest(scope, x, _ratio(_GREATEST_QUANT, peak), 2)
    total = convert(pick([halves], [0]) + pick([halves], [1]), "int32")
    return words, peak * (1 / _GREATEST_QUANT), halves, total


def _peak(scope: VectorScope, x: Term) -> Term:
    """As integers, magnitudes keep their order and NaN is the greatest."""
    return scope.function.bind(bits_as(scope.fold_lanes("max", DType.i32, bits_as(x, "int32") & 2**31 - 1), "float32"))


def _ratio(target: float, peak: Term) -> Term:
    return select(peak > _LEAST_PEAK, target / peak, like(peak, 0))


def _nearest(scope: VectorScope, x: Term, gain: Term, count: int) -> tuple[Term, Term]:
    """`x * gain` as words of bytes, and those summed to `count` half-words."""
    bind = scope.function.bind
    nearest = scope.arithmetic.fma(x, bind(gain), like(x, ROUNDER))
    words = bind(viewed(convert(bits_as(nearest, "int32"), "int8"), "int32"))
    sums = bind((viewed(viewed(words, "uint16") << 8, "int16") >> 8) + (viewed(words, "int16") >> 8))
    while lanes_of(sums) > count:
        sums = bind(_fold(sums))
    return words, sums


def _fold(x: Term) -> Term:
    half = lanes_of(x) // 2
    return pick([x], range(half)) + pick([x], range(half, 2 * half))
