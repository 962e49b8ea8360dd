"""Chains of large convolutions, computed depth first: a band of rows goes through many layers before the next starts.

A band is a tensor of its own, so the memory plan frees it early. A norm's statistics need a whole image, which ends a
*sweep*. What is too large to keep until a later sweep is computed again there.
"""

from dataclasses import dataclass

from foldwise.compiler.ir import Graph
from foldwise.compiler.ir.collector import collector_paused
from foldwise.compiler.kernels.bands.building import Builder
from foldwise.compiler.kernels.bands.cuts import cuts_of, image_bytes
from foldwise.compiler.kernels.bands.sweeps import sweeps_of

_MIB = 2**20


@dataclass(frozen=True)
class Banding:
    """All in bytes."""

    needed_from: int
    """A graph with no image so large stays as it is."""
    least_image: int
    band: int
    most_kept: int


FOR_MEMORY = Banding(needed_from=256 * _MIB, least_image=64 * _MIB, band=24 * _MIB, most_kept=640 * _MIB)
FOR_CACHE = Banding(needed_from=2 * _MIB, least_image=2 * _MIB, band=_MIB, most_kept=FOR_MEMORY.most_kept)


def is_large(graph: Graph, banding: Banding) -> bool:
    return any(image_bytes(node) >= banding.needed_from for node in graph)


@collector_paused()
def in_bands(graph: Graph, banding: Banding) -> Graph:
    """No pass may follow: it would merge what is computed twice on purpose."""
    if not is_large(graph, banding):
        return graph
    cuts = cuts_of(graph, banding.least_image)
    sweeps = sweeps_of(graph, cuts)
    if any(sweep.is_joined and sweep.subject.type.nbytes >= FOR_MEMORY.needed_from for sweep in sweeps):
        return graph  # its bands and their copy would take more memory than it does now
    return Builder(graph, cuts, sweeps, banding.band, banding.most_kept).build()
