"""The graph builder of the W3C Web Neural Network API, with its methods and options in snake_case."""

from foldwise.frontends.webnn.builder import GraphBuilder
from foldwise.frontends.webnn.operand import Operand

__all__ = ["GraphBuilder", "Operand"]
