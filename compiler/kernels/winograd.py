"""The matrices of Winograd's minimal filtering F(m, 3), from polynomial interpolation.

`m` outputs of a 3-tap filter `g` over `m + 2` inputs `d` are `output @ ((filter @ g) * (input @ d))`.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from foldwise.compiler.ir import Array

_POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2)  # and infinity; in pairs, so that the transforms can share sums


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
