"""The functions that `import foldwise` gives."""

from collections.abc import Mapping

from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.runtime.executor import Interpreter
from foldwise.compiler.runtime.model import Model
from foldwise.sources import Source, resolve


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
