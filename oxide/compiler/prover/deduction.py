"""Refutes a formula by learning what it implies, and rewriting it with that.

A linear problem does not know that equal factors give equal products, nor that a division is undone by a product. So
it is asked which of some simple claims hold in all its solutions: that a divisor is positive, that a number does not
wrap, that two digits of an index agree. Those are true wherever the formula is, so they may be added to it, and
`elimination` then takes out the atoms that they settle. Where nothing more follows, a claim is tried both ways.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from oxide.compiler.prover import digits, products
from oxide.compiler.prover.relaxation import Relaxation, value, wrong_atoms
from oxide.compiler.prover.smt import Model, Z3Context
from oxide.compiler.prover.terms import FALSE, Term, all_of, conjuncts, equal
from oxide.compiler.prover.work import OutOfWork

_MOST_SPLITS = 5
_MOST_CLAIMS = 32


class Deduction:
    """Two attempts to refute a formula. Their work comes from the context's reserve."""

    def __init__(self, context: Z3Context, formula: Term) -> None:
        self._context, self._formula, self._failed = context, formula, False

    def by_digits(self) -> bool:
        """Whether the formula is shown never to hold without the solver, which is quick."""
        with self._in_reserve():
            self._formula = digits.simplified(self._formula, self._context.charge)
        return self._formula is FALSE

    def in_full(self) -> bool:
        """Whether the formula is shown never to hold. Only the first call tries."""
        if not self._failed:
            self._failed = True
            with self._in_reserve():
                return _refutes(self._context, self._formula, _MOST_SPLITS)
        return False

    @contextlib.contextmanager
    def _in_reserve(self) -> Iterator[None]:
        context = self._context
        budget, context.budget = context.budget, context.reserve
        with contextlib.suppress(OutOfWork):
            yield
        context.budget, context.reserve = budget, context.budget


def _refutes(context: Z3Context, formula: Term, splits: int) -> bool:
    known: set[Term] = set()
    while (formula := digits.simplified(formula, context.charge)) is not FALSE:
        known.update(conjuncts(formula))
        readings = products.readings(formula)
        claims = [case.condition for case in digits.cases(formula)]
        claims += [equal(reading.rows, 0) & equal(reading.rest, 0) for reading in readings]
        claims = [one for one in dict.fromkeys(claims) if one is not FALSE and not known.issuperset(conjuncts(one))]
        problem, model = _relaxed(context, formula, readings, claims)
        if model is None or not wrong_atoms(problem.original, model):
            return model is None
        if not (learnt := _implied(problem, claims, model)):
            cases = (claims[0], ~claims[0]) if claims and splits else ()
            return bool(cases) and all(_refutes(context, formula & case, splits - 1) for case in cases)
        formula &= all_of(learnt)
        known.update(conjuncts(formula))
    return True


def _relaxed(
    context: Z3Context, formula: Term, readings: Sequence[products.Reading], claims: Sequence[Term]
) -> tuple[Relaxation, Model | None]:
    """A linear problem that can speak of some claims, and a solution that breaks none of its lemmas, if it has one."""
    problem = Relaxation(context, formula, thorough=True)
    problem.split(reading.rows for reading in readings)
    problem.declare(claims)
    if (model := problem.solve()) is not None:
        pairs = [(stride, rows) for stride, rows, _ in readings if not stride.is_const]
        problem.consider(dict.fromkeys([*pairs, *products.more_products(problem.seen)]))
    return problem, problem.refine(model)


def _implied(problem: Relaxation, claims: Sequence[Term], model: Model) -> list[Term]:
    """Those of some claims that hold in every solution. Each solution that is found rules out some more."""
    left = [claim for claim in claims if value(claim, model)][:_MOST_CLAIMS]
    while left and (other := problem.refine(problem.solve(assuming=~all_of(left)), ~all_of(left))) is not None:
        left = [claim for claim in left if value(claim, other)]
    return left
