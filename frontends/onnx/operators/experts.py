"""ONNX Runtime's mixtures of experts: each token goes through the few networks that its router rates highest."""

import math
from collections.abc import Callable
from typing import Any

from onnx.defs import OpSchema

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import activations, normalization, packed_integers
from foldwise.compiler.nn.precision import widen
from foldwise.compiler.ops.blocks import LINEAR_WIDTHS
from foldwise.frontends.onnx.call import Call
from foldwise.frontends.onnx.contrib import converts_contrib, named_inputs, refuse, shaped, shaped_if_given

_Type = OpSchema.AttrType
_ROUTING: dict[str, Any] = {
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "activation_type": "relu",
    "k": 1,
    "normalize_routing_weights": 0,
    "swiglu_fusion": 0,
    "swiglu_limit": math.inf,
    "swiglu_limit_after_activation": 0,
    "use_sparse_mixer": 0,
}
_ACTIVATIONS: dict[str, Callable[[Node], Node]] = {
    "gelu": activations.gelu_tanh,
    "identity": lambda x: x,
    "relu": activations.relu,
    "silu": activations.silu,
}
_UNSTATED, _INT8 = 0, 4  # levels of accuracy

_Product = Callable[[str, Node, Node], Node]
"""From a layer's name, `[tokens, k, 1, depth]` and the `[tokens, k]` chosen experts, to `[tokens, k, 1, width]`."""


