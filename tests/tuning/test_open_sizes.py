"""Kernels with open sizes are tuned at their usual ones."""

import pytest

import foldwise as fw
from foldwise.compiler import ops
from foldwise.compiler.ir import Graph
from tests.support import random
from tests.tuning.support import Script, chosen, tune


def product():
    return Graph({"y": ops.matmul(ops.input("x", ("rows", 6)), ops.constant(random(6, 10)))})


def test_the_choice_is_kept_and_the_report_gives_the_sizes(path):
    report = tune(Script({"b3": 0.5}, faults={"c1": "wrong"}), path, product())
    assert chosen(path) == ["b3"]
    assert report.outcomes["wrong"] == 1
    assert report.sizes == {"rows": 128}
    assert "Open sizes were measured at rows=128" in str(report)


def test_samples_give_the_sizes(path):
    samples = [{"x": random(rows, 6)} for rows in (9, 3, 40)]
    assert tune(Script({"b3": 0.5}), path, product(), samples=samples).sizes == {"rows": 9}
    assert tune(Script(), path, product()).resumed == 0


def test_sizes_whose_usual_values_do_not_suit_the_model_need_numbers(path):
    x, y = ops.input("x", ("m",)), ops.input("y", ("n",))
    graph = Graph({"z": ops.add(ops.narrow(x, 0, 1, y.size), y)})
    with pytest.raises(fw.ArgumentError, match="does not take the usual ones, m=128, n=128"):
        tune(Script(), path, graph)
