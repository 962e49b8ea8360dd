"""Executables and arrays, as JSON for the header and parts for the sections."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from foldwise.compiler.ir import DType, Owned, Signature, TensorType, Values, as_shape
from foldwise.compiler.ir.script import Script, parts_of
from foldwise.compiler.ir.sizes import Symbol
from foldwise.compiler.kernels.checks import Checks
from foldwise.compiler.kernels.compiled import Phase
from foldwise.compiler.kernels.executable import Executable, KernelInfo, Launch, Linked, Repeat
from foldwise.compiler.kernels.memory import Place
from foldwise.compiler.kernels.weights import Recipe
from foldwise.compiler.ops import Checked
from foldwise.compiler.text.script import decode_script, encode_script
from foldwise.compiler.text.sizes import size_as_json, sizes_from_json

ABI = 3
"""Raise it whenever saved code would no longer run: with any change to this encoding of an executable, to a packing,
to the way a runtime calls its code, or to the pinned TVM. Files of another ABI are recompiled from their IR."""

_ROLES = ("inputs", "outputs", "states")


def encode_linked(linked: Linked, code: Sequence[bytes]) -> dict[str, Any]:
    """A script's parts name their `code` by number, and take the recipes in turn."""
    if not isinstance(linked, Script):
        return encode_executable(linked)
    numbers = {each: number for number, each in enumerate(code)}
    parts = [[encode_executable(x), [numbers[each] for each in x.code], len(x.recipes)] for x in parts_of(linked)]
    return {"script": encode_script(linked), "parts": parts}


def decode_linked(fields: Mapping[str, Any], code: Sequence[bytes], recipes: Sequence[Recipe]) -> Linked:
    """With the recipes, but not the weights."""
    if "script" not in fields:
        return replace(decode_executable(fields, code), recipes=recipes)
    left = iter(recipes)
    parts = [
        decode_linked(part, [code[number] for number in numbers], list(itertools.islice(left, count)))
        for part, numbers, count in fields["parts"]
    ]
    return decode_script(fields["script"], iter(cast(list[Executable], parts)).__next__)


def encode_executable(executable: Executable) -> dict[str, Any]:
    """All but its code and its weights."""
    numbers = {phase: number for number, phase in enumerate(executable.phases)}
    signature = executable.signature
    fields = {
        "signature": {role: _encode_types(getattr(signature, role)) for role in _ROLES},
        "sizes": list(map(asdict, signature.symbols)),
        "positions": list(signature.positions.items()),
        "margins": signature.margins,
        "slots": executable.slots,
        "arena_bytes": executable.arena_bytes,
        "checks": executable.checks and asdict(executable.checks),
        "kernels": [asdict(kernel) for kernel in executable.kernels],
        "phases": [asdict(phase) for phase in numbers],
        "launches": [
            [launch.kernel, numbers[launch.phase], launch.arguments, launch.repeat] for launch in executable.launches
        ],
    }
    return dict(json.loads(json.dumps(fields, default=size_as_json)))


def decode_executable(fields: Mapping[str, Any], code: Sequence[bytes]) -> Executable:
    """Without its weights."""
    fields = sizes_from_json(fields, [Symbol(**each) for each in fields["sizes"]])
    positions = {name: as_shape(sizes) for name, sizes in fields["positions"]}
    phases = list(map(Phase.from_json, fields["phases"]))
    checks, (inputs, outputs, states) = fields["checks"], (decode_types(fields["signature"][role]) for role in _ROLES)
    return Executable(
        Signature(inputs, outputs, states, positions, as_shape(fields["margins"])),
        [KernelInfo(**kernel) for kernel in fields["kernels"]],
        [
            Launch(kernel, phases[phase], tuple(Place(*place) for place in places), repeat and Repeat(*repeat))
            for kernel, phase, places, repeat in fields["launches"]
        ],
        code,
        (),
        fields["arena_bytes"],
        checks and Checks(**{**checks, "ops": [Checked(**op) for op in checks["ops"]]}),
        list(map(as_shape, fields["slots"])),
    )


def as_part(data: bytes) -> Values:
    return Owned(np.frombuffer(data, np.uint8))


def encode_tensors(tensors: Mapping[str, Values]) -> list[Any]:
    """All but their values."""
    return _encode_types({name: each.type for name, each in tensors.items()})


def _encode_types(types: Mapping[str, TensorType]) -> list[Any]:
    return [[name, each.dtype.name, each.shape] for name, each in types.items()]


def decode_types(fields: list[Any]) -> dict[str, TensorType]:
    return {name: TensorType(DType[dtype], shape) for name, dtype, shape in fields}
