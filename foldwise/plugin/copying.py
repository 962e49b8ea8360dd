"""The one phase that is not a kernel's. It copies rows of bytes, so that a plan stays one native call."""

from tvm import tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.llvm import exported, place
from foldwise.compiler.codegen.terms import Term
from foldwise.schedules.cpu.generate import compile_functions
from foldwise.schedules.cpu.machine import Machine


def compile_copy(machine: Machine) -> bytes:
    """Its places are the target, the source, the pitch of each, the bytes of a row and the count of rows."""

    def write(function: Function, places: Term, bases: Term, _: Term) -> None:
        target, source, target_pitch, source_pitch, size, rows = (place(function, places, bases, n) for n in range(6))
        with function.loop(rows, "row") as row:
            ends = (
                tirx.reinterpret("handle", end) for end in (target + row * target_pitch, source + row * source_pitch)
            )
            function.evaluate(tirx.call_extern("handle", "memmove", *ends, size))

    return compile_functions(exported("copy", 3, write), machine)
