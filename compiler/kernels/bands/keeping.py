"""Which tensors keep their bands from one sweep to the next."""

from collections.abc import Callable, Collection, Iterable, Sequence

from foldwise.compiler.ir import Node

Sources = Callable[[Node], Collection[Node]]
"""The stored tensors from which a node's bands are computed."""


def kept_after_each(subjects: Sequence[Collection[Node]], sources: Sources, most_bytes: int) -> list[set[Node]]:
    """`subjects` has the stored tensors that each sweep reads. Only what a sweep has just computed may be dropped."""
    kept, plan = set[Node](), []
    for number, read in enumerate(subjects):
        later = [each for of_sweep in subjects[number + 1 :] for each in of_sweep]
        fresh = _walk(read, kept, sources) - kept
        at_hand = kept | fresh

        def needed(available: set[Node], later: list[Node] = later) -> set[Node]:
            return _walk(later, available, sources) & available

        while _bytes(kept := needed(at_hand)) > most_bytes and (droppable := sorted(kept & fresh, key=_order)):
            at_hand = min((at_hand - {each} for each in droppable), key=lambda rest: _bytes(needed(rest)))
        plan.append(kept)
    return plan


def _walk(roots: Iterable[Node], until: Collection[Node], sources: Sources) -> set[Node]:
    found, pending = set[Node](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in until else sources(node)
    return found


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(each.type.nbytes for each in nodes)


def _order(node: Node) -> int:
    return node.serial
