"""The register tile stays in registers on every instruction set, and those that this machine has give right answers."""

import re

import pytest

import foldwise as fw
from foldwise.frontends import ggml
from foldwise.schedules.cpu.machine import INSTRUCTION_SETS
from tests.support import nmse, random

FMA = r"vfmadd|fmla"
VECTOR_ON_THE_STACK = r"[xyz]mm.*\(%rsp\)|\(%rsp\).*[xyz]mm|\b[qsd]\d+, \[sp"


def layers():
    x = ggml.input("x", (32, 32, 64, 1))
    x = ggml.relu(ggml.conv_2d(ggml.constant(random(64, 64, 3, 3) / 24), x, 1, 1, 1, 1))
    x = ggml.conv_2d(ggml.constant(random(128, 64, 3, 3) / 24), x, 2, 2, 1, 1)
    tokens = ggml.gelu_erf(
        ggml.mul_mat(ggml.constant(random(128, 128) / 11), ggml.transpose(ggml.reshape(x, (256, 128))))
    )
    return ggml.mul_mat(ggml.transpose(tokens), ggml.soft_max(ggml.mul_mat(tokens, ggml.scale(tokens, 0.1))))


def innermost_loops(assembly):
    pattern = r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s(?:j\w+|b\.\w+|cbnz\s+\w+,)\s+\1$"
    return [body for _, body in re.findall(pattern, assembly, re.MULTILINE | re.DOTALL)]


@pytest.mark.parametrize(("model", "accumulators"), [("haswell", 12), ("znver4", 24), ("neoverse-n1", 24)])
def test_no_spills_in_the_tile(model, accumulators):
    assembly = fw.dump(layers(), "asm", target=f"cpu:{model}", threads=2)
    functions = re.findall(r"^tile[.\d]*:.*?^\.Lfunc_end", assembly, re.MULTILINE | re.DOTALL)
    tiles = innermost_loops("\n".join(functions))
    assert sum(len(re.findall(FMA, body)) >= accumulators for body in tiles) >= 5
    assert not any(re.search(VECTOR_ON_THE_STACK, body) for body in tiles)


@pytest.mark.parametrize("isa", INSTRUCTION_SETS, ids=lambda isa: isa.name)
def test_each_instruction_set_runs_or_is_refused(isa):
    if not isa.runs_here:
        with pytest.raises(fw.UnsupportedError, match=f"cannot run {isa.name}"):
            fw.compile(ggml.relu(ggml.input("x", (8,))), f"cpu:{isa.name}")
        return
    image = random(1, 64, 32, 32)
    assert nmse(fw.compile(layers(), f"cpu:{isa.name}")(image), fw.compile(layers(), "reference")(image)) < 1e-9
