"""Indexing, with its bounds checks, and the rules on who may touch which element.

**Why a `DisjointSlice` cannot race.** It is reached only at indices that begin with a witness's coordinates. Two
threads never hold equal witnesses of one rank: `index_1d` and `grid_stride` both give index `i` to thread
`i mod threads`, and the launcher requires the axes beyond a witness's rank to be 1. Witnesses of different ranks
disagree on the owner (row 0 belongs to thread 0, but element `(0, 1)` to thread 1), so an array accepts one rank.
Each axis is checked by itself, so a column past the end cannot reach into the next row, and the launcher refuses
a view in which two indices are one element. A range or `.T` applies only to the axes after a witness's, so it stays
within what that owns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from oxide.compiler.frontend import advice, clusters, elements, views
from oxide.compiler.frontend.builder import Builder, literally
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import convert, fits, present, whole
from oxide.compiler.frontend.values import (
    NONE,
    Number,
    Static,
    Tuple,
    Value,
    View,
    Witness,
    describe,
    integer,
    is_none,
    parts,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import CLAIM_NAMES, Held, Scalar, Struct, TupleType, ValueType
from oxide.errors import Note

_WITNESS_CALLS = {1: "index_1d()", 2: "index_2d()", 3: "index_3d()"}


def shape(b: Builder, view: View) -> list[ir.Value]:
    """The lengths of the axes that are not fixed."""
    return [views.length(b, view, axis) for axis in range(len(view.prefix), view.axes)]


def is_disjoint(view: View) -> bool:
    return any(array.access == "disjoint" for array in view.arrays)


def _is_ellipsis(item: Value) -> bool:
    return isinstance(item, Static) and item.object is ...


def has_range(index: Value) -> bool:
    return any(views.is_range(item) or _is_ellipsis(item) for item in parts(index))


def select(b: Builder, view: View, index: Value, writing: bool = False, from_end: bool = True) -> View:
    """Fix some of a view's axes, and take ranges of others. A fixed index is not checked until an element is reached.

    With `from_end`, a negative literal counts from the end.
    """
    if writing:
        require_writable(b, view)
    given = index.items if isinstance(index, Tuple) else (index,)
    if any(map(is_none, given)):
        raise b.error("oxide-unsupported", "an index cannot be None, which adds an axis in NumPy", "leave it out")
    items = [present(b, item) for item in given]
    for item in items:
        if isinstance(item, Static) and isinstance(item.object, str) and (fix := advice.for_field(view, item.object)):
            raise b.error("oxide-unsupported", "a field's name is not an index in a kernel", fix)
    owner = view.owner
    if not view.prefix and items and isinstance(items[0], Witness):
        owner = items[0]
    require_owner(b, view, owner, has_range(index))

    fixed, indices = list(range(len(view.prefix))), list(view.prefix)
    for axis, item in enumerate(_one_for_each_axis(b, view, items), len(view.prefix)):
        if views.is_range(item):
            view = views.narrowed(b, view, axis, item)
            continue
        number = whole(b, item, "an index")
        if number.type.is_bool and number.type is not Scalar.PY_BOOL:
            raise b.error("oxide-type", "a NumPy boolean is a mask, not an index", "convert it with int(...)")
        position = written = convert(b, number, Scalar.INT).value
        if from_end and views.counts_from_end(item):
            count = views.length(b, view, axis)
            position = b.index_op("add", count, written)
            views.check_index(b, position, count, views.axis_name(view, 0, axis), written)
        fixed.append(axis)
        indices.append(position)
    if fixed != list(range(len(fixed))):
        view = views.permuted(view, fixed + [axis for axis in range(view.axes) if axis not in fixed])
    return view._replace(prefix=tuple(indices), owner=owner)


def _one_for_each_axis(b: Builder, view: View, given: Sequence[Value]) -> list[Value]:
    """An index or a range for each leading axis, in place of witnesses and `...`."""
    items: list[Value] = []
    for item in given:
        items += map(integer, item.coordinates) if isinstance(item, Witness) else [item]
    gaps = [position for position, item in enumerate(items) if _is_ellipsis(item)]
    if gaps[1:]:
        raise b.error("oxide-type", "an index can have only one `...`", "write `:` for each of the other axes")
    if (count := len(items) - len(gaps)) > view.rank or not items:
        message = f"`{view.arrays[0].name}` has {_axes(view.rank)} here, but this index has {count}"
        if any(isinstance(item, Witness) and len(item.coordinates) > 1 for item in given):
            fix = f"use thread.{_WITNESS_CALLS[min(view.rank, 3)]}, or an array of higher rank"
            raise b.error("oxide-type", message, fix)
        raise b.error("oxide-type", message, "give one index for each axis")
    for gap in gaps:
        items[gap : gap + 1] = [views.EVERYTHING] * (view.rank - count)
    return items


def transposed(b: Builder, view: View) -> View:
    require_owner(b, view, view.owner, as_view=True)
    fixed = len(view.prefix)
    return views.permuted(view, [*range(fixed), *reversed(range(fixed, view.axes))])


def _axes(count: int) -> str:
    return "1 axis" if count == 1 else f"{count} axes"


def require_element(b: Builder, view: View, or_else: str = "") -> View:
    if view.rank:
        array = view.arrays[0]
        message = f"`{array.name}` has {_axes(view.axes)}, but this index has {len(view.prefix)}"
        if view.ranges or view.orders:
            message = f"this index leaves {_axes(view.rank)} of `{array.name}`, where one element is needed"
        raise b.error("oxide-type", message, f"give one index for each axis, looping over those that remain{or_else}")
    return view


def require_writable(b: Builder, view: View) -> None:
    for array in view.arrays:
        if array.access == "read" or view.read_only:
            if array.space == "constant":
                raise b.error(
                    "oxide-readonly",
                    f"`{array.name}` is a constant table",
                    "pass it as an argument, annotated as a MutSlice",
                )
            if array.claim:
                message = f"`{array.name}` is an ox.{CLAIM_NAMES[array.claim]}, which is read-only"
                raise b.error("oxide-readonly", message, "write to another array, annotated as a MutSlice")
            fix = advice.for_writing(view, array.name, own_element=True)
            raise b.error("oxide-readonly", f"`{array.name}` is a Slice, which is read-only", fix)


def require_owner(b: Builder, view: View, owner: Witness | None, as_view: bool = False) -> None:
    for array in view.arrays:
        if array.access != "disjoint":
            continue
        if owner is None and as_view:
            raise b.error(
                "oxide-witness",
                f"`{array.name}` is a {describe(View((array,)))}, so a view of it must lie within what a witness owns",
                "put the witness first, as in `out[i, lo:hi]`. To reach other elements, annotate it as a MutSlice",
            )
        if owner is None:
            raise b.error(
                "oxide-witness",
                f"`{array.name}` is a {describe(View((array,)))}, which only this thread's witness can index",
                f"index it with the unchanged result of thread.{_WITNESS_CALLS[min(len(array.shape), 3)]} or "
                "thread.grid_stride(); arithmetic on a witness, or choosing one, gives a plain int. To reach "
                "other elements, annotate it as a MutSlice",
            )
        if len(owner.coordinates) > len(array.shape):
            continue
        rank, first = b.owners.setdefault(array, (len(owner.coordinates), b.span))
        if rank != len(owner.coordinates):
            raise b.error(
                "oxide-witness",
                f"`{array.name}` is addressed by witnesses of rank {rank} and {len(owner.coordinates)}, "
                "which give one element to two threads",
                "use witnesses of one rank for it",
                Note("the other one is here", first),
            )


def contains(b: Builder, view: View, first_axis: int = 0) -> ir.Value:
    """Whether a view's fixed indices, from `first_axis` on, are in bounds."""
    result: ir.Value = ir.TRUE
    for axis in range(first_axis, len(view.prefix)):
        result = b.test("and", result, b.test("inbounds", view.prefix[axis], views.length(b, view, axis)))
    return result


