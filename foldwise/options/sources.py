"""From anything that users call a source to a graph."""

import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

from foldwise.compiler import text
from foldwise.compiler.artifacts import ArtifactFile
from foldwise.compiler.errors import ArgumentError, FormatError, UnsupportedError
from foldwise.compiler.files import as_path
from foldwise.compiler.ir import Graph, Template, Tensor, graph_of
from foldwise.compiler.ir.binding import Dims, bind, values_of
from foldwise.compiler.ir.script import Routine, Script, one_graph, with_parts
from foldwise.options.checks import check_dims

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

_Built: TypeAlias = Tensor | Sequence[Tensor] | Mapping[str, Tensor] | Graph | Script[Graph] | Template
Source: TypeAlias = Union[_Built, str, os.PathLike[str], "ModelProto", "ExportedProgram"]


def _has_suffix(source: Source, suffix: str) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == suffix


def _is_instance(source: Source, module: str, name: str) -> bool:
    """Nobody has one unless its library is imported already."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def is_artifact(source: Source) -> bool:
    return _has_suffix(source, ".fw")


def artifact_path(output: str | os.PathLike[str]) -> Path:
    """Of a file that is yet to be written. A mistake is better found before the work than after it."""
    path = as_path("output", output)
    if not is_artifact(path):
        raise ArgumentError("the output's name must end in .fw", location=str(path))
    if os.path.isdir(path) or not os.access(path.parent, os.W_OK):
        reason = "it is a folder" if os.path.isdir(path) else "its folder is missing, or cannot be written to"
        raise ArgumentError(f"cannot write the file: {reason}", location=str(path))
    return path


def is_onnx(source: Source) -> bool:
    return _has_suffix(source, ".onnx")


def resolve(source: Source, dims: Dims | None = None) -> Routine | Template:
    """A `Template` for an ONNX or PyTorch model that leaves anything to the call."""
    check_dims(dims)
    if isinstance(source, str | os.PathLike):
        source = as_path("source", source)
    if _is_instance(source, "onnx", "ModelProto") or is_onnx(source):
        from foldwise.frontends import onnx  # slow to import

        return onnx.load(source, dims)  # type: ignore[arg-type]
    if _is_instance(source, "torch.export", "ExportedProgram") or _has_suffix(source, ".pt2"):
        if find_spec("torch") is None:
            raise UnsupportedError("reading a .pt2 file needs PyTorch", hint="pip install torch", location=str(source))
        from foldwise.frontends import torch

        return torch.load(source, dims)
    resolved = _as_it_is(source)
    if not dims:
        return resolved
    graph = one_graph(resolved.graph() if isinstance(resolved, Template) else resolved, "dims= on a saved model")
    return bind(graph, values_of(dims, graph.signature.symbols))


def _as_it_is(source: Source) -> Routine | Template:
    match source:
        case Graph() | Script() | Template():
            return source
        case Path() if is_artifact(source):
            file = ArtifactFile(source)
            return with_parts(file.source(), lambda graph: graph.starting_from(file.state()))
        case Path():
            if source.suffix.lower() != ".fwir" and source.is_file():
                raise FormatError("a model file must end in .onnx, .pt2, .fwir or .fw", location=str(source))
            return text.load(source)
        case Tensor():
            return graph_of({source.output_name or "output": source})
        case Mapping() if all(isinstance(name, str) and isinstance(y, Tensor) for name, y in source.items()):
            return graph_of(source)
        case list() | tuple() if all(isinstance(y, Tensor) for y in source):
            names = [y.output_name or f"output{position}" for position, y in enumerate(source)]
            if len(set(names)) < len(names):
                raise ArgumentError(f"each output needs its own name, but they are {names}")
            return graph_of(dict(zip(names, source, strict=True)))
    is_module = _is_instance(source, "torch.nn", "Module")
    raise ArgumentError(
        "a source is a tensor, a list or dict of tensors, a Graph, a path, an ExportedProgram or a ModelProto, "
        f"but found {source!r:.80}",
        hint="pass torch.export.export(module, example_inputs)" if is_module else None,
    )


def resolve_routine(source: Source, dims: Dims | None = None) -> Routine:
    resolved = resolve(source, dims)
    return resolved.graph() if isinstance(resolved, Template) else resolved


def resolve_graph(source: Source, dims: Dims | None = None, purpose: str = "this") -> Graph:
    return one_graph(resolve_routine(source, dims), purpose)
