"""The shared memory through which a tile changes its layout. One array of words serves all of a kernel's exchanges."""

from __future__ import annotations

from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Scalar
from oxide.tuples import NamedTuple

NAME = "tile scratch"
_MOST_WORDS = 4096
"""Not counting the gaps. It leaves an H100 room for the largest pipelines."""


class ScratchPiece(NamedTuple):
    """The part of a tile that the scratch holds at one time. Each word of an element has a plane of its own."""

    rows: int
    columns: int
    planes: int

    @property
    def pitch(self) -> int:
        """It is odd, so that neither a row nor a column falls in one bank."""
        return self.columns | 1 if self.rows > 1 else self.columns

    @property
    def words(self) -> int:
        return self.planes * self.rows * self.pitch


def piece_of(shape: tuple[int, int], element: Scalar) -> ScratchPiece:
    (rows, columns), planes = shape, -(-element.size // 4)
    while rows * columns * planes > _MOST_WORDS:
        half = 1 << (max(rows, columns) - 1).bit_length() - 1
        rows, columns = (half, columns) if rows > columns else (rows, half)
    return ScratchPiece(rows, columns, planes)


def is_scratch(array: ir.Array) -> bool:
    return array.trusted and array.name == NAME
