"""A graph in bands gives what the whole one does, in less memory."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import Graph
from foldwise.compiler.ir.graph import verify
from foldwise.compiler.kernels import bands
from foldwise.compiler.nn import activations, convolution, normalization
from foldwise.compiler.ops import Window
from foldwise.compiler.stages import optimise
from tests.support import nmse, random


def layer(x, outputs, window, seed=0, groups=1):
    shape = (outputs, x.shape[1] // groups, *[window.size] * (x.rank - 2))
    weights = random(*shape, seed=seed) / np.sqrt(np.prod(shape[1:]), dtype=np.float32)
    y = convolution.conv(x, ops.constant(weights), [window] * (x.rank - 2), groups)
    return ops.add(y, ops.along_axis(ops.constant(random(outputs, seed=seed)), y, 1))


def random_network(seed):
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 3), 4, rng.integers(20, 40), *rng.integers(5, 9, rng.integers(0, 3)))
    made = [layer(ops.input("x", tuple(map(int, shape))), 4, Window(3, padding=(1, 1)))]

    def window():
        size, stride, dilation, before, after = map(int, rng.integers([1, 1, 1, 0, 0], [4, 3, 3, 3, 3]))
        return Window(size, stride, dilation, (before, after))

    moves = [
        lambda x: layer(x, 4, window(), seed, int(rng.choice([1, 2]))),
        lambda x: ops.add(x, layer(activations.relu(x), x.shape[1], Window(3, padding=(1, 1)), seed)),
        lambda x: normalization.group_norm(ops.add(x, 30), 2, 1e-5),
        lambda x: normalization.layer_norm(x, [1], 1e-3),
        lambda x: ops.repeat(x, (1, 1, 2, *[1] * (x.rank - 3))),
        lambda x: ops.concat([x, *[each for each in made if each.shape[2:] == x.shape[2:]][:1]], 1),
        lambda x: ops.sub(x, ops.reduce("max", x, [2], keep=True)),
        lambda x: ops.mul(x, ops.constant(random(*x.shape[2:], seed=seed))),
        lambda x: ops.narrow(ops.pad(x, 1, 1, 1, 0), 1, 0, x.shape[1]),
        lambda x: ops.flip(x, 2),
    ]
    while len(made) < 8:
        try:
            y = moves[rng.integers(len(moves))](made[-1])
        except fw.ShapeError:
            continue
        made += [y] * (y.size > 0)
    return Graph({"y": layer(made[-1], 2, Window(1)), "z": made[rng.integers(8)]})


@pytest.mark.parametrize("most_kept", [0, 2**30])
def test_random_networks(most_kept):
    grown = 0
    for seed in range(40):
        whole = optimise(random_network(seed))
        banded = bands.in_bands(whole, bands.Banding(1, 1, 1, most_kept))
        verify(banded)
        grown += len(banded) > 2 * len(whole)
        x = random(*whole.signature.inputs["x"].shape)
        for got, expected in zip(*(fw.compile(each, "reference")(x) for each in (banded, whole)), strict=True):
            assert nmse(got, expected) < 1e-9, seed
    assert grown > 30


def test_a_decoder_is_compiled_in_bands_and_computes_twice_what_it_cannot_keep(monkeypatch):
    def block(x, seed):
        return layer(activations.relu(normalization.group_norm(x, 4, 1e-5)), 16, Window(3, padding=(1, 1)), seed)

    x = layer(ops.repeat(ops.input("x", (1, 16, 96, 8)), (1, 1, 2, 2)), 16, Window(3, padding=(1, 1)))
    graph, image = Graph({"y": layer(ops.add(x, block(block(x, 1), 2)), 1, Window(1))}), x.type.nbytes
    whole = fw.compile(graph, threads=1, precision="exact")
    monkeypatch.setattr(bands, "FOR_MEMORY", bands.Banding(image, image, image // 16, image))
    banded, latent = fw.compile(graph, threads=1, precision="exact"), random(1, 16, 96, 8)
    assert nmse(banded(latent), whole(latent)) < 1e-10
    assert banded.arena_bytes < 1.5 * image < 3 * image <= whole.arena_bytes
    assert 1.3 < sum(each.flops for each in banded.kernels) / sum(each.flops for each in whole.kernels) < 1.7
