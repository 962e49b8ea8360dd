"""x86's instructions for narrow products. Each 32-bit lane, a word, holds several steps of one dot product."""

from tvm import tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.terms import Term, lanes_of, vector_type

_INTRINSICS = {  # by the count of words
    "multiply_bytes": {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"},
    "multiply_halves": {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"},
    "dot_bytes": {16: "avx512.vpdpbusd.512"},
    "look_up_bytes": {4: "ssse3.pshuf.b.128", 8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"},
}
_PIN = """
define {kind} @{name}({kind} %words) {{
  %same = call {kind} asm sideeffect "", "=v,0"({kind} %words) nounwind memory(inaccessiblemem: readwrite)
  ret {kind} %same
}}
"""
_BF16_PAIRS = """
declare <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float>, <32 x bfloat>, <32 x bfloat>)
define <16 x float> @add_bf16_pairs(<16 x i32> %a, <16 x i32> %b, <16 x float> %total) {
  %x = bitcast <16 x i32> %a to <32 x bfloat>
  %y = bitcast <16 x i32> %b to <32 x bfloat>
  %sum = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(<16 x float> %total, <32 x bfloat> %x, <32 x bfloat> %y)
  ret <16 x float> %sum
}
"""


def add_bf16_pairs(function: Function, a: Term, b: Term, total: Term) -> Term:
    """In LLVM's own language, since TVM cannot name a vector of bf16."""
    function.import_llvm(_BF16_PAIRS)
    return tirx.call_extern("float32x16", "add_bf16_pairs", a, b, total)


def viewed(vector: Term, element: str) -> Term:
    """The same bits, in lanes of another size."""
    bits = lanes_of(vector) * vector.ty.dtype.bits
    return tirx.reinterpret(vector_type(element, bits // int(element.lstrip("uintfloa"))), vector)


def instruction(name: str, result: str, *operands: Term) -> Term:
    words = viewed(operands[0], "int32")
    kind = str(viewed(words, result).ty.dtype)
    return tirx.call_llvm_pure_intrin(kind, f"llvm.x86.{_INTRINSICS[name][lanes_of(words)]}", *operands)


def pinned(function: Function, words: Term) -> Term:
    """`words`, computed here and no later. LLVM would reorder a tile's sums until they no longer fit the registers."""
    kind, name = f"<{lanes_of(words)} x i32>", f"pin{lanes_of(words)}"
    function.import_llvm(_PIN.format(kind=kind, name=name))
    return function.bind(tirx.call_extern(str(words.ty.dtype), name, words))
