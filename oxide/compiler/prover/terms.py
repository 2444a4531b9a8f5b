"""Expressions over unbounded integers, kept in a normal form and each with an interval that holds its value.

Sums and products are expanded into polynomials over *atoms*, which are the other integer terms. Equal terms are
one object, so `is` compares them. Every operation is total, and a term's interval holds for all values of its
symbols, so a constructor may fold whatever the intervals decide.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from oxide.compiler.analysis.intervals import EXACT, Interval, join

Kind: TypeAlias = Literal["launch", "block", "thread", "iteration", "data", "approximate"]
"""What fixes a symbol's value: the launch, the thread's place, a loop's iteration, the contents of memory, or nothing
that the prover follows exactly."""

_VARYING = frozenset({"block", "thread", "iteration"})
_ORDER = operator.attrgetter("order")
_BOOLEAN = frozenset({"true", "false", "le", "eq", "not", "all", "any"})


@dataclass(eq=False, repr=False)
class Symbol:
    """An unknown integer, or an unknown function to integers. Two are equal only if they are the same object."""

    name: str
    kind: Kind
    low: int
    high: int
    origin: object = None
    """The launch's quantity or the statement that it stands for."""
    size: Term | None = None
    """A bound on its magnitude, as a polynomial in the launch's sizes."""
    power: bool = False
    """Whether it is always zero or a power of two."""
    slope: int | None = None
    """If set, it never falls as its first argument grows, and rises by at most this much for each step."""

    def __call__(self, *arguments: Term) -> Term:
        if self.low == self.high:
            return const(self.low)
        return _make("apply", arguments, self, self.low, self.high)


class Term:
    """An integer or a truth value. Only the functions of this module make one."""

    __slots__ = ("__weakref__", "args", "data", "high", "low", "op", "order", "symbols", "varies")

    def __init__(self, op: str, args: tuple[Term, ...], data: Any, low: int, high: int) -> None:
        self.op = op
        self.args = args
        self.data = data
        self.low = low
        self.high = high
        own = frozenset([data] if op == "apply" else ())
        self.symbols: frozenset[Symbol] = own.union(*[argument.symbols for argument in args])
        self.varies: bool = (op == "apply" and data.kind in _VARYING) or True in [part.varies for part in args]
        # Sorting by structure rather than by address makes the solver's input, and so each verdict, repeat.
        salt = zlib.crc32((data.name if op == "apply" else op).encode())
        self.order: int = hash((salt, low, high, data if op == "sum" else 0, *[argument.order for argument in args]))

    @property
    def is_bool(self) -> bool:
        return self.op in _BOOLEAN

    @property
    def is_const(self) -> bool:
        return self.low == self.high

    @property
    def interval(self) -> Interval:
        return self.low, self.high

    def __add__(self, other: Term | int) -> Term:
        return total([(1, self), (1, _term(other))])

    def __sub__(self, other: Term | int) -> Term:
        return total([(1, self), (-1, _term(other))])

    def __neg__(self) -> Term:
        return total([(-1, self)])

    def __mul__(self, other: Term | int) -> Term:
        other = _term(other)
        if self.is_const or other.is_const:
            return total([(self.low, other) if self.is_const else (other.low, self)])
        pairs = ((a, b, x * y) for a, x in monomials(self).items() for b, y in monomials(other).items())
        return total((factor, product(factors(a) + factors(b))) for a, b, factor in pairs)

    def __le__(self, other: Term | int) -> Term:
        return _at_most_zero(self - other)

    def __lt__(self, other: Term | int) -> Term:
        return _at_most_zero(total([(1, self), (-1, _term(other)), (1, ONE)]))

    def __ge__(self, other: Term | int) -> Term:
        return _term(other) <= self

    def __gt__(self, other: Term | int) -> Term:
        return _term(other) < self

    def __and__(self, other: Term) -> Term:
        return all_of([self, other])

    def __or__(self, other: Term) -> Term:
        return any_of([self, other])

    def __invert__(self) -> Term:
        match self.op:
            case "true" | "false":
                return FALSE if self is TRUE else TRUE
            case "le":
                return self.args[0] > 0
            case "not":
                return self.args[0]
            case "any":
                return all_of(~argument for argument in self.args)
        return _make("not", (self,), None, 0, 1)

    def __repr__(self) -> str:
        if self.op == "sum":
            return "(" + " + ".join(f"{factor}*{monomial}" for monomial, factor in monomials(self).items()) + ")"
        name = self.data.name if self.op == "apply" else str(self.low) if self.op == "const" else self.op
        return name + (f"({', '.join(map(repr, self.args))})" if self.args else "")


