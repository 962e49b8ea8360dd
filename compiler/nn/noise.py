"""Random numbers as a hash of a key and each element's place, so that any thread can compute any of them."""

import math

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Node, Shape

# The shifts and multipliers of SplitMix64's last step, and of Wellons' "lowbias32".
_MIXERS = {
    DType.u64: (30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31),
    DType.u32: (16, 0x7FEB352D, 15, 0x846CA68B, 16),
}


def derived_key(key: Node, purpose: Node | int) -> Node:
    """A u64 scalar whose numbers have nothing to do with those of `key`, or of another purpose."""
    purpose = ops.cast(purpose, DType.u64) if isinstance(purpose, Node) else ops.constant(purpose, DType.u64)
    return _mixed(ops.add(_mixed(key), purpose))


def uniform(key: Node, shape: Shape) -> Node:
    """f32 from 0 up to but not including 1."""
    low, high = (ops.cast(ops.apply("shr", key, shift), DType.u32) for shift in (0, 32))
    places = ops.cast(ops.iota((math.prod(shape),), 0), DType.u32)
    bits = _mixed(ops.add(_mixed(ops.apply("xor", places, low)), high))
    return ops.reshape(ops.mul(ops.cast(ops.cast(ops.apply("shr", bits, 8), DType.i32), DType.f32), 2.0**-24), shape)


def normal(key: Node, shape: Shape) -> Node:
    """f32, by Box and Muller's transform."""
    first, second = (uniform(derived_key(key, purpose), shape) for purpose in (0, 1))
    radius = ops.apply("sqrt", ops.mul(ops.apply("log", ops.sub(1, first)), -2))
    return ops.mul(radius, ops.apply("cos", ops.mul(second, math.tau)))


def _mixed(x: Node) -> Node:
    for step, number in enumerate(_MIXERS[x.dtype]):
        x = ops.mul(x, number) if step % 2 else ops.apply("xor", x, ops.apply("shr", x, number))
    return x
