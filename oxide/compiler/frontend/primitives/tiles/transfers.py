"""Loads and stores between arrays and tiles in registers.

They are ordinary loops of ordinary accesses, each under a test that it is in range. So the race prover sees which
thread touches which element, and needs to know nothing of tiles. The range is the view's own, so a tile stops at the
end of a segment, and padding is out of range too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from oxide.compiler.frontend import arrays, elements, merging, views
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import bulk, conversions, kinds
from oxide.compiler.frontend.primitives.tiles.kinds import RegisterTile, TileShape, known
from oxide.compiler.frontend.promotion import as_index, present
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import NONE, Number, Value, View, describe, integer, is_none
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import CHUNK, RegisterLayout
from oxide.compiler.ir.tiles import ConvertLayout
from oxide.compiler.types import Scalar
from oxide.lang import tiles
from oxide.tuples import NamedTuple

_NOUGHT = integer(0)
_ADDABLE = (Scalar.I32, Scalar.U32, Scalar.I64, Scalar.U64, Scalar.F32, Scalar.F64, Scalar.F16, Scalar.BF16)


class Area(NamedTuple):
    """A view's axes, and a place on them."""

    view: View
    exists: ir.Value
    """Whether the prefix passed its bounds checks."""
    origin: tuple[ir.Value, ...]
    element: Scalar

    @property
    def array(self) -> ir.Array:
        return self.view.arrays[0]

    @property
    def leaves(self) -> list[ir.Value]:
        """What the block must agree on."""
        return [*merging.leaves(self.view), *self.origin]


def area(b: Builder, value: Value, origin: Value, what: str, writing: bool = False) -> Area:
    view = present(b, value)
    if not isinstance(view, View) or view.rank > 2:
        fix = "index its leading axes" if isinstance(view, View) else "pass the array itself, and then an origin in it"
        raise b.error("oxide-type", f"{what} needs a 1-D or 2-D array, not {describe(view)}", fix)
    array = view.arrays[0]
    if writing:
        arrays.require_writable(b, view)
    if arrays.is_disjoint(view):
        message = (
            f"`{array.name}` is a {describe(view)}, which only a witness can index, and a tile is the whole block's"
        )
        raise b.error("oxide-witness", message, "annotate it as a MutSlice; the prover then keeps the blocks apart")
    if any(option.space == "local" for option in view.arrays) or view.block is not None:
        message = f"{what} needs an array that the whole block shares"
        raise b.error("oxide-unsupported", message, "name a parameter or one of this block's SharedArrays directly")
    if not isinstance(array.element, Scalar) or array.element.is_complex:
        raise b.error("oxide-type", f"a tile holds real numbers, not {array.element}", "use one array for each part")
    items = kinds.pair(b, origin, "an origin in a 2-D array") if view.rank == 2 else (origin,)
    place = tuple(as_index(b, item, "an origin") for item in items)
    return Area(view, views.check_prefix(b, view), place, array.element)


def _below(b: Builder, count: int) -> contextlib.AbstractContextManager[ir.Value]:
    return b.counting(ir.ZERO, ir.Const(count, Scalar.I64), ir.ONE)


def _converted(b: Builder, values: Sequence[ir.Value], old: RegisterLayout, new: RegisterLayout) -> Sequence[ir.Value]:
    if old.lanes == new.lanes:
        return old.renumbered(values, new)
    # So that a thread which has just faulted stays for the exchange.
    kinds.together(b, [])
    result = b.variable(values[0].type, layout=new)
    b.emit(ConvertLayout((result,), (kinds.packed(b, old, values),), b.span))
    return kinds.unpacked(b, result, new)


