"""A tile's store by TMA, which runs on while the threads start their next tile.

Each warp writes 16 rows of one panel to a buffer of its own, by `stmatrix` where they are halves, and one lane sends
it. TMA leaves out what is past the array's edge. The same elements get the same values as from the threads' own
stores, which the prover has judged, so all that must be kept is their order: before the kernel next reaches that array,
the stores under way are *drained*. A kernel that could tell other blocks about them keeps its own stores.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from oxide.compiler.analysis import ranges
from oxide.compiler.analysis.dependence import written
from oxide.compiler.analysis.divisibility import Divisibility
from oxide.compiler.analysis.flow import Flow
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import CHUNK, FRAGMENT_COLUMNS, FRAGMENT_ROWS, Digit, RegisterLayout
from oxide.compiler.ir.rewrite import rewritten
from oxide.compiler.ir.swizzles import SharedLayout
from oxide.compiler.ir.tiles import BulkStore
from oxide.compiler.launch import BoxPlan
from oxide.compiler.lower.tiles.sources import FARTHEST_STORE
from oxide.compiler.lower.tiles.stages import HOPPER, TileEmitter
from oxide.compiler.operations import barriers, copies, fault_log
from oxide.compiler.operations.matrices import stmatrix
from oxide.compiler.operations.memory import wide_store
from oxide.compiler.operations.tiles import JOIN_HALVES, round_pair
from oxide.compiler.types import Scalar
from oxide.target import ARCHITECTURES

_BUFFER = FRAGMENT_ROWS * 128
_BARRIERS = 1024
"""Bytes that are left for the pipelines' barriers."""
_Arrays = frozenset[ir.Array]


def _width(layout: RegisterLayout) -> int:
    """How many columns a warp holds."""
    return layout.registers[2].base * FRAGMENT_COLUMNS


def _is_in_fragments(node: BulkStore) -> bool:
    layout = node.layout
    whole = layout.lanes == (Digit(4, 0, 2), Digit(8, 1, 0)) and layout.shape == (node.slot.rows, node.slot.columns)
    once = all(digit.down or digit.across or digit.base == 1 for digit in layout.warps)
    return whole and once and layout.registers[1].base == 2 and _width(layout) * node.slot.element.size % 32 == 0


def _publishes(node: ir.Statement) -> bool:
    """Whether another block, or code that oxide does not follow, could learn from it that a store has been made."""
    if isinstance(node, ir.Atomic):
        return node.order != "relaxed"
    if isinstance(node, ir.Call):
        op = node.op
        is_raw = op.raw and op.effect != "pure"
        return op.foreign or op.cpu_only or op.awaited or op.effect in ("exit", "wait") or is_raw
    return isinstance(node, ir.Fence) or (isinstance(node, ir.Collective) and node.group in ("cluster", "grid"))


def _as_a_branch(node: ir.Statement) -> tuple[ir.Statement]:
    """So that the analysis of ranges looks at whether TMA can make a store."""
    return (ir.If(node.operands[0], (), (), node.span) if isinstance(node, BulkStore) and node.operands else node,)


class _Drains(Flow[_Arrays]):
    """The arrays to which a store may be under way. A drain goes at the `converge` that comes before an access."""

    def __init__(self, kernel: ir.Function, stores: Sequence[BulkStore]) -> None:
        super().__init__()
        self._stores, self._ahead = stores, dict[ir.Statement, set[ir.Array]]()
        self.drains: set[ir.Statement] = set()
        self.exposed: set[ir.Array] = set()
        """Those that are reached with no drain before."""
        self._note(kernel.body, None)
        self.run(kernel.body, frozenset())

    def _note(self, body: ir.Body, latest: ir.Statement | None) -> None:
        replaceable = False
        for node in body:
            replaceable = bool(node.operands) if isinstance(node, BulkStore) else replaceable
            if isinstance(node, ir.Collective) and (node.op, node.group) == ("converge", "block"):
                latest = latest if replaceable or node.unsafe else node
            elif latest:
                self._ahead.setdefault(latest, set()).update(self._reached(node))
            for inner in ir.bodies(node):
                self._note(inner, latest)

    def _reached(self, node: ir.Statement) -> list[ir.Array]:
        own = [node.slot.array] if isinstance(node, BulkStore) and node.slot.array and node.operands else []
        return [*own, *(place.array for place in ir.places(node))]

    def join(self, first: _Arrays, second: _Arrays) -> _Arrays:
        return first | second

    def step(self, node: ir.Statement, state: _Arrays) -> _Arrays:
        if not state.isdisjoint(self._ahead.get(node, ())):
            self.drains.add(node)
            return frozenset()
        self.exposed |= state.intersection(self._reached(node))
        ends = isinstance(node, BulkStore) and not node.operands and node.slot.array
        return state.union(store.slot.array for store in self._stores if store.slot.array and store.slot.array is ends)


