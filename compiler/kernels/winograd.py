"""Winograd's minimal filtering F(m, 3): its matrices, from polynomial interpolation, and the data that suit it.

`m` outputs of a 3-tap filter `g` over `m + 2` inputs `d` are `output @ ((filter @ g) * (input @ d))`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from foldwise.compiler.ir import Array

_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2)  # and infinity; in pairs, so that the transforms can share sums
MINUS_ONE = _POINTS.index(-1)

MOST_CONTRAST = 8.0
"""How many times a patch's largest pixel may be the largest of any one of its windows."""
LARGEST_PATCH = 2.0**80
"""With gains and weights within the next two limits, no transform or sum of such pixels overflows."""
GREATEST_GAIN, LARGEST_WEIGHT = 2.0**20, 2.0**30


class Transforms(NamedTuple):
    input: Array
    filter: Array
    output: Array


@cache
def transforms(tile: int) -> Transforms:
    points = np.array(_POINTS[: tile + 1], np.float64)
    bases = [polynomial.polyfromroots(np.delete(points, skipped)) for skipped in range(len(points))]
    scales = np.array([polynomial.polyval(point, basis) for point, basis in zip(points, bases, strict=True)])
    return Transforms(
        np.array([*(np.append(basis, 0) for basis in bases), polynomial.polyfromroots(points)]),
        np.vstack([polynomial.polyvander(points, 2) / scales[:, None], np.eye(3)[-1]]),
        np.vstack([polynomial.polyvander(points, tile - 1), np.eye(tile)[-1]]).T,
    )


def tap_points(tile: int) -> tuple[tuple[int, ...], ...]:
    """The taps are multiples of the transformed filter at 0, of its difference at 1 and -1, and of it at infinity."""
    return (0,), (1, 2), (tile + 1,)


def tap_factors(tile: int) -> list[float]:
    matrix = transforms(tile).filter
    return [1 / np.subtract.reduce(matrix[list(points), tap]) for tap, points in enumerate(tap_points(tile))]


def input_gains(filters: Array) -> Array | None:
    """For `[further taps, 9, channels, outputs]`, how strongly each input counts, from 1 up.

    `None` if users may rely on what rounding noise would spoil: the sign of a sum by weights of one sign, an exact
    count by integers, or that an output ignores a tap or a channel that others read.
    `schedules.cpu.winograd.survey` does the same in generated code.
    """
    highest, lowest = filters.max(1), filters.min(1)
    sizes = np.maximum(highest, -lowest).reshape(-1, filters.shape[-1])
    strongest, is_live = sizes.max(1), sizes.any(0)
    if not 0 < strongest.max() <= LARGEST_WEIGHT:
        return None
    has_one_sign = (highest.max((0, 1)) <= 0) | (lowest.min((0, 1)) >= 0)
    is_whole = (sizes == np.rint(sizes)).all(0)
    ignores = ~filters.any((0, 2)).all(0) | ~sizes[strongest > 0].all(0)
    if (is_live & (has_one_sign | is_whole | ignores)).any():
        return None
    return np.asarray(np.maximum(strongest / strongest.max() * GREATEST_GAIN, 1))
