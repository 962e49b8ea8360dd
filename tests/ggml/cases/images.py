import numpy as np

from tests.ggml.case import case
from tests.ggml.cases.convolution import patches
from tests.support import random

X = random(2, 3, 6, 7)
MODES = {"nearest": 0, "bilinear": 1, "bicubic": 2}
FLAGS = {"align_corners": 1 << 8, "antialias": 1 << 9}


def pooled(function, taps, stride, padding, fill):
    return lambda x: function(patches(x, taps, stride, padding, fill=fill), axis=tuple(range(-len(taps), 0)))


def framed(fill):
    return lambda x: np.pad(x, [(0, 0), (0, 0), (0, 0), (2, 2)], constant_values=fill)


def keys_cubic(d):
    return np.where(d <= 1, 1.25 * d**3 - 2.25 * d**2 + 1, np.where(d < 2, -0.75 * (d - 1) * (d - 2) ** 2, 0))


def resampling(length, size, mode, flag):
    """The matrix that takes an axis from `length` elements to `size`."""
    outputs = np.arange(size)
    if mode == "nearest":
        return np.eye(length)[outputs * length // size]
    at = np.linspace(0, length - 1, size) if flag == "align_corners" else (outputs + 0.5) * length / size - 0.5
    if flag == "antialias":
        weights = np.maximum(1 - np.abs(np.arange(length) - at[:, None]) / max(length / size, 1), 0)
        return weights / weights.sum(1, keepdims=True)
    taps = np.arange(-2, length + 2)
    distances = np.abs(taps - at[:, None])
    weights = np.maximum(1 - distances, 0) if mode == "bilinear" else keys_cubic(distances)
    return weights @ np.eye(length)[taps.clip(0, length - 1)]


def resampled(width, height, channels, mode, flag=None):
    def expected(x):
        planes = resampling(6, height, mode, flag) @ x @ resampling(7, width, mode, flag).T
        return planes[:, np.arange(channels) * 3 // channels]

    return expected


def interpolation(width, height, channels, mode, flag=None):
    return case(
        "interpolate",
        X,
        width,
        height,
        channels,
        2,
        mode,
        options={flag: True} if flag else {},
        gives=resampled(width, height, channels, mode, flag),
        in_ggml=lambda g, *arguments: g.interpolate(*arguments[:-1], MODES[mode] | FLAGS.get(flag, 0)),
        note=f"{mode}-{flag}-{width}x{height}x{channels}",
    )


def windows(image):
    padded = np.pad(image, [(0, 1), (0, 2), (0, 0)])
    return np.stack([padded[top : top + 3, left : left + 3] for top in (0, 3) for left in (0, 3, 6)])


def unpartitioned(parts):
    return np.concatenate([np.concatenate(row, 1) for row in np.split(parts, 2)])[:5, :7]


def with_relative_terms(a, pw, ph):
    return a + (pw[..., None, :] + ph[..., :, None]).reshape(a.shape)


def embedded(dim):
    def expected(times):
        angles = np.outer(times, np.exp(-np.log(10000) * np.arange(dim // 2) / (dim // 2)))
        return np.hstack([np.cos(angles), np.sin(angles), np.zeros((len(times), dim % 2))])

    return expected


CASES = [
    case("pool_1d", X, "max", 3, 2, 1, gives=pooled(np.max, [3], 2, 1, -np.inf), note="max"),
    case("pool_1d", X, "avg", 3, 2, 1, gives=pooled(np.nanmean, [3], 2, 1, np.nan), note="avg"),
    case("pool_1d", X, "avg", 1, 1, 2, gives=framed(0), note="avg-of-padding"),
    case("pool_1d", X, "max", 1, 1, 2, gives=framed(np.finfo("float32").min), note="max-of-padding"),
    case(
        "pool_2d",
        X,
        "max",
        3,
        2,
        2,
        1,
        1,
        0,
        gives=pooled(np.max, [2, 3], (1, 2), [(0, 0), (1, 1)], -np.inf),
        note="max",
    ),
    case("pool_2d", X, "avg", 3, 2, 2, 1, 1, 1, gives=pooled(np.mean, [2, 3], (1, 2), 1, 0), note="avg"),
    case(
        "pool_2d", X, "max", 2, 2, 1, 1, 0.5, 0.5, gives=pooled(np.max, [2, 2], 1, (0, 1), -np.inf), note="half-padding"
    ),
    case(
        "pool_2d",
        random(2, 2, 3, 4, 4),
        "avg",
        4,
        4,
        4,
        4,
        gives=lambda x: x.mean((3, 4), keepdims=True),
        in_ggml=False,
        note="rank-5",
    ),
    *(case("upscale", X, 2, mode, gives=resampled(14, 12, 3, mode), note=mode) for mode in MODES),
    interpolation(10, 5, 6, "nearest"),
    interpolation(10, 4, 2, "bilinear"),
    interpolation(10, 4, 3, "bilinear", "align_corners"),
    interpolation(3, 9, 3, "bilinear", "antialias"),
    interpolation(10, 4, 3, "bicubic"),
    interpolation(4, 11, 3, "bicubic", "align_corners"),
    case("win_part", random(5, 7, 4), 3, gives=windows),
    case(
        "win_part",
        random(2, 5, 7, 4),
        3,
        gives=lambda x: np.concatenate([*map(windows, x)]),
        in_ggml=False,
        note="batched",
    ),
    case("win_unpart", random(6, 3, 3, 4), 7, 5, 3, gives=unpartitioned),
    case(
        "get_rel_pos", random(7, 5, dtype="float16"), 4, 4, gives=lambda a: a[np.subtract.outer(range(4), range(4)) + 3]
    ),
    case("add_rel_pos", random(2, 6, 9), random(2, 2, 3, 3), random(2, 2, 3, 3, seed=1), gives=with_relative_terms),
    case("timestep_embedding", np.array([0, 1.5, 20], "float32"), 8, 10000, gives=embedded(8)),
    case("timestep_embedding", np.array([3, 7], "float32"), 7, 10000, gives=embedded(7), note="odd"),
]
