"""What linear arithmetic is told about the atoms that it cannot see into.

The solver is given only linear problems, which it decides quickly and within its budget. Each product of unknowns
is a fresh unknown there. A *definition* pins an atom down exactly; a *lemma* is merely true. So "unsatisfiable" is
always right, and "satisfiable" is right once the model's value for every atom is checked.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator

from oxide.compiler.prover import arithmetic, terms
from oxide.compiler.prover.terms import ONE, TRUE, ZERO, Term, all_of, const, equal, implies, monomials

_MOST_BITS = 12
_MOST_ENTRIES = 1024


def _bit(term: Term, position: int, width: int = 1) -> Term:
    return arithmetic.mod(arithmetic.floordiv(term, const(1 << position)), const(1 << width))


def _masked(term: Term, mask: int) -> Term:
    """`term & mask`, one run of ones at a time."""
    if mask < 0:
        return term - _masked(term, ~mask)
    runs, position = [], 0
    for bit, run in itertools.groupby(reversed(f"{mask:b}")):
        width = len(list(run))
        runs += [(1 << position, _bit(term, position, width))] if bit == "1" else []
        position += width
    return terms.total(runs)


def _from_and(atom: Term, both: Term) -> Term:
    return equal(atom, both if atom.op == "and" else atom.args[0] + atom.args[1] - both * (1 if atom.op == "or" else 2))


def divides(divisor: Term, term: Term) -> bool:
    """Whether a small constant divides a polynomial whatever its atoms are, as 2 does `i * (i + 1)`.

    A polynomial of degree `d` in `x` is a sum of multiples of `comb(x, k)` for `k` up to `d`, and the multiples are
    differences of its values at 0 to `d`. So it is enough to try those values, for each atom.
    """
    parts = [(factor, Counter(terms.factors(part))) for part, factor in monomials(term).items()]
    degrees = functools.reduce(operator.or_, (powers for _, powers in parts), Counter[Term]())
    if not divisor.is_const or divisor.low < 2 or max(degrees.values(), default=0) < 2:
        return False
    if math.prod(degree + 1 for degree in degrees.values()) > _MOST_ENTRIES:
        return False
    for point in itertools.product(*(range(degree + 1) for degree in degrees.values())):
        at = dict(zip(degrees, point, strict=True))
        if sum(factor * math.prod(at[x] ** n for x, n in powers.items()) for factor, powers in parts) % divisor.low:
            return False
    return True


def definition(atom: Term) -> Term:
    """What an atom is, in terms of simpler ones."""
    a, b = (atom.args[0], atom.args[-1]) if atom.args else (atom, atom)
    match atom.op:
        case "floordiv":
            rest = a - b * atom
            if divides(b, a):
                return equal(rest, 0)
            up = implies(b > 0, (rest >= 0) & (rest < b))
            if b.low > 0:
                return up
            return up & implies(b < 0, (rest <= 0) & (rest > b)) & implies(equal(b, 0), equal(atom, 0))
        case "mod":
            return terms.ite(equal(b, 0), equal(atom, 0), equal(atom, a - b * arithmetic.floordiv(a, b)))
        case "wrap":
            modulus = const(1 << atom.data.bits)
            return equal(atom, a - modulus * arithmetic.floordiv(a - atom.data.low, modulus))
        case "unsigned":
            return terms.ite(a >= 0, equal(atom, a), equal(atom, arithmetic.wrap(a, atom.data)))
        case "min":
            return terms.ite(a <= b, equal(atom, a), equal(atom, b))
        case "bit_length":
            lengths = range(atom.low, atom.high)
            return all_of(terms.ite((a >= 1 << n) | (a <= -(1 << n)), atom > n, atom <= n) for n in lengths)
        case "and" | "or" | "xor" if b.is_const:
            return _from_and(atom, _masked(a, b.low))
        case "and" if arithmetic.is_power(a) or arithmetic.is_power(b):
            value, bit = (a, b) if arithmetic.is_power(b) else (b, a)
            return equal(atom, bit * arithmetic.mod(arithmetic.floordiv(value, bit), const(2)))
        case "and":
            bounds = all_of(implies(operand >= 0, (atom >= 0) & (atom <= operand)) for operand in (a, b))
            fields = [(low, unit) for low, high in ((a, b), (b, a)) if not (unit := arithmetic.unit(high)).is_const]
            return bounds & all_of(implies((low >= 0) & (low < unit), equal(atom, 0)) for low, unit in fields)
        case "or" | "xor":
            return _from_and(atom, arithmetic.bit_and(a, b))
    return TRUE


def expansion(atom: Term) -> Term:
    """A definition by bits or by cases, which is too large to give before it is needed."""
    if atom.op == "lookup":
        return _table(atom)
    narrow = [term for term in atom.args if term.low >= 0 and term.high < 1 << _MOST_BITS and not term.is_const]
    if not narrow or any(term.is_const for term in atom.args):
        return TRUE
    small = min(narrow, key=lambda term: term.high)
    bits = [_bit(small, position) for position in range(small.high.bit_length())]
    match atom.op:
        case "and":
            other = atom.args[atom.args[0] is small]
            parts = ((1 << n, terms.ite(bit > 0, _bit(other, n), ZERO)) for n, bit in enumerate(bits))
            value = terms.total(parts)
        case "reverse":
            value = terms.total((1 << (atom.data - 1 - n), bit) for n, bit in enumerate(bits[: atom.data]))
        case "bit_count":
            value = terms.total((1, bit) for bit in bits)
        case _:
            return TRUE
    return equal(atom, value) & equal(small, terms.total((1 << n, bit) for n, bit in enumerate(bits)))


def _table(atom: Term) -> Term:
    (index,), table = atom.args, atom.data
    entries = range(max(index.low, 0), min(index.high, len(table) - 1) + 1)
    return all_of(implies(equal(index, n), equal(atom, table[n])) for n in entries if len(entries) <= _MOST_ENTRIES)


def _iff(a: Term, b: Term) -> Term:
    return terms.ite(a, b, ~b)


def _related(x: Term, y: Term) -> Term:
    """What two atoms of one kind say of each other."""
    if x.op == "apply":
        gap, rise = y.args[0] - x.args[0], y - x
        up, down = (rise >= 0) & (rise <= gap * x.data.slope), (rise <= 0) & (rise >= gap * x.data.slope)
        return implies(all_of(map(equal, x.args[1:], y.args[1:])), implies(gap >= 0, up) & implies(gap <= 0, down))
    if x.op == "reverse":
        a, b = (arithmetic.mod(atom.args[0], const(1 << atom.data)) for atom in (x, y))
        return _iff(equal(x, y), equal(a, b)) & _iff(equal(x, b), equal(y, a))
    found = [implies(all_of(map(equal, x.args, y.args)), equal(x, y))]
    if x.op == "xor":
        for (a, mask), (b, other) in itertools.product(itertools.permutations(x.args), itertools.permutations(y.args)):
            found.append(implies(equal(mask, other), _iff(equal(x, y), equal(a, b)) & _iff(equal(x, b), equal(y, a))))
    return all_of(found)


def relations(atoms: Iterable[Term]) -> Iterator[Term]:
    """Lemmas on pairs: a count never falls, and `xor` and bit reversal undo themselves."""
    families: dict[object, list[Term]] = {}
    for atom in atoms:
        if atom.op in ("xor", "reverse", "bit_count", "lookup") or (atom.op == "apply" and atom.data.slope):
            families.setdefault((atom.op, atom.data), []).append(atom)
        elif atom.op in ("and", "floordiv") and not atom.args[1].is_const:
            families.setdefault(atom.op, []).append(atom)
    for family in families.values():
        yield from itertools.starmap(_related, itertools.combinations(family[:16], 2))


def quotients(atoms: Iterable[Term]) -> list[Term]:
    return [atom for atom in atoms if atom.op == "floordiv" and not atom.args[1].is_const][:24]


def divisions(atoms: Iterable[Term]) -> Iterator[Term]:
    """Lemmas on the digits of one number in a mixed base: dividing by `b * c` is dividing by `b`, and then by `c`."""
    for fine, coarse in itertools.permutations(quotients(atoms), 2):
        (a, b), (whole, both) = fine.args, coarse.args
        c = terms.quotient(both, b)
        if b * c is not both or c is ONE:
            continue
        if a is whole:
            yield implies(c > 0, equal(coarse, arithmetic.floordiv(fine, c)))
        elif a is arithmetic.mod(whole, both):
            digit = arithmetic.floordiv(whole, b)
            same = equal(fine, arithmetic.mod(digit, c)) & equal(coarse, arithmetic.floordiv(digit, c))
            yield implies((b > 0) & (c > 0), same)


def pivots(term: Term) -> list[Term]:
    """The atoms whose values, once they are fixed, make a term a constant."""
    found: dict[Term, None] = {}
    seen, pending = set(), [term]
    while pending:
        if (part := pending.pop()) in seen:
            continue
        seen.add(part)
        count = pivots(part.args[0]) if part.op == "pow2" else []
        if part.op == "apply" or (count and not (len(count) == 1 and has_few_values(count[0]))):
            found[part] = None
        else:
            pending.extend(reversed(part.args))
    return list(found)


def has_few_values(pivot: Term) -> bool:
    return pivot.high - pivot.low <= 64 or arithmetic.is_power(pivot)


def effort(term: Term) -> tuple[bool, bool, bool, int]:
    """A rank for how hard it would be to try every value of a term."""
    found = pivots(term)
    personal = any(pivot.op == "apply" and pivot.data.kind in ("thread", "block") for pivot in found)
    return personal, not all(map(has_few_values, found)), terms.varies(term), len(found)
