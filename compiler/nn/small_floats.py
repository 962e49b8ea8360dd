"""Floats of 8 bits or fewer. Each is held as its bits in a byte, and computed with as f32."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Array, DType, Node
from foldwise.compiler.ops.composite import Composite
from foldwise.compiler.passes.views import base_of

FORMATS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn")
"""By their names in `ml_dtypes`."""


@dataclass(frozen=True)
class Decode(Composite):
    keyword = "small_float"
    format: str

    def decompose(self, bits: Node) -> Node:
        if self.format not in FORMATS or bits.dtype is not DType.u8:
            raise ShapeError(f"small_float needs bytes and one of {FORMATS}, but found {bits.type} and {self.format!r}")
        return ops.take(ops.constant(_values(self.format)), bits, 0)


def facts_of(name: str) -> Any:
    """The `finfo` or `iinfo` of a type of `ml_dtypes`."""
    return getattr(ml_dtypes, "finfo" if name in FORMATS else "iinfo")(getattr(ml_dtypes, name))


def format_of(x: Node) -> str | None:
    """That which `x` was decoded from, if it has only been moved since."""
    return op.format if isinstance(op := base_of(x).op, Decode) else None


def encode(x: Node, format: str, *, saturate: bool) -> Node:
    """To the nearest, and a tie to the even. What is too large becomes the largest, or else infinity or NaN."""
    x, info = ops.cast(x, DType.f32), facts_of(format)
    size = ops.apply("min", ops.apply("abs", x), 2 * float(info.max))
    exponent = ops.apply("max", ops.sub(ops.apply("shr", ops.FromBits(DType.i32)(size), 23), 127), info.minexp)
    step = ops.FromBits(DType.f32)(ops.apply("shl", ops.add(exponent, 127 - info.nmant), 23))
    steps = ops.cast(ops.apply("round", ops.div(size, step)), DType.i32)
    code = ops.add(ops.apply("shl", ops.sub(exponent, info.minexp), info.nmant), steps)

    largest, sign = _code(info.max, format), 1 << info.bits - 1
    code = ops.select(ops.apply("le", code, largest), code, largest if saturate else _code(np.inf, format))
    is_negative = ops.apply("lt", ops.FromBits(DType.i32)(x), 0)
    if _code(-0.0, format) == 0:  # the code that it would have is NaN
        is_negative = ops.apply("and", is_negative, ops.apply("ne", code, 0))
    code = ops.apply("or", code, ops.select(is_negative, sign, ops.constant(0, DType.i32)))
    return ops.cast(ops.select(ops.apply("isnan", x), _code(np.nan, format), code), DType.u8)


def _values(format: str) -> Array:
    codes: Array = np.arange(256) % 2 ** facts_of(format).bits
    return np.asarray(codes.astype(np.uint8).view(getattr(ml_dtypes, format)), np.float32)


def _code(value: float, format: str) -> int:
    return int(np.array(value, np.float32).astype(getattr(ml_dtypes, format)).view(np.uint8))
