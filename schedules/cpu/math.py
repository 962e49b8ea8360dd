"""Arithmetic on LLVM's vectors. The common f32 functions are polynomials; the rest call libm for each lane."""

import math
from collections.abc import Sequence

from tvm import tirx

from foldwise.compiler.codegen.arithmetic import Arithmetic, Operator
from foldwise.compiler.codegen.terms import (
    Term,
    alike,
    bits_as,
    convert,
    element_type,
    equal,
    lanes_of,
    like,
    select,
)

_INTRINSICS = {"abs": "fabs", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint", "sqrt": "sqrt"}

# Minimax fits, lowest order first. Each is within 4e-7 of its function, relatively.
_EXPM1 = (0.5, 0.1666654, 0.04166635, 0.008366791, 0.0013941104)  # (e^r - 1 - r) / r^2, for |r| <= ln(2) / 2
_ERF = (
    (1.1283791, 0.19059475, 0.052769434, 0.0037725943, 0.00028484475, 2.0460227e-06),
    (1.0, 0.5022429, 0.114183135, 0.014983286, 0.0011638689, 3.804779e-05),
)
_TANH = (
    (1.0, 0.13381027, 0.0034955891, 2.0609099e-05, 1.3354684e-08),
    (1.0, 0.46714342, 0.025876986, 0.00032856365, 7.776568e-07),
)

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has few bits, so its multiples are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def intrinsic(name: str, *args: Term) -> Term:
    return tirx.call_llvm_pure_intrin(str(args[0].ty.dtype), f"llvm.{name}", *args)


def pick(vectors: Sequence[Term], lanes: Sequence[int]) -> Term:
    """The given lanes of `vectors` laid end to end."""
    return tirx.Shuffle(list(vectors), list(lanes))


class VectorArithmetic(Arithmetic):
    def fma(self, a: Term, b: Term, c: Term) -> Term:
        return intrinsic("fmuladd", *alike(a, b, c))

    def wrapping(self, operator: Operator, a: Term, b: Term) -> Term:
        """TVM tells LLVM that integers never overflow. In twice the width they do not, and LLVM narrows them again."""
        bits = a.ty.dtype.bits
        wide = (convert(convert(x, f"int{bits}"), f"int{2 * bits}") for x in (a, b))
        return convert(operator(*wide), element_type(a))

    def float_function(self, name: str, *args: Term) -> Term:
        if name in _INTRINSICS:
            return intrinsic(_INTRINSICS[name], *args)
        x = args[0]
        match name if element_type(x) == "float32" else None:
            case "exp":
                return self._exp(x)
            case "expm1":
                return select(intrinsic("fabs", x) < 0.34, self._small_expm1(x), self._exp(x) - 1.0)
            case "log":
                return self._log(x)
            case "log1p":
                return self._log1p(x)
            case "erf":
                return self._sigmoid_shaped(x, *_ERF, limit=3.925)
            case "tanh":
                return self._sigmoid_shaped(x, *_TANH, limit=9.0)
        return self._libm("fmod" if name == "rem" else name, *args)

    def exp_of_negative(self, x: Term) -> Term:
        """Cheaper than `exp`, for `x <= 0`. What would be subnormal is 0."""
        fraction, power = self._exp_parts(self.bind(select(x < -88.0, like(x, -88), x)))
        return fraction * _power_of_two(power)

    def _exp(self, x: Term) -> Term:
        fraction, power = self._exp_parts(self._clamp(x, -104.0, 89.0))
        half = self.bind(power >> 1)  # in two steps, which reach both the subnormals and infinity
        return self.bind(fraction * _power_of_two(half) * _power_of_two(power - half))

    def _exp_parts(self, x: Term) -> tuple[Term, Term]:
        """`(f, n)` with `exp(x) = f * 2^n`."""
        shifted = self.bind(self.fma(x, like(x, 1 / math.log(2)), like(x, _ROUNDER)))
        whole = self.bind(shifted - _ROUNDER)
        rest = self.bind(self.fma(whole, like(x, -_LN2_LOW), self.fma(whole, like(x, -_LN2_HIGH), x)))
        power = bits_as(shifted, "int32") - bits_as(like(x, _ROUNDER), "int32")
        return self._polynomial(rest, (1.0, 1.0, *_EXPM1)), self.bind(power)

    def _small_expm1(self, x: Term) -> Term:
        return self._polynomial(x, (1.0, *_EXPM1)) * x

    def _log(self, x: Term) -> Term:
        """`x = m * 2^n` with `m` near 1, and `log(m) = 2 atanh((m - 1) / (m + 1))`."""
        is_subnormal = self.bind(x < 2.0**-126)
        bits = self.bind(bits_as(select(is_subnormal, x * 2.0**23, x), "int32") & 0x7FFFFFFF)
        power = self.bind((bits - bits_as(like(x, math.sqrt(0.5)), "int32")) >> 23)
        mantissa = self.bind(bits_as(bits - (power << 23), "float32"))
        whole = self.bind(convert(power, "float32") - select(is_subnormal, like(x, 23), like(x, 0)))
        ratio = self.bind((mantissa - 1.0) / (mantissa + 1.0))
        series = self._polynomial(self.bind(ratio * ratio), [2 / odd for odd in (1, 3, 5, 7, 9)])
        result = self.fma(whole, like(x, _LN2_HIGH), self.fma(whole, like(x, _LN2_LOW), ratio * series))
        special = select(equal(x, 0), like(x, -math.inf), select(x < 0.0, like(x, math.nan), x))
        return select(tirx.And(x > 0.0, x < math.inf), result, special)

    def _log1p(self, x: Term) -> Term:
        """The factor makes up for the rounding of `1 + x`."""
        rounded = self.bind(x + 1.0)
        is_itself = tirx.Or(equal(rounded, 1), equal(x, math.inf))
        return select(is_itself, x, self._log(rounded) * (x / (rounded - 1.0)))

    def _sigmoid_shaped(self, x: Term, above: Sequence[float], below: Sequence[float], limit: float) -> Term:
        """An odd rational function, which from `limit` on is exactly 1."""
        square = self.bind(x * x)
        ratio = x * self._polynomial(square, above) / self._polynomial(square, below)
        return select(square >= limit**2, intrinsic("copysign", like(x, 1), x), ratio)

    def _polynomial(self, x: Term, coefficients: Sequence[float]) -> Term:
        total = like(x, coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, like(x, coefficient))
        return total

    def _clamp(self, x: Term, low: float, high: float) -> Term:
        """NaN stays."""
        x = self.bind(select(x < low, like(x, low), x))
        return self.bind(select(x > high, like(x, high), x))

    def _libm(self, name: str, *args: Term) -> Term:
        element, lanes = element_type(args[0]), range(lanes_of(args[0]))
        symbol = name + "f" * (element == "float32")
        if len(lanes) == 1:
            return tirx.call_pure_extern(element, symbol, *args)
        return pick([tirx.call_pure_extern(element, symbol, *(pick([x], [n]) for x in args)) for n in lanes], lanes)


def _power_of_two(power: Term) -> Term:
    return bits_as((power + 127) << 23, "float32")
