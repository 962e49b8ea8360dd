"""The `choose-layouts` pass: the order in which each stored tensor lies in memory.

A contraction stores its result as its tiles make it, which is channels-last for a convolution. Any other kernel
walks memory in the order of the largest tensor that it reads, and stores in that order. So a layout spreads through
pools, concats and norms, and a network reorders once on the way in and once on the way out.
"""

from dataclasses import replace

from foldwise.compiler.ir import Node
from foldwise.compiler.ir.collector import collector_paused
from foldwise.compiler.ir.index import flat, ravel, split_at_digits, unravel
from foldwise.compiler.ir.sizes import hint
from foldwise.compiler.kernels.expressions import Buffer, Expr, Load
from foldwise.compiler.kernels.kernel import Kernel, Layout, Program, Rounds, Step, count_values
from foldwise.compiler.ops import Scatter


@collector_paused()
def choose_layouts(program: Program) -> Program:
    row_major = {*program.outputs.values(), *program.updates.values(), program.findings}
    first_within: dict[Node, tuple[Rounds, ...]] = {}
    for step in program.steps:
        row_major.update(step.arguments[buffer] for buffer in _read_as_is(step.kernel))
        for node in (step.root, *step.arguments.values()):
            if first_within.setdefault(node, step.within) != step.within:  # a loop takes it a row at a time
                row_major.add(node)
    layouts: dict[Node, Layout] = {}
    steps = []
    for step in program.steps:
        kernel = _read_through(step, layouts)
        if step.root not in row_major:
            if step.anchor_layout:
                layouts[step.root] = step.anchor_layout
            else:
                kernel, layouts[step.root] = _follow_largest_load(kernel)
            kernel = replace(kernel, position=kernel.loop.index)
        steps.append(replace(step, kernel=kernel))
    return replace(program, steps=steps)


def largest_load(value: Expr) -> Load | None:
    """The load whose order in memory matters most."""

    def importance(load: Load) -> tuple[int, bool]:
        return min(hint(count_values(load.index)), hint(load.buffer.size)), not load.buffer.is_constant

    return max(value.loads(), key=importance, default=None)


def _read_as_is(kernel: Kernel) -> list[Buffer]:
    """Indices that are looked up, and a tensor that a scatter may be able to update in place."""
    buffers = kernel.lookups
    if isinstance(kernel.anchor, Scatter) and (target := kernel.operands[0].whole_buffer):
        buffers.append(target)
    return buffers


def _read_through(step: Step, layouts: dict[Node, Layout]) -> Kernel:
    def relocate(expr: Expr) -> Expr:
        if isinstance(expr, Load) and (layout := layouts.get(step.arguments[expr.buffer])):
            return replace(expr, index=layout.locate(expr.index))
        return expr

    return step.kernel.transform(relocate)


def _follow_largest_load(kernel: Kernel) -> tuple[Kernel, Layout]:
    loop, lead = kernel.loop, largest_load(kernel.value)
    if lead is None or lead.buffer.is_constant:
        return kernel, Layout(loop, loop.index)
    parts = split_at_digits(loop, lead.index.digits())
    read = lead.index.substitute({loop: flat(parts)})
    distances: list[float] = []
    for part in parts:  # one that does not move the load, such as an upsampling's, stays after its neighbour
        distances.append(read.distance(part) or (distances[-1] if distances else float("inf")))
    order = sorted(range(len(parts)), key=lambda axis: -distances[axis])

    sizes, stored_sizes = [part.extent for part in parts], [parts[axis].extent for axis in order]
    index, stored_index = unravel(loop.index, sizes), unravel(loop.index, stored_sizes)
    original = ravel([stored_index[order.index(axis)] for axis in range(len(parts))], sizes)
    layout = Layout(loop, ravel([index[axis] for axis in order], stored_sizes))
    return replace(kernel, value=kernel.value.substitute({loop: original})), layout
