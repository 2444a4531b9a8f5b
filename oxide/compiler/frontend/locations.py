"""What can be assigned: a variable, an element of an array, or a field of either."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, TypeAlias

from oxide.compiler.frontend import advice, aliasing, arrays, attributes, calls, records, sequences, syntax
from oxide.compiler.frontend.conformance import conform
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import present
from oxide.compiler.frontend.values import (
    NONE,
    Iteration,
    Record,
    Slot,
    Text,
    Tuple,
    Value,
    View,
    Witness,
    describe,
    integer,
    parts,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.launch import MISSING
from oxide.compiler.types import Scalar, Struct
from oxide.errors import Code
from oxide.tuples import NamedTuple


class Variable(NamedTuple):
    node: ast.Name


class Element(NamedTuple):
    view: View
    """An element or, if it has axes left, all those of a view."""
    path: tuple[str, ...] = ()
    has_range: bool = False


class Member(NamedTuple):
    """A field of a struct that is not in memory. `holder` is where that struct lives, if anywhere."""

    holder: Location | None
    container: Record
    position: int
    copies: bool = False
    """Whether it is `m[i]`, which takes a copy of a row. So no two rows are one struct, whichever `i` is."""


class FixedItem(NamedTuple):
    """An item of a small vector or matrix, or of a tuple that is a struct's field and so a fixed array."""

    holder: Location
    position: ir.Value
    kind: Struct | int
    """The vector's type, or the tuple's length."""

    @property
    def length(self) -> int:
        return self.kind if isinstance(self.kind, int) else len(self.kind.fields)


class OwnItem(NamedTuple):
    """An item of a struct that has a `__setitem__` of its own. `node` is the struct."""

    node: ast.expr
    container: Value
    key: Value


Location: TypeAlias = Variable | Element | Member | FixedItem | OwnItem


def locate(frame: Frame, node: ast.expr) -> Location:
    """Evaluate the parts of an assignment's target, once."""
    b = frame.builder
    if isinstance(node, ast.Name):
        return Variable(node)
    if not isinstance(node, ast.Subscript | ast.Attribute):
        raise b.error("oxide-unsupported", *syntax.unsupported(node))
    with b.at(frame.span(node)):
        if isinstance(node, ast.Subscript):
            base = present(b, frame.evaluate(node.value))
            if isinstance(base, Tuple) and (field := _fixed_array(frame, node.value)):
                position = sequences.position_in(frame, len(base.items), frame.evaluate(node.slice))
                return _item(frame, field, position, len(base.items))
            if isinstance(base, Record) and _assigns_components(base.type):
                return _component(frame, node, base.type)
            if attributes.special(b, base, "__setitem__"):
                since, key = len(b.changes), frame.evaluate(node.slice)
                return OwnItem(node.value, aliasing.updated(frame, base, since), key)
            if not isinstance(base, View):
                raise b.error("oxide-type", f"an item of {describe(base)} cannot be assigned", advice.for_item(base))
            index = frame.evaluate(node.slice)
            return Element(arrays.select(b, base, index, writing=True), has_range=arrays.has_range(index))

        holder = locate(frame, node.value) if isinstance(node.value, ast.Name | ast.Subscript | ast.Attribute) else None
        _require_direct(frame, holder)
        if isinstance(holder, Element):
            arrays.field_at(b, arrays.require_element(b, holder.view), (*holder.path, node.attr))
            return Element(holder.view, (*holder.path, node.attr))
        base = attributes.through_slot(b, load(frame, holder) if holder else frame.evaluate(node.value))
        if isinstance(base, Slot) and node.attr == "value":
            return Element(base.view)
        if isinstance(base, Record) and node.attr in (names := [field.name for field in base.type.fields]):
            return Member(holder, base, names.index(node.attr))
        code: Code = "oxide-witness" if isinstance(base, Witness) else "oxide-type"
        message = f"`{node.attr}` of {describe(base)} cannot be assigned"
        raise b.error(code, message, "a kernel can assign variables, array elements and the fields of structs")


def _fixed_array(frame: Frame, node: ast.expr) -> Location | None:
    """Where a tuple is, if it is a struct's field or part of one."""
    root = node
    while isinstance(root, ast.Subscript):
        root = root.value
    return _located_again(frame, node, "a struct's tuple") if isinstance(root, ast.Attribute) else None


def _located_again(frame: Frame, node: ast.expr, what: object) -> Location:
    if not syntax.is_plain_target(node):
        message = f"an item of {what} can be assigned only through names and indices that make no call"
        raise frame.builder.error("oxide-unsupported", message, "put the call's result in a variable first")
    location = locate(frame, node)
    _require_direct(frame, location)
    return location


