"""The formula that says two threads make two given accesses to one element, with nothing to order them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from oxide.compiler.prover import terms
from oxide.compiler.prover.accesses import MemoryOp, Renaming, concurrent, itself, same
from oxide.compiler.prover.arithmetic import Substitution
from oxide.compiler.prover.induction import ENDLESS
from oxide.compiler.prover.ownership import AppliedLaws, with_facts
from oxide.compiler.prover.relevance import narrowest_scope
from oxide.compiler.prover.terms import FALSE, TRUE, Symbol, Term, all_of, equal
from oxide.compiler.prover.trace import Trace
from oxide.compiler.prover.world import Fact


class Query(NamedTuple):
    formula: Term
    core: Term
    """A weaker formula, without the conditions on data or the facts about loops, which seldom matter."""
    threads: tuple[Term, ...]
    """The first thread's place and its block's, and then the second's."""
    element: tuple[Term, ...]
    lead: tuple[Term, ...]
    """By how many iterations the first thread is ahead, in each loop round both accesses."""


class Queries:
    """The second thread is the first with new symbols for its place and for the iterations that it is on."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._world = world = trace.world
        self._twins: dict[Term, Term] = {}
        self._renamings: dict[tuple[Term, ...], Substitution] = {}
        self._extents = [threads * blocks for threads, blocks in zip(world.block_dim, world.grid_dim, strict=True)]
        axes = list(enumerate(self._extents))
        self._places = [Symbol(f"place{axis}", "thread", 0, extent.high - 1)() for axis, extent in axes]
        self._elements = [Symbol(f"element{axis}", "thread", 0, ENDLESS * extent.high)() for axis, extent in axes]
        flat: dict[Term, Term] = {}
        rows = zip(world.thread_idx, world.block_idx, world.block_dim, self._places, strict=True)
        for thread, block, threads, place in rows:
            flat |= {block: place} if thread.is_const else {thread: place - block * threads}
        self._flatten = Substitution(flat)

    def _renaming(self, variables: Sequence[Term]) -> Substitution:
        key = tuple(variable for variable in variables if not variable.is_const)
        for variable in key:
            symbol: Symbol = variable.data
            if variable not in self._twins:
                self._twins[variable] = Symbol(f"{symbol.name}'", symbol.kind, symbol.low, symbol.high, symbol.origin)()
        if key not in self._renamings:
            self._renamings[key] = Substitution({variable: self._twins[variable] for variable in key})
        return self._renamings[key]

    def cases(self, first: MemoryOp, second: MemoryOp, same_block: bool) -> Iterator[Query]:
        """Queries that between them cover every way for the accesses to race, within a block or between two.

        Where a clock runs in a loop round both, the threads are most likely on the same iteration. That case is split
        off, with one symbol for both, so that whatever the iteration determines is plainly equal.
        """
        world = self._world
        timed = terms.symbols_of(first.clocks if same_block else self._trace.times(first, "grid", "cluster"))
        in_both = [one.number for one in first.iterations if one in second.iterations]
        common = [number for number in in_both if number.data in timed]
        place = world.thread_idx + ([] if same_block else world.block_idx)
        near = TRUE if same_block else FALSE
        for shared in reversed(range(len(common) + 1)):
            own = [iteration.number for iteration in second.iterations if iteration.number not in common[:shared]]
            other = self._renaming([*place, *own])
            differ = ~equal(common[shared], other(common[shared])) if shared < len(common) else TRUE
            who = world.thread_idx if same_block else world.block_idx
            timing = differ & concurrent(world, self._trace.clocks, (first, itself), (second, other), near)
            formula = timing & ~same(who, [*map(other, who)])
            if not same_block and first.node.place.array.space == "shared":
                formula &= self._same_cluster(other)
            elif narrowest_scope(first.node, second.node) == "cluster":
                formula &= ~self._same_cluster(other)
            if formula is not FALSE:
                formula &= same(first.indices, [*map(other, second.indices)])
            if formula is FALSE:
                continue
            formula &= first.condition & other(second.condition)
            laws = AppliedLaws(self._trace.laws)
            used = [*first.indices, first.condition, *map(other, (*second.indices, second.condition))]
            formula &= laws.add(used, used=True)
            facts = self._facts(self._known(first), self._known(second), other)
            whole = with_facts(formula, facts, first.indices)
            if (more := laws.add([whole])) is not TRUE:
                whole = with_facts(whole & more, facts)
            core = whole
            if not any(symbol.kind in ("iteration", "approximate") for symbol in timing.symbols):
                core = with_facts(_without_data(formula, first, second), self._facts(world.facts, world.facts, other))
            threads = (*world.thread_idx, *world.block_idx)
            lead = tuple(number - other(number) for number in in_both)
            yield Query(whole, core, (*threads, *map(other, threads)), first.indices, lead)

    def by_global_index(self, first: MemoryOp, second: MemoryOp) -> Term | None:
        """A formula weaker than all the cases, if the accesses depend only on the threads' places in the whole grid.

        It has one unknown for each `block_idx * block_dim + thread_idx`, and so fewer products.
        """
        found = terms.subterms([*first.indices, *second.indices])
        if not any(term.op == "mul" and terms.varies(term) for term in found):
            return None
        condition, *indices = self._globally(first, _without_data(first.condition, first, second))
        other_condition, *other_indices = self._globally(second, _without_data(second.condition, first, second))
        parts = [condition, other_condition, *indices, *other_indices]
        if any(symbol.kind == "block" for symbol in terms.symbols_of(parts)):
            return None
        other = self._renaming([*self._places, *self._elements, *(iteration.number for iteration in second.iterations)])
        formula = condition & other(other_condition) & same(indices, [*map(other, other_indices)])
        differences = []
        for place, element, extent in zip(self._places, self._elements, self._extents, strict=True):
            mine = element if element.symbols & terms.symbols_of(indices) else place
            theirs = element if element.symbols & terms.symbols_of(other_indices) else place
            differences.append(~equal(mine, other(theirs)))
            if not formula.symbols.isdisjoint(extent.symbols):
                formula &= (place < extent) & (other(place) < extent)
        formula &= terms.any_of(differences)
        formula &= AppliedLaws(self._trace.laws).add([formula])
        return with_facts(formula, self._facts(self._world.facts, (), other))

    def _globally(self, access: MemoryOp, condition: Term) -> list[Term]:
        """A condition and an access's indices, in terms of the thread's place in the grid.

        If iteration `k` appears only in `place + k * extent`, that becomes one unknown, on which no two threads agree.
        """
        parts = [*map(self._flatten, (condition, *access.indices))]
        for place, element, extent in zip(self._places, self._elements, self._extents, strict=True):
            for iteration in () if place.is_const else access.iterations:
                changed = [*map(Substitution({place: element - iteration.number * extent}), parts)]
                if iteration.number.data in terms.symbols_of(parts[1:]) - terms.symbols_of(changed[1:]):
                    parts = changed
                    break
        return parts

    def between_clusters(self, query: Query) -> Query:
        """The query, for two threads of different clusters alone."""
        other = Substitution(dict(zip(query.threads[3:6], query.threads[9:], strict=True)))
        return query._replace(formula=query.formula & ~self._same_cluster(other))

    def _same_cluster(self, other: Substitution) -> Term:
        return same(self._world.cluster_idx, [*map(other, self._world.cluster_idx)])

    def _known(self, access: MemoryOp) -> list[Fact]:
        return [*self._world.facts, *access.facts, *(fact for one in access.iterations for fact in one.facts)]

    def _facts(self, first: Sequence[Fact], second: Sequence[Fact], other: Substitution) -> list[tuple[Fact, Renaming]]:
        """The facts of each thread."""
        twins = {variable.data: twin.data for variable, twin in self._twins.items() if other(variable) is twin}
        theirs = (Fact(frozenset(twins.get(one, one) for one in about), fact) for about, fact in second)
        return [*((fact, itself) for fact in first), *((fact, other) for fact in theirs)]


def _without_data(formula: Term, *accesses: MemoryOp) -> Term:
    """The conjuncts that are about no data but those from which the addresses are computed."""
    used = terms.symbols_of(term for access in accesses for term in (*access.indices, *access.clocks))
    return all_of(part for part in terms.conjuncts(formula) if all(one.kind != "data" for one in part.symbols - used))