class _Transfer:
    """A thread's share of a tile, as runs of neighbouring elements in a local array."""

    def __init__(self, b: Builder, where: Area, shape: TileShape, what: str, mask: Value, adds: bool = False) -> None:
        if not is_none(mask) and isinstance(flag := present(b, mask), Number) and flag.type.is_bool:
            # As a plain condition, which the prover can use.
            kinds.together(b, [flag.value])
            where, mask = where._replace(exists=b.test("and", where.exists, flag.value)), NONE
        self.b, self.where, self.shape, self.adds = b, where, shape, adds
        """Atomics are written out one by one, for `optimize/atomic_pairs.py` to find."""
        if len(where.origin) == 1 and not (shape.is_row or shape.is_column):
            message = f"{what} on a 1-D array needs a tile of one row or one column"
            raise b.error("oxide-type", message, "give the array two axes")
        own = shape.layout(b)
        # Two halves are a quarter of a sector, so four lanes trade them for runs that fill two.
        trades = not adds and where.element.size == 2 and is_none(mask) and not shape.is_row
        trades = trades and (own.registers[0].base, own.lanes[0].base, own.registers[2].base % 4) == (2, 4, 0)
        self.layout = (shape.layout(b, CHUNK // 2) if trades else own).by_rows()
        self.registers = self.local(where.element)
        self.mask = None if is_none(mask) else self.local(Scalar.BOOL)
        if self.mask:
            for number, value in enumerate(own.renumbered(_mask(b, mask, shape, what), self.layout)):
                b.emit(ir.Store(_at(self.mask, number), value, b.span))

    def local(self, element: Scalar) -> ir.Array:
        self.b.arrays.append(array := self.b.dense("tile", "local", element, (self.layout.size,)))
        return array

    def register(self, number: ir.Value | int) -> ir.Place:
        return _at(self.registers, number)

    def stored(self, source: RegisterTile) -> list[ir.Value]:
        """The thread's elements of a tile, converted as a store converts."""
        b, where = self.b, self.where
        return [x for n in source.numbers(b) for x in elements.scalars(b, n, where.element, f"`{where.array.name}`")]

    def hold(self, values: Sequence[ir.Value]) -> None:
        b = self.b
        for number, value in enumerate(_converted(b, values, self.shape.layout(b), self.layout)):
            b.emit(ir.Store(self.register(number), value, b.span))

    def is_wanted(self, number: Integer) -> ir.Value:
        if not self.mask:
            return ir.TRUE
        self.b.emit(ir.Load(wanted := self.b.variable(Scalar.BOOL), _at(self.mask, number.value), self.b.span))
        return wanted

    def visit(self, move: Callable[[ir.Place, ir.Place], None], once: bool) -> None:
        """`move(memory, register)` for each element in range. With `once`, only one of an element's copies is moved."""
        b, view = self.b, self.where.view
        if len(view.arrays) == 1:
            self._visit(move, once, 0)
            return
        for position in range(len(view.arrays)):
            with b.when(b.test("eq", view.choice, integer(position).value)):
                self._visit(move, once, position)

    def _visit(self, move: Callable[[ir.Place, ir.Place], None], once: bool, position: int) -> None:
        b, where, shape, layout = self.b, self.where, self.shape, self.layout
        thread, lengths = Integer(b, b.geometry("thread_idx", 0)), arrays.shape(b, where.view)
        axes = (0, 1) if len(lengths) == 2 else (1,) if shape.is_row else (0,)
        top, left = (Integer(b, where.origin[axes.index(axis)] if axis in axes else ir.ZERO) for axis in (0, 1))

        def inside(axis: int, index: Integer) -> ir.Value:
            return b.test("inbounds", index.value, lengths[axes.index(axis)]) if axis in axes else ir.TRUE

        def reach(row: Integer, column: Integer, number: Integer) -> None:
            indices = (*where.view.prefix, *((row, column)[axis].value for axis in axes))
            move(views.place(b, where.view._replace(prefix=indices), position, ir.TRUE), self.register(number.value))

        if not (sides := shape.exact(b)):
            # With no layout to go by, mypy proves the blocks apart as if each thread had whole rows.
            with b.counting(thread.value, shape.rows, b.geometry("block_dim", 0)) as down:
                row = top + Integer(b, down)
                with b.counting(ir.ZERO, shape.columns, ir.ONE) as across:
                    column = left + Integer(b, across)
                    with b.when(where.exists, inside(0, row), inside(1, column)):
                        reach(row, column, thread.like(0))
            return

        chosen = [copy.equals(0).value for copy in layout.copies(thread)] if once else []
        within = list(layout.of_thread(thread))
        row, start = top + within[0], left + within[1]
        padded = [axis for axis in (0, 1) if layout.shape[axis] > sides[axis]]

        def in_tile(axis: int, further: Integer | int = 0) -> ir.Value:
            return (within[axis] + further < sides[axis]).value if axis in padded else ir.TRUE

        run, *digits = layout.registers
        first, size, last = thread.like(0), layout.size, run.base - 1
        with contextlib.ExitStack() as nest:
            for digit in reversed(digits):
                if digit is digits[0]:
                    nest.enter_context(b.when(where.exists, inside(0, row), in_tile(0), *chosen))
                count, size = Integer(b, nest.enter_context(_below(b, digit.base))), size // digit.base
                row, start, first = row + count * digit.down, start + count * digit.across, first + count * size
                for axis in padded:
                    within[axis] += count * digit.step(axis)
            # A run that is known to be whole can become one wide access.
            wanted = [self.is_wanted(first + k) for k in range(run.base)] if self.mask else []
            whole = inside(1, start), inside(1, start + last), in_tile(1, last), *wanted
            with b.when(*whole) as ragged:
                if self.adds:
                    for step in range(run.base):
                        reach(row, start + step, first + step)
                else:
                    with _below(b, run.base) as k:
                        reach(row, start + Integer(b, k), first + Integer(b, k))
            if last:
                with b.into(ragged), _below(b, run.base) as k:
                    column, number = start + Integer(b, k), first + Integer(b, k)
                    with b.when(inside(1, column), in_tile(1, Integer(b, k)), self.is_wanted(number)):
                        reach(row, column, number)


def _at(array: ir.Array, number: ir.Value | int) -> ir.Place:
    return ir.Place(array, (integer(number).value,), 0, ir.TRUE)


def _mask(b: Builder, mask: Value, shape: TileShape, what: str) -> list[ir.Value]:
    """Whether each of this thread's elements is wanted. A mask only takes accesses away, so it cannot add a race."""
    given = kinds.in_registers(b, mask, f"the mask of {what}")
    if not given.element.is_bool:
        raise b.error("oxide-type", f"a mask holds bool, not {given.element}", "compare it, as in `mask != 0`")
    for own, wanted in zip(map(known, given.shape), map(known, shape), strict=True):
        if own not in (None, 1, wanted) and wanted is not None:
            message = (
                f"a {describe(present(b, mask))} cannot mask a tile of {known(shape.rows)} by {known(shape.columns)}"
            )
            raise b.error("oxide-type", message, "make each side of the mask the tile's, or 1")
    kinds.together(b, [given.mark])
    return [number.value for number in conversions.broadcast(b, given, shape)]


def _copy(b: Builder, target: ir.Place, source: ir.Place, kind: Scalar) -> None:
    b.emit(ir.Load(value := b.variable(kind), source, b.span))
    b.emit(ir.Store(target, value, b.span))


@primitive(tiles.load)
def _load(
    frame: Frame, array: Value, origin: Value, shape: Value, *, fill: Value = _NOUGHT, mask: Value = NONE
) -> Value:
    b = frame.builder
    where, sides = area(b, array, origin, "tiles.load"), kinds.shape_from(b, shape)
    (outside,) = elements.scalars(b, fill, where.element, f"a tile of `{where.array.name}`")
    kinds.together(b, [*where.leaves, outside])
    transfer = _Transfer(b, where, sides, "tiles.load", mask)
    for number in range(transfer.layout.size):
        b.emit(ir.Store(transfer.register(number), outside, b.span))
    transfer.visit(lambda memory, register: _copy(b, register, memory, where.element), once=False)
    values = [b.variable(where.element) for _ in range(transfer.layout.size)]
    for number, value in enumerate(values):
        b.emit(ir.Load(value, transfer.register(number), b.span))
    return kinds.tile(b, where.element, sides, _converted(b, values, transfer.layout, sides.layout(b)))


@primitive(tiles.store)
def _store(frame: Frame, array: Value, origin: Value, tile: Value, *, mask: Value = NONE) -> Value:
    b = frame.builder
    where, source = area(b, array, origin, "tiles.store", writing=True), kinds.in_registers(b, tile, "tiles.store")
    kinds.together(b, [*where.leaves, source.mark])
    transfer = _Transfer(b, where, source.shape, "tiles.store", mask)
    values = transfer.stored(source)
    offer = bulk.offered(b, where.view, where.exists, where.origin, source.shape, values)
    with offer if is_none(mask) else contextlib.nullcontext():
        transfer.hold(values)
        transfer.visit(lambda memory, register: _copy(b, memory, register, where.element), once=True)
    return NONE


@primitive(tiles.atomic_add)
def _atomic_add(frame: Frame, array: Value, origin: Value, tile: Value, *, mask: Value = NONE) -> Value:
    """Each element is one relaxed `atomic.add`, by just one of the threads that hold it.

    So tiles may overlap, and the prover still refuses a plain access that nothing orders with them.
    """
    b, what = frame.builder, "tiles.atomic_add"
    where, source = area(b, array, origin, what, writing=True), kinds.in_registers(b, tile, what)
    if where.element not in _ADDABLE:
        message = f"{what} cannot work on `{where.array.name}`, which holds {where.element}"
        raise b.error("oxide-type", message, f"use an array of one of {', '.join(map(str, _ADDABLE))}")
    kinds.together(b, [*where.leaves, source.mark])
    transfer = _Transfer(b, where, source.shape, what, mask, adds=True)
    transfer.hold(transfer.stored(source))

    def add(memory: ir.Place, register: ir.Place) -> None:
        b.emit(ir.Load(value := b.variable(where.element), register, b.span))
        b.emit(ir.Atomic(None, "add", memory, (value,), "relaxed", "device", b.span))

    transfer.visit(add, once=True)
    return NONE
