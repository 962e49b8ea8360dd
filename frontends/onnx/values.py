"""What a name in an ONNX graph can stand for, besides a tensor. These exist only during the import."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from foldwise.compiler import ops
from foldwise.compiler.errors import UnsupportedError
from foldwise.compiler.ir import DType, Node


@dataclass(frozen=True)
class TensorList:
    """A sequence whose length is a number."""

    items: tuple[Node, ...]


@dataclass(frozen=True)
class JoinedList:
    """A sequence of any length, whose items differ in one size at most."""

    rows: Node
    axis: int = 0
    lengths: Node | None = None
    """Of each item along `axis`, which is the first of `rows`. With none, each row is an item."""

    @staticmethod
    def of(items: Sequence[Node], varying: Collection[int] | None = None) -> "JoinedList":
        """By default the axes that are `varying` are those on which these items differ."""
        if varying is None:
            by_axis = enumerate(zip(*(item.shape for item in items), strict=False))
            varying = [axis for axis, sizes in by_axis if len(set(sizes)) > 1]
        if len(varying) > 1 or len({item.rank for item in items}) != 1:
            raise UnsupportedError(
                "a sequence that data indexes or extends needs items that differ on one axis at most"
            )
        if not varying:
            return JoinedList(ops.stack(items, 0))
        (axis,) = varying
        lengths = ops.stack([ops.scalar(item.shape[axis], DType.i64) for item in items], 0)
        return JoinedList(ops.concat([ops.move_axis(item, axis, 0) for item in items], 0), axis, lengths)

    @property
    def count(self) -> int:
        return (self.lengths or self.rows).shape[0]


@dataclass(frozen=True)
class Appended:
    """A sequence in a loop's body, of which only the items that this round has appended are known."""

    origin: str
    items: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Absent:
    """An optional with no element. One that has an element is that element."""


AnyList: TypeAlias = TensorList | JoinedList | Appended
Value: TypeAlias = Node | AnyList | Absent