class BulkStores:
    """Chooses the stores that go by TMA, and takes their buffers from what shared memory is left."""

    def __init__(
        self, b: TileEmitter, kernel: ir.Function, divisors: Divisibility, narrow: Set[ir.Var], alone: bool
    ) -> None:
        """A block that is `alone` on its multiprocessor may take all the room."""
        statements, self._divisors, self._narrow = list(ir.walk(kernel.body)), divisors, narrow
        self.b, self._warps = b, (kernel.block or (ir.WARP,))[0] // ir.WARP
        self._buffers = next((count for count in (2, 1) if self._has_room(count * self._warps * _BUFFER, alone)), 0)
        offered = [node for node in statements if isinstance(node, BulkStore) and node.operands]
        usable = b.arch >= HOPPER and b.stage_bytes and self._buffers and not any(map(_publishes, statements))
        self.chosen = [node for node in offered if usable and self._suits(node)]
        exposed = _Drains(kernel, self.chosen).exposed if self.chosen else set()
        self.chosen = [node for node in self.chosen if node.slot.array not in exposed]
        self._drains = _Drains(kernel, self.chosen).drains if self.chosen else set()
        if not self.chosen:
            return
        self._start, b.stage_bytes = b.stage_bytes, b.stage_bytes + self._buffers * self._warps * _BUFFER
        self._intervals = ranges.in_any_launch(replace(kernel, body=rewritten(kernel.body, _as_a_branch))).values
        self._writes = [node for node in statements if written([node])]
        self._may_fault = any(isinstance(node, ir.Check) for node in statements)
        self._syncs = any(ir.is_sync(node) and node.group == "block" for node in statements)

    def _has_room(self, more: int, alone: bool) -> bool:
        b, gpu = self.b, ARCHITECTURES[HOPPER]
        used = gpu.shared_bytes - b.room + b.stage_bytes + _BARRIERS
        before, after = (gpu.blocks_per_multiprocessor(ir.WARP, 1, nbytes) for nbytes in (used, used + more))
        return b.arch == HOPPER and after > 0 and (alone or after >= min(before, 4))

    def _suits(self, node: BulkStore) -> bool:
        order, size = self.b.order(node.slot), node.slot.element.size
        aligned = self._divisors.of(node.origin.left) * size % CHUNK == 0
        return order.storable and aligned and size in (2, 4) and _is_in_fragments(node)

    def at_converge(self, node: ir.Statement) -> None:
        """Without a barrier of the block, only a warp's own accesses can be ordered with its store."""
        if node in self._drains:
            self.b.call(copies.bulk_wait(0))
            self.b.sync("block" if self._syncs else "warp")

    def finish(self) -> None:
        """The buffers must outlast the stores."""
        if self.chosen:
            self.b.call(copies.bulk_wait(0))

    def can_go(self, original: BulkStore, node: BulkStore) -> ir.Value:
        """Whether this warp sends its rows by TMA. A thread that has faulted must write nothing."""
        b, fits = self.b, original.origin.has_plane
        go = ir.TRUE if isinstance(fits, ir.Var) and self._intervals.get(fits) == (1, 1) else node.origin.has_plane
        if not self._may_fault:
            return go
        anyone = b.variable(Scalar.BOOL)
        b.emit(ir.Collective(anyone, "any", "warp", (b.apply(fault_log.HAS_FAULTED),), b.span))
        return b.test("and", go, b.test("not", anyone))

    def follows_threads(self, node: BulkStore, own: ir.Body, go: ir.Value) -> bool:
        """Whether a thread's own store to the array may come before it, which takes a fence for global memory."""
        others = set(self._writes).difference(ir.walk(own) if go == ir.TRUE else ())
        return node.slot.array in written(list(others))

    def send(self, node: BulkStore, casts: Mapping[ir.Value, ir.Value], fenced: bool) -> None:
        b, slot, layout, (_, plane, top, left) = self.b, node.slot, node.layout, node.origin
        assert slot.array is not None and slot.array.parameter is not None
        panel = SharedLayout(FRAGMENT_ROWS, _width(layout), slot.element.size)
        panel = panel._replace(length=panel.width)
        box = (panel.width, FRAGMENT_ROWS) + (1,) * len(plane)
        tensor = b.tensor_map(slot.array.parameter, BoxPlan(slot.axes[::-1], box, panel.swizzle))
        down, across = (x.to(Scalar.I32) for x in layout.of_warp(b.warp))
        row, column = self._coordinate(top, slot.rows) + down, self._coordinate(left, slot.columns) + across
        outer = [b.cast(index, Scalar.I32) for index in reversed(plane)]
        target = ir.Place(slot.array, (ir.ZERO,) * len(slot.axes), 0, ir.TRUE)
        held = dict(zip(layout.offsets, node.operands[-layout.size :], strict=True))
        bands = sorted({offset[0] for offset in held if offset[0] % FRAGMENT_ROWS == 0})
        pieces = [(band, first) for band in bands for first in range(0, _width(layout), panel.width)]
        for number, (band, first) in enumerate(pieces):
            start = (b.warp * self._buffers + number % self._buffers) * _BUFFER + self._start
            # An earlier store's last piece may be in either buffer.
            if number == 0 or number >= self._buffers:
                b.call(copies.bulk_wait(self._buffers - 1 if number else 0, read=True))
                b.sync("warp")
            part = {(r - band, c - first): value for (r, c), value in held.items()}
            self._stage(panel, start, part, casts)
            b.call(barriers.fence_proxy_async("all" if fenced and number == 0 else "shared"))
            b.sync("warp")
            with b.when(b.cast(b.apply(barriers.ELECT), Scalar.BOOL)):
                corner = (column + first).value, (row + band).value, *outer
                b.call(copies.tma_store(len(corner)), tensor, *corner, places=(target, self._byte(start)))
                b.call(copies.BULK_COMMIT)

    def _coordinate(self, origin: ir.Value, side: int) -> Integer:
        """An origin as an i32 to which a tile's side can be added. One that is too far out stays past the edge."""
        if origin not in self._narrow or self._divisors.of(origin) < side:
            origin = self.b.index_op("min", origin, FARTHEST_STORE)
        return Integer(self.b, origin).to(Scalar.I32)

    def _byte(self, offset: Integer, kind: Scalar = Scalar.U8) -> ir.Place:
        return self.b.place(self.b.shared(kind, self.b.stage_bytes // kind.size), offset // kind.size)

    def _stage(
        self,
        panel: SharedLayout,
        start: Integer,
        held: Mapping[tuple[int, int], ir.Value],
        casts: Mapping[ir.Value, ir.Value],
    ) -> None:
        """`held` is this thread's elements, by how far they are from its first in the panel."""
        b, lane, kind = self.b, self.b.thread % ir.WARP, held[0, 0].type

        def word(row: int, column: int) -> ir.Value:
            halves = [held[row, column + k] for k in (0, 1)]
            wide = [casts.get(half, half) for half in halves]
            rounds = kind.is_float and all(value.type is Scalar.F32 for value in wide)
            return b.apply(round_pair(kind), *wide) if rounds else b.apply(JOIN_HALVES, *halves)

        def at(row: Integer | int, column: int, down: Integer, across: Integer) -> Integer:
            return start + panel.offset(lane.like(row), lane.like(column), down, across, kind.size)

        if kind.size == 2:
            for column in range(0, panel.length, 2 * FRAGMENT_COLUMNS):
                words = [word(row, column + across) for across in (0, FRAGMENT_COLUMNS) for row in (0, 8)]
                b.call(stmatrix(4), *words, places=[self._byte(at(lane & 8, column, lane % 8, lane >> 1 & 8))])
            return
        for row, column in ((row, column) for row in (0, 8) for column in range(0, panel.length, FRAGMENT_COLUMNS)):
            place = self._byte(at(row, column, lane // 4, lane % 4 * 2), kind)
            b.call(wide_store(kind, 2, shared_row=True), held[row, column], held[row, column + 1], places=[place])
