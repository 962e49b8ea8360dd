"""The `form-kernels` pass: which tensors are stored, and which are computed where they are used.

Contractions first claim their epilogues. Then nodes are visited from the results backwards, so that all uses of a
node are known when it is reached. Decisions rest on what the uses read, never on the views in between.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from fractions import Fraction

from foldwise.compiler import ops
from foldwise.compiler.ir import Graph, Input, Iota, Node, Size, State, reachable
from foldwise.compiler.ir.collector import collector_paused
from foldwise.compiler.ir.index import Index, Loop
from foldwise.compiler.ir.limits import check_stored
from foldwise.compiler.ir.sizes import hint, provably
from foldwise.compiler.kernels.copies import copy_of
from foldwise.compiler.kernels.draft import Draft, Use
from foldwise.compiler.kernels.epilogues import Epilogue, bare, longest_epilogue
from foldwise.compiler.kernels.kernel import Program, Step
from foldwise.compiler.kernels.rounds import furthest_indices, loop_steps
from foldwise.compiler.passes.concats import concat_as_tree, is_full_concat
from foldwise.compiler.passes.constants import is_weight
from foldwise.compiler.passes.loops import loop_of
from foldwise.compiler.passes.views import base_of, trace

CONTRACTIONS = (ops.Matmul, ops.Conv, ops.Attention)
ANCHORS = (*CONTRACTIONS, ops.Scan, ops.Argsort, ops.TopK, ops.Suppress, ops.Scatter)
_REDUCTIONS = (ops.Reduce, ops.OverlapAdd)

_MOST_DEPTH = 40
_MOST_DEFINITIONS = 200
_MOST_RECOMPUTATIONS = 4
_LONGEST_FUSED_ROW = 16384  # a row is read once for each of its reductions, so it should stay in cache


@collector_paused()
def form_kernels(graph: Graph, *, cheap_epilogues: bool = False) -> Program:
    """`graph` has been simplified, and its matmuls are `[B, M, K] x [B, K, N]`."""
    claimed: dict[Node, None] = {}

    def stored_whole(node: Node) -> Node:
        """A node whose buffer, row-major, can be the one that the caller sees as `node`."""
        base = _buffer_of(node)
        whole = base if base and base.operands and base not in claimed else copy_of(node)
        claimed[whole] = None
        return whole

    updates = {state: stored_whole(value) for state, value in graph.updates.items() if value.size != 0}
    outputs = {name: stored_whole(node) for name, node in graph.outputs.items() if node.size != 0}
    checks = furthest_indices(graph)
    findings = stored_whole(concat_as_tree([furthest for _, furthest in checks], 0)) if checks else None
    roots = {str(number): node for number, node in enumerate(claimed)}
    early = set(reachable([findings])) if findings and updates else set()
    steps = _form(Graph(roots, signature=graph.signature), early, cheap_epilogues) if roots else []
    return Program(graph, steps, outputs, updates, [check for check, _ in checks], findings)


def _buffer_of(node: Node) -> Node | None:
    """A node that can be stored, or is given, and whose buffer would hold just `node`, row-major."""
    if node.size == 0:
        return None
    position = Loop("i", node.size).index
    base, place = trace(node, position)
    is_itself = place == position and base.size == node.size
    return base if is_itself and (base.operands or isinstance(base.op, Input | State)) else None


def _form(graph: Graph, early: Collection[Node] = (), cheap_epilogues: bool = False) -> list[Step]:
    """The steps that store the graph's outputs. Those that store the `early` nodes come first."""
    drafts = _Former(graph, cheap_epilogues).run()[::-1]
    runs = [[part.finish() if isinstance(part, Draft) else part for part in run] for run in drafts]
    runs.sort(key=lambda steps: not any(step.root in early for step in steps))
    return [step for steps in runs for step in steps]


def _is_counted(node: Node) -> bool:
    """A leaf that no weight can hold. It is stored only if it is looked up."""
    return isinstance(node.op, Iota | Size) and not is_weight(node)


def _is_costly(node: Node) -> bool:
    return isinstance(node.op, ops.Map) and ops.FUNCTIONS[node.op.function].is_costly