def _activated(call: Call, x: Node) -> Node:
    if (name := call["activation_type"]) in _ACTIVATIONS:
        return _ACTIVATIONS[name](x)
    refuse(call, activation_type="swiglu", swiglu_fusion=1, swiglu_limit_after_activation=0)
    pairs, limit = ops.split_axis(x, -1, x.shape[-1] // 2, 2), call["swiglu_limit"]
    gate, linear = (ops.merge_axes(ops.narrow(pairs, -1, each, 1), x.rank - 1, 2) for each in range(2))
    gate, linear = ops.apply("min", gate, limit), activations.clamp(linear, -limit, limit)
    opened = ops.mul(gate, activations.sigmoid(ops.mul(gate, call["activation_alpha"])))
    return ops.mul(opened, ops.add(linear, call["activation_beta"]))


def _mixture(call: Call, x: Node, product: _Product) -> Node:
    refuse(call, "fc3_experts_weights", "fc3_experts_bias", use_sparse_mixer=0)
    tokens, count = math.prod(x.shape[:-1]), shaped(call, "fc1_experts_weights", None, None, None).shape[0]
    scores, k = widen(shaped(call, "router_probs", tokens, count)), call["k"]
    if not 0 < k <= count:
        raise ShapeError(f"{call.schema.name} cannot choose k={k} of {count} experts")
    chosen = ops.narrow(ops.argsort(scores, 1, descending=True), 1, 0, k)
    stated = shaped_if_given(call, "router_weights", tokens, count)
    shares = ops.gather(widen(stated) if stated else normalization.softmax(scores), chosen, 1)
    if call["normalize_routing_weights"]:
        shares = ops.div(shares, ops.reduce("add", shares, [1], keep=True))

    def layer(name: str, rows: Node) -> Node:
        y = product(name, rows, chosen)
        bias = shaped_if_given(call, f"{name}_experts_bias", count, y.shape[3])
        return ops.add(y, ops.reshape(ops.cast(ops.take(bias, chosen, 0), y.dtype), y.shape)) if bias else y

    rows = ops.broadcast(ops.reshape(widen(x), (tokens, 1, 1, x.shape[-1])), (tokens, k, 1, x.shape[-1]))
    results = layer("fc2", _activated(call, layer("fc1", rows)))
    mixed = ops.reduce("add", ops.mul(results, ops.reshape(shares, (tokens, k, 1, 1))), [1])
    return ops.cast(ops.reshape(mixed, x.shape), x.dtype)


def _rows_of(call: Call, layer: str, length: int) -> Node:
    """Older files state the last two sizes the other way round, for the same elements."""
    count = named_inputs(call)["router_probs"].shape[1]
    return ops.reshape(shaped(call, f"{layer}_experts_weights", count, None, None), (count, -1, length))


@converts_contrib(
    "MoE",
    "input router_probs fc1_experts_weights fc1_experts_bias? fc2_experts_weights fc2_experts_bias? "
    "fc3_experts_weights? fc3_experts_bias?",
    limits="not `fc3` or `use_sparse_mixer`; SwiGLU must be interleaved",
    **_ROUTING,
)
def mixture(call: Call, x: Node, *unused: Node | None) -> Node:
    def product(layer: str, rows: Node, chosen: Node) -> Node:
        return ops.matmul(rows, ops.take(ops.matrix_transpose(_rows_of(call, layer, rows.shape[3])), chosen, 0))

    return _mixture(call, x, product)


def _dequantized(call: Call, layer: str, depth: int) -> Node:
    own = f"{layer}_expert_weight_bits"
    attribute = own if own in call.attributes else "expert_weight_bits"
    width, group = call[attribute], call.get("block_size") or depth
    if width not in LINEAR_WIDTHS:
        raise UnsupportedError(f"QMoE with {attribute}={width} is not supported")
    if group % 16 or depth % group:
        raise UnsupportedError(f"QMoE with rows of {depth} and a block_size of {group} is not supported")
    packed, groups = _rows_of(call, layer, depth * width // 8), depth // group
    if packed.dtype is not DType.u8:
        raise ShapeError(f"QMoE needs weights of bytes, but found {packed.type}")
    count, columns, _ = packed.shape
    is_by_row = named_inputs(call).get(f"{layer}_scales", packed).rank == 2 and groups == 1
    scales = shaped(call, f"{layer}_scales", *((count, columns) if is_by_row else (count, columns, groups)))
    if zeros := named_inputs(call).get(f"{layer}_zero_points"):
        zeros = ops.reshape(packed_integers.unpack(zeros, width, scales.shape[-1]), (count, columns, groups))
    return packed_integers.dequantize_groups(
        ops.split_axis(packed, 2, groups, group * width // 8),
        width,
        ops.reshape(scales, (count, columns, groups)),
        zeros,
        is_exact=call["accuracy_level"] not in (_UNSTATED, _INT8),
    )


@converts_contrib(
    "QMoE",
    "input router_probs fc1_experts_weights fc1_scales? fc1_experts_bias? fc2_experts_weights fc2_scales? "
    "fc2_experts_bias? fc3_experts_weights? fc3_scales? fc3_experts_bias? fc1_zero_points? fc2_zero_points? "
    "fc3_zero_points? router_weights? fc1_global_scale? fc2_global_scale? fc1_act_scale? fc2_act_scale? "
    "fc1_act_block_scale? fc2_act_block_scale?",
    limits="as `MoE`; integers of 2, 4 or 8 bits, not prepacked; needs `normalize_routing_weights` or `router_weights`",
    accuracy_level=0,
    block_size=_Type.INT,
    expert_weight_bits=4,
    fc1_expert_weight_bits=_Type.INT,
    fc2_expert_weight_bits=_Type.INT,
    fc3_expert_weight_bits=_Type.INT,
    quant_type="int",
    weights_prepacked=-1,
    **_ROUTING,
)
def quantized_mixture(call: Call, x: Node, *unused: Node | None) -> Node:
    of_floats = (f"fc{layer}_{kind}_scale" for layer in (1, 2) for kind in ("global", "act", "act_block"))
    refuse(call, "fc3_scales", "fc3_zero_points", *of_floats, quant_type="int")
    if call["weights_prepacked"]:
        refuse(call, weights_prepacked=-1)
    if "router_weights" not in named_inputs(call):  # ONNX Runtime's CPU kernel then normalises, whatever it is told
        refuse(call, normalize_routing_weights=1)

    def product(layer: str, rows: Node, chosen: Node) -> Node:
        return ops.matmul(rows, ops.matrix_transpose(ops.take(_dequantized(call, layer, rows.shape[3]), chosen, 0)))

    return _mixture(call, x, product)
