"""Small changes to bytes, to IR text and to JSON. Each takes a `random.Random`."""

import copy
import math
import re

from foldwise.compiler import ops
from foldwise.compiler.ir import DType

_NUMBERS = [0, 1, -1, 2, 3, 7, 64, 2**31, 2**40, 2**48, 2**63, -(2**63), 10**30, 10**400, 0.5, -0.0, 1e308]
_VALUES = [
    *_NUMBERS,
    math.inf,
    math.nan,
    None,
    True,
    "",
    "x",
    "\0",
    "\ud800",
    "f32",
    "cpu",
    "cuda",
    "reference",
    "cpu:x",
]
_VALUES += [[], {}, [[]], [1], [-1, -1], ["x"], {"x": 1}, {"x": []}, [2**40] * 2, "DEEP"]
_TOKEN = re.compile(r'"[^"\n]*"|%\w+|-?[0-9.]+|\w+|\s+|.')
_WORDS = [*ops.FUNCTIONS, *(op.keyword for op in vars(ops).values() if hasattr(op, "keyword")), "input", "state"]
_ODD_TOKENS = [*'(){}[],=:@#"\\\n\r\0\ufeff', "()", "((),)", "(1,)", "((1,2,3),)", "-", "**", "->", "1j", "None", "..."]
_ODD_TOKENS += [
    "true",
    "nan",
    "inf",
    "-inf",
    "-true",
    '""',
    '"\\ud800"',
    '"\\d"',
    "'a'",
    "(" * 500,
    "-" * 5000,
    "9" * 5000,
]


def mutate_bytes(rng, data):
    start = rng.randrange(len(data) + 1)
    end = start + rng.choice([1, 1, 4, 64, len(data)])
    middle = rng.choice([b"", rng.randbytes(len(data[start:end])), b"\xff" * 4, bytes(8), data[start:end] * 2])
    return data[:start] + middle + data[end:]


def mutate_text(rng, text):
    lines = text.split("\n")
    at = rng.randrange(len(lines))
    if rng.random() < 0.1:
        lines[at : at + 1] = rng.choice([[], [lines[at]] * 2, [rng.choice(lines)]])
    elif rng.random() < 0.2:  # everywhere, so that the declared types still agree
        old = rng.choice([*re.findall(r"\b[0-9]+\b|\b[fiu][0-9]+\b", lines[at]), "f32"])
        return lines[0] + "\n" + re.sub(rf"(?<!%)\b{old}\b", _another(rng, old, text), "\n".join(lines[1:]))
    elif tokens := _TOKEN.findall(lines[at]):
        place = rng.choice([n for n, token in enumerate(tokens) if token[-1].isalnum() or rng.random() < 0.2] or [0])
        tokens[place] = rng.choice(_ODD_TOKENS) if rng.random() < 0.25 else _another(rng, tokens[place], text)
        lines[at] = "".join(tokens)
    return "\n".join(lines)


def _another(rng, token, text):
    """A token of the same kind."""
    if token[0] in '%"':
        return rng.choice([each for each in _TOKEN.findall(text) if each[0] == token[0]] or [token])
    if token in DType.__members__:
        return rng.choice(list(DType.__members__))
    return rng.choice(_WORDS) if token[0].isalpha() else str(rng.choice(_NUMBERS))


def mutate_json(rng, value):
    """The string "DEEP" stands for nesting that `json.dumps` could not write: see `with_deep_nesting`."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.08:
        return value + rng.choice([-1, 1, 64]) if type(value) is int and rng.random() < 0.3 else rng.choice(_VALUES)
    value, keys = copy.copy(value), list(value) if isinstance(value, dict) else range(len(value))
    key = rng.choices(keys, [len(repr(value[each])) ** 0.5 for each in keys])[0]
    if rng.random() < 0.05:
        del value[key]
    else:
        value[key] = value[rng.choice(keys)] if rng.random() < 0.05 else mutate_json(rng, value[key])
    return value


def with_deep_nesting(data):
    return data.replace(b'"DEEP"', b"[" * 20_000 + b"]" * 20_000, 1)
