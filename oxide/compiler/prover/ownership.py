"""The fact that lets data steer an address: *this holder owns this interval of integers*.

An element of a `Distinct`, a segment of an `Offsets`, a ticket and a thread's part of a scan are all `Holding`s. Each
stands in the `Law` of an unknown function, whose arguments say whose value it is: an index, or a thread and the
iterations that it is on. So a value keeps its law wherever it goes. A shuffle, a read of another thread's store or a
later iteration only changes the arguments, and `AppliedLaws` applies the laws to whichever arguments a query has.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import presolve, terms
from oxide.compiler.prover.accesses import Renaming, itself, same
from oxide.compiler.prover.arithmetic import Substitution
from oxide.compiler.prover.terms import FALSE, ONE, TRUE, ZERO, Kind, Symbol, Term, all_of, equal, implies
from oxide.compiler.prover.world import Fact, World

_MOST_INSTANCES = 48
_BUDGET = 200_000
"""The work that one question about a single thread may take."""
_TRACE_BUDGET = 1_000_000
"""And all those of one trace. A sorting network could otherwise ask them of every pair of its steps."""
_WORK_PER_QUESTION = 5000
_WORK_PER_TERM = 40


class IntervalPool(Protocol):
    """The integers that some holders divide among themselves."""

    def relate(self, first: AppliedLaw, second: AppliedLaw) -> Term:
        """What is true of two of its holdings that have one key."""


class Holding(NamedTuple):
    pool: IntervalPool
    key: tuple[Term, ...]
    """Which of several such pools it is, as a counter's index or a scan's warp says."""
    holder: tuple[Term, ...]
    start: Term
    width: Term

    def renamed(self, at: Renaming) -> Holding:
        return Holding(self.pool, (*map(at, self.key),), (*map(at, self.holder),), at(self.start), at(self.width))

    @property
    def stop(self) -> Term:
        return self.start + self.width


@dataclass(eq=False)
class Law:
    """What is known of an unknown function, applied to `variables`."""

    variables: tuple[Term, ...]
    fact: Term = TRUE
    holding: Holding | None = None
    when: Term | None = None
    """For the result of an event: whether the event happens.

    Such a law is applied only to a value that a thread has already used. An event that is still to come may never
    happen, and a counter that is nearly spent has no room for it."""
    sources: tuple[Term, ...] = ()
    """For an event: the values that have been computed by then."""


class AppliedLaw(NamedTuple):
    law: Law
    at: Renaming
    holding: Holding


class Disjoint:
    """A pool in which different holders' intervals do not overlap. One that starts below zero is no interval."""

    def relate(self, first: AppliedLaw, second: AppliedLaw) -> Term:
        a, b = first.holding, second.holding
        return same(a.holder, b.holder) | (a.start < 0) | (a.stop <= b.start) | (b.stop <= a.start)


class Ordered(NamedTuple):
    """A pool whose intervals come in the order of their holders."""

    widths: tuple[int, int] | None = None
    """If they also leave no gaps: the least and the most that a holder takes."""

    def relate(self, first: AppliedLaw, second: AppliedLaw) -> Term:
        return self._before(first.holding, second.holding) & self._before(second.holding, first.holding)

    def _before(self, a: Holding, b: Holding) -> Term:
        between = b.holder[0] - a.holder[0] - 1
        return implies(between >= 0, self.spans(b.start - a.stop, between))

    def spans(self, gap: Term, holders: Term) -> Term:
        """What a gap may be that so many holders fill."""
        if not self.widths:
            return gap >= 0
        return (gap >= holders * self.widths[0]) & (gap <= holders * self.widths[1])


def with_facts(formula: Term, facts: Iterable[tuple[Fact, Renaming]], shown: Sequence[Term] = ()) -> Term:
    """Add each fact about a symbol of the formula or of `shown`, or that such a fact brings in."""
    waiting = list(facts)
    while formula is not FALSE:
        mentioned = terms.symbols_of([formula, *shown])
        if not (due := [row for row in waiting if not row[0].subjects.isdisjoint(mentioned)]):
            break
        waiting = [row for row in waiting if row[0].subjects.isdisjoint(mentioned)]
        formula &= all_of(at(fact.formula) for fact, at in due)
    return formula


