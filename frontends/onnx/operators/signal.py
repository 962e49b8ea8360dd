"""Fourier transforms, as products with a constant matrix: right for the short frames of audio models."""

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import ShapeError, UnsupportedError
from foldwise.compiler.ir import DType, Node
from foldwise.frontends.onnx.call import Call, converts

_LONGEST = 4096
_LIMITS = f"a matrix product; lengths up to {_LONGEST}"


@converts("DFT", limits=_LIMITS)
def fourier_transform(call: Call, x: Node, *unused: Node | None) -> Node:
    _check_signal(x)
    axis = ops.axis_of(x, call.scalar("axis", -2))
    if axis == x.rank - 1:
        raise ShapeError(f"the last axis of {x.type} holds the real and imaginary parts, so it cannot be transformed")
    inverse, one_sided = bool(call["inverse"]), bool(call["onesided"])
    length = call.scalar("dft_length", 2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis])
    return ops.move_axis(_transform(ops.move_axis(x, axis, -2), length, inverse, one_sided), -2, axis)


@converts("STFT", limits=_LIMITS)
def short_time_transform(call: Call, x: Node, step: Node, window: Node | None = None, *unused: Node | None) -> Node:
    x = ops.merge_axes(x, 2, 0) if x.rank == 2 else x
    _check_signal(x)
    length = call.scalar("frame_length", window.size if window else x.shape[1])
    frames = ops.move_axis(ops.unfold(x, 1, ops.Window(length, call.scalar("frame_step"))), 1, 2)
    if window is not None:
        frames = ops.mul(frames, ops.reshape(window, (length, 1)))
    return _transform(frames, length, False, bool(call["onesided"]))


def _check_signal(x: Node) -> None:
    if x.rank < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal needs a last axis of 1 (real) or 2 (complex), but found {x.type}")


def _transform(x: Node, length: int, inverse: bool, one_sided: bool) -> Node:
    """`[..., samples, parts]` to `[..., frequencies, parts]`, or back. A one-sided inverse gives real numbers."""
    if not 1 <= length <= _LONGEST:
        raise UnsupportedError(f"a Fourier transform of length {length} is not supported; the longest is {_LONGEST}")
    half = length // 2 + 1
    inputs = min(x.shape[-2], half if one_sided and inverse else length)
    impulses = np.eye(inputs)[:, None, :] * np.array([1, 1j])[: x.shape[-1], None]
    if inverse:
        responses = (np.fft.irfft if one_sided else np.fft.ifft)(impulses, length)
    else:
        responses = np.fft.fft(impulses, length)[..., : half if one_sided else length]
    matrix = np.stack([responses] if inverse and one_sided else [responses.real, responses.imag], axis=-1)
    # Sums of thousands of terms cancel almost wholly at quiet frequencies, which f32 would fill with noise.
    samples = ops.merge_axes(ops.cast(ops.narrow(x, -2, 0, inputs), DType.f64), x.rank - 2, 2)
    product = ops.matmul(samples, ops.constant(matrix.reshape(inputs * x.shape[-1], -1)))
    return ops.cast(ops.split_axis(product, -1, *matrix.shape[2:]), x.dtype)
