"""Ops that read the bits of a tensor as another type."""

import math

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.ops.blocks import GGML_FORMATS
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.reading import read_dtype
from foldwise.frontends.onnx.rounding import stated_cast


@converts("BitCast")
def bit_cast(call: Call, x: Node) -> Node:
    dtype = read_dtype(call["to"])
    if dtype.itemsize != x.dtype.itemsize:
        raise ShapeError(f"BitCast needs two types of one width, but found {x.type} and {dtype}")
    if DType.bool in (x.dtype, dtype):
        return ops.cast(x, dtype)
    # A 16-bit float that is computed has no bits until it is rounded.
    return ops.FromBits(dtype)(stated_cast(widen(x), x.dtype) if x.operands else x)


@converts("DequantizePacked")
def dequantize_packed(call: Call, x: Node) -> Node:
    family, _, name = call["format"].partition(":")
    if family != "gguf" or name not in GGML_FORMATS:
        raise UnsupportedError(f"DequantizePacked of the format {call['format']!r} is not supported")
    shape, blocks = call["shape"], GGML_FORMATS[name]
    if not shape or min(shape) < 0 or shape[-1] % blocks.size:
        raise ShapeError(f"{name} needs rows of whole blocks of {blocks.size} elements, but the shape is {shape}")
    packed = (*shape[:-1], shape[-1] // blocks.size * blocks.nbytes)
    if x.rank != 1:
        raise ShapeError(f"{name} of shape {shape} needs a vector of {math.prod(packed)} bytes, but found {x.type}")
    return stated_cast(ops.dequantize(ops.reshape(x, packed), name), read_dtype(call["output_dtype"]))
