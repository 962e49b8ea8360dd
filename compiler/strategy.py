"""The choices that span kernels. None changes a result by more than rounding, so tuning may record them."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Literal, get_args

from foldwise.compiler.cache import digest
from foldwise.compiler.ir import Graph

KEY_PREFIX = "model "


@dataclass(frozen=True)
class Strategy:
    attention: Literal["fused", "apart"] = "fused"
    epilogues: Literal["longest", "cheap"] = "longest"
    """A cheap one ends before an exponential or the like."""
    layouts: Literal["inherited", "row-major"] = "inherited"
    bands: Literal["for memory", "for cache"] = "for memory"

    @staticmethod
    def of(knobs: Mapping[str, str]) -> "Strategy":
        """An option that no longer exists gives the default."""
        known = {
            each.name: knobs[each.name] for each in fields(Strategy) if knobs.get(each.name) in get_args(each.type)
        }
        return Strategy(**known)  # type: ignore[arg-type]

    @property
    def knobs(self) -> dict[str, str]:
        """Those that are not at their defaults."""
        return dict(asdict(self).items() - asdict(Strategy()).items())

    def alternatives(self) -> Iterator[dict[str, str]]:
        """Each change of one choice."""
        for each in fields(self):
            yield from ({each.name: option} for option in get_args(each.type) if option != getattr(self, each.name))

    def changed(self, knobs: Mapping[str, str]) -> "Strategy":
        return replace(self, **knobs)  # type: ignore[arg-type]


def model_key(graph: Graph) -> str:
    """Of its structure, whatever its weights are."""
    numbers = {node: number for number, node in enumerate(graph)}
    return KEY_PREFIX + digest([(node.op, node.type, [numbers[x] for x in node.operands]) for node in graph])
