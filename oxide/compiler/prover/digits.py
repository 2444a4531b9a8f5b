"""Takes flat indices apart into their digits, with no solver.

Two indices `row * width + column` are equal only if their rows and their columns are, given that each column is within
the width. `bounds` shows such things, and `elimination` then merges the digits that agree, which may show more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from oxide.compiler.prover import arithmetic, elimination, products, terms
from oxide.compiler.prover.bounds import StatedBounds
from oxide.compiler.prover.terms import FALSE, Term, all_of, conjuncts, equal

_MOST_ROUNDS = 32
_WORK_PER_TERM = 60
_WORK_PER_STEP = 80


class DigitCase(NamedTuple):
    """A condition under which an atom is simpler."""

    condition: Term
    atom: Term
    argument: int | None
    """Which of its arguments the atom then equals, if any."""


def simplified(formula: Term, charge: Callable[[int], None]) -> Term:
    """A formula that has a solution if this one has, rewritten by all that can be learnt without the solver."""
    for _ in range(_MOST_ROUNDS):
        formula = elimination.simplify(_settled(formula), lambda count: charge(count * _WORK_PER_TERM))
        if formula is FALSE:
            break
        bounds = StatedBounds(formula, lambda steps: charge(steps * _WORK_PER_STEP))
        if not (changed := next((found for found in _steps(formula, bounds) if found is not formula), None)):
            break
        formula = changed
    return formula


def _steps(formula: Term, bounds: StatedBounds) -> Iterator[Term]:
    """What the formula may become next, the most promising first. Each is the formula itself if nothing is learnt."""
    tests = conjuncts(formula)
    unsettled = (case.condition for case in cases(formula) if not set(tests).issuperset(conjuncts(case.condition)))
    yield FALSE if any(~test in tests for test in tests if test.op == "le") else formula
    yield all_of(_by_digits(test, bounds) if test.op == "eq" else test for test in tests)
    splits = ((gap, _by_digits(gap, bounds)) for gap in (equal(gap, 0) for gap in products.differences(formula)))
    yield formula & all_of(split for gap, split in splits if split is not gap or _is_short(gap))
    yield formula & all_of(filter(bounds.imply, unsettled))
    yield all_of(_by_digits(test, bounds) if test.op == "le" else test for test in tests)
    yield elimination.divided(formula, by_threads=True) or formula


def _is_short(test: Term) -> bool:
    return test is FALSE or (test.op == "eq" and sum(len(terms.factors(x)) for x in terms.monomials(test.args[0])) <= 2)


def _by_digits(test: Term, bounds: StatedBounds) -> Term:
    """A comparison of `stride * rows + rest` with 0, as comparisons of its parts, if `rest` is within a stride.

    With `abs(rest) < stride`, the sum is 0 exactly if `rows` and `rest` both are. With `0 < rest <= stride`, it is at
    most 0 exactly if `rows < 0`; with `-stride < rest <= 0`, exactly if `rows <= 0`. And a number that is below a
    multiple of the stride is in a row that ends by that multiple.
    """
    if test.op not in ("eq", "le") or not terms.varies(test):
        return test
    weaker = []
    for stride, rows, rest in products.flat_readings(test.args[0]):
        if test.op == "eq" and bounds.imply((rest < stride) & (-rest < stride)):
            return _by_digits(equal(rows, 0), bounds) & _by_digits(equal(rest, 0), bounds)
        if test.op == "le" and not stride.is_const:
            for within, outcome in (
                ((rest > 0) & (rest <= stride), rows < 0),
                ((rest <= 0) & (-rest < stride), rows <= 0),
            ):
                if bounds.imply(within):
                    return _by_digits(outcome, bounds) & within
            if bounds.imply((rest > 0) & (stride >= 0)):
                weaker.append(rows < 0)
            if (multiple := _multiple(stride, rest, bounds)) and bounds.imply(rest + multiple > 0):
                weaker.append(stride * (rows + 1) <= multiple)
    return test & all_of(weaker)


def _multiple(stride: Term, rest: Term, bounds: StatedBounds) -> Term | None:
    """A multiple of a positive stride that a polynomial subtracts: a power of two that is over half of another."""
    powers = (part * -factor for part, factor in terms.monomials(rest).items() if arithmetic.is_power(part * -factor))
    found = (power for power in powers if not power.is_const and bounds.imply((stride > 0) & (power * 2 > stride)))
    return next(found, None) if arithmetic.is_power(stride) else None


def cases(formula: Term) -> Iterator[DigitCase]:
    """The conditions that would simplify an atom of an equation, of a product or of a division by an unknown."""
    found = list(terms.subterms([formula]))
    roots = [test for test in conjuncts(formula) if test.op == "eq"]
    roots += [term for term in found if term.op == "mul" or (term.op in ("floordiv", "mod") and term.args[1].args)]
    inside = set(terms.subterms(roots))
    for atom in (term for term in found if term.args and (term in inside or term.op in ("wrap", "unsigned"))):
        a, b = atom.args[0], atom.args[-1]
        match atom.op:
            case "floordiv" | "mod" if not b.is_const:
                yield from (DigitCase(b > 0, atom, None), DigitCase(b < 0, atom, None))
            case "wrap":
                yield DigitCase((a >= atom.low) & (a <= atom.high), atom, 0)
            case "unsigned":
                yield DigitCase(a >= 0, atom, 0)
            case "ite":
                yield from (DigitCase(a, atom, 1), DigitCase(~a, atom, 2))
            case "min":
                yield from (DigitCase(a <= b, atom, 0), DigitCase(a > b, atom, 1))


def _settled(formula: Term) -> Term:
    """The formula without the atoms whose cases it states outright."""
    tests = set(conjuncts(formula))
    stated = (case for case in cases(formula) if tests.issuperset(conjuncts(case.condition)))
    chosen = {case.atom: case.argument for case in stated if case.argument is not None}
    return elimination.rewrite(formula, lambda term, arguments: arguments[chosen[term]] if term in chosen else None)
