"""Loads and stores between arrays and tiles in registers.

They are ordinary loops of ordinary accesses, each under a test that it is in range. So the race prover sees which
thread touches which element, and needs to know nothing of tiles.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from oxide.compiler.frontend import arrays, elements, merging, views
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import kinds
from oxide.compiler.frontend.primitives.tiles.kinds import TileShape, known
from oxide.compiler.frontend.promotion import as_index, present
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import NONE, Value, View, describe, integer
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import CHUNK, RegisterLayout
from oxide.compiler.ir.tiles import ConvertLayout
from oxide.compiler.types import Scalar
from oxide.lang import tiles
from oxide.tuples import NamedTuple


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

    def __init__(self, b: Builder, where: Area, shape: TileShape, what: str) -> None:
        self.b, self.where, self.shape = b, where, shape
        if len(where.origin) == 1 and not (shape.is_row or shape.is_column):
            message = f"{what} on a 1-D array needs a tile of one row or one column"
            raise b.error("oxide-type", message, "give the array two axes")
        # Two halves are a quarter of a sector, so four lanes trade them for runs that fill two.
        trades = where.element.size == 2 and (known(shape.columns) or 1) % (2 * CHUNK) == 0 and not shape.is_row
        self.layout = (shape.layout(b, CHUNK // 2) if trades else shape.layout(b)).by_rows()
        self.registers = b.dense("tile", "local", where.element, (self.layout.size,))
        b.arrays.append(self.registers)

    def register(self, number: ir.Value | int) -> ir.Place:
        return ir.Place(self.registers, (integer(number).value,), 0, ir.TRUE)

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

        if kinds.warps(b) is None or None in map(known, shape):
            # With no layout to go by, mypy proves the blocks apart as if each thread had whole rows.
            with b.counting(thread.value, shape.rows, b.geometry("block_dim", 0)) as down:
                row = top + Integer(b, down)
                with b.counting(ir.ZERO, shape.columns, ir.ONE) as across:
                    column = left + Integer(b, across)
                    with b.when(where.exists, inside(0, row), inside(1, column)):
                        reach(row, column, thread.like(0))
            return

        chosen = [copy.equals(0).value for copy in layout.copies(thread)] if once else []
        row, start = (origin + own for origin, own in zip((top, left), layout.of_thread(thread), strict=True))
        run, *digits = layout.registers
        first, size = thread.like(0), layout.size
        with contextlib.ExitStack() as nest:
            for digit in reversed(digits):
                if digit is digits[0]:
                    nest.enter_context(b.when(where.exists, inside(0, row), *chosen))
                count, size = Integer(b, nest.enter_context(_below(b, digit.base))), size // digit.base
                row, start, first = row + count * digit.down, start + count * digit.across, first + count * size
            # A run that is known to be whole can become one wide access.
            with b.when(inside(1, start), inside(1, start + (run.base - 1))) as ragged, _below(b, run.base) as k:
                reach(row, start + Integer(b, k), first + Integer(b, k))
            if run.base > 1:
                with b.into(ragged), _below(b, run.base) as k, b.when(inside(1, column := start + Integer(b, k))):
                    reach(row, column, first + Integer(b, k))


def _copy(b: Builder, target: ir.Place, source: ir.Place, kind: Scalar) -> None:
    b.emit(ir.Load(value := b.variable(kind), source, b.span))
    b.emit(ir.Store(target, value, b.span))


@primitive(tiles.load)
def _load(frame: Frame, array: Value, origin: Value, shape: Value, *, fill: Value = integer(0)) -> Value:  # noqa: B008
    b = frame.builder
    where, sides = area(b, array, origin, "tiles.load"), kinds.shape_from(b, shape)
    (outside,) = elements.scalars(b, fill, where.element, f"a tile of `{where.array.name}`")
    kinds.together(b, [*where.leaves, outside])
    transfer = _Transfer(b, where, sides, "tiles.load")
    for number in range(transfer.layout.size):
        b.emit(ir.Store(transfer.register(number), outside, b.span))
    transfer.visit(lambda memory, register: _copy(b, register, memory, where.element), once=False)
    values = [b.variable(where.element) for _ in range(transfer.layout.size)]
    for number, value in enumerate(values):
        b.emit(ir.Load(value, transfer.register(number), b.span))
    return kinds.tile(b, where.element, sides, _converted(b, values, transfer.layout, sides.layout(b)))


@primitive(tiles.store)
def _store(frame: Frame, array: Value, origin: Value, tile: Value) -> Value:
    b = frame.builder
    where, source = area(b, array, origin, "tiles.store", writing=True), kinds.in_registers(b, tile, "tiles.store")
    kinds.together(b, [*where.leaves, source.mark])
    transfer = _Transfer(b, where, source.shape, "tiles.store")
    numbers = source.numbers(b)
    values = [x for number in numbers for x in elements.scalars(b, number, where.element, f"`{where.array.name}`")]
    for number, value in enumerate(_converted(b, values, source.shape.layout(b), transfer.layout)):
        b.emit(ir.Store(transfer.register(number), value, b.span))
    transfer.visit(lambda memory, register: _copy(b, memory, register, where.element), once=True)
    return NONE
