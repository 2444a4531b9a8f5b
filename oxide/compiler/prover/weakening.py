"""Weaker forms of what a kernel requires.

A proof from less holds all the more, and can be the easier: a size that is a symbol shows the rows of a flat index,
which a constant hides among the other constants. So a kernel that is left in doubt is tried again with less, and
adding to its `requires` does not lose its proof.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from typing import NamedTuple

from oxide.compiler.prover import arithmetic, terms
from oxide.compiler.prover.terms import Symbol, Term, all_of, conjuncts, equal
from oxide.compiler.prover.world import bounds_under


class Weakening(NamedTuple):
    dropped: frozenset[int] = frozenset()
    """The positions of the conjuncts to leave out."""
    outline: bool = False
    """Whether to keep, in their place, the signs that they give the inputs, and that a constant is a power of two."""

    def of(self, requirement: Term) -> Term:
        kept = all_of(test for position, test in enumerate(conjuncts(requirement)) if position not in self.dropped)
        return kept & _outline(requirement) if self.outline else kept


def _outline(requirement: Term) -> Term:
    found = []
    for value in (term for term in terms.subterms([requirement]) if term.op == "apply" and not term.args):
        low, high = bounds_under(value, requirement)
        if low >= 0:
            found.append(value >= min(low, 1))
        if low == high and low.bit_count() == 1 and low > 0:
            found.append(equal(arithmetic.bit_and(value, value - 1), 0))
    return all_of(found)


def weakenings(requirement: Term, involved: Container[object]) -> Iterator[Weakening]:
    """Each different way to drop conjuncts: one at a time, then all, then two at a time, and so on.

    Only those count that are about a quantity which is `involved` in the doubt, or which they make a constant.
    """

    def matters(symbol: Symbol) -> bool:
        low, high = bounds_under(symbol(), requirement)
        return symbol.origin in involved or low == high

    positions = [position for position, test in enumerate(conjuncts(requirement)) if any(map(matters, test.symbols))]
    seen = {requirement}
    for size, outline in itertools.product(
        dict.fromkeys([1, len(positions), *range(2, len(positions))]), (True, False)
    ):
        for dropped in itertools.combinations(positions, size) if size else ():
            weakening = Weakening(frozenset(dropped), outline)
            if (weaker := weakening.of(requirement)) not in seen:
                seen.add(weaker)
                yield weakening
