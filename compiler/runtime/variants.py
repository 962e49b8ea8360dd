"""Finds what runs a call of a model whose sizes are open. Nearly always that is its one compiled program."""

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from foldwise.compiler import forks
from foldwise.compiler.errors import ArgumentError, Error, ShapeError
from foldwise.compiler.ir import Array, Graph, Signature, Template
from foldwise.compiler.ir.binding import bind
from foldwise.compiler.ir.script import Routine, one_graph
from foldwise.compiler.ir.signature import listed
from foldwise.compiler.ir.sizes import Symbol
from foldwise.compiler.runtime.arguments import check_shape
from foldwise.compiler.runtime.executor import Executor

_MOST_KEPT = 16

Arrays = Mapping[str, Any]


class _Recent(OrderedDict[Hashable, Executor]):
    """It takes no lock, so a call whose code exists never waits for one whose code does not."""

    def find(self, key: Hashable) -> Executor | None:
        with suppress(KeyError):
            self.move_to_end(key)
        return self.get(key)

    def keep(self, key: Hashable, executor: Executor) -> Executor:
        self[key] = executor
        with suppress(KeyError):
            while len(self) > _MOST_KEPT:
                self.popitem(last=False)
        return executor


class Variants:
    """`general` takes the sizes at which every op has elements to work on. Empty tensors get a program of their own.

    With a `template`, so does any call that the graph of `general` was not built for.
    """

    def __init__(
        self,
        general: Executor | None,
        open_graph: Callable[[], Routine],
        template: Template | None,
        build: Callable[[Routine], Executor],
    ) -> None:
        self._general, self._open_graph, self._template, self._build = general, cache(open_graph), template, build
        self._sized, self._compiled = _Recent(), _Recent()
        self._compile_lock = threading.Lock()  # taken only where forks wait, so a child never finds it held
        self._probes = WeakValueDictionary[Hashable, Executor]()
        """By a template's key and what the earlier probes found."""
        self._probes_of = WeakKeyDictionary[Executor, list[Executor]]()
        self.input_names = template.input_names if template else tuple(general.signature.inputs if general else ())

    def executor_for(self, arrays: Arrays) -> Executor:
        """Its inputs have no open size."""
        if self._general:
            try:
                return self._of_open_graph(self._general, arrays)
            except (ShapeError, ArgumentError):
                if self._template is None:
                    raise
        return self.just_for(arrays)

    def just_for(self, arrays: Arrays) -> Executor:
        """The template's graph for this call. Its key is final only once that is built."""
        template, probes, found = self._template, list[Executor](), list[Array]()
        assert template

        def key(count: int | None = None) -> Hashable:
            return template.key(arrays), *(each.tobytes() for each in found[:count])

        def run(probe: Executor) -> None:
            (y,) = probe.run(probe.accept_all(arrays), ())
            probes.append(probe)
            found.append(np.asarray(y))

        def instance() -> Routine:
            turns = itertools.count()

            def probe(graph: Graph) -> Array:
                if (turn := next(turns)) == len(found):
                    run(self._build(graph))
                return found[turn]

            return template.instantiate(arrays, probe)

        while known := self._probes.get(key()):
            run(known)
        executor = self._compile(key, instance)
        if probes:
            self._probes_of[executor] = probes
            self._probes.update({key(count): each for count, each in enumerate(probes)})
        return executor

    def _of_open_graph(self, general: Executor, arrays: Arrays) -> Executor:
        positions = (np.asarray(arrays[name]) for name in general.signature.positions)
        shapes = (arrays[name].shape for name in general.signature.inputs)
        key = *shapes, *((each.dtype, each.tobytes()) for each in positions)
        if executor := self._sized.find(key):
            return executor
        try:
            sizes = _sizes_of(general.signature, arrays)
        except ShapeError:  # its shapes are simplified, and hold only within its own ranges
            numbers = {symbol.name: number for symbol, number in _sizes_of(self._source.signature, arrays).items()}
            sizes = {symbol: numbers[symbol.name] for symbol in general.signature.symbols}
        return self._sized.keep(key, general.at(sizes) if general.signature.admits(sizes) else self._unusual(sizes))

    def _unusual(self, sizes: Mapping[Symbol, int]) -> Executor:
        """First only the sizes that are out of the general range get their numbers, and then all."""
        numbers = {symbol.name: number for symbol, number in sizes.items()}
        outside = {symbol.name for symbol, number in sizes.items() if not symbol.least <= number <= symbol.most}
        self._source.signature.check_admits(numbers)
        with suppress(ShapeError):
            executor = self._bound({name: numbers[name] for name in outside or numbers}, numbers)
            if executor.signature.admits(rest := {each: numbers[each.name] for each in executor.signature.symbols}):
                return executor.at(rest) if rest else executor
        return self._bound(numbers, numbers)

    def _bound(self, bound: Mapping[str, int], numbers: Mapping[str, int]) -> Executor:
        def graph() -> Graph:
            try:
                source = one_graph(self._source, "a call with these sizes")
                return bind(source, {each: bound[each.name] for each in source.signature.symbols if each.name in bound})
            except Error as error:
                error.message += f", where {listed(numbers)}"
                raise

        return self._compile(lambda: frozenset(bound.items()), graph)

    @property
    def _source(self) -> Routine:
        with forks.delayed():
            return self._open_graph()

    def _compile(self, key: Callable[[], Hashable], graph: Callable[[], Routine]) -> Executor:
        if executor := self._compiled.find(key()):
            return executor
        with forks.delayed(), self._compile_lock:
            if executor := self._compiled.find(key()):  # by the thread whose turn came first
                return executor
            executor = self._build(graph())
            return self._compiled.keep(key(), executor)


def _sizes_of(signature: Signature, arrays: Arrays) -> dict[Symbol, int]:
    for name, needed in signature.inputs.items():
        if not needed.is_open:  # a template may have left it open
            check_shape(name, arrays[name].shape, needed)
    return signature.sizes_of(arrays)
