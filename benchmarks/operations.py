"""Single operations on seeded random data, each with its answer by NumPy in f64."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.case import ONNX_ENGINES, Arrays, Case, Variant, random

if TYPE_CHECKING:
    from foldwise import Tensor


@dataclass(frozen=True)
class Operation(Case):
    """An operation between the input "x" and constant weights."""

    @property
    @abstractmethod
    def input_shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def weights(self) -> np.ndarray: ...

    def inputs(self) -> Arrays:
        return {"x": random(*self.input_shape)}

    def operands_in_f64(self) -> tuple[np.ndarray, np.ndarray]:
        return self.weights().astype(np.float64), self.inputs()["x"].astype(np.float64)

    def builder_operands(self) -> tuple["Tensor", "Tensor"]:
        from foldwise.frontends import ggml

        return ggml.constant(self.weights()), ggml.input("x", ne=self.input_shape[::-1])

    def onnx_of(self, op_type: str, weights: np.ndarray, **attributes: Any) -> bytes:
        from benchmarks import onnx_forms

        node = onnx_forms.make_node(op_type, ["x", "weights"], ["y"], **attributes)
        return onnx_forms.model([node], self.inputs(), {"weights": weights})


@dataclass(frozen=True)
class Windowed(Operation):
    input_channels: int
    output_channels: int
    kernel: int
    image: tuple[int, ...]
    stride: int = 1

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (1, self.input_channels, *self.image)

    @property
    def taps(self) -> tuple[int, ...]:
        return (self.kernel,) * len(self.image)

    def places(self, tap: tuple[int, ...], counts: tuple[int, ...]) -> tuple[slice, ...]:
        """Where one tap falls in `[channels, *image]`, over all the windows."""
        starts = zip(tap, counts, strict=True)
        return (slice(None), *(slice(start, start + count * self.stride, self.stride) for start, count in starts))


@dataclass(frozen=True)
class Conv(Windowed):
    """In two or three dimensions, padded by half the kernel."""

    depthwise: bool = False

    @property
    def geometry(self) -> tuple[int, ...]:
        """Strides, paddings and dilations, as ggml takes them."""
        return tuple(value for value in (self.stride, self.kernel // 2, 1) for _ in self.image)

    def weights(self) -> np.ndarray:
        return random(self.output_channels, 1 if self.depthwise else self.input_channels, *self.taps)

    def source(self) -> "Tensor":
        from foldwise.frontends import ggml

        if len(self.image) == 3:
            return ggml.conv_3d(*self.builder_operands(), self.input_channels, *self.geometry)
        convolve = ggml.conv_2d_dw if self.depthwise else ggml.conv_2d
        return convolve(*self.builder_operands(), *self.geometry)

    def expected(self) -> list[np.ndarray]:
        weights, [x] = self.operands_in_f64()
        padded = np.pad(x, [(0, 0), *[(self.kernel // 2,) * 2] * len(self.image)])
        counts = tuple((length - self.kernel) // self.stride + 1 for length in padded.shape[1:])
        y = np.zeros((self.output_channels, np.prod(counts)))
        for tap in np.ndindex(self.taps):
            seen = padded[self.places(tap, counts)].reshape(self.input_channels, -1)
            matrix = np.ascontiguousarray(weights[..., *tap])
            y += matrix * seen if self.depthwise else matrix @ seen
        return [y.reshape(1, -1, *counts)]

    def onnx(self) -> bytes:
        axes, groups = len(self.image), self.input_channels if self.depthwise else 1
        strides, pads = [self.stride] * axes, [self.kernel // 2] * 2 * axes
        return self.onnx_of("Conv", self.weights(), strides=strides, pads=pads, group=groups)

    def ggml_variants(self, threads: int) -> dict[str, Variant]:
        from benchmarks import ggml_forms

        form = ggml_forms.conv_3d if len(self.image) == 3 else ggml_forms.conv_2d
        if self.depthwise:
            form = ggml_forms.depthwise_conv_2d
        return form(self.weights(), self.inputs()["x"], self.geometry, threads)


@dataclass(frozen=True)
class TransposedConv(Windowed):
    """In two dimensions, with no padding."""

    def weights(self) -> np.ndarray:
        return random(self.input_channels, self.output_channels, *self.taps)

    def source(self) -> "Tensor":
        from foldwise.frontends import ggml

        return ggml.conv_transpose_2d_p0(*self.builder_operands(), self.stride)

    def expected(self) -> list[np.ndarray]:
        weights, [x] = self.operands_in_f64()
        y = np.zeros((self.output_channels, *((length - 1) * self.stride + self.kernel for length in self.image)))
        for tap in np.ndindex(self.taps):
            y[self.places(tap, self.image)] += np.tensordot(weights[..., *tap], x, (0, 0))
        return [y[np.newaxis]]

    def onnx(self) -> bytes:
        return self.onnx_of("ConvTranspose", self.weights(), strides=[self.stride] * 2)

    def ggml_variants(self, threads: int) -> dict[str, Variant]:
        from benchmarks import ggml_forms

        return ggml_forms.conv_transpose_2d(self.weights(), self.inputs()["x"], self.stride, threads)


@dataclass(frozen=True)
class Matmul(Operation):
    rows: int
    depth: int
    columns: int

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.rows, self.depth)

    def weights(self) -> np.ndarray:
        return random(self.columns, self.depth)

    def source(self) -> "Tensor":
        from foldwise.frontends import ggml

        return ggml.mul_mat(*self.builder_operands())

    def expected(self) -> list[np.ndarray]:
        weights, x = self.operands_in_f64()
        return [x @ weights.T]

    def onnx(self) -> bytes:
        return self.onnx_of("MatMul", self.weights().T)

    def ggml_variants(self, threads: int) -> dict[str, Variant]:
        from benchmarks import ggml_forms

        return ggml_forms.mul_mat(self.weights(), self.inputs()["x"], threads)


@dataclass(frozen=True)
class Trivial(Operation):
    """A sum of four numbers with four others, whose time is all the cost of a call."""

    engines = ONNX_ENGINES

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (4,)

    def weights(self) -> np.ndarray:
        return np.arange(4, dtype=np.float32)

    def source(self) -> "Tensor":
        from foldwise.frontends import ggml

        return ggml.add(*self.builder_operands())

    def expected(self) -> list[np.ndarray]:
        return [np.add(*self.operands_in_f64())]

    def onnx(self) -> bytes:
        return self.onnx_of("Add", self.weights())
