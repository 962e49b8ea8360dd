"""The stages of compilation, by name and in order. Compiling, dumping and exporting all walk this one list."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from foldwise.compiler.ir import Graph
from foldwise.compiler.ir.binding import settle
from foldwise.compiler.ir.collector import collector_paused
from foldwise.compiler.kernels import Program, bands
from foldwise.compiler.kernels.compiled import CompiledKernel
from foldwise.compiler.kernels.formation import form_kernels
from foldwise.compiler.kernels.in_place import update_in_place
from foldwise.compiler.kernels.layouts import choose_layouts
from foldwise.compiler.kernels.tied import tie_weights
from foldwise.compiler.passes.composites import expand_composites
from foldwise.compiler.passes.fold_dims import fold_dims
from foldwise.compiler.passes.fuse_attention import fuse_attention
from foldwise.compiler.passes.fuse_im2col import fuse_im2col
from foldwise.compiler.passes.loops import in_bodies_too
from foldwise.compiler.passes.simplify import simplify
from foldwise.compiler.strategy import Strategy


@dataclass(frozen=True)
class Snapshot:
    """What is known after a stage."""

    stage: str
    graph: Graph
    program: Program | None = None
    compiled: Sequence[CompiledKernel] | None = None
    """The code of each step, whose workspaces complete what `link` places in memory."""
    is_folded: bool = False

    @property
    def formed(self) -> Program:
        assert self.program, f"there are no kernels after {self.stage}"
        return self.program


@dataclass(frozen=True)
class Toolchain:
    """All that the stages need of a target."""

    exact: bool = False
    adapt: Callable[[Graph], Graph] = lambda graph: graph
    compile: Callable[[Program], Sequence[CompiledKernel]] | None = None
    shares_weights: bool = False
    has_bands: bool = False
    strategy: Strategy = field(default_factory=Strategy)


Stage = Callable[[Snapshot, Toolchain], Snapshot]


@dataclass(frozen=True)
class Pass:
    """A stage from graph to graph. Once dimensions are folded they stay so: later passes may build at any rank."""

    run: Callable[..., Graph]
    heeds_exact: bool = False
    is_wanted: Callable[[Strategy], bool] = lambda strategy: True

    @collector_paused()
    def __call__(self, before: Snapshot, tools: Toolchain) -> Snapshot:
        if not self.is_wanted(tools.strategy):
            return before
        graph = in_bodies_too(partial(self.run, exact=tools.exact) if self.heeds_exact else self.run, before.graph)
        if before.is_folded and graph is not before.graph:
            graph = in_bodies_too(fold_dims, graph)
        is_folded = before.is_folded or self.run is fold_dims
        return replace(before, graph=graph.starting_from(before.graph.starts), is_folded=is_folded)


def _form_kernels(before: Snapshot, tools: Toolchain) -> Snapshot:
    graph, strategy = before.graph, tools.strategy
    is_large = tools.has_bands and bands.is_large(graph, bands.FOR_MEMORY)
    if is_large or (tools.has_bands and strategy.bands == "for cache"):
        graph = bands.in_bands(graph, bands.FOR_MEMORY if is_large else bands.FOR_CACHE).starting_from(graph.starts)
    program = form_kernels(graph, cheap_epilogues=strategy.epilogues == "cheap")
    return replace(before, graph=graph, program=program.sparing_memory() if is_large else program)


def _choose_layouts(before: Snapshot, tools: Toolchain) -> Snapshot:
    program = update_in_place(choose_layouts(before.formed) if tools.strategy.layouts == "inherited" else before.formed)
    return replace(before, program=tie_weights(program) if tools.shares_weights else program)


def _schedule(before: Snapshot, tools: Toolchain) -> Snapshot:
    assert tools.compile, "only a target can schedule kernels"
    return replace(before, compiled=tools.compile(before.formed))


STAGES: dict[str, Stage] = {
    "simplify": Pass(simplify),
    "fold-dims": Pass(fold_dims),
    "fuse-im2col": Pass(fuse_im2col, heeds_exact=True),
    "fuse-attention": Pass(fuse_attention, heeds_exact=True, is_wanted=lambda strategy: strategy.attention == "fused"),
    "form-kernels": _form_kernels,
    "choose-layouts": _choose_layouts,
    "plan-memory": _schedule,
}
PASSES = tuple(name for name, stage in STAGES.items() if isinstance(stage, Pass))
_FOR_ANY_TARGET = Toolchain()


def walk(graph: Graph, tools: Toolchain = _FOR_ANY_TARGET, names: Collection[str] = STAGES) -> Iterator[Snapshot]:
    """The graph as "import", and then after each stage that is among `names`. A stage runs only when it is reached."""
    yield Snapshot("import", graph)
    with collector_paused():
        snapshot = Snapshot("import", settle(expand_composites(tools.adapt(graph))).starting_from(graph.starts))
    yield from _continue(snapshot, tools, names)


def _continue(snapshot: Snapshot, tools: Toolchain, names: Collection[str]) -> Iterator[Snapshot]:
    for name, stage in STAGES.items():
        if name in names:
            yield (snapshot := replace(stage(snapshot, tools), stage=name))


def after(stage: str, graph: Graph, tools: Toolchain = _FOR_ANY_TARGET, names: Collection[str] = STAGES) -> Snapshot:
    return next(snapshot for snapshot in walk(graph, tools, names) if snapshot.stage == stage)


def optimise(graph: Graph, *, exact: bool = False, skip: Collection[str] = ()) -> Graph:
    """After the last pass."""
    names = [name for name in PASSES if name not in skip]
    return after(names[-1], graph, Toolchain(exact), names).graph


def lower(graph: Graph) -> Program:
    """The kernels of a graph as it stands."""
    snapshots = _continue(Snapshot("import", graph), _FOR_ANY_TARGET, ("form-kernels", "choose-layouts"))
    return deque(snapshots, maxlen=1)[0].formed
