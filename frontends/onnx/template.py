"""What a model leaves open: its dimensions, and the values that decide a shape."""

import threading
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from onnx import NodeProto, ValueInfoProto

from foldwise.compiler.errors import ArgumentError, Error, FormatError, ShapeError, UnsupportedError
from foldwise.compiler.ir import Array, DType, Shape, Template, TensorType
from foldwise.compiler.ir.binding import Dims, values_of
from foldwise.compiler.ir.lessons import learn
from foldwise.compiler.ir.script import Routine
from foldwise.compiler.ir.signature import RANDOM_KEYS
from foldwise.compiler.ir.sizes import USUAL_HINT, Symbol, is_open, limits
from foldwise.compiler.ir.template import Probe
from foldwise.compiler.location import located
from foldwise.frontends.onnx.deciding import EveryCall, NeedsCall, OneCall
from foldwise.frontends.onnx.importer import import_model
from foldwise.frontends.onnx.narrow_types import NARROW_TYPES
from foldwise.frontends.onnx.operators.randomness import RANDOM_OPS
from foldwise.frontends.onnx.reading import StoredModel, read_dtype
from foldwise.frontends.onnx.routines import Imported

_USUAL_BATCH, _USUAL_SIDE = 2, 256
_PLACEHOLDERS = ("", "?", "*", "-1", "none", "null", "n/a", "unk", "unknown", "dynamic")
"""What converters call any size that they do not know."""


@dataclass(frozen=True)
class _Declared:
    """An input's type as the file has it: each size is a number or a name, and even the rank may be left open."""

    dtype: DType
    shape: tuple[int | str, ...] | None


class OnnxTemplate(Template):
    def __init__(self, model: StoredModel, dims: Dims, replaced: Collection[str] = ()) -> None:
        """The inputs that are `replaced` have an initialiser, which is not used."""
        self._model, self._given_dims = model, dims
        self.optional_names = {each.name for each in model.graph.input if each.name in model.weights}
        with located(model.name):
            inputs = (each for each in model.graph.input if each.name in replaced or each.name not in model.weights)
            self._declared = {each.name: _declared(each, dims) for each in inputs}
            if _is_random([*model.graph.node, *(node for each in model.functions for node in each.node)]):
                self._declared[RANDOM_KEYS] = _Declared(DType.u64, (2,))
            for output in model.graph.output:
                _check_is_tensor(output, "output")
            names = [size for each in self._declared.values() for size in each.shape or () if isinstance(size, str)]
            symbols = [Symbol(name, usual=_usual(name, self._declared.values())) for name in dict.fromkeys(names)]
            given = values_of(dims, symbols)
        self._sizes = {symbol.name: given.get(symbol, symbol.size) for symbol in symbols}
        self._dims = {name: size for name, size in self._sizes.items() if not is_open(size)}
        self.input_names = tuple(self._declared)
        self.output_names = tuple(dict.fromkeys(str(each.name) for each in model.graph.output))
        self.unbound = [name for name in dict.fromkeys(names) if name not in self._dims]
        self.unbound += [f"the rank of {name}" for name, each in self._declared.items() if each.shape is None]

        self._lock = threading.Lock()
        self._deciding: list[str] = []  # the inputs whose values some import has read

    def key(self, arrays: Mapping[str, Array]) -> Hashable:
        shapes = tuple(arrays[name].shape for name in self.input_names)
        return shapes, tuple((name, arrays[name].dtype, arrays[name].tobytes()) for name in self._deciding)

    def instantiate(self, arrays: Mapping[str, Array], probe: Probe) -> Routine:
        """Only importing shows which inputs decide a shape. Axes with one name may differ, if the ops allow it."""
        decider, types = OneCall(arrays, probe), self._types(arrays, names_agree=False)
        with self._lock:
            try:
                routine = import_model(self._model, types, decider).routine()
            except ShapeError:
                self._types(arrays, names_agree=True)  # which is the likelier cause
                raise
            self._deciding = sorted(decider.read.union(self._deciding))
        return routine

    def graph(self) -> Routine:
        if not isinstance(self._opened, Error):
            return self._opened
        if not self.unbound or isinstance(self._opened, NeedsCall):
            raise self._opened
        raise ArgumentError(
            f"these dimensions have no size yet, and the model cannot be built without: {', '.join(self.unbound)}",
            hint=f"give sizes with dims={{name: size}}, or --dim name=size. With none: {self._opened}",
            location=self._model.name,
        )

    def with_inputs(self, names: Collection[str]) -> "OnnxTemplate | None":
        return OnnxTemplate(self._model, self._given_dims, names) if self.optional_names.issuperset(names) else None

    @property
    def open_graph(self) -> Routine | None:
        return None if isinstance(self._opened, Error) else self._opened

    @cached_property
    def _opened(self) -> Routine | Error:
        if any(each.shape is None for each in self._declared.values()):
            return ArgumentError("the rank of an input is not known")
        deciders: list[EveryCall] = []

        def build(sizes: dict[str, int]) -> Imported:
            deciders.append(EveryCall(sizes))
            return import_model(self._model, {n: _bound(x, sizes) for n, x in self._declared.items()}, deciders[-1])

        try:
            imported, margins = learn(build, self._sizes)
            with located(self._model.name):
                return imported.routine(margins)
        except Error as error:
            has_open_data = deciders[-1].has_enclosed or deciders[-1].sizes.keys() > self._sizes.keys()
            if not (self.unbound or has_open_data or isinstance(error, NeedsCall)):
                raise
            return error

    def _types(self, arrays: Mapping[str, Array], names_agree: bool) -> dict[str, TensorType]:
        dims, types = dict(self._dims), {}
        for name, declared in self._declared.items():
            shape = arrays[name].shape
            if declared.shape is not None:
                _match(name, shape, declared.shape, dims if names_agree else dict(self._dims), names_agree)
            for each, size in zip(declared.shape or (), shape, strict=False):
                least, most = limits(self._sizes[each]) if isinstance(each, str) else (size, size)
                if not least <= size <= most:
                    raise ShapeError(f"the size {each!r} must be from {least} to {most}, but is {size}")
            types[name] = TensorType(declared.dtype, shape)
        return types


