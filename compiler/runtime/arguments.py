"""From whatever a caller passes to the arrays that compiled code reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foldwise.compiler.errors import ArgumentError, ShapeError
from foldwise.compiler.ir import Array, DType, Signature, TensorType
from foldwise.compiler.ir.signature import RANDOM_KEYS
from foldwise.compiler.ir.sizes import Symbol, substitute
from foldwise.compiler.runtime import dlpack
from foldwise.compiler.runtime.cuda.arrays import DeviceArray, borrow, is_on_gpu


def by_name(names: Sequence[str], positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    if len(positional) > len(names):
        raise ArgumentError(f"the model takes the inputs {list(names)}, but was given {len(positional)}")
    given = dict(zip(names, positional, strict=False))
    if twice := [name for name in keywords if name in given]:
        raise ArgumentError(f"input {twice[0]!r} was given both by position and by keyword")
    return given | dict(keywords)


def as_arrays(names: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """Each is a NumPy array, or a `DeviceArray` if it is on a GPU."""
    if not isinstance(given, Mapping):
        raise ArgumentError(f"run needs a dict of the inputs {list(names)}, but found {type(given).__name__}")
    if len(given) != len(names) or not all(name in given for name in names):
        raise ArgumentError(f"the model takes the inputs {list(names)}, but was given {list(given)}")
    return {name: _as_array(name, given[name]) for name in names}


def _as_array(name: str, value: Any) -> Array | DeviceArray:
    if isinstance(value, np.ndarray):
        return value
    try:
        if is_on_gpu(value):
            return borrow(name, value)
        return dlpack.on_host(value) if hasattr(value, "__dlpack__") else np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"input {name!r} cannot be read as an array: {error}") from None


def conform(name: str, array: Array | DeviceArray, needed: TensorType) -> Array:
    """`array` as a row-major array of the needed type. It is copied only if it is not one already."""
    if isinstance(array, DeviceArray):
        raise ArgumentError(f"input {name!r} is on a GPU, but the model needs it in host memory")
    if array.shape != needed.shape:
        check_shape(name, array.shape, needed)
    if array.dtype != needed.dtype.numpy:
        array = _convert(name, array, needed.dtype)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def check_shape(name: str, shape: tuple[int, ...], needed: TensorType) -> None:
    if _without_leading_ones(shape) != _without_leading_ones(needed.shape):
        fits_reversed = _without_leading_ones(shape[::-1]) == _without_leading_ones(needed.shape)
        raise ShapeError(
            f"input {name!r} has shape {shape}, but the model needs {needed.shape}",
            hint="the reversed shape would fit: arrays are in NumPy order, which is ggml's ne reversed"
            if fits_reversed
            else None,
        )


def _convert(name: str, array: Array, dtype: DType) -> Array:
    """Any real number may become a float; anything else must keep its value."""
    if array.dtype.kind in "biuf" or array.dtype == DType.bf16.numpy:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy, order="C")
        if dtype.is_float or np.array_equal(converted, array):
            return converted
    raise ShapeError(f"input {name!r} holds {array.dtype} values that are not {dtype}, which the model needs")


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]


def usual_sizes(signature: Signature) -> dict[Symbol, int]:
    """The call that schedules are chosen for."""
    sizes = {symbol: symbol.usual for symbol in signature.symbols}
    if not signature.admits(sizes):
        listed = ", ".join(f"{symbol.name}={size}" for symbol, size in sizes.items())
        raise ArgumentError(
            f"the model must be run at some sizes, but does not take the usual ones, {listed}",
            hint="give it numbers or narrower ranges with dims= or --dim, or give bench some --input",
        )
    return sizes


def sample_inputs(signature: Signature) -> dict[str, Array]:
    """Seeded values for timing and checking: normal floats, and ones for the rest, which suit masks and indices.

    Open sizes take their usual values.
    """
    generator, sizes = np.random.default_rng(0), usual_sizes(signature)
    inputs = {
        name: (generator.standard_normal(each.shape) if each.dtype.is_float else np.ones(each.shape)).astype(
            each.dtype.numpy
        )
        for name, each in signature.substitute(sizes).inputs.items()
        if name != RANDOM_KEYS
    }
    for name, positions in signature.positions.items():
        inputs[name].flat[:] = [substitute(position, sizes) for position in positions]
    return inputs
