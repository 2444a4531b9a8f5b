"""Changes of variables that lay bare the digits of an index.

Each function gives a formula that has a solution if its argument has. A new variable stands for a term, and has that
term's interval, so a solution of the old formula extends to one of the new by giving it the term's value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from oxide.compiler.prover import arithmetic, presolve, terms
from oxide.compiler.prover.arithmetic import Substitution
from oxide.compiler.prover.terms import ONE, ZERO, Symbol, Term, all_of, conjuncts, equal, factors, monomials

_MOST_STEPS = 40
_FEW = 1 << 10
_VAST = 1 << 30


def rewrite(root: Term, step: Callable[[Term, Sequence[Term]], Term | None]) -> Term:
    """Rebuild a term from the inside out. `step` is given each old term and its new arguments, and may replace it."""
    done: dict[Term, Term] = {}
    for term in terms.subterms([root]):
        arguments = tuple(done[argument] for argument in term.args)
        done[term] = step(term, arguments) or (term if arguments == term.args else arithmetic.rebuild(term, arguments))
    return done[root]


def simplify(formula: Term, charge: Callable[[int], None]) -> Term:
    """Apply the changes below for as long as any applies. `charge` is told how many terms each has to look at."""
    for _ in range(_MOST_STEPS):
        formula, _shown = presolve.simplify(formula, ())
        found = list(terms.subterms([formula]))
        charge(len(found))
        changed = (
            _named(formula, found) or _without_slack(formula, found) or _merged(formula, found) or divided(formula)
        )
        if not changed:
            break
        formula = changed
    return formula


def _standing_for(term: Term, role: str) -> Term:
    return Symbol(f"{role}{term.order}", "thread" if terms.varies(term) else "launch", term.low, term.high)()


def _is_variable(term: Term) -> bool:
    return term.op == "apply" and not term.args


def _without_slack(formula: Term, found: Sequence[Term]) -> Term | None:
    """Drop the bounds that a vast value of one of the launch's sizes would meet, such as an array's length."""
    if any(term.op == "wrap" for term in found):
        return None
    bounds = {test: monomials(test.args[0]) for test in conjuncts(formula) if test.op == "le"}
    sizes = {part for parts in bounds.values() for part, factor in parts.items() if factor < 0 and _is_variable(part)}
    slack = set()
    for size in (size for size in sizes if size.high >= _VAST and not terms.varies(size)):
        tests = [test for test in conjuncts(formula) if size.data in test.symbols]
        if all(test in bounds and bounds[test].get(size, 0) < 0 and _is_linear(bounds[test], size) for test in tests):
            slack.update(tests)
    return all_of(test for test in conjuncts(formula) if test not in slack) if slack else None


def _is_linear(parts: dict[Term, int], atom: Term) -> bool:
    """Whether a monomial of a polynomial is no part of the others."""
    others = terms.subterms(part for part in parts if part is not atom and atom.symbols <= part.symbols)
    return not any(terms.cofactor(term, atom) for term in others if term.op == "mul" or term is atom)


def _operands(found: Sequence[Term]) -> set[Term]:
    """The terms within the products and within the divisions by an unknown."""
    roots = (term for term in found if term.op == "mul" or _is_division(term))
    return set(terms.subterms(argument for root in roots for argument in root.args))


def _is_division(term: Term) -> bool:
    return term.op in ("floordiv", "mod") and not term.args[1].is_const


def _merged(formula: Term, found: Sequence[Term]) -> Term | None:
    """Use an equation to replace an atom, so that the products of equal factors become one.

    The equation is one between two atoms, between digits, or between the launch's sizes.
    """
    operands = _operands(found)
    for test in conjuncts(formula):
        parts = monomials(test.args[0]) if test.op == "eq" else {}
        moving = [part for part in parts if terms.varies(part)]
        if (len(moving) > 2 and not all(map(_is_digit, moving))) or (
            moving and any(part.op == "mul" for part in parts)
        ):
            continue
        for atom in sorted(moving or parts, key=lambda part: (not _is_variable(part), -part.high, part.order)):
            if abs(parts[atom]) != 1 or atom is ONE or atom.op == "mul" or not _is_linear(parts, atom):
                continue
            other = atom - test.args[0] * parts[atom]
            if _is_variable(atom) and not atom.data.power:
                return _replaced(formula, atom, other)
            if atom in operands and (other.is_const or (other.op != "sum" and other in operands)):
                return _replaced(formula, atom, other)
    return None


def _replaced(formula: Term, atom: Term, other: Term) -> Term:
    """The formula with another term in an atom's place, and still saying that the two are equal."""
    replaced = Substitution({atom: other})(formula)
    if not _is_variable(atom) or atom.data.power:
        return replaced & equal(atom, other)
    exact = any(term.op == "wrap" for term in terms.subterms([formula]))
    limits = ((other >= atom.low, -atom.low), (other <= atom.high, atom.high))
    return replaced & all_of(test for test, size in limits if exact or size < _VAST)


