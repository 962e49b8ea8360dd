"""Properties of the passes and of compiled code on random graphs of rank 5 to 8."""

import pytest

import foldwise as fw
from foldwise.compiler.ir import verify
from foldwise.compiler.stages import PASSES, lower, optimise, walk
from foldwise.compiler.text import Printer, parse, to_text
from tests.core.random_graphs import random_case

GRAPHS = 500


def cost(graph):
    steps = lower(graph).steps
    return len(steps), sum(step.kernel.bytes_moved for step in steps)


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_is_right_with_no_other_before_it(name):
    for seed in range(25):
        case = random_case(seed)
        _, alone = walk(case.graph, names=[name])
        verify(alone.graph)
        case.check(fw.compile(alone.graph, "reference").run(case.inputs))


@pytest.mark.parametrize("first", range(0, GRAPHS, 50))
def test_folding_is_right_and_free(first):
    for seed in range(first, first + 50):
        case, is_folded = random_case(seed), False
        for snapshot in walk(case.graph, names=PASSES):
            name, graph = snapshot.stage, snapshot.graph
            verify(graph)
            is_folded |= name == "fold-dims"
            assert not is_folded or max(node.rank for node in graph) <= 4, seed
            case.check(fw.compile(graph, "reference").run(case.inputs))
        (kernels, moved), (unfolded_kernels, unfolded_moved) = (
            cost(graph),
            cost(optimise(case.graph, skip=["fold-dims"])),
        )
        assert kernels <= unfolded_kernels and moved <= unfolded_moved, seed


def test_the_graphs_cover_every_op():
    """The differential test has the two that select."""
    seen = {type(node.op) for seed in range(60) for node in optimise(random_case(seed).graph, skip=["simplify"])}
    core = (getattr(fw.compiler.ops, name) for name in fw.compiler.ops.__all__)
    assert {op for op in core if hasattr(op, "keyword")} - seen == {fw.compiler.ops.TopK, fw.compiler.ops.Suppress}


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.external) for seed in range(20, 150))]
)
def test_compiled(seed):
    case = random_case(seed)
    case.check(fw.compile(case.graph).run(case.inputs))


@pytest.mark.parametrize("seed", range(20))
def test_compiled_with_sizes_that_fill_vectors(seed):
    case = random_case(seed, ranks=(1, 4), sizes=(1, 3, 7, 8, 16, 17, 24, 33, 64), most_elements=200_000)
    case.check(fw.compile(case.graph, threads=3).run(case.inputs))


def test_text_parses_back_to_itself():
    for seed in range(60):
        case = random_case(seed)
        for graph in (case.graph, optimise(case.graph)):
            printer = Printer(graph)
            parsed = parse(printer.text(), printer.weights)
            assert to_text(parsed) == printer.text()
            case.check(fw.compile(parsed, "reference").run(case.inputs))
