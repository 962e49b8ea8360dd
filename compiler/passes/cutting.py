"""From nodes, and the events that their sizes and values wait for, to a script.

A graph ends where an event needs one of its values. Nodes that a count of 0 would leave empty are graphs of their own,
which a call can then pass over: so a detector that finds nothing needs no program for that.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph, Input, Node, Placeholder, Shape, Signature, TensorType, reachable
from foldwise.compiler.ir.binding import bind
from foldwise.compiler.ir.script import SIZES, Invoke, Measure, Routine, Script, Verb
from foldwise.compiler.ir.sizes import Symbol, in_order, is_open, substitute, symbols_of


@dataclass(frozen=True)
class Result(Placeholder):
    """A value that a branch or a loop gives."""

    keyword = "result"


@dataclass(frozen=True)
class Event:
    """With no routines, it measures: the elements of its one operand are the `sizes`."""

    operands: Mapping[str, Node]
    sizes: Sequence[Shape]
    location: str
    verb: Verb = "run"
    routines: Sequence[Routine] = ()
    results: Mapping[str, Node] = field(default_factory=dict)


def cut(
    signature: Signature,
    inputs: Sequence[Node],
    outputs: Mapping[str, Node],
    events: Sequence[Event],
    counts: Collection[Symbol],
) -> Script[Graph]:
    """`counts` are the sizes for which 0 is nothing unusual. The signature's margins may be on any size."""
    return _Cutter(signature, inputs, counts).script(outputs, events)


def _symbols(sizes: Iterable[int]) -> set[Symbol]:
    return {symbol for size in sizes if is_open(size) for symbol in symbols_of(size)}


def _own_symbols(node: Node) -> set[Symbol]:
    return _symbols((*node.shape, *node.op.open_sizes)) if node.is_open else set()


