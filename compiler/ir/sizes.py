"""Sizes that are known only at a call.

A size is an `int`, or else a `Dim`: a polynomial in named sizes, and in quotients, minima and maxima of sizes.
Arithmetic gives an `int` whenever it can, so fixed shapes never meet a `Dim`. Two questions are kept apart by name.
`provably` decides what is correct, and `hint` only chooses among things that all are. `==` asks whether two sizes are
the same expression. Whatever needs a number, or the truth of a comparison that could go either way, raises an error.
"""

import itertools
import json
import keyword
import math
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

from foldwise.compiler.errors import ArgumentError, UnsupportedError

LARGEST_SIZE = 2**31 - 1
USUAL_HINT = 128
_RESERVED = re.compile(r"min|max|size|true|false|inf|nan|bool|([iuf]|bf)\d+")  # words of IR text
_terms_left: ContextVar[int | None] = ContextVar("terms_left", default=None)
_assumed: ContextVar[frozenset[int]] = ContextVar("assumed", default=frozenset())


class OpenSizeError(UnsupportedError):
    """Something needs to know more of a size than its range tells. That may be whether `margin >= 0`."""

    def __init__(self, message: str, margin: int | None = None) -> None:
        super().__init__(message, hint="give the size a number in its input's shape, or narrow a file's with dims=")
        self.margin = margin


class Atom(ABC):
    """A factor that arithmetic cannot take apart."""

    least: int
    most: int
    text: str

    def __post_init__(self) -> None:
        self.__dict__["text"] = str(self)

    @abstractmethod
    def substitute(self, values: "Bindings") -> int: ...

    @property
    def size(self) -> int:
        return Dim.of({(self,): 1})

    def __hash__(self) -> int:
        return hash(self.text)


@dataclass(frozen=True)
class Symbol(Atom):
    name: str
    least: int = 0
    most: int = LARGEST_SIZE
    usual: int = USUAL_HINT
    """What schedules are chosen for."""

    __hash__ = Atom.__hash__

    def substitute(self, values: "Bindings") -> int:
        return self.size if (value := values.get(self)) is None else value

    def __str__(self) -> str:
        is_plain = self.name.isascii() and self.name.isidentifier() and not keyword.iskeyword(self.name)
        return self.name if is_plain and not _RESERVED.fullmatch(self.name) else f"size({json.dumps(self.name)})"


@dataclass(frozen=True)
class _Quotient(Atom):
    """Rounded down. The divisor is positive wherever the result is used."""

    dividend: int
    divisor: int

    __hash__ = Atom.__hash__

    def __post_init__(self) -> None:
        divisors = [max(end, 1) for end in limits(self.divisor)]
        corners = [end // divisor for end in limits(self.dividend) for divisor in divisors]
        self.__dict__.update(least=min(corners), most=max(corners), text=str(self))

    def substitute(self, values: "Bindings") -> int:
        divisor = substitute(self.divisor, values)
        return substitute(self.dividend, values) // (1 if divisor == 0 else divisor)

    def __str__(self) -> str:
        dividend, divisor = (str(x) if _is_one_factor(x) else f"({x})" for x in (self.dividend, self.divisor))
        return f"({dividend}//{divisor})"


@dataclass(frozen=True)
class _Extreme(Atom):
    is_max: bool
    options: tuple[int, int]

    __hash__ = Atom.__hash__

    def __post_init__(self) -> None:
        least, most = map(max if self.is_max else min, zip(*map(limits, self.options), strict=True))
        self.__dict__.update(least=least, most=most, text=str(self))

    def substitute(self, values: "Bindings") -> int:
        return (larger if self.is_max else smaller)(*(substitute(each, values) for each in self.options))

    def __str__(self) -> str:
        return f"{'max' if self.is_max else 'min'}({self.options[0]},{self.options[1]})"


Bindings: TypeAlias = Mapping[Symbol, int]
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]

