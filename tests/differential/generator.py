"""From a seed to a whole trial."""

from contextlib import suppress

import numpy as np

import foldwise as fw
from foldwise.compiler.ir import DType, Graph, reachable
from foldwise.compiler.ir.sizes import hint
from foldwise.schedules.cpu.machine import INSTRUCTION_SETS
from tests.differential.core_moves import Unfit
from tests.differential.frontend_moves import FrontendMoves
from tests.differential.layers import LAYERS, OPEN_LAYERS, RARER_LAYERS
from tests.differential.open_moves import OpenMoves
from tests.differential.trial import Trial, compare

_MOST_RANK = 8
_MOST_ATTEMPTS = 100
_SHAPES = (  # ranks, sizes and the most elements
    ((0, 3), (1, 2, 3, 4, 5, 7), 2_000),
    ((0, 5), (0, 1, 1, 2, 3), 2_000),
    ((1, 4), (1, 2, 3, 4, 6, 8), 4_000),
    ((1, 4), (1, 3, 7, 8, 16, 17, 33, 64), 40_000),
    ((5, 8), (1, 1, 2, 2, 3), 4_000),
)
_LAYER_SHAPES = ((1, 4), (1, 3, 8, 17), 120_000)


def random_trial(seed, is_open=False, target=None):
    rng = np.random.default_rng([seed, 1])
    starts_with_a_layer = rng.random() < 0.25
    shapes = _LAYER_SHAPES if starts_with_a_layer else _SHAPES[rng.integers(len(_SHAPES))]
    moves = (OpenMoves if is_open else FrontendMoves)(seed, *shapes, calls=rng.choice([1, 3]))
    made, steps = moves.made, moves.number(1, 5)
    if starts_with_a_layer:
        moves.dtype, moves.special_share, steps = DType.f32, moves.pick([0, 0, 0, 1e-3]), moves.number(0, 2)
        moves.slab_share = 0.8
        layers = RARER_LAYERS if seed % 7 == 6 else OPEN_LAYERS if is_open else LAYERS
        while not made:
            with suppress(Unfit):  # too large at its usual sizes
                made.append(moves.pick(layers)(moves))
    else:
        made.append(moves.leaf(moves.shape(), is_input=True))
    for _ in range(_MOST_ATTEMPTS if steps else 0):
        x, updates = made[-1] if moves.chance(0.8) else moves.pick(made), dict(moves.updates)
        moves.dtype, y = x.dtype, None
        with suppress(Unfit, fw.Error):
            y = moves.pick(moves.moves)(x)
        if y and y not in made and _is_small(y, moves.most_elements):
            made.append(y)
        else:
            moves.updates = updates
        if len(made) > steps:
            break
    outputs = {"last": made[-1]} | {f"other{n}": moves.pick(made) for n in range(moves.pick([0, 0, 1, 2]))}
    graph = Graph(outputs, moves.inputs[: None if is_open else 2], moves.updates)
    target = target or moves.pick([f"cpu:{isa.name}" for isa in INSTRUCTION_SETS if isa.runs_here])
    return Trial(graph, moves.choose_calls(graph), target, moves.number(1, 3), moves.pick(["f32", "f32", "exact"]))


def compare_seed(seed, is_open=False, target=None, compare=compare):
    return compare(random_trial(seed, is_open, target))


def _is_small(node, most_elements):
    is_small_inside = all(hint(each.size) <= 30 * most_elements for each in reachable([node]))
    return node.rank <= _MOST_RANK and hint(node.size) <= most_elements and is_small_inside
