"""What CPU schedules know of the processor that they write for."""

import platform
from dataclasses import dataclass, replace

from numpy._core._multiarray_umath import __cpu_features__

from foldwise.compiler.errors import UnsupportedError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str
    llvm_cpu: str
    """A baseline and not a model: LLVM's tuning for some models unrolls a register tile until it spills."""
    lanes: int
    """Of f32."""
    registers: int
    features: tuple[str, ...]
    """As NumPy names them."""
    models: tuple[str, ...]
    unrolling: int = 4
    """Steps of a register tile in one iteration. On NEON, LLVM would pair the loads of two steps, and spill."""

    extensions: tuple[str, ...] = ()
    """As LLVM names them, beyond the baseline."""

    @property
    def has_byte_dots(self) -> bool:
        return "avx512vnni" in self.extensions

    @property
    def has_bf16_dots(self) -> bool:
        return "avx512bf16" in self.extensions

    @property
    def runs_here(self) -> bool:
        return self.architecture == host_architecture() and all(map(__cpu_features__.get, self.features))


_AVX512 = InstructionSet(
    "avx512",
    "x86_64",
    "x86-64-v4",
    lanes=16,
    registers=32,
    features=("AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL"),
    models=("skylake-avx512",),
)


def _extended(base: InstructionSet, extension: str, models: tuple[str, ...]) -> InstructionSet:
    features, extensions = (*base.features, extension.upper()), (*base.extensions, extension)
    return replace(base, name=extension, features=features, models=models, extensions=extensions)


_VNNI = _extended(_AVX512, "avx512vnni", ("cascadelake", "icelake-server"))

INSTRUCTION_SETS = (
    _extended(_VNNI, "avx512bf16", ("sapphirerapids", "znver4", "znver5")),
    _VNNI,
    _AVX512,
    InstructionSet(
        "avx2",
        "x86_64",
        "x86-64-v3",
        lanes=8,
        registers=16,
        features=("AVX2", "FMA3", "F16C"),
        models=("haswell", "broadwell", "skylake", "alderlake", "znver1", "znver2", "znver3"),
    ),
    InstructionSet("sse4", "x86_64", "x86-64-v2", lanes=4, registers=16, features=("SSE42",), models=("nehalem",)),
    InstructionSet(
        "neon",
        "aarch64",
        "generic",
        lanes=4,
        registers=32,
        features=(),
        models=("apple-m1", "cortex-a72", "cortex-a76", "neoverse-n1", "neoverse-v1", "neoverse-v2"),
        unrolling=1,
    ),
)


@dataclass(frozen=True)
class Machine:
    isa: InstructionSet
    threads: int
    precision: str = "f32"

    def __str__(self) -> str:
        return f"cpu:{self.isa.name} threads={self.threads} precision={self.precision}"


def host_architecture() -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name := platform.machine().lower(), name)


def instruction_set(model: str = "") -> InstructionSet:
    """That of a processor model, or the best that this machine has."""
    for isa in INSTRUCTION_SETS:
        if model in (isa.name, *isa.models) if model else isa.runs_here:
            return isa
    if not model:
        raise UnsupportedError(f"this {platform.machine()} processor has neither SSE4.2 nor NEON")
    known = ", ".join(name for isa in INSTRUCTION_SETS for name in (isa.name, *isa.models))
    raise UnsupportedError(f"there is no CPU model {model!r}; the models are {known}")
