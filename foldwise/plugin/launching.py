"""Starts a ggml program with the plug-in."""

import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from foldwise.compiler.cache import cached, digest
from foldwise.compiler.errors import ArgumentError, UnsupportedError
from foldwise.plugin.options import Options

_SOURCE = Path(__file__).with_name("shim.c")


def run_program(command: Sequence[str], options: Options) -> int:
    """Gives its exit status, as a shell would. `options.news` must exist; the shim is put there too."""
    shim = Path(options.news, "libggml-foldwise.so")
    shim.write_bytes(cached(digest(_SOURCE.read_bytes(), sysconfig.get_platform()), _build_shim))
    environment = {
        **os.environ,
        **options.environment(),
        "GGML_BACKEND_PATH": str(shim),
        "LD_PRELOAD": f"{shim} {os.environ.get('LD_PRELOAD', '')}".strip(),
        "FOLDWISE_PYTHON": sys.executable,
        "FOLDWISE_LIBPYTHON": _libpython(),
    }
    try:
        program = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise ArgumentError(f"cannot run {command[0]!r}: {error.strerror}") from None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the program too, which may go on
    signal.signal(signal.SIGTERM, lambda number, _: program.send_signal(number))
    status = program.wait()
    return status if status >= 0 else 128 - status


def _libpython() -> str:
    path = Path(sysconfig.get_config_var("LIBDIR"), f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0")
    if not path.exists():
        raise UnsupportedError(
            f"the ggml backend needs Linux and Python's shared library, but there is no {path}",
            hint="install your distribution's libpython package, or use a Python built with --enable-shared",
        )
    return str(path)


def _build_shim() -> bytes:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        shim = Path(folder, "shim.so")
        try:
            command = [*compiler, "-O1", "-shared", "-fPIC", str(_SOURCE), "-o", str(shim), "-ldl"]
            subprocess.run(command, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            raise UnsupportedError(f"the first `foldwise exec` needs a C compiler (cc, or $CC): {reason}") from None
        return shim.read_bytes()
