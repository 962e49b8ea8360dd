"""The `fuse-attention` pass: matmul, scale, soft cap, biases, masks, softmax and matmul become one `attention`."""

import math
from dataclasses import dataclass, replace

from foldwise.compiler import ops
from foldwise.compiler.ir import DType, Graph, Node
from foldwise.compiler.ir.index import Index, Loop, flat
from foldwise.compiler.nn.normalization import Softmax
from foldwise.compiler.ops import Attention, Map, Matmul, Reduce, Reshape
from foldwise.compiler.passes.rewrite import replace_matches, without_reshapes
from foldwise.compiler.passes.simplify import simplify
from foldwise.compiler.passes.views import VIEW_RULES, trace

_SCORE_OPERANDS = {"add": (0, 1), "sub": (0,), "mul": (0, 1), "div": (0,), "tanh": (0,), "select": (1, 2)}


def fuse_attention(graph: Graph, *, exact: bool = False) -> Graph:
    """Unless `exact`, the one bias of a softmax that expects masked rows is a mask: no hidden key is then read."""
    if (expanded := replace_matches(graph, _expand_f64, VIEW_RULES)) is not graph:
        graph = simplify(expanded)
    return replace_matches(graph, lambda node: match_attention(graph, node, exact), VIEW_RULES)


def _expand_f64(node: Node) -> Node | None:
    """No schedule takes it whole."""
    return node.op.decompose(node) if isinstance(node.op, Attention) and node.dtype is DType.f64 else None


def match_attention(graph: Graph, node: Node, exact: bool) -> Node | None:
    """`fold-dims` leaves every matmul with one batch axis, which is what `Attention` takes."""
    if not isinstance(node.op, Matmul) or node.dtype is not DType.f32 or node.rank != 3:
        return None
    weights, values = node.operands
    rows = _Rows(weights)
    softmax = rows.match_softmax(weights)
    if softmax is None or graph.is_shared(without_reshapes(weights)):
        return None
    scores, zero_rows = softmax
    terms = _match_scores(graph, scores)
    if terms is None:
        return None
    product, biases = terms.product, terms.biases
    if product.shape != weights.shape or product.dtype is not DType.f32:
        return None
    masks = not exact and zero_rows == "masked" and len(biases) == 1 and not terms.fills
    queries, keys = product.operands
    keys, scale = (keys, 1.0) if exact else _unscaled(keys)
    op = Attention(terms.scale * scale, zero_rows, masks, terms.softcap, fills=terms.fills)
    return op(queries, keys, values, *(ops.reshape(bias, product.shape) for bias in biases))


def _unscaled(keys: Node) -> tuple[Node, float]:
    """Exporters give the keys half of the scale, which would copy all of a cache at each step."""
    if isinstance(keys.op, ops.Shuffle | ops.Broadcast):
        inner, scale = _unscaled(keys.operands[0])
        return (keys if scale == 1 else keys.op(inner)), scale
    if (
        keys.op == Map("mul")
        and keys.dtype is DType.f32
        and 1e-3 < (scale := ops.uniform_value(keys.operands[1]) or 0) < 1
    ):
        return keys.operands[0], scale
    return keys, 1.0


@dataclass(frozen=True)
class _Scores:
    """A product, and what `Attention` does to it."""

    product: Node
    scale: float = 1.0
    softcap: float = 0.0
    biases: tuple[Node, ...] = ()
    fills: tuple[int, ...] = ()

    def times(self, factor: float) -> "_Scores":
        biases = tuple(_computed_once("mul", bias, factor) for bias in self.biases)
        return replace(self, scale=self.scale * factor, softcap=self.softcap * factor, biases=biases)

    def plus(self, bias: Node) -> "_Scores":
        return replace(self, biases=(*self.biases, bias))

    def filled(self, fill: Node) -> "_Scores":
        return replace(self.plus(fill), fills=(*self.fills, len(self.biases)))


