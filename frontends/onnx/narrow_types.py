"""Element types that the IR lacks. Such a tensor is a wider one, of which the op that made it tells the type."""

from dataclasses import dataclass

from onnx import TensorProto, helper

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import packed_integers, small_floats


@dataclass(frozen=True)
class NarrowType:
    name: str
    """In `ml_dtypes`, whose arrays have an element in each byte."""
    width: int
    dtype: DType
    """That in which its elements are seen."""

    def from_bits(self, bits: Node) -> Node:
        if self.dtype.is_float:
            return small_floats.Decode(self.name)(bits)
        return packed_integers.narrowed(ops.cast(bits, self.dtype), self.width)

    def to_bits(self, x: Node, *, saturate: bool = False) -> Node:
        """Integers wrap."""
        if self.dtype.is_float:
            return small_floats.encode(x, self.name, saturate=saturate)
        return ops.apply("and", ops.cast(ops.cast(x, DType.i64), DType.u8), (1 << self.width) - 1)

    def cast(self, x: Node, *, saturate: bool) -> Node:
        return self.from_bits(self.to_bits(x, saturate=saturate))


def _described(code: int) -> NarrowType:
    name = helper.tensor_dtype_to_np_dtype(code).name
    dtype = DType.f32 if name in small_floats.FORMATS else DType.u8 if name.startswith("u") else DType.i8
    return NarrowType(name, small_floats.facts_of(name).bits, dtype)


_NAMES = "INT4 UINT4 INT2 UINT2 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT4E2M1"
NARROW_TYPES = {code: _described(code) for code in map(TensorProto.DataType.Value, _NAMES.split())}


def narrow_type_of(x: Node) -> NarrowType | None:
    if format := small_floats.format_of(x):
        return next(each for each in NARROW_TYPES.values() if each.name == format)
    if (width := packed_integers.width_of(x)) >= 8:
        return None
    return next(each for each in NARROW_TYPES.values() if (each.width, each.dtype) == (width, x.dtype))


def widened(x: Node) -> Node:
    """The same numbers, as a tensor of the type that they are seen in."""
    return ops.Cast(x.dtype)(x) if narrow_type_of(x) else x
