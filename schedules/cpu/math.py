"""Arithmetic on LLVM's vectors. The common f32 functions are polynomials; the rest call libm for each lane."""

import math
from collections.abc import Sequence

from tvm import tirx

from foldwise.compiler.codegen.arithmetic import Arithmetic, Operator
from foldwise.compiler.codegen.terms import Term, alike, bits_as, convert, element_type, equal, lanes_of, like, select

_INTRINSICS = {"abs": "fabs", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint", "sqrt": "sqrt"}
_NO_PRODUCTS = {"add", "sub", "neg", *_INTRINSICS}

# Minimax fits, lowest order first. Each is within 4e-7 of its function, relatively.
_EXP2M1 = (0.6931472, 0.24022649, 0.055503573, 0.009618238, 0.0013390741, 0.00015403515)  # (2^r - 1) / r, |r| <= 1/2
_LOG2_ERFC = (  # log2(1 - erf(x)) / x, for x up to 4
    *(-1.6279072, -0.9184394, -0.14836945, 0.028009925),
    *(-0.00050143054, -0.001653188, 0.0004951508, -5.1313495e-05),
)
_TANH = (  # tanh(x) / x as a ratio of polynomials in x^2, for x up to 9
    (1.0, 0.13381027, 0.0034955891, 2.0609099e-05, 1.3354684e-08),
    (1.0, 0.46714342, 0.025876986, 0.00032856365, 7.776568e-07),
)
_ARCTANGENT = (  # atan(x) / x in x^2, for x up to 1
    *(1.0, -0.33333153, 0.19993773, -0.14211053, 0.10665996),
    *(-0.07552193, 0.04321159, -0.01636775, 0.002920645),
)
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7))  # sin(x) / x in x^2, by Taylor

_GREATEST_REDUCED_ANGLE = 2.0**22
_PI_HIGH, _PI_LOW = 3.1415926218032837, 3.178650954705639e-08  # the first has few bits, so its multiples are exact
_LOG2_E = 1 / math.log(2)
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # the first has few bits, so its multiples are exact
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer in the low bits, biased as an exponent is

_TABLE = """
@{name} = private unnamed_addr constant [{count} x i32] [{entries}]
define i32 @in_{name}(i32 %number) {{
  %wide = zext i32 %number to i64
  %at = getelementptr inbounds i32, ptr @{name}, i64 %wide
  %word = load i32, ptr %at
  ret i32 %word
}}
"""


def intrinsic(name: str, *args: Term) -> Term:
    return tirx.call_llvm_pure_intrin(str(args[0].ty.dtype), f"llvm.{name}", *args)


def pick(vectors: Sequence[Term], lanes: Sequence[int]) -> Term:
    """The given lanes of `vectors` laid end to end."""
    return tirx.Shuffle(list(vectors), list(lanes))


def in_every_lane(condition: Term) -> Term:
    is_vector = lanes_of(condition) > 1
    return tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.and", condition) if is_vector else condition


