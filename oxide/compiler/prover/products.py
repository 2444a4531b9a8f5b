"""Which products the solver is told the signs of. The lemma is true of any product, so no choice here is unsound."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oxide.compiler.prover import terms
from oxide.compiler.prover.lemmas import divides, effort, quotients
from oxide.compiler.prover.terms import ONE, Term, monomials, primitive, quotient

_FIRST_PRODUCTS = 24
_MOST_PRODUCTS = 96
_MOST_STRIDES = 6


def _strides(term: Term) -> Iterator[Term]:
    """What may be the length of a row, in a polynomial that is a flat index."""
    coefficients: dict[Term, list[tuple[int, Term]]] = {}
    for monomial, factor in monomials(term).items():
        varying = [atom for atom in terms.factors(monomial) if terms.varies(atom)]
        fixed = [atom for atom in terms.factors(monomial) if not terms.varies(atom)]
        if varying:
            coefficients.setdefault(terms.product(varying), []).append((factor, terms.product(fixed)))
        if monomial.op == "mul":
            yield from fixed or sorted(varying, key=effort)[:1]
    yield from (primitive(terms.total(parts)) for parts in coefficients.values())


def _without_constant(term: Term) -> Term:
    return primitive(term - monomials(term).get(ONE, 0))


def _factorings(term: Term, found: dict[tuple[Term, Term], None], most: int) -> None:
    """Add each way to read a polynomial as `stride * rows + rest`, and then likewise `rows` and `rest`."""
    if not any(monomial.op == "mul" for monomial in monomials(term)):
        return
    readings = [(stride, quotient(term, stride)) for stride in dict.fromkeys(_strides(term)) if not stride.is_const]
    # The innermost stride is a factor of the most monomials.
    for stride, rows in sorted(readings, key=lambda reading: -len(monomials(reading[1]))):
        if rows.is_const or (stride, primitive(rows)) in found or len(found) > most:
            continue
        found[stride, primitive(rows)] = found[stride, _without_constant(rows)] = None
        _factorings(rows, found, most)
        _factorings(term - stride * rows, found, most)


def first_products(formula: Term, seen: Sequence[Term]) -> list[tuple[Term, Term]]:
    """The products whose signs settle most questions: in the equations asserted outright, and in like divisions."""
    found: dict[tuple[Term, Term], None] = {}
    for test in terms.conjuncts(formula):
        if test.op == "eq":
            _factorings(test.args[0], found, _FIRST_PRODUCTS)
    pairs = itertools.combinations(quotients(seen), 2)
    differences = ((x.args[1], x - y) for x, y in pairs if x.args[1] is y.args[1])
    return [*found, *itertools.islice(differences, _FIRST_PRODUCTS)]


def more_products(seen: Sequence[Term]) -> list[tuple[Term, Term]]:
    """Each monomial, the products in every comparison, and the differences between multiples of one stride."""
    found: dict[tuple[Term, Term], None] = {}
    products = [term for term in seen if term.op == "mul"]
    for monomial in products:
        found.update(((atom, quotient(monomial, atom)), None) for atom in monomial.args)
    for term in seen:
        if term.op in ("eq", "le"):
            _factorings(term.args[0], found, _MOST_PRODUCTS)
    rows: dict[Term, list[Term]] = {}
    for stride, multiple in found:
        rows.setdefault(stride, []).append(multiple)
    squares = [term.args[0] for term in products if term.args == (term.args[0],) * 2]
    pairs = [(x + y, x - y) for x, y in itertools.combinations(squares, 2)]
    for stride, multiples in rows.items():
        pairs += [(stride, primitive(x - y)) for x, y in itertools.combinations(multiples[:12], 2)]
    return list(dict.fromkeys([*found, *(pair for pair in pairs if not pair[1].is_const)]))[: 4 * _MOST_PRODUCTS]


class Reading(NamedTuple):
    """A polynomial as `stride * rows + rest`. It is 0 if `rows` and `rest` are, and perhaps only then."""

    stride: Term
    rows: Term
    rest: Term


def readings(formula: Term) -> list[Reading]:
    """Ways to read as flat indices the equations that are asserted outright, and the differences of like ones."""
    found: dict[Reading, None] = {}
    for term in [*_equations(formula), *differences(formula)]:
        _read(term, found)
    return list(found)


def _equations(formula: Term) -> list[Term]:
    return [test.args[0] for test in terms.conjuncts(formula) if test.op == "eq" and terms.varies(test)]


def differences(formula: Term) -> Iterator[Term]:
    """Polynomials that are 0 wherever a formula holds: the differences of those of its equations that are alike."""
    for x, y in itertools.combinations(_equations(formula), 2):
        shared = len(monomials(x).keys() & monomials(y).keys() - {ONE})
        if shared and (len(x.args) == len(y.args) or 2 * shared >= min(len(x.args), len(y.args))):
            yield min(x - y, x + y, key=lambda gap: len(monomials(gap)))


def _read(term: Term, found: dict[Reading, None]) -> None:
    if term.op != "sum" or len(found) > _FIRST_PRODUCTS:
        return
    for reading in itertools.islice((one for one in flat_readings(term) if one.rows.op == "sum"), 3):
        if reading not in found:
            found[reading] = None
            _read(reading.rows, found)
            _read(reading.rest, found)
    found.update(dict.fromkeys(_slopes(_cleared(term))))


def flat_readings(term: Term) -> Iterator[Reading]:
    """A polynomial read by each stride that it may have: those of the most monomials first, and the constants last."""
    parts = monomials(term)
    shared = [atom for atom, count in Counter(x for part in parts for x in terms.factors(part)).items() if count > 1]
    guesses = [*_strides(term), *shared, *(primitive(quotient(term, atom)) for atom in shared if terms.varies(atom))]
    strides = map(_upright, guesses)
    found = [(stride, quotient(term, stride)) for stride in dict.fromkeys(strides) if not stride.is_const]
    found.sort(key=lambda reading: -len(monomials(reading[1])))
    scales = sorted({abs(factor) for part, factor in parts.items() if part is not ONE}, reverse=True)
    bases = [base for base in dict.fromkeys(itertools.accumulate(scales, math.gcd)) if base > math.gcd(*scales)]
    found = found[:_MOST_STRIDES] + [(stride, quotient(term, stride)) for stride in map(terms.const, reversed(bases))]
    for stride, rows in found:
        if not rows.is_const:
            if not stride.is_const and (scale := math.gcd(*monomials(rows).values())) > 1:
                yield Reading(stride * scale, quotient(rows, terms.const(scale)), term - stride * rows)
            yield Reading(stride, rows, term - stride * rows)


def _upright(stride: Term) -> Term:
    """A polynomial or its negative, whichever is more like a size."""
    parts = [
        (not terms.varies(part), part.high, factor) for part, factor in monomials(stride).items() if part is not ONE
    ]
    return -stride if stride.high <= 0 or (stride.low < 0 and max(parts)[2] < 0) else stride


def _cleared(term: Term) -> Term:
    """A multiple of a polynomial, in which each exact quotient by a constant has given way to its dividend."""
    for part in monomials(term):
        if part.op == "floordiv" and divides(part.args[1], part.args[0]):
            factor = monomials(term)[part]
            rest = term - part * factor
            common = math.gcd(factor, part.args[1].low)
            term = rest * (part.args[1].low // common) + part.args[0] * (factor // common)
    return term


def _slopes(term: Term) -> Iterator[Reading]:
    """A polynomial divided by `x - y`, where it has powers of both, as two triangular numbers' difference does."""
    raised = dict.fromkeys(x for part in monomials(term) for x, n in Counter(terms.factors(part)).items() if n > 1)
    for x, y in itertools.combinations([atom for atom in raised if terms.varies(atom)][:4], 2):
        slope, rest = terms.ZERO, term
        while (part := quotient(rest, x)) is not terms.ZERO:
            slope, rest = slope + part, rest - part * (x - y)
        yield Reading(slope, x - y, rest)
