"""A square matmul and its gradients. As in training, every operand is an input, so none can be packed beforehand."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from benchmarks.case import ONNX_ENGINES, Arrays, Case, random

if TYPE_CHECKING:
    from foldwise import Tensor


@dataclass(frozen=True)
class SquareInputs(Case):
    size: int

    engines = ONNX_ENGINES
    input_names: ClassVar[tuple[str, ...]]

    def inputs(self) -> Arrays:
        return dict(zip(self.input_names, random(len(self.input_names), self.size, self.size), strict=True))

    def operands_in_f64(self) -> list[np.ndarray]:
        return [array.astype(np.float64) for array in self.inputs().values()]

    def builder_operands(self) -> list["Tensor"]:
        from foldwise.frontends import nd4j

        return [nd4j.input(name, (self.size, self.size), "float32") for name in self.input_names]


class MatmulForward(SquareInputs):
    input_names = ("x", "y")

    def source(self) -> "Tensor":
        from foldwise.frontends import nd4j

        return nd4j.matmul(*self.builder_operands())

    def expected(self) -> list[np.ndarray]:
        x, y = self.operands_in_f64()
        return [x @ y]

    def onnx(self) -> bytes:
        from benchmarks import onnx_forms

        return onnx_forms.model([onnx_forms.make_node("MatMul", ["x", "y"], ["z"])], self.inputs(), {})


class MatmulGradients(SquareInputs):
    input_names = ("x", "y", "eps")

    def baseline(self) -> Case:
        return MatmulForward(f"matmul_{self.size}", self.size)

    def source(self) -> tuple["Tensor", "Tensor"]:
        from foldwise.frontends import nd4j

        return nd4j.matmul_bp(*self.builder_operands())

    def expected(self) -> list[np.ndarray]:
        x, y, eps = self.operands_in_f64()
        return [eps @ y.T, x.T @ eps]

    def onnx(self) -> bytes:
        from benchmarks import onnx_forms

        nodes = [
            onnx_forms.make_node("Gemm", ["eps", "y"], ["dx"], transB=1),
            onnx_forms.make_node("Gemm", ["x", "eps"], ["dy"], transA=1),
        ]
        return onnx_forms.model(nodes, self.inputs(), {})
