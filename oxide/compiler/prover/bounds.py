"""Proves that a polynomial is not negative from the inequalities that a formula states, with no solver.

A proof is a sum: the polynomial, times a positive number, is some of the inequalities, each times a product of atoms
that are not negative, plus a rest that is plainly not negative. The search cancels one harmful monomial at a time, as
one bounds `y * width + x` by hand: `x` is at most `width - 1`, and then `y` is at most `height - 1`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from oxide.compiler.prover import arithmetic, terms
from oxide.compiler.prover.terms import Term, all_of, conjuncts, factors, monomials
from oxide.compiler.prover.world import bounds_under

_Monomial: TypeAlias = tuple[int, ...]
"""The numbers of its atoms, in order. The search makes many polynomials, and terms would cost ten times as much."""
_Polynomial: TypeAlias = dict[_Monomial, int]

_MOST_STEPS = 32
_MOST_DEPTH = 12
_MOST_NEW = 2
"""How many monomials that differ between threads a step may bring in."""
_FEW = 1 << 12


class _Fact(NamedTuple):
    number: int
    polynomial: _Polynomial
    monomial: _Monomial
    """The one to cancel."""


class StatedBounds:
    def __init__(self, formula: Term, charge: Callable[[int], None]) -> None:
        """`charge` is told of each step."""
        self._formula, self._charge, self._steps = formula, charge, 0
        self._numbers: dict[Term, int] = {}
        self._atoms: list[Term] = []
        self._intervals: list[tuple[int, int]] = []
        self._signless: set[int] = set()
        self._moving: set[int] = set()
        self._proved: dict[Term, bool] = {}
        self._stated = [-test.args[0] for test in conjuncts(formula) if test.op == "le"]
        facts = [*self._stated, *(fact for atom in terms.subterms([formula]) for fact in self._by_definition(atom))]
        facts += _doublings(formula, self._stated)
        facts += [part for fact in self._stated for part in _unclipped(fact)]
        self._simple = all_of(fact >= 0 for fact in facts if _is_simple(fact))
        self._facts: dict[tuple[int, bool], list[_Fact]] = {}
        """By the first atom of the monomial, and by whether it is added."""
        for number, fact in enumerate(sorted((self._read(fact) for fact in facts if not _is_simple(fact)), key=len)):
            for part, factor in fact.items():
                for atom in part[:1]:
                    self._facts.setdefault((atom, factor > 0), []).append(_Fact(number, fact, part))

    def imply(self, claim: Term) -> bool:
        """Whether a conjunction of inequalities is shown to hold."""
        return all(test.op == "le" and self.is_natural(-test.args[0]) for test in conjuncts(claim))

    def is_natural(self, term: Term) -> bool:
        """Whether a polynomial is shown not to be negative."""
        if term.low >= 0 or term.high < 0:
            return term.low >= 0
        if term not in self._proved:
            self._steps = _MOST_STEPS
            self._proved[term] = self._search(self._read(term), ())
            self._charge(_MOST_STEPS - self._steps)
        return self._proved[term]

    def _is_positive(self, term: Term) -> bool:
        return term.low > 0 or term - 1 in self._stated

    def _by_definition(self, atom: Term) -> list[Term]:
        """What is not negative because of what an atom is."""
        if atom.op == "min":
            return [operand - atom for operand in atom.args]
        if atom.op not in ("mod", "floordiv") or not self._is_positive(atom.args[1]):
            return []
        a, b = atom.args
        if atom.op == "mod":
            return [] if b.is_const else [atom, b - atom - 1]
        if not b.is_const:
            return [atom] if a.low >= 0 else []
        # A power of two that is over half of another is a multiple of it.
        whole = arithmetic.is_power(atom) and 2 * bounds_under(a, self._formula)[0] > b.low
        return [a - b * atom, b * atom - a + (0 if whole else b - 1)]

    def _read(self, term: Term) -> _Polynomial:
        for atom in (atom for part in monomials(term) for atom in factors(part) if atom not in self._numbers):
            self._moving.update([len(self._atoms)] if terms.varies(atom) else [])
            self._numbers[atom] = len(self._atoms)
            self._atoms.append(atom)
            self._intervals.append(bounds_under(atom, self._simple))
            self._signless.update([self._numbers[atom]] if self._intervals[-1][0] < 0 else [])
        return {tuple(sorted(self._numbers[x] for x in factors(part))): n for part, n in monomials(term).items()}

    def _has_no_sign(self, part: _Monomial) -> bool:
        return not self._signless.isdisjoint(part)

    def _search(self, goal: _Polynomial, used: tuple[object, ...]) -> bool:
        self._steps -= 1
        harmful = [part for part, factor in goal.items() if part and (factor < 0 or self._has_no_sign(part))]
        if self._is_plain(goal, harmful):
            return True
        if len(used) >= _MOST_DEPTH:
            return False
        for key, goals in self._reductions(goal, harmful):
            if self._steps <= 0:
                return False
            if key not in used and all(self._search(part, (*used, key)) for part in goals):
                return True
        return False

    def _is_plain(self, goal: _Polynomial, harmful: Sequence[_Monomial]) -> bool:
        """Whether the intervals are enough: each harmful monomial is at its worst, or a multiple outweighs it."""
        left = dict(goal)
        for part in harmful:
            need = -left.pop(part)
            for other, factor in () if self._has_no_sign(part) else left.items():
                rest = _over(other, part) if factor > 0 and need > 0 else None
                if rest and not self._has_no_sign(rest) and (least := math.prod(self._intervals[x][0] for x in rest)):
                    spent = min(factor, -(-need // least))
                    left[other], need = factor - spent, max(need - spent * least, 0)
            low = high = -need
            for atom in part:
                ends = [end * bound for end in (low, high) for bound in self._intervals[atom]]
                low, high = min(ends), max(ends)
            left[()] = left.get((), 0) + low
        return sum(factor * math.prod(self._intervals[atom][0] for atom in part) for part, factor in left.items()) >= 0

    def _reductions(
        self, goal: _Polynomial, harmful: Sequence[_Monomial]
    ) -> Iterator[tuple[object, Sequence[_Polynomial]]]:
        """Sets of polynomials such that this one is not negative if none of a set is, each with a name for the step."""
        minima = (x for part, n in goal.items() for x in part if n > 0 and len(part) > 1 and self._atoms[x].op == "min")
        for number in itertools.islice(minima, 1):
            yield self._by_operands(goal, number)
        worst = min(harmful, key=lambda part: (self._moving.isdisjoint(part), len(part)), default=None)
        parts = [worst] if worst else []
        if not worst or self._moving.isdisjoint(worst):
            parts += [part for part in goal if part and part not in harmful]
        for part in parts:
            if len(part) == 1:
                yield from self._by_meaning(goal, part[0])
            yield from sorted(self._cancelling(goal, part), key=lambda step: len(step[1][0].keys() - {()}))

    def _by_operands(self, goal: _Polynomial, minimum: int) -> tuple[object, Sequence[_Polynomial]]:
        return minimum, [_replaced(goal, minimum, self._read(operand)) for operand in self._atoms[minimum].args]

    def _by_meaning(self, goal: _Polynomial, number: int) -> Iterator[tuple[object, Sequence[_Polynomial]]]:
        """A minimum is one of its operands. A quotient is at most `n` if the dividend is below `n + 1` divisors."""
        atom, factor = self._atoms[number], goal[number,]
        if atom.op == "min" and factor > 0:
            yield self._by_operands(goal, number)
        elif atom.op == "floordiv" and factor == -1 and not atom.args[1].is_const and self._is_positive(atom.args[1]):
            needed = {x: n for x, n in goal.items() if n < 0 or self._has_no_sign(x) or self._moving.isdisjoint(x)}
            found, beyond = self._read(-atom.args[0] - 1), _plus(needed, {(number,): 1, (): 1})
            for times, scale in self._read(atom.args[1]).items():
                found = _plus(found, beyond, scale, times)
            yield number, [found]

    def _cancelling(self, goal: _Polynomial, part: _Monomial) -> Iterator[tuple[object, Sequence[_Polynomial]]]:
        factor = goal[part]
        for atom in sorted(set(part), key=lambda atom: (atom not in self._moving, atom)):
            for number, fact, held in self._facts.get((atom, factor > 0), ()):
                if (rest := _over(part, held)) is None or self._has_no_sign(rest):
                    continue
                common = math.gcd(factor, scale := abs(fact[held]))
                scaled = {other: n * scale // common for other, n in goal.items()}
                found = _plus(scaled, fact, -abs(factor) // common, rest)
                if sum(other not in goal and not self._moving.isdisjoint(other) for other in found) <= _MOST_NEW:
                    yield (number, rest), [found]
            most, others = self._intervals[atom][1], _over(part, (atom,)) or ()
            if factor < 0 and most < _FEW and not self._has_no_sign(others):
                yield (-1, part), [_plus(goal, {(): most, (atom,): -1}, factor, others)]


def _is_simple(fact: Term) -> bool:
    """Whether it is about one atom, whose interval can then stand for it."""
    return sum(len(factors(part)) for part in monomials(fact)) <= 1


def _doublings(formula: Term, stated: Sequence[Term]) -> Iterator[Term]:
    """What is not negative since `2**x` is at least `2**k * 2**y`, where it is stated that `x` is at least `y + k`."""
    powers = [term for term in terms.subterms([formula]) if term.op == "pow2" and term.low > 0]
    for (large, small), fact in itertools.product(itertools.permutations(powers, 2), stated):
        if (gap := large.args[0] - small.args[0] - fact).is_const and 0 <= gap.low < 64:
            yield large - small * (1 << gap.low)


def _unclipped(fact: Term) -> list[Term]:
    """What is not negative if this is not, by each operand of a minimum that is added in it."""
    minima = ((part, factor) for part, factor in monomials(fact).items() if part.op == "min" and factor > 0)
    return [fact + (operand - part) * factor for part, factor in minima for operand in part.args]


def _over(part: _Monomial, divisor: _Monomial) -> _Monomial | None:
    rest = list(part)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _plus(first: _Polynomial, second: _Polynomial, scale: int = 1, times: _Monomial = ()) -> _Polynomial:
    """`first + scale * times * second`."""
    found = dict(first)
    for part, factor in second.items():
        key = tuple(sorted(part + times)) if times else part
        if total := found.pop(key, 0) + scale * factor:
            found[key] = total
    return found


def _replaced(goal: _Polynomial, atom: int, value: _Polynomial) -> _Polynomial:
    """A polynomial with a value for an atom, once in each monomial."""
    found = {part: factor for part, factor in goal.items() if atom not in part}
    for part, factor in goal.items():
        if (rest := _over(part, (atom,))) is not None:
            found = _plus(found, value, factor, rest)
    return found