def _pivots(form: Term) -> list[Term]:
    """The monomials for which an equation with this polynomial on one side can be solved, the narrowest first."""
    parts = monomials(form)
    units = (part for part in parts if abs(parts[part]) == 1 and terms.varies(part))
    return sorted((part for part in units if _is_linear(parts, part)), key=lambda part: (part.high, part.order))


def _solving(form: Term, pivot: Term, value: Term) -> Callable[[Term], Term]:
    """What takes one of a polynomial's monomials out of terms, products included, given the polynomial's value."""
    other = pivot + (value - form) * monomials(form)[pivot]
    if pivot.op != "mul":
        return Substitution({pivot: other})

    def step(term: Term, arguments: Sequence[Term]) -> Term | None:
        if term.op != "mul" or arguments != term.args or not (rest := terms.cofactor(term, pivot)):
            return None
        power = other
        while fewer := terms.cofactor(rest, pivot):
            power, rest = power * other, fewer
        return power * rest

    return lambda root: rewrite(root, step)


def _in_terms_of(formula: Term, form: Term, pivot: Term, value: Term) -> Term:
    """The formula with `value` for a polynomial that equals it, where that is shorter or bears on a product."""
    replace, blank = _solving(form, pivot, value), _solving(form, pivot, ZERO)

    def gains(test: Term) -> bool:
        found = list(terms.subterms([test])) if pivot.symbols <= test.symbols else []
        beside_products = test.op == "eq" and pivot in found and any(term.op == "mul" for term in found)
        if not _is_digit(pivot) and (beside_products or _is_multiplied(pivot, found)):
            return True
        sums = (term for term in found if term.op == "sum" and pivot in term.args)
        return any(_length(blank(term)) <= _length(term) - _length(form) for term in sums)

    return all_of(replace(test) if gains(test) else test for test in conjuncts(formula))


def _is_multiplied(monomial: Term, found: Sequence[Term]) -> bool:
    return any(term.op == "mul" and term is not monomial and terms.cofactor(term, monomial) for term in found)


def _is_digit(term: Term) -> bool:
    return _is_variable(term) and term.data.name.startswith(("quotient", "remainder"))


def _length(term: Term) -> int:
    return len(monomials(term).keys() - {ONE})


def _products(formula: Term) -> tuple[int, int]:
    """How many different products a formula has, and how often they occur."""
    uses = [part for term in terms.subterms([formula]) for part in term.args if part.op == "mul"]
    return len(set(uses)), len(uses)


def _named(formula: Term, found: Sequence[Term]) -> Term | None:
    """Name a sum that is multiplied, such as a row that is made of a tile's and a thread's.

    The sums that are tried are those that the formula bounds, and those that hold an atom which it squares.
    """
    products, before = [term for term in found if term.op == "mul"], _products(formula)
    squared = {atom for term in products for atom in term.args if term.args.count(atom) > 1}
    bounded = [test.args[0] for test in conjuncts(formula) if test.op == "le"]
    scales = {terms.product([x for x in term.args if not terms.varies(x)]) for term in products if squared}
    scaled = (terms.quotient(term, scale) for term in found if term.op == "sum" for scale in scales)
    forms = {*map(_moving, bounded), *(form for form in map(_moving, scaled) if squared.intersection(form.args))}
    for form in sorted(forms, key=lambda form: (len(form.args), form.order)):
        if form.op != "sum" or any(_is_digit(part) or _is_division(part) for part in terms.subterms([form])):
            continue
        name = _standing_for(form, "sum")
        pivots = (pivot for pivot in _pivots(form) if _is_multiplied(pivot, products))
        changed = min((_in_terms_of(formula, form, pivot, name) for pivot in pivots), key=_products, default=formula)
        kinds, uses = _products(changed)
        if kinds <= before[0] and uses < before[1]:
            return changed & equal(name, form) & _ceiling(form, formula, name)
    return None


