"""Python's builtins over tuples, ranges and arrays."""

from __future__ import annotations

import functools

from oxide.compiler.frontend import locations, operators, sequences
from oxide.compiler.frontend.comparison import truth
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import as_index
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import Tuple, Value, boolean, describe, integer
from oxide.compiler.ir import nodes as ir

_ZERO = integer(0)._replace(constant=True)


@primitive(enumerate)
def _enumerate(frame: Frame, iterable: Value, start: Value = _ZERO) -> Value:
    b = frame.builder
    first = integer(as_index(b, start, "enumerate's start"))

    def pair(position: ir.Value, item: Value) -> Value:
        return Tuple((integer(b.index_op("add", first.value, position)), item))

    if isinstance(iterable, Tuple):
        return Tuple(tuple([pair(integer(position).value, item) for position, item in enumerate(iterable.items)]))
    loop = sequences.iteration(frame, iterable, scoped=True)
    # A pipeline is known to run to its end only if its loop stops at the pipeline's own count.
    count = loop.stop if loop.scope and (loop.start, loop.step) == (ir.ZERO, ir.ONE) else sequences.length(b, loop)
    pairs = sequences.counted(count, lambda k: pair(k, sequences.nth(b, loop, k)), loop.unroll)
    return pairs._replace(scope=loop.scope)


@primitive(zip)
def _zip(frame: Frame, first: Value, /, *others: Value, strict: Value = _ZERO) -> Value:
    b = frame.builder
    loops = [sequences.iteration(frame, iterable) for iterable in (first, *others)]
    lengths = [sequences.length(b, loop) for loop in loops]
    lenient = b.test("not", truth(b, strict))
    for length in lengths[1:]:
        agreed = b.test("or", lenient, b.test("eq", lengths[0], length))
        b.check(agreed, "value", "zip() was given lengths {0} and {1}", lengths[0], length)
    if len(tuples := [item.items for item in (first, *others) if isinstance(item, Tuple)]) == len(loops):
        return Tuple(tuple(map(Tuple, zip(*tuples, strict=False))))
    count = functools.reduce(lambda least, length: b.index_op("min", least, length), lengths)
    return sequences.counted(count, lambda k: Tuple(tuple([sequences.nth(b, loop, k) for loop in loops])))


@primitive(reversed)
def _reversed(frame: Frame, sequence: Value, /) -> Value:
    b = frame.builder
    if isinstance(sequence, Tuple):
        return Tuple(sequence.items[::-1])
    loop = sequences.iteration(frame, sequence)
    last, before = b.index_op("sub", sequences.length(b, loop), 1), integer(-1).value
    return loop._replace(
        start=last, stop=before, step=before, item=lambda k: sequences.nth(b, loop, k), restartable=False
    )


def _items(frame: Frame, sequence: Value, name: str) -> tuple[Value, ...]:
    if not isinstance(sequence := sequences.as_sequence(frame.builder, sequence), Tuple):
        message = f"in a kernel {name}() takes a tuple, not {describe(sequence)}"
        raise frame.builder.error("oxide-unsupported", message, "write a `for` loop")
    return sequence.items


@primitive(sum)
def _sum(frame: Frame, iterable: Value, /, start: Value = _ZERO) -> Value:
    return functools.reduce(
        lambda total, item: operators.binary(frame, "+", total, item), _items(frame, iterable, "sum"), start
    )


@primitive(any)
def _any(frame: Frame, iterable: Value, /) -> Value:
    b = frame.builder
    truths = [truth(b, item) for item in _items(frame, iterable, "any")]
    return boolean(functools.reduce(lambda x, y: b.test("or", x, y), truths, boolean(False).value))


@primitive(all)
def _all(frame: Frame, iterable: Value, /) -> Value:
    b = frame.builder
    truths = [truth(b, item) for item in _items(frame, iterable, "all")]
    return boolean(functools.reduce(lambda x, y: b.test("and", x, y), truths, boolean(True).value))


@primitive(tuple)
def _tuple(frame: Frame, iterable: Value, /) -> Value:
    return Tuple(locations.unpack(frame, iterable))
