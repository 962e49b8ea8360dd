"""Registers converters for ops of ONNX's own domains besides the standard one."""

from collections.abc import Callable

import onnx

from foldwise.frontends.onnx.call import F, converts
from foldwise.frontends.onnx.contrib import SCHEMAS, full_name


def converts_in(domain: str, name: str, *, limits: str = "") -> Callable[[F], F]:
    """As `converts`, for an op that has had only one version."""
    SCHEMAS[full_name(domain, name)] = onnx.defs.get_schema(name, 1, domain)
    return converts(full_name(domain, name), limits=limits)