class _Cutter:
    def __init__(self, signature: Signature, inputs: Sequence[Node], counts: Collection[Symbol]) -> None:
        self._signature, self._inputs, self._zeros = signature, inputs, dict.fromkeys(counts, 0)
        self._names = (f"v{number}" for number in itertools.count())
        self._values = {node: next(self._names) for node in inputs}
        self._known, self._margins = set(signature.symbols), list(signature.margins)
        self._commands: list[Invoke[Graph] | Measure] = []
        self._reads: dict[Node, set[Node]] = {}
        """For each node that just one graph computes, those of its kind and the given values that it reads."""
        self._readers: defaultdict[Node, set[Node]] = defaultdict(set)
        self._roots: set[Node] = set()

    def script(self, outputs: Mapping[str, Node], events: Sequence[Event]) -> Script[Graph]:
        signature = replace(self._signature, margins=self._take_margins())
        outputs = {name: self._root(y, is_output=True) for name, y in outputs.items()}
        events = [replace(each, operands={n: self._root(x) for n, x in each.operands.items()}) for each in events]
        self._find_readers()
        for nodes, awaited in self._in_stages(events):
            self._compute(nodes)
            self._await(awaited)
        reason = f"what follows {events[0].location} depends on its data" if events else ""
        return Script(signature, self._commands, {name: self._values[y] for name, y in outputs.items()}, {}, reason)

    def _root(self, node: Node, *, is_output: bool = False) -> Node:
        """The caller keeps each output, so it can be neither an input nor another output."""
        is_taken = is_output and (node in self._values or node in self._roots)
        if is_taken or node.op.is_view or not (node.operands or isinstance(node.op, Placeholder)):
            node = Node(ops.Reshape(node.shape), (node,), node.type, node.loc)
        self._roots.add(node)
        return node

    def _empty_with(self, node: Node) -> frozenset[Symbol]:
        """The counts in those of its sizes that are 0 if the counts are."""
        sizes = (size for size in node.shape if is_open(size) and substitute(size, self._zeros) == 0)
        return frozenset(_symbols(sizes) & self._zeros.keys())

    def _find_readers(self) -> None:
        """Views, and what comes from constants and sizes alone, are built again in each graph that uses them.

        That cannot be where such a node may be empty while its user is not.
        """
        seen_through: dict[Node, set[Node]] = {}
        kinds = {node: self._empty_with(node) for node in reachable(self._roots)}
        kept = self._roots | {x for node, kind in kinds.items() for x in node.operands if kinds[x] not in (kind, set())}
        for node in kinds:
            reads = set().union(*(seen_through[x] for x in node.operands))
            is_free = not isinstance(node.op, ops.Checked) if node.op.is_view else not reads
            if isinstance(node.op, Placeholder) or node in kept or not is_free:
                self._reads[node], seen_through[node] = reads, {node}
                for read in reads:
                    self._readers[read].add(node)
            else:
                seen_through[node] = reads

    def _in_stages(self, events: Sequence[Event]) -> list[tuple[list[Node], list[Event]]]:
        """The nodes that can be computed, and the events that then can happen, until none is left."""
        stages: defaultdict[int, tuple[list[Node], list[Event]]] = defaultdict(lambda: ([], []))
        of_node: dict[Node, int] = {}
        of_symbol = dict.fromkeys(self._known, 0)

        def place(roots: Iterable[Node]) -> None:
            for node in (each for each in reachable(roots, until=of_node) if each not in of_node):
                waits = [*(of_node[x] for x in node.operands), *(of_symbol[each] for each in _own_symbols(node))]
                of_node[node] = max(waits, default=0)
                stages[of_node[node]][0].append(node)

        for event in events:
            place(event.operands.values())
            symbols = _symbols(itertools.chain(*event.sizes, *(y.shape for y in event.results.values())))
            stage = max([of_node[x] for x in event.operands.values()] + [of_symbol.get(each, 0) for each in symbols])
            stages[stage][1].append(event)
            of_node |= dict.fromkeys(event.results.values(), stage + 1)
            of_symbol = dict.fromkeys(symbols, stage + 1) | of_symbol
        place(self._roots)
        return [stages[number] for number in sorted(stages)]

    def _await(self, events: Sequence[Event]) -> None:
        types, positions = dict[str, TensorType](), dict[str, Shape]()
        for event in events:
            operands = {name: self._values[x] for name, x in event.operands.items()}
            if event.routines:
                results = {name: y.type for name, y in event.results.items()}
                self._commands.append(
                    Invoke(event.verb, event.routines, operands, event.sizes, results, event.location)
                )
                self._values |= {y: name for name, y in event.results.items()}
                types |= {name: each for name, each in results.items() if _symbols(each.shape) - self._known}
            else:
                (x,), (sizes,) = event.operands.values(), event.sizes
                types[self._values[x]], positions[self._values[x]] = x.type, sizes
        if types:
            values = Signature(types, {}, {}, positions)
            self._known.update(values.symbols)
            self._commands.append(Measure(replace(values, margins=self._take_margins())))

    def _take_margins(self) -> Shape:
        """Those that can be judged by now."""
        ready = tuple(each for each in self._margins if _symbols([each]) <= self._known)
        self._margins = [each for each in self._margins if each not in ready]
        return ready

    def _compute(self, stage: Sequence[Node]) -> None:
        """In as few turns as the changes between nodes that may be empty and others need."""
        turns: dict[Node, int] = {}
        parts: defaultdict[tuple[int, frozenset[Symbol]], list[Node]] = defaultdict(list)
        for node in sorted(stage, key=lambda node: -node.serial):
            if node in self._reads and node not in self._values:
                kind = self._empty_with(node)
                readers = (each for each in self._readers[node] if each in turns)
                turns[node] = min((turns[each] - (self._empty_with(each) != kind) for each in readers), default=0)
                parts[turns[node], kind].append(node)
        for (_, kind), nodes in sorted(parts.items(), key=lambda part: part[0][0]):
            inside = set(nodes)
            self._run([y for y in reversed(nodes) if y in self._roots or not self._readers[y] <= inside], bool(kind))

    def _run(self, results: Sequence[Node], may_be_empty: bool) -> None:
        new: dict[Node, Node] = {}
        for node in reachable(results, until=self._values):
            if node in self._values:
                new[node] = Node(Input(self._values[node], node.type), (), node.type, node.loc)
            else:
                new[node] = Node(node.op, tuple(new[x] for x in node.operands), node.type, node.loc)
        inputs = {self._values[old]: x for old, x in new.items() if old in self._values}
        operands = {name: name for name in inputs}
        symbols = in_order(itertools.chain(*map(_own_symbols, new)))
        sizes = tuple(each.size for each in symbols)
        if sizes:
            inputs[SIZES] = Input(SIZES, TensorType(DType.i64, (len(sizes),)))()
        self._values |= {y: next(self._names) for y in results}
        types = {self._values[y]: y.type for y in results}
        margins = tuple(each for each in self._signature.margins if _symbols([each]) <= set(symbols))
        signature = Signature(
            {n: x.type for n, x in inputs.items()}, types, {}, {SIZES: sizes} if sizes else {}, margins
        )
        graph = Graph({self._values[y]: new[y] for y in results}, list(inputs.values()), signature=signature)
        if may_be_empty:  # such graphs come once for each class of a detector, and with equal names share their code
            graph = bind(graph, {each: replace(each, name=f"n{n}").size for n, each in enumerate(symbols)})
        self._commands.append(Invoke("run", [graph], operands, [sizes], types, results[-1].loc))
