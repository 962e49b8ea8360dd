"""The graph after each stage of compilation, as text or as a picture."""

import difflib
import re
from collections.abc import Iterator
from typing import cast, get_args

from foldwise.compiler import stages
from foldwise.compiler.errors import ArgumentError
from foldwise.compiler.ir import Graph, Node
from foldwise.compiler.ir.script import Routine, one_graph, parts_of
from foldwise.compiler.kernels import Step
from foldwise.compiler.kernels.memory import plan_memory
from foldwise.compiler.stages import PASSES, Snapshot
from foldwise.compiler.text import Printer
from foldwise.compiler.text.script import joined
from foldwise.driver.building import toolchain_of
from foldwise.options.checks import check_choice, check_flag
from foldwise.schedules.backend import Backend, Listing

GRAPH_STAGES = ("import", *PASSES)
STAGES = ("import", *stages.STAGES)
LISTINGS: tuple[str, ...] = get_args(Listing)
FORMATS = ("text", "dot", "svg")


def check_alone(after: str, alone: bool) -> None:
    check_flag("alone", alone)
    if alone and after not in PASSES:
        raise ArgumentError(f"only one of the passes {', '.join(PASSES)} can run alone, but after is {after!r}")


def snapshots(graph: Graph, backend: Backend, after: str = "all", alone: bool = False) -> Iterator[Snapshot]:
    """Up to the stage `after`. With `alone`, that is the only one that runs."""
    for snapshot in stages.walk(graph, toolchain_of(backend, graph), [after] if alone else STAGES):
        yield snapshot
        if snapshot.stage == after:
            return


def snapshot_after(stage: str, graph: Graph, backend: Backend, alone: bool = False) -> Snapshot:
    return next(snapshot for snapshot in snapshots(graph, backend, stage, alone) if snapshot.stage == stage)


def dump(routine: Routine, backend: Backend, after: str, diff: bool, format: str, alone: bool) -> str:
    check_choice("after", after, (*STAGES, "all", *LISTINGS))
    check_choice("format", format, FORMATS)
    check_flag("diff", diff)
    check_alone(after, alone)
    if format != "text" and (diff or after not in STAGES):
        raise ArgumentError(
            f"a picture shows the graph after one pass, so it cannot show {'a diff' if diff else after}"
        )
    if after in LISTINGS and diff:
        raise ArgumentError(f"a diff shows what a pass changed, and {after} is not a pass")
    if format != "text":
        from foldwise.compiler.text.picture import draw  # slow to import

        snapshot = snapshot_after(after, one_graph(routine, "a picture"), backend, alone)
        return draw(snapshot.graph, [(step.name, step.nodes) for step in _steps(snapshot)], format)
    return joined(routine, [_dump_graph(graph, backend, after, diff, alone) for graph in parts_of(routine)])


def _dump_graph(graph: Graph, backend: Backend, after: str, diff: bool, alone: bool) -> str:
    if after in LISTINGS:
        return _listing(graph, backend, cast(Listing, after))
    sections, before = [], None
    for snapshot in snapshots(graph, backend, after, alone):
        if after in ("all", snapshot.stage):
            text = _diff(before, snapshot) if diff else _text(snapshot)
            sections.append(f"# after {snapshot.stage}\n{text}" if after == "all" else text)
        before = snapshot
    return "\n".join(sections)


def _text(snapshot: Snapshot) -> str:
    """IR text, with each kernel as a comment under the node that it stores, or under the loop that it is in."""
    graph, printer, comments = snapshot.graph, Printer(snapshot.graph), dict[Node, str]()
    names, remarks = dict(printer.names), _remarks(snapshot)
    for number, step in enumerate(_steps(snapshot)):
        if step.within:
            names.setdefault(step.root, f"kernel {number}")
        reads = (
            f"{buffer.name} = {names.get(node) or names.get(_shown(node, graph), 'a weight')}"
            for buffer, node in step.arguments.items()
        )
        rounds = "".join(f", for {each.number} < {each.count}" for each in step.within)
        lines = [
            f"kernel {number} reads {', '.join(reads) or 'nothing'}{rounds}",
            *step.kernel.lines(),
            *(remarks[number] if remarks else ()),
        ]
        root = _shown(step.within[0].counter if step.within else step.root, graph)
        comments[root] = comments.get(root, "") + "\n  ".join(lines) + "\n"
    return printer.text(comments)


def _remarks(snapshot: Snapshot) -> list[list[str]]:
    """For each kernel that has been scheduled: how, where its buffers are, and why no earlier rule took it."""
    if snapshot.compiled is None:
        return []
    memory = plan_memory(snapshot.formed, [kernel.workspaces for kernel in snapshot.compiled])
    return [
        [
            f"{kernel.schedule}; " + ", ".join(f"{name} at {place}" for name, place in places.items()),
            *(f"not {reason}" for reason in kernel.declined.split("; ") if reason),
        ]
        for kernel, places in zip(snapshot.compiled, memory.places, strict=True)
    ]


def _steps(snapshot: Snapshot) -> list[Step]:
    return list(snapshot.program.steps) if snapshot.program else []


def _shown(node: Node, graph: Graph) -> Node:
    """A copy is no node of the graph: it stands for what it copies."""
    while node not in graph.dag and node.operands:
        node = node.operands[0]
    return node


def _listing(graph: Graph, backend: Backend, stage: Listing) -> str:
    sections: dict[str, str] = {}
    for number, step in enumerate(_steps(snapshot_after("choose-layouts", graph, backend))):
        if (fingerprint := step.kernel.fingerprint) not in sections:
            title = f"# kernel {number}: {step.name}"
            sections[fingerprint] = f"{title}\n{backend.listing(step.kernel, backend.knobs_for(step.kernel), stage)}"
    return "\n".join(sections.values())


def _diff(before: Snapshot | None, after: Snapshot) -> str:
    """Lines are compared without their nodes' numbers, which shift whenever a pass adds or removes one."""
    old, new = _text(before).splitlines() if before else [], _text(after).splitlines()
    bare_old, bare_new = ([re.sub(r"%\d+", "%", line) for line in text] for text in (old, new))
    matcher = difflib.SequenceMatcher(None, bare_old, bare_new)
    lines = [f"--- {before.stage if before else 'nothing'}", f"+++ {after.stage}"]
    for group in matcher.get_grouped_opcodes(2):
        lines.append("@@")
        for tag, old_start, old_stop, new_start, new_stop in group:
            lines += [] if tag == "equal" else [f"-{line}" for line in old[old_start:old_stop]]
            lines += [f"{' ' if tag == 'equal' else '+'}{line}" for line in new[new_start:new_stop]]
    return "\n".join(lines) + "\n"
