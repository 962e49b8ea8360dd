"""A benchmark of one ONNX node, and the operands that it can be given."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, helper, numpy_helper

from benchmarks.case import F32_TOLERANCE, Arrays, Case

OPSET = 21

Rng = np.random.Generator


@dataclass(frozen=True)
class Operand:
    """Its values are made only when its case is run."""

    make: Callable[[Rng], np.ndarray]
    is_constant: bool = False

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Operand":
        return replace(self, make=lambda rng: function(self.make(rng)))

    def astype(self, dtype: str) -> "Operand":
        return self.map(lambda array: array.astype(dtype))

    def constant(self) -> "Operand":
        return replace(self, is_constant=True)


Plain = int | float | Sequence[int] | Sequence[float] | np.generic
"""A constant operand. Python's numbers become int64 and float32."""


def normal(*shape: int) -> Operand:
    return Operand(lambda rng: rng.standard_normal(shape, np.float32))


def uniform(low: float, high: float, *shape: int) -> Operand:
    return Operand(lambda rng: low + (high - low) * rng.random(shape, np.float32))


def integers(stop: int, *shape: int, dtype: str = "int64") -> Operand:
    return Operand(lambda rng: rng.integers(stop, size=shape, dtype=dtype))


def distinct(stop: int, *shape: int) -> Operand:
    """Indices of which none repeats, since ONNX does not say which of two writes to one place wins."""
    return Operand(lambda rng: rng.permutation(stop)[: math.prod(shape)].reshape(shape))


def mask(share: float, *shape: int) -> Operand:
    return Operand(lambda rng: rng.random(shape, np.float32) < share)


def weight(*shape: int) -> Operand:
    return normal(*shape).map(lambda array: 0.05 * array).constant()


def byte_weight(*shape: int) -> Operand:
    """Of seven bits, since with eight ONNX Runtime's sums saturate on AVX2."""
    return integers(128, *shape, dtype="int8").map(lambda array: array - 64).constant()


def boxes(side: int, *shape: int) -> Operand:
    """Two corners each, in a square image."""

    def make(rng: Rng) -> np.ndarray:
        corners, sizes = rng.uniform(0, 0.7 * side, (*shape, 2)), rng.uniform(0.05 * side, 0.3 * side, (*shape, 2))
        return np.concatenate([corners, corners + sizes], axis=-1, dtype=np.float32)

    return Operand(make)


@dataclass(frozen=True)
class OpCase(Case):
    op_type: str
    operands: tuple[Operand | Plain | None, ...]
    attributes: Mapping[str, Any]
    outputs: int = 1
    opset: int = OPSET
    tolerance: float | None = None
    """An NMSE. Without one, integers must be equal, and floats within f32's."""
    then: NodeProto | None = None
    """Reads `y0`, if that is a sequence, which a model cannot give."""
    spelt_out: str | None = None
    """What ONNX Runtime gets if the op is too new for it: nodes between semicolons, which read `x0`, `x1` and so on."""

    @property
    def is_random(self) -> bool:
        return self.op_type.startswith("Random")

    def tolerance_for(self, output: np.ndarray) -> float:
        return self.tolerance or (F32_TOLERANCE if output.dtype.kind == "f" else 0)

    def nodes(self) -> list[NodeProto]:
        inputs = ["" if each is None else f"x{place}" for place, each in enumerate(self.operands)]
        node = helper.make_node(self.op_type, inputs, [f"y{place}" for place in range(self.outputs)], **self.attributes)
        return [node, self.then] if self.then else [node]

    def inputs(self) -> Arrays:
        return dict(self._arrays(are_constant=False))

    def source(self) -> ModelProto:
        return self._model(self.nodes(), self.opset)

    def onnx(self) -> bytes:
        if not self.spelt_out:
            return self.source().SerializeToString()
        nodes = [onnx.parser.parse_node(line) for line in self.spelt_out.split(";")]
        return self._model(nodes, OPSET).SerializeToString()

    def _arrays(self, *, are_constant: bool) -> Iterator[tuple[str, np.ndarray]]:
        for place, operand in enumerate(self.operands):
            if isinstance(operand, Operand):
                if operand.is_constant == are_constant:
                    yield f"x{place}", operand.make(np.random.default_rng(place))
            elif operand is not None and are_constant:
                array = np.asarray(operand)
                yield f"x{place}", array.astype(np.float32) if array.dtype == np.float64 else array

    def _model(self, nodes: Sequence[NodeProto], opset: int) -> ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.inputs().items()
        ]
        outputs = map(helper.make_empty_tensor_value_info, nodes[-1].output)
        weights = [numpy_helper.from_array(array, name) for name, array in self._arrays(are_constant=True)]
        graph = helper.make_graph(nodes, self.op_type, inputs, list(outputs), weights)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def case(op_type: str, use: str, *operands: Operand | Plain | None, **keywords: Any) -> OpCase:
    """A keyword is a field of `OpCase`, or else an attribute of the node."""
    fields = {name: keywords.pop(name) for name in OpCase.__dataclass_fields__ if name in keywords}
    return OpCase(f"{op_type} {use}".strip(), op_type, operands, keywords, **fields)
