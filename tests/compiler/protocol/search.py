"""A search of every state that some warps can reach, whatever their speeds and those of their copies.

A warp *signals* when it changes a barrier or starts a copy. Nobody can tell how far it has got between two signals, so
it goes on at once as far as its waits allow, and all that it has done since its last signal must stay valid until its
next. That covers each slower warp too. Likewise a barrier's copies land together, as late as its phase allows. Warps
with the same trace are interchangeable.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from tests.compiler.protocol.traces import PAGE, Event


class Violation(Exception):
    pass


class Barrier(NamedTuple):
    count: int
    pending: int
    nbytes: int = 0
    parity: int = 0


def steps(trace, columns):
    """The trace as signals, waits and reads. `columns` says which window each product must find in its stage.

    A `wgmma` reads until it is waited for. TMA may overtake any other read until a proxy fence.
    """
    found, groups, loads, syncs = [], [[]], [], Counter()
    columns, column = iter(columns), None
    for event in trace:
        if event.kind in ("wgmma", "ldmatrix"):
            reading = groups[-1] if event.kind == "wgmma" else loads
            if column is None:
                column = next(columns, "none")
            read = Event("read", tile=(event.tile[0], event.tile[1] // PAGE), column=column)
            reading.append(read)
            found.append(read)
            continue
        column = None
        if event.kind == "commit":
            groups.append([])
        elif event.kind == "land":
            groups = groups[-1 - event.number :]
        elif event.kind == "fence":
            loads = []
        elif event.kind == "wait":
            found.append(event)
        else:
            found += event, *dict.fromkeys(read for group in (*groups, loads) for read in group)
            if event.kind == "sync":
                found.append(Event("wait", event.barrier, syncs[event.barrier] % 2))
                syncs[event.barrier] += 1
    if any(groups):
        raise Violation("a warp ends with a product in flight")
    return tuple(found), next(columns, None) is None


class Search:
    """A state is each warp's place, the barriers, the copies in flight, and the column that each part of a tile has."""

    def __init__(self, traces, columns):
        self.warps, self.blocks = [], []
        for (block, _), trace in traces.items():
            found, is_complete = steps(trace, columns)
            if not is_complete and any(event.kind == "read" for event in found):
                raise Violation("a warp leaves out a product")
            self.warps.append(found)
            self.blocks.append(block)
        self.twins, self.parts = defaultdict(list), defaultdict(set)
        for number, warp in enumerate(self.warps):
            self.twins[self.blocks[number], warp].append(number)
        events = [event for warp in self.warps for event in warp]
        for event in (event for event in events if event.kind == "copy"):
            self.parts[event.tile[0], event.tile[1] // PAGE].add(event.tile)
        self.hardware = {x.barrier: Barrier(x.number, x.number) for x in events if x.kind == "sync"}

    def run(self):
        """The number of states. Raises `Violation`."""
        seen, pending = set(), [([0] * len(self.warps), self.hardware, frozenset(), {})]
        while pending:
            places, barriers, copies, contents = pending.pop()
            places = [
                self.advance(warp, at, barriers, copies, contents) for warp, at in zip(self.warps, places, strict=True)
            ]
            alike = tuple(tuple(sorted(places[k] for k in twins)) for twins in self.twins.values())
            if (key := (alike, frozenset(barriers.items()), copies, frozenset(contents.items()))) in seen:
                continue
            seen.add(key)
            running = {self.blocks[k] for k, at in enumerate(places) if at < len(self.warps[k])}
            if any(copy.tile[0] not in running for copy in copies):
                raise Violation("a block ends with a copy in flight")
            following = [*self.signals(places, barriers, copies, contents, running)]
            following += self.landings(places, barriers, copies, contents)
            if running and not following:
                raise Violation("deadlock")
            pending += following
        return len(seen)

    def advance(self, warp, at, barriers, copies, contents):
        start = at
        while start and warp[start - 1].kind in ("wait", "read"):
            start -= 1
        for place in range(start, len(warp)):
            event = warp[place]
            if event.kind == "read":
                if any(contents.get(part) != event.column for part in self.parts[event.tile] or [None]):
                    raise Violation("a race: a tile is read that is not there")
            elif event.kind != "wait":
                return place
            elif _living(barriers, event).parity == event.number:
                if place < at:
                    raise Violation("a slow warp can miss a phase")
                return place
        return len(warp)

    def signals(self, places, barriers, copies, contents, running):
        movers = (k for twins in self.twins.values() for k in {places[k]: k for k in twins}.values())
        for k in movers:
            if places[k] == len(self.warps[k]) or (event := self.warps[k][places[k]]).kind == "wait":
                continue
            if event.barrier[0] not in (None, *running):
                raise Violation("a block is reached after its end")
            moved = [at + (number == k) for number, at in enumerate(places)]
            if event.kind != "copy":
                yield moved, _changed(barriers, event, copies), copies, contents
            elif any(copy.tile == event.tile for copy in copies):
                raise Violation("a race: two copies write one tile")
            else:
                _living(barriers, event)
                yield moved, barriers, copies | {event}, {x: y for x, y in contents.items() if x != event.tile}

    def landings(self, places, barriers, copies, contents):
        for name in {copy.barrier for copy in copies}:
            barrier, due = barriers[name], {copy for copy in copies if copy.barrier == name}
            if barrier.pending or (nbytes := sum(copy.number for copy in due)) < barrier.nbytes:
                continue
            if nbytes > barrier.nbytes:
                raise Violation("a race: a phase expects fewer bytes than are on their way")
            landed = contents | {copy.tile: copy.column for copy in due}
            yield places, barriers | {name: _settled(barrier._replace(nbytes=0))}, copies - due, landed


def _living(barriers, event):
    if event.barrier not in barriers:
        raise Violation("a barrier is used outside its life")
    return barriers[event.barrier]


def _settled(barrier):
    is_over = not (barrier.pending or barrier.nbytes)
    return Barrier(barrier.count, barrier.count, 0, barrier.parity ^ 1) if is_over else barrier


def _changed(barriers, event, copies):
    if event.kind == "init":
        if event.barrier in barriers:
            raise Violation("a living barrier is initialised")
        return barriers | {event.barrier: Barrier(event.number, event.number)}
    barrier = _living(barriers, event)
    if event.kind == "invalidate":
        if any(copy.barrier == event.barrier for copy in copies):
            raise Violation("a barrier is invalidated with a copy in flight")
        return {name: other for name, other in barriers.items() if name != event.barrier}
    if not barrier.pending:
        raise Violation("a barrier gets too many arrivals")
    nbytes = barrier.nbytes + (event.number if event.kind == "arrive" else 0)
    return barriers | {event.barrier: _settled(barrier._replace(pending=barrier.pending - 1, nbytes=nbytes))}
