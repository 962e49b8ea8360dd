"""Where a model's tensors have their data. What is large stays in its file until it is packed."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo

from foldwise.compiler.errors import FormatError
from foldwise.compiler.ir import DType, FileRange, Owned, TensorType, Values
from foldwise.compiler.open_file import OpenFile
from foldwise.frontends.onnx.skeleton import MARK_BYTES, MOST_KEPT_BYTES

_MOST_OPEN_FILES = 64  # some exporters write a file for each tensor, and a process has few descriptors


class TensorData:
    def __init__(
        self, path: Path | None, file: OpenFile | None = None, cuts: Mapping[bytes, tuple[int, int]] | None = None
    ) -> None:
        """`path` is the model's, and `cuts` are those of the skeleton of `file`."""
        self._file, self._cuts = file, cuts or {}
        # A hub's cache links both a model and its data into one other folder.
        self._folders = [_real(path.parent)] if path else []
        self._folders += [_real(path).parent] if path and file else []  # a pipe has none
        self._data_files: dict[str, OpenFile] = {}
        self._external: dict[tuple[str, int, TensorType], Values] = {}

    @property
    def has_external(self) -> bool:
        return bool(self._external)

    def values_of(self, tensor: TensorProto, dtype: DType) -> Values:
        try:
            if min(tensor.dims, default=0) < 0 or tensor.HasField("segment"):
                raise ValueError(f"a whole tensor is needed, but this is a segment or has the sizes {tensor.dims}")
            type = TensorType(dtype, tuple(tensor.dims))
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._in_data_file(tensor, type)
            if self._file and (cut := self._cuts.get(_mark_of(tensor))):
                return _range(self._file, *cut, type)
            return Owned(onnx.numpy_helper.to_array(tensor))
        except (OSError, ValueError, TypeError, OverflowError, onnx.checker.ValidationError) as error:
            raise FormatError(f"cannot read the data of tensor {tensor.name!r}: {error}") from None

    def _in_data_file(self, tensor: TensorProto, type: TensorType) -> Values:
        info = ExternalDataInfo(tensor)  # type: ignore[no-untyped-call, unused-ignore]
        location, offset = str(info.location), info.offset or 0
        if (key := (location, offset, type)) not in self._external:
            file = self._data_files.get(location) or self._open(tensor, location)
            values = _range(file, offset, info.length or type.nbytes, type)  # ONNX Runtime takes 0 for no length
            if type.nbytes > MOST_KEPT_BYTES and len(self._data_files) < _MOST_OPEN_FILES:
                self._data_files[location] = file
            self._external[key] = values if location in self._data_files else Owned(values.read())
        return self._external[key]

    def _open(self, tensor: TensorProto, location: str) -> OpenFile:
        kept = f"tensor {tensor.name!r} keeps its data in {location!r}"
        if not self._folders:
            raise FormatError(f"{kept}, but a ModelProto has no folder to find that in", hint="pass the model's path")
        folder = self._folders[0]
        leads_out = "\0" in location or os.path.isabs(location) or os.pardir in Path(os.path.normpath(location)).parts
        if leads_out or not any(map((path := _real(folder / location)).is_relative_to, self._folders)):
            raise FormatError(
                f"{kept}, which is outside the model's folder",
                hint="copy the data file itself, not a link to it, into the model's folder",
            )
        if not os.path.isfile(path):
            raise FormatError(
                f"{kept}, but {folder} has no such file", hint="keep the model and its data files together"
            )
        return OpenFile(path)


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, it takes a link to itself for a missing file."""
    return Path(os.path.realpath(path))


def _mark_of(tensor: TensorProto) -> bytes:
    """The bytes that `onnx` would take for the tensor's data, if they could be a mark."""
    if tensor.HasField("raw_data"):
        return bytes(tensor.raw_data)
    may_be_mark = tensor.data_type == TensorProto.FLOAT and len(tensor.float_data) * 4 == MARK_BYTES
    return np.array(tensor.float_data, "<f4").tobytes() if may_be_mark else b""


def _range(file: OpenFile, offset: int, size: int, type: TensorType) -> Values:
    if size != type.nbytes:
        raise ValueError(f"{type} needs {type.nbytes} bytes, but it has {size}")
    if offset + size > file.size:
        raise ValueError(f"it needs bytes {offset} to {offset + size}, but {file.path.name} has only {file.size}")
    return FileRange(file, offset, type)
