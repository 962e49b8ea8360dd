"""A kernel after code generation: machine code, and what it needs in order to run."""

import json
from dataclasses import asdict, dataclass

from foldwise.compiler.kernels.packing import PACKINGS, Packing


@dataclass(frozen=True)
class Phase:
    """A C function `symbol(*buffers, worker)`. All workers finish one phase before any starts the next."""

    symbol: str
    workers: int
    buffers: tuple[str, ...]


@dataclass(frozen=True)
class CompiledKernel:
    schedule: str
    phases: tuple[Phase, ...]
    workspaces: dict[str, int]
    """The bytes of each buffer that lives only while the kernel runs."""
    packings: dict[str, tuple[str, Packing]]
    """For each packed buffer, the constant buffer that it is made from, and how."""
    object_code: bytes

    def to_bytes(self) -> bytes:
        packings = {name: (source, type(how).__name__, asdict(how)) for name, (source, how) in self.packings.items()}
        header = [self.schedule, [asdict(phase) for phase in self.phases], self.workspaces, packings]
        return json.dumps(header).encode() + b"\n" + self.object_code

    @staticmethod
    def from_bytes(data: bytes) -> "CompiledKernel":
        header, _, object_code = data.partition(b"\n")
        schedule, phases, workspaces, packings = json.loads(header)
        return CompiledKernel(
            schedule,
            tuple(Phase(phase["symbol"], phase["workers"], tuple(phase["buffers"])) for phase in phases),
            workspaces,
            {name: (source, PACKINGS[kind](**fields)) for name, (source, kind, fields) in packings.items()},
            object_code,
        )
