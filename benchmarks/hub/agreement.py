"""How far two runtimes' answers are apart, and how far rounding alone moves them."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

from benchmarks.hub.calls import Arrays, Run
from benchmarks.hub.catalogue import PublicFile

_SEEDS = 3
_MOST_DRIFTS = 2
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


def judge(
    file: PublicFile, own: Run, load_peer: Callable[[Path | bytes], Run], calls: Sequence[Arrays]
) -> tuple[float, float]:
    """The NMSE, and the most that it may be. For an int8 file that follows from the peer's error against itself."""
    if file.tolerance:
        return worst_error(file, own, load_peer(file.path()), calls), file.tolerance
    model = _unsigned(file)
    theirs = load_peer(model.SerializeToString())
    others = (load_peer(_nudged(model, seed).SerializeToString()) for seed in range(_SEEDS))
    drift = max(worst_error(file, other, theirs, calls) for other in others)
    return worst_error(file, own, theirs, calls), _MOST_DRIFTS * drift


def _unsigned(file: PublicFile) -> onnx.ModelProto:
    """The same model, with 128 added to its int8 weights and their zero points.

    Without VNNI, ONNX Runtime's sums with signed weights saturate. With unsigned ones they are exact.
    """
    model = onnx.load(file.path())
    del model.graph.value_info[:]  # it declares the signed types
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            _replace(tensor, onnx.numpy_helper.to_array(tensor).view(np.uint8) ^ np.uint8(128))
    return model


def _nudged(model: onnx.ModelProto, seed: int) -> onnx.ModelProto:
    """Each f32 weight moves by its last bit, which shows how far a rounding that goes the other way moves the rest."""
    model, rng = copy.deepcopy(model), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) >= _LEAST_WEIGHT:
            weight = onnx.numpy_helper.to_array(tensor)
            _replace(tensor, np.nextafter(weight, weight * rng.choice(np.float32([0, 2]), weight.shape)))
    return model


def _replace(tensor: onnx.TensorProto, values: np.ndarray) -> None:
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(values), tensor.name))
