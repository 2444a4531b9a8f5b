"""Decides whether a formula can hold, by linear problems that approach it from both sides.

The first problem forgets what products and bit operations are, bar some lemmas; if it has no solution, neither has
the formula. If it has one that gets such an operation wrong, more lemmas follow. After those, the search fixes an
operand at the value found, which makes the operation linear, decides that case, and moves to another value. That
ends in a proof where the operand has few values (a shift count, a power of two), and often in a counterexample
otherwise. Along the way, `deduction` tries for a proof that needs no values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from oxide.compiler.prover import arithmetic, lemmas, presolve, products, terms
from oxide.compiler.prover.arithmetic import Substitution
from oxide.compiler.prover.deduction import Deduction
from oxide.compiler.prover.relaxation import Relaxation, value, wrong_atoms
from oxide.compiler.prover.smt import LinearProblem, Model, Z3Context
from oxide.compiler.prover.terms import FALSE, Term, all_of, const
from oxide.compiler.prover.work import OutOfWork

_GUESSES = 6
_SMALL = ((1, 4), (-4, 4), (-64, 64), (-4096, 4096))


def _pivots(wrong: Sequence[Term], atoms: Sequence[Term]) -> list[Term]:
    """What to fix so that some wrong atoms become linear, preferring what has few values."""

    def needed(by: Iterable[Term]) -> list[Term]:
        operands = (sorted(atom.args, key=lemmas.effort) for atom in by)
        return [*dict.fromkeys(pivot for row in operands for part in row[:-1] or row for pivot in lemmas.pivots(part))]

    def few(pivots: list[Term]) -> list[Term]:
        return [pivot for pivot in pivots if lemmas.has_few_values(pivot) and not lemmas.effort(pivot)[0]]

    shifts = (atom for atom in atoms if atom.op == "mul" and any(part.op == "pow2" for part in atom.args))
    return few(needed(wrong)) or few(needed(shifts)) or needed(wrong)


def refutes(context: Z3Context, formula: Term) -> bool:
    """Whether a formula is shown never to hold, without a search for a case in which it does."""
    try:
        return satisfy(context, formula, (), guesses=0) is None
    except OutOfWork:
        return False


def satisfy(context: Z3Context, formula: Term, shown: Sequence[Term], guesses: int = _GUESSES) -> list[int] | None:
    """Small values of `shown` for which the formula holds, or `None` if it never does. Raises `OutOfWork`.

    It fixes operands that have too many values to try them all at most `guesses` times.
    """
    deduction = Deduction(context, formula) if context.reserve > 0 else None
    try:
        return _search(context, formula, shown, guesses, deduction)
    except OutOfWork:
        if deduction and deduction.in_full():
            return None
        raise


def _search(
    context: Z3Context, formula: Term, shown: Sequence[Term], guesses: int, deduction: Deduction | None = None
) -> list[int] | None:
    if formula is FALSE:
        return None
    problem = Relaxation(context, formula)
    original, model = problem.original, problem.solve()
    if model is not None and wrong_atoms(original, model):
        # Deduction knows nothing of bits, which are soon settled case by case.
        if any(atom.op in arithmetic.NONLINEAR - {"mul"} or atom.op == "xor" for atom in original):
            deduction = None
        if deduction and deduction.by_digits():
            return None
        problem.add(expansions := [found for found in map(lemmas.expansion, original) if found is not terms.TRUE])
        problem.consider(products.more_products(problem.seen))
        model = problem.refine(problem.solve() if expansions else model)

    guessed, smallest = 0, list(_SMALL)
    while model is not None:
        if not (wrong := wrong_atoms(original, model)):
            return _smallest(problem, original, model, shown)
        pivots = _pivots(wrong, original)
        if not all(map(lemmas.has_few_values, pivots)) and (guessed := guessed + 1) > guesses:
            raise OutOfWork
        while smallest and not (small := problem.solve(dict.fromkeys(pivots, smallest[0]))):
            del smallest[0]
        model = small if smallest and small else model
        case = {pivot: model[pivot] for pivot in pivots}
        if (found := _search(context, *_fixed(formula, shown, case), guesses)) is not None:
            return found
        problem.exclude(case)
        if (model := problem.solve()) is not None and deduction and deduction.in_full():
            return None
    return None


def _fixed(formula: Term, shown: Sequence[Term], case: Model) -> tuple[Term, Sequence[Term]]:
    fix = Substitution({pivot: const(number) for pivot, number in case.items()})
    # An atom that has arguments says something of them, so it keeps its place in an equation.
    ties = [terms.equal(arithmetic.rebuild(atom, map(fix, atom.args)), case[atom]) for atom in case if atom.args]
    return presolve.simplify(fix(formula) & all_of(ties), [fix(term) for term in shown])


def _smallest(problem: LinearProblem, atoms: Sequence[Term], model: Model, shown: Sequence[Term]) -> list[int]:
    """Shrink a counterexample, as far as the budget allows, for a person to read."""
    bounds: dict[Term, tuple[int, int]] = {}
    variables = [pivot for term in shown for pivot in lemmas.pivots(term) if pivot in model and not pivot.args]
    variables = list(dict.fromkeys(variables))

    def holds_within(variable: Term, low: int, high: int) -> bool:
        nonlocal model
        if not low <= model[variable] <= high:
            found = problem.solve({**bounds, variable: (low, high)}) if variable.low <= high else None
            if found is None or wrong_atoms(atoms, found):
                return False
            model = found
        bounds[variable] = (low, high)
        return True

    with contextlib.suppress(OutOfWork):
        # A race with ordinary sizes says more than one with a size of zero or less.
        for variable in variables:
            if variable.data.kind == "launch":
                holds_within(variable, 1, variable.high)
        for variable in variables:
            positive = variable in bounds
            for most in (0, 1, 2, 4, 16, 64, 1024)[positive:]:
                if holds_within(variable, 1 if positive else -most, most):
                    break
    return [value(term, model) for term in shown]