# It has an integer's arithmetic, so to the type checker it is one. It must not be at run time, or `range` and NumPy
# would take it for some number.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Dim(_Integer):
    terms: Terms
    symbol: Symbol | None
    """The one that it is, as most sizes are."""
    _hash: int
    __array_ufunc__ = None

    @staticmethod
    def of(terms: Terms) -> int:
        if (left := _terms_left.get()) is not None:
            if left < len(terms):
                raise UnsupportedError("the sizes here are too complex to work out")
            _terms_left.set(left - len(terms))
        kept = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(kept):
            return kept.get((), 0)
        dim = Dim()
        dim.terms, dim._hash = kept, hash(frozenset(kept.items()))
        atoms, factor = next(iter(kept.items()))
        dim.symbol = atoms[0] if len(kept) == len(atoms) == factor == 1 and isinstance(atoms[0], Symbol) else None
        return dim

    def __add__(self, other: int) -> int:
        return _sum(self, other) if _is_size(other) else self._not_with(other)

    def __mul__(self, other: int) -> int:
        return _product(self, other) if _is_size(other) else self._not_with(other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + other * -1

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _floor_divide(self, other) if _is_size(other) else self._not_with(other)

    def __rfloordiv__(self, other: int) -> int:
        return _floor_divide(other, self) if _is_size(other) else self._not_with(other)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __abs__(self) -> int:
        return larger(self, -self)

    def __ge__(self, other: int) -> bool:
        return cast(bool, Comparison(self - other))

    def __le__(self, other: int) -> bool:
        return cast(bool, Comparison(other - self))

    def __gt__(self, other: int) -> bool:
        return cast(bool, Comparison(self - other - 1))

    def __lt__(self, other: int) -> bool:
        return cast(bool, Comparison(other - self - 1))

    def __bool__(self) -> bool:
        return provably(self > 0) or bool(self < 0) or bool(self > 0)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Dim) and self.terms == other.terms)

    def __hash__(self) -> int:
        return self._hash

    def _needs_number(self, *_: object) -> NoReturn:
        raise OpenSizeError(f"a number is needed here, but the size {self} is open")

    __index__ = __float__ = __truediv__ = __rtruediv__ = __pow__ = _needs_number

    def _not_with(self, other: object) -> int:
        return self._needs_number() if isinstance(other, float) else cast(int, NotImplemented)

    def __reduce__(self) -> Any:
        return Dim.of, (self.terms,)

    def __repr__(self) -> str:
        def term(monomial: Monomial) -> str:
            factor = self.terms[monomial]
            names = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [atom.text for atom in monomial]
            return "+-"[factor < 0] + "*".join(names)

        return "".join(map(term, sorted(self.terms, key=_order))).removeprefix("+")


@dataclass(frozen=True)
class Comparison:
    """Whether `margin >= 0`."""

    margin: int

    def __bool__(self) -> bool:
        for margin, holds in ((self.margin, True), (-1 - self.margin, False)):
            if _is_never_negative(margin) or margin in _assumed.get():
                return holds
        raise OpenSizeError(f"this depends on whether {self.margin} >= 0, which is open", self.margin)


@contextmanager
def limited_work(most_terms: int = 2**17) -> Iterator[None]:
    """For sizes from a file. A short expression can make a proof or a division take exponential time."""
    token = _terms_left.set(most_terms)
    try:
        yield
    finally:
        _terms_left.reset(token)


@contextmanager
def assuming(margins: Iterable[int]) -> Iterator[None]:
    """Decides the comparisons that have just these margins. What is built meanwhile must check them at each call."""
    token = _assumed.set(frozenset(margins))
    try:
        yield
    finally:
        _assumed.reset(token)


def provably(truth: bool) -> bool:
    """Whether a comparison holds for all sizes in their ranges. False only means that it was not shown."""
    found: object = truth
    return _is_never_negative(found.margin) if isinstance(found, Comparison) else truth


def possibly(truth: bool) -> bool:
    """Whether a comparison was not shown to fail. It suits validation, where some op's margins check the rest."""
    found: object = truth
    return not _is_never_negative(-1 - found.margin) if isinstance(found, Comparison) else truth


def hint(size: int) -> int:
    """A usual value of a size, or of anything counted by sizes. That of an open one is never 0."""
    if not isinstance(size, Dim):
        return size
    return abs(usually(size)) or 1


def usually(size: int) -> int:
    """Its value where each named size has its usual one."""
    return substitute(size, {each: each.usual for each in symbols_of(size)})


def is_open(*sizes: int) -> bool:
    return Dim in map(type, sizes)


def smaller(a: int, b: int) -> int:
    return a if provably(a <= b) else b if provably(b <= a) else _extreme(False, a, b)


def larger(a: int, b: int) -> int:
    return a if provably(a >= b) else b if provably(b >= a) else _extreme(True, a, b)


