"""`tiles.schedule`: the blocks of a grid take the tiles of a result in turn.

**Why no tile is visited twice.** The tiles are numbered, and of `n` clusters, cluster `c` takes `c`, `c + n` and so on.
A number's digits give its plane, its group of rows and its place there, in bases that cannot overflow, so different
numbers give different tiles. Within a cluster the blocks take neighbouring rows. The prover is told just that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from oxide.compiler.frontend import views
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import kinds
from oxide.compiler.frontend.promotion import as_index, present
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import Iteration, Scope, Tuple, Value, View, describe, integer
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import freeze
from oxide.compiler.ir.integers import Integer
from oxide.compiler.operations.schedules import visits
from oxide.compiler.types import Scalar
from oxide.lang import tiles

_MOST_TILES = 1 << 22
"""Along the columns, and in a group."""
_MOST_ROWS = 1 << 40
_IN_ORDER = Scope(lambda: None, None, "a schedule")


class _Schedule:
    def __init__(self, b: Builder, columns: Integer, shape: Sequence[Integer], group: Integer) -> None:
        self.b, self.shape = b, [_clamped(side, 1, _MOST_TILES) for side in shape]
        self.is_valid = shape[0].equals(self.shape[0]) & shape[1].equals(self.shape[1])
        """A launch refuses any other sides, which mypy may not know."""
        self.together = b.cluster[0] if b.cluster else 1
        self.block = Integer(b, b.geometry("block_idx", 0))
        self.cluster, self.clusters = (
            self.block // self.together,
            Integer(b, b.geometry("grid_dim", 0)) // self.together,
        )
        self.across = self.limited(_ceiling(columns, self.shape[1]), _MOST_TILES, "tiles across")
        self.group = _clamped(group // self.together, 1, _MOST_TILES)

    def limited(self, count: Integer, most: int, what: str) -> Integer:
        self.b.check((count <= most).value, "value", f"a schedule has at most {most} {what}, not {{0}}", count.value)
        return _clamped(count, 0, most)

    def down(self, rows: Integer) -> Integer:
        """How many rows of tiles a cluster sees."""
        return _ceiling(rows, self.shape[0] * self.together)

    def loop(self, total: Integer, item: Callable[[ir.Value], Value], scope: Scope = _IN_ORDER) -> Iteration:
        """Over the numbers of this cluster's tiles."""
        stop, step = self.is_valid.select(total, 0), _clamped(self.clusters, 1, Scalar.I64.high)
        return Iteration(self.cluster.value, stop.value, step.value, item, 1, restartable=False, scope=scope)

    def visit(self, iteration: ir.Value, sizes: Sequence[Integer], lead: Sequence[Integer], number: Integer) -> Value:
        """`number` counts within the plane or the segment that `lead` names. The first size is its `down`."""
        b, band = self.b, _clamped(self.group * self.across, 1, Scalar.I64.high)
        first, within = number // band * self.group, number % band
        height = _clamped(Integer(b, b.index_op("min", (sizes[0] - first).value, self.group.value)), 1, _MOST_TILES)
        row = _clamped(first + within % height, 0, _MOST_ROWS) * self.together + self.block % self.together
        column = _clamped(within // height, 0, _MOST_TILES)
        known = [x.value for x in (*sizes[1:], *self.shape, self.across, self.group)]
        kinds.together(b, known)
        where = [x.value for x in (*lead, row, column)]
        b.call(visits(len(known), len(where)), self.block.value, iteration, *known, *where)
        return Tuple(tuple(integer(x.value) for x in (*lead, row * self.shape[0], column * self.shape[1])))


def _clamped(value: Integer, low: int, high: int) -> Integer:
    return Integer(value.b, value.b.index_op("min", value.b.index_op("max", value.value, low), high))


def _ceiling(count: Integer, step: Integer) -> Integer:
    """Of a count that is taken as 0 if it is negative."""
    return (_clamped(count, 0, Scalar.I64.high) - 1) // step + 1


def _planes(order: _Schedule, planes: Sequence[Integer], rows: Integer) -> Iteration:
    down = order.down(order.limited(rows, _MOST_ROWS, "rows"))
    each = down * order.across
    total = each * _clamped(planes[0], 0, Scalar.I64.high) if planes else each

    def item(iteration: ir.Value) -> Value:
        number, size = _clamped(Integer(order.b, iteration), 0, Scalar.I64.high), _clamped(each, 1, Scalar.I64.high)
        if not planes:
            return order.visit(iteration, [down, down], [], number)
        # The clamp changes nothing, and shows the analysis of ranges that the plane exists.
        plane = Integer(order.b, order.b.index_op("min", (number // size).value, (planes[0] - 1).value))
        return order.visit(iteration, [down, down], [_clamped(plane, 0, Scalar.I64.high)], number % size)

    return order.loop(total, item)


class _Segments:
    """The tiles of each segment follow those of the one before, so a block walks the offsets once."""

    def __init__(self, order: _Schedule, offsets: View) -> None:
        self.order, self.offsets, self.b = order, offsets, order.b
        b = order.b
        self.count = _clamped(Integer(b, views.length(b, offsets, 0)) - 1, 0, Scalar.I64.high)
        b.arrays.append(state := b.dense("schedule", "local", Scalar.I64, (4,)))
        places = (ir.Place(state, (integer(k).value,), 0, ir.TRUE) for k in range(4))
        self.total, self.segment, self.passed, self.height = places
        b.emit(ir.Clear(state, b.span))
        with b.counting(ir.ZERO, self.count.value, ir.ONE, unroll=None) as segment:
            self.add(self.total, self.down(Integer(b, segment)) * order.across)

    def read(self, place: ir.Place) -> Integer:
        assert isinstance(place.array.element, Scalar)
        self.b.emit(ir.Load(value := self.b.variable(place.array.element), place, self.b.span))
        return Integer(self.b, value)

    def add(self, place: ir.Place, amount: Integer | int) -> None:
        self.b.emit(ir.Store(place, (self.read(place) + amount).value, self.b.span))

    def down(self, segment: Integer) -> Integer:
        places = (
            views.place(self.b, self.offsets._replace(prefix=(k.value,)), 0, ir.TRUE) for k in (segment, segment + 1)
        )
        ends = (self.read(place).to(Scalar.U64) for place in places)
        start, stop = (Integer(self.b, self.b.op("min", Scalar.U64, x.value, x.like(_MOST_ROWS).value)) for x in ends)
        return self.order.down(stop.to(Scalar.I64) - start.to(Scalar.I64))

    def current(self) -> Integer:
        last = self.b.index_op("min", self.read(self.segment).value, (self.count - 1).value)
        return _clamped(Integer(self.b, last), 0, Scalar.I64.high)

    def restart(self) -> None:
        for place in (self.segment, self.passed):
            self.b.emit(ir.Store(place, ir.ZERO, self.b.span))

    def item(self, iteration: ir.Value) -> Value:
        b, order, found = self.b, self.order, ir.Label()
        number = Integer(b, iteration)
        with b.into([]) as search:
            with b.counting(self.current().value, self.count.value, ir.ONE, unroll=1) as segment:
                # If it were loaded after the search, the kernel's own loads of the offsets would be merged with that
                # one, which comes before the prover is told about the segment.
                b.emit(ir.Store(self.height, (down := self.down(Integer(b, segment))).value, b.span))
                tiles_here = down * order.across
                with b.when((number < self.read(self.passed) + tiles_here).value):
                    b.emit(ir.Jump(found, (), b.span))
                self.add(self.passed, tiles_here)
                self.add(self.segment, 1)
            b.emit(ir.Jump(found, (), b.span))
        b.emit(ir.Block(found, freeze(search), b.span))
        here, within = self.current(), _clamped(number - self.read(self.passed), 0, Scalar.I64.high)
        part = views.range_or_whole(b, self.offsets, 0)
        which = [Integer(b, value) for value in (part.start, part.step)]
        return order.visit(iteration, [self.read(self.height), *which], [here], within)


@primitive(tiles.schedule)
def _schedule(frame: Frame, extents: Value, shape: Value, *, group: Value = integer(8)) -> Value:  # noqa: B008
    b, extents = frame.builder, present(frame.builder, extents)
    if not (isinstance(extents, Tuple) and len(extents.items) in (2, 3)):
        fix = "write (rows, columns), (planes, rows, columns) or (offsets, columns)"
        raise b.error("oxide-type", f"a schedule covers two or three extents, not {describe(extents)}", fix)
    index = functools.partial(_index, b)
    sides = [kinds.side(b, item, "a schedule's tile") for item in kinds.pair(b, shape, "a schedule's tile")]
    if any(side is not None and not 1 <= side <= _MOST_TILES for side in map(kinds.known, sides)):
        message = f"a schedule's tile has 1 to {_MOST_TILES} rows and columns"
        raise b.error("oxide-type", message, "give it the shape of the tiles that the loop stores")
    *lead, rows, columns = (present(b, item) for item in extents.items)
    sizes = [Integer(b, side) for side in sides]
    order = _Schedule(b, index(columns, "a schedule's columns"), sizes, index(group, "a schedule's group"))
    if not isinstance(rows, View):
        planes = [index(item, "a schedule's planes") for item in lead]
        loop = _planes(order, planes, index(rows, "a schedule's rows"))
        kinds.together(b, [plane.value for plane in planes])
        return loop
    if rows.claim != "offsets" or lead or len(rows.arrays) > 1:
        message = f"a schedule over segments takes one ox.Offsets and the columns, not {describe(extents)}"
        raise b.error("oxide-type", message, "annotate the array as ox.Offsets, and write (offsets, columns)")
    segments = _Segments(order, rows)
    return order.loop(segments.read(segments.total), segments.item, _IN_ORDER._replace(enter=segments.restart))


def _index(b: Builder, value: Value, what: str) -> Integer:
    return Integer(b, as_index(b, value, what))
