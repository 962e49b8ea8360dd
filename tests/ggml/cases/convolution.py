"""The options of the NumPy forms here are in NumPy's order of axes, and those of the cases in ggml's."""

import numpy as np

from tests.ggml.case import THROUGH_F16, case, weight
from tests.support import random


def patches(x, taps, stride=1, padding=0, dilation=1, fill=0):
    """`[..., *image]` to `[..., *output image, *taps]`."""
    count = len(taps)
    stride, dilation = np.broadcast_to(stride, count), np.broadcast_to(dilation, count)
    padded = np.pad(
        x, [(0, 0)] * (x.ndim - count) + np.broadcast_to(padding, (count, 2)).tolist(), constant_values=fill
    )
    windows = np.lib.stride_tricks.sliding_window_view(
        padded, (np.array(taps) - 1) * dilation + 1, tuple(range(-count, 0))
    )
    return windows[..., *(slice(None, None, step) for step in (*stride, *dilation))]


def im2col(w, x, **geometry):
    axes = w.ndim - 2
    columns = np.moveaxis(patches(x, w.shape[2:], **geometry), -2 * axes - 1, -axes - 1)
    return columns.reshape(*columns.shape[: -axes - 1], -1)


def conv(groups=1, **geometry):
    def expected(w, x):
        channels = 1 - w.ndim
        parts = zip(np.split(w, groups), np.split(x, groups, channels), strict=True)
        products = [im2col(w, x, **geometry) @ w.reshape(len(w), -1).T for w, x in parts]
        return np.moveaxis(np.concatenate(products, -1), -1, channels)

    return expected