def ceil_div(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def divides(divisor: int, size: int) -> bool:
    """Provably."""
    return _long_division(size, divisor)[1] == 0 if is_open(divisor, size) else size % divisor == 0


@lru_cache(maxsize=2**14)
def common_factor(a: int, b: int) -> int:
    """The greatest common divisor of two numbers. Of open sizes, it is some common divisor that is not negative."""
    if not is_open(a, b):
        return math.gcd(a, b)
    if 0 in (a, b):
        return 1
    contents = [_content(a), _content(b)]
    shared = _content(contents[0] + contents[1] * _APART.size)
    low, high = sorted((size // content for size, content in zip((a, b), contents, strict=True)), key=magnitude)
    signed = [each for each in (low, -low) if provably(each >= 0)]
    return shared * signed[0] if signed and divides(low, high) else shared


def magnitude(size: int) -> tuple[int, int]:
    """A key that puts a size after each of its divisors."""
    return (max(map(len, size.terms)), math.gcd(*size.terms.values())) if isinstance(size, Dim) else (0, abs(size))


def is_below(size: int, extent: int) -> bool:
    """`provably(size < extent)`, given that `extent` is that of something which exists, and so has no factor of 0."""
    if provably(size < extent) or not isinstance(extent, Dim):
        return provably(size < extent)
    factors = [atom for atom in _factors(extent) if isinstance(atom, Symbol) and not atom.least]
    return bool(factors) and provably(substitute(extent - size, {each: each.size + 1 for each in factors}) > 0)


def substitute(size: int, values: Bindings) -> int:
    if not isinstance(size, Dim):
        return size
    if size.symbol:
        return values.get(size.symbol, size)
    total = 0
    for monomial, term in size.terms.items():
        for atom in monomial:
            term *= atom.substitute(values)
        total += term
    return total


@lru_cache(maxsize=2**14)
def symbols_of(size: int) -> frozenset[Symbol]:
    found: set[Symbol] = set()
    for atom in atoms_of(size):
        found |= {atom} if isinstance(atom, Symbol) else {each for part in parts_of(atom) for each in symbols_of(part)}
    return frozenset(found)


def in_order(symbols: Iterable[Symbol]) -> list[Symbol]:
    return sorted(set(symbols), key=lambda symbol: symbol.name)


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Dim) else {(): int(size)}


def atoms_of(size: int) -> list[Atom]:
    return sorted({atom for monomial in terms_of(size) for atom in monomial}, key=_text)


def parts_of(atom: Atom) -> tuple[int, int]:
    """The operands of a quotient, a minimum or a maximum."""
    return (atom.dividend, atom.divisor) if isinstance(atom, _Quotient) else cast(_Extreme, atom).options


def function_of(atom: Atom) -> str:
    return "floordiv" if isinstance(atom, _Quotient) else "max" if cast(_Extreme, atom).is_max else "min"


def limits(size: int) -> tuple[int, int]:
    """Numbers that it is never below, and never above."""
    least = most = 0
    for monomial, factor in terms_of(size).items():
        ends = [factor]
        for atom in monomial:
            ends = [end * limit for end in (min(ends), max(ends)) for limit in (atom.least, atom.most)]
        least, most = least + min(ends), most + max(ends)
    return least, most


_APART = Symbol("\0")  # keeps two terms from adding up


def _is_size(value: object) -> bool:
    return isinstance(value, Dim) or hasattr(value, "denominator")


@lru_cache(maxsize=2**14)
def _sum(a: int, b: int) -> int:
    total = dict(terms_of(a))
    for monomial, factor in terms_of(b).items():
        total[monomial] = total.get(monomial, 0) + factor
    return Dim.of(total)


@lru_cache(maxsize=2**14)
def _product(a: int, b: int) -> int:
    product: defaultdict[Monomial, int] = defaultdict(int)
    for (left, first), (right, second) in itertools.product(terms_of(a).items(), terms_of(b).items()):
        product[tuple(sorted(left + right, key=_text))] += first * second
    return Dim.of(product)


def _is_one_factor(size: int) -> bool:
    return size >= 0 if not isinstance(size, Dim) else size == atoms_of(size)[0].size


def _text(atom: Atom) -> str:
    return atom.text


def _order(monomial: Monomial) -> tuple[int, list[str]]:
    """Leading terms first. Multiplying two monomials by a third keeps their order, as division needs."""
    return -len(monomial), list(map(_text, monomial))


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _factors(size: int) -> Monomial:
    """The atoms that divide it."""
    shared, *others = terms_of(size)
    for monomial in others:
        shared = tuple((Counter(shared) & Counter(monomial)).elements())
    return shared


def _content(size: int) -> int:
    """The largest single term that divides it, of those that cannot be negative."""
    return Dim.of({tuple(atom for atom in _factors(size) if atom.least >= 0): math.gcd(*terms_of(size).values())})


@lru_cache(maxsize=2**14)
def _long_division(dividend: int, divisor: int) -> tuple[int, int]:
    """`(q, r)` with `dividend == q * divisor + r`, where the divisor's leading term divides no term of `r`."""
    lead = min(terms_of(divisor), key=_order)
    scale, quotient = terms_of(divisor)[lead], 0
    while True:
        for monomial in sorted(terms := terms_of(dividend), key=_order):
            if terms[monomial] and terms[monomial] % scale == 0 and (rest := _without(monomial, lead)) is not None:
                step = Dim.of({rest: terms[monomial] // scale})
                quotient, dividend = quotient + step, dividend - step * divisor
                break
        else:
            return quotient, dividend


@lru_cache(maxsize=2**14)
def _floor_divide(dividend: int, divisor: int) -> int:
    """Equal quotients get one form, whether they were written as rounding up or down, at once or in steps."""
    if provably(divisor < 0):
        return -dividend // -divisor
    quotient, rest = _long_division(dividend, divisor)
    if not is_open(rest, divisor) or rest == 0:
        return quotient + (rest and rest // divisor)
    if provably(rest >= 0) and is_below(rest, divisor):
        return quotient
    if provably(rest < 0) and is_below(-1 - rest, divisor):
        return quotient - 1
    if isinstance(divisor, Dim):
        return quotient + _Quotient(rest, divisor).size
    if len(ends := {end // divisor for end in limits(rest)}) == 1:
        return quotient + ends.pop()
    varying = {monomial: factor for monomial, factor in terms_of(rest).items() if monomial}
    if max(varying.values()) < 0:
        return quotient - (divisor - 1 - rest) // divisor
    offset, common = terms_of(rest).get((), 0), math.gcd(divisor, *varying.values())
    if common > 1:
        return quotient + (Dim.of(varying) // common + offset // common) // (divisor // common)
    match list(varying.items()):
        case [((_Quotient(inner, int(step)),), 1)]:
            return quotient + (inner + offset * step) // (step * divisor)
    return quotient + offset // divisor + _Quotient(Dim.of(varying) + offset % divisor, divisor).size


def _extreme(is_max: bool, a: int, b: int) -> int:
    first, second = sorted((a, b), key=str)
    return _Extreme(is_max, (first, second)).size


@lru_cache(maxsize=2**16)
def _is_never_negative(size: int) -> bool:
    if not isinstance(size, Dim) or limits(size)[0] >= 0:
        return isinstance(size, Dim) or size >= 0
    if substitute(size, {each: each.least for each in symbols_of(size)}) < 0:
        return False
    # As a polynomial in how far each atom is above its least value.
    shifted = sum(math.prod((atom.size + atom.least for atom in each), start=n) for each, n in size.terms.items())
    if min(terms_of(shifted).values()) >= 0:
        return True
    compound = [atom for atom in atoms_of(size) if not isinstance(atom, Symbol)]
    return bool(compound) and _holds_without(max(compound, key=lambda atom: len(atom.text)), size)


def _holds_without(atom: Atom, size: int) -> bool:
    """Whether `size >= 0` follows from the bounds that the atom's definition gives it."""
    factor, rest = _long_division(size, atom.size)
    if atom in atoms_of(factor):
        return False
    rises = _is_never_negative(factor)
    is_monotonic = rises or _is_never_negative(-factor)
    if isinstance(atom, _Extreme):
        is_either_enough = is_monotonic and rises == atom.is_max
        return (any if is_either_enough else all)(_is_never_negative(factor * each + rest) for each in atom.options)
    dividend, divisor = parts_of(atom)
    multiple = dividend - (divisor - 1) * rises  # a bound on `atom * divisor`
    return is_monotonic and provably(divisor > 0) and _is_never_negative(factor * multiple + (rest + 1) * divisor - 1)


def named(size: int | str) -> int:
    """A frontend's size, in which a string is the name of an open one."""
    if isinstance(size, str) and not size:
        raise ArgumentError("the name of an open size cannot be empty")
    return Symbol(size).size if isinstance(size, str) else size
