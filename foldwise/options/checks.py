"""Checks of the options that the public functions take."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral

import numpy as np

from foldwise.compiler.errors import ArgumentError


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, but found {value!r:.80}")


def check_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise ArgumentError(f"{name} must be a whole number from 1 to {most}, but found {value!r:.80}")


def check_positive(name: str, value: object, kind: str) -> None:
    if isinstance(value, bool) or not (
        isinstance(value, int | float | np.floating) and 0 < value <= sys.float_info.max
    ):
        raise ArgumentError(f"{name} must be a positive {kind}, but found {value!r:.80}")


def check_dims(dims: object) -> None:
    """Only the model knows which names and sizes are right."""
    if not isinstance(dims, Mapping | None):
        raise ArgumentError(f"dims must be a dict from names to sizes, but found {dims!r:.80}")


def check_flag(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Hashable) and value in (False, True)):
        raise ArgumentError(f"{name} must be True or False, but found {value!r:.80}")


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} must be a string, but found {value!r:.80}")
