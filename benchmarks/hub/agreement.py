"""How far two runtimes' answers are apart, and how far rounding alone moves them."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from benchmarks.hub.calls import Arrays, Run
from benchmarks.hub.catalogue import PublicFile

_SEEDS = 3
_LEAST_WEIGHT = 64  # elements; a smaller constant may be a size or a scale that must stay exact


def worst_error(file: PublicFile, own: Run, theirs: Run, calls: Sequence[Arrays]) -> float:
    """The NMSE of the worst output, over all the calls."""
    sums: dict[str, np.ndarray] = {}
    for inputs in calls:
        found = own(inputs)
        for name, needed in theirs(inputs).items():
            got, want = map(file.compared or np.float64, (found[name], needed))
            if got.shape != want.shape:
                return np.inf
            sums[name] = sums.get(name, 0) + np.array([np.square(got - want).sum(), np.square(want).sum()])
    return float(np.max([wrong / (whole or 1) for wrong, whole in sums.values()]))


def drift(file: PublicFile, load: Callable[[bytes], Run], theirs: Run, calls: Sequence[Arrays]) -> float:
    """A runtime's error against itself, once each f32 weight has moved by its last bit.

    In a dynamically quantised model, one rounding that goes the other way moves all that follows.
    """
    return max(worst_error(file, load(_nudged(file, seed)), theirs, calls) for seed in range(_SEEDS))


def _nudged(file: PublicFile, seed: int) -> bytes:
    model, rng = onnx.load(file.path()), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) >= _LEAST_WEIGHT:
            weight = onnx.numpy_helper.to_array(tensor)
            moved = np.nextafter(weight, weight * rng.choice(np.float32([0, 2]), weight.shape))
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
    return model.SerializeToString()
