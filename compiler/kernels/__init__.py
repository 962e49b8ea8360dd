"""From an optimised graph to kernels, and the memory that they share. Nothing here depends on the target."""

from foldwise.compiler.ir import Graph
from foldwise.compiler.kernels.formation import form_kernels
from foldwise.compiler.kernels.in_place import update_in_place
from foldwise.compiler.kernels.kernel import Kernel, Program, Step
from foldwise.compiler.kernels.layouts import choose_layouts

__all__ = ["Kernel", "Program", "Step", "choose_layouts", "form_kernels", "lower", "update_in_place"]


def lower(graph: Graph) -> Program:
    return update_in_place(choose_layouts(form_kernels(graph)))
