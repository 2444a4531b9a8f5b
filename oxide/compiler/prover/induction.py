"""What a loop's variables hold on any one iteration, as functions of the iteration's number.

The loop's body is followed once with a placeholder for each variable, which gives the next iteration's values in terms
of this iteration's. A variable then gets the first of these forms that fits:

- `initial + k * step` in iteration `k`, or a short cycle of constants. These are exact.
- `initial + k * least + extra(k)`, if each iteration adds a bounded amount. `extra` is unknown, but never falls.
- The value that some earlier iteration assigned, if that is a function of the iteration alone.
- An unknown function of the iteration, within an interval that holds by induction, and perhaps a power of two.

An unknown function also takes, as arguments, all that its variable is computed from outside the loop. So two threads
agree on it exactly where they agree on those.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from oxide.compiler.analysis.intervals import Interval, join, widen
from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import arithmetic, terms
from oxide.compiler.prover.arithmetic import Substitution
from oxide.compiler.prover.operations import Values, ingredients
from oxide.compiler.prover.overflow import greatest
from oxide.compiler.prover.terms import Symbol, Term, const
from oxide.compiler.prover.world import bounds_under
from oxide.compiler.types import Scalar

ENDLESS = 1 << 100
"""More iterations than any loop can take, even one that a compiler replaces with a formula."""
LIFETIME = 1 << 54
"""More accesses than a thread can make one after another: half a year's, at one a nanosecond."""

_Ranges: TypeAlias = dict[Term, Interval]

_LONGEST_CYCLE = 8
_MOST_HALVINGS = 66
_HIGHS = (0, 1 << 12, (1 << 31) - 1, 1 << 50)
_LOWS = (1, *(-mark for mark in _HIGHS))


