"""A formula as a linear problem, which gains the lemmas on products that its models break."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from oxide.compiler.prover import arithmetic, lemmas, products, terms
from oxide.compiler.prover.smt import LinearProblem, Model, Z3Context
from oxide.compiler.prover.terms import TRUE, Term, const

_MOST_ROUNDS = 24
_LEMMAS_PER_ROUND = 16
_WORK_PER_CANDIDATE = 300
_NEAR = 3


class Relaxation(LinearProblem):
    """Each solution of the formula is one of this problem, which may have others."""

    def __init__(self, context: Z3Context, formula: Term, thorough: bool = False) -> None:
        super().__init__(context, thorough)
        self._candidates: list[tuple[Term, Term, Term]] = []
        self.add([formula])
        self.original = list(self.seen)
        """The terms of the formula and of its atoms' definitions."""
        self.add(lemmas.divisions(self.original))
        self.add_products(products.first_products(formula, self.seen))
        self.add(lemmas.relations(self.original))

    def consider(self, pairs: Iterable[tuple[Term, Term]]) -> None:
        """Take these products as the ones whose lemmas `refine` may add."""
        self._candidates = [(x, y, x * y) for x, y in pairs]
        self._context.charge(len(self._candidates) * _WORK_PER_CANDIDATE)

    def refine(self, model: Model | None, assuming: Term = TRUE) -> Model | None:
        """Add the lemmas that each model in turn breaks, for as long as there are any."""
        for _ in range(_MOST_ROUNDS):
            if model is None or not (broken := _broken(self._candidates, model)):
                break
            self.add_products(broken[:_LEMMAS_PER_ROUND])
            model = self.solve(assuming=assuming)
            if model is not None and not wrong_atoms(self.original, model):
                break
        return model


def value(root: Term, model: Model) -> int:
    """A term's value. An atom that the model lacks is computed or, if it is an unknown, as near 0 as it can be."""
    known: dict[Term, Term] = {}
    for term in terms.subterms([root], lambda term: term in model or term.is_const):
        arguments = [const(model[part]) if part in model else known.get(part, part) for part in term.args]
        nearest = min(max(0, term.low), term.high)
        known[term] = const(nearest) if term.op == "apply" else arithmetic.rebuild(term, arguments)
    return model[root] if root in model else known.get(root, root).low


def wrong_atoms(atoms: Sequence[Term], model: Model) -> list[Term]:
    """The atoms whose values in a model do not follow from their operands'."""
    return [
        atom
        for atom in atoms
        if atom.op in arithmetic.NONLINEAR
        and arithmetic.rebuild(atom, [const(value(part, model)) for part in atom.args]).low != model[atom]
    ]


def _broken(candidates: Sequence[tuple[Term, Term, Term]], model: Model) -> list[tuple[Term, Term]]:
    """The pairs of factors whose lemma a model breaks; or else such pairs with a factor moved by a few."""

    def read(term: Term) -> int:
        parts = terms.monomials(term).items()
        return sum(
            n * (model[part] if part in model else math.prod(model[a] for a in terms.factors(part)))
            for part, n in parts
        )

    plain, moved = [], []
    for x, y, product in candidates:
        a, b, both = read(x), read(y), read(product)
        if both == a * b:
            continue
        if min(abs(a), abs(b)) <= 1 or both * (1 if a * b > 0 else -1) < abs(a) + abs(b) - 1:
            plain.append((x, y))
        elif abs(b) <= _NEAR or abs(both) < _NEAR * abs(a):
            moved.append((x, y - max(-_NEAR, min(b, _NEAR))))
    return plain or moved
