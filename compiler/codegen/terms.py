"""TIR expressions: their types, constants, and the few operators that Python's do not spell."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

from tvm import tirx

from foldwise.compiler.ir import DType, Scalar
from foldwise.compiler.ir.sizes import Dim, larger

Term: TypeAlias = Any
"""A `tirx.PrimExpr`, of one lane or of many."""

size_reader: ContextVar[Callable[[Dim], Term]] = ContextVar("size_reader")
"""That of the function which is being written."""


def stored_type(dtype: DType) -> str:
    return {DType.bool: "uint8", DType.bf16: "uint16"}.get(dtype, dtype.value)


def register_type(dtype: DType) -> str:
    """A bool is a byte that is 0 or 1, and a 16-bit float is an f32 that has been rounded."""
    return stored_type(dtype.arithmetic)


def lanes_of(term: Term) -> int:
    return int(term.ty.dtype.lanes)


def element_type(term: Term) -> str:
    return str(term.ty.dtype).partition("x")[0]


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def i64(value: Term | int) -> Term:
    return tirx.IntImm("int64", value) if isinstance(value, int) else lift(value)


def lift(value: Term | int) -> Term | int:
    """An open size as a term. A number stays one, and so takes the type of whatever it meets."""
    found: object = value
    return size_reader.get()(found) if isinstance(found, Dim) else value


def literal(value: Scalar, dtype: DType) -> Term:
    held = dtype.numpy.type(value)
    return tirx.const(float(held) if dtype.is_float else int(held), register_type(dtype))


def like(term: Term, value: Scalar) -> Term:
    """`value`, with the type and the lanes of `term`."""
    element = element_type(term)
    return spread(tirx.const(float(value) if "float" in element else value, element), lanes_of(term))


def spread(term: Term, lanes: int) -> Term:
    return term if lanes_of(term) == lanes else tirx.Broadcast(term, lanes)


def alike(*terms: Term) -> list[Term]:
    """Scalars among vectors are repeated in every lane."""
    lanes = max(map(lanes_of, terms))
    return [spread(term, lanes) for term in terms]


def convert(term: Term, element: str) -> Term:
    """C's conversion."""
    return term if element_type(term) == element else tirx.Cast(vector_type(element, lanes_of(term)), term)


def bits_as(term: Term, element: str) -> Term:
    return tirx.reinterpret(vector_type(element, lanes_of(term)), term)


def select(condition: Term, if_true: Term, if_false: Term) -> Term:
    return tirx.Select(*alike(condition, if_true, if_false))


def equal(a: Term, b: Term | Scalar) -> Term:
    return tirx.EQ(*alike(a, like(a, b) if isinstance(b, Scalar) else b))


def differs(a: Term, b: Term | Scalar) -> Term:
    return tirx.Not(equal(a, b))


def is_nan(x: Term) -> Term:
    return tirx.Not(tirx.EQ(x, x))


def in_any_lane(condition: Term) -> Term:
    is_vector = lanes_of(condition) > 1
    return tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", condition) if is_vector else condition


def is_below(index: Term, extent: int) -> Term:
    """Whether `index` is in `range(extent)`."""
    return tirx.And(index >= 0, index < lift(extent))


def least(a: Term | int, b: Term | int) -> Term:
    return tirx.min(i64(a), i64(b))


def clamp(index: Term, extent: int) -> Term:
    return tirx.max(least(index, extent - 1), 0)


def quotient(index: Term | int, divisor: int) -> Term:
    """Of an index that is not negative, as is `remainder`."""
    return tirx.truncdiv(i64(index), _nonzero(divisor))


def remainder(index: Term | int, divisor: int) -> Term:
    return tirx.truncmod(i64(index), _nonzero(divisor))


def _nonzero(divisor: int) -> Term | int:
    """An open size may be 0 where the result is not used, and dividing by that would kill the process."""
    return lift(larger(divisor, 1))
