"""Symbolic sizes: lengths that are known only at run time, with integer arithmetic.

A `Free` size is a polynomial in a normal form, so `==` says whether two are always equal, and `a +
b - a` is `b` again. Sizes have no order; to choose a strategy, ask `usual` for the opt length.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tvm
from tvm import tirx
from tvm_ffi import ObjectConvertible, structural_map

# The opt length rides in the name, as in `tokens@128`, which alone survives TVM's passes.
_USUAL_MARK = "@"
_TYPICAL = 32  # For an axis with no opt length.


@dataclass(frozen=True)
class Axis:
    """One of Relax's symbolic variables."""

    identity: int
    variable: Any = field(compare=False)

    def __str__(self) -> str:
        return self.variable.name.partition(_USUAL_MARK)[0]


@dataclass(frozen=True)
class Quotient:
    left: Size
    right: Size

    def __str__(self) -> str:
        return f"({_bracketed(self.left)} // {_bracketed(self.right)})"


@dataclass(frozen=True)
class Minimum:
    left: Size
    right: Size

    def __str__(self) -> str:
        return f"min({self.left}, {self.right})"


Factor: TypeAlias = Axis | Quotient | Minimum
Product: TypeAlias = frozenset[tuple[Factor, int]]  # Each factor with its power.
_ONE: Product = frozenset()


