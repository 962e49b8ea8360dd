"""Weights whose four bits pick one of 16 levels, as bitsandbytes stores them."""

from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.ir.sizes import ceil_div
from foldwise.compiler.nn import packed_integers, quantization
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import converts_contrib, refuse

_INT = OpSchema.AttrType.INT
_FP4 = [sign * magnitude / 12 for sign in (1, -1) for magnitude in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
]


@converts_contrib(
    "MatMulBnb4",
    "A B absmax",
    limits="not `transB=0`; the weights are widened at load",
    K=_INT,
    N=_INT,
    block_size=_INT,
    quant_type=_INT,
    training_mode=0,
    transB=1,
)
def matmul(call: Call, a: Node, packed: Node, scales: Node) -> Node:
    refuse(call, transB=1)  # ONNX Runtime's CPU kernel and its schema disagree on the other way
    count, block = call["N"] * call["K"], call["block_size"]
    if packed.dtype is not DType.u8 or packed.size != ceil_div(count, 2):
        raise ShapeError(f"MatMulBnb4 needs {ceil_div(count, 2)} bytes for {count} weights, but found {packed.type}")
    column = ops.reshape(packed, (packed.size, 1))
    codes = ops.reshape(ops.flip(packed_integers.unpack(column, 4, 2), 1), [-1])  # the high half comes first
    levels = ops.constant(_NF4 if call.choice("quant_type", 0, 1) else _FP4, DType.f32)
    scales = quantization.per_block(ops.cast(ops.reshape(scales, [-1]), DType.f32), (count,), [block])
    weights = ops.reshape(ops.mul(ops.take(levels, ops.narrow(codes, 0, 0, count), 0), scales), (call["N"], call["K"]))
    weights = packed_integers.made_at_load(weights, packed)
    return ops.cast(ops.matmul(a, ops.matrix_transpose(weights)), a.dtype)
