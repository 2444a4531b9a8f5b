"""A kernel's values as words for the host, each with a reader that makes the Python or NumPy value of them again."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from oxide.compiler.frontend import arrays, clusters
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Closure
from oxide.compiler.frontend.live import LiveDefinition
from oxide.compiler.frontend.values import (
    Complex,
    Maybe,
    Number,
    Record,
    Slot,
    Static,
    Text,
    Tuple,
    Value,
    View,
    Witness,
    describe,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.operations.debugging import Reader, Snapshot
from oxide.compiler.types import Held, Scalar, Struct, TupleType, ValueType
from oxide.tuples import NamedTuple

_CONVERSIONS = {"r": repr, "s": str, "a": ascii}


class Unavailable:
    """Stands for what the host cannot be shown."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __format__(self, specification: str) -> str:
        return self.text


class Index2D(NamedTuple):
    row: int
    col: int


class Index3D(NamedTuple):
    plane: int
    row: int
    col: int


def always(thing: object) -> Reader:
    return lambda _: thing


def each(readers: Sequence[Reader]) -> Reader:
    return lambda seen: tuple([read(seen) for read in readers])


def joined(readers: Sequence[Reader]) -> Reader:
    return lambda seen: "".join([read(seen) for read in readers])


def formatted(value: Reader, conversion: str, specification: Reader) -> Reader:
    convert = _CONVERSIONS.get(conversion, lambda same: same)
    return lambda seen: format(convert(value(seen)), specification(seen))


def dtype_of(element: ValueType | Held) -> np.dtype[Any]:
    """A struct's elements have their fields as attributes. Raises `ImportError` if the type's package is missing."""
    assert not isinstance(element, Held)
    if isinstance(element, Scalar):
        return element.dtype
    if isinstance(element, TupleType):
        item = dtype_of(element.items[0])
        return np.dtype((item.base, (len(element.items), *item.shape)))
    names, kinds, offsets = zip(*element.fields, strict=True)
    fields: Any = {"names": names, "formats": [*map(dtype_of, kinds)], "offsets": offsets, "itemsize": element.size}
    return np.dtype((np.record, fields))


def _typed(number: complex, kind: Scalar) -> object:
    with contextlib.suppress(ImportError):
        return number if kind.weak else kind.dtype.type(number)
    return np.float32(number.real)


def _instance(struct: Struct, fields: Sequence[object]) -> object:
    """Its constructor has already run, on the device."""
    cls: Any = struct.cls
    made = object.__new__(cls)
    for field, value in zip(struct.fields, fields, strict=True):
        object.__setattr__(made, field.name, value)
    return made


def _on_axes(whole: Any, view: View, position: int, ranges: Sequence[Sequence[int]]) -> Any:
    """A declared array with a view's axes, fixed or not. A range is a start, a length and a step, or empty for all."""
    array, order = view.arrays[position], view.order(position)
    if array.declared:
        starts, lengths, steps = zip(*(part or (0, 1, 0) for part in ranges), strict=True)
        unit, memory = array.element.alignment, whole.reshape(-1).view(np.uint8)
        offset, strides = sum(starts) * unit, [step * unit * (n > 1) for n, step in zip(lengths, steps, strict=True)]
        return np.ndarray(lengths, dtype_of(array.element), memory, offset if all(lengths) else 0, strides)
    whole = whole.transpose([axis for axis in order if axis is not None])
    whole = whole[tuple(None if axis is None else slice(None) for axis in order)]
    for axis, (start, length, step) in ((axis, part) for axis, part in enumerate(ranges) if part):
        whole = whole[*[slice(None)] * axis, slice(start, start + length * step, max(step, 1))]
    return whole


