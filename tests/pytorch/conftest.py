from importlib.util import find_spec

import pytest

from foldwise.driver import models

_NEEDS = {"torch": ["test_*.py"], "timm": ["test_architectures.py"], "expecttest": ["test_opinfo.py"]}
collect_ignore_glob = [pattern for name, patterns in _NEEDS.items() if not find_spec(name) for pattern in patterns]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def builds(monkeypatch):
    """The graph of each compile."""
    graphs, build = [], models.build

    def recorded(graph, *others, **options):
        graphs.append(graph)
        return build(graph, *others, **options)

    monkeypatch.setattr(models, "build", recorded)
    return graphs
