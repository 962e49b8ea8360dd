"""The keys from which a call's random ops draw."""

import itertools
import secrets

import numpy as np
import xxhash

from foldwise.compiler.ir import Array


class Dice:
    def __init__(self, seed: int | None = None) -> None:
        self._seed, self._calls = None if seed is None else int(seed), itertools.count()

    def throw(self) -> Array:
        """The first key is for ops that have no seed of their own. With no seed here either, forks do not share it."""
        repeatable = xxhash.xxh3_64_intdigest(f"{self._seed} {next(self._calls)}".encode())
        return np.array([secrets.randbits(64) if self._seed is None else repeatable, repeatable], np.uint64)
