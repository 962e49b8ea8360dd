"""A transpose of any rank as a few transposes of rank 4 or less."""

import itertools
import math
from collections.abc import Sequence

from foldwise.compiler import ops
from foldwise.compiler.ir import Node

# Axes that are neighbours both now and in the result, named by their places in the result.
Run = list[int]


def transpose_in_steps(x: Node, axes: Sequence[int]) -> Node:
    """The elements of `transpose(x, axes)`, in a shape of rank 4 or less.

    Each step cuts the axes into at most four blocks and reorders them. Taking the step that leaves the fewest runs is
    optimal up to rank 6, and rarely one step over at ranks 7 and 8.
    """
    moving = [axis for axis in axes if x.shape[axis] != 1]
    sizes = [x.shape[axis] for axis in moving]
    runs = _join([[place] for place in ops.inverse(moving)])
    while len(runs) > 1:
        blocks, order = _best_step(runs)
        shape = [math.prod(sizes[place] for run in block for place in run) for block in blocks]
        x = ops.transpose(ops.reshape(x, shape), order)
        runs = _join([run for block in order for run in blocks[block]])
    return x


def _join(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1][-1] + 1 == run[0]:
            joined[-1] = joined[-1] + run
        else:
            joined.append(run)
    return joined


def _best_step(runs: list[Run]) -> tuple[list[list[Run]], tuple[int, ...]]:
    count = min(len(runs), 4)

    def joins(step: tuple[list[list[Run]], tuple[int, ...]]) -> int:
        blocks, order = step
        return sum(blocks[a][-1][-1] + 1 == blocks[b][0][0] for a, b in itertools.pairwise(order))

    cuttings = (
        [runs[start:stop] for start, stop in itertools.pairwise((0, *cuts, len(runs)))]
        for cuts in itertools.combinations(range(1, len(runs)), count - 1)
    )
    return max(itertools.product(cuttings, itertools.permutations(range(count))), key=joins)
