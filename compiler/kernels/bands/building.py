"""The graph of bands. Its nodes are made in the order in which they are to run."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace

from foldwise.compiler import ops
from foldwise.compiler.ir import Graph, Node
from foldwise.compiler.kernels.bands.cuts import Cut, Cuts, seen_in
from foldwise.compiler.kernels.bands.keeping import kept_after_each
from foldwise.compiler.kernels.bands.sweeps import Part, Sweep
from foldwise.compiler.kernels.copies import copy_of
from foldwise.compiler.kernels.epilogues import longest_epilogue
from foldwise.compiler.location import located
from foldwise.compiler.passes.concats import concat_as_tree

_ROW_MULTIPLE = 6  # of Winograd's largest patch
_MOST_BANDS = 64

_Band = tuple[Node, range]
_Making = Generator[_Band, Node, Node]
"""It asks for the bands that it needs by yielding them, since a chain may be too long for recursion."""


class Builder:
    def __init__(self, graph: Graph, cuts: Cuts, sweeps: Sequence[Sweep], band_bytes: int, most_kept: int) -> None:
        self._graph, self._cuts = graph, cuts
        self._stored = _epilogue_ends(graph, cuts)
        """These are made in the bands of a `_grid`. Any other is computed for just the rows that are wanted."""
        row_bytes = defaultdict[int, int](int)
        for node, cut in cuts.items():
            row_bytes[cut.rows] = max(row_bytes[cut.rows], node.type.nbytes // cut.rows * (node in self._stored), 1)
        self._heights = {rows: _height(rows, band_bytes // each) for rows, each in row_bytes.items()}

        reads, sources = dict[Node, frozenset[Node]](), dict[Node, frozenset[Node]]()
        for node in cuts:
            sources[node] = frozenset().union(*(reads[x] for x in node.operands if x in cuts))
            reads[node] = frozenset([node]) if node in self._stored else sources[node]
        kept = kept_after_each([reads[each.subject] for each in sweeps], sources.__getitem__, most_kept)
        self._pending = {sweep.subject: (sweep, each) for sweep, each in zip(sweeps, kept, strict=True)}
        self._totals = {total.node: total for sweep in sweeps for total in sweep.totals}
        self._parts = defaultdict[Node, list[Part]](list)
        self._new: dict[Node, Node] = {}
        self._bands: dict[_Band, Node] = {}

    def build(self) -> Graph:
        graph = self._graph
        for node in (node for node in graph if node not in self._cuts):
            with located(node.loc):
                if total := self._totals.get(node):
                    self._sweep(total.subject)
                    self._new[node] = total.combined(self._parts[node], self._whole)
                else:
                    self._new[node] = node.op(*map(self._whole, node.operands)) if node.operands else node
        outputs = {name: self._whole(y) for name, y in graph.outputs.items()}
        updates = {state: self._whole(y) for state, y in graph.updates.items()}
        return Graph(outputs, [*graph.inputs.values(), *graph.states.values()], updates, graph.signature)

    def _whole(self, node: Node) -> Node:
        self._sweep(node)
        return self._new[node]

    def _sweep(self, subject: Node) -> None:
        if subject not in self._pending:
            return
        (sweep, kept), cut, bands = self._pending.pop(subject), self._cuts[subject], []
        for rows in self._grid(subject):
            bands.append(band := self._band(subject, rows))
            for total in sweep.totals:
                with located(total.node.loc):
                    self._parts[total.node].append(total.of_band(band))
        if sweep.is_joined:
            with located(subject.loc):
                self._new[subject] = _joined(bands, subject, cut, cut.rows)
        self._bands = {
            (x, rows): self._bands[x, rows] for x in kept for rows in self._grid(x) if (x, rows) in self._bands
        }

    def _grid(self, node: Node) -> list[range]:
        rows = self._cuts[node].rows
        return [range(start, min(start + self._heights[rows], rows)) for start in range(0, rows, self._heights[rows])]

    def _band(self, node: Node, rows: range) -> Node:
        wanted: _Band = node, rows
        stack: list[tuple[_Band, _Making]] = []
        while wanted not in self._bands or stack:
            if (answer := self._bands.get(wanted)) is None:
                stack.append((wanted, self._make(*wanted)))
            key, making = stack[-1]
            try:
                with located(key[0].loc):
                    wanted = making.send(answer) if answer else next(making)
            except StopIteration as done:
                self._bands[wanted := stack.pop()[0]] = done.value
        return self._bands[wanted]

    def _make(self, node: Node, rows: range) -> _Making:
        cut, parts = self._cuts[node], []
        if node in self._stored and rows not in self._grid(node):
            for each in self._grid(node):
                if shared := range(max(each.start, rows.start), min(each.stop, rows.stop)):
                    band = yield node, each
                    parts.append(_narrowed(band, Cut(cut.outer, len(each)), shared.start - each.start, len(shared)))
            return _joined(parts, node, cut, len(rows))
        if isinstance(node.op, ops.Conv):
            return (yield from self._convolve(node, node.op, rows))
        shape = cut.band_shape(node.shape, len(rows))
        if isinstance(node.op, ops.Reshape):
            return ops.reshape((yield node.operands[0], rows), shape)
        for x in node.operands:
            seen = seen_in(x, node, cut)
            parts.append(ops.reshape((yield from self._rows_of(x, seen, rows)), seen.band_shape(x.shape, len(rows))))
        return ops.broadcast(parts[0], shape) if isinstance(node.op, ops.Broadcast) else node.op(*parts)

    def _convolve(self, node: Node, conv: ops.Conv, rows: range) -> _Making:
        (x, weights), window, height = node.operands, conv.windows[0], conv.image[0]
        start = rows.start * window.stride - window.padding[0]
        stop = start + (len(rows) - 1) * window.stride + (window.size - 1) * window.dilation + 1
        inside = range(max(start, 0), min(stop, height))
        image = yield from self._rows_of(x, Cut(x.shape[0], height), inside)
        image = ops.reshape(image, (x.shape[0], -1, x.shape[2]))
        padding = (inside.start - start, stop - inside.stop), *conv.padding[1:]
        band = replace(conv, image=(len(inside), *conv.image[1:]), padding=padding)
        # From a whole image each band would read at another offset, and so have a kernel of its own.
        return band(image if x in self._cuts else copy_of(image), self._new[weights])

    def _rows_of(self, x: Node, cut: Cut, rows: range) -> _Making:
        """In any shape. `x` may have fewer and longer rows than the `cut`, or none."""
        if x in self._cuts:
            factor = cut.rows // self._cuts[x].rows
            own = range(rows.start // factor, -(-rows.stop // factor))
            band = yield x, own
            return _narrowed(band, Cut(cut.outer, len(own) * factor), rows.start - own.start * factor, len(rows))
        whole, axis = self._new[x], cut.axis_in(x.shape)
        if isinstance(whole.op, ops.Broadcast) and axis is not None and whole.operands[0].shape[axis] == 1:
            return ops.broadcast(whole.operands[0], cut.band_shape(x.shape, len(rows)))
        return _narrowed(whole, cut, rows.start, len(rows))


def _epilogue_ends(graph: Graph, cuts: Cuts) -> set[Node]:
    users, taken, ends = {node: graph.users(node) for node in graph}, set[Node](), set[Node]()
    for conv in (node for node in reversed(list(cuts)) if isinstance(node.op, ops.Conv)):
        nodes = longest_epilogue(conv, users, graph.results, taken).nodes
        taken.update(nodes)
        ends.add(next(node for node in reversed(nodes) if node in cuts))
    return ends


def _height(rows: int, fitting: int) -> int:
    return max(fitting // _ROW_MULTIPLE, -(-rows // (_MOST_BANDS * _ROW_MULTIPLE))) * _ROW_MULTIPLE


def _narrowed(x: Node, cut: Cut, start: int, count: int) -> Node:
    return x if count == cut.rows else ops.narrow(ops.reshape(x, (cut.outer, cut.rows, -1)), 1, start, count)


def _joined(bands: Sequence[Node], node: Node, cut: Cut, rows: int) -> Node:
    inner = node.size // (cut.outer * cut.rows)
    parts = [ops.reshape(each, (cut.outer, -1, inner)) for each in bands]
    return ops.reshape(concat_as_tree(parts, 1), cut.band_shape(node.shape, rows))
