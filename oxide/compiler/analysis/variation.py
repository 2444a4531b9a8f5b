"""How a value varies between threads, and what each operation does to that.

A *level* is the widest kind of group whose threads all agree: an aligned run of 1, 2, 4, 8, 16 or 32 lanes, a block, a
cluster, or the grid. A level alone cannot show that `index_1d() // 32` is the same across a warp, so an integer is
described as an unknown part, which has a level and is a multiple of some power of two, plus a known offset for each
thread.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from oxide.compiler.analysis import divisibility
from oxide.compiler.ir import evaluate
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.nodes import GRID, WARP
from oxide.compiler.types import Scalar
from oxide.tuples import NamedTuple

Offsets: TypeAlias = tuple[int, ...]
"""One for each thread of the block, or a shorter pattern that repeats. Equal offsets are kept as one."""


class Variation(NamedTuple):
    """The value is `unknown + offsets[thread]`, wrapped to its type."""

    level: int
    """Of the unknown part."""
    alignment: int = 1
    """A power of two that divides the unknown part."""
    offsets: Offsets = (0,)

    @property
    def is_exact(self) -> bool:
        return self.alignment == divisibility.OF_ZERO

    @property
    def constant(self) -> int | None:
        return self.offsets[0] if self.is_exact and len(self.offsets) == 1 else None

    @property
    def agreement(self) -> int:
        """The level of the whole value."""
        return min(self.level, _level(self.offsets))

    @property
    def divisor(self) -> int:
        """A power of two that divides the whole value."""
        return math.gcd(self.alignment, *self.offsets)

    def split(self, unit: int) -> tuple[int, Offsets]:
        """The level of `value // unit`, and `value % unit`, for a power of two that divides the alignment."""
        high = _each(lambda offset: offset // unit, self.offsets)
        return min(self.level, _level(high)), _each(lambda offset: offset % unit, self.offsets)


def exactly(*values: int) -> Variation:
    return Variation(GRID, divisibility.OF_ZERO, _each(int, values))


def _each(function: Callable[..., object], *operands: Offsets) -> Offsets:
    length = max(map(len, operands))
    values = tuple(map(function, *(offsets * (length // len(offsets)) for offsets in operands)))
    return values[:1] if values.count(values[0]) == length else values  # type: ignore[return-value]


def _level(offsets: Offsets) -> int:
    changes = [k & -k for k in range(1, len(offsets)) if offsets[k] != offsets[k - 1]]
    return min(WARP, *changes) if changes else GRID


def _typed(kind: Scalar, level: int, alignment: int, offsets: Offsets) -> Variation:
    if kind.is_integer:
        return Variation(level, min(alignment, 1 << (kind.bits - 1)), offsets)
    return Variation(min(level, _level(offsets)))


def either(kind: Scalar, first: Variation, second: Variation, choice: int) -> Variation:
    """One of two values, picked by something of level `choice`."""
    if first == second and first.is_exact:
        return first
    difference = Variation(GRID, min(first.alignment, second.alignment), _each(operator.sub, first[2], second[2]))
    level = min(first.level, second.level, difference.agreement, choice)
    return _typed(kind, level, difference.divisor, first.offsets)


def stepped(start: Variation, step: Variation) -> Variation:
    """`start + k * step`, for a `k` that all threads share."""
    level = min(start.level, step.agreement)
    return _typed(Scalar.I64, level, min(start.alignment, step.divisor), start.offsets)


@functools.lru_cache(maxsize=256)
def apply(op: ir.Op, kind: Scalar, given: Scalar, operands: tuple[Variation, ...]) -> Variation:
    """The variation of an operation's result, which has type `kind`. Its last operand has type `given`."""
    if not kind.is_float and not given.is_float:
        if evaluate.can_apply(op) and all(operand.is_exact for operand in operands):
            return _evaluated(op, kind, given, [operand.offsets for operand in operands])
        if given.is_integer and (finer := _integer_rule(op, kind, given, operands[0], operands[-1])):
            return finer
    if op == "select":
        condition, then, otherwise = operands
        if condition.constant is not None:
            return then if condition.constant else otherwise
        return either(kind, then, otherwise, condition.agreement)
    divisor = divisibility.of_operation(op, [x.divisor for x in operands], [x.constant for x in operands])
    return _typed(kind, min(operand.agreement for operand in operands), divisor, (0,))


def _evaluated(op: ir.Op, kind: Scalar, given: Scalar, operands: Sequence[Offsets]) -> Variation:
    @functools.cache
    def result(*values: int) -> int:
        return int(evaluate.apply(op, kind, [bool(value) for value in values] if given.is_bool else values))

    return exactly(*_each(result, *operands))


def _integer_rule(op: ir.Op, kind: Scalar, given: Scalar, a: Variation, b: Variation) -> Variation | None:
    unit, count = min(a.alignment, b.alignment), b.constant
    match op:
        case "add" | "sub":
            return _typed(kind, min(a.level, b.level), unit, _each(getattr(operator, op), a.offsets, b.offsets))
        case "mul" if count is not None:
            return _scaled(kind, a, count)
        case "mul" if a.constant is not None:
            return _scaled(kind, b, a.constant)
        case "shl" if count is not None and 0 <= count < kind.bits:
            return _scaled(kind, a, 1 << count)
        case "shr" if count is not None and 0 <= count < kind.bits:
            return _quotient(kind, a, 1 << count)
        case "floordiv" if count is not None and count > 0:
            return _quotient(kind, a, count)
        case "mod" if count is not None and count > 0:
            unit = min(a.alignment, b.divisor)
            level, low = a.split(unit)
            return exactly(*low) if unit == count else _typed(kind, level, unit, low)
        case "cast" if kind.is_integer and not a.is_exact:
            level, low = a.split(a.alignment)
            return _typed(kind, level, a.alignment, low)
        case "and" | "or" | "xor" | "lt" | "le" | "eq" | "ne" | "inbounds":
            # Above `unit` the operands are unknown, and below it they are known. Each of these operations is decided by
            # the high parts and by its own result on the low parts.
            (first, a_low), (second, b_low) = a.split(unit), b.split(unit)
            low = _each(getattr(operator, {"and": "and_", "or": "or_", "inbounds": "lt"}.get(op, op)), a_low, b_low)
            if op == "and" and any(x.is_exact and min(x.offsets) >= 0 and max(x.offsets) < unit for x in (a, b)):
                return exactly(*low)
            return _typed(kind, min(first, second), unit, low)
        case "min" | "max":
            return either(kind, a, b, apply("lt", Scalar.BOOL, given, (a, b)).agreement)
    return None


def _scaled(kind: Scalar, a: Variation, factor: int) -> Variation:
    offsets = _each(lambda offset: kind.wrap(offset * factor), a.offsets)
    return _typed(kind, a.level, a.alignment * (factor & -factor), offsets) if factor else exactly(0)


def _quotient(kind: Scalar, a: Variation, divisor: int) -> Variation:
    if a.alignment % divisor:
        return Variation(a.split(min(a.alignment, divisor & -divisor))[0])
    level, low = a.split(a.alignment)
    return _typed(kind, level, a.alignment // divisor, _each(lambda offset: offset // divisor, low))
