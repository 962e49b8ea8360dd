"""`build_forward` runs what ggml would, in ggml's order."""

import numpy as np
import pytest

import foldwise as fw
from foldwise.frontends import ggml
from tests.support import nmse, random


def test_a_read_sees_a_write_that_was_built_later_but_is_expanded_first(target):
    x = ggml.input("x", (2,))
    doubled = ggml.scale(x, 2)
    write = ggml.relu_inplace(x)
    assert fw.compile(doubled, target=target)([-1, 3]).tolist() == [-2, 6]
    assert fw.compile(ggml.build_forward({"y": doubled}, first=[write]), target=target)([-1, 3]).tolist() == [0, 6]


def test_a_write_that_is_not_expanded_does_not_happen(target):
    x = ggml.input("x", (2,))
    ggml.relu_inplace(x)
    assert fw.compile(ggml.build_forward({"y": ggml.scale(x, 2)}), target=target)([-1, 3]).tolist() == [-2, 6]


def test_two_graphs_can_be_built_on_one_state(target):
    cache = ggml.state("cache", (4,))

    def step(length):
        x = ggml.input("x", (length,))
        write = ggml.cpy(x, ggml.view_1d(cache, length, 0))
        return fw.compile(ggml.build_forward({"y": ggml.neg(x)}, first=[write]), target=target)

    for model, x in [(step(3), [1, 2, 3]), (step(1), [7])]:
        model(x)
        np.testing.assert_array_equal(model.state["cache"], np.pad(x, (0, 4 - len(x))))


def test_nodes_keep_the_line_that_built_them():
    y = ggml.relu(ggml.input("x", (2,)))
    assert ggml.build_forward({"y": y}).outputs["y"].loc == y.node.loc


def test_a_deep_graph_needs_no_recursion():
    y = ggml.state("y", (1,))
    for _ in range(1500):
        y = ggml.scale_bias_inplace(y, 1, 1)
    assert fw.compile(ggml.build_forward({"y": y}), target="reference")() == 1500


def random_program(g, seed, matrices, row_index):
    """Reads and writes of 4 by 4 matrices that share memory at random. Gives what to expand first, and the outputs."""
    generator, matrices, made = np.random.default_rng(seed), list(matrices), []

    def row(matrix):
        return g.view_1d(matrix, 4, 16 * int(generator.integers(4)))

    steps = [
        g.add,
        g.sub_inplace,
        lambda a, b: g.scale(a, 0.5),
        lambda a, b: g.sin_inplace(a),
        lambda a, b: g.cpy(a, b),
        lambda a, b: g.cont(g.transpose(a)),
        lambda a, b: g.repeat(g.cpy(g.cos(row(a)), row(b)), a),
        lambda a, b: g.set_rows(a, g.dup(row(b)), row_index),
        lambda a, b: g.acc_inplace(a, g.dup(row(b)), 16, 64, 64, 24),
    ]
    for step in generator.choice(steps, 12):
        made.append(step(*(matrices[each] for each in generator.choice(len(matrices), 2))))
        matrices.append(made[-1])
    first, outputs = ([made[each] for each in generator.choice(len(made), 3)] for _ in range(2))
    return first, [g.dup(each) for each in (*outputs, *matrices[:2])]


@pytest.mark.external
@pytest.mark.parametrize("seed", range(25))
def test_random_reads_and_writes_agree_with_ggml(seed, target, native):
    arrays, row_index = random(2, 4, 4), np.array([2], "int64")
    with native.Graph() as graph:
        first, outputs = random_program(graph, seed, map(graph.input, arrays), graph.input(row_index))
        graph.finish(*outputs, first=first)
        graph.run()
        want = [graph.read(each)[0, 0] for each in outputs]

    inputs = [ggml.input(name, (4, 4)) for name in "ab"]
    first, outputs = random_program(ggml, seed, inputs, ggml.constant(row_index))
    built = ggml.build_forward({f"y{position}": each for position, each in enumerate(outputs)}, first)
    got = fw.compile(built, target=target)(*(arrays["ab".index(name)] for name in built.inputs))
    assert nmse(got, want) < 1e-11
