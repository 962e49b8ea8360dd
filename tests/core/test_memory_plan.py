import itertools

import numpy as np
import pytest

from foldwise.compiler.kernels.memory import Block, assign_offsets


@pytest.mark.parametrize(("count", "longest_life"), [(300, 20), (1500, 1000)], ids=["sparse", "crowded"])
def test_blocks_that_live_together_do_not_overlap_and_others_share(count, longest_life):
    generator = np.random.default_rng(0)
    sizes, lives = generator.integers(1, 5, count) * 64, generator.integers(0, longest_life, count)
    blocks = [
        Block(int(size), step, step + int(life)) for step, (size, life) in enumerate(zip(sizes, lives, strict=True))
    ]
    assert assign_offsets(blocks) < sizes.sum() / 2
    for a, b in itertools.combinations(blocks, 2):
        assert b.first_step > a.last_step or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