def _require_direct(frame: Frame, holder: Location | None) -> None:
    """Python would change what `__getitem__` gives, which may or may not be a copy, and never call `__setitem__`."""
    if isinstance(holder, OwnItem):
        message = f"a part of an item of {describe(holder.container)} cannot be assigned"
        raise frame.builder.error("oxide-unsupported", message, "assign the whole element")


def _assigns_components(struct: Struct) -> bool:
    """Whether it is a small vector or matrix, whose items are its fields."""
    return getattr(getattr(struct.cls, "__setitem__", None), "__module__", None) == "oxide.lang.algebra"


def _component(frame: Frame, node: ast.Subscript, whole: Struct) -> Location:
    """`v[i]`, `m[i]` or `m[i, j]`."""
    location, index = _located_again(frame, node.value, whole), frame.evaluate(node.slice)
    kind: object = whole
    for item in index.items if isinstance(index, Tuple) else (index,):
        if not isinstance(kind, Struct):
            message = f"a {whole} cannot be indexed by {describe(index)}"
            raise frame.builder.error("oxide-type", message, "give one index for each axis")
        location = _item(frame, location, sequences.position_in(frame, len(kind.fields), item), kind)
        kind = kind.fields[0].type
    return location


def _undecided(location: Location | None) -> FixedItem | None:
    """The first item on the way to a location whose position is known only at run time."""
    if not isinstance(location, Member | FixedItem):
        return None
    own = location if isinstance(location, FixedItem) and not isinstance(location.position, ir.Const) else None
    return _undecided(location.holder) or own


def _each_way(frame: Frame, location: Location, item: FixedItem, act: Callable[[Location], Value]) -> Value:
    """Branch on the item's position. So only the chosen item is touched, and other threads may use the rest."""

    def decided(step: Any, position: int) -> Any:
        if step is item:
            return _item(frame, item.holder, ir.Const(position, Scalar.I64), item.kind)
        holder = decided(step.holder, position)
        if isinstance(step, FixedItem):
            return _item(frame, holder, step.position, step.kind)
        if isinstance(holder, Element):
            return Element(holder.view, (*holder.path, step.container.type.fields[step.position].name))
        return step._replace(holder=holder, container=load(frame, holder))

    return sequences.among(frame, item.position, item.length, lambda position: act(decided(location, position)))


def _item(frame: Frame, holder: Location, position: ir.Value, kind: Struct | int) -> Location:
    item = FixedItem(holder, position, kind)
    if not isinstance(position, ir.Const):
        return item
    known = min(max(int(position.value), 0), item.length - 1)  # One that is out of range has faulted.
    if isinstance(holder, Element):
        return Element(holder.view, (*holder.path, str(known) if isinstance(kind, int) else kind.fields[known].name))
    if isinstance(kind, int):
        return item._replace(position=ir.Const(known, Scalar.I64))
    vector = present(frame.builder, load(frame, holder))
    assert isinstance(vector, Record)
    return Member(holder, vector, known, copies=True)


def updated(frame: Frame, location: Location, since: int) -> Location:
    """The same place, after the changes that the structs around it have had since a moment."""
    if isinstance(location, FixedItem):
        return location._replace(holder=updated(frame, location.holder, since))
    if isinstance(location, OwnItem):
        return location._replace(container=aliasing.updated(frame, location.container, since))
    if not isinstance(location, Member):
        return location
    container = aliasing.updated(frame, location.container, since)
    assert isinstance(container, Record)
    if location.holder is None:
        return location._replace(container=container)
    holder = updated(frame, location.holder, since)
    if isinstance(holder, Member) and holder.container.fields[holder.position] != container:
        message = f"this statement both replaces a {container.type} and assigns one of its fields"
        raise frame.builder.error("oxide-unsupported", message, "split it in two")
    return location._replace(holder=holder, container=container)


def load(frame: Frame, location: Location) -> Value:
    if item := _undecided(location):
        return _each_way(frame, location, item, lambda decided: load(frame, decided))
    match location:
        case Variable():
            return frame.evaluate(ast.copy_location(ast.Name(location.node.id, ast.Load()), location.node))
        case Element():
            value = arrays.load(frame, location.view)
            for name in location.path:
                value = value.items[int(name)] if isinstance(value, Tuple) else attributes.read(frame, value, name)
            return value
        case FixedItem():
            assert isinstance(location.position, ir.Const)
            return unpack(frame, load(frame, location.holder))[int(location.position.value)]
        case Member():
            return location.container.fields[location.position]
        case OwnItem(_, container, key):
            return frame.call(attributes.read(frame, container, "__getitem__"), key)


