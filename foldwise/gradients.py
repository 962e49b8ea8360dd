"""Gradients of any frontend's tensors."""

from collections.abc import Sequence
from typing import TypeVar

from foldwise.compiler.autodiff import gradients
from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.ir import Tensor

T = TypeVar("T", bound=Tensor)


def grad(loss: Tensor, tensors: Sequence[T]) -> list[T]:
    """The gradient of the sum of `loss` by each of `tensors`, as tensors of the same frontend and shape."""
    if not isinstance(tensors, Sequence) or not all(isinstance(each, Tensor) for each in (loss, *tensors)):
        raise ArgumentError(f"grad needs a tensor and a list of tensors, but found {loss!r:.80} and {tensors!r:.80}")
    nodes = gradients(loss.node, [tensor.node for tensor in tensors])
    return [tensor.with_node(node) for tensor, node in zip(tensors, nodes, strict=True)]
