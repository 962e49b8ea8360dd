"""The machine that the benchmarks run on. Only Linux tells more than its architecture."""

import platform
import re
from pathlib import Path

# Linux's flag for each instruction set, widest first, and ggml's name for it.
_INSTRUCTION_SETS = {"avx512f": "AVX512", "avx2": "AVX2", "asimd": "NEON"}


def simd() -> str | None:
    return next((name for flag, name in _INSTRUCTION_SETS.items() if flag in _flags()), None)


def has_bf16() -> bool:
    return not _flags().isdisjoint({"avx512_bf16", "amx_bf16", "bf16"})


def cpu() -> str:
    name = _cpu_field("model name") or platform.machine()
    return f"{name} with {simd()}" if simd() else name


def _flags() -> set[str]:
    return set(_cpu_field("(?:flags|Features)").split())


def _cpu_field(pattern: str) -> str:
    description = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    match = re.search(rf"^{pattern}\s*: (.*)", description, re.MULTILINE)
    return match[1] if match else ""
