"""Makes wide accesses of neighbours that are written out, as in `x, y = points[ids[i]]`.

A window's loads move up to the first of them, and its stores down to the last.

**Why the meaning is the same.** They are in one body and have one guard, so all are made or none. They pass no access
to their own bytes if either is a store, and no barrier, atomic or fence unless the array is read-only. They pass a way
out in two cases. Stores pass one that only a faulted thread takes, which need write nothing. Loads pass one if
`is_whole` puts them in bounds with the first, and either anyone may read them, or only a fault leads out, past which
the race proof has followed the thread.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from oxide.compiler.analysis.dependence import jumps_out
from oxide.compiler.analysis.runs import Access, Run, Transfer, WideAccess, grouped, transfers
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import Emitter, freeze
from oxide.compiler.ir.rewrite import with_bodies
from oxide.compiler.launch import Obstacle
from oxide.compiler.optimize.hoisting import may_not_finish, orders_memory
from oxide.compiler.optimize.windows import Widening, load_window, store_window


@dataclass
class _Group:
    """Accesses that could all be made where the first is, if they are loads, or else where the last is."""

    accesses: list[Access] = field(default_factory=list)
    passed: list[Access] = field(default_factory=list)
    """For loads: the stores that a further one would pass, or that may yet move down past the first."""


class SequenceWidener:
    def __init__(self, state: Widening) -> None:
        self.state = state

    def body(self, body: ir.Body) -> ir.Body:
        state = self.state
        own = [node for node in transfers(body) if state.alignment(node.place.array) > 1]
        changes: dict[ir.Statement, ir.Body] = {}
        if runs := [run for run in state.runs.written_out(own) if run.windows(state.alignment(run.array))]:
            positions = {node: position for position, node in enumerate(body)}
            for run in _Scan(state, runs).groups(body):
                for window in run.windows(state.alignment(run.array)):
                    changes |= self.moved(
                        window, sorted((one.node for one in window.accesses), key=positions.__getitem__)
                    )
        return tuple(new for node in body for new in changes.get(node, (with_bodies(node, self.body),)))

    def moved(self, window: WideAccess, nodes: list[Transfer]) -> dict[ir.Statement, ir.Body]:
        """What takes the place of each of a window's statements, which are given in their order."""
        lowest = window.accesses[0]
        is_load = isinstance(lowest.node, ir.Load)
        anchor = next(access for access in window.accesses if access.node is nodes[0 if is_load else -1])
        if lowest.node.place.array.space == "shared" and anchor.node.place.guard == ir.TRUE:
            # The assembler merges these, and schedules them better.
            self.state.obstacles |= dict.fromkeys(nodes, "choice")
            return {}
        self.state.moved.update(nodes)
        b, place = Emitter(anchor.node.span, None), anchor.node.place
        back = (anchor.offset - place.offset - lowest.offset + lowest.node.place.offset) // place.array.element.size
        column = b.op("sub", place.indices[-1].type, place.indices[-1], ir.Const(back, place.indices[-1].type))
        indices = (*place.indices[:-1], column) if is_load else lowest.node.place.indices
        start = place._replace(indices=indices, offset=lowest.node.place.offset)
        if is_load:
            for access, value in zip(window.accesses, load_window(b, window, start), strict=True):
                b.emit(ir.Let(ir.results(access.node)[0], "cast", (value,), access.node.span))
        else:
            store_window(
                b, window, start, [one.node.value for one in window.accesses if isinstance(one.node, ir.Store)]
            )
        return {node: freeze(b.code) if node is anchor.node else () for node in nodes}


class _Scan:
    """Cuts the runs of a body at whatever they cannot pass."""

    def __init__(self, state: Widening, runs: list[Run]) -> None:
        self.state = state
        self.run_of = {node: number for number, run in enumerate(runs) for node in run.nodes}
        self.runs = runs
        self.open: defaultdict[ir.Array, dict[int, _Group]] = defaultdict(dict)
        self.closed: list[_Group] = []

    def groups(self, body: ir.Body) -> list[Run]:
        for node in body:
            if isinstance(node, ir.Load | ir.Store):
                self.access(node)
            elif not isinstance(node, ir.Let) and any(self.open.values()):
                self.statement(node)
        self.closed += (group for groups in self.open.values() for group in groups.values())
        return [run for group in self.closed for run in grouped(group.accesses)]

    def close(self, array: ir.Array, number: int, obstacle: Obstacle) -> None:
        self.closed.append(self.open[array].pop(number))
        self.state.obstacles |= dict.fromkeys(self.runs[number].nodes, obstacle)

    def access(self, node: Transfer) -> None:
        array, own = node.place.array, self.run_of.get(node)
        if own is None and not self.open[array]:
            return
        access, groups = self.state.runs.access(node), self.open[array]
        for number, group in list(groups.items()):
            first = group.accesses[0].node
            if isinstance(first, ir.Store):
                if any(map(access.may_overlap, group.accesses)):
                    self.close(array, number, "store")
            elif isinstance(node, ir.Store):
                group.passed.append(access)
            elif number == own and any(map(access.may_overlap, group.passed)):
                self.close(array, number, "store")
        if own is None:
            return
        if own in groups and (obstacle := self.difference(groups[own].accesses[0].node, node)):
            self.close(array, own, obstacle)
        if own not in groups:
            delayed = [one for group in groups.values() for one in group.accesses if isinstance(one.node, ir.Store)]
            groups[own] = _Group(passed=delayed)
        groups[own].accesses.append(access)

    def difference(self, first: Transfer, later: Transfer) -> Obstacle | None:
        """Why two accesses may not both be made or both be skipped."""
        if self.state.runs.of(first.place.guard) != self.state.runs.of(later.place.guard):
            return "check"
        if isinstance(first, ir.Store) and first.place.array.space == "global":
            return None
        return "check" if first.place.silenced != later.place.silenced else None

    def statement(self, node: ir.Statement) -> None:
        inside, exits, jumps = list(ir.walk((node,))), may_not_finish(node), jumps_out((node,))
        by_faults = all(jump.keyword == ir.ESCAPE for jump in jumps) and not any(ir.find((node,), ir.Loop))
        is_ordered = any(map(orders_memory, inside))
        has_check = any(isinstance(inner, ir.Check) for inner in inside)
        touched = {at.array for inner in inside for at in ir.places(inner)}
        written = {at.array for inner in inside if not isinstance(inner, ir.Load) for at in ir.places(inner)}
        for array, number in [(array, number) for array, groups in self.open.items() for number in groups]:
            run, is_read_only = self.runs[number], array.access == "read"
            is_load = isinstance(run.accesses[0].node, ir.Load)
            if is_ordered and not is_read_only:
                self.close(array, number, "barrier")
            elif not is_read_only and array in (written if is_load else touched):
                self.close(array, number, "store")
            elif is_load and has_check and not all(one.place.checked for one in run.nodes):
                self.close(array, number, "unchecked")
            elif exits and not (by_faults or is_read_only):
                self.close(array, number, "exit")
            elif exits and is_load and not all(map(self.state.is_whole, run.windows(self.state.alignment(array)))):
                self.close(array, number, "check" if by_faults else "exit")
