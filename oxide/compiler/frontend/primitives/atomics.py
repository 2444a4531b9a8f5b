"""`ox.atomic`.

**Why atomics on fields are safe.** Each names the byte offset of one number, as loads and stores do, and no two numbers
of an element overlap. So the prover and the sanitizer pair it with exactly the accesses to that number: a plain store
of the whole element is one of them, and a plain access to another field is not.
"""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import TypeVar

from oxide.compiler.frontend import advice, arrays, clusters, elements
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import present, working
from oxide.compiler.frontend.registry import Handler, primitive
from oxide.compiler.frontend.values import NONE, FieldPath, Method, Static, Value, View, describe, integer, is_none
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Held, Scalar, Struct, TupleType, ValueType
from oxide.lang import atomic

_Word = TypeVar("_Word", bound=str)

_ORDERS: tuple[ir.Order, ...] = typing.get_args(ir.Order)
_SCOPES: tuple[ir.Scope, ...] = typing.get_args(ir.Scope)
_ORDERS_OF: dict[str, tuple[ir.Order, ...]] = {
    "load": ("relaxed", "acquire", "seq_cst"),
    "store": ("relaxed", "release", "seq_cst"),
    "fence": _ORDERS[1:],
}
_RELAXED, _SEQUENTIAL, _DEVICE = Static("relaxed"), Static("seq_cst"), Static("device")

_INTEGERS = (Scalar.I32, Scalar.U32, Scalar.I64, Scalar.U64)
_NUMBERS = (*_INTEGERS, Scalar.F32, Scalar.F64, Scalar.F16, Scalar.BF16)
_ELEMENTS_OF = {
    **dict.fromkeys(("load", "store"), tuple(kind for kind in Scalar if not kind.weak and not kind.is_complex)),
    **dict.fromkeys(("exchange", "compare_exchange"), (*_NUMBERS, Scalar.I16, Scalar.U16)),
    **dict.fromkeys(("and_", "or_", "xor", "inc", "dec"), _INTEGERS),
}


def _one_of(b: Builder, value: Value, choices: Sequence[_Word], what: str) -> _Word:
    text = value.object if isinstance(value, Static) and isinstance(value.object, str) else None
    for choice in choices:
        if choice == text:
            return choice
    fix = "use one of " + ", ".join(f'"{choice}"' for choice in choices)
    raise b.error("oxide-type", f"{what} cannot be {describe(value) if text is None else repr(text)}", fix)


def _ordering(b: Builder, name: str, order: Value, scope: Value) -> tuple[ir.Order, ir.Scope]:
    strength = _one_of(b, order, _ORDERS_OF.get(name, _ORDERS), f"the order of atomic.{name}()")
    reach = _one_of(b, scope, _SCOPES, f"the scope of atomic.{name}()")
    if reach == "cluster":
        clusters.require(b, '`scope="cluster"`')
    return strength, reach


def _split(b: Builder, buffer: Value) -> tuple[Value, list[str]]:
    buffer = present(b, buffer)
    match buffer:
        case Method(Static(FieldPath() as path), array):
            return array, path.split(".")
    return buffer, []


def _part(b: Builder, view: View, path: Sequence[str]) -> tuple[ValueType, int]:
    """The type and the byte offset of what a path names in an element."""
    element: ValueType = view.arrays[0].element
    offset = 0
    for name in path:
        parts: dict[str, tuple[ValueType, int]] = {}
        if isinstance(element, Struct | TupleType):
            parts = {one.name: (one.type, one.offset) for one in element.fields if not isinstance(one.type, Held)}
        elif element.is_complex:
            parts = {"real": (element.part, 0), "imag": (element.part, element.part.size)}
        if name not in parts:
            fix = f"name one of {', '.join(parts)}" if parts else "leave that name out"
            raise b.error("oxide-type", f"{element} has no field {name!r}", fix)
        element, offset = parts[name][0], offset + parts[name][1]
    return element, offset


@primitive(atomic.field)
def _field(frame: Frame, buffer: Value, name: Value, /) -> Value:
    b = frame.builder
    view, path = _split(b, buffer)
    if not (isinstance(view, View) and isinstance(name, Static) and isinstance(name.object, str)):
        message = f"atomic.field() needs an array and a name, not {describe(view)} and {describe(name)}"
        raise b.error("oxide-type", message, 'write atomic.field(bodies, "mass"), and give the index to the atomic')
    _part(b, view, path := [*path, *name.object.split(".")])
    return Method(Static(FieldPath(".".join(path))), view)


