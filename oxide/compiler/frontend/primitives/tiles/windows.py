"""Windows: where in an array a pipeline finds each iteration's tile.

A copy stops only at the array's own edges. It may read past those of a view, which is harmless since nothing writes the
array, and the pipeline then zeroes that part before anyone sees it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from oxide.compiler.frontend import merging, views
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import kinds, transfers
from oxide.compiler.frontend.primitives.tiles.kinds import TileKind, TileShape, known
from oxide.compiler.frontend.primitives.tiles.slots import slot_for
from oxide.compiler.frontend.promotion import as_index, present
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import Handle, Number, Tuple, Value, View, describe, integer
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import freeze
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.tiles import TileSlot
from oxide.errors import Note
from oxide.lang import tiles

_STILL = Tuple((integer(0), integer(0)))
_FAR = 1 << 50
"""Beyond every array, and far from overflowing."""


@dataclass(frozen=True)
class Sliding(TileKind):
    """A window. Its own leaves are its step, and then those of its `lookup` or else its `_location`."""

    annotation = tiles.Window
    slot: TileSlot
    ranged: tuple[bool, ...]
    """Whether its view has edges of its own along the rows, and along the columns."""
    lookup: _Lookup | None = None


class _Lookup:
    """A window's array and origin, of which at least one is a function of the iteration."""

    def __init__(self, array: Value, origin: Value) -> None:
        self.array, self.origin = array, origin
        self.leaves = tuple(leaf for x in (array, origin) if not _is_function(x) for leaf in merging.leaves(x))

    def at(self, frame: Frame, iteration: ir.Value) -> tuple[Value, Value]:
        array, origin = (frame.call(x, integer(iteration)) if _is_function(x) else x for x in (self.array, self.origin))
        return array, origin


def _is_function(value: Value) -> bool:
    return not isinstance(value, View | Tuple | Number | Handle)


def _location(b: Builder, array: Value, origin: Value, shape: TileShape) -> tuple[Sliding, list[ir.Value]]:
    """Whether the plane exists, its indices, and for each axis the view's start and length and the origin."""
    where = transfers.area(b, array, origin, "tiles.window")
    source, view = where.array, where.view
    if len(where.origin) != 2:
        raise b.error("oxide-type", f"a window needs a 2-D array, not {describe(array)}", "give the array two axes")
    if source.parameter is None or source.access != "read":
        message = (
            f"a pipeline reads ahead, so its windows need arrays that nothing writes, and `{source.name}` is not one"
        )
        raise b.error("oxide-type", message, "make it a parameter annotated as a Slice, or use tiles.load")
    axes = tuple(axis for axis in view.order(0) if axis is not None)
    parts = [views.range_or_whole(b, view, axis) for axis in (view.axes - 2, view.axes - 1)]
    down, across = (known(part.step) or b.speculative for part in parts)
    if len(view.arrays) > 1 or view.merged or sorted(axes) != [*range(view.axes)] or not (down and across):
        message = "a window slides over one array, and this is one of several, chosen at run time"
        raise b.error("oxide-unsupported", message, "use tiles.load in its place")
    corner = views.place(b, view._replace(prefix=(*view.prefix, ir.ZERO, ir.ZERO)), 0, ir.TRUE).indices
    leaves = [where.exists, *(corner[axis] for axis in axes[:-2])]
    for part, index in zip(parts, where.origin, strict=True):
        leaves += part.start, part.length, index
    slot = slot_for(b, where.element, shape, "a window", source)._replace(axes=axes, steps=(int(down), int(across)))
    ranged = tuple(view.range_of(axis) is not None for axis in (view.axes - 2, view.axes - 1))
    return Sliding(where.element, known(shape.rows), known(shape.columns), slot, ranged), leaves


@primitive(tiles.window)
def _window(frame: Frame, array: Value, origin: Value, shape: Value, step: Value = _STILL) -> Value:
    b = frame.builder
    array, origin = present(b, array), present(b, origin)
    sides = TileShape(*(kinds.side(b, item, "a window's shape") for item in kinds.pair(b, shape, "a window's shape")))
    steps = [as_index(b, item, "a window's step") for item in kinds.pair(b, step, "a window's step")]
    if not (_is_function(array) or _is_function(origin)):
        kind, leaves = _location(b, array, origin, sides)
        return kinds.handle(b, kind, sides, (*steps, *leaves))
    # This only finds its type. The code is dropped.
    lookup = _Lookup(array, origin)
    with b.into([]):
        kind, _ = _location(b, *lookup.at(frame, b.variable(ir.ZERO.type)), sides)
    return kinds.handle(b, replace(kind, lookup=lookup), sides, (*steps, *lookup.leaves))