class Recorder:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.words: list[ir.Value] = []
        """Integers and booleans. A float is sent as its bits."""
        self.places: list[ir.Place] = []
        self.known: dict[ir.Value, Reader] = {}

    def scalar(self, value: ir.Value) -> Reader:
        """It gives Python's own `bool`, `int` or `float`."""
        if isinstance(value, ir.Const):
            return always(value.value)
        if value not in self.known:
            self.known[value] = self._send(value)
        return self.known[value]

    def _send(self, value: ir.Var) -> Reader:
        at, kind = len(self.words), value.type
        if not kind.is_float:
            self.words.append(value)
            return lambda seen: bool(seen.words[at]) if kind.is_bool else kind.wrap(seen.words[at])
        real, bits = (Scalar.F64, Scalar.I64) if kind is Scalar.F64 else (Scalar.F32, Scalar.U32)
        self.words.append(self.b.op("bitcast", bits, self.b.cast(value, real)))
        return lambda seen: np.array(bits.wrap(seen.words[at]), bits.dtype).view(real.dtype).item()

    def scalars(self, values: Sequence[ir.Value]) -> Reader:
        return each([self.scalar(value) for value in values])

    def value(self, value: Value) -> Reader:
        match value:
            case Number(type=kind, flag=flag):
                read = self.scalar(value.value)
                if flag and flag.__members__:
                    return lambda seen: flag(read(seen))
                return lambda seen: _typed(read(seen), kind)
            case Complex(real, imag, kind):
                read = self.scalars((real.value, imag.value))
                return lambda seen: _typed(complex(*read(seen)), kind)
            case Tuple(items, cls=cls) if cls:
                read = each([self.value(item) for item in items])
                return lambda seen: tuple.__new__(cls, read(seen))
            case Tuple():
                read, listed = each([self.value(item) for item in value.items]), self.scalar(value.listed)
                return lambda seen: list(read(seen)) if listed(seen) else read(seen)
            case Record(struct, fields):
                read = each([self.value(field) for field in fields])
                return lambda seen: _instance(struct, read(seen))
            case Witness(coordinates):
                read, make = self.scalars(coordinates), (int, Index2D, Index3D)[len(coordinates) - 1]
                return lambda seen: make(*read(seen))
            case Maybe():
                present, read = self.scalar(value.present), self.value(value.value)
                return lambda seen: read(seen) if present(seen) else None
            case View():
                return self.view(value)
            case Slot(view):
                return self.view(view)
            case Text(pieces):
                return joined(
                    [
                        always(piece)
                        if isinstance(piece, str)
                        else formatted(self.value(piece.value), piece.conversion, always(piece.specification))
                        for piece in pieces
                    ]
                )
            case Static(Closure(definition=LiveDefinition(function=function))):
                return always(function)
            case Static(thing) if not isinstance(thing, Closure):
                return always(thing)
        return always(Unavailable(f"<{describe(value)}>"))

    def view(self, view: View) -> Reader:
        """The memory itself, which the host reads while the thread is stopped. The kernel makes no access."""
        b, valid, block = self.b, arrays.contains(self.b, view), view.block
        if block is not None:
            exists = b.test("inbounds", block, clusters.size(b))
            valid, block = b.test("and", valid, exists), b.select(exists, block, ir.ZERO)
        wholes = [self._array(array.declared or array, block) for array in view.arrays]
        inside, choice, prefix = self.scalar(valid), self.scalar(view.choice), self.scalars(view.prefix)
        ranges = each([self.scalars(view.range_of(axis) or ()) for axis in range(view.axes)])

        def read(seen: Snapshot) -> object:
            if not inside(seen):
                return Unavailable(f"<a part of `{view.arrays[choice(seen)].name}` that is out of range>")
            whole = wholes[choice(seen)](seen)
            if isinstance(whole, Unavailable):
                return whole
            return _on_axes(whole, view, choice(seen), ranges(seen))[*prefix(seen), ...]

        return read

    def _array(self, array: ir.Array, block: ir.Value | None) -> Reader:
        place = ir.Place(array, (ir.ZERO,) * len(array.shape), 0, ir.TRUE, unsafe=True, block=block)
        if place not in self.places:
            self.places.append(place)
        at, shape = -1 - self.places.index(place), self.scalars(array.shape if array.parameter is None else ())

        def read(seen: Snapshot) -> object:
            assert seen.memory
            if not seen.words[at] and array.space == "local":
                return Unavailable(f"<`{array.name}`, whose registers the tensor cores hold>")
            try:
                return seen.memory(array, seen.words[at], shape(seen))
            except ImportError as error:
                return Unavailable(f"<`{array.name}`: {error}>")

        return read
