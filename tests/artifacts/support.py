"""A small model that has something for every section of a file, and ways to edit a file's header."""

import json
import struct

import numpy as np
import xxhash

from foldwise.compiler import ops
from foldwise.compiler.ir import Graph

WEIGHTS = (np.arange(40, dtype=np.float32).reshape(5, 8) - 20) / 8
X = np.arange(15, dtype=np.float32).reshape(3, 5) / 4
PREFIX = struct.Struct("<8sIIQ")


def accumulator(weights=WEIGHTS):
    """Each call adds `x @ weights` to the state "total", and gives the sum."""
    x, total = ops.input("x", (3, len(weights))), ops.state("total", (3, weights.shape[1]))
    y = ops.add(total, ops.matmul(x, ops.constant(weights, name="w")))
    return Graph({"y": y}, [x], {total: y})


def read_header(path):
    content = path.read_bytes()
    _, _, length, _ = PREFIX.unpack_from(content)
    return json.loads(content[PREFIX.size : PREFIX.size + length]), PREFIX.size + length


def edit_header(path, **fields):
    """Written from the format's documentation, and not with the code under test."""
    content, (header, body) = path.read_bytes(), read_header(path)
    text = json.dumps(header | fields).encode()
    text += b" " * (-(PREFIX.size + len(text)) % 4096)
    path.write_bytes(PREFIX.pack(content[:8], 1, len(text), xxhash.xxh3_64_intdigest(text)) + text + content[body:])


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x10
    path.write_bytes(content)