def _match(name: str, shape: Shape, declared: tuple[int | str, ...], dims: dict[str, int], binds: bool) -> None:
    """Check an input's shape. If it `binds`, it adds to `dims` the names that it is the first to have."""
    needed = ", ".join(f"{size}={dims[size]}" if size in dims else str(size) for size in declared)
    look_up = dims.setdefault if binds else dims.get
    if len(shape) != len(declared) or any(
        size != (look_up(each, size) if isinstance(each, str) else each)
        for size, each in zip(shape, declared, strict=True)
    ):
        raise ShapeError(f"input {name!r} has shape {shape}, but the model needs ({needed})")


def _is_random(nodes: Iterable[NodeProto]) -> bool:
    return any(
        node.op_type in RANDOM_OPS or any(_is_random(each.g.node) for each in node.attribute if each.HasField("g"))
        for node in nodes
    )


def _bound(declared: _Declared, dims: Mapping[str, int]) -> TensorType:
    sizes = (dims[size] if isinstance(size, str) else size for size in declared.shape or ())
    return TensorType(declared.dtype, tuple(sizes))


def _declared(info: ValueInfoProto, dims: Dims) -> _Declared:
    """A name that the first axis shares with another says nothing of their sizes, unless the user gives it one."""
    _check_is_tensor(info, "input")
    tensor = info.type.tensor_type
    dtype = DType.u8 if tensor.elem_type in NARROW_TYPES else read_dtype(tensor.elem_type, f"input {info.name!r}")
    if not tensor.HasField("shape"):
        return _Declared(dtype, None)
    sizes: list[int | str] = []
    names = [str(dim.dim_param) for dim in tensor.shape.dim]
    for axis, (dim, name) in enumerate(zip(tensor.shape.dim, names, strict=True)):
        is_batch_too = len(names) > 2 and names[0] == name and name in names[1:]
        is_placeholder = is_batch_too or name.lower() in _PLACEHOLDERS
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            sizes.append(dim.dim_value)
        else:
            sizes.append(f"{info.name}.{axis}" if is_placeholder and name not in dims else name)
    return _Declared(dtype, tuple(sizes))


def _check_is_tensor(info: ValueInfoProto, role: str) -> None:
    if not isinstance(info.name, str):
        raise FormatError(f"the name of {role} {info.name!r} is not UTF-8")
    kind = info.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"{role} {info.name!r} is of {kind.replace('_', ' ')}; only tensors are supported")


def _usual(name: str, inputs: Iterable[_Declared]) -> int:
    """A guess from where the size stands: before another open one or three more axes it is a batch's."""
    shape = next(each.shape for each in inputs if each.shape and name in each.shape)
    if shape[0] == name and (len(shape) > 2 or any(isinstance(size, str) for size in shape[1:])):
        return _USUAL_BATCH
    is_image = len(shape) == 4 and sum(isinstance(size, str) for size in shape[1:]) >= 2
    return _USUAL_SIDE if is_image else USUAL_HINT
