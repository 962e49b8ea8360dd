"""Arrays for a call to write its outputs into."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from foldwise.compiler.ir import Array, TensorType
from foldwise.compiler.kernels.memory import allocate

_FEWEST_RECYCLED_BYTES = 1 << 17


def output_maker(needed: TensorType) -> Callable[[], Array]:
    """Large outputs reuse the memory of one that the caller has dropped, since fresh pages are slow to touch."""
    shape, dtype, size = needed.shape, needed.dtype.numpy, needed.nbytes
    if size < _FEWEST_RECYCLED_BYTES:
        return partial(np.empty, shape, dtype)
    dropped: deque[Array] = deque(maxlen=1)

    def make() -> Array:
        try:
            memory = dropped.pop()
        except IndexError:
            memory = allocate(size)
        # Every view keeps `owner` alive, because NumPy looks no further for a base than the memoryview.
        owner = np.frombuffer(memory.data, dtype)
        weakref.finalize(owner, dropped.append, memory).atexit = False
        return owner.reshape(shape)

    return make
