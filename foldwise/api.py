"""The functions that `import foldwise` gives."""

from collections.abc import Mapping

from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.passes import run_passes
from foldwise.compiler.runtime.executor import Interpreter
from foldwise.compiler.runtime.model import Model
from foldwise.compiler.text import to_text
from foldwise.sources import Source, resolve, resolve_graph


def compile(
    source: Source,
    target: str = "cpu",
    *,
    threads: int | None = None,
    precision: str = "f32",
    dims: Mapping[str, int] | None = None,
) -> Model:
    if target != "reference":
        raise UnsupportedError(f"there is no target {target!r}")
    return Model(resolve(source, dims), Interpreter)


def dump(source: Source, after: str = "fuse-attention") -> str:
    return to_text(next(graph for name, graph in run_passes(resolve_graph(source)) if name == after))