def store(frame: Frame, location: Location, value: Value) -> None:
    def put(decided: Location) -> Value:
        store(frame, decided, value)
        return NONE

    if (undecided := _undecided(location)) is not None:
        _each_way(frame, location, undecided, put)
        return
    match location:
        case Variable():
            bind(frame, location.node.id, value)
        case Element() if location.view.rank:
            from oxide.compiler.frontend import row_stores

            row_stores.assign(frame, location.view, value, location.has_range)
        case Element():
            arrays.store(frame, location.view, value, location.path)
        case FixedItem(array, ir.Const(known)):
            items = list(unpack(frame, load(frame, array)))
            items[int(known)] = value
            store(frame, array, Tuple(tuple(items)))
        case OwnItem(node, container, key):
            since, method = len(frame.builder.changes), attributes.special(frame.builder, container, "__setitem__")
            assert method
            for old, new in calls.call(frame, method, [key, value], {}).changed:
                if old is not container or not syntax.is_plain_target(node):
                    message = "this call changes a struct that it is given, but not one that has a plain name"
                    raise frame.builder.error("oxide-unsupported", message, "put the struct in a variable first")
                mutate(frame, locate(frame, node), old, new, since)
        case Member(holder, record, position):
            # A host object's identity is its `id`. Python would change it for every thread and every later launch.
            if any(isinstance(identity, int) for identity in record.identities):
                message = f"this may change a {record.type} that was made outside the kernel, and so is a constant"
                raise frame.builder.error("oxide-unsupported", message, "copy it first, with dataclasses.replace(...)")
            records.require_plain(frame.builder, record.type, "__setattr__")
            item = records.field(frame, record.type, position, value, f"field `{record.type.fields[position].name}`")
            if location.copies and isinstance(item, Record):
                item = records.make(frame, item.type, item.fields)
            fields = (*record.fields[:position], item, *record.fields[position + 1 :])
            since = len(frame.builder.changes)
            frame.builder.changes.append(record.identities)
            mutate(frame, holder, record, record._replace(fields=fields), since)


def mutate(frame: Frame, location: Location | None, old: Value, new: Value, since: int) -> None:
    """Keep the changes made to a value's structs since a moment. With no location, the value is a temporary."""
    b = frame.builder
    _require_direct(frame, location)
    if isinstance(location, Variable) and (name := location.node.id) not in frame.variables:
        message = f"`{name}` belongs to an enclosing scope, so it cannot be changed here"
        raise b.error("oxide-unsupported", message, "pass it as an argument, or copy it with dataclasses.replace(...)")
    for record in aliasing.changed_in(b, old, since):
        (aliasing.require_one_name if location else aliasing.require_no_name)(frame, record)
    if location:
        store(frame, location._replace(copies=False) if isinstance(location, Member) else location, new)


def bind(frame: Frame, name: str, value: Value) -> None:
    for part in parts(value):
        if isinstance(part, Text) or (isinstance(part, Iteration) and not part.restartable):
            message = f"{describe(part)} cannot be kept in a variable"
            raise frame.builder.error("oxide-unsupported", message, "write it where it is used")
    value = conform(frame, value, frame.declared.get(name, MISSING), f"`{name}`")
    frame.variables[name] = value


def assign(frame: Frame, target: ast.expr, value: Value) -> None:
    b = frame.builder
    if not isinstance(target, ast.Tuple | ast.List):
        location = locate(frame, target)
        with b.at(frame.span(target)):
            store(frame, location, value)
        return
    stars = [position for position, node in enumerate(target.elts) if isinstance(node, ast.Starred)]
    items = unpack(frame, value, None if stars else len(target.elts))
    if stars and len(items) >= len(target.elts) - 1:
        end = len(items) - (len(target.elts) - stars[0] - 1)
        items = (*items[: stars[0]], Tuple(items[stars[0] : end], is_list=True), *items[end:])
    if len(items) != len(target.elts):
        message = f"{len(items)} values cannot be unpacked into {len(target.elts)} names"
        raise b.error("oxide-type", message, "give one name for each value")
    since = len(b.changes)
    for node, item in zip(target.elts, items, strict=True):
        assign(frame, node.value if isinstance(node, ast.Starred) else node, aliasing.updated(frame, item, since))


def unpack(frame: Frame, value: Value, count: int | None = None) -> tuple[Value, ...]:
    """An array can be unpacked only if its length is known, or `count` says what it must be."""
    b = frame.builder
    value = sequences.as_sequence(b, value)
    if isinstance(value, View):
        length = arrays.shape(b, value)[0]
        if isinstance(length, ir.Const):
            count = int(length.value)
        if count is not None:
            message = f"{{0}} values cannot be unpacked into {count} names"
            b.check(b.test("eq", length, integer(count).value), "value", message, length)
            return tuple([arrays.subscript(frame, value, integer(position)) for position in range(count)])
    if isinstance(value, Tuple):
        return value.items
    if isinstance(value, Witness) and len(value.coordinates) > 1:
        return tuple(map(integer, value.coordinates))
    fix = (
        "take each item by itself"
        if isinstance(value, Record | View | Iteration)
        else "it is one value, so give it one name"
    )
    raise b.error("oxide-type", f"{describe(value)} cannot be unpacked", fix)
