"""Moving a tile's elements from one layout to another: to broadcast it, to transpose it, or to reduce across warps.

A thread that holds what it needs only picks among its registers. Otherwise the block makes an `Exchange`, which touches
no memory that the user can name and is no barrier to the prover.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import kinds
from oxide.compiler.frontend.primitives.tiles.kinds import Registers, RegisterTile, TileShape
from oxide.compiler.frontend.registry import method
from oxide.compiler.frontend.values import Handle, Number, Value
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir import scratch
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import RegisterLayout
from oxide.compiler.ir.tiles import Exchange
from oxide.compiler.types import Scalar

_MOST_CHOICES = 8
"""Of registers for one element. Choosing among more costs more than shared memory does."""
_Pair = tuple[int, int]


class Edges:
    """Tells a thread's elements from its padding."""

    def __init__(self, b: Builder, layout: RegisterLayout, sides: _Pair | None) -> None:
        self.b, self.layout, self.sides = b, layout, sides or layout.shape
        self.farthest = layout._replace(registers=()).shape

    def before(self, axis: int, offset: int, thread: Integer | None = None) -> ir.Value:
        """Whether the place so far along an axis from a thread's first is in the tile."""
        if offset + self.farthest[axis] <= self.sides[axis]:
            return ir.TRUE
        first = self.layout.of_thread(thread or this_thread(self.b))[axis]
        return (first < self.sides[axis] - offset).value

    def hold(self, offset: _Pair) -> ir.Value:
        return self.b.test("and", self.before(0, offset[0]), self.before(1, offset[1]))


def this_thread(b: Builder) -> Integer:
    return Integer(b, b.geometry("thread_idx", 0))


@functools.cache
def _choices(old: RegisterLayout, new: RegisterLayout, sides: _Pair) -> dict[_Pair, list[int]] | None:
    """For each way in which a thread's first element moves, the old register of each new one, if it has them all."""
    moves: dict[_Pair, list[_Pair]] = {}
    for before, after in zip(old.starts(), new.starts(), strict=True):
        moves.setdefault((after[0] - before[0], after[1] - before[1]), []).append(after)
    if len(moves) > _MOST_CHOICES:
        return None
    found, held = dict[_Pair, list[int]](), old.offsets
    for (down, across), starts in moves.items():
        top, left = map(min, zip(*starts, strict=True))
        found[down, across] = registers = []
        for row, column in new.offsets:
            is_padding = top + row >= sides[0] or left + column >= sides[1]
            if (register := held.get((row + down, column + across), 0 if is_padding else None)) is None:
                return None
            registers.append(register)
    return found


def relaid(
    b: Builder, values: Sequence[ir.Value], old: RegisterLayout, new: RegisterLayout, sides: _Pair | None
) -> Sequence[ir.Value]:
    """This thread's elements of a tile in a new layout. With no `sides`, mypy lets any elements stand for them."""
    if sides is None:
        return [values[k % len(values)] for k in range(new.size)]
    if choices := _choices(old, new, sides):
        (_, registers), *others = choices.items()
        result = [values[register] for register in registers]
        for move, registers in others:
            ends = zip(old.of_thread(thread := this_thread(b)), new.of_thread(thread), move, strict=True)
            is_mine = b.test("and", *((after - before).equals(distance).value for before, after, distance in ends))
            result = [b.select(is_mine, values[k], other) for k, other in zip(registers, result, strict=True)]
        return result
    _reserve(b, scratch.piece_of(sides, values[0].type).words)
    # So that a thread which has just faulted stays for the exchange.
    kinds.together(b, [])
    whole = b.variable(values[0].type, layout=new)
    b.emit(Exchange((whole,), (kinds.packed(b, old, values),), b.span, sides))
    return kinds.unpacked(b, whole, new)


def _reserve(b: Builder, words: int) -> None:
    """The scratch is among the kernel's arrays from here on, so it counts towards every limit."""
    array = replace(b.dense(scratch.NAME, "shared", Scalar.U32, (words,)), trusted=True)
    for position, earlier in enumerate(b.arrays):
        if scratch.is_scratch(earlier):
            b.arrays[position] = max(earlier, array, key=lambda one: one.nbytes)
            return
    b.arrays.append(array)


def broadcast(b: Builder, source: RegisterTile, shape: TileShape) -> list[Number]:
    """This thread's elements of a tile that is stretched to a shape."""
    own, layout, values = source.shape.layout(b), shape.layout(b), source.values(b)
    if own != layout:
        wanted, (keeps_rows, keeps_columns) = layout, (not source.shape.is_row, not source.shape.is_column)
        for axis, keeps in enumerate((keeps_rows, keeps_columns)):
            wanted = wanted if keeps else wanted.collapsed(axis)
        values = relaid(b, values, own, wanted, shape.exact(b) and source.shape.exact(b))
        registers = wanted.offsets
        values = [values[registers[row * keeps_rows, column * keeps_columns]] for row, column in layout.offsets]
    return [Number(value, source.element) for value in values]


@method(Registers, "transpose")
def _transpose(frame: Frame, self: Handle) -> Value:
    b = frame.builder
    source = kinds.in_registers(b, self, "transpose")
    shape = kinds.checked(b, source.shape.transposed)
    kinds.together(b, [source.mark])
    values = relaid(b, source.values(b), source.shape.layout(b).transposed(), shape.layout(b), shape.exact(b))
    return kinds.tile(b, source.element, shape, values)
