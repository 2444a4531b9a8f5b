"""Guesses which thread and iteration reach a given element. Whoever uses the guess proves it, so it may be wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from oxide.compiler.prover import arithmetic, terms
from oxide.compiler.prover.arithmetic import Substitution
from oxide.compiler.prover.terms import ONE, ZERO, Term


def solution(equations: Sequence[Term], defaults: Mapping[Term, Term]) -> dict[Term, Term]:
    """Values of some unknowns that may make each of some terms zero. An unknown that none decides has its default."""
    unknown = terms.symbols_of(defaults)
    found: dict[Term, Term] = {}
    quotients: dict[tuple[Term, ...], Term] = {}
    remainders: dict[tuple[Term, ...], Term] = {}
    pending = list(equations)
    while pending or quotients or remainders:
        if not pending:
            whole, divisor = key = next(iter(quotients or remainders))
            quotient = quotients.pop(key, arithmetic.floordiv(Substitution(defaults)(whole), divisor))
            pending.append(whole - quotient * divisor - remainders.pop(key, ZERO))
        for atom, value in _digits(Substitution(found)(pending.pop(0)), unknown):
            fixed = [part for part in atom.args if part.symbols.isdisjoint(unknown)]
            moving = [part for part in atom.args if part not in fixed]
            if atom in defaults:
                found[atom] = value
            elif atom.op in ("floordiv", "mod") and atom.args[1] in fixed:
                (quotients if atom.op == "floordiv" else remainders)[atom.args] = value
            elif atom.op == "xor" and fixed:
                pending.append(moving[0] - arithmetic.bit_xor(value, fixed[0]))
            elif atom.op == "reverse":
                pending.append(moving[0] - arithmetic.reverse(value, atom.data))
            elif atom.op == "wrap":
                pending.append(moving[0] - value)
    return {**defaults, **found}


def _digits(term: Term, unknown: frozenset[terms.Symbol]) -> list[tuple[Term, Term]]:
    """The value of each atom that has an unknown, reading the equation as a number in a mixed base."""
    weights: dict[Term, Term] = {}
    number = ZERO
    for monomial, factor in terms.monomials(term).items():
        moving = [part for part in terms.factors(monomial) if not part.symbols.isdisjoint(unknown)]
        weight = terms.product([part for part in terms.factors(monomial) if part not in moving]) * factor
        if len(moving) > 1:
            return []
        if moving:
            weights[moving[0]] = weights.get(moving[0], ZERO) + weight
        else:
            number -= weight
    # A digit counts from the end of its range at which it weighs least.
    origins = {atom: atom.high if weight.high < 0 else max(atom.low, 0) for atom, weight in weights.items()}
    if len(weights) == 1:
        origins = dict.fromkeys(weights, 0)
    number -= terms.total((origins[atom], weight) for atom, weight in weights.items())
    found = []
    for atom, weight in sorted(weights.items(), key=lambda item: -max(item[1].high, -item[1].low)):
        sign = -1 if weight.high < 0 else 1
        size = weight * sign
        found.append((atom, (number if size is ONE else arithmetic.floordiv(number, size)) * sign + origins[atom]))
        number = arithmetic.mod(number, size)
    return found
