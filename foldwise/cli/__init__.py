"""The `foldwise` command. A subcommand is a module with `add_arguments` and `main`; its docstring is its help."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from foldwise.cli import bench, compile, demo, dump, run, server, tracker, tune
from foldwise.compiler.errors import Error

_COMMANDS = {
    "demo": demo,
    "run": run,
    "compile": compile,
    "dump": dump,
    "bench": bench,
    "tune": tune,
    "tracker": tracker,
    "server": server,
}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="foldwise", description="Compile and run tensor graphs of any rank.")
    parser.add_argument("--version", action="version", version=f"foldwise {version('foldwise')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        # Without abbreviations, a new option can never change what an old command line means.
        command.add_arguments(
            commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"foldwise: warning: {message}", file=sys.stderr)
            _COMMANDS[options.command].main(options)
        sys.stdout.flush()
    except Error as error:
        print(f"foldwise: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
