"""What a reduction or scan combines, and how. Its node has only a row of scalars and a way to join two."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from oxide.compiler.frontend import attributes, elements, merging, operators, unrolling
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.comparison import truth
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import as_held, fits, present, real, whole, working
from oxide.compiler.frontend.values import (
    Broken,
    Complex,
    Number,
    Record,
    Static,
    Tuple,
    Value,
    Witness,
    describe,
    is_none,
    zero,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import freeze
from oxide.compiler.types import Scalar
from oxide.tuples import NamedTuple

Row: TypeAlias = Sequence[ir.Value]
"""The scalars of one thread's value."""

_SYMBOLS = {operator.add: "+", operator.mul: "*", operator.and_: "&", operator.or_: "|", operator.xor: "^"}
_MAX_PROMOTIONS = 8


class Combination(NamedTuple):
    row: Row
    """This thread's contribution."""
    operator: ir.Commutative | ir.Operator
    finish: Callable[[Row], Value]
    captured: tuple[ir.Value, ...] = ()


def plain(b: Builder, value: Value, what: str) -> Value:
    """A value that can travel between threads: numbers, in any nesting of tuples and structs."""
    value = present(b, value)
    if isinstance(value, Tuple):
        return Tuple(tuple([plain(b, item, what) for item in value.items]), cls=value.cls)
    if isinstance(value, Witness) and len(value.coordinates) > 1:
        raise b.error("oxide-witness", "a witness cannot be given to another thread", "pass its .row and .col")
    if not isinstance(value, Record | Number | Complex | Witness) or (
        isinstance(value, Record) and value.type.holds_arrays
    ):
        message = f"{what} needs a number, a struct or a tuple of them, not {describe(value)}"
        raise b.error("oxide-type", message, "pass the value that this thread contributes, such as one element")
    if (
        isinstance(value, Number)
        and value.type is Scalar.INT
        and not fits(value, Scalar.I64)
        and not fits(value, Scalar.U64)
    ):
        raise b.error("oxide-type", "this constant is far too large for any integer type", "use a float")
    return value if isinstance(value, Record) else as_held(b, value, what)


def rebuilt(like: Value, scalars: Iterator[ir.Value]) -> Value:
    """A value of the same type as a `plain` one, made of the next scalars."""
    match like:
        case Number():
            return Number(next(scalars), like.type)
        case Complex():
            return Complex(Number(next(scalars), like.real.type), Number(next(scalars), like.imag.type), like.type)
        case Record():
            return elements.record(like.type, [rebuilt(field, scalars) for field in like.fields])
        case _:
            assert isinstance(like, Tuple)
            return Tuple(tuple([rebuilt(item, scalars) for item in like.items]), cls=like.cls)


def _word(kind: Scalar) -> Scalar:
    """The type of at least 32 bits in which a value is combined."""
    return working(kind) if kind.is_float else Scalar.I32 if kind.bits < 32 else kind.sized


def _has_struct(value: Value) -> bool:
    return isinstance(value, Record) or (
        isinstance(value, Tuple) and (_adds(value) or any(map(_has_struct, value.items)))
    )


def _adds(value: Tuple) -> bool:
    """Whether it is a named tuple with an `__add__` of its own."""
    return getattr(value.cls, "__add__", tuple.__add__) is not tuple.__add__


def _summed(value: Value) -> Value:
    """A value of the type that a sum has. Narrow integers and 8-bit floats widen, as in `s = 0; s += pixel`."""
    if isinstance(value, Tuple):
        return Tuple(tuple(map(_summed, value.items)), cls=value.cls)
    if isinstance(value, Number) and value.type.is_float8:
        return Number(zero(Scalar.F32), Scalar.F32)
    narrow = isinstance(value, Number) and not value.type.is_float and value.type.bits < 32
    return Number(zero(Scalar.INT), Scalar.INT) if narrow else value


def addition(frame: Frame, value: Value, what: str) -> Combination:
    b = frame.builder
    value = plain(b, value, what)
    if _has_struct(value):
        return _general(frame, value, lambda x, y: _add(frame, x, y), what)
    like = _summed(value)

    def finish(row: Row) -> Value:
        return rebuilt(like, iter([b.cast(x, goal.type) for x, goal in zip(row, merging.leaves(like), strict=True)]))

    return Combination([b.cast(x, _word(x.type)) for x in merging.leaves(value)], "add", finish)


def _add(frame: Frame, first: Value, second: Value) -> Value:
    b = frame.builder
    if isinstance(first, Tuple) and isinstance(second, Tuple) and not _adds(first):
        return Tuple(tuple([_add(frame, x, y) for x, y in zip(first.items, second.items, strict=True)]), cls=first.cls)
    if isinstance(first, Record) and not attributes.special(b, first, "__add__"):
        raise b.error("oxide-type", f"{first.type} has no `__add__`", "define one, or pass an operator: reduce(x, op)")
    return operators.binary(frame, "+", first, second)


