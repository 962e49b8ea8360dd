"""ONNX Runtime's products and convolutions, with the transposes and activations that it fuses into them."""

from typing import Any

from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import FormatError, ShapeError, UnsupportedError
from foldwise.compiler.ir import Node
from foldwise.compiler.nn import activations
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import as_standard, converts_contrib, shaped
from foldwise.frontends.onnx.operators import products, windows
from foldwise.frontends.onnx.operators.fused_activations import fast_gelu

_Type = OpSchema.AttrType
_WINDOW: dict[str, Any] = {
    "auto_pad": "NOTSET",
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), _Type.INTS),
}
_PRODUCT: dict[str, Any] = {"alpha": 1.0, "transA": 0, "transB": 0}
# Each activation's parameters, in the order in which FusedConv lists them.
_PARAMETERS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}


def _activated(call: Call, y: Node) -> Node:
    if not (name := call.get("activation")):
        return y
    if name not in _PARAMETERS:
        raise UnsupportedError(f"{call.schema.name} with activation={name!r} is not supported")
    needed = _PARAMETERS[name]
    given = {each: call[f"activation_{each}"] for each in needed if f"activation_{each}" in call.attributes}
    given |= zip(needed, call.get("activation_params", ()), strict=False)
    if len(given) < len(needed):
        raise FormatError(f"the activation {name} needs the parameters {list(needed)}, but has {list(given)}")
    if name not in ("ParametricSoftplus", "ScaledTanh"):
        return as_standard(call, name, y, **given)
    inner = ops.mul(y, given["beta"])
    return ops.mul(ops.apply("tanh", inner) if name == "ScaledTanh" else activations.softplus(inner), given["alpha"])


@converts_contrib("TransposeMatMul", "A B", **_PRODUCT)
@converts_contrib("FusedMatMul", "A B", transBatchA=0, transBatchB=0, **_PRODUCT)
def matmul(call: Call, a: Node, b: Node) -> Node:
    def arranged(x: Node, role: str) -> Node:
        if call.get(f"transBatch{role}"):
            if not a.rank == b.rank > 2:
                raise ShapeError(f"transBatch{role} needs equal ranks of 3 or more, but found {a.type} and {b.type}")
            x = ops.move_axis(x, 0, -2)
        return ops.matrix_transpose(x) if call[f"trans{role}"] and x.rank > 1 else x

    y = products.matmul(call, arranged(a, "A"), arranged(b, "B"))
    return y if call["alpha"] == 1 else ops.mul(y, call["alpha"])


@converts_contrib(
    "FusedGemm",
    "A B C?",
    activation=_Type.STRING,
    activation_alpha=_Type.FLOAT,
    activation_beta=_Type.FLOAT,
    activation_gamma=_Type.FLOAT,
    beta=1.0,
    **_PRODUCT,
)
def gemm(call: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    return _activated(call, products.gemm(call, a, b, c))


@converts_contrib("GemmFastGelu", "X W bias?")
def gemm_gelu(call: Call, x: Node, weights: Node, bias: Node | None = None) -> Node:
    return fast_gelu(call, products.matmul(call, x, weights), bias)


@converts_contrib("FusedConv", "X W B? Z?", activation=_Type.STRING, activation_params=_Type.FLOATS, group=1, **_WINDOW)
def conv(call: Call, x: Node, weights: Node, bias: Node | None = None, residual: Node | None = None) -> Node:
    y = windows.conv(call, x, weights, bias)
    return _activated(call, ops.add(y, shaped(call, "Z", *y.shape)) if residual else y)


@converts_contrib("NhwcConv", "X W B?", group=1, **_WINDOW)
def channels_last_conv(call: Call, x: Node, weights: Node, bias: Node | None = None) -> Node:
    return ops.move_axis(windows.conv(call, ops.move_axis(x, -1, 1), ops.move_axis(weights, -1, 1), bias), 1, -1)


@converts_contrib("NhwcMaxPool", "x", ceil_mode=0, **_WINDOW)
def channels_last_pool(call: Call, x: Node) -> Node:
    return ops.move_axis(windows.max_pool(call, ops.move_axis(x, -1, 1))[0], 1, -1)