@dataclass(frozen=True, repr=False)
class Free(ObjectConvertible):
    """A symbolic size. In a kernel it mixes with TIR expressions, as an int32."""

    terms: frozenset[tuple[Product, int]]

    def asobject(self) -> Any:
        return tirx.Cast("int32", expression(self))

    def __add__(self, other: Any) -> Any:
        if not _is_size(other):
            return self.asobject() + other
        return from_terms([*self.terms, *terms_of(other).items()])

    def __mul__(self, other: Any) -> Any:
        if not _is_size(other):
            return self.asobject() * other
        pairs = [(a, b) for a in self.terms for b in terms_of(other).items()]
        return from_terms(
            (frozenset((_powers(a) + _powers(b)).items()), m * n) for (a, m), (b, n) in pairs
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        return _divide(self, other) if _is_size(other) else self.asobject() // other

    def __rfloordiv__(self, other: Any) -> Any:
        return _divide(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __repr__(self) -> str:
        words = [
            " * ".join([str(count)] * (count != 1 or not factors) + list(map(str, factors)))
            for factors, count in _in_order(self)
        ]
        return " + ".join(words).replace("+ -", "- ").replace("- 1 * ", "- ")


Size: TypeAlias = int | Free
Sizes: TypeAlias = tuple[Size, ...]


def free_axis(name: str, usual: int | None = None) -> Free:
    return size_of(tirx.Var(name if usual is None else f"{name}{_USUAL_MARK}{usual}", "int64"))


def usual(size: Size) -> int:
    """The size at the opt shapes, to choose tiles and layouts. Results must not depend on it."""
    return evaluate(size, lambda axis: _usual_of(axis) or _TYPICAL)


def has_usual(size: Size) -> bool:
    """Whether the size has an opt length. A decoder's do not, since every call differs."""
    return all(_usual_of(axis) is not None for axis in axes_in(size))


def smaller(a: Size, b: Size) -> Any:
    if isinstance(difference := a - b, int):
        return a if difference <= 0 else b
    return alone(Minimum(*sorted((a, b), key=str)))


def size_of(value: Any) -> Any:
    """A TIR expression as a size. It raises `KeyError` for anything but plain arithmetic."""
    if isinstance(value, tirx.IntImm):
        return int(value)
    if isinstance(value, tvm.ir.Var):
        return alone(Axis(hash(value), value))
    return _OPERATIONS[type(value)](size_of(value.a), size_of(value.b))


def expression(size: Size) -> Any:
    """The size as an int64 expression for Relax. Equal sizes give identical expressions."""
    if not isinstance(size, Free):
        return tirx.const(int(size), "int64") if _is_size(size) else size

    def factor(x: Factor) -> Any:
        if isinstance(x, Axis):
            return x.variable
        kind = tirx.FloorDiv if isinstance(x, Quotient) else tirx.Min
        return kind(expression(x.left), expression(x.right))

    terms = (
        functools.reduce(operator.mul, [*map(factor, factors), expression(count)])
        for factors, count in _in_order(size)
    )
    return functools.reduce(operator.add, terms)


def substituted(node: Any, values: Mapping[Any, Any]) -> Any:
    """Any piece of TVM's IR, with these variables replaced."""
    return structural_map(node, (tvm.ir.Var, lambda x: values.get(x, x)), order="post")


def evaluate(size: Size, value_of: Callable[[Axis], Any], known: Mapping[Any, Size] = {}) -> Any:
    """The size with each axis replaced by its value, and each `known` factor by what it equals."""

    def factor(x: Factor) -> Any:
        if x in known:
            return evaluate(known[x], value_of, known)
        if isinstance(x, Axis):
            return value_of(x)
        left, right = (evaluate(each, value_of, known) for each in (x.left, x.right))
        return left // (right or 1) if isinstance(x, Quotient) else smaller(left, right)

    terms = terms_of(size).items()
    return sum(math.prod(map(factor, _powers(each).elements())) * count for each, count in terms)


def factors_in(size: Size) -> Iterator[Factor]:
    """Every factor in the size, nested ones included, in a fixed order."""
    for factors, _ in _in_order(size):
        for x in factors:
            yield x
            if not isinstance(x, Axis):
                yield from (*factors_in(x.left), *factors_in(x.right))


def axes_in(*sizes: Size) -> list[Axis]:
    return list(dict.fromkeys(x for size in sizes for x in factors_in(size) if isinstance(x, Axis)))


def alone(factor: Factor) -> Free:
    return Free(frozenset({(frozenset({(factor, 1)}), 1)}))


def terms_of(size: Size) -> dict[Product, int]:
    return dict(size.terms) if isinstance(size, Free) else {_ONE: int(size)}


def from_terms(terms: Iterable[tuple[Product, int]]) -> Any:
    totals: Counter[Product] = Counter()
    for product, count in terms:
        totals[product] += count
    kept = {product: count for product, count in totals.items() if count}
    return Free(frozenset(kept.items())) if kept.keys() - {_ONE} else kept.get(_ONE, 0)


def _divide(size: Size, divisor: Size) -> Any:
    """Floor division, simplified: exact parts are taken out, and nested quotients merged."""
    terms, ((product, count), *others) = terms_of(size), terms_of(divisor).items()
    if size == divisor:
        return 1
    if isinstance(divisor, Free):
        shared = _powers(product)
        if others or any(n % count or shared - _powers(each) for each, n in terms.items()):
            return alone(Quotient(size, divisor)) if size != 0 else 0
        return from_terms(
            (frozenset((_powers(x) - shared).items()), n // count) for x, n in terms.items()
        )
    if count < 0:
        return -size // -count
    whole = from_terms((x, n // count) for x, n in terms.items() if x == _ONE or n % count == 0)
    rest = size - whole * count
    if isinstance(rest, int):
        return whole
    if (common := math.gcd(count, *(n for x, n in rest.terms if x != _ONE))) > 1:
        return whole + rest // common // (count // common)
    for inner in factors_in(rest):
        if not isinstance(inner, Quotient) or not alone(inner).terms <= rest.terms:
            continue
        if isinstance(inner.right, int) and inner.right > 0:
            return whole + (inner.left + (rest - alone(inner)) * inner.right) // (
                inner.right * count
            )
    return whole + alone(Quotient(rest, count))


def _powers(product: Product) -> Counter[Factor]:
    return Counter(dict(product))


def _in_order(size: Size) -> list[tuple[list[Factor], int]]:
    terms = [(sorted(_powers(x).elements(), key=str), n) for x, n in terms_of(size).items()]
    return sorted(terms, key=lambda term: (term[1] < 0, not term[0], list(map(str, term[0]))))


def _usual_of(axis: Axis) -> int | None:
    digits = axis.variable.name.partition(_USUAL_MARK)[2]
    return int(digits) if digits.isdecimal() else None


def _is_size(value: Any) -> bool:
    return isinstance(value, Free) or not isinstance(value, tvm.ir.Expr)


def _bracketed(size: Size) -> str:
    return f"({size})" if " " in str(size) else str(size)


_OPERATIONS: dict[type, Callable[[Any, Any], Size]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: smaller,
    tirx.Max: lambda a, b: a + b - smaller(a, b),
}