class Range(NamedTuple):
    """A loop's counter."""

    start: Term
    stop: Term
    step: Term

    def at(self, iteration: Term) -> Term:
        return self.start + iteration * self.step

    def includes(self, iteration: Term) -> Term:
        value = self.at(iteration)
        return ((self.step > 0) & (value < self.stop)) | ((self.step < 0) & (value > self.stop))

    def max_trips(self) -> int:
        span, step = self.stop - self.start, self.step
        up = -(-span.high // max(step.low, 1)) if step.high > 0 else 0
        down = -(span.low // max(-step.high, 1)) if step.low < 0 else 0
        return max(up, down, 0)

    def span(self) -> Term:
        """A term whose magnitude bounds the number of iterations."""
        return self.stop if self.start.low >= 0 and self.step.low >= 0 else self.stop - self.start

    def length(self) -> Term | None:
        """The number of iterations, if the step is a constant."""
        if not self.step.is_const or not self.step.low:
            return None
        return arithmetic.maximum(-arithmetic.floordiv(self.start - self.stop, self.step), terms.ZERO)


class Carried(NamedTuple):
    """One variable of a loop, as an integer."""

    variable: ir.Var | None
    """`None` for a count of barriers, which never wraps."""
    initial: Term
    current: Term
    following: Term

    @property
    def step(self) -> Term:
        return self.following - self.current


class Evolution(NamedTuple):
    at: Callable[[Term], Term]
    unknown: Symbol | None = None
    """What the form leaves open, and the loop's recurrence should pin down."""


class Induction:
    """The forms of a loop's variables, and a bound on its iterations."""

    def __init__(
        self,
        values: Values,
        loop: ir.Loop,
        iteration: Term,
        carried: Sequence[Carried],
        proceeds: Term,
        made: Iterable[Symbol],
    ) -> None:
        """`proceeds` says that an iteration leads to another; `made` is the symbols that the probe brought in."""
        self._values, self._overflow, self._loop = values, values.world.overflow, loop
        self.carried, self._proceeds, self._iteration = carried, proceeds, iteration
        self._local = terms.symbols_of([iteration, *(one.current for one in carried)])
        self._unstable = self._local.union(made)

        self.last = iteration.high
        self.size = self._overflow.size(iteration)
        self.unwrapped = [one for one in carried if self._limits_trips(one)]
        """The variables that the loop's own condition keeps from wrapping."""
        self._limit_trips_jointly()
        if self.last > LIFETIME and self._follows_data():
            self.last, self.size = LIFETIME, const(LIFETIME)
        forms = {one.current: self._affine(one) or self._cyclic(one) for one in carried}
        ranges = self._ranges([one for one in carried if not (forms[one.current] or _is_float(one) or _is_steady(one))])
        for one in carried:
            forms[one.current] = (
                forms[one.current]
                or self._tied(one, forms)
                or self._monotone(one)
                or self._last_assigned(one)
                or self._unknown(one, ranges.get(one.current))
            )
        self.forms = [form for form in forms.values() if form]

    def unrolling_helps(self) -> bool:
        """Whether some variable that has no exact form would be known exactly on each single iteration."""
        return any(
            form.unknown and all(symbol.kind != "data" for symbol in one.following.symbols)
            for one, form in zip(self.carried, self.forms, strict=True)
        )

    def _follows_data(self) -> bool:
        """Whether each iteration must really be run, since what it does depends on an element that it loads."""
        found = terms.subterms([self._proceeds, *(one.following for one in self.carried)])
        loads = (term for term in found if term.op == "apply" and isinstance(term.data.origin, ir.Load | ir.Atomic))
        return any(load.data.kind == "data" and load.symbols & self._local - self._iteration.symbols for load in loads)

    def _sources(self, of: Carried) -> list[Carried]:
        """A variable, and all those from which it is computed."""
        found = [of]
        for one in found:
            known = terms.symbols_of(other.current for other in found)
            found.extend(other for other in self.carried if other.current.data in one.following.symbols - known)
        return found

    def _arguments(self, of: Carried) -> tuple[Term, ...]:
        return ingredients([term for one in self._sources(of) for term in (one.initial, one.following)], self._local)

    def _limits_trips(self, one: Carried) -> bool:
        """Bound the iterations, if a variable moves steadily towards a bound at which the loop stops."""
        step = one.step
        if one.variable is None or not one.variable.type.is_integer or step.low <= 0 <= step.high:
            return False
        sign = 1 if step.low > 0 else -1
        start, step = one.initial * sign, step * sign
        for test in terms.conjuncts(self._proceeds):
            if test.op != "le":
                continue
            plain = Substitution({one.current: one.current}, wrap=lambda term, _: term)(test.args[0])
            factor = terms.monomials(plain).get(one.current, 0)
            rest = plain - one.current * factor
            if factor * sign <= 0 or one.current.data in rest.symbols:
                continue
            # Suppose that the variable is within this interval. If nothing then wraps, it is so next time too.
            bound = -rest.low // abs(factor)
            ends = (sign * start.low, sign * max(start.high, bound + step.high))
            reached = Symbol("reached", "iteration", min(ends), max(ends))
            size = self._overflow.size
            reached.size = greatest(size(start), size(rest) + size(step))
            tested = Substitution({one.current: reached()}, self._overflow.wrap)(test.args[0])
            if self._overflow.fits(reached(), one.variable.type) and tested is rest + reached() * factor:
                last = max((bound - start.low) // step.low + 1, 0)
                if last < self.last:
                    self.last, self.size = last, reached.size * 2
                return True
        return False

    def _limit_trips_jointly(self) -> None:
        """Bound the iterations, if variables with constant steps close in on each other, as in `while low < high`."""

        def tests(iteration: Term, wrap: Callable[[Term, Scalar], Term]) -> list[Term]:
            steady = {one.current: wrap(one.initial + iteration * one.step, _type(one)) for one in movers}
            bounds = (test.args[0] for test in terms.conjuncts(self._proceeds) if test.op == "le")
            return [*map(Substitution(steady, wrap), bounds)]

        movers = [one for one in self.carried if one.variable and _type(one).is_integer and one.step.is_const]
        if len(movers) < 2 or self.last < ENDLESS:
            return
        free = Symbol("free", "iteration", 0, ENDLESS)()
        for position, test in enumerate(tests(free, lambda term, _: term)):
            if (factor := terms.monomials(test).get(free, 0)) > 0:
                rest = test - free * factor
                reached = Symbol("reached", "iteration", 0, max(-rest.low // factor + 1, 1))
                reached.size = self._overflow.size(rest) + 1
                if tests(reached(), self._overflow.wrap)[position] is rest + reached() * factor:
                    self.last, self.size = reached.high, reached.size
                    return

    def _affine(self, one: Carried) -> Evolution | None:
        step = one.step
        if step.is_const or (one.variable and not _is_float(one) and self._unstable.isdisjoint(step.symbols)):
            return Evolution(lambda iteration: one.initial + iteration * step)
        return None

    def _cyclic(self, of: Carried) -> Evolution | None:
        group = self._sources(of)
        others = self._unstable - terms.symbols_of(one.current for one in group)
        if any(_is_float(one) or not one.initial.is_const or others & one.following.symbols for one in group):
            return None
        states = [[one.initial for one in group]]
        while len(states) <= _LONGEST_CYCLE:
            advance = Substitution({one.current: value for one, value in zip(group, states[-1], strict=True)})
            state = [self._exact(one, advance(one.following)) for one in group]
            if state in states:
                break
            if not all(value.is_const for value in state):
                return None
            states.append(state)
        else:
            return None
        first = states.index(state)
        if first > 1 or (first == len(states) - 1 and of.current.data in self._proceeds.symbols):
            # The variable runs down to a value at which the loop stops, so there are few iterations to unroll.
            return None

        def at(iteration: Term) -> Term:
            in_cycle = arithmetic.mod(iteration - first, const(len(states) - first)) + first
            position = terms.ite(iteration < first, iteration, in_cycle)
            value = states[-1][0]
            for number, state in enumerate(states[:-1]):
                value = terms.ite(terms.equal(position, number), state[0], value)
            return value

        return Evolution(at)

    def _tied(self, one: Carried, forms: dict[Term, Evolution | None]) -> Evolution | None:
        """The form of a variable that moves with or against another, as the two cursors of a merge do."""
        for other, sign in itertools.product(self.carried, (1, -1)):
            form, drift = forms[other.current], one.step - other.step * sign
            alike = one.variable and other.variable and _type(one) is _type(other)
            if form and alike and drift.is_const and _is_steady(one):
                return _beside(form, one.initial - other.initial * sign, drift, sign)
        return None

    def _last_assigned(self, one: Carried) -> Evolution | None:
        """The form of a variable that some iterations set to a function of their number, as an argmin does."""
        outcomes = [one.following]
        while choices := [term for term in outcomes if term.op == "ite"]:
            settled = [term for term in outcomes if term not in choices]
            outcomes = list(dict.fromkeys([*settled, *(arm for choice in choices for arm in choice.args[1:])]))
        if len(outcomes) != 2 or one.current not in outcomes or not one.variable or not _type(one).is_integer:
            return None
        outcomes.remove(one.current)
        if self._unstable & outcomes[0].symbols - self._iteration.symbols:
            return None
        since = self._values.symbol("approximate", 0, self.last + 1, self._loop)
        arguments = self._arguments(one)

        def at(iteration: Term) -> Term:
            iterations = arithmetic.minimum(since(iteration, *arguments), iteration)
            return terms.ite(iterations > 0, Substitution({self._iteration: iterations - 1})(outcomes[0]), one.initial)

        since.size = self.size + 1
        return Evolution(at, since)

    def _monotone(self, one: Carried) -> Evolution | None:
        if not _is_steady(one):
            return None
        step = one.step
        slope = step.high - step.low
        extra = self._values.symbol("approximate", 0, slope * (self.last + 1), self._loop)
        extra.slope, extra.size = slope, (self.size + 1) * slope
        arguments = self._arguments(one)
        return Evolution(lambda iteration: one.initial + iteration * step.low + extra(iteration, *arguments), extra)

    def _exact(self, one: Carried, term: Term) -> Term:
        return self._overflow.wrap(term, one.variable.type) if one.variable and one.variable.type.is_integer else term

    def _advance(self, group: Sequence[Carried], ranges: _Ranges) -> _Ranges | None:
        """The intervals of an iteration that follows one within `ranges`, if any can."""
        probes = _probes(ranges)
        proceeds = Substitution(probes)(self._proceeds)
        guarded = {current: bounds_under(probe, proceeds) for current, probe in probes.items()}
        if proceeds is terms.FALSE or any(low > high for low, high in guarded.values()):
            return None
        advance = Substitution(_probes(guarded))
        following = {one.current: arithmetic.wrap(advance(one.following), _type(one)) for one in group}
        return {current: term.interval for current, term in following.items()}

    def _ranges(self, group: Sequence[Carried]) -> _Ranges:
        """Intervals that hold on every iteration that is reached."""
        initial = {one.current: one.initial.interval for one in group}
        # One by one, if that shows the loop to end, as one that halves or doubles a number soon does.
        ranges, hull = initial, initial
        tested = any(one.current.data in self._proceeds.symbols for one in group)
        for iteration in range(min(self.last + 1, _MOST_HALVINGS) if tested else 0):
            if (following := self._advance(group, ranges)) is None:
                self.last, self.size = iteration, const(iteration)
                return hull
            if following == ranges:
                break
            ranges, hull = following, _join(hull, following)
        # Otherwise widened until they hold, and then narrowed once.
        ranges, kinds = initial, {one.current: _type(one) for one in group}
        while True:
            hull = _join(initial, self._advance(group, ranges) or initial)
            wider = {key: widen(ranges[key], hull[key], kinds[key], _LOWS, _HIGHS) for key in ranges}
            if wider == ranges:
                return hull
            ranges = wider

    def _unknown(self, one: Carried, bounds: Interval | None) -> Evolution:
        arguments = self._arguments(one)
        if bounds is None:
            data = one.variable in self._values.world.from_data
            number = self._values.symbol("data" if data else "approximate", 0, 1 << 64, self._loop)
            return Evolution(lambda iteration: number(iteration, *arguments))
        symbol = self._values.symbol("approximate", *bounds, self._loop)
        low, high = bounds_under(symbol(), Substitution({one.current: symbol()})(self._proceeds))
        guarded = Symbol("guarded", "iteration", min(low, high), high, power=arithmetic.is_power(one.initial))
        guarded.size = self._guarded_size(one) if low >= 0 else None
        following = arithmetic.wrap(Substitution({one.current: guarded()})(one.following), _type(one))
        symbol.power = guarded.power and arithmetic.is_power(following)
        symbol.size = self._overflow.size(one.initial)
        if not (following.op == "floordiv" and following.args[0] is guarded()):
            symbol.size += self._overflow.size(following)
        return Evolution(lambda iteration: symbol(iteration, *arguments), symbol)

    def _guarded_size(self, one: Carried) -> Term | None:
        """A bound from above on a variable, on an iteration that leads to another."""
        for test in terms.conjuncts(self._proceeds):
            if test.op == "le" and (factor := terms.monomials(test.args[0]).get(one.current, 0)) > 0:
                return self._overflow.size(test.args[0] - one.current * factor)
        return None


def _is_float(one: Carried) -> bool:
    return one.variable is not None and one.variable.type.is_float


def _is_steady(one: Carried) -> bool:
    """Whether each iteration adds an amount that is small for the variable's type."""
    if one.variable is None:
        return True
    return _type(one).is_integer and one.step.high - one.step.low <= 1 << (_type(one).bits // 2)


def _beside(form: Evolution, start: Term, drift: Term, sign: int) -> Evolution:
    return Evolution(lambda iteration: start + iteration * drift + form.at(iteration) * sign)


def _probes(ranges: _Ranges) -> dict[Term, Term]:
    return {current: Symbol("probe", "iteration", *bounds)() for current, bounds in ranges.items()}


def _join(first: _Ranges, second: _Ranges) -> _Ranges:
    return {key: join(interval, second[key]) for key, interval in first.items()}


def _type(one: Carried) -> Scalar:
    assert one.variable is not None
    return one.variable.type


def is_convex(proceeds: Term, iteration: Term) -> bool:
    """Whether a condition that holds on two iterations holds on all those between."""

    def linear(monomial: Term) -> bool:
        return [factor for factor in terms.factors(monomial) if iteration.data in factor.symbols] in ([], [iteration])

    return all(
        iteration.data not in test.symbols or (test.op == "le" and all(map(linear, terms.monomials(test.args[0]))))
        for test in terms.conjuncts(proceeds)
    )
