"""16-bit floats are for storage: a function of several ops rounds to them once, at its end."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

from foldwise.compiler.ir import Node
from foldwise.compiler.ops import cast

P = ParamSpec("P")


def widen(x: Node) -> Node:
    return cast(x, x.dtype.arithmetic)


def in_f32(function: Callable[Concatenate[Node, P], Node]) -> Callable[Concatenate[Node, P], Node]:
    """Widen the first argument, and give the result the type that this argument had."""

    @wraps(function)
    def widened(x: Node, /, *args: P.args, **kwargs: P.kwargs) -> Node:
        return cast(function(widen(x), *args, **kwargs), x.dtype)

    return widened
