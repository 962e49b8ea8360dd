import numpy as np
from ml_dtypes import bfloat16

from tests.ggml.case import THROUGH_F16, case, indices, weight
from tests.support import random

SQUARES = random(2, 4, 4)


def grouped(a, b):
    """`a`, with each matrix repeated for the matrices of `b` that it serves."""
    for axis in range(a.ndim - 2):
        a = a.repeat(b.shape[axis] // a.shape[axis], axis)
    return a


def product(a, b):
    return b @ grouped(a, b).mT


def by_experts(experts, b, ids):
    result = np.zeros((*ids.shape, experts.shape[1]))
    for (token, slot), expert in np.ndenumerate(ids):
        if expert >= 0:
            result[token, slot] = experts[expert] @ b[token, slot % b.shape[1]]
    return result


def transposed_operand(g, a, b):
    return g.mul_mat(g.transpose(a), g.transpose(b))


def contiguous_operands(g, a, b):
    return g.mul_mat(g.cont(g.transpose(a)), g.cont(g.transpose(b)))


CASES = [
    case("mul_mat", weight(random(5, 7)), random(3, 7), gives=product),
    case("mul_mat", weight(random(5, 7)), random(7), gives=lambda a, b: a @ b, note="vector"),
    case("mul_mat", random(7), random(3, 7), gives=lambda a, b: (b @ a)[:, None], note="vector-first"),
    case("mul_mat", weight(random(5, 7)), random(2, 4, 3, 7), gives=product, note="shared"),
    case("mul_mat", random(2, 3, 5, 7), random(4, 6, 3, 7), gives=product, note="grouped"),
    case("mul_mat", random(2, 1, 2, 3, 5, 7), random(2, 3, 4, 3, 2, 7), gives=product, in_ggml=False, note="rank-6"),
    case(
        "mul_mat",
        weight(random(5, 32, dtype="float16")),
        random(3, 32),
        gives=product,
        ggml_nmse=THROUGH_F16,
        note="f16",
    ),
    case(
        "mul_mat",
        weight(random(5, 32, dtype=bfloat16)),
        random(3, 32),
        gives=product,
        ggml_nmse=THROUGH_F16,
        note="bf16",
    ),
    case("mul_mat", random(3, 1), random(4, 1), gives=lambda a, b: np.outer(b, a), note="inner-size-1"),
    case(transposed_operand, random(7, 5), random(7, 3), gives=lambda a, b: b.T @ a, in_ggml=contiguous_operands),
    case("out_prod", random(2, 4, 5), random(6, 4, 3), gives=lambda a, b: b.mT @ grouped(a, b)),
    case("mul_mat_id", weight(random(6, 5, 8)), random(1, 1, 8), indices([[4, 1]]), gives=by_experts, note="one-token"),
    case("mul_mat_id", random(6, 5, 8), random(1, 3, 8), indices([[4, -1, 0]]), gives=by_experts, note="skipped"),
    case(
        "mul_mat_id",
        weight(random(3, 5, 8)),
        random(3, 2, 8),
        indices([[2, 0], [1, -1], [0, 1]]),
        gives=by_experts,
        note="many-tokens",
    ),
    case(
        "mul_mat_id",
        random(3, 5, 8),
        random(3, 1, 8),
        indices([[2, 0], [1, 2], [0, 1]]),
        gives=by_experts,
        note="many-tokens-one-slot",
    ),
    case("diag", random(2, 1, 4), gives=lambda a: a * np.eye(4)),
    case("tri", SQUARES, "upper_diag", gives=np.triu, note="upper_diag"),
    case("tri", SQUARES, "upper", gives=lambda a: np.triu(a, 1), note="upper"),
    case("tri", SQUARES, "lower_diag", gives=np.tril, note="lower_diag"),
    case("tri", SQUARES, "lower", gives=lambda a: np.tril(a, -1), note="lower"),
]
