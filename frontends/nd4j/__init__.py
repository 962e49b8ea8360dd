"""ND4J's `matmul`, its synonyms and its gradient."""

from foldwise.frontends.nd4j.products import dot, gemm, gemv, matmul, matmul_bp, mmul
from foldwise.frontends.nd4j.tensor import Tensor, constant, input

__all__ = ["Tensor", "constant", "dot", "gemm", "gemv", "input", "matmul", "matmul_bp", "mmul"]
