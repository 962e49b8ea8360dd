"""The orders in which schedules ask for constant weights. Each is made once, when a model is loaded."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from foldwise.compiler.ir import Array
from foldwise.compiler.kernels import strassen
from foldwise.compiler.kernels.winograd import transforms


@dataclass(frozen=True)
class Packing(ABC):
    @abstractmethod
    def apply(self, weights: Array) -> Array:
        """Rearrange `[batch, depth, columns]`. The result is then stored row-major."""


@dataclass(frozen=True)
class Panels(Packing):
    """`[batch, panels, depth, width]`, so that a register tile reads one run of memory. The last is padded with 0."""

    width: int

    def apply(self, weights: Array) -> Array:
        batch, depth, columns = weights.shape
        if missing := -columns % self.width:
            weights = np.pad(weights, [(0, 0), (0, 0), (0, missing)])
        return weights.reshape(batch, depth, -1, self.width).transpose(0, 2, 1, 3)


@dataclass(frozen=True)
class GroupsInside(Packing):
    """`[depth, batch, columns]`, so that a vector spans neighbouring groups of a convolution."""

    def apply(self, weights: Array) -> Array:
        return weights.transpose(1, 0, 2)


@dataclass(frozen=True)
class WinogradPanels(Packing):
    """3x3 filters, transformed for output tiles of `tile` squared: `[blocks, points, panels, inputs, width]`.

    A block is `panels` panels, which one job multiplies at every point before it goes on to the next block.
    """

    tile: int
    width: int
    panels: int
    channels: int
    """Along any further axes, the taps count as more inputs."""

    def apply(self, weights: Array) -> Array:
        filters = transforms(self.tile).filter
        both_axes = np.kron(filters, filters).astype(np.float32)
        blocks = Panels(self.width * self.panels).apply(weights)[0]
        taps = blocks.reshape(len(blocks), -1, 9, self.channels, self.panels, self.width).transpose(0, 2, 4, 1, 3, 5)
        return both_axes @ np.ascontiguousarray(taps, np.float32).reshape(len(blocks), 9, math.prod(taps.shape[2:]))


@dataclass(frozen=True)
class StrassenPanels(Packing):
    """The right operands of Strassen's products, in blocks as `WinogradPanels` has them."""

    width: int
    panels: int

    def apply(self, weights: Array) -> Array:
        blocks = Panels(2 * self.panels * self.width).apply(weights)[0]
        quarters = blocks.reshape(len(blocks), 2, -1, 2, self.panels, self.width).transpose(0, 1, 3, 4, 2, 5)
        signs = np.array(strassen.RIGHT, np.float32)
        return signs @ np.ascontiguousarray(quarters, np.float32).reshape(len(blocks), 4, -1)


PACKINGS: dict[str, type[Packing]] = {kind.__name__: kind for kind in Packing.__subclasses__()}
