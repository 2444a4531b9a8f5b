"""Cheap rewriting of a query, which settles the commonest ones without the solver."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Sequence

from oxide.compiler.prover import terms
from oxide.compiler.prover.arithmetic import Substitution
from oxide.compiler.prover.terms import FALSE, ONE, Symbol, Term, all_of, conjuncts, monomials
from oxide.compiler.prover.world import bounds_under

_ROUNDS = 4
_DRAWS = 128
_EARLY = 63


def _digits(test: Term) -> Term:
    """Split `256 * a + b == 0` into `a == 0` and `b == 0`, where `b` cannot reach 256."""
    if test.op != "eq":
        return test
    parts = monomials(test.args[0])
    constant = parts.pop(ONE, 0)
    by_size = sorted(parts, key=lambda part: -abs(parts[part]))
    for count in range(1, len(by_size)):
        base = math.gcd(*(parts[part] for part in by_size[:count]))
        rest = terms.polynomial({part: parts[part] for part in by_size[count:]}) + constant
        least, most = -(-rest.low // base), rest.high // base
        if least >= most:
            return _digits(terms.equal(rest, least * base)) & _digits(terms.equal(test.args[0] - rest, -least * base))
    return test


def _is_variable(term: Term) -> bool:
    return term.op == "apply" and not term.args


def _within(old: Symbol, low: int, high: int) -> Term:
    return Symbol(old.name, old.kind, low, high, old.origin, power=old.power)()


def _replacements(formula: Term) -> dict[Term, Term] | None:
    """A simpler term for each variable that the formula equates or bounds, or `None` if it cannot hold."""
    found: dict[Term, Term] = {}
    for test in conjuncts(formula):
        parts = monomials(test.args[0]) if test.op == "eq" else {}
        if sorted(parts.values()) == [-1, 1] and all(map(_is_variable, parts)):
            x, y = sorted(parts, key=lambda term: (term.high - term.low, term.data.name))
            if y.low <= x.low and x.high <= y.high and x not in found and y not in found.values():
                found[y] = x
    if found:
        return found
    bounds = [test for test in conjuncts(formula) if test.op in ("le", "eq") and len(test.symbols) == 1]
    for variable in dict.fromkeys(part for test in bounds for part in monomials(test.args[0]) if _is_variable(part)):
        low, high = bounds_under(variable, all_of(test for test in bounds if test.symbols == variable.symbols))
        if low > high:
            return None
        if (low, high) != (variable.low, variable.high) and not (variable.data.power and low == high):
            found[variable] = _within(variable.data, low, high)
    return found


def simplify(formula: Term, shown: Sequence[Term]) -> tuple[Term, Sequence[Term]]:
    """A formula that is satisfiable exactly if this one is, and what some terms become in it."""
    for _ in range(_ROUNDS):
        formula = all_of(map(_digits, conjuncts(formula)))
        replacements = _replacements(formula)
        if not replacements:
            return FALSE if replacements is None else formula, shown
        replace = Substitution(replacements)
        formula = replace(formula)
        shown = shown if formula is FALSE else [replace(term) for term in shown]
    return formula, shown


def with_small_sizes(formula: Term, shown: Sequence[Term]) -> Iterator[tuple[Term, Sequence[Term]]]:
    """Stronger formulas, in each of which the launch's sizes that are multiplied or divided by are small constants.

    That leaves most queries linear, or with few values to try. The sizes are drawn at random, but alike on every run.
    """
    found = list(terms.subterms([formula]))
    roots = [term for term in found if term.op == "mul"]
    roots += [term.args[1] for term in found if term.op in ("floordiv", "mod")]
    sizes = terms.ordered(term for term in terms.subterms(roots) if _is_variable(term) and term.data.kind == "launch")
    places = (term for term in terms.subterms(roots) if _is_variable(term) and terms.varies(term))
    early = {place: _within(place.data, place.low, min(place.high, place.low + _EARLY)) for place in places}
    required = all_of(test for test in conjuncts(formula) if not terms.varies(test))
    divisors = {term.args[1].low for term in found if term.op in ("floordiv", "mod") and term.args[1].is_const}
    draw, tried = random.Random(0), set()
    for attempt in range(_DRAWS if sizes else 0):
        scales = [1, *sorted(divisors), *([2, 4, 8, 16, 32] if attempt > _DRAWS // 16 else [])]
        choices = (draw.choice(scales) * draw.choice((1, 2, 2, 3, 3, 4, 5)) for _ in sizes)
        values = tuple(min(max(choice, size.low), size.high) for size, choice in zip(sizes, choices, strict=True))
        if values in tried or any(size.data.power and n.bit_count() > 1 for size, n in zip(sizes, values, strict=True)):
            continue
        tried.add(values)
        replace = Substitution(early | dict(zip(sizes, map(terms.const, values), strict=True)))
        if replace(required) is not FALSE:
            yield simplify(replace(formula), [replace(term) for term in shown])


def in_small_launches(formula: Term, shown: Sequence[Term]) -> tuple[Term, Sequence[Term]]:
    """A stronger formula, about so few values that a counterexample among them is easily found."""
    small = {}
    for variable in filter(_is_variable, terms.subterms([formula])):
        symbol: Symbol = variable.data
        is_length = isinstance(symbol.origin, tuple) and symbol.origin[0] in ("shape", "dynamic_length")
        low = min(max(symbol.low, 0), symbol.high)
        small[variable] = _within(symbol, low, min(symbol.high, low + (4096 if is_length else 4)))
    replace = Substitution(small)
    return simplify(replace(formula), [replace(term) for term in shown])
