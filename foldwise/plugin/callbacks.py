"""Python functions that C can call. ctypes would drop their exceptions, and return anything."""

import ctypes
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from foldwise.compiler.errors import Error

T = TypeVar("T")

_kept: list[object] = []


def keep(value: T) -> T:
    """For as long as the process lives, since C holds its address."""
    _kept.append(value)
    return value


def reporting_errors(otherwise: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def guarded(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                text = str(error) if isinstance(error, Error) else traceback.format_exc()
                print(f"foldwise: {text}", file=sys.stderr, flush=True)
                return otherwise

        return guarded

    return decorate


def callback(result: Any, *parameters: Any, otherwise: int = 0) -> Callable[[Callable[..., Any]], int]:
    """Gives the address of a C function of that type, which returns `otherwise` after an exception."""

    def address_of(function: Callable[..., Any]) -> int:
        pointer = keep(ctypes.CFUNCTYPE(result, *parameters)(reporting_errors(otherwise)(function)))
        return ctypes.cast(pointer, ctypes.c_void_p).value or 0

    return address_of
