"""Foldwise compiles ggml-like tensor graphs of any rank to fast code."""

from foldwise.api import compile, dump, load, save_ir, tune
from foldwise.compiler.errors import ArgumentError, Error, FormatError, ShapeError, UnsupportedError
from foldwise.compiler.ir import Graph, Tensor
from foldwise.compiler.runtime.model import Model
from foldwise.gradients import grad
from foldwise.schedules.tuning.report import TuningReport

__all__ = [
    "ArgumentError",
    "Error",
    "FormatError",
    "Graph",
    "Model",
    "ShapeError",
    "Tensor",
    "TuningReport",
    "UnsupportedError",
    "compile",
    "dump",
    "grad",
    "load",
    "save_ir",
    "tune",
]
