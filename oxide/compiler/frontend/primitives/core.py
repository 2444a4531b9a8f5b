"""Witnesses, the methods of arrays, and Python's numeric builtins."""

from __future__ import annotations

import dataclasses
import functools
import typing

from oxide.compiler.frontend import (
    arithmetic,
    arrays,
    attributes,
    calls,
    comparison,
    complexes,
    elements,
    operators,
    records,
    sequences,
)
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import as_index, convert, numeric, present, promote, real, working
from oxide.compiler.frontend.registry import method, primitive
from oxide.compiler.frontend.type_arguments import element_named
from oxide.compiler.frontend.values import (
    NONE,
    Complex,
    Iteration,
    Maybe,
    Number,
    Record,
    Slot,
    Static,
    Tuple,
    Value,
    View,
    Witness,
    describe,
    integer,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Scalar, Struct
from oxide.lang import block, scalars, thread


def global_index(b: Builder, axis: int) -> ir.Value:
    before = b.index_op("mul", b.geometry("block_idx", axis), b.geometry("block_dim", axis))
    return b.index_op("add", before, b.geometry("thread_idx", axis))


def witness(b: Builder, rank: int) -> Witness:
    b.witness_rank = min(b.witness_rank, rank)
    return Witness(tuple([global_index(b, axis) for axis in reversed(range(rank))]), object())


primitive(thread.index_1d)(lambda frame: witness(frame.builder, 1))
primitive(thread.index_2d)(lambda frame: witness(frame.builder, 2))
primitive(thread.index_3d)(lambda frame: witness(frame.builder, 3))


@primitive(thread.grid_stride)
def _grid_stride(frame: Frame, array: Value, /) -> Value:
    b = frame.builder
    array = present(b, array)
    stop = arrays.shape(b, array)[0] if isinstance(array, View) else as_index(b, array, "grid_stride")
    threads = b.index_op("mul", b.geometry("grid_dim", 0), b.geometry("block_dim", 0))
    start = witness(b, 1).coordinates[0]
    return Iteration(start, stop, threads, lambda index: Witness((index,), object()), restartable=False)


@method(Witness, "get")
def _plain(frame: Frame, self: Witness) -> Value:
    coordinates = tuple(map(integer, self.coordinates))
    return coordinates[0] if len(coordinates) == 1 else Tuple(coordinates)


@primitive(block.sync)
def _sync(frame: Frame) -> Value:
    b = frame.builder
    b.emit(ir.Collective(None, "sync", "block", (), b.span, unsafe=b.unsafe))
    return NONE


@method(View, "get")
def _get(frame: Frame, self: View, index: Value, default: Value = NONE) -> Value:
    return arrays.get(frame, self, index, default)


@method(View, "get_mut")
def _get_mut(frame: Frame, self: View, index: Value) -> Value:
    b = frame.builder
    view = arrays.require_element(b, arrays.select(b, self, index, writing=True, from_end=False))
    return Maybe(arrays.contains(b, view, len(self.prefix)), Slot(view), implied=True)


@method(View, "view")
def _view(frame: Frame, self: View, dtype: Value) -> Value:
    from oxide.compiler.frontend import reinterpreting

    return reinterpreting.as_elements(frame, self, dtype)


@method(View, "reshape")
def _reshape(frame: Frame, self: View, *shape: Value) -> Value:
    from oxide.compiler.frontend import reinterpreting

    return reinterpreting.in_shape(frame, self, shape)


def require_unsafe(b: Builder, what: str) -> None:
    if not b.unsafe:
        fix = 'put it inside `with ox.unsafe("why this is right"):`'
        raise b.error("oxide-unsupported", f"{what} is allowed only in an unsafe block", fix)


@method(View, "get_unchecked")
def _get_unchecked(frame: Frame, self: View, index: Value) -> Value:
    require_unsafe(frame.builder, "get_unchecked")
    return arrays.load(frame, arrays.select(frame.builder, self, index, from_end=False), checked=False)


@method(View, "set_unchecked")
def _set_unchecked(frame: Frame, self: View, index: Value, value: Value) -> Value:
    require_unsafe(frame.builder, "set_unchecked")
    element = arrays.select(frame.builder, self, index, writing=True, from_end=False)
    arrays.store(frame, element, value, checked=False)
    return NONE


@primitive(len)
def _len(frame: Frame, sequence: Value, /) -> Value:
    b = frame.builder
    sequence = present(b, sequence)
    if isinstance(sequence, View):
        return integer(arrays.shape(b, sequence)[0])
    if isinstance(sequence, Tuple):
        return integer(len(sequence.items))
    if isinstance(sequence, Iteration) and sequence.restartable:
        return integer(sequences.length(b, sequence))
    if special := attributes.special(b, sequence, "__len__"):
        return frame.call(special)
    raise b.error("oxide-type", f"{describe(sequence)} has no length", "pass an array or a tuple")


@primitive(range)
def _range(frame: Frame, start: Value, stop: Value | None = None, step: Value | None = None, /) -> Value:
    b = frame.builder
    given = (integer(0), start) if stop is None else (start, stop)
    first, last, stride = (as_index(b, bound, "range") for bound in (*given, integer(1) if step is None else step))
    b.check(b.test("ne", stride, ir.ZERO), "value", "range() arg 3 must not be zero")
    return Iteration(first, last, stride, integer)


def _extreme(frame: Frame, largest: bool, values: tuple[Value, ...]) -> Value:
    b, name = frame.builder, "max" if largest else "min"
    values = tuple([present(b, value) for value in values])
    if len(values) == 1 and isinstance(only := sequences.as_sequence(b, values[0]), Tuple) and only.items:
        values = only.items
    elif len(values) < 2:
        raise b.error("oxide-type", f"{name}() needs two or more numbers, or a tuple", "for an array, write a loop")
    numbers = [real(b, value, f"{name}()") for value in values]
    if len(numbers) > 2 and any(number.type is Scalar.I64 for number in numbers) and promote(b, numbers) is Scalar.I64:
        # The winner of the first two need not fit their own type, if it fits that of all.
        numbers[0] = convert(b, numbers[0], Scalar.I64)
    return functools.reduce(lambda best, number: comparison.extreme(b, largest, best, number), numbers)


primitive(min)(lambda frame, *values: _extreme(frame, False, values))
primitive(max)(lambda frame, *values: _extreme(frame, True, values))


@primitive(abs)
def _abs(frame: Frame, x: Value, /) -> Value:
    b = frame.builder
    if special := attributes.special(b, present(b, x), "__abs__"):
        return frame.call(special)
    number = numeric(b, x, "abs()")
    return complexes.absolute(b, number) if isinstance(number, Complex) else arithmetic.absolute(b, number)


@primitive(divmod)
def _divmod(frame: Frame, x: Value, y: Value, /) -> Value:
    return Tuple((operators.binary(frame, "//", x, y), operators.binary(frame, "%", x, y)))


@primitive(pow)
def _pow(frame: Frame, base: Value, exp: Value) -> Value:
    return operators.binary(frame, "**", base, exp)


@primitive(round)
def _round(frame: Frame, number: Value, ndigits: Value = NONE) -> Value:
    b = frame.builder
    if ndigits is not NONE:
        from oxide.compiler.frontend.primitives import ufuncs  # Few kernels need it, and it is slow to load.

        return ufuncs.round_to_digits(frame, number, ndigits)
    x = real(b, number, "round()")
    if not x.type.is_float:
        return convert(b, x, Scalar.INT)
    if x.known is not None and abs(x.known) < 2**62:
        return integer(round(x.known))._replace(constant=x.constant)
    from oxide.compiler.operations import math as rows

    return integer(b.cast(b.apply(rows.RINT, b.cast(x.value, working(x.type))), Scalar.I64))


@primitive(complex)
def _complex(frame: Frame, real: Value, imag: Value) -> Value:
    b = frame.builder
    parts = [numeric(b, part, "complex()") for part in (real, imag)]
    if not all(isinstance(part, Number) for part in parts):
        raise b.error("oxide-type", "complex() needs two real numbers", "write a + b * 1j")
    x, y = (convert(b, part, Scalar.FLOAT).value for part in parts if isinstance(part, Number))
    return complexes.make(Scalar.COMPLEX, x, y)


@method(Complex, "conjugate")
def _conjugate(frame: Frame, self: Complex) -> Value:
    return complexes.negate(frame.builder, self, real=False)


@primitive(scalars.cast)
def _cast(frame: Frame, kind: Value, value: Value, /) -> Value:
    element = element_named(frame, kind, "the first argument of cast")
    if isinstance(element, Struct):
        return elements.coerce(frame.builder, value, element, "this cast")
    return calls.cast(frame.builder, element, value)


@primitive(typing.cast)
def _believe(frame: Frame, typ: Value, val: Value) -> Value:
    """It convinces only type checkers."""
    return val


@primitive(dataclasses.replace)
def _replace(frame: Frame, struct: Value, /, **changes: Value) -> Value:
    struct = present(frame.builder, struct)
    if not isinstance(struct, Record):
        raise frame.builder.error("oxide-type", f"replace() needs a struct, not {describe(struct)}", "pass one")
    declared = records.options(frame.builder, struct.type)
    fields = {field.name: value for field, value in zip(declared, struct.fields, strict=True) if field.init}
    return frame.call(Static(struct.type), **(fields | changes))


@method(Tuple, "_replace")
def _replace_items(frame: Frame, self: Tuple, /, **changes: Value) -> Value:
    if not self.cls:
        raise frame.builder.error("oxide-type", "only a named tuple has `_replace`", "build a new tuple")
    return frame.call(Static(self.cls), **(dict(zip(self.cls._fields, self.items, strict=True)) | changes))