class WindowPath:
    """A window, as a pipeline follows it."""

    def __init__(self, frame: Frame, window: Handle) -> None:
        assert isinstance(window.kind, Sliding)
        self.frame, self.b, self.kind = frame, frame.builder, window.kind
        self.sides, self.leaves = self.kind.sides(window), window.leaves[3:]
        self.start = self.b.now()

    def _looked_up(self, lookup: _Lookup, iteration: ir.Value, exists: ir.Value) -> Sequence[ir.Value]:
        """The functions are called only for iterations that the loop has."""
        b, now = self.b, self.b.now()
        with b.into([]) as code, b.without_steps():
            kind, leaves = _location(b, *lookup.at(self.frame, iteration), TileShape(*self.sides))
        if (kind.slot, kind.ranged, lookup.leaves) != (self.kind.slot, self.kind.ranged, self.leaves[2:]):
            message = "a window that has a function cannot outlive its loop or branch, or change its array"
            raise b.error("oxide-unsupported", message, "make the window just before its pipeline")
        for value in (*leaves, *(operand for node in ir.walk(freeze(code)) for operand in ir.operands(node))):
            if value is not iteration and b.predates(value, now) and not b.predates(value, self.start):
                message = "a window's function runs ahead of its iteration, so it cannot use what the loop assigns"
                raise b.error("oxide-unsupported", message, "compute it from the function's argument")
        for node in ir.walk(freeze(code)):
            is_plain = not isinstance(node, ir.Convergent | ir.TileStatement | ir.Fence | ir.Call)
            is_plain |= isinstance(node, ir.Call) and node.op.effect == "pure"
            if not is_plain or any(place.array.access != "read" for place in ir.places(node)):
                message = "a window's function runs ahead of its iteration, so it may only read what nothing writes"
                fix = "let it compute with its argument and read parameters that are annotated as Slices"
                raise b.error("oxide-unsupported", message, fix, Note("which this does not", node.span))

        def found() -> Sequence[ir.Value]:
            b.code.extend(code)
            return leaves

        chosen = b.choose(exists, found, [b.cast(ir.FALSE, leaf.type) for leaf in leaves])
        kinds.together(b, chosen)
        return chosen

    def _at(self, iteration: ir.Value, exists: ir.Value) -> tuple[Sequence[ir.Value], list[tuple[Integer, ...]]]:
        """The plane, and for each axis the view's start and length and the window's place in the view."""
        b, lookup = self.b, self.kind.lookup
        leaves = self._looked_up(lookup, iteration, exists) if lookup else self.leaves[2:]
        axes = []
        for (start, length, index), step in zip((leaves[-6:-3], leaves[-3:]), self.leaves[:2], strict=True):
            moved = b.index_op("add", index, b.index_op("mul", iteration, step))
            axes.append((Integer(b, start), Integer(b, length), Integer(b, moved)))
        return leaves[:-6], [*axes]

    def origin(self, iteration: ir.Value, exists: ir.Value) -> list[ir.Value]:
        """The operands of an `Origin`."""
        plane, axes = self._at(iteration, exists)
        steps = zip(axes, self.kind.slot.steps, strict=True)
        return [*plane, *((start + index * step).value for (start, _, index), step in steps)]

    def edges(self, iteration: ir.Value) -> tuple[ir.Value, ...]:
        """The operands of a `ClipTile`, if it needs one."""
        if not any(self.kind.ranged):
            return ()
        b, edges = self.b, list[ir.Value]()
        for (_, length, index), side, ranged in zip(
            self._at(iteration, ir.TRUE)[1], self.sides, self.kind.ranged, strict=True
        ):
            near = b.index_op("min", b.index_op("max", index.value, -_FAR), _FAR)
            ends = b.index_op("sub", 0, near), b.index_op("sub", length.value, near)
            edges += (b.index_op("min", b.index_op("max", end, 0), side) for end in ends) if ranged else (ir.ZERO, side)
        return tuple(edges)
