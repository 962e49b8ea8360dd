"""Fourier transforms, and the mel scale."""

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir import Node
from foldwise.compiler.nn.fourier import transform
from foldwise.frontends.onnx.call import Call, converts
from foldwise.frontends.onnx.reading import read_dtype

_SPECK = 1e-30


@converts("DFT")
def fourier_transform(call: Call, x: Node, *unused: Node | None) -> Node:
    _check_signal(x)
    axis = ops.axis_of(x, call.scalar("axis", -2))
    if axis == x.rank - 1:
        raise ShapeError(f"the last axis of {x.type} holds the real and imaginary parts, so it cannot be transformed")
    inverse, one_sided = bool(call["inverse"]), bool(call["onesided"])
    length = call.scalar("dft_length", 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis])
    return ops.move_axis(transform(ops.move_axis(x, axis, -2), length, inverse, one_sided), -2, axis)


@converts("STFT")
def short_time_transform(call: Call, x: Node, step: Node, window: Node | None = None, *unused: Node | None) -> Node:
    x = ops.merge_axes(x, 2, 0) if x.rank == 2 else x
    _check_signal(x)
    length = call.scalar("frame_length", window.size if window else x.shape[1])
    frames = ops.move_axis(ops.unfold(x, 1, ops.Window(length, call.scalar("frame_step"))), 1, 2)
    if window is not None:
        frames = ops.mul(frames, ops.reshape(window, (length, 1)))
    return _off_the_cut(transform(frames, length, False, bool(call["onesided"])))


@converts("MelWeightMatrix")
def mel_weights(call: Call, *unused: Node) -> Node:
    """`[frequencies, bands]`. Each band is a triangle whose corners are whole frequencies."""
    bands, length, rate = map(call.scalar, ("num_mel_bins", "dft_length", "sample_rate"))
    low, high = map(float, map(call.scalar, ("lower_edge_hertz", "upper_edge_hertz")))
    count = length // 2 + 1
    if min(bands, length) < 0 or not 0 <= low <= high < count * rate / (length + 1):
        raise ShapeError(
            f"a transform of length {length} at {rate} Hz cannot be divided into {bands} bands from {low} to {high} Hz"
        )
    # The last corner is one step short of the upper edge, as ONNX has it.
    mels = np.linspace(np.log1p(low / 700), np.log1p(high / 700), bands + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(mels) // rate
    left, peak, right, at = corners[:-2], corners[1:-1], corners[2:], np.arange(count)[:, None]
    slopes = np.where(at < peak, (at - left) / np.maximum(peak - left, 1), (right - at) / np.maximum(right - peak, 1))
    return ops.constant(np.where(at == peak, 1, np.maximum(slopes, 0)), read_dtype(call["output_datatype"]))


def _off_the_cut(spectra: Node) -> Node:
    """An imaginary part of exactly 0 gets a speck of the sign that gives a negative number the angle +pi.

    Exporters' atan2 gives -pi there, where PyTorch's gives +pi. ONNX Runtime's rounding hides that, and vocoders that
    take a spectrum's phase rely on it.
    """
    real, imaginary = (ops.narrow(spectra, -1, part, 1) for part in (0, 1))
    is_on_cut = ops.apply("and", ops.apply("eq", imaginary, 0), ops.apply("lt", real, 0))
    return ops.concat([real, ops.select(is_on_cut, _SPECK, imaginary)], -1)


def _check_signal(x: Node) -> None:
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal needs a last axis of 1 (real) or 2 (complex), but found {x.type}")
