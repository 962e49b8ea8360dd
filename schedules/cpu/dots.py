"""The ways in which x86 sums narrow products. Each 32-bit lane, a word, holds several steps of one dot product."""

from abc import ABC, abstractmethod

from tvm import tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.terms import Term, convert, lanes_of, like, vector_type
from foldwise.schedules.cpu.machine import InstructionSet
from foldwise.schedules.cpu.math import pick

GREATEST_ACTIVATION = 127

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


def signed_halves(words: Term) -> list[Term]:
    """The even bytes and the odd bytes, as 16-bit integers."""
    return [viewed(viewed(words, "uint16") << 8, "int16") >> 8, viewed(words, "int16") >> 8]


def pinned(function: Function, words: Term) -> Term:
    """`words`, computed here and no later. LLVM would reorder a tile's sums until they no longer fit the registers."""
    kind, name = f"<{lanes_of(words)} x i32>", f"pin{lanes_of(words)}"
    function.import_llvm(_PIN.format(kind=kind, name=name))
    return function.bind(tirx.call_extern(str(words.ty.dtype), name, words))


class Dot(ABC):
    """Weights are unsigned bytes that stand for themselves less `zero`, and activations are signed bytes."""

    parts = 1
    """The words that `weights` and `activations` make of one."""

    def __init__(self, zero: int) -> None:
        self.zero = zero

    def weights(self, words: Term) -> list[Term]:
        return [words]

    def activations(self, words: Term) -> list[Term]:
        return [words]

    def start(self, sums: Term) -> Term | None:
        """The word that makes up for `zero`, from the two 16-bit sums of the activations' first and second pairs."""
        return None

    @abstractmethod
    def add(self, total: Term | None, weights: Term, activations: Term) -> Term: ...

    def finish(self, total: Term) -> Term:
        """The total as 32-bit integers."""
        return total


class Vnni(Dot):
    """One instruction does it all."""

    def start(self, sums: Term) -> Term:
        return (convert(pick([sums], [0]), "int32") + convert(pick([sums], [1]), "int32")) * -self.zero

    def add(self, total: Term, weights: Term, activations: Term) -> Term:
        return instruction("dot_bytes", "int32", total, viewed(weights, "int8"), viewed(activations, "int8"))


class NarrowSums(Dot):
    """Weights so small that a whole group sums in 16 bits, at one multiplication for every four steps."""

    def start(self, sums: Term) -> Term:
        return viewed(sums * like(sums, -self.zero), "int32")

    def add(self, total: Term, weights: Term, activations: Term) -> Term:
        pairs = instruction("multiply_bytes", "int16", viewed(weights, "int8"), viewed(activations, "int8"))
        return viewed(viewed(total, "int16") + pairs, "int32")

    def finish(self, total: Term) -> Term:
        halves = viewed(total, "int16")
        return instruction("multiply_halves", "int32", halves, like(halves, 1))


class WideSums(Dot):
    """Both sides are widened to 16 bits, since the product of two pairs of whole bytes would saturate."""

    parts = 2

    def weights(self, words: Term) -> list[Term]:
        halves = viewed(words, "uint16")
        widened = (viewed(each, "int16") for each in (halves & 0xFF, halves >> 8))
        return [viewed(each - like(each, self.zero), "int32") for each in widened]

    def activations(self, words: Term) -> list[Term]:
        return [viewed(each, "int32") for each in signed_halves(words)]

    def add(self, total: Term | None, weights: Term, activations: Term) -> Term:
        pairs = instruction("multiply_halves", "int32", viewed(weights, "int16"), viewed(activations, "int16"))
        return pairs if total is None else total + pairs


def dot_for(isa: InstructionSet, zero: int, group: int) -> Dot:
    """For weights that lie within `zero` of `zero`, and sums of `group` products."""
    if isa.has_byte_dots:
        return Vnni(zero)
    return NarrowSums(zero) if zero * GREATEST_ACTIVATION * group // 2 < 2**15 else WideSums(zero)