def bitwise(frame: Frame, op: ir.Commutative, value: Value, what: str) -> Combination:
    b = frame.builder
    number = whole(b, plain(b, value, what), what)
    row = [b.cast(number.value, _word(number.type))]
    return Combination(row, op, lambda result: Number(b.cast(result[0], number.type), number.type))


def extreme(frame: Frame, op: ir.Commutative, value: Value, what: str) -> Combination:
    b = frame.builder
    value = plain(b, value, what)
    if isinstance(value, Tuple | Record):

        def better(first: Value, second: Value) -> Value:
            beyond = truth(b, operators.compare(frame, "<" if op == "min" else ">", second, first))
            return frame.choose(beyond, lambda: second, lambda: first)

        return _general(frame, value, better, what)
    number = real(b, value, what)
    if not number.type.is_float:
        return bitwise(frame, op, number, what)

    # Floats are compared as integers that sort alike. That is exact for signed zeros, puts `nan` beyond everything,
    # and lets the hardware's integer reduction do the work.
    x = b.cast(number.value, _word(number.type))
    key = Scalar.I32 if x.type is Scalar.F32 else Scalar.I64

    def flipped(bits: ir.Value) -> ir.Value:
        sign = b.op("shr", key, bits, ir.Const(key.bits - 1, key))
        return b.op("xor", key, bits, b.op("and", key, sign, ir.Const(key.high, key)))

    def finish(row: Row) -> Value:
        return Number(b.cast(b.op("bitcast", x.type, flipped(row[0])), number.type), number.type)

    beyond_all = ir.Const(key.low if op == "min" else key.high, key)
    return Combination([b.select(b.test("eq", x, x), flipped(b.op("bitcast", key, x)), beyond_all)], op, finish)


def with_operator(frame: Frame, value: Value, op: Value, what: str, initial: Value | None = None) -> Combination:
    """By the user's operator. `initial` takes part in choosing the type."""
    if is_addition(op) and initial is None:
        return addition(frame, value, what)
    return _general(frame, plain(frame.builder, value, what), as_function(frame, op), what, initial)


def is_addition(op: Value) -> bool:
    return is_none(op) or (isinstance(op, Static) and op.object is operator.add)


def as_function(frame: Frame, op: Value) -> Callable[[Value, Value], Value]:
    if is_addition(op):
        return lambda x, y: _add(frame, x, y)
    for function, symbol in _SYMBOLS.items():
        if isinstance(op, Static) and op.object is function:
            return lambda x, y: operators.binary(frame, symbol, x, y)
    return lambda x, y: frame.call(op, x, y)


def promoted(b: Builder, value: Value, other: Value, problem: str) -> Value:
    """`value`, converted to the type in which it meets `other`."""
    like = merging.unify(b, [value, other], 0, fresh=True)
    if isinstance(like, Broken):
        message = f"the value is {describe(value)}, but {problem} {describe(other)}"
        raise b.error("oxide-type", message, "give them one type")
    return rebuilt(like, iter(merging.adapt(b, value, like)))


def _general(
    frame: Frame, value: Value, function: Callable[[Value, Value], Value], what: str, initial: Value | None = None
) -> Combination:
    b = frame.builder
    if initial is not None:
        value = promoted(b, value, initial, "the initial value is")

    def apply(first: Row, second: Row) -> Value:
        with b.without_steps():
            result = function(rebuilt(value, iter(first)), rebuilt(value, iter(second)))
        return plain(b, result, f"the result of the operator of {what}")

    # The operator is fed its own results, so the type is widened until it holds them. The trials' code is dropped.
    for _ in range(_MAX_PROMOTIONS):
        with b.into([]):
            outcome = apply(*([b.variable(x.type) for x in merging.leaves(value)] for _ in range(2)))
        before, value = merging.form(value), promoted(b, value, outcome, "the operator gives")
        if merging.form(value) == before:
            break
    else:
        raise b.error("oxide-type", f"the type of {what} never settles", "make the operator give its operands' type")
    like = rebuilt(value, (b.variable(x.type) for x in merging.leaves(value)))

    moment = b.now()
    first, second = ([b.variable(x.type) for x in merging.leaves(value)] for _ in range(2))
    with b.into([]) as code:
        results = tuple(merging.adapt(b, apply(first, second), like))
    body = unrolling.bounded(freeze(code)) if b.unrolls else freeze(code)
    read = (*(operand for node in ir.walk(body) for operand in ir.operands(node)), *results)
    captured = tuple(dict.fromkeys(x for x in read if isinstance(x, ir.Var) and b.predates(x, moment)))
    joining = ir.Operator((*first, *second, *captured), body, results)
    return Combination(merging.leaves(value), joining, lambda row: rebuilt(like, iter(row)), captured)