class VectorArithmetic(Arithmetic):
    def fma(self, a: Term, b: Term, c: Term) -> Term:
        return intrinsic("fmuladd", *alike(a, b, c))

    def wrapping(self, operator: Operator, a: Term, b: Term) -> Term:
        """TVM tells LLVM that integers never overflow. In twice the width they do not, and LLVM narrows them again."""
        bits = a.ty.dtype.bits
        wide = (convert(convert(x, f"int{bits}"), f"int{2 * bits}") for x in (a, b))
        return convert(operator(*wide), element_type(a))

    def look_up(self, name: str, words: Sequence[int], number: Term) -> Term:
        """Lane by lane, since many processors are slow to gather."""
        entries = ", ".join(f"i32 {word}" for word in words)
        self.function.import_llvm(_TABLE.format(name=name, count=len(words), entries=entries))
        lanes = range(lanes_of(number))
        numbers = [pick([number], [lane]) for lane in lanes] if len(lanes) > 1 else [number]
        found = [tirx.call_pure_extern("uint32", f"in_{name}", each) for each in numbers]
        return pick(found, lanes) if len(lanes) > 1 else found[0]

    def on_floats(self, name: str, *args: Term) -> Term:
        if name == "div" and lanes_of(args[0]) > 1:  # or LLVM takes a lane that it knows to be 0 / 0 for 0
            args = intrinsic("arithmetic.fence", args[0]), args[1]
        result = self._float_operation(name, *args)
        return result if name in _NO_PRODUCTS else intrinsic("arithmetic.fence", result)

    def float_function(self, name: str, *args: Term) -> Term:
        if name in _INTRINSICS:
            return intrinsic(_INTRINSICS[name], *args)
        x = args[0]
        match name if element_type(x) == "float32" else None:
            case "exp":
                return self._exp(x)
            case "expm1":
                return select(intrinsic("fabs", x) < 0.34, self._exp2m1(self.bind(x * _LOG2_E)), self._exp(x) - 1.0)
            case "log":
                return self._log(x)
            case "log1p":
                return self._log1p(x)
            case "erf":
                return self._erf(x)
            case "tanh":
                return self._tanh(x)
            case "sin" | "cos":
                return self._sine(name, x)
            case "atan":
                return intrinsic("copysign", self._angle(intrinsic("fabs", x), like(x, 1)), x)
            case "asin":
                return intrinsic("copysign", self._angle(intrinsic("fabs", x), self._other_side(x)), x)
            case "acos":
                angle = self._angle(self._other_side(x), intrinsic("fabs", x))
                return select(x < 0.0, math.pi - angle, angle)
        return self._libm("fmod" if name == "rem" else name, *args)

    def exp2_of_negative(self, x: Term) -> Term:
        """`2^x` for `x <= 0`, at half the cost of `exp`. What would be subnormal is 0."""
        fraction, scale = self._exp2_parts(self.bind(select(x < -127.0, like(x, -127), x)))
        return self.fma(fraction, scale, scale)

    def _exp2_parts(self, x: Term) -> tuple[Term, Term]:
        """`(f, s)` with `2^x = (1 + f) * s`, where `s` is a power of two."""
        shifted = self.bind(x + _ROUNDER)
        scale = self.bind(bits_as(bits_as(shifted, "uint32") << 23, "float32"))
        return self._exp2m1(self.bind(x - (shifted - _ROUNDER))), scale

    def _exp2m1(self, x: Term) -> Term:
        return self._polynomial(x, _EXP2M1) * x

    def _exp(self, x: Term) -> Term:
        x = self._clamp(x, -104.0, 89.0)
        shifted = self.bind(self.fma(x, like(x, _LOG2_E), like(x, _ROUNDER)))
        whole = self.bind(shifted - _ROUNDER)
        rest = self.bind(self.fma(whole, like(x, -_LN2_LOW), self.fma(whole, like(x, -_LN2_HIGH), x)))
        fraction = self._polynomial(rest, [1, *(each * _LOG2_E**n for n, each in enumerate(_EXP2M1, 1))])
        power = self.bind(bits_as(shifted, "int32") - bits_as(like(x, _ROUNDER), "int32"))
        half = self.bind(power >> 1)  # in two steps, which reach both the subnormals and infinity
        return self.bind(fraction * _power_of_two(half) * _power_of_two(power - half))

    def _erf(self, x: Term) -> Term:
        """By way of `1 - erf`, which keeps the tail of a GELU accurate."""
        size = self.bind(intrinsic("fabs", x))
        size = self.bind(select(size > 4.0, like(x, 4), size))
        fraction, scale = self._exp2_parts(self.bind(self._polynomial(size, _LOG2_ERFC) * size))
        return intrinsic("copysign", self.fma(fraction, scale, scale - 1.0), x)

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
        return select(is_itself, x, self._log(rounded) * tirx.Div(x, rounded - 1.0))

    def _tanh(self, x: Term) -> Term:
        square = self.bind(x * x)
        above, below = (self._polynomial(square, coefficients) for coefficients in _TANH)
        return select(square >= 81.0, intrinsic("copysign", like(x, 1), x), x * above / below)

    def _sine(self, name: str, x: Term) -> Term:
        """The angle is reduced in f64, to within a quarter turn of a zero. Huge ones need libm's exact reduction."""
        shift, wide = 0.5 * (name == "cos"), self.bind(convert(x, "float64"))
        is_moderate = intrinsic("fabs", x) < _GREATEST_REDUCED_ANGLE
        turns = intrinsic("rint", self.fma(wide, like(wide, 1 / math.pi), like(wide, shift)))
        turns = self.bind(select(is_moderate, turns, like(wide, 0)))
        zero = self.bind(turns - like(wide, shift))
        rest = self.fma(zero, like(wide, -_PI_LOW), self.fma(zero, like(wide, -_PI_HIGH), wide))
        rest = self.bind(convert(rest, "float32"))
        sine = bits_as(rest * self._polynomial(self.bind(rest * rest), _SINE), "uint32")
        signed = bits_as(sine ^ bits_as(convert(turns, "int32"), "uint32") << 31, "float32")
        result = self.function.variable(select(equal(x, 0), x if name == "sin" else like(x, 1), signed))
        with self.function.when(tirx.Not(in_every_lane(is_moderate))):
            result.set(select(is_moderate, result.get(), self._libm(name, x)))  # no lane depends on its neighbours
        return result.get()

    def _angle(self, opposite: Term, adjacent: Term) -> Term:
        """In a right triangle with those sides."""
        opposite, adjacent = self.bind(opposite), self.bind(adjacent)
        is_steep = opposite > adjacent
        slope = self.bind(tirx.Div(select(is_steep, adjacent, opposite), select(is_steep, opposite, adjacent)))
        angle = self.bind(slope * self._polynomial(self.bind(slope * slope), _ARCTANGENT))
        return self.bind(select(is_steep, math.pi / 2 - angle, angle))

    def _other_side(self, x: Term) -> Term:
        return intrinsic("sqrt", (1.0 - x) * (1.0 + x))

    def _polynomial(self, x: Term, coefficients: Sequence[float]) -> Term:
        """Horner's rule on pairs of terms, which halves the chain of operations that wait for each other."""
        terms = [like(x, coefficient) for coefficient in coefficients]
        pairs = [self.fma(high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        *lower, total = pairs + terms[2 * len(pairs) :]
        square = self.bind(x * x)
        for pair in reversed(lower):
            total = self.fma(total, square, pair)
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
