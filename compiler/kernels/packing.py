"""The orders in which schedules ask for constant weights. Each is made once, when a model is loaded."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from foldwise.compiler.ir import Array
from foldwise.compiler.kernels import winograd
from foldwise.compiler.ops.blocks import FORMATS, BlockFormat

_DEPTH_AT_A_TIME = 64  # so that the pages which are being read stay in the TLB
RUN_WORDS = 4
GREATEST_SHORT_SUM = 2**15 // 255
"""Of weights, whose products with any unsigned bytes then add up in 16 bits."""


@dataclass(frozen=True)
class Packing(ABC):
    @abstractmethod
    def write(self, weights: Array, target: Array) -> None:
        """From `[batch, depth, columns]`, or quantised blocks, into a flat array of zeros."""


@dataclass(frozen=True)
class Rearranging(Packing):
    """It only moves elements, so it can be undone."""

    @abstractmethod
    def pairs(self, weights: Array, target: Array) -> Iterator[tuple[Array, Array]]:
        """Views of the two, of one shape. What they leave out of the target is padding."""

    def write(self, weights: Array, target: Array) -> None:
        for source, into in self.pairs(weights, target):
            into[...] = source


@dataclass(frozen=True)
class Panels(Rearranging):
    """`[batch, panels, depth, width]`, so that a register tile reads one run of memory. The last is padded with 0."""

    width: int

    def pairs(self, weights: Array, target: Array) -> Iterator[tuple[Array, Array]]:
        batch, depth, columns = weights.shape
        panels = target.reshape(batch, -1, depth, self.width)
        for which, first, width in _panel_runs(columns, self.width):
            source = weights[..., first : first + width * (which.stop - which.start)]
            yield source.reshape(batch, depth, -1, width).swapaxes(1, 2), panels[:, which, :, :width]

    def write(self, weights: Array, target: Array) -> None:
        """Where it can, it moves a row of a panel as one element, which is twice as fast."""
        for source, into in self.pairs(weights, target):
            if source.strides[-1] == source.itemsize and source.dtype == into.dtype:
                source, into = (each.view(f"V{each.shape[-1] * each.itemsize}") for each in (source, into))
            for start in range(0, weights.shape[1], _DEPTH_AT_A_TIME):
                into[:, :, start : start + _DEPTH_AT_A_TIME] = source[:, :, start : start + _DEPTH_AT_A_TIME]

    def apply(self, weights: Array) -> Array:
        batch, depth, columns = weights.shape
        if missing := -columns % self.width:
            weights = np.pad(weights, [(0, 0), (0, 0), (0, missing)])
        return weights.reshape(batch, depth, -1, self.width).transpose(0, 2, 1, 3)


def _panel_runs(columns: int, width: int) -> list[tuple[slice, int, int]]:
    """The whole panels and then any narrower one: which they are, their first column and their width."""
    whole, rest = divmod(columns, width)
    return [(slice(0, whole), 0, width)] * bool(whole) + [(slice(whole, whole + 1), whole * width, rest)] * bool(rest)


@dataclass(frozen=True)
class PairedPanels(Packing):
    """`Panels` as `[batch, panels, depth / 2, width, 2]`, for an instruction that takes two steps of the depth."""

    width: int

    def write(self, weights: Array, target: Array) -> None:
        panels = Panels(self.width).apply(weights)
        paired = panels.reshape(*panels.shape[:2], -1, 2, self.width).swapaxes(-1, -2)
        target[: paired.size].reshape(paired.shape)[...] = paired


@dataclass(frozen=True)
class BytePanels(Packing):
    """`Panels` as signed bytes, `[batch, panels, words, width, steps]`. Runs of `channels` fill whole words."""

    width: int
    steps: int
    channels: int

    def write(self, weights: Array, target: Array) -> None:
        batch, _, columns = weights.shape
        runs = _signed(weights).reshape(batch, -1, self.channels, columns)
        if missing := -self.channels % self.steps:
            runs = np.pad(runs, [(0, 0), (0, 0), (0, missing), (0, 0)])
        words = np.ascontiguousarray(runs.reshape(batch, -1, self.steps, columns).swapaxes(2, 3))
        Panels(self.width).write(words.view(f"u{self.steps}")[..., 0], target.view(f"u{self.steps}"))


@dataclass(frozen=True)
class ColumnSums(Packing):
    """Those of `BytePanels`, as `[batch, columns]`."""

    def write(self, weights: Array, target: Array) -> None:
        target[:] = _signed(weights).sum(1, np.int32).ravel()


@dataclass(frozen=True)
class SafeWords(Packing):
    """One number: for how many words of `BytePanels` at a time 16 bits hold any sum. It is `RUN_WORDS`, 1 or 0."""

    channels: int

    def write(self, weights: Array, target: Array) -> None:
        runs = _signed(weights).reshape(-1, self.channels, weights.shape[-1])
        for words in (1, RUN_WORDS):
            if any(short_sum_bounds(each, words).max() > GREATEST_SHORT_SUM for each in runs):
                return
            target[0] = words


def short_sum_bounds(weights: Array, words: int) -> Array:
    """For each column of `[channels, columns]`, the most that positive or negative weights add up to in one half of a
    run of that many words of four."""
    if missing := -len(weights) % (4 * words):
        weights = np.pad(weights, [(0, missing), (0, 0)])
    halves, wide = weights.reshape(-1, words, 2, 2, weights.shape[-1]), np.result_type(weights, np.int16)
    positive, total = (each.sum((1, 3), wide) for each in (np.maximum(halves, 0), halves))
    return np.asarray(np.maximum(positive, positive - total).max((0, 1)))


def _signed(weights: Array) -> Array:
    return (weights ^ 0x80).view(np.int8) if weights.dtype == np.uint8 else weights


@dataclass(frozen=True)
class GroupsInside(Rearranging):
    """`[depth, batch, columns]`, so that a vector spans neighbouring groups of a convolution."""

    def pairs(self, weights: Array, target: Array) -> Iterator[tuple[Array, Array]]:
        source = weights.transpose(1, 0, 2)
        yield source, target.reshape(source.shape)


@dataclass(frozen=True)
class WinogradPanels(Packing):
    """3x3 filters, transformed for output tiles of `tile` squared: `[blocks, points, panels, inputs, width]`.

    A block is `panels` panels, which one job multiplies at every point before it goes on to the next block. Then
    comes a `trailer` for the guard. Filters that do not suit the algorithm have a ceiling that no patch passes, and
    lie untransformed at the points from which taps are recovered.
    """

    tile: int
    width: int
    panels: int
    channels: int
    """Along any further axes, the taps count as more inputs."""

    def trailer(self, inputs: int, columns: int) -> tuple[int, int, int]:
        """Where it has each input's gain, each tap's factor along an axis, and the largest size of a patch."""
        start = (self.tile + 2) ** 2 * inputs * (columns + -columns % (self.width * self.panels))
        return start, start + inputs, start + inputs + 3

    def size(self, inputs: int, columns: int) -> int:
        return self.trailer(inputs, columns)[-1] + 1

    def write(self, weights: Array, target: Array) -> None:
        filters = weights.astype(np.float32, copy=False).reshape(-1, 9, self.channels, weights.shape[-1])
        inputs, columns, side = len(filters) * self.channels, weights.shape[-1], self.tile + 2
        blocks = Panels(self.width * self.panels).apply(filters.reshape(weights.shape))[0]
        taps = blocks.reshape(len(blocks), -1, 9, self.channels, self.panels, self.width).transpose(0, 2, 4, 1, 3, 5)
        taps = np.ascontiguousarray(taps).reshape(len(blocks), 9, -1)
        points, gains, factors, ceiling = np.split(target, self.trailer(inputs, columns))
        points = points.reshape(len(blocks), side**2, -1)
        if (found := winograd.input_gains(filters)) is None:
            homes = [first for first, *_ in winograd.tap_points(self.tile)]
            points[:, [y * side + x for y in homes for x in homes]] = taps
            factors[:], ceiling[:] = 1, -1
        else:
            matrix = winograd.transforms(self.tile).filter
            np.matmul(np.kron(matrix, matrix).astype(np.float32), taps, out=points)
            gains[:], factors[:], ceiling[:] = found, winograd.tap_factors(self.tile), winograd.LARGEST_PATCH


@dataclass(frozen=True)
class Interleaved(Rearranging):
    """Quantised `[matrices, columns, row_bytes]` as `[matrices, panels, blocks, bytes]`, with no byte changed.

    The blocks of a panel's `width` columns are shuffled together: by four bytes of quants, by one float, or else by
    one byte. So a vector holds the same part of neighbouring columns, and a dot product needs no sum across its lanes.
    """

    format: str
    width: int
    columns: int
    depth: int

    def pairs(self, weights: Array, target: Array) -> Iterator[tuple[Array, Array]]:
        format, start = FORMATS[self.format], 0
        blocks = np.ascontiguousarray(weights).reshape(-1, self.columns, self.depth // format.size, format.nbytes)
        panels = target.reshape(len(blocks), -1, blocks.shape[2], format.nbytes * self.width)
        for unit, run in itertools.groupby(size for _, size in interleaved_pieces(format)):
            stop, kind = start + len(list(run)), f"u{unit}"
            pieces = panels[..., start * self.width : stop * self.width].view(kind)
            pieces = pieces.reshape(*panels.shape[:3], -1, self.width)
            for which, first, width in _panel_runs(self.columns, self.width):
                source = blocks[:, first : first + width * (which.stop - which.start), :, start:stop].view(kind)
                source = source.reshape(len(blocks), -1, width, *source.shape[2:])
                yield np.moveaxis(source, 2, -1), pieces[:, which, ..., :width]
            start = stop


def interleaved_pieces(format: BlockFormat) -> list[tuple[int, int]]:
    """For each byte of a block, the first byte and the size of the piece that it moves in."""
    pieces = [(byte, 1) for byte in range(format.nbytes)]
    floats = [(x.start, x.whole_bytes) for x in (format.scale, format.offset) if x and x.whole_bytes]
    for start, size in [(start, 4) for each in format.quant_bytes for start in each[::4]] + floats:
        pieces[start : start + size] = [(start, size)] * size
    return pieces


PACKINGS: dict[str, type[Packing]] = {
    kind.__name__: kind
    for kind in (Panels, PairedPanels, BytePanels, ColumnSums, SafeWords, GroupsInside, WinogradPanels, Interleaved)
}
