"""The functions that `import foldwise` gives."""

from collections.abc import Mapping

from foldwise.building import build
from foldwise.compiler.passes import run_passes
from foldwise.compiler.runtime.executor import Interpreter
from foldwise.compiler.runtime.model import Model
from foldwise.compiler.text import to_text
from foldwise.sources import Source, resolve, resolve_graph
from foldwise.targets import backend_for


def compile(
    source: Source,
    target: str = "cpu",
    *,
    threads: int | None = None,
    precision: str = "f32",
    dims: Mapping[str, int] | None = None,
) -> Model:
    backend = backend_for(target, threads, precision)
    return Model(resolve(source, dims), (lambda graph: backend.load(build(graph, backend))) if backend else Interpreter)


def dump(source: Source, after: str = "fuse-attention") -> str:
    return to_text(next(graph for name, graph in run_passes(resolve_graph(source)) if name == after))
