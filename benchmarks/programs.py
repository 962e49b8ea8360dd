"""Unmodified llama.cpp and whisper.cpp, both on the ggml that is compiled for this machine.

`python -m benchmarks.programs` makes them and the files that they read, and prints their paths. That takes cmake, a C++
compiler, micromamba, espeak-ng and the `examples` extra. The programs need no environment variables.
"""

import sys
from pathlib import Path

from benchmarks import native_ggml, program_files
from benchmarks.peer_cache import ROOT, Unavailable, made, run

LLAMA_TOOLS = ("llama-bench", "llama-completion", "llama-perplexity", "llama-quantize", "test-backend-ops")
WHISPER_TOOLS = ("whisper-bench", "whisper-cli")
WHISPER_VERSION = "1.8.3"


def llama(tool: str) -> Path:
    """One of `LLAMA_TOOLS`."""
    return native_ggml.build(tool)


def whisper(tool: str) -> Path:
    """One of `WHISPER_TOOLS`."""
    library = native_ggml.build()
    folder = ROOT / f"whisper-{WHISPER_VERSION}-on-{native_ggml.FOLDER.name}"
    return made(folder, lambda draft: _install_whisper(draft, library.parent)) / "bin" / tool


def _install_whisper(prefix: Path, native_libraries: Path) -> None:
    """conda-forge's package has a ggml that stops at SSE3, so links to the native one take its place."""
    channel = ("--override-channels", "--channel", "conda-forge")
    run("micromamba", "create", "--yes", "--prefix", prefix, *channel, f"whisper.cpp={WHISPER_VERSION}")
    for packaged in list((prefix / "lib").glob("libggml*.so*")):
        packaged.unlink()
        packaged.symlink_to(native_libraries / f"{packaged.name.partition('.')[0]}.so")


def main() -> None:
    for tool in LLAMA_TOOLS:
        print(llama(tool))
    for tool in WHISPER_TOOLS:
        print(whisper(tool))
    for type in program_files.SMOLLM2_TYPES:
        print(program_files.smollm2(type))
    print(program_files.whisper_tiny())
    print(program_files.speech())
    print(program_files.text())


if __name__ == "__main__":
    try:
        main()
    except Unavailable as error:
        sys.exit(str(error))
