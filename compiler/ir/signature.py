"""What a caller sees of a graph, and how a call gives its open sizes their values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from foldwise.compiler.errors import ShapeError
from foldwise.compiler.ir.limits import check_stored
from foldwise.compiler.ir.sizes import LARGEST_SIZE, Bindings, Dim, Symbol, in_order, is_open, substitute, symbols_of
from foldwise.compiler.ir.types import Shape, TensorType

RANDOM_KEYS = "random keys"
"""The input, of two u64, from which a model's random ops draw. A `Model` gives it at each call."""


@dataclass(frozen=True)
class Signature:
    """The types that the caller sees. Passes may give the nodes behind them other shapes of the same size."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    states: dict[str, TensorType]
    positions: dict[str, Shape] = field(default_factory=dict)
    """For each integer input that moves a window, the size that each element gives, or the number it must be."""
    margins: Shape = ()
    """Sizes that a call must not make negative, beyond what their ranges ensure."""
    enclosing: Shape = ()
    """Sizes that come from outside: a loop body's from the graph around it, a live ggml graph's from its program."""
    symbols: list[Symbol] = field(init=False, repr=False)
    """The open sizes that a call gives."""

    def __post_init__(self) -> None:
        shapes = [each.shape for each in self.inputs.values() if each.is_open]
        shapes += [*self.positions.values(), self.enclosing]
        sizes = {size for shape in shapes for size in shape if is_open(size)}
        object.__setattr__(self, "symbols", in_order(symbol for size in sizes for symbol in symbols_of(size)))

    @property
    def depends_on_call(self) -> bool:
        """Whether each call must go through `sizes_of`."""
        return bool(self.symbols or self.positions)

    @cached_property
    def _open_types(self) -> list[tuple[TensorType, tuple[list[str], ...]]]:
        """Each with the inputs, outputs and states that have it. A decoder has many, and new sizes at every call."""
        names = defaultdict[TensorType, tuple[list[str], ...]](lambda: ([], [], []))
        for role, types in enumerate((self.inputs, self.outputs, self.states)):
            for name, each in types.items():
                if each.is_open:
                    names[each][role].append(name)
        return list(names.items())

    def check_sizes(self) -> None:
        for role, types in (("input", self.inputs), ("output", self.outputs), ("state", self.states)):
            for name, each in types.items():
                check_stored(f"{role} {name!r}", each.nbytes)
                if role == "state" and each.is_open and not self.enclosing:
                    raise ShapeError(f"state {name!r} is {each}, but needs a fixed shape, since it outlives a call")
        stray = [str(each) for margin in self.margins for each in symbols_of(margin) if each not in self.symbols]
        if stray := stray + [name for name in self.positions if name not in self.inputs]:
            raise ShapeError(f"no input gives {stray[0]}")

    def substitute(self, values: Bindings) -> "Signature":
        def shape(sizes: Shape) -> Shape:
            return tuple([substitute(size, values) for size in sizes])

        inputs, outputs, states = roles = dict(self.inputs), dict(self.outputs), dict(self.states)
        for each, names in self._open_types:
            bound = TensorType(each.dtype, shape(each.shape))
            for types, of_role in zip(roles, names, strict=True):
                for name in of_role:
                    types[name] = bound
        positions = {name: shape(sizes) for name, sizes in self.positions.items()}
        for margin in filter(is_open, self.margins):
            if not is_open(number := substitute(margin, values)) and number < 0:
                raise ShapeError(f"the model needs {margin} >= 0, but that is {number}")
        margins = tuple(filter(is_open, shape(self.margins)))
        return Signature(inputs, outputs, states, positions, margins, shape(self.enclosing))

    def sizes_of(self, arrays: Mapping[str, Any], known: Bindings | None = None) -> dict[Symbol, int]:
        """The value of each of `symbols` in a call, whatever its range. Inputs that disagree are an error."""
        found = dict(known or {})
        if plain := self._plain_sizes(arrays, found):
            return plain
        givers: dict[Symbol, str] = {}
        equations: dict[tuple[int, int], str] = {}
        for name, size, number in self._equations(arrays):
            equations.setdefault((size, number), name)
        pending = [(name, *equation) for equation, name in equations.items()]
        for name, size, number in pending * 2:  # a sum of two sizes may come before the inputs that give them
            if symbols_of(size) <= found.keys():
                continue
            rest = substitute(size, found)
            if len(unknown := symbols_of(rest)) == 1:
                (symbol,) = unknown
                start, end = (substitute(rest, {symbol: value}) for value in (0, 1))
                if rest == start + (end - start) * symbol.size:
                    found[symbol], givers[symbol] = (number - start) // (end - start), name
        for name, size, number in pending:
            if substitute(size, found) != number:
                if not is_open(size):
                    raise ShapeError(self._misfit(name, arrays))
                given = [f"{each}={found[each]} by input {givers[each]!r}" for each in symbols_of(size) & givers.keys()]
                raise ShapeError(f"{self._misfit(name, arrays)}, where {', '.join(sorted(given)) or 'a size is open'}")
        if missing := [symbol for symbol in self.symbols if symbol not in found]:
            raise ShapeError(f"the shapes of the inputs do not tell the size {missing[0]}")
        return found

    def _plain_sizes(self, arrays: Mapping[str, Any], known: Bindings) -> dict[Symbol, int] | None:
        """The usual call, in which each new size stands alone somewhere and all fits. A decoder makes one a token."""
        held = {name: np.asarray(arrays[name]) for name in self.positions}
        if any(each.dtype.kind not in "iu" for each in held.values()):
            return None
        given = [
            (each.shape, shape)
            for each, (names, *_) in self._open_types
            for shape in {arrays[name].shape for name in names}
        ]
        given += [(self.positions[name], tuple(each.ravel().tolist())) for name, each in held.items()]
        pairs = (pair for each in given for pair in zip(*each, strict=False))
        found = {size.symbol: number for size, number in pairs if isinstance(size, Dim) and size.symbol}
        found |= known
        fits = all(tuple([substitute(size, found) for size in sizes]) == numbers for sizes, numbers in given)
        return found if fits and all(symbol in found for symbol in self.symbols) else None

    def admits(self, sizes: Bindings) -> bool:
        is_in_range = all(each.least <= sizes[each] <= each.most for each in self.symbols)
        return is_in_range and all(substitute(margin, sizes) >= 0 for margin in self.margins)

    def check_admits(self, numbers: Mapping[str, int]) -> None:
        """They are by the names of the symbols."""
        for symbol in self.symbols:
            if not symbol.least <= numbers[symbol.name] <= symbol.most:
                ends = f"from {symbol.least} to {symbol.most}"
                needed = f"at least {symbol.least}" if max(symbol.most, numbers[symbol.name]) == LARGEST_SIZE else ends
                raise ShapeError(f"the size {symbol.name!r} must be {needed}, but is {numbers[symbol.name]}")
        for margin in self.margins:
            if substitute(margin, {symbol: numbers[symbol.name] for symbol in symbols_of(margin)}) < 0:
                raise ShapeError(f"the model needs {margin} >= 0, but {listed(numbers)}")

    def _equations(self, arrays: Mapping[str, Any]) -> Iterator[tuple[str, int, int]]:
        """The name of an input, an open size, and the number that the call has for it. Leading axes of 1 are free."""
        seen = set()
        for name, needed in self.inputs.items():
            if needed.is_open and (form := (needed, arrays[name].shape)) not in seen:
                seen.add(form)
                shape = (1,) * needed.rank + tuple(arrays[name].shape)
                pairs = list(zip(needed.shape, shape[-needed.rank :], strict=True))
                if set(shape[: -needed.rank]) != {1} or any(a != b for a, b in pairs if not is_open(a)):
                    raise ShapeError(self._misfit(name, arrays))
                yield from ((name, size, number) for size, number in pairs if is_open(size))
        for name, sizes in self.positions.items():
            numbers = np.asarray(arrays[name]).ravel()
            if len(numbers) != len(sizes) or numbers.dtype.kind not in "iu":
                found = f"{numbers.dtype}{list(numbers.shape)}"
                raise ShapeError(f"input {name!r} holds {found}, but the model needs {self.inputs[name]}")
            yield from ((name, size, number) for size, number in zip(sizes, numbers.tolist(), strict=True))

    def _misfit(self, name: str, arrays: Mapping[str, Any]) -> str:
        if name in self.positions:
            held = np.asarray(arrays[name]).ravel().tolist()
            return f"input {name!r} holds {held}, but the model needs {list(self.positions[name])}"
        return f"input {name!r} has shape {arrays[name].shape}, but the model needs {self.inputs[name].shape}"


def listed(numbers: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={number}" for name, number in sorted(numbers.items()))