def _target(b: Builder, name: str, buffer: Value, index: Value) -> tuple[View, ValueType, int]:
    """The element, and the type and the offset of what is updated in it."""
    buffer, path = _split(b, buffer)
    if not isinstance(buffer, View):
        raise b.error("oxide-type", f"atomic.{name}() needs an array, not {describe(buffer)}", advice.for_atomic(name))
    for array in buffer.arrays:
        if array.space == "local":
            message = f"`{array.name}` is a LocalArray, which no other thread can reach"
            raise b.error("oxide-type", message, "update it with plain assignments, or make it a SharedArray")
        if array.claim:
            arrays.require_writable(b, buffer)
        if array.space != "constant" and (array.access == "read" or buffer.read_only):
            message = f"`{array.name}` is a Slice, which is read-only"
            raise b.error("oxide-readonly", message, advice.for_writing(buffer, array.name, own_element=False))
    view = arrays.require_element(b, arrays.select(b, buffer, index, writing=True))
    (element, offset), allowed = _part(b, view, path), _ELEMENTS_OF.get(name, _NUMBERS)
    by_parts = name in ("add", "sub") and elements.adds_by_parts(element)
    if element in allowed or (by_parts and all(kind in allowed for _, kind in elements.layout(element))):
        return view, element, offset
    named = view.arrays[0].name
    fix = f"use {'a field' if path else 'an array'} of one of {', '.join(map(str, allowed))}"
    if not by_parts and (not isinstance(element, Scalar) or element.is_complex):
        first = "real" if isinstance(element, Scalar) else element.fields[0].name
        fix = f'name one number of it, as in atomic.{name}(atomic.field({named}, "{".".join([*path, first])}"), ...)'
    message = f"atomic.{name}() cannot work on `{'.'.join([named, *path])}`, which holds {element}"
    raise b.error("oxide-type", message, fix)


def _access(
    frame: Frame,
    name: str,
    op: ir.AtomicOp,
    where: tuple[Value, Value],
    values: Sequence[Value],
    how: tuple[Value, Value],
    negate: bool = False,
) -> Value:
    b = frame.builder
    view, element, start = _target(b, name, *where)
    order, scope = _ordering(b, name, *how)
    rows = [elements.scalars(b, value, element, f"`{view.arrays[0].name}`") for value in values]
    if negate:
        # After the conversion, so that a narrow unsigned operand does not wrap in its own width.
        rows = [[b.cast(b.op("neg", working(x.type), b.cast(x, working(x.type))), x.type) for x in rows[0]]]

    def act(place: ir.Place) -> Value:
        results = []
        for k, (offset, kind) in enumerate(elements.layout(element, start)):
            results.append(result := b.variable(kind))
            at, operands = place._replace(offset=offset), tuple(row[k] for row in rows)
            b.emit(ir.Atomic(None if op == "store" else result, op, at, operands, order, scope, b.span))
        return NONE if op == "store" else elements.assemble(element, iter(results))

    return arrays.access(frame, view, act)


def _update(name: str, op: ir.AtomicOp) -> Handler:
    def handler(
        frame: Frame, buffer: Value, index: Value, value: Value, order: Value = _RELAXED, scope: Value = _DEVICE
    ) -> Value:
        return _access(frame, name, op, (buffer, index), [value], (order, scope), negate=name == "sub")

    return handler


def _counter(op: ir.AtomicOp) -> Handler:
    def handler(
        frame: Frame, buffer: Value, index: Value, limit: Value = NONE, order: Value = _RELAXED, scope: Value = _DEVICE
    ) -> Value:
        if is_none(limit):
            return _access(frame, op, "add", (buffer, index), [integer(1)], (order, scope), negate=op == "dec")
        return _access(frame, op, op, (buffer, index), [limit], (order, scope))

    return handler


_UPDATES: dict[str, ir.AtomicOp] = {
    "add": "add", "sub": "add", "min": "min", "max": "max", "and_": "and", "or_": "or", "xor": "xor",
    "exchange": "exchange", "store": "store",
}  # fmt: skip
for _name, _op in _UPDATES.items():
    primitive(getattr(atomic, _name))(_update(_name, _op))
primitive(atomic.inc)(_counter("inc"))
primitive(atomic.dec)(_counter("dec"))


@primitive(atomic.compare_exchange)
def _compare_exchange(
    frame: Frame,
    buffer: Value,
    index: Value,
    expected: Value,
    desired: Value,
    order: Value = _RELAXED,
    scope: Value = _DEVICE,
) -> Value:
    return _access(frame, "compare_exchange", "compare_exchange", (buffer, index), [expected, desired], (order, scope))


@primitive(atomic.load)
def _load(frame: Frame, buffer: Value, index: Value, order: Value = _RELAXED, scope: Value = _DEVICE) -> Value:
    return _access(frame, "load", "load", (buffer, index), [], (order, scope))


@primitive(atomic.fence)
def _fence(frame: Frame, order: Value = _SEQUENTIAL, scope: Value = _DEVICE) -> Value:
    b = frame.builder
    b.emit(ir.Fence(*_ordering(b, "fence", order, scope), b.span))
    return NONE
