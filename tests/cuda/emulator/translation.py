"""CUDA source to C++ that compiles after `device.h`. Only what a macro cannot do is rewritten."""

import re
from collections.abc import Sequence

from foldwise.compiler.runtime.cuda.launches import kernel_names

_INCLUDE = re.compile(r"^\s*#include <.*>$", re.MULTILINE)
_ALIGNED = r"(?:(?:__align__|alignas)\(\d+\) )?"
_DYNAMIC_SHARED = re.compile(rf"extern __shared__ {_ALIGNED}([\w ]+) (\w+)\[\];")
_STATIC_SHARED = re.compile(rf"__shared__ {_ALIGNED}([\w ]+) (\w+)\[(\d+)\];")
_ASSEMBLY = re.compile(r'(?:asm|__asm__)\s+(?:volatile|__volatile__)\s*\(\s*((?:"[^"]*"\s*)+)(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"=?[rln]"\s*(\(.*?\))\s*(?=,\s*"|:|$)', re.DOTALL)
_COPY = re.compile(r"cp\.async\.c[ag]\.shared\.global\S* \[%0\], \[%1\], (%?\d+)(?:, (%?\d+))?;")


def translate(sources: Sequence[str]) -> str:
    """One unit for all, with a namespace for each, and an `entry_of_NAME` for each kernel."""
    return "".join(
        f"namespace source_{number} {{\nusing ::max, ::min;\n{_translate(source)}\n}}\n"
        for number, source in enumerate(sources)
    )


def _translate(source: str) -> str:
    source = _INCLUDE.sub("", source)
    source = _DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emulator::dynamic_shared();", source)
    source = _STATIC_SHARED.sub(r"\1* const \2 = (\1*)emulator::static_shared(__COUNTER__, sizeof(\1[\3]));", source)
    source = _ASSEMBLY.sub(_instruction, source)
    for name in kernel_names(source):
        source += f'\nextern "C" const emulator::Entry entry_of_{name} = emulator::entry_of<{name}>();'
    return source


def _instruction(assembly: re.Match) -> str:
    """Inline PTX. Any that is not known is left for the assembler to refuse, if it is ever compiled."""
    text = "".join(re.findall(r'"([^"]*)"', assembly[1])).replace("\\n", "").strip()
    operands = _OPERAND.findall(assembly[2].strip())

    def value(word: str) -> str:
        return operands[int(word[1:])] if word.startswith("%") else word

    if copy := _COPY.fullmatch(text):
        size, source_size = value(copy[1]), value(copy[2] or copy[1])
        return f"emulator::copy_async({operands[0]}, {operands[1]}, {size}, {source_size});"
    if "@p cp.async" in text and "@!p st.shared" in text:  # TVM's guarded copy, which otherwise stores zeros
        destination, source, size, guard, _ = operands
        return f"emulator::copy_async({destination}, {source}, {size}, {guard} == 1 ? {size} : 0);"
    if text == "cp.async.commit_group;":
        return "emulator::commit_copies();"
    if wait := re.fullmatch(r"cp\.async\.wait_group (%?\d+);", text):
        return f"emulator::wait_for_copies({value(wait[1])});"
    if text == "cp.async.wait_all;":
        return "emulator::commit_copies(), emulator::wait_for_copies(0);"
    if "cvta.to.shared" in text:
        return f"{operands[0]} = __cvta_generic_to_shared({operands[1]});"
    return assembly[0]
