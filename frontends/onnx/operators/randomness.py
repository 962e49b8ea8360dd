"""Random numbers. ONNX fixes their distributions, and leaves the generator to the runtime."""

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import DType, Node
from foldwise.compiler.nn import noise
from foldwise.compiler.nn.normalization import softmax
from foldwise.compiler.nn.precision import widen
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.reading import read_dtype

RANDOM_OPS = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def _key(call: Call) -> Node:
    return call.context.random_key(call.get("seed"))


def _dtype(call: Call, like: Node | None) -> DType:
    return like.dtype if like and "dtype" not in call.attributes else read_dtype(call["dtype"])


@converts("RandomNormal", "RandomNormalLike")
def random_normal(call: Call, like: Node | None = None) -> Node:
    dtype = _dtype(call, like)
    numbers = ops.cast(noise.normal(_key(call), like.shape if like else tuple(call["shape"])), dtype.arithmetic)
    return ops.cast(ops.add(ops.mul(numbers, call["scale"]), call["mean"]), dtype)


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(call: Call, like: Node | None = None) -> Node:
    dtype = _dtype(call, like)
    numbers = ops.cast(noise.uniform(_key(call), like.shape if like else tuple(call["shape"])), dtype.arithmetic)
    return ops.cast(ops.add(ops.mul(numbers, call["high"] - call["low"]), call["low"]), dtype)


@converts("Bernoulli")
def bernoulli(call: Call, chance: Node) -> Node:
    numbers = ops.cast(noise.uniform(_key(call), chance.shape), chance.dtype.arithmetic)
    return ops.cast(ops.apply("lt", numbers, widen(chance)), _dtype(call, chance))


@converts("Multinomial")
def multinomial(call: Call, logits: Node) -> Node:
    """A sample is the count of classes whose running total a random number has reached."""
    if logits.rank != 2:
        raise ShapeError(f"Multinomial needs [batch, classes], but found {logits.type}")
    batch, classes = logits.shape
    totals = ops.merge_axes(ops.scan("add", softmax(ops.cast(logits, DType.f32)), 1), 1, 0)
    numbers = ops.mul(noise.uniform(_key(call), (batch, call["sample_size"], 1)), ops.narrow(totals, 2, classes - 1, 1))
    return ops.reduce("add", ops.cast(ops.apply("le", totals, numbers), _dtype(call, None)), [2])
