"""Linear quantisation, and products of quantised integers."""

from functools import partial

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import convolution, packed_integers, quantization
from foldwise.compiler.nn.convolution import add_bias
from foldwise.compiler.nn.integer_products import centred
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.narrow_types import NARROW_TYPES, narrow_type_of
from foldwise.frontends.onnx.operators.windows import windows_over
from foldwise.frontends.onnx.reading import read_dtype


def _spread(call: Call, parameter: Node, x: Node) -> Node:
    axis = call.get("axis", 1)
    if block := call.get("block_size"):
        return quantization.per_block(parameter, x.shape, ops.replaced((1,) * x.rank, ops.axis_of(x, axis), block))
    return quantization.per_axis(parameter, x, axis)


def _stated_dtype(call: Call, name: str, default: DType) -> DType:
    return read_dtype(call[name]) if call.get(name) else default


@converts("QuantizeLinear")
def quantize(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    narrow = narrow_type_of(zero) if zero else NARROW_TYPES.get(call.get("output_dtype"))
    dtype = narrow.dtype if narrow else zero.dtype if zero else _stated_dtype(call, "output_dtype", DType.u8)
    width = narrow.width if narrow else 8
    least = -(1 << width - 1) if dtype.is_signed else 0
    limits = (least, least + (1 << width) - 1) if width < 8 else None
    scale = ops.cast(scale, _stated_dtype(call, "precision", scale.dtype if scale.dtype.is_float else DType.f64))
    if narrow and dtype.is_float:
        steps = ops.div(ops.cast(x, dtype), ops.cast(_spread(call, scale, x), dtype))
        return narrow.cast(
            ops.add(steps, _spread(call, zero, x)) if zero else steps, saturate=call.get("saturate", True)
        )
    zero = ops.constant(0, dtype) if zero is None else _spread(call, zero, x)
    quants = quantization.quantize_linear(x, _spread(call, scale, x), zero, limits)
    return packed_integers.narrowed(quants, width) if limits else quants


@converts("DequantizeLinear")
def dequantize(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    scale = ops.cast(scale, _stated_dtype(call, "output_dtype", scale.dtype))
    spread = _spread(call, scale, x), zero and _spread(call, zero, x)  # which checks their shapes
    axis, group = call.get("axis", 1), call.get("block_size", 0)
    is_matrix = x.rank == 2 and x.dtype.is_byte and not x.is_open and x.size > 0
    if not (is_matrix and group and group % 16 == 0 and x.shape[axis] % group == 0):
        return quantization.dequantize_linear(x, *spread)
    last = partial(ops.move_axis, source=axis, destination=-1)
    return ops.cast(ops.move_axis(_in_groups(last(x), last(scale), zero and last(zero)), -1, axis), scale.dtype)


def _in_groups(x: Node, scale: Node, zero: Node | None) -> Node:
    """The same rows, from blocks in which they can stay packed."""
    width = packed_integers.width_of(x)
    shift = (1 << width - 1) * x.dtype.is_signed
    unsigned = ops.split_axis(
        ops.add(ops.cast(x, DType.u8), shift), -1, scale.shape[-1], x.shape[-1] // scale.shape[-1]
    )
    zeros = (
        ops.add(ops.cast(zero, DType.f32), shift) if zero else None if shift else ops.full(scale.shape, 0, DType.f32)
    )
    packed = packed_integers.pack(unsigned, width)
    return packed_integers.dequantize_groups(packed, width, scale, zeros, is_exact=width == 8)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(call: Call, x: Node) -> tuple[Node, Node, Node]:
    return quantization.quantize_dynamically(x)


def check_quants(x: Node, zero: Node | None) -> None:
    if not x.dtype.is_integer or (zero and zero.dtype is not x.dtype):
        found = f"{x.type} and {zero.type}" if zero else x.type
        raise ShapeError(f"a quantised tensor and its zero point must be integers of one type, but found {found}")


def _centred(x: Node, zero: Node | None) -> Node:
    check_quants(x, zero)
    return centred(x, zero and quantization.without_repeats(zero))


def _per_row(parameter: Node, x: Node) -> Node:
    return quantization.per_axis(parameter, x, -2) if parameter.rank == 1 else parameter


def _requantize(total: Node, first_scale: Node, second_scale: Node, scale: Node, zero: Node) -> Node:
    real = ops.mul(
        ops.cast(total, DType.f32), ops.mul(*(ops.cast(each, DType.f32) for each in (first_scale, second_scale)))
    )
    return quantization.quantize_linear(real, scale, zero)


@converts("MatMulInteger")
def integer_matmul(call: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None) -> Node:
    return ops.matmul(_centred(a, a_zero and _per_row(a_zero, a)), _centred(b, b_zero))


@converts("QLinearMatMul", limits="integers")
def quantized_matmul(call: Call, *operands: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    total = integer_matmul(call, a, b, a_zero, b_zero)
    return _requantize(total, _per_row(a_scale, total), b_scale, _per_row(scale, total), _per_row(zero, total))


@converts("ConvInteger")
def integer_conv(call: Call, x: Node, weights: Node, x_zero: Node | None = None, w_zero: Node | None = None) -> Node:
    windows = windows_over(call, x, weights.shape[2:])
    weights = _centred(weights, w_zero and quantization.per_axis(w_zero, weights, 0))
    return convolution.conv(_centred(x, x_zero and ops.reshape(x_zero, ())), weights, windows, call["group"])


@converts("QLinearConv")
def quantized_conv(call: Call, *operands: Node) -> Node:
    x, x_scale, x_zero, weights, w_scale, w_zero, scale, zero, *bias = operands
    total = add_bias(integer_conv(call, x, weights, x_zero, w_zero), bias[0] if bias else None)
    return _requantize(total, x_scale, quantization.per_axis(w_scale, total, 1), scale, zero)