def access(frame: Frame, view: View, act: Callable[[ir.Place], Value], checked: bool = True) -> Value:
    """Check the indices of an element and `act` on it, in whichever array the view has chosen."""
    b = frame.builder
    require_element(b, view)

    def reach(position: int) -> Value:
        guard = views.check_prefix(b, view, position) if checked else ir.TRUE
        if view.block is not None:
            guard = b.test("and", _check_rank(b, view.block), guard)
        return act(views.place(b, view, position, guard, checked))

    def from_position(position: int) -> Value:
        if position == len(view.arrays) - 1:
            return reach(position)
        chosen = b.test("eq", view.choice, ir.Const(position, Scalar.I64))
        return frame.choose(chosen, lambda: reach(position), lambda: from_position(position + 1))

    return from_position(0)


def _check_rank(b: Builder, rank: ir.Value) -> ir.Value:
    size = clusters.size(b)
    return b.check(b.test("inbounds", rank, size), "index", "rank {0} is out of range for a cluster of {1}", rank, size)


def check_indices(b: Builder, array: ir.Array, indices: Sequence[ir.Value]) -> ir.Value:
    return views.check_prefix(b, View((array,), prefix=tuple(indices)), 0)


def load(frame: Frame, view: View, checked: bool = True, shift: tuple[int, ...] = ()) -> Value:
    b, element = frame.builder, view.arrays[0].element

    def act(place: ir.Place) -> Value:
        if mask := b.masks.get(place.array):
            b.emit(ir.Load(masked := b.variable(Scalar.BOOL), place._replace(array=mask, shift=shift), b.span))
            b.check(b.test("not", masked), "value", f"this item of `{literally(place.array.name)}` is masked")
        loaded = []
        for offset, kind in elements.layout(element):
            loaded.append(b.variable(kind))
            b.emit(ir.Load(loaded[-1], place._replace(offset=offset, shift=shift), b.span))
        if place.array in b.byte_strings:
            return integer(b.cast(loaded[0], Scalar.I64))
        return elements.assemble(element, iter(loaded))

    return access(frame, view, act, checked)


