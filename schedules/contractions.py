"""What the rules of every target do with a matmul or a convolution."""

from foldwise.compiler.ir.index import ravel
from foldwise.compiler.kernels.contractions import Contraction, tabulate
from foldwise.compiler.kernels.expressions import load
from foldwise.compiler.kernels.packing import GroupsInside
from foldwise.compiler.ops import Conv, Matmul
from foldwise.schedules.plan import Plan


def is_contraction(plan: Plan) -> bool:
    return isinstance(plan.kernel.anchor, Matmul | Conv)


def with_groups_inside(plan: Plan) -> Contraction:
    """The contraction, with a convolution's constant weights packed so that neighbouring groups lie side by side."""
    product, weights = Contraction(plan.kernel), plan.kernel.operands[1]
    if not (product.conv and weights.constant):
        return product
    groups, depth, columns = weights.shape
    packed = plan.packed(weights.constant, GroupsInside(), weights.constant.dtype, weights.constant.size)
    regrouped = tabulate(weights.shape, lambda g, k, n: load(packed, ravel([k, g, n], [depth, groups, columns])))
    return product.with_operand(1, regrouped)
