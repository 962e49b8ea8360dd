"""The shapes and flags that the tests cover, and ND4J's product in NumPy."""

import itertools

import numpy as np

from foldwise.frontends import nd4j
from tests.gradients.differences import run
from tests.support import random

FLAGS = list(itertools.product([False, True], repeat=3))

# The shapes that meet after any transposes.
PAIRINGS = {
    "vector, vector": ((4,), (4,)),
    "vector, matrix": ((4,), (4, 5)),
    "matrix, vector": ((3, 4), (4,)),
    "matrix, matrix": ((3, 4), (4, 5)),
    "row, column": ((1, 4), (4, 1)),
    "column, row": ((3, 1), (1, 4)),
    "rank 3": ((2, 3, 4), (2, 4, 5)),
    "rank 4": ((2, 3, 2, 3), (2, 3, 3, 4)),
    "rank 6": ((2, 1, 2, 2, 2, 3), (2, 1, 2, 2, 3, 1)),
    "leading ones, matrix": ((1, 1, 3, 4), (4, 5)),
    "matrix, leading one": ((3, 4), (1, 4, 5)),
}


def transposed(array, flag):
    return array.swapaxes(-1, -2) if flag and array.ndim > 1 else array


def product(x, y, trans_x, trans_y, trans_z):
    a, b = transposed(x.astype(np.float64), trans_x), transposed(y.astype(np.float64), trans_y)
    return transposed(np.asarray(a @ b), trans_z)


def operands(pairing, trans_x, trans_y):
    left, right = PAIRINGS[pairing]
    return transposed(random(*left), trans_x), transposed(random(*right, seed=1), trans_y)


class Inputs:
    """Makes an input of each array, so that one compiled graph can hold many cases."""

    def __init__(self):
        self.arrays = {}

    def __call__(self, array):
        name = f"input{len(self.arrays)}"
        self.arrays[name] = array = np.asarray(array)
        return nd4j.input(name, array.shape, array.dtype)

    def run(self, outputs, target):
        return run(outputs, target, **self.arrays)
