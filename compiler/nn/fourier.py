"""Fourier transforms, as products with constant matrices: one for the short frames of audio models, else several."""

import math

import numpy as np

from foldwise.compiler import ops
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir import Array, DType, Node

LONGEST = 2**24
_LONGEST_IN_ONE_PRODUCT, _LONGEST_UNSPLIT = 4096, 128
_MOST_LOPSIDED = 64  # the ratio of the two factors of a length
_LEAST_ENVELOPE = 1e-11


def transform(x: Node, length: int, inverse: bool, one_sided: bool, dtype: DType = DType.f64) -> Node:
    """`[..., samples, parts]` to `[..., frequencies, parts]`, or back. A one-sided inverse gives real numbers."""
    if not 1 <= length <= LONGEST:
        raise UnsupportedError(f"a Fourier transform of length {length} is not supported; the longest is {LONGEST}")
    if length > _LONGEST_IN_ONE_PRODUCT or (length > _LONGEST_UNSPLIT and _is_squarish(length)):
        return ops.cast(_long_transform(ops.cast(x, dtype), length, inverse, one_sided), x.dtype)
    half = length // 2 + 1
    inputs = min(x.shape[-2], half if one_sided and inverse else length)
    impulses = np.eye(inputs)[:, None, :] * np.array([1, 1j])[: x.shape[-1], None]
    if inverse:
        responses = (np.fft.irfft if one_sided else np.fft.ifft)(impulses, length)
    else:
        responses = np.fft.fft(impulses, length)[..., : half if one_sided else length]
    matrix = np.stack([responses] if inverse and one_sided else [responses.real, responses.imag], axis=-1)
    matrix[abs(matrix) < 1e-14] = 0  # so that what is real comes out as real
    # Sums of thousands of terms cancel almost wholly at quiet frequencies, which f32 would fill with noise.
    samples = ops.merge_axes(ops.cast(ops.narrow(x, -2, 0, inputs), dtype), x.rank - 2, 2)
    product = ops.matmul(samples, ops.constant(matrix.reshape(inputs * x.shape[-1], -1), dtype))
    return ops.cast(ops.split_axis(product, -1, *matrix.shape[2:]), x.dtype)


def _long_transform(x: Node, length: int, inverse: bool, one_sided: bool) -> Node:
    half = length // 2 + 1
    x = _with_length(_with_length(x, -2, half) if inverse and one_sided else x, -2, length)
    if not inverse:
        return ops.narrow(_forward(x), -2, 0, half if one_sided else length)
    gains = np.full((length, 1), 1 / length)
    if one_sided:  # each frequency between the ends stands for its mirror image too
        gains[1 : (length + 1) // 2] *= 2
    conjugate = ops.constant([1, -1], x.dtype)
    y = _forward(ops.mul(ops.mul(_with_length(x, -1, 2), conjugate), ops.constant(gains, x.dtype)))
    return ops.narrow(y, -1, 0, 1) if one_sided else ops.mul(y, conjugate)


def _factors(length: int) -> tuple[int, int]:
    rows = max(each for each in range(1, math.isqrt(length) + 1) if length % each == 0)
    return rows, length // rows


def _is_squarish(length: int) -> bool:
    rows, columns = _factors(length)
    return columns <= _MOST_LOPSIDED * rows


def _forward(x: Node) -> Node:
    """Cooley and Tukey's step: the samples are a matrix, whose columns are transformed, and then its rows."""
    length, axis = x.shape[-2], x.rank - 2
    if not _is_squarish(length):
        return _as_convolution(x)
    rows, columns = _factors(length)
    y = transform(ops.move_axis(ops.split_axis(x, axis, rows, columns), -3, -2), rows, False, False, x.dtype)
    y = _times(y, np.exp(-2j * np.pi / length * np.outer(np.arange(columns), np.arange(rows))))
    y = transform(ops.move_axis(y, -3, -2), columns, False, False, x.dtype)
    return ops.merge_axes(ops.move_axis(y, -3, -2), axis, 2)


def _as_convolution(x: Node) -> Node:
    """Bluestein's way, for a length without two similar factors: a convolution with a chirp, at a length with them."""
    length = x.shape[-2]
    padded = math.ceil(math.sqrt(2 * length)) ** 2
    chirp = np.exp(1j * np.pi / length * (np.arange(length) ** 2 % (2 * length)))
    response = np.fft.fft(np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]))
    spectrum = _long_transform(_times(_with_length(x, -1, 2), chirp.conj()), padded, False, False)
    y = _long_transform(_times(spectrum, response), padded, True, False)
    return _times(ops.narrow(y, -2, 0, length), chirp.conj())


def _times(x: Node, factors: Array) -> Node:
    """The complex product with constants."""
    real, imaginary = (ops.narrow(x, -1, part, 1) for part in (0, 1))
    by_real, by_imaginary = (np.stack([each.real, each.imag], -1) for each in (factors, 1j * factors))
    return ops.add(
        ops.mul(real, ops.constant(by_real, x.dtype)), ops.mul(imaginary, ops.constant(by_imaginary, x.dtype))
    )


def _with_length(x: Node, axis: int, length: int) -> Node:
    """Cut short, or followed by zeros."""
    kept = min(x.shape[axis], length)
    return ops.pad(ops.narrow(x, axis, 0, kept), axis, 0, length - kept)


def inverse_short_time(spectra: Node, window: Node, hop: int) -> Node:
    """One-sided `[..., frames, frequencies, 2]` to `[..., samples]`. A sample that no window reaches is 0."""
    count, (size,) = spectra.shape[-3], window.shape
    frames = ops.reshape(transform(spectra, size, True, True, spectra.dtype), (*spectra.shape[:-2], size))

    def overlapped(x: Node) -> Node:
        return ops.OverlapAdd(x.rank - 2, (count - 1) * hop + size, hop)(ops.matrix_transpose(x))

    envelope = overlapped(ops.broadcast(ops.mul(window, window), (count, size)))
    gain = ops.select(ops.apply("lt", envelope, _LEAST_ENVELOPE), 0, ops.div(1, envelope))
    return ops.mul(overlapped(ops.mul(frames, window)), gain)