def _match_scores(graph: Graph, scores: Node, most_steps: int = 8) -> _Scores | None:
    node = without_reshapes(scores)
    if isinstance(node.op, Matmul):
        return _Scores(node)
    if not isinstance(node.op, Map) or node.op.function not in _SCORE_OPERANDS or not most_steps:
        return None
    for place in _SCORE_OPERANDS[node.op.function]:
        inner, others = node.operands[place], node.operands[:place] + node.operands[place + 1 :]
        terms = None if _is_shared(graph, inner) else _match_scores(graph, inner, most_steps - 1)
        if terms and (terms := _after(terms, node.op.function, place, *others)):
            return terms
    return None


def _after(terms: _Scores, function: str, place: int, *others: Node) -> _Scores | None:
    """`function`, with the scores as its operand at that `place`."""
    value = ops.uniform_value(others[-1]) if others else None
    match function:
        case "add":
            return terms if value == 0 else terms.plus(*others)  # ggml's scale always has a bias
        case "sub":
            return terms.plus(_computed_once("mul", others[0], -1.0))
        case "mul" | "div" if value and math.isfinite(value):
            return terms.times(value if function == "mul" else 1 / value)
        case "tanh" if not terms.biases and not terms.softcap:
            return replace(terms, softcap=1.0)
        case "select" if value is not None and not math.isnan(value):
            options = (math.nan, value) if place == 1 else (value, math.nan)
            return terms.filled(_computed_once("select", others[0], *options))
    return None


def _computed_once(function: str, x: Node, *numbers: float) -> Node:
    """`function` of `x` and the numbers, before any broadcast that `x` has been through."""
    if isinstance(x.op, Reshape | ops.Broadcast | ops.Transpose):
        return x.op(_computed_once(function, x.operands[0], *numbers))
    return ops.apply(function, x, *(ops.constant(number, DType.f32) for number in numbers))


def _is_shared(graph: Graph, node: Node) -> bool:
    return graph.is_shared(node) or (isinstance(node.op, Reshape) and _is_shared(graph, node.operands[0]))


class _Rows:
    """Matches ops along the last axis of a matrix, whatever shapes `fold-dims` has left its nodes in."""

    def __init__(self, matrix: Node) -> None:
        self.length = matrix.shape[-1]
        self.row, self.column = Loop("row", matrix.size // self.length), Loop("column", self.length)

    def match_softmax(self, weights: Node) -> tuple[Node, str] | None:
        """The scores, and `Attention.zero_rows`."""
        match _parts(weights):
            case "select", [condition, zero, inner] if ops.uniform_value(zero) == 0:
                if (plain := self.match_softmax(inner)) and plain[1] == "none":
                    if _parts(condition) == ("isnan", [inner]):
                        return plain[0], "nan"
                    if self._is_fully_masked(condition, plain[0]):
                        return plain[0], "masked"
            case "softmax", [scores] if isinstance(op := (whole := without_reshapes(weights)).op, Softmax):
                if whole.shape[op.axis] == math.prod(whole.shape[op.axis :]) == self.length:
                    return scores, "masked" if op.zero_masked_rows else "none"
            case "div", [powers, total] if self._reduced(total, "add") is powers:
                function, operands = _parts(powers)
                match _parts(operands[0]) if function == "exp" else None:
                    case "sub", [scores, peak] if self._reduced(peak, "max") is scores:
                        return scores, "none"
        return None

    def _is_fully_masked(self, condition: Node, scores: Node) -> bool:
        test, position = trace(condition, flat([self.row, self.column]))
        match _parts(test):
            case "eq", [peak, lowest] if ops.uniform_value(lowest) == -math.inf:
                return self._reduced(peak, "max", position) is scores
        return False

    def _reduced(self, node: Node, function: str, position: Index | None = None) -> Node | None:
        """The matrix of which `node` shows, all along each row, the reduction of that row."""
        reduction, position = trace(node, position or flat([self.row, self.column]))
        match reduction:
            case Node(Reduce(found, axes), [x]) if found == function and position == self.row.index:
                lengths = math.prod(x.shape[axes[0] :]), x.size // reduction.size
                if lengths == (self.length, self.length) and reduction.size == self.row.extent:
                    return without_reshapes(x)
        return None


def _parts(node: Node) -> tuple[str, list[Node]]:
    node = without_reshapes(node)
    return node.op.mnemonic, [without_reshapes(operand) for operand in node.operands]
