"""The builder call that each of ggml's ops stands for. A form that the builder computes otherwise is refused."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from foldwise.compiler.errors import UnsupportedError
from foldwise.frontends.ggml import (
    activations,
    arithmetic,
    attention,
    convolution,
    indexing,
    matrices,
    reductions,
    rotary,
    views,
)
from foldwise.frontends.ggml.cgraph.steps import Step
from foldwise.frontends.ggml.tensor import Tensor


@dataclass(frozen=True)
class Call:
    step: Step
    sources: Sequence[Tensor | None]

    def __getitem__(self, number: int) -> Tensor:
        source = self.optional(number)
        if source is None:
            raise UnsupportedError(f"{self.step.op} lacks its source {number}")
        return source

    def optional(self, number: int) -> Tensor | None:
        return self.sources[number] if number < len(self.sources) else None

    def params(self, layout: str, first: int = 0) -> tuple[Any, ...]:
        """The words of `op_params` from `first` on: an "i" for each integer and an "f" for each float."""
        return struct.unpack_from(f"={layout}", self.step.params, 4 * first)


def _plain(function: Callable[..., Tensor], layout: str = "") -> Callable[[Call], Tensor]:
    """An op whose sources and then whose parameters are the function's arguments."""
    return lambda call: function(*call.sources, *call.params(layout))


def _rope(call: Call) -> Tensor:
    n_dims, mode, is_untruncated, n_ctx_orig, *numbers = call.params("iiiiffffff", 1)
    sources, (offset,) = (call[0], call[1], call.optional(2)), call.params("i", 15)
    options = {"offset": offset, "truncate": not is_untruncated}
    return rotary.rope_ext(*sources, n_dims, mode, n_ctx_orig, *numbers, **options)


def _glu(call: Call) -> Tensor:
    gate: Any = call.step.op.lower()
    if call.optional(1):
        return activations.glu_split(call[0], call[1], gate)
    return activations.glu(call[0], gate, *call.params("i", 1))


_UNARY = (
    "abs ceil cos elu exp expm1 floor gelu gelu_erf gelu_quick hardsigmoid hardswish log neg relu round sgn sigmoid "
    "silu sin softplus sqr sqrt step tanh trunc"
)
_GATES = ("REGLU", "GEGLU", "SWIGLU", "GEGLU_ERF", "GEGLU_QUICK")

CALLS: dict[str, Callable[[Call], Tensor]] = {
    **{name.upper(): _plain(getattr(activations, name)) for name in _UNARY.split()},
    **dict.fromkeys(_GATES, _glu),
    **dict.fromkeys(("CONT", "CPY", "DUP"), _plain(views.cont)),
    "ADD": lambda call: arithmetic.add_cast(call[0], call[1], call.step.result.type),
    "MUL": _plain(arithmetic.mul),
    "SCALE": _plain(arithmetic.scale_bias, "ff"),
    "NORM": _plain(reductions.norm, "f"),
    "RMS_NORM": _plain(reductions.rms_norm, "f"),
    "MUL_MAT": _plain(matrices.mul_mat),
    "MUL_MAT_ID": _plain(matrices.mul_mat_id),
    "GET_ROWS": _plain(indexing.get_rows),
    "ROPE": _rope,
    "IM2COL": lambda call: convolution.im2col(call[0], call[1], *call.params("iiiiiii"), call.step.result.type),
    "SOFT_MAX": lambda call: attention.soft_max_ext(
        call[0], call.optional(1), *call.params("ff"), sinks=call.optional(2)
    ),
    "FLASH_ATTN_EXT": lambda call: attention.flash_attn_ext(
        call[0], call[1], call[2], call.optional(3), *call.params("fff"), sinks=call.optional(4)
    ),
}
"""Each gives the result's elements in order. The caller gives them the result's sizes, type and place."""

ALONG_ROWS = frozenset((*_UNARY.upper().split(), *_GATES, "ADD", "MUL", "SCALE", "NORM", "RMS_NORM"))
"""The ops that make each row of their result (axis 0) from the same row of each source, or from its only one."""