def field_at(b: Builder, view: View, path: Sequence[str]) -> tuple[ValueType, int]:
    """The type and byte offset of a field of the view's element."""
    element: ValueType | Held = view.arrays[0].element
    offset = 0
    for name in path:
        found = (
            [field for field in element.fields if field.name == name] if isinstance(element, Struct | TupleType) else []
        )
        if not found:
            raise b.error("oxide-type", f"{element} has no field `{name}` to assign", "assign the whole element")
        element, offset = found[0].type, offset + found[0].offset
    assert not isinstance(element, Held)
    return element, offset


def store(frame: Frame, view: View, value: Value, path: Sequence[str] = (), checked: bool = True) -> None:
    """Write an element, or the field of it that `path` names."""
    b = frame.builder
    require_writable(b, require_element(b, view))
    element, start = field_at(b, view, path)
    where = f"field `{path[-1]}`" if path else f"`{view.arrays[0].name}`"
    scalars = elements.scalars(b, value, element, where)

    def act(place: ir.Place) -> Value:
        for (offset, _), scalar in zip(elements.layout(element, start), scalars, strict=True):
            b.emit(ir.Store(place._replace(offset=offset), scalar, b.span))
        return NONE

    access(frame, view, act, checked)


def subscript(frame: Frame, view: View, index: Value) -> Value:
    """`view[index]`: an element, or a view."""
    chosen = select(frame.builder, view, index)
    if chosen.rank and not frame.builder.matrices.isdisjoint(view.arrays):
        fix = "index it as `m[row, column]`, or make it an array outside the kernel, with np.asarray"
        raise frame.builder.error("oxide-unsupported", "a row of a np.matrix is a matrix again", fix)
    return chosen if chosen.rank else load(frame, chosen)


def get(frame: Frame, view: View, index: Value, default: Value) -> Value:
    """`view.get(index, default)`. A default that the element's type can hold takes that type."""
    b = frame.builder
    chosen = require_element(b, select(b, view, index, from_end=False))
    element = view.arrays[0].element
    if view.arrays[0] in b.byte_strings:
        element = Scalar.INT
    if isinstance(default, Number) and default.type.weak and default.known is not None and isinstance(element, Scalar):
        default = default._replace(constant=fits(default, element))
    return frame.choose(contains(b, chosen, len(view.prefix)), lambda: load(frame, chosen), lambda: default)
