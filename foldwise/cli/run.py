"""Run a model on arrays from files."""

import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from foldwise.cli import options as shared
from foldwise.compiler.files import write_arrays
from foldwise.compiler.ir import DType, TensorType
from foldwise.compiler.text.printer import quote


def add_arguments(parser: ArgumentParser) -> None:
    shared.add_source(parser)
    shared.add_inputs(parser)
    parser.add_argument("--seed", type=int, help="makes random ops repeat")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE.npz", help="default: print the outputs")


def main(options: Namespace) -> None:
    model = shared.model_of(options, shared.source_of(options), options.dim)
    model.reseed(options.seed)
    outputs = model.run(shared.inputs_of(options, model.input_names))
    if options.output:
        write_arrays(options.output, outputs)
        if options.output.suffix.lower() == ".npy":
            warnings.warn(f"{options.output}: despite its name, this is a .npz file of named arrays", stacklevel=1)
    for name, array in outputs.items():
        print(f"{quote(name)}: {TensorType(DType.of(array.dtype), array.shape)}")
        if not options.output:
            print(np.array2string(array, threshold=100, precision=5))
