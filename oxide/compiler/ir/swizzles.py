"""At which bytes of shared memory the elements of a tile lie."""

from __future__ import annotations

import math

from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.layouts import CHUNK
from oxide.tuples import NamedTuple


def permutation(line: Integer, swizzle: int) -> Integer:
    """What a swizzle of so many bytes xors the number of each chunk of a line with: bits 7 to 9 of its address."""
    return line // (128 // swizzle) & swizzle // CHUNK - 1


class SharedLayout(NamedTuple):
    """Lines of elements, cut into panels that are as wide as the swizzle.

    Within a panel the chunks of each line are permuted as TMA permutes them, so that those of eight lines fall in
    different banks.
    """

    lines: int
    length: int
    element_size: int
    by_columns: bool = False
    """Its lines are the tile's columns."""

    @property
    def swizzle(self) -> int:
        """In bytes."""
        return math.gcd(128, self.length * self.element_size)

    @property
    def width(self) -> int:
        """Of a panel, in elements."""
        return self.swizzle // self.element_size

    def offset(self, line: Integer, place: Integer, fine_line: Integer, fine_place: Integer, unit: int) -> Integer:
        """Where element `place + fine_place` of line `line + fine_line` lies, if each takes `unit`.

        `line` is a multiple of 8, `fine_place` is within the first panel, and the places have no bit in common. When
        the fine parts are the lane's and the rest are constants, each access costs at most one instruction more.
        """
        pitch, chunk = self.width * unit, CHUNK // self.element_size * unit
        fine, coarse = fine_place * unit, place % self.width * unit
        own = fine_line * pitch + (fine & -chunk ^ permutation(fine_line, self.swizzle) * chunk)
        # What is within a chunk is added, so that its elements are constant offsets from one address.
        within = (fine & chunk - 1) + (coarse & chunk - 1)
        return (place // self.width * self.lines + line) * pitch + (own ^ coarse & -chunk) + within