_interned: weakref.WeakValueDictionary[tuple[object, ...], Term] = weakref.WeakValueDictionary()


def _make(op: str, args: tuple[Term, ...], data: object, low: int, high: int) -> Term:
    key = (op, args, data)
    term = _interned.get(key)
    if term is None:
        term = _interned[key] = Term(op, args, data, low, high)
    return term


def atom(op: str, args: tuple[Term, ...], low: int, high: int, data: object = None) -> Term:
    """An integer operation that the normal form does not look into, given the interval of its value."""
    return const(low) if low == high else _make(op, args, data, low, high)


def const(value: int) -> Term:
    return _make("const", (), value, value, value)


def _term(value: Term | int) -> Term:
    return value if isinstance(value, Term) else const(value)


ZERO, ONE = const(0), const(1)
FALSE, TRUE = _make("false", (), None, 0, 0), _make("true", (), None, 1, 1)


def ordered(terms: Iterable[Term]) -> tuple[Term, ...]:
    return tuple(sorted(terms, key=_ORDER))


def monomials(term: Term) -> dict[Term, int]:
    """Each monomial's coefficient. The constant part is the coefficient of `ONE`."""
    if term.op == "sum":
        return dict(zip(term.args, term.data, strict=True))
    if term.op == "const":
        return {ONE: term.low} if term.low else {}
    return {term: 1}


def factors(monomial: Term) -> tuple[Term, ...]:
    return monomial.args if monomial.op == "mul" else () if monomial is ONE else (monomial,)


def product(atoms: Sequence[Term]) -> Term:
    if len(atoms) < 2:
        return atoms[0] if atoms else ONE
    args = ordered(atoms)
    if known := _interned.get(("mul", args, None)):
        return known
    return _make("mul", args, None, *functools.reduce(EXACT["mul"], (factor.interval for factor in atoms)))


def total(parts: Iterable[tuple[int, Term]]) -> Term:
    """The sum of some multiples of terms."""
    found: dict[Term, int] = {}
    for scale, term in parts:
        for monomial, factor in monomials(term).items():
            found[monomial] = found.get(monomial, 0) + scale * factor
    return polynomial(found)


def polynomial(coefficients: Mapping[Term, int]) -> Term:
    kept = ordered([monomial for monomial, factor in coefficients.items() if factor])
    scales = tuple([coefficients[monomial] for monomial in kept])
    if scales == (1,):
        return kept[0]
    low = high = 0
    for scale, part in zip(scales, kept, strict=True):
        low += scale * (part.low if scale > 0 else part.high)
        high += scale * (part.high if scale > 0 else part.low)
    return atom("sum", kept, low, high, scales)