def _ceiling(form: Term, formula: Term, value: Term) -> Term:
    """That a polynomial's value is at most what it is with each atom at its stated bound, if that is the launch's.

    It holds since the polynomial grows with each of those atoms. So `block * 256 + thread` is below `blocks * 256`.
    """
    most = {atom: terms.const(atom.high) for atom in monomials(form) if _is_variable(atom) and atom.high < _FEW}
    for test in conjuncts(formula):
        parts = monomials(test.args[0]) if test.op == "le" else {}
        moving = [part for part in parts if terms.varies(part)]
        if len(moving) == 1 and _is_variable(moving[0]) and parts[moving[0]] == 1:
            most[moving[0]] = moving[0] - test.args[0]
    moving = [part for part in monomials(form) if terms.varies(part)]
    atoms = [atom for part in moving for atom in factors(part)]
    if any(monomials(form)[part] < 0 for part in moving) or any(atom.low < 0 for atom in atoms):
        return terms.TRUE
    if not all(atom in most for atom in atoms if terms.varies(atom)):
        return terms.TRUE
    return value <= Substitution({atom: most[atom] for atom in atoms if terms.varies(atom)})(form)


def _moving(term: Term) -> Term:
    """The part of a polynomial that differs between threads, without its common factor and mostly positive."""
    form = terms.primitive(terms.polynomial({part: n for part, n in monomials(term).items() if terms.varies(part)}))
    return form if form.high >= -form.low else -form


def _divisions(formula: Term, by_threads: bool) -> Iterator[tuple[Term, Term]]:
    """The dividends and divisors to work on, of which each divisor has a known sign.

    A constant divisor counts only between the launch's sizes, if it leaves no remainder or its quotient is multiplied.
    """
    tests, found = set(conjuncts(formula)), list(terms.subterms([formula]))
    multiplied = {atom for term in found if term.op == "mul" for atom in term.args}
    for term in (term for term in found if term.op in ("floordiv", "mod")):
        a, b = term.args
        if b.is_const:
            if not terms.varies(a) and (term in multiplied if term.op == "floordiv" else equal(term, 0) in tests):
                yield a, b
        elif (by_threads or not terms.varies(b)) and (b.low > 0 or b.high < 0 or (b > 0) in tests or (b < 0) in tests):
            yield a, b


def divided(formula: Term, by_threads: bool = False) -> Term | None:
    """Name a quotient and its remainder, and write the dividend as `divisor * quotient + remainder`.

    Inner divisions come first, and then those by fewer factors, so that the digits are split off from the lowest.
    Divisors that differ between threads are best left until they are known to agree, and are taken `by_threads`.
    """

    def rank(pair: tuple[Term, Term]) -> tuple[int, int]:
        inner = sum(map(_is_division, terms.subterms(pair)))
        return inner, max(len(factors(part)) for part in monomials(pair[1]))

    if not (pair := min(_divisions(formula, by_threads), key=rank, default=None)):
        return None
    a, b = pair
    positive = b.low > 0 or (b > 0) in conjuncts(formula)
    whole, rest = arithmetic.floordiv(a, b), arithmetic.mod(a, b)
    if positive and (shorter := _shorter(a, b, set(conjuncts(formula)))):
        return Substitution(dict(zip((whole, rest), shorter, strict=True)))(formula)
    quotient, remainder = _standing_for(whole, "quotient"), _standing_for(rest, "remainder")
    formula = rewrite(formula, lambda term, _: quotient if term is whole else remainder if term is rest else None)
    digit = (remainder >= 0) & (remainder < b) if positive else (remainder <= 0) & (remainder > b)
    value = b * quotient + remainder
    if b.is_const and equal(remainder, 0) not in conjuncts(formula):
        inexact = Substitution({remainder: a - b * quotient})
        return inexact(formula) & (b * quotient <= a) & (a < b * quotient + b)
    if _is_variable(a) and a.data not in b.symbols:
        return _replaced(formula, a, value) & digit
    formula &= _ceiling(a, formula, value)
    formula = min((_in_terms_of(formula, a, pivot, value) for pivot in _pivots(a)), key=_products, default=formula)
    return formula & digit & equal(a, value)


def _shorter(a: Term, b: Term, known: set[Term]) -> tuple[Term, Term] | None:
    """`divmod(a, b)` by a shorter division, for a positive `b`.

    A multiple of `b` comes out whole. If `b` is `s * c` and `a` is `s * high + low`, with `low` from 0 to `s - 1`, the
    quotient is `high // c` and the remainder `s * (high % c) + low`.
    """
    whole = terms.quotient(a, b)
    rest = a - whole * b
    if _length(rest) < _length(a):
        return whole + arithmetic.floordiv(rest, b), arithmetic.mod(rest, b)
    if (a >= 0) in known | {terms.TRUE} and (a < b) in known | {terms.TRUE}:
        return ZERO, a
    for stride in dict.fromkeys(factor for part in monomials(b) for factor in factors(part)):
        c, high = terms.quotient(b, stride), terms.quotient(a, stride)
        low = a - high * stride
        if stride * c is b and high is not ZERO and {low >= 0, low < stride} <= known | {terms.TRUE}:
            return arithmetic.floordiv(high, c), stride * arithmetic.mod(high, c) + low
    return None