def conv_transpose(stride, padding=0, dilation=1, output_padding=0, groups=1):
    def expected(w, x):
        axes, inputs, outputs = w.ndim - 2, len(w) // groups, w.shape[1]
        reach = (np.array(x.shape[2:]) - 1) * stride + (np.array(w.shape[2:]) - 1) * dilation + 1 + output_padding
        y = np.zeros((len(x), groups * outputs, *reach))
        for channel, *pixel in np.ndindex(x.shape[1:]):
            group = slice(channel // inputs * outputs, (channel // inputs + 1) * outputs)
            for tap in np.ndindex(w.shape[2:]):
                place = np.array(pixel) * stride + np.array(tap) * dilation
                y[:, group, *place] += np.outer(x[:, channel, *pixel], w[channel, :, *tap])
        ends = np.broadcast_to(padding, (axes, 2))
        return y[..., *(slice(before, size - after) for (before, after), size in zip(ends, reach, strict=True))]

    return expected


def packed(array):
    """ggml's form of a volume, with its first two axes as one."""
    return array.reshape(-1, *array.shape[2:])


def packed_conv_3d(w, x):
    return packed(conv(**VOLUME)(w.reshape(W3.shape), x.reshape(X3.shape)))


def col2im(columns):
    signal = np.zeros((2, 13))
    for window, taps in enumerate(columns):
        signal[:, 2 * window : 2 * window + 5] += taps.reshape(2, 5)
    return signal[:, 1:-1]


def by_hand(g, w, x):
    columns = g.im2col(w, x, 1, 1, 1, 1, 1, 1, True, "f32")
    product = g.mul_mat(g.reshape_2d(columns, 18, 2 * 8 * 8), g.reshape_2d(w, 18, 4))
    return g.permute(g.reshape_4d(product, 8, 8, 2, 4), 0, 1, 3, 2)


def through_f16(function, *arguments, **details):
    return case(function, *arguments, ggml_nmse=THROUGH_F16, **details)


def beyond_ggml(function, *arguments, **details):
    return case(function, *arguments, in_ggml=False, **details)


W1, X1 = weight(random(4, 3, 3)), random(3, 11)
W2, X2 = weight(random(4, 3, 2, 3)), random(2, 3, 7, 8)
W3, X3 = weight(random(4, 3, 2, 3, 3)), random(2, 3, 4, 5, 6)
HALF_W1, HALF_W2, DEPTHWISE_1, DEPTHWISE_2 = (
    weight(random(*shape, dtype="float16")) for shape in (W1.shape, W2.shape, (4, 1, 3), (3, 1, 2, 3))
)
PLANE, PLANE_ARGUMENTS = {"stride": (1, 2), "padding": [(2, 2), (1, 1)], "dilation": (2, 1)}, (2, 1, 1, 2, 1, 2)
VOLUME = {"stride": (1, 1, 2), "padding": [(1, 1), (0, 0), (2, 2)], "dilation": (2, 1, 1)}
VOLUME_ARGUMENTS = (2, 1, 1, 2, 0, 1, 1, 1, 2)

CASES = [
    through_f16("conv_1d", HALF_W1, X1, 2, 1, 2, gives=conv(stride=2, padding=1, dilation=2)),
    through_f16("conv_1d_ph", HALF_W1, X1, 1, 1, gives=conv(padding=1)),
    through_f16("conv_1d_dw", DEPTHWISE_1, random(1, 4, 10), 1, 0, 1, gives=conv(4)),
    through_f16("conv_1d_dw", DEPTHWISE_1, random(1, 4, 10), 1, 2, 1, gives=conv(4, padding=2), note="padded"),
    through_f16("conv_1d_dw_ph", DEPTHWISE_1, random(4, 10), 2, 1, gives=conv(4, stride=2, padding=1)),
    beyond_ggml("conv_1d", W1, random(2, 2, 3, 11), 1, (2, 0), 1, gives=conv(padding=(2, 0)), note="batched-causal"),
    beyond_ggml("conv_1d_dw", random(8, 1, 3), random(3, 4, 10), gives=conv(4), note="batched-multiplier"),
    through_f16("conv_2d", HALF_W2, X2, *PLANE_ARGUMENTS, gives=conv(**PLANE)),
    through_f16("conv_2d", W2, X2[0], 1, 1, 0, 0, 1, 1, gives=conv(), note="f32-no-batch"),
    through_f16("conv_2d_sk_p0", HALF_W2, X2, gives=conv(stride=(2, 3))),
    through_f16("conv_2d_s1_ph", HALF_W2, X2, gives=conv(padding=1)),
    case("conv_2d_direct", W2, X2, *PLANE_ARGUMENTS, gives=conv(**PLANE)),
    case("conv_2d_direct", np.asarray(W2), X2, *PLANE_ARGUMENTS, gives=conv(**PLANE), note="kernel-as-input"),
    beyond_ggml(
        "conv_2d", weight(random(6, 2, 3, 3)), random(1, 4, 5, 5), options={"groups": 2}, gives=conv(2), note="groups"
    ),
    beyond_ggml(
        "conv_2d",
        W2,
        random(2, 2, 3, 5, 6),
        2,
        2,
        (0, 1),
        (2, 0),
        gives=conv(stride=2, padding=[(2, 0), (0, 1)]),
        note="asymmetric-rank-5",
    ),
    through_f16("conv_2d_dw", DEPTHWISE_2, X2, *PLANE_ARGUMENTS, gives=conv(3, **PLANE)),
    case("conv_2d_dw_direct", weight(random(3, 1, 2, 3)), X2, *PLANE_ARGUMENTS, gives=conv(3, **PLANE)),
    beyond_ggml("conv_3d", W3, X3, 3, gives=conv(), note="rank-5"),
    beyond_ggml(
        "conv_3d",
        weight(random(4, 1, 2, 2, 2)),
        random(1, 2, 3, 3, 3),
        2,
        options={"groups": 2},
        gives=conv(2),
        note="groups",
    ),
    through_f16("conv_3d", packed(W3), packed(X3), 3, *VOLUME_ARGUMENTS, gives=packed_conv_3d),
    case("conv_3d_direct", packed(W3), packed(X3), *VOLUME_ARGUMENTS, 3, 2, 4, gives=packed_conv_3d),
    case("conv_transpose_1d", weight(random(3, 2, 4)), random(1, 3, 5), 3, 0, 1, gives=conv_transpose(3)),
    beyond_ggml(
        "conv_transpose_1d",
        weight(random(4, 1, 3)),
        random(1, 4, 5),
        2,
        1,
        1,
        options={"output_padding": 1, "groups": 4},
        gives=conv_transpose(2, 1, 1, 1, 4),
        note="options",
    ),
    case("conv_transpose_2d_p0", weight(random(3, 2, 3, 3)), random(2, 3, 4, 4), 2, gives=conv_transpose(2)),
    through_f16(
        "conv_transpose_2d_p0",
        weight(random(3, 2, 2, 3, dtype="float16")),
        random(1, 3, 4, 5),
        2,
        gives=conv_transpose(2),
        note="f16",
    ),
    beyond_ggml(
        "conv_transpose_2d",
        weight(random(4, 3, 2, 3)),
        random(2, 4, 3, 4),
        (2, 3),
        options={"padding": ((1, 0), 1), "output_padding": (1, 2), "dilation": (1, 2), "groups": 2},
        gives=conv_transpose((3, 2), [(1, 1), (1, 0)], (2, 1), (2, 1), 2),
    ),
    case("im2col", W2, X2, *PLANE_ARGUMENTS, True, "f32", gives=lambda w, x: im2col(w, x, **PLANE)),
    case(
        "im2col",
        W1,
        random(2, 3, 11),
        2,
        0,
        1,
        0,
        1,
        0,
        False,
        "f16",
        gives=lambda w, x: im2col(w, x, stride=2, padding=1),
        note="1d-f16",
    ),
    case(
        "im2col_3d",
        packed(W3),
        packed(X3),
        3,
        *VOLUME_ARGUMENTS,
        "f32",
        gives=lambda w, x: packed(im2col(W3, x.reshape(X3.shape), **VOLUME)),
    ),
    case(by_hand, W2, X2, gives=conv(padding=1)),
    case("col2im_1d", random(5, 10), 2, 2, 1, gives=col2im),
    case("ssm_conv", random(2, 5, 7), weight(random(5, 4)), gives=lambda x, c: conv(5)(c[:, None], x).mT),
]
