"""Builders for a graph's leaves."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from foldwise.compiler import ops
from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.ir import Constant, DType, Input, Iota, Node, Scalar, Shape, State, TensorType, as_shape


def input(name: str, shape: Iterable[int], dtype: DType = DType.f32) -> Node:
    return Input(name, TensorType(dtype, as_shape(shape)))()


def state(name: str, shape: Iterable[int], dtype: DType = DType.f32) -> Node:
    return State(name, TensorType(dtype, as_shape(shape)))()


def constant(values: ArrayLike, dtype: DType | None = None, name: str = "") -> Node:
    """A constant. An array that can still be written to is copied, so that later writes do not reach the graph."""
    try:
        array = np.asarray(values)
        with np.errstate(over="ignore", invalid="ignore"):
            array = array.astype((dtype or DType.of(array.dtype)).numpy, copy=array.flags.writeable)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"a constant needs an array of numbers: {error}") from None
    array.flags.writeable = False
    return Constant(array, name)()


def full(shape: Shape, value: Scalar, dtype: DType) -> Node:
    return ops.broadcast(constant(value, dtype), shape)


def iota(shape: Shape, axis: int) -> Node:
    """Each element's own index along `axis`, as i64."""
    along = [size if each == axis else 1 for each, size in enumerate(shape)]
    return ops.broadcast(ops.reshape(Iota(shape[axis])(), along), shape)


def uniform_value(node: Node) -> Scalar | None:
    """The one value that all elements of `node` have, if it is a view of a single constant."""
    while isinstance(node.op, ops.Reshape | ops.Transpose | ops.Broadcast):
        node = node.operands[0]
    if isinstance(node.op, Constant) and node.size == 1:
        value: Scalar = node.op.array.item()
        return value
    return None
