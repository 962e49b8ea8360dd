"""Where the peers and their files are kept, and how each is made just once."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
from filelock import FileLock

ROOT = platformdirs.user_cache_path("foldwise-peers")


class Unavailable(RuntimeError):
    """A peer, or a file that it needs, cannot be made here."""


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, a file or a folder. If it is missing, `make` writes a draft, which takes its name once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            print(f"Making {path}, once.", file=sys.stderr)
            with TemporaryDirectory(dir=path.parent, prefix=".draft") as folder:
                draft = Path(folder, path.name)
                try:
                    make(draft)
                except (ImportError, OSError) as error:  # a failed download is an OSError
                    raise Unavailable(f"cannot make {path.name}: {error}") from error
                draft.rename(path)
    return path


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise Unavailable(f"{command[0]} is needed, but is not installed") from None
    if done.returncode:
        raise Unavailable(f"`{' '.join(map(str, command))}` failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done
