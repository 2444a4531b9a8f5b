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
    tried: set[Term] = set()
    while True:
        formula = digits.simplified(formula, context.charge)
        if formula is FALSE:
            return True
        problem = Relaxation(context, formula, thorough=True)
        cases = [case.condition for case in digits.cases(formula)]
        readings = products.readings(formula)
        equations = [equal(reading.rows, 0) & equal(reading.rest, 0) for reading in readings]
        problem.split(reading.rows for reading in readings)
        problem.declare([*cases, *equations])
        if (model := problem.solve()) is not None:
            pairs = [(stride, rows) for stride, rows, _ in readings if not stride.is_const]
            problem.consider(dict.fromkeys([*pairs, *products.more_products(problem.seen)]))
            model = problem.refine(model)
        if model is None or not wrong_atoms(problem.original, model):
            return model is None
        known = set(conjuncts(formula)) | tried
        claims = [claim for claim in dict.fromkeys([*cases, *equations]) if not known.issuperset(conjuncts(claim))]
        claims = [claim for claim in claims if claim is not FALSE]
        if not (learnt := _implied(problem, claims, model)):
            break
        tried.update(conjuncts(all_of(learnt)))
        formula &= all_of(learnt)
    if not splits or not claims:
        return False
    return all(_refutes(context, formula & case, splits - 1) for case in (claims[0], ~claims[0]))


def _implied(problem: Relaxation, claims: Sequence[Term], model: Model) -> list[Term]:
    """Those of some claims that hold in every solution. Each solution that is found rules out some more."""
    left = [claim for claim in claims if value(claim, model)][:_MOST_CLAIMS]
    while left and (other := problem.refine(problem.solve(assuming=~all_of(left)), ~all_of(left))) is not None:
        left = [claim for claim in left if value(claim, other)]
    return left