class Laws:
    """The laws of one trace's unknown functions."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.of: dict[Symbol, Law] = {}
        self._extents = dict(zip(world.thread_idx + world.block_idx, world.block_dim + world.grid_dim, strict=True))
        self._refuted: dict[Term, bool] = {}
        self._work_left = _TRACE_BUDGET

    def declare(self, value: Term, law: Law) -> None:
        """`value` is the function applied to the law's variables, or a constant if it has only one value."""
        if not value.is_const:
            self.of[value.data] = law

    def claim(self, function: Symbol, array: ir.Array) -> None:
        """The function gives the elements of a `Distinct` or an `Offsets`, which the launch has checked.

        Out of bounds it may be anything, so it is taken to go on as it began.
        """
        if function not in self.of:
            index = Symbol("index", "iteration", -(1 << 200), 1 << 200)()
            pool, width = (Disjoint(), ONE) if array.claim == "distinct" else (Ordered(), ZERO)
            self.of[function] = Law((index,), holding=Holding(pool, (), (index,), function(index), width))

    def has_events(self, value: Term) -> bool:
        return any(self.of[symbol].when is not None for symbol in value.symbols if symbol in self.of)

    def exists(self, variables: Sequence[Term], values: Sequence[Term]) -> Term:
        """Whether there is a thread, and an iteration, with these values for the variables."""
        changed = [
            (variable, value) for variable, value in zip(variables, values, strict=True) if value is not variable
        ]
        inside = ((value >= variable.low) & (value <= variable.high) for variable, value in changed)
        return all_of([*inside, *(value < self._extents[name] for name, value in changed if name in self._extents)])

    def refutes(self, formula: Term, facts: Iterable[Fact]) -> bool:
        """Whether a short attempt shows that a formula about the symbolic thread never holds."""
        if formula is FALSE or self._work_left <= 0:
            return formula is FALSE
        self._work_left -= sum(_WORK_PER_TERM for _ in terms.subterms([formula]))
        if presolve.simplify(formula, ())[0] is FALSE:
            return True
        known = AppliedLaws(self)
        formula &= known.add([formula], used=True)
        formula = with_facts(formula, ((fact, itself) for fact in (*self.world.facts, *facts)))
        if formula not in self._refuted:
            from oxide.compiler.prover import smt, solver

            context = smt.Z3Context()
            context.budget = _BUDGET
            self._refuted[formula] = solver.refutes(context, presolve.simplify(formula, ())[0])
            self._work_left -= _WORK_PER_QUESTION + _BUDGET - context.budget
        return self._refuted[formula]


class AppliedLaws:
    """Applies the laws to the terms of one formula."""

    def __init__(self, laws: Laws) -> None:
        self._laws = laws
        self._seen: set[tuple[Term, Term]] = set()
        self._holdings: list[tuple[Term, Term, AppliedLaw]] = []

    def add(self, roots: Sequence[Term], used: bool = False) -> Term:
        """What the laws say that is new. Only values that are `used` are known to come from events that are past."""
        found: list[Term] = []
        pending: list[tuple[Sequence[Term], Term | None, tuple[Law, ...]]] = [(roots, TRUE if used else None, ())]
        for values, past, chain in pending:
            for term in terms.subterms(values, lambda term: self._laws.of.keys().isdisjoint(term.symbols)):
                law = self._laws.of.get(term.data) if term.op == "apply" else None
                if law is None or law in chain or (valid := TRUE if law.when is None else past) is None:
                    continue
                if {(term, TRUE), (term, valid)} & self._seen or len(self._seen) >= _MOST_INSTANCES:
                    continue
                self._seen.add((term, valid))
                at = Substitution(
                    {old: new for old, new in zip(law.variables, term.args, strict=True) if old is not new}
                )
                valid &= self._laws.exists(law.variables, term.args) & at(law.when or TRUE)
                if valid is FALSE:
                    continue
                said = [implies(valid, at(law.fact)), *self._relations(term, valid, law, at)]
                found += said
                pending.append(([*map(at, law.sources)], valid, (*chain, law)))
                pending.append((said, None, ()))
        return all_of(found)

    def _relations(self, term: Term, valid: Term, law: Law, at: Renaming) -> list[Term]:
        if law.holding is None:
            return []
        mine, found = AppliedLaw(law, at, law.holding.renamed(at)), []
        for other_term, other_valid, other in self._holdings:
            if other.holding.pool is mine.holding.pool and other_term is not term:
                both = valid & other_valid & same(mine.holding.key, other.holding.key)
                found += [] if both is FALSE else [implies(both, mine.holding.pool.relate(mine, other))]
        self._holdings.append((term, valid, mine))
        return found


def kind_of(value: Term) -> Kind:
    return "data" if any(symbol.kind == "data" for symbol in value.symbols) else "approximate"


def passed_on(laws: Laws, result: Term, value: Term, when: Term, fact: Term = TRUE, *sources: Term) -> Term:
    """Make `result`, the thread's own unknown, stand for a value that it has only `when` some statement is reached."""
    laws.declare(result, Law(result.args, equal(result, value) & fact, when=when, sources=(value, when, *sources)))
    return result
