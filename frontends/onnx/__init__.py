"""Imports ONNX models."""

import os

from onnx import ModelProto

from foldwise.compiler import forks
from foldwise.compiler.ir import Graph, Template
from foldwise.compiler.ir.binding import Dims
from foldwise.compiler.ir.script import Routine
from foldwise.compiler.open_file import OpenFile
from foldwise.frontends.onnx.reading import StoredModel, read_model
from foldwise.frontends.onnx.skeleton import Skeleton
from foldwise.frontends.onnx.support import check_support
from foldwise.frontends.onnx.template import OnnxTemplate

__all__ = ["load"]


def load(model: str | os.PathLike[str] | ModelProto, dims: Dims | None = None) -> Routine | Template:
    """An ONNX file or `ModelProto`, for `fw.compile`. `dims` gives sizes to named dimensions.

    The result is a `Template` if the model leaves a size, a branch or a weight to the call.
    """
    with forks.delayed():
        return _source_of(read_model(model), dims)


def load_file(file: OpenFile, dims: Dims | None, skeleton: Skeleton | None = None) -> tuple[Routine | Template, bool]:
    """Also whether all of the model is in that one file."""
    stored = read_model(file, skeleton)
    return _source_of(stored, dims), not stored.data.has_external


def _source_of(stored: StoredModel, dims: Dims | None) -> Routine | Template:
    check_support(stored)
    template = OnnxTemplate(stored, {} if dims is None else dims)
    graph = None if template.unbound else template.open_graph
    is_final = isinstance(graph, Graph) and not (graph.signature.depends_on_call or template.optional_names)
    return graph if graph and is_final else template
