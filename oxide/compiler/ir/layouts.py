"""In which registers of which threads the elements of a tile lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeVar

from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.nodes import WARP
from oxide.target import WARPGROUP
from oxide.tuples import NamedTuple

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8
"""Of the accumulator of one `mma.sync`."""
CHUNK = 16
"""The bytes that a swizzle keeps together, and that `cp.async`, TMA and `ldmatrix` must find aligned."""
SWIZZLE_PERIOD = 1024
"""A swizzle is a function of the address, so a shared tile starts at a multiple of this many bytes."""
WIDEST_PRODUCT = 256
"""No side of a factor is longer, so a longer side of a tile need not line up with an accumulator's."""
_LONG_RUN = 4
_T = TypeVar("_T")


class Role(NamedTuple):
    """Neighbouring warps of the block that do one job together."""

    first: int
    warps: int

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def rank(self, thread: Integer) -> Integer:
        """A thread's number among them."""
        return thread - self.first * WARP

    @property
    def is_warpgroups(self) -> bool:
        return self.first * WARP % WARPGROUP == self.threads % WARPGROUP == 0


class Digit(NamedTuple):
    """One digit of the number of a register, a lane or a warp, and how far in the tile each step of it goes.

    One that goes nowhere counts copies of the same elements.
    """

    base: int
    down: int
    across: int

    def step(self, axis: int) -> int:
        return self.across if axis else self.down


