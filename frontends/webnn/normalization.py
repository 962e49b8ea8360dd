"""Softmax and the norms."""

from collections.abc import Sequence

from foldwise.compiler import ops
from foldwise.compiler.ir import Node
from foldwise.compiler.nn import normalization
from foldwise.compiler.nn.precision import widen
from foldwise.frontends.webnn import checks
from foldwise.frontends.webnn.checks import FLOATS
from foldwise.frontends.webnn.operand import Operand, operator


class Normalization:
    @operator
    def softmax(self, input: Operand, axis: int) -> Node:
        x = checks.tensor("input", input, FLOATS)
        return normalization.softmax(x, checks.axis(x, axis))

    @operator
    def batch_normalization(
        self,
        input: Operand,
        mean: Operand,
        variance: Operand,
        *,
        scale: Operand | None = None,
        bias: Operand | None = None,
        axis: int = 1,
        epsilon: float = 1e-5,
    ) -> Node:
        x = checks.tensor("input", input, FLOATS)
        axis = checks.axis(x, axis)
        means = checks.parameter("mean", mean, x, [x.shape[axis]])
        variances = checks.parameter("variance", variance, x, [x.shape[axis]])
        normal = normalization.batch_norm(widen(x), means, variances, checks.real("epsilon", epsilon), axis)
        return _scale_and_shift(normal, x, scale, bias, [axis])

    @operator
    def instance_normalization(
        self,
        input: Operand,
        *,
        scale: Operand | None = None,
        bias: Operand | None = None,
        epsilon: float = 1e-5,
        layout: str = "nchw",
    ) -> Node:
        x = checks.tensor("input", input, FLOATS, rank=4)
        layout = checks.choice("layout", layout, ["nchw", "nhwc"])
        pixels = [layout.index("h"), layout.index("w")]
        normal = normalization.layer_norm(widen(x), pixels, checks.real("epsilon", epsilon))
        return _scale_and_shift(normal, x, scale, bias, [layout.index("c")])

    @operator
    def layer_normalization(
        self,
        input: Operand,
        *,
        scale: Operand | None = None,
        bias: Operand | None = None,
        axes: Sequence[int] | None = None,
        epsilon: float = 1e-5,
    ) -> Node:
        """`axes` defaults to all but the first."""
        x = checks.tensor("input", input, FLOATS)
        axes = range(1, x.rank) if axes is None else checks.axes(x, axes)
        normal = normalization.layer_norm(widen(x), axes, checks.real("epsilon", epsilon))
        return _scale_and_shift(normal, x, scale, bias, axes)


def _scale_and_shift(normal: Node, x: Node, scale: Operand | None, bias: Operand | None, axes: Sequence[int]) -> Node:
    shape = [x.shape[axis] for axis in axes]
    scales, biases = checks.optional("scale", scale, x, shape), checks.optional("bias", bias, x, shape)
    return ops.cast(normalization.scale_and_shift(normal, scales, biases, axes), x.dtype)
