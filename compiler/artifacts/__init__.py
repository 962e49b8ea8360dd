"""`.fw` files: a compiled model, with the graph that it came from. `docs/artifacts.md` defines the format."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from foldwise.compiler.artifacts import encoding
from foldwise.compiler.artifacts.container import Container, Section, write_container
from foldwise.compiler.artifacts.recipes import decode_recipes, encode_recipes
from foldwise.compiler.artifacts.soundness import check_executable
from foldwise.compiler.errors import FormatError
from foldwise.compiler.ir import Array, DType, Owned, Signature, TensorType, Values
from foldwise.compiler.ir.script import Routine, parts_of, with_parts
from foldwise.compiler.kernels.executable import Linked
from foldwise.compiler.kernels.weights import WeightStore
from foldwise.compiler.location import located
from foldwise.compiler.text.script import RoutinePrinter, parse_routine

_RUNTIME = {"abi": encoding.ABI, "system": sys.platform}


@dataclass(frozen=True)
class Settings:
    """What code was compiled for."""

    target: str
    """With its instruction set or architecture, as in "cpu:avx2"."""
    threads: int | None
    precision: str


@dataclass(frozen=True)
class Artifact:
    settings: Settings
    source: Callable[[], Routine]
    executable: Linked | None
    """The reference target has none."""

    def save(self, path: Path, state: Mapping[str, Array]) -> None:
        printer = RoutinePrinter(with_parts(self.source(), lambda graph: graph.starting_from({})))
        written = {name: Owned(array.copy()) for name, array in state.items() if array.reshape(-1).view("u1").any()}
        parts = list(parts_of(self.executable)) if self.executable else []
        recipes, others = encode_recipes([recipe for part in parts for recipe in part.recipes], printer.weights)
        code = list(dict.fromkeys(each for part in parts for each in part.code))
        header = {
            "settings": asdict(self.settings),
            "runtime": _RUNTIME,
            "executable": self.executable and encoding.encode_linked(self.executable, code),
            "recipes": recipes,
            "weights": encoding.encode_tensors(others),
            "state": encoding.encode_tensors(written),
            "source_weights": encoding.encode_tensors(printer.weights),
        }
        sections: dict[str, Section] = {
            "weights": list(others.values()),
            "code": list(map(encoding.as_part, code)),
            "state": list(written.values()),
            "source": [encoding.as_part(printer.text().encode())],
            "source_weights": list(printer.weights.values()),
        }
        write_container(path, header, sections)


class ArtifactFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._file = Container(path)
            self.settings = Settings(**self._file.header["settings"])
            self.suits_runtime: bool = self._file.header["runtime"] == _RUNTIME
            """Whether this release, on this operating system, can call the code."""

    def executable(self, store: WeightStore | None = None) -> Linked:
        with self._reading():
            header, store = self._file.header, store or WeightStore()
            sections = {name: self._tensors(name) for name in ("weights", "source_weights")}
            recipes = decode_recipes(header["recipes"], sections)
            linked = encoding.decode_linked(header["executable"], self._file.contents("code"), recipes)
            for part in parts_of(linked):
                check_executable(part, len(part.recipes))
            self._check_state(linked.signature)
            return with_parts(linked, lambda part: part.with_weights(part.recipes, store))

    def source(self) -> Routine:
        with self._reading():
            (content,) = self._file.contents("source")
            routine = parse_routine(content.decode(), self._tensors("source_weights"), origin=str(self.path))
            self._check_state(routine.signature)
            return routine

    def state(self) -> dict[str, Values]:
        """The states that were not all zeros."""
        with self._reading():
            return self._tensors("state")

    def _check_state(self, signature: Signature) -> None:
        for name, dtype, shape in self._file.header["state"]:
            if signature.states.get(name) != TensorType(DType[dtype], shape):
                raise ValueError(f"the model has no state {name!r} of the saved type")

    def _tensors(self, section: str) -> dict[str, Values]:
        return self._file.tensors(section, encoding.decode_types(self._file.header[section]))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with located(str(self.path)):
                yield
        except (
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            ArithmeticError,
            RecursionError,
            SyntaxError,
            StopIteration,
        ) as error:
            raise FormatError(
                f"the header is not that of a .fw file: {error!r:.200}", location=str(self.path)
            ) from None
