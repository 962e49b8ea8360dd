"""A line's elements as integers that sort as they do, each with its place in the line, and a binary heap of those."""

from dataclasses import dataclass

from tvm import tirx

from foldwise.compiler.codegen.function import Function
from foldwise.compiler.codegen.terms import Term, bits_as, convert, equal, i64, is_nan, least, quotient, select
from foldwise.compiler.ir import DType
from foldwise.compiler.ir.sizes import LARGEST_SIZE, provably
from foldwise.compiler.kernels.expressions import Buffer

Entry = list[Term]
"""Integers that compare as a sort would compare the element and then its place. Where both fit one, there is one."""


def words_in_entry(dtype: DType, length: int) -> int:
    return 1 if dtype.itemsize <= 4 and provably(length <= LARGEST_SIZE) else 2


@dataclass(frozen=True)
class Entries:
    function: Function
    memory: Buffer
    start: Term
    words: int

    def entry(self, value: Term, dtype: DType, place: Term, descending: bool) -> Entry:
        key, place = _ordered(self.function, value, dtype.arithmetic), convert(place, "int64")
        key = ~key if descending else key
        return [self.function.bind(each, is_data=True) for each in ([key << 32 | place], [key, place])[self.words - 1]]

    def place_of(self, entry: Entry) -> Term:
        return entry[-1] & i64(2**32 - 1) if self.words == 1 else entry[-1]

    def __getitem__(self, position: Term | int) -> Entry:
        first = self.start + self.words * i64(position)
        return [self.function.bind(self.function.read(self.memory, first + each)) for each in range(self.words)]

    def __setitem__(self, position: Term | int, entry: Entry) -> None:
        for number, word in enumerate(entry):
            self.function.write(self.memory, self.start + self.words * i64(position) + number, word)

    def is_before(self, a: Entry, b: Entry) -> Term:
        return a[0] < b[0] if self.words == 1 else select(equal(a[0], b[0]), a[1] < b[1], a[0] < b[0])


@dataclass(frozen=True)
class Heap(Entries):
    """Its root is the entry that a sort would put first, or else last."""

    root_is_first: bool

    def is_above(self, a: Entry, b: Entry) -> Term:
        return self.is_before(a, b) if self.root_is_first else self.is_before(b, a)

    def arrange(self, size: Term | int) -> None:
        with self.function.loop(half := quotient(size, 2)) as done:
            position = self.function.bind(half - 1 - done)
            self.sink(position, self[position], size)

    def pop(self, size: Term) -> Entry:
        """`size` is that which is left."""
        root = self[0]
        self.sink(0, self[size], size)
        return root

    def sink(self, position: Term | int, entry: Entry, size: Term | int) -> None:
        """Puts `entry` in the place of the one at `position`, or further down."""
        function = self.function
        hole, stop = function.variable(i64(position)), function.variable(i64(size))
        with function.repeat_while(2 * hole.get() + 1 < stop.get()):
            left = function.bind(2 * hole.get() + 1)
            is_right = self.is_above(self[least(left + 1, i64(size) - 1)], self[left])
            child = function.bind(left + convert(is_right, "int64"), is_data=True)  # a branch would be mispredicted
            with function.when(self.is_above(higher := self[child], entry)):
                self[hole.get()] = higher
                hole.set(child)
            with function.otherwise():
                stop.set(i64(0))
        self[hole.get()] = entry


def _ordered(function: Function, value: Term, dtype: DType) -> Term:
    """An i64 in the range of a signed integer of the same width. NaN is the largest, and the two zeros are equal."""
    largest = i64(2 ** (8 * dtype.itemsize - 1) - 1)
    if not dtype.is_float:
        wide = convert(value, "int64")
        return wide if dtype.is_signed else wide ^ ~largest if dtype.itemsize == 8 else wide + ~largest
    bits = function.bind(convert(bits_as(value, f"int{8 * dtype.itemsize}"), "int64"), is_data=True)
    return select(is_nan(value), largest, tirx.Select(bits < 0, -(bits & largest), bits))
