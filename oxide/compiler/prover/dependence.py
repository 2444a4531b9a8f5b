"""What an access depends on, so that the advice for a race keeps its meaning. No verdict rests on this."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from oxide.compiler.analysis.ssa import BackwardSlice, Item, UseDef, own_operands
from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover.relevance import Touch, grouped, is_barrier, writes

Axis: TypeAlias = tuple[str, int]
"""`"thread_idx"` or `"block_idx"`, and 0 to 2."""


class Influences(UseDef):
    @functools.cached_property
    def positions(self) -> dict[ir.Statement, int]:
        return {node: position for position, node in enumerate(self.statements)}

    def steering(self, node: ir.Statement) -> list[ir.Value]:
        """The conditions and bounds that decide whether, and how often, a statement is reached."""
        outer, found, position = self.around(node), self._tests(node), self.positions.__getitem__
        for holder in outer:
            for jump in self.arrivals(holder):
                loops = (loop for loop in self.around(jump) if isinstance(loop, ir.Loop) and loop is not holder)
                if position(jump) < position(node) or any(loop in outer for loop in loops):
                    found += self._tests(jump)
        return found

    def _tests(self, node: ir.Statement) -> list[ir.Value]:
        return [value for holder in self.around(node) for value in own_operands(holder)]

    def sources(self, values: Iterable[ir.Value]) -> set[ir.Statement]:
        """The statements from which some values are computed, with the loops whose counters they use."""

        def needs(node: ir.Statement) -> list[ir.Value]:
            return [*own_operands(node), *(test for jump in self.arrivals(node) for test in self._tests(jump))]

        statements, variables = self.slice(values, needs)
        loops = (node for node in self.statements if isinstance(node, ir.Loop))
        return statements.union(loop for loop in loops if loop.counter and loop.counter.variable in variables)

    def deciding(self, accesses: Sequence[Touch]) -> BackwardSlice:
        """All that bears on which elements some accesses reach and on what orders them, in a run with no fault.

        A value is followed through memory, to every write of the array that it is read from.
        """
        writers = grouped(
            (node for node in self.statements if isinstance(node, Touch) and writes(node)), lambda x: x.place.array
        )
        steered: set[object] = set()

        def reached(node: ir.Statement) -> list[ir.Value]:
            # Statements with no jump between them are reached alike, and a long kernel has many.
            key = self.parents.get(node), bisect.bisect(jumps, self.positions[node])
            found = [] if key in steered else self.steering(node)
            steered.add(key)
            return found

        def needs(node: ir.Statement) -> list[Item]:
            if isinstance(node, ir.Check):
                return []
            found: list[Item] = [*own_operands(node), *(x for jump in self.arrivals(node) for x in self._tests(jump))]
            if isinstance(node, Touch):
                found += reached(node) if writes(node) else ()
                found += () if isinstance(node, ir.Store) else writers.pop(node.place.array, ())
            return found

        jumps = [position for node, position in self.positions.items() if isinstance(node, ir.Jump)]
        roots = [value for node in accesses for value in (*node.place.selectors, node.place.guard)]
        roots += [value for node in (*accesses, *filter(is_barrier, self.statements)) for value in reached(node)]
        return self.slice(roots, needs)

    def axes(self, values: Iterable[ir.Value]) -> set[Axis]:
        """The coordinates of a thread that some values may vary with."""
        found: set[Axis] = set()
        for node in self.sources(values):
            if isinstance(node, ir.Let) and node.op in ("thread_idx", "block_idx"):
                found.update((node.op, int(axis.value)) for axis in node.operands if isinstance(axis, ir.Const))
            elif isinstance(node, ir.Atomic) or (isinstance(node, ir.Load) and node.place.array.space == "local"):
                found.update((op, axis) for op in ("thread_idx", "block_idx") for axis in range(3))
        return found

    def updates(self, access: Touch) -> bool:
        """Whether it is a store that reads its element first, to compute the value or to decide whether to store."""
        if not isinstance(access, ir.Store):
            return False
        loads = (node for node in self.sources([access.value, *self.steering(access)]) if isinstance(node, ir.Load))
        return any(load.place.array is access.place.array and self._alike(load, access) for load in loads)

    def _alike(self, load: ir.Load, store: ir.Store) -> bool:
        """An index that is loaded twice is two values, so those are compared by their text."""
        return load.place.selectors == store.place.selectors or load.span.snippet() == store.span.snippet()