class RegisterLayout(NamedTuple):
    """An element's row and column are the sums of what all the digits say. The lowest digit comes first.

    A layout may be larger than its tile. The registers past the tile's edge are *padding*, and hold anything.
    """

    registers: tuple[Digit, ...]
    lanes: tuple[Digit, ...]
    warps: tuple[Digit, ...]

    @property
    def size(self) -> int:
        """The elements that each thread holds."""
        return math.prod(digit.base for digit in self.registers)

    @property
    def shape(self) -> tuple[int, int]:
        digits = (*self.registers, *self.lanes, *self.warps)
        return 1 + sum((d.base - 1) * d.down for d in digits), 1 + sum((d.base - 1) * d.across for d in digits)

    @property
    def offsets(self) -> dict[tuple[int, int], int]:
        """The register that holds the element so many rows and columns from a thread's first, in their order."""
        return _offsets(self.registers)

    def by_rows(self) -> RegisterLayout:
        """The same elements in each thread, in the order of a row-major array."""
        return self._replace(registers=tuple(sorted(self.registers, key=lambda digit: digit[1:])))

    def renumbered(self, values: Sequence[_T], other: RegisterLayout) -> list[_T]:
        """A thread's elements, in the order of a layout that gives it the same ones."""
        registers = self.offsets
        return [values[registers[offset]] for offset in other.offsets]

    def within_warp(self, thread: Integer) -> tuple[Integer, Integer]:
        """How far a thread's first element is from that of its warp."""
        return _position(self.lanes, thread % WARP)

    def of_warp(self, warp: Integer) -> tuple[Integer, Integer]:
        return _position(self.warps, warp)

    def of_thread(self, thread: Integer) -> tuple[Integer, Integer]:
        (top, left), (down, across) = self.of_warp(thread // WARP), self.within_warp(thread)
        return top + down, left + across

    def copies(self, thread: Integer) -> list[Integer]:
        """Numbers that are all 0 in just one of the threads that hold the same elements."""
        digits = (*_split(self.lanes, thread % WARP), *_split(self.warps, thread // WARP))
        return [value for digit, value in digits if not (digit.down or digit.across)]

    def lane_bits(self, axis: int) -> list[int]:
        """The bits of a lane's number that move it along an axis."""
        bits = [digit.step(axis) for digit in self.lanes for _ in range(digit.base.bit_length() - 1)]
        return [1 << position for position, step in enumerate(bits) if step]

    def transposed(self) -> RegisterLayout:
        """The same registers, as a layout of the transposed tile."""
        return RegisterLayout(*(tuple(Digit(base, across, down) for base, down, across in part) for part in self))

    def collapsed(self, axis: int) -> RegisterLayout:
        """The layout of one row or column, in which each thread holds what broadcasts to its elements in this one."""
        registers = tuple(digit for digit in self.registers if not digit.step(axis))
        lanes, warps = (tuple(Digit(d.base, 0, 0) if d.step(axis) else d for d in part) for part in self[1:])
        return RegisterLayout(registers, lanes, warps)

    def starts(self) -> list[tuple[int, int]]:
        """Where each thread's first element is."""
        return _places((*self.lanes, *self.warps))


def _places(digits: tuple[Digit, ...]) -> list[tuple[int, int]]:
    found = [(0, 0)]
    for base, down, across in digits:
        found = [(row + k * down, column + k * across) for k in range(base) for row, column in found]
    return found


@functools.cache
def _offsets(digits: tuple[Digit, ...]) -> dict[tuple[int, int], int]:
    return {offset: register for register, offset in enumerate(_places(digits))}


def _split(digits: tuple[Digit, ...], number: Integer) -> list[tuple[Digit, Integer]]:
    values = []
    for digit in digits[:-1]:
        values.append(number % digit.base)
        number //= digit.base
    return list(zip(digits, (*values, number), strict=True))


def _position(digits: tuple[Digit, ...], number: Integer) -> tuple[Integer, Integer]:
    row = column = number.like(0)
    for digit, value in _split(digits, number):
        row, column = row + value * digit.down, column + value * digit.across
    return row, column


@functools.cache
def fragments(rows: int, columns: int, warps: int, run: int = 2) -> RegisterLayout:
    """The layout of a tile of any shape. It is how both `mma.sync` and `wgmma` leave an accumulator, wherever one can
    have that shape, so that a tile means the same on every architecture.

    Four lanes share a row and the one 8 below it, and take `run` neighbouring columns each. As many warps as can share
    the rows evenly take 16 each, in rotation. The sets of so many warps then take a range of the columns each, and any
    that are left over hold copies. Sides that are multiples of 16 by 8, up to `WIDEST_PRODUCT`, are never padded.

    The rows are dealt out alike whatever the columns, so a single column broadcasts with no exchange. A single row is
    copied to every thread that would hold a part of it in a tall tile, unless it is too long for that.
    """
    if rows == 1 and columns > WIDEST_PRODUCT:
        return spread(columns, warps)
    tall, wide, bands = rows > 1, columns > 1, -(-rows // FRAGMENT_ROWS)
    is_padded = bands > warps and (rows % FRAGMENT_ROWS or rows > WIDEST_PRODUCT)
    row_warps = warps if is_padded or not tall else math.gcd(bands, warps)
    row_lanes = min(1 << (rows - 1).bit_length(), 8) if tall else 8
    column_lanes, sets = WARP // row_lanes, warps // row_warps
    if tall and rows <= 8 and columns >= _LONG_RUN * column_lanes * sets:
        run = natural = _LONG_RUN
    else:
        natural = 2
    pieces = -(-columns // (natural * column_lanes))
    if columns % FRAGMENT_COLUMNS == 0 and columns <= WIDEST_PRODUCT and rows > 8:
        column_warps = math.gcd(pieces, sets)
    else:
        column_warps = max(count for count in range(1, min(pieces, sets) + 1) if sets % count == 0)
    width = -(-pieces // column_warps) * natural * column_lanes
    registers = (
        Digit(run if wide else 1, 0, 1),
        Digit(2 if rows > 8 else 1, 8, 0),
        Digit(max(width // (column_lanes * run), 1), 0, column_lanes * run),
        Digit(-(-bands // row_warps), FRAGMENT_ROWS * row_warps, 0),
    )
    lanes = Digit(column_lanes, 0, run * wide), Digit(row_lanes, int(tall), 0)
    others = Digit(column_warps, 0, width), Digit(sets // column_warps, 0, 0)
    by_rows = Digit(row_warps, FRAGMENT_ROWS * tall, 0)
    return RegisterLayout(registers, lanes, (by_rows, *(digit for digit in others if digit.base > 1)))


def spread(columns: int, warps: int) -> RegisterLayout:
    """One row with no copies: the threads take a short run each, in rotation."""
    threads = warps * WARP
    run = min(1 << (-(-columns // threads) - 1).bit_length(), _LONG_RUN)
    registers = Digit(run, 0, 1), Digit(-(-columns // (run * threads)), 0, run * threads)
    return RegisterLayout(registers, (Digit(WARP, 0, run),), (Digit(warps, 0, run * WARP),))


def shrunk(rows: int, columns: int, warps: int, most: int) -> tuple[int, int]:
    """A shape that gives each thread at most so many elements, by halving the longer side."""
    while fragments(rows, columns, warps).size > max(most, 1):
        rows, columns = (-(-rows // 2), columns) if rows > columns else (rows, -(-columns // 2))
    return rows, columns
