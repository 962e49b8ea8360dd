"""A case is one call, or a short program, that runs alike on the builder and on real ggml."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import foldwise as fw
from foldwise.compiler.ir import DType
from foldwise.frontends import ggml

EXACT = 1e-11
"""The NMSE allowed to arithmetic in f32."""

THROUGH_F16 = 5e-4
"""What ggml's own tests allow where it rounds operands to f16."""

HALF = 1e-6
"""For results that are stored as f16, or that ggml looks up in an f16 table."""


class Weight(np.ndarray):
    """An array that the builder takes as a constant. Any other becomes an input."""


def weight(array):
    return array.view(Weight)


def indices(values, dtype="int32"):
    return np.array(values, dtype)


@dataclass(frozen=True)
class Case:
    function: str | Callable
    """A builder function's name, or a function of the builder and the arguments."""
    arguments: tuple
    expected: Callable
    """NumPy's answer, from the arrays among the arguments, with floats as f64."""
    options: dict[str, Any] = field(default_factory=dict)
    in_ggml: bool | Callable = True
    """False if ggml cannot run the case, or a function like `function` if it is spelled another way there."""
    ggml_nmse: float = EXACT
    note: str = ""

    @property
    def name(self):
        function = self.function if isinstance(self.function, str) else self.function.__name__
        return f"{function}-{self.note}" if self.note else function

    @property
    def arrays(self):
        return [each for each in self.arguments if isinstance(each, np.ndarray)]

    def numpy_result(self):
        wide = (np.asarray(each, each.dtype if each.dtype.kind == "i" else np.float64) for each in self.arrays)
        return np.asarray(self.expected(*wide))

    def build(self, leaf):
        """With the builder. `leaf` makes a tensor of an array."""
        return _call(self.function, ggml, self._with_leaves(leaf), self.options)

    def build_in_ggml(self, graph):
        function = self.in_ggml if callable(self.in_ggml) else self.function
        return _call(function, graph, self._with_leaves(graph.input), {})

    def _with_leaves(self, leaf):
        return [leaf(each) if isinstance(each, np.ndarray) else each for each in self.arguments]


def _call(function, builder, arguments, options):
    if isinstance(function, str):
        return getattr(builder, function)(*arguments, **options)
    return function(builder, *arguments)


def case(function, *arguments, gives, **details):
    return Case(function, arguments, gives, **details)


def with_in_place_forms(cases):
    """`cases`, and the first of each function's again in its in-place form, if it has one."""
    in_place = {}
    for each in cases:
        if isinstance(each.function, str) and (name := f"{each.function}_inplace") in ggml.__all__:
            in_place.setdefault(name, replace(each, function=name))
    return [*cases, *in_place.values()]


def run_together(cases, target):
    """The result of each case, by name. One graph holds them all, since that compiles faster."""
    feeds = {}

    def leaf(array):
        if isinstance(array, Weight):
            return ggml.constant(array)
        name = f"x{len(feeds)}"
        feeds[name] = array
        return ggml.input(name, array.shape[::-1], DType.of(array.dtype).name)

    model = fw.compile({each.name: each.build(leaf) for each in cases}, target=target)
    return model.run({name: feeds[name] for name in model.input_names})
