"""ONNX Runtime's activations, with the biases that it fuses into them."""

from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Node
from foldwise.compiler.ir.sizes import divides
from foldwise.compiler.nn import activations, normalization
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import converts_contrib, shaped
from foldwise.frontends.onnx.operators.shapes import as_matrix, split_into


def biased(x: Node, bias: Node | None) -> Node:
    return normalization.scale_and_shift(x, None, bias, [-1])


@converts_contrib("Gelu", "X")
@converts_contrib("BiasGelu", "A B")
def gelu(call: Call, x: Node, bias: Node | None = None) -> Node:
    return activations.gelu(biased(x, bias))


@converts_contrib("FastGelu", "X bias?")
def fast_gelu(call: Call, x: Node, bias: Node | None = None) -> Node:
    return activations.gelu_tanh(biased(x, bias))


@converts_contrib("QuickGelu", "X", alpha=1.702)
def quick_gelu(call: Call, x: Node) -> Node:
    return activations.silu(x) if call["alpha"] == 1 else ops.mul(x, activations.sigmoid(ops.mul(x, call["alpha"])))


@converts_contrib("BiasSplitGelu", "X bias")
def split_gelu(call: Call, x: Node, bias: Node) -> Node:
    linear, gate = split_into(biased(x, bias), -1, [x.shape[-1] // 2] * 2)
    return ops.mul(linear, activations.gelu(gate))


@converts_contrib("BiasAdd", "X bias skip")
def bias_add(call: Call, x: Node, bias: Node, skip: Node) -> Node:
    return ops.add(biased(x, bias), shaped(call, "skip", *x.shape))


@converts_contrib("BiasSoftmax", "data bias", axis=1, is_inner_broadcast=OpSchema.AttrType.INT)
def bias_softmax(call: Call, x: Node, bias: Node) -> Node:
    """Each row of the bias serves a run of neighbouring rows, or else they take turns."""
    rows = as_matrix(x, ops.axis_of(x, call["axis"]))
    if not (divides(rows.shape[1], bias.size) and divides(bias.size, x.size)):
        raise ShapeError(
            f"the bias {bias.type} cannot be repeated to fill the rows of {x.type} from axis {call['axis']}"
        )
    spread = ops.repeat if call["is_inner_broadcast"] else ops.tile
    biases = spread(ops.reshape(bias, (bias.size // rows.shape[1], rows.shape[1])), [x.size // bias.size, 1])
    return ops.reshape(normalization.softmax(ops.add(rows, biases)), x.shape)
