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


class RegisterLayout(NamedTuple):
    """An element's row and column are the sums of what all the digits say. The lowest digit comes first."""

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

    def along_rows(self) -> list[int]:
        """The bits of a lane's number in which those that share a row differ."""
        bits = [digit.across for digit in self.lanes for _ in range(digit.base.bit_length() - 1)]
        return [1 << position for position, across in enumerate(bits) if across]


@functools.cache
def _offsets(digits: tuple[Digit, ...]) -> dict[tuple[int, int], int]:
    found = [(0, 0)]
    for base, down, across in digits:
        found = [(row + k * down, column + k * across) for k in range(base) for row, column in found]
    return {offset: register for register, offset in enumerate(found)}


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


def fragments(rows: int, columns: int, warps: int, run: int = 2) -> RegisterLayout:
    """How both `mma.sync` and `wgmma` leave an accumulator, so that a tile means the same on every architecture.

    The warps take 16 rows each, in rotation. Four lanes share a row and the one 8 below it, and take `run` neighbouring
    columns each. A single row or column is copied to every thread that would hold a part of a longer side.
    """
    tall, wide, band = rows > 1, columns > 1, FRAGMENT_ROWS * warps
    registers = (
        Digit(run if wide else 1, 0, 1),
        Digit(2 if tall else 1, 8, 0),
        Digit(max(columns // (4 * run), 1), 0, 4 * run),
        Digit(max(rows // band, 1), band, 0),
    )
    lanes = Digit(4, 0, run * wide), Digit(8, int(tall), 0)
    return RegisterLayout(registers, lanes, (Digit(warps, FRAGMENT_ROWS * tall, 0),))
