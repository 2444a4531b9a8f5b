"""The integer operations beyond `+` and `*`: their algebra, and substitution through them."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from oxide.compiler.analysis.intervals import EXACT
from oxide.compiler.prover import terms
from oxide.compiler.prover.terms import ONE, ZERO, Symbol, Term, atom, const, monomials, polynomial
from oxide.compiler.types import Scalar

NONLINEAR = frozenset({"mul", "and", "reverse", "bit_count", "lookup"})
"""The operations to which all those reduce that linear arithmetic cannot always define."""


def _binary(op: str, a: Term, b: Term) -> Term:
    return atom(op, (a, b), *EXACT[op](a.interval, b.interval))


def _split(term: Term, divisor: int) -> tuple[Term, Term]:
    """`(whole, rest)`, where `term == divisor * whole + rest`."""
    parts = monomials(term)
    whole = {part: factor // divisor for part, factor in parts.items() if part is ONE or factor % divisor == 0}
    quotient = polynomial(whole)
    return quotient, term - quotient * divisor


def floordiv(a: Term, b: Term) -> Term:
    """Python's `a // b`, or 0 if `b` is 0."""
    if not b.is_const:
        return _binary("floordiv", a, b)
    if b.low <= 0:
        return floordiv(-a, -b) if b.low else ZERO
    whole, rest = _split(a, b.low)
    parts = monomials(rest)
    constant = parts.pop(ONE, 0)
    if parts and (common := math.gcd(b.low, *parts.values())) > 1:
        scaled = polynomial({part: factor // common for part, factor in parts.items()}) + constant // common
        return whole + floordiv(scaled, const(b.low // common))
    if rest.op == "floordiv" and rest.args[1].is_const:
        return whole + floordiv(rest.args[0], rest.args[1] * b)
    if rest.op == "reverse" and b.low.bit_count() == 1:
        return whole + reverse(rest.args[0], max(rest.data - b.low.bit_length() + 1, 0))
    return whole + _binary("floordiv", rest, b)


def mod(a: Term, b: Term) -> Term:
    """Python's `a % b`, or 0 if `b` is 0."""
    if a is b:
        return ZERO
    if not b.is_const:
        return _binary("mod", a, b)
    if b.low <= 0:
        return -mod(-a, -b) if b.low else ZERO
    _, rest = _split(a, b.low)
    if rest.low // b.low == rest.high // b.low:
        return rest - rest.low // b.low * b.low
    return _binary("mod", rest, b)


def wrap(a: Term, kind: Scalar) -> Term:
    """The value of an integer type that has the same low bits."""
    if kind.low <= a.low and a.high <= kind.high:
        return a
    shift = kind.wrap(a.low) - a.low
    if a.high + shift <= kind.high:
        return a + shift
    return atom("wrap", (a,), kind.low, (kind.high + 1) // 2 if not kind.low and is_power(a) else kind.high, kind)


def unsigned(a: Term, kind: Scalar) -> Term:
    """`a` if it is not negative, and otherwise its value in an unsigned type. It is `wrap` with no overflow upwards."""
    if a.low >= 0 or a.high <= kind.high:
        return a if a.low >= 0 else wrap(a, kind)
    return atom("unsigned", (a,), 0, a.high, kind)


def minimum(a: Term, b: Term) -> Term:
    gap = a - b
    if gap.high <= 0 or gap.low >= 0:
        return a if gap.high <= 0 else b
    return _binary("min", *terms.ordered((a, b)))


def maximum(a: Term, b: Term) -> Term:
    return -minimum(-a, -b)


def power_of_two(count: Term) -> Term:
    """`2 ** count` for a count from 0 to 63, and otherwise 0."""
    if count.high < 0 or count.low > 63:
        return ZERO
    if not count.is_const and 0 < (shift := monomials(count).get(ONE, 0)) <= count.low and count.high < 64:
        return power_of_two(count - shift) * (1 << shift)
    return atom("pow2", (count,), 1 << count.low if count.low >= 0 and count.high < 64 else 0, 1 << min(count.high, 63))


def is_power(term: Term) -> bool:
    """Whether a term is known always to be zero or a power of two."""
    match term.op:
        case "const":
            return term.low >= 0 and term.low.bit_count() <= 1
        case "apply":
            return bool(term.data.power)
        case "sum":
            return len(term.args) == 1 and is_power(const(term.data[0])) and is_power(term.args[0])
        case "mul" | "floordiv" | "min":
            return all(map(is_power, term.args))
        case "wrap":
            return term.low == 0 and is_power(term.args[0])
    return term.op == "pow2"


def unit(term: Term) -> Term:
    """A factor of a polynomial that is zero or a power of two, the greatest that can be seen."""
    parts = monomials(term)
    shared = functools.reduce(operator.and_, (Counter(terms.factors(part)) for part in parts or [ONE]))
    scale = math.gcd(*parts.values())
    return terms.product([*filter(is_power, shared.elements())]) * (scale & -scale)


def _interleaved(a: Term, b: Term) -> bool:
    """Whether one operand lies wholly in low bits that are zero in the other."""
    for low, high in ((a, b), (b, a)):
        if low.low >= 0 and all(factor % (1 << low.high.bit_length()) == 0 for factor in monomials(high).values()):
            return True
        if low.op == "mod" and is_power(bit := low.args[1]) and terms.quotient(unit(high), bit) * bit is unit(high):
            return True
    return False


def _bitwise(op: str, a: Term, b: Term) -> Term:
    return _binary(op, *((b, a) if a.is_const else (a, b) if b.is_const else terms.ordered((a, b))))


def bit_and(a: Term, b: Term) -> Term:
    if a.is_const:
        a, b = b, a
    if a.is_const:
        return const(a.low & b.low)
    if a is b or (b.is_const and b.low == -1):
        return a
    if b.is_const and b.low >= 0 and (b.low + 1).bit_count() == 1:
        return mod(a, b + 1)
    if b.is_const and b.low < 0 and b.low.bit_count() == 1:
        return floordiv(a, -b) * -b
    for value, mask in ((a, b), (b, a)):
        if mask.op == "wrap" and value.low >= 0 and value.high < 1 << mask.data.bits - (mask.low < 0):
            # The value has no bit among those that wrapping changes.
            return bit_and(value, mask.args[0])
        if not mask.is_const and is_power(mask + 1):
            return terms.ite(mask < 0, value, mod(value, mask + 1))
        if not mask.is_const and is_power(-mask):
            return floordiv(value, -mask) * -mask
        if mask.op == "wrap" and mask.low == 0 and (is_power(mask.args[0] + 1) or is_power(-mask.args[0])):
            return wrap(bit_and(value, mask.args[0]), mask.data)
        for kind in (Scalar.U32, Scalar.U64) if mask.op == "sum" and mask.low >= 0 else ():
            if mask.high <= kind.high and is_power(bit := -mask + kind.high + 1):
                return wrap(bit_and(value, -bit), kind)
    return ZERO if _interleaved(a, b) else _bitwise("and", a, b)


def bit_or(a: Term, b: Term) -> Term:
    if a.is_const and b.is_const:
        return const(a.low | b.low)
    return a if a is b else a + b if _interleaved(a, b) else _bitwise("or", a, b)


def bit_xor(a: Term, b: Term) -> Term:
    if a.is_const and b.is_const:
        return const(a.low ^ b.low)
    return ZERO if a is b else a + b if _interleaved(a, b) else _bitwise("xor", a, b)


def reverse(a: Term, bits: int) -> Term:
    """The low `bits` bits of `a`, in the opposite order."""
    if a.is_const:
        return const(sum((a.low >> bit & 1) << (bits - 1 - bit) for bit in range(bits)))
    if a.low >= 0 and (used := a.high.bit_length()) < bits:
        return reverse(a, used) * (1 << (bits - used))
    return atom("reverse", (a,), 0, (1 << bits) - 1, bits)


def bit_count(a: Term) -> Term:
    """The number of ones in the magnitude of `a`."""
    if a.is_const:
        return const(a.low.bit_count())
    return atom("bit_count", (a,), 0, max(a.low.bit_length(), a.high.bit_length()))


def bit_length(a: Term) -> Term:
    least = a.low.bit_length() if a.low > 0 or a.is_const else 0
    return atom("bit_length", (a,), least, max(a.low.bit_length(), a.high.bit_length()))


def lookup(index: Term, table: tuple[int, ...]) -> Term:
    """`table[index]`, with the index clamped to the table."""
    first, last = (min(max(bound, 0), len(table) - 1) for bound in (index.low, index.high))
    reached = table[first : last + 1]
    return atom("lookup", (index,), min(reached), max(reached), table)


_REBUILD: dict[str, Callable[..., Term]] = {
    "mul": lambda *factors: functools.reduce(operator.mul, factors),
    "le": ZERO.__ge__,
    "eq": functools.partial(terms.equal, right=0),
    "not": operator.invert,
    "all": lambda *parts: terms.all_of(parts),
    "any": lambda *parts: terms.any_of(parts),
    "ite": terms.ite,
    "floordiv": floordiv,
    "mod": mod,
    "min": minimum,
    "pow2": power_of_two,
    "and": bit_and,
    "or": bit_or,
    "xor": bit_xor,
    "bit_count": bit_count,
    "bit_length": bit_length,
}
_WITH_DATA: dict[str, Callable[..., Term]] = {"wrap": wrap, "unsigned": unsigned, "reverse": reverse, "lookup": lookup}


def rebuild(term: Term, arguments: Iterable[Term]) -> Term:
    """The same operation on other arguments."""
    match term.op:
        case "sum":
            return terms.total(zip(term.data, arguments, strict=True))
        case "apply":
            symbol: Symbol = term.data
            return symbol(*arguments)
        case "wrap" | "unsigned" | "reverse" | "lookup":
            return _WITH_DATA[term.op](*arguments, term.data)
    return _REBUILD[term.op](*arguments)


class Substitution:
    """Replaces some atoms throughout terms, all at once, and simplifies what comes of it."""

    def __init__(self, replacements: Mapping[Term, Term], wrap: Callable[[Term, Scalar], Term] = wrap) -> None:
        self._done = {old: new for old, new in replacements.items() if not old.is_const}
        self._symbols = terms.symbols_of(self._done)
        self._wrap = wrap

    def _settled(self, term: Term) -> bool:
        return term in self._done or self._symbols.isdisjoint(term.symbols)

    def __call__(self, root: Term) -> Term:
        done = self._done
        for term in terms.subterms([root], self._settled):
            arguments = [done.get(argument, argument) for argument in term.args]
            done[term] = self._wrap(arguments[0], term.data) if term.op == "wrap" else rebuild(term, arguments)
        return done.get(root, root)
