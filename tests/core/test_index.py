"""Index arithmetic against plain integers."""

import itertools

import numpy as np
import pytest

from foldwise.compiler.ir.index import Index, Loop, flat, ravel, split_at_digits, unravel


@pytest.mark.parametrize("seed", range(200))
def test_arithmetic_matches_integers(seed):
    generator = np.random.default_rng(seed)
    loops = [Loop(name, int(generator.choice([2, 5, 6, 12, 16]))) for name in "ijk"]
    values = dict(zip(loops, np.indices([loop.extent for loop in loops], sparse=True), strict=True))
    pairs = [(loop.index, values[loop]) for loop in loops]
    for _ in range(8):
        (index, value), (other, other_value) = (pairs[n] for n in generator.integers(len(pairs), size=2))
        number = int(generator.integers(1, 9))
        top = index.bounds[1]
        pairs.append(
            [
                (index * number + other, value * number + other_value),
                (index // number, value // number),
                (index % number, value % number),
                (index * -1 + top + number, top + number - value),
            ][generator.integers(4)]
        )
        index, value = pairs[-1]
        assert (index.evaluate(values) == value).all()
        assert index.bounds[0] <= value.min() and value.max() <= index.bounds[1]


@pytest.mark.parametrize("axes", list(itertools.permutations(range(4))))
def test_a_transpose_and_its_inverse_cancel(axes):
    shape, position = (2, 3, 4, 5), Loop("i", 120).index
    moved_shape = [shape[axis] for axis in axes]
    moved = ravel([unravel(position, shape)[axis] for axis in axes], moved_shape)
    assert ravel([unravel(moved, moved_shape)[axes.index(axis)] for axis in range(4)], shape) == position


def test_splitting_a_loop_removes_division():
    loop = Loop("i", 24)
    index = loop.index % 4 * 6 + loop.index // 4
    outer, inner = split_at_digits(loop, index.digits())
    assert index.stride(loop) is None
    assert index.substitute({loop: flat([outer, inner])}) == Index() + outer.index + inner.index * 6