def primitive(term: Term) -> Term:
    """A polynomial without its common factor, and with a fixed sign."""
    parts = monomials(term)
    leading = next((factor for part, factor in parts.items() if part is not ONE), 0)
    divisor = math.gcd(*parts.values()) * (1 if leading > 0 else -1)
    return polynomial({part: factor // divisor for part, factor in parts.items()}) if leading else ZERO


def cofactor(monomial: Term, divisor: Term) -> Term | None:
    """A monomial divided by another, if it is a multiple of it."""
    rest = list(factors(monomial))
    for factor in factors(divisor):
        if factor not in rest:
            return None
        rest.remove(factor)
    return product(rest)


def quotient(term: Term, divisor: Term) -> Term:
    """The part of a polynomial that is a multiple of `divisor`, divided by it."""
    leading, scale = max(monomials(divisor).items(), key=lambda item: len(factors(item[0])))
    parts = ((cofactor(part, leading), factor) for part, factor in monomials(term).items() if factor % scale == 0)
    return total((factor // scale, rest) for rest, factor in parts if rest)


def _divided(term: Term) -> tuple[dict[Term, int], int, int]:
    """A polynomial as `divisor * variable part + constant`, with the largest divisor."""
    parts = monomials(term)
    constant = parts.pop(ONE, 0)
    divisor = math.gcd(*parts.values())
    return {monomial: factor // divisor for monomial, factor in parts.items()}, divisor, constant


def _at_most_zero(term: Term) -> Term:
    if term.high <= 0 or term.low > 0:
        return TRUE if term.high <= 0 else FALSE
    parts, divisor, constant = _divided(term)
    reduced = {**parts, ONE: -(-constant // divisor)}
    return _by_cases(term, _at_most_zero) or _make("le", (polynomial(reduced),), None, 0, 1)


def equal(left: Term, right: Term | int) -> Term:
    term = left - right
    if term.is_const or term.low > 0 or term.high < 0:
        return TRUE if term is ZERO else FALSE
    parts, divisor, constant = _divided(term)
    if constant % divisor:
        return FALSE
    term = polynomial({**parts, ONE: constant // divisor})
    signed = term if next(iter(parts.values())) > 0 else -term
    return _by_cases(term, lambda case: equal(case, 0)) or _make("eq", (signed,), None, 0, 1)


def _by_cases(term: Term, test: Callable[[Term], Term]) -> Term | None:
    """A comparison of a choice between two constants, as a truth value. It undoes `as_integer`."""
    parts = monomials(term)
    constant = parts.pop(ONE, 0)
    (choice, factor), *others = parts.items()
    if others or choice.op != "ite" or not (choice.args[1].is_const and choice.args[2].is_const):
        return None
    condition, then, otherwise = choice.args
    return ite(condition, test(then * factor + constant), test(otherwise * factor + constant))


def _connect(op: str, terms: Iterable[Term], neutral: Term, decisive: Term) -> Term:
    parts = {part for term in terms for part in (term.args if term.op == op else (term,))} - {neutral}
    if decisive in parts or any(part.op == "not" and part.args[0] in parts for part in parts):
        return decisive
    if len(parts) < 2:
        return parts.pop() if parts else neutral
    if len(parts) == 2 and all(part.op == "le" for part in parts) and ~next(iter(parts)) in parts:
        return decisive
    return _make(op, ordered(parts), None, 0, 1)


def all_of(terms: Iterable[Term]) -> Term:
    return _connect("all", terms, TRUE, FALSE)


def any_of(terms: Iterable[Term]) -> Term:
    return _connect("any", terms, FALSE, TRUE)


def either(conditions: Iterable[Term]) -> Term:
    """A disjunction of at least one case, with the conjuncts that they all share drawn out in front."""
    cases = [set(conjuncts(condition)) for condition in conditions]
    common = set.intersection(*cases)
    return all_of(common) & any_of(all_of(case - common) for case in cases)


def implies(condition: Term, consequence: Term) -> Term:
    return ~condition | consequence


def conjuncts(term: Term) -> tuple[Term, ...]:
    return term.args if term.op == "all" else () if term is TRUE else (term,)


def ite(condition: Term, then: Term, otherwise: Term) -> Term:
    """`then if condition else otherwise`. What the two have in common is moved out of the choice."""
    if condition.is_const or then is otherwise:
        return otherwise if condition is FALSE else then
    if then.is_bool:
        if then is TRUE or then is condition:
            return condition | otherwise
        if otherwise is FALSE or otherwise is condition:
            return condition & then
        return ~condition | then if otherwise is TRUE else (condition & then) | (~condition & otherwise)
    if (gap := then - otherwise).is_const:
        return otherwise + atom("ite", (condition, ONE, ZERO), 0, 1) * gap
    others = monomials(otherwise)
    common = polynomial({part: factor for part, factor in monomials(then).items() if others.get(part) == factor})
    then, otherwise = then - common, otherwise - common
    return common + atom("ite", (condition, then, otherwise), *join(then.interval, otherwise.interval))


def as_integer(term: Term) -> Term:
    return ite(term, ONE, ZERO) if term.is_bool else term


def subterms(roots: Iterable[Term], skip: Callable[[Term], bool] = lambda _: False) -> Iterator[Term]:
    """Each distinct term within some terms, after its arguments, leaving out whole those that `skip` accepts."""
    seen: set[Term] = set()
    pending = [(root, False) for root in roots]
    while pending:
        term, expanded = pending.pop()
        if expanded:
            yield term
        elif term not in seen and not skip(term):
            seen.add(term)
            pending.append((term, True))
            pending.extend((argument, False) for argument in term.args)


def symbols_of(terms: Iterable[Term]) -> frozenset[Symbol]:
    return frozenset().union(*(term.symbols for term in terms))


def varies(term: Term) -> bool:
    """Whether a term may differ between two threads of a launch, or between two iterations of a loop."""
    return term.varies
