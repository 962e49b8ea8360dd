"""Compiling an ONNX file again. The cache has its whole program, so nothing is imported and no pass runs.

The key is the file's content. An entry refers to large weights by their places in the file, and holds all the rest.
"""

import io
import pickle
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from foldwise.compiler import forks
from foldwise.compiler.artifacts import Artifact
from foldwise.compiler.cache import cached, digest
from foldwise.compiler.ir import Array, Derived, FileRange, Graph, Template
from foldwise.compiler.ir.binding import Dims
from foldwise.compiler.ir.script import Routine, Script, parts_of, with_parts
from foldwise.compiler.ir.template import Probe
from foldwise.compiler.kernels.executable import Linked
from foldwise.compiler.kernels.weights import WeightStore
from foldwise.compiler.open_file import OpenFile
from foldwise.compiler.runtime.model import Model
from foldwise.driver.models import executor_of, model_of
from foldwise.schedules.backend import Backend

_MOST_BYTES = 8 * 2**20  # of a skeleton and of weights that the import has computed, which an entry would have to hold

_Skeleton = tuple[bytes, dict[bytes, tuple[int, int]]]
"""As a plain tuple, whose unpickling does not import the frontend."""


class _Entry(NamedTuple):
    executable: Linked
    skeleton: _Skeleton
    """A later import reads this, and so needs no more of the file than it does after a fresh compile."""
    template_names: tuple[tuple[str, ...], tuple[str, ...]] | None
    """Those of the inputs and outputs, if a call may need another graph."""


def compile_onnx(path: Path, dims: Dims | None, backend: Backend) -> Model:
    file, store, compiled = OpenFile(path), WeightStore(), list[Model]()
    dims = dict(dims or {})  # the import may come after the caller has changed them

    def compile() -> bytes:
        source, is_one_file = _import(file, dims)
        compiled.append(model := model_of(source, backend, store))
        executable = model.general and model.general.artifact and model.general.artifact.executable
        return _pickled(executable, source, file) if executable and is_one_file else b""

    key = digest(file.digest(), path.name, dims, str(backend), backend.choices, version("onnx"))
    stored = cached(key, compile, mode_of=path)
    if compiled or not stored:
        return compiled.pop() if compiled else model_of(_import(file, dims)[0], backend, store)
    entry: _Entry = _Unpickler(stored, file).load()
    later = _Unread(partial(_import, file, dims, entry.skeleton), *entry.template_names or ((), ()))
    executable = with_parts(entry.executable, lambda part: part.with_weights(part.recipes, store))
    general = executor_of(Artifact(backend.settings, later.graph, executable), backend, store)
    return model_of(later if entry.template_names else general, backend, store, general)


def _import(file: OpenFile, dims: Dims, skeleton: _Skeleton | None = None) -> tuple[Routine | Template, bool]:
    from foldwise.frontends import onnx  # slow to import
    from foldwise.frontends.onnx.skeleton import Skeleton

    return onnx.load_file(file, dims, skeleton and Skeleton(*skeleton))


def _pickled(executable: Linked, source: Routine | Template, file: OpenFile) -> bytes:
    """Its entry, or nothing if that would be too large."""
    from foldwise.frontends.onnx.skeleton import skeleton_of

    content, cuts = skeleton_of(file)
    if len(content) + _owned_bytes(executable) > _MOST_BYTES:
        return b""
    file.digest()  # it fails unless what was compiled is what the key stands for
    names = (source.input_names, source.output_names) if isinstance(source, Template) else None
    bare = with_parts(executable, lambda part: replace(part, weights=()))
    _Pickler(stream := io.BytesIO()).dump(_Entry(bare, (content, cuts), names))
    return stream.getvalue()


class _Unread(Template):
    """The model is imported only when a call or a save needs more than the one program."""

    def __init__(
        self, read: Callable[[], tuple[Any, bool]], input_names: tuple[str, ...], output_names: tuple[str, ...]
    ) -> None:
        self._read, self.input_names, self.output_names = read, input_names, output_names
        self._lock = threading.Lock()  # taken only where forks wait
        self._imported: Any = None

    @property
    def open_graph(self) -> Routine:
        return self.graph()

    def key(self, arrays: Mapping[str, Array]) -> Hashable:
        return self._template.key(arrays)

    def instantiate(self, arrays: Mapping[str, Array], probe: Probe) -> Routine:
        return self._template.instantiate(arrays, probe)

    def graph(self) -> Routine:
        return source if isinstance(source := self._source(), Graph | Script) else self._template.graph()

    def with_inputs(self, names: Collection[str]) -> Template | None:
        return self._template.with_inputs(names)

    @property
    def _template(self) -> Template:
        template: Template = self._source()
        return template

    def _source(self) -> Any:
        """After the import it never waits, as a call whose code exists must not."""
        if self._imported is None:
            with forks.delayed(), self._lock:
                if self._imported is None:
                    self._imported, _ = self._read()
        return self._imported


def _owned_bytes(executable: Linked) -> int:
    pending, total = [recipe.values for part in parts_of(executable) for recipe in part.recipes], 0
    while pending:
        if isinstance(values := pending.pop(), Derived):
            pending += values.operands
        elif not isinstance(values, FileRange):
            total += values.type.nbytes
    return total


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> object:
        return (value.offset, value.type) if isinstance(value, FileRange) else None

    def reducer_override(self, value: object) -> Any:
        return (Derived, (value.op, value.operands)) if isinstance(value, Derived) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, stored: bytes, file: OpenFile) -> None:
        super().__init__(io.BytesIO(stored))
        self._range = cache(lambda offset, type: FileRange(file, offset, type))

    def persistent_load(self, place: Any) -> FileRange:
        return self._range(*place)