class _Former:
    def __init__(self, graph: Graph, cheap_epilogues: bool) -> None:
        self.graph = graph
        self.barred = {node for node in graph if cheap_epilogues and _is_costly(node)}
        """From any further epilogue."""
        self.stored = set(graph.results)
        self.uses: defaultdict[Node, list[Use]] = defaultdict(list)
        self.epilogues: dict[Node, Epilogue] = {}  # by each of their nodes
        self.after_reduction: set[Node] = set()

    def run(self) -> list[Sequence[Draft | Step]]:
        """A draft for each stored node, or all the steps of a loop. The last to run is first."""
        users = {node: self.graph.users(node) for node in self.graph}
        loops: defaultdict[Hashable, list[Node]] = defaultdict(list)
        for node in users:
            if isinstance(node.op, ops.Recurrence):
                loops[loop_of(node)].append(node)
        self.stored.update(base for node, *_ in loops.values() for x in node.operands if (base := _buffer_of(x)))
        for node in reversed(users):
            if isinstance(node.op, ANCHORS):
                has_epilogue = isinstance(node.op, CONTRACTIONS)
                epilogue = longest_epilogue(node, users, self.stored, self.barred) if has_epilogue else bare(node)
                self.epilogues.update(dict.fromkeys(epilogue.nodes, epilogue))
                self.barred.update(epilogue.nodes)
        for node in users:
            follows = isinstance(node.op, ops.Elementwise | ops.Shuffle) and self.after_reduction & set(node.operands)
            if follows or isinstance(node.op, _REDUCTIONS):
                self.after_reduction.add(node)

        drafts: list[Sequence[Draft | Step]] = []
        for node in reversed(users):
            uses = self.uses.pop(node, [])
            if isinstance(node.op, ops.Recurrence):
                if node is (results := loops[loop_of(node)])[0]:
                    drafts.append(self._loop(results))
                continue
            if not (node.operands or _is_counted(node)) or not (uses or node in self.stored):
                continue
            if self._should_inline(node, uses):
                for use in uses:
                    self._inline(use)
            else:
                drafts.append([self._draft(node)])
        return drafts

    def _draft(self, node: Node) -> Draft:
        check_stored(node.type, node.type.nbytes, node.loc)
        return Draft(node, self.epilogues.get(node), self._record)

    def _loop(self, results: Sequence[Node]) -> list[Draft | Step]:
        """It finds each operand in a buffer, so one that has none of its own is first copied."""
        operands = results[0].operands
        copies = {x: copy_of(x) for x in operands if x.size != 0 and not _buffer_of(x)}
        stored = [copies.get(x) or _buffer_of(x) or x for x in operands]
        return [*map(self._draft, copies.values()), *loop_steps(results, stored, self.graph.signature, _form)]

    def _record(self, use: Use) -> None:
        self.uses[use.reference.node].append(use)

    def _inline(self, use: Use) -> None:
        if self._needs_rows(use):
            use.draft.rows = _row_digits(use)
        use.draft.inline(use.reference, replace(use.context, repeats=Fraction(1)))

    def _should_inline(self, node: Node, uses: list[Use]) -> bool:
        if node in self.epilogues:
            return node is not self.epilogues[node].nodes[-1]
        if node in self.stored or is_full_concat(node) or not all(map(self._can_inline, uses)):
            return False
        count = len({use.reference for use in uses})
        if any(map(self._needs_rows, uses)):
            return count == 1
        if len({use.draft for use in uses}) > 1 or len({(use.reference, use.context.branch) for use in uses}) > count:
            return count <= _MOST_RECOMPUTATIONS and self._is_as_cheap_as_a_load(node)
        if _is_costly(node):
            return count <= 2
        return count <= _MOST_RECOMPUTATIONS

    def _can_inline(self, use: Use) -> bool:
        draft, context, node = use.draft, use.context, use.reference.node
        if context.must_load or context.depth > _MOST_DEPTH or draft.size > _MOST_DEFINITIONS:
            return False
        if use.reference.index.is_tangled:
            return False
        if not self._needs_rows(use):
            return True
        rows = _row_digits(use)
        if rows is None or draft.rows not in (None, rows) or draft.epilogue or context.branch:
            return False
        if isinstance(draft.root.op, _REDUCTIONS) and rows != draft.loop.index:
            return False
        return (
            node in self.after_reduction
            and max(int(context.repeats), hint(draft.root.size // node.size)) <= _LONGEST_FUSED_ROW
        )

    @staticmethod
    def _needs_rows(use: Use) -> bool:
        """Whether the value is affordable only if it is computed once for a whole row."""
        return use.context.repeats > 1 or isinstance(use.reference.node.op, _REDUCTIONS)

    def _is_as_cheap_as_a_load(self, node: Node) -> bool:
        """One cheap op on one tensor that is stored anyway, such as a norm's `x - mean`."""
        if not isinstance(node.op, ops.Map) or _is_costly(node):
            return False
        large = {base for base in map(base_of, node.operands) if hint(base.size) * 4 > hint(node.size)}
        is_stored = all(not base.operands or base in self.epilogues or base in self.stored for base in large)
        return len(large) == 1 and is_stored


def _row_digits(use: Use) -> Index | None:
    """The digits of the kernel's loop that pick the element, if no two of their values pick the same one."""
    position, count = use.reference.index, 1
    for digit, weight in reversed(position.terms):
        if digit.source != use.draft.loop or not provably(abs(weight) >= count):
            return None
        count = abs(weight) * (digit.extent - 1) + count
    return Index.of((digit, digit.stride) for digit, _ in position.terms)
