import numpy as np

from tests.ggml.case import case, indices
from tests.support import random

X, RANK_6 = random(2, 3, 4, 21), random(2, 2, 3, 2, 3, 5)
TIED = np.array([[1, 7, 7, 2], [3, 3, 0, -1]], "float32")


def normalised(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def in_groups(*starts):
    return lambda x: np.concatenate([normalised(part, (1, 2, 3)) for part in np.split(x, starts, 1)], 1)


def cross_entropy(logits, labels):
    return [-(labels * (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))).sum(-1).mean()]


def top_k_in_order(g, a):
    """ggml's order is its own, so both sides are sorted."""
    picks = g.cast(g.top_k(a, 4), "f32")
    return g.get_rows(g.reshape_3d(picks, 1, 4, 3), g.argsort(picks, "asc"))


CASES = [
    case("sum", X + 1, gives=lambda x: [x.sum()]),
    case("sum_rows", X, gives=lambda x: x.sum(-1, keepdims=True)),
    case("sum_rows", RANK_6, gives=lambda x: x.sum(-1, keepdims=True), in_ggml=False, note="rank-6"),
    case("mean", X, gives=lambda x: x.mean(-1, keepdims=True)),
    case("cumsum", X, gives=lambda x: x.cumsum(-1)),
    case("count_equal", indices([[1, 2, 3], [4, 5, 6]]), indices([[1, 0, 3], [4, 0, 0]]), gives=lambda a, b: [3]),
    case("cross_entropy_loss", X, np.abs(random(*X.shape, seed=1)), gives=cross_entropy),
    case("argmax", random(5, 37), gives=lambda x: x.argmax(-1)),
    case("argmax", TIED, gives=lambda x: [2, 1], note="ties"),
    case("argsort", X, "asc", gives=np.argsort, note="asc"),
    case("argsort", X, "desc", gives=lambda x: np.argsort(-x), note="desc"),
    case("argsort_top_k", X, 3, gives=lambda x: np.argsort(-x)[..., :3]),
    case(top_k_in_order, random(3, 20), gives=lambda x: np.sort(np.argsort(-x)[:, :4])[..., None]),
    case("norm", X + 3, 1e-5, gives=normalised),
    case("norm", RANK_6, 1e-5, gives=normalised, in_ggml=False, note="rank-6"),
    case("rms_norm", X, 0.1, gives=lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)),
    case("l2_norm", X, 4.5, gives=lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 4.5)),
    case("group_norm", random(2, 6, 3, 5), 3, 1e-5, gives=in_groups(2, 4)),
    case("group_norm", random(2, 7, 3, 5), 3, 1e-5, gives=in_groups(3, 6), note="uneven"),
    case(
        "repeat_back",
        random(4, 3, 6),
        random(2, 1, 3),
        gives=lambda a, b: a.reshape(2, 2, 3, 2, 3).sum((0, 2, 3))[:, None],
    ),
]
