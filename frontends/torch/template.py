"""A traced graph whose sizes are open."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property

from foldwise.compiler.errors import ArgumentError, Error, ShapeError, UnsupportedError
from foldwise.compiler.ir import Array, Graph, Signature, Template
from foldwise.compiler.ir.lessons import learn_graph
from foldwise.compiler.ir.template import Probe
from foldwise.compiler.runtime.arguments import check_shape


class TracedTemplate(Template):
    """One graph serves the sizes that go as the traced ones did. Any others that are valid get a graph of their own."""

    def __init__(self, declared: Signature, build: Callable[[Mapping[str, int]], Graph]) -> None:
        """`build` takes what stands for each of the declared symbols, by its name."""
        self._declared, self._build = declared, build
        self.input_names, self.output_names = tuple(declared.inputs), tuple(declared.outputs)

    @cached_property
    def _opened(self) -> Graph | Error:
        try:
            return learn_graph(self._build, {symbol.name: symbol.size for symbol in self._declared.symbols})
        except (ShapeError, UnsupportedError) as error:
            return error

    @property
    def open_graph(self) -> Graph | None:
        return self._opened if isinstance(self._opened, Graph) else None

    @property
    def obstacle(self) -> str:
        """Why there is no open graph."""
        return str(self._opened).partition("\n")[0]

    def graph(self) -> Graph:
        if isinstance(self._opened, Graph):
            return self._opened
        names = ", ".join(symbol.name for symbol in self._declared.symbols)
        hint = f"give sizes with dims={{name: size}}, or --dim name=size. With none: {self.obstacle}"
        raise ArgumentError(f"the model cannot be built while these sizes are open: {names}", hint=hint)

    def key(self, arrays: Mapping[str, Array]) -> Hashable:
        shapes = (arrays[name].shape for name in self.input_names)
        return *shapes, *(arrays[name].tobytes() for name in self._declared.positions)

    def instantiate(self, arrays: Mapping[str, Array], probe: Probe) -> Graph:
        for name, needed in self._declared.inputs.items():
            if not needed.is_open:
                check_shape(name, arrays[name].shape, needed)
        return self._build({symbol.name: number for symbol, number in self._declared.sizes_of(arrays).items()})
