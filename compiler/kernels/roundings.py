"""Shorter expressions for quantising to bytes, which is most of an integer product's epilogue. No result changes."""

from foldwise.compiler.ir import DType, Scalar
from foldwise.compiler.kernels.expressions import Call, Expr, Literal, call, cast

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def with_short_roundings(value: Expr) -> Expr:
    return value.transform(_without_the_byte).transform(_by_adding)


def _without_the_byte(expr: Expr) -> Expr:
    """What is quantised and at once dequantised can stay a float."""
    match expr:
        case Call(function="sub", args=[Call(DType.f32, "cast", args=[byte]), Literal(value=taken_off)]):
            if (found := _steps_of(byte)) and found[1] == taken_off:
                return call("sub", call("add", found[0], _number(ROUNDER)), _number(ROUNDER))
    return expr


def _by_adding(expr: Expr) -> Expr:
    if not (found := _steps_of(expr)):
        return expr
    steps, zero = found
    bits = Call(DType.u32, "from_bits", args=(call("add", steps, _number(ROUNDER)),))
    return call("add", cast(bits, expr.dtype), Literal(expr.dtype, zero))


def _steps_of(byte: Expr) -> tuple[Expr, int] | None:
    """For `byte(round(x) + zero)`: `x`, clamped so that the cast would not saturate, and `zero`."""
    match byte:
        case Call(
            function="cast", args=[Call(DType.f32, "add", args=[Call(function="round", args=[x]), Literal(value=zero)])]
        ):
            low, high = byte.dtype.limits
            if byte.dtype.is_byte and zero in range(int(low), int(high) + 1):
                x = call("select", Call(DType.bool, "isnan", args=(x,)), _number(-zero), x) if low else x
                x = call("select", _is_below(lowest := _number(low - zero), x), x, lowest)
                return call("select", _is_below(x, highest := _number(high - zero)), x, highest), int(zero)
    return None


def _is_below(a: Expr, b: Expr) -> Expr:
    return Call(DType.bool, "lt", args=(a, b))


def _number(value: Scalar) -> Expr:
    return Literal(DType.f32, float(value))
