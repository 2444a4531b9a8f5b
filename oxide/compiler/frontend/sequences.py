"""Tuples, ranges and arrays as things with a length and items."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from oxide.compiler.frontend import arrays, objects, subclasses
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import as_index, convert, fits, present, promote, real_as_held, whole
from oxide.compiler.frontend.values import Iteration, Number, Record, Tuple, Value, View, describe, integer
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Scalar

_LONG_TUPLE = 12


def position_in(frame: Frame, length: int, index: Value) -> ir.Value:
    """An index into a tuple, checked. A constant one may count from the end."""
    b = frame.builder
    number = whole(b, index, "a tuple's index")
    if number.known is not None and (number.constant or 0 <= number.known < length):
        if not -length <= number.known < length:
            fix = f"use an index from 0 to {length - 1}" if length else "give it some items"
            raise b.error("oxide-type", f"this tuple has {length} items, so none is number {number.known}", fix)
        return ir.Const(int(number.known) % length, Scalar.I64)
    if not length:
        raise b.error("oxide-type", "an empty tuple has no items", "give it some")
    position, bound = as_index(b, number, "a tuple's index"), ir.Const(length, Scalar.I64)
    b.check(
        b.test("inbounds", position, bound), "index", "index {0} is out of range for a tuple of {1}", position, bound
    )
    return position


def among(frame: Frame, position: ir.Value, stop: int, item: Callable[[int], Value], start: int = 0) -> Value:
    """`item(position)`, by a tree of comparisons. A position that is out of range takes the nearer end."""
    if stop - start == 1:
        return item(start)
    middle = (start + stop) // 2
    below = frame.builder.test("lt", position, ir.Const(middle, Scalar.I64))
    return frame.choose(
        below, lambda: among(frame, position, middle, item, start), lambda: among(frame, position, stop, item, middle)
    )


def item_of(frame: Frame, sequence: Tuple, index: Value) -> Value:
    """`sequence[index]`."""
    b, items = frame.builder, sequence.items
    position = position_in(frame, len(items), index)
    if isinstance(position, ir.Const) and 0 <= position.value < len(items):
        return items[int(position.value)]
    if table := _as_table(b, items):
        entry = arrays.subscript(frame, table[0], integer(position))
        return Number(real_as_held(b, entry, "a table").value, table[1])
    return among(frame, position, len(items), items.__getitem__)


def _as_table(b: Builder, items: tuple[Value, ...]) -> tuple[View, Scalar] | None:
    """A long tuple of known numbers is cheaper to look up in memory than by a tree of comparisons."""
    numbers = [item for item in items if isinstance(item, Number) and item.known is not None and not item.flag]
    if subclasses.common(numbers):
        return None
    if len(numbers) < len(items) or not _LONG_TUPLE <= len(items) <= objects.MAX_TABLE_BYTES // 8:
        return None
    kind = promote(b, numbers)
    if not all(fits(number, kind) for number in numbers):
        return None
    table = objects.table_of(b, np.array([convert(b, number, kind).known for number in numbers], kind.dtype), "tuple")
    return (table, kind) if isinstance(table, View) else None


def as_sequence(b: Builder, value: Value) -> Value:
    """What is iterated over or unpacked. A small vector or matrix is the tuple of its fields."""
    value = present(b, value)
    if isinstance(value, Record) and hasattr(value.type.cls, "__iter__"):
        from oxide.lang.algebra import Components

        if value.type.cls.__iter__ is Components.__iter__:
            return Tuple(value.fields)
    return value


def iteration(frame: Frame, value: Value, scoped: bool = False) -> Iteration:
    """`scoped` says that the caller honours the result's `scope`."""
    b = frame.builder
    sequence = as_sequence(b, value)
    if isinstance(sequence, Iteration):
        if sequence.scope and not scoped:
            message = f"{sequence.scope.name} gives its tiles one iteration at a time, in order"
            raise b.error("oxide-unsupported", message, "loop over it directly, or over enumerate() of it")
        return sequence
    if isinstance(sequence, View):
        return counted(arrays.shape(b, sequence)[0], lambda k: arrays.subscript(frame, sequence, integer(k)))
    if isinstance(sequence, Tuple):
        return counted(ir.Const(len(sequence.items), Scalar.I64), lambda k: item_of(frame, sequence, integer(k)))
    raise b.error("oxide-type", f"a loop cannot run over {describe(sequence)}", "use range(...), an array or a tuple")


def counted(count: ir.Value, item: Callable[[ir.Value], Value], unroll: int | None = None) -> Iteration:
    return Iteration(ir.ZERO, count, ir.ONE, item, unroll, restartable=False)


def length(b: Builder, loop: Iteration) -> ir.Value:
    """The trip count."""
    start, stop, step = loop[:3]
    if (start, step) == (ir.ZERO, ir.ONE):
        return b.index_op("max", stop, 0)
    upward = b.test("lt", ir.ZERO, step)
    low, high = b.select(upward, start, stop), b.select(upward, stop, start)
    # Unsigned, because the distance between two ints may not fit in one.
    distance = b.cast(b.index_op("sub", b.index_op("sub", high, low), 1), Scalar.U64)
    size = b.cast(b.select(upward, step, b.index_op("neg", step)), Scalar.U64)
    trips = b.index_op("add", b.cast(b.op("floordiv", Scalar.U64, distance, size), Scalar.I64), 1)
    return b.select(b.test("lt", low, high), trips, ir.ZERO)


def nth(b: Builder, loop: Iteration, position: ir.Value) -> Value:
    return loop.item(b.index_op("add", loop.start, b.index_op("mul", position, loop.step)))
