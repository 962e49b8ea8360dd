"""A model that no one graph can stand for at every call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TypeAlias

from foldwise.compiler.ir.graph import Graph
from foldwise.compiler.ir.script import Routine
from foldwise.compiler.ir.types import Array

Probe: TypeAlias = Callable[[Graph], Array]
"""Gives the one output of a graph, for the inputs of the call."""


class Template(ABC):
    """A call may decide its ranks or axes. It may also have sizes that its open form leaves out."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]

    @property
    @abstractmethod
    def open_graph(self) -> Routine | None:
        """The model with open sizes, if it could be built."""

    @abstractmethod
    def key(self, arrays: Mapping[str, Array]) -> Hashable:
        """What `instantiate` is known to depend on, besides its probes: such calls share one compiled graph.

        It is quick and never waits. `instantiate` may find more, so a graph is kept under the key that follows it.
        """

    @abstractmethod
    def instantiate(self, arrays: Mapping[str, Array], probe: Probe) -> Routine:
        """The graph for these inputs. It may leave out those whose values it has built in."""

    @abstractmethod
    def graph(self) -> Routine:
        """The model when no inputs are at hand, or an `Error` that names what is still unbound."""

    def with_inputs(self, names: Collection[str]) -> "Template | None":
        """The model that takes these too, if they are weights that a call may replace."""
        return None
