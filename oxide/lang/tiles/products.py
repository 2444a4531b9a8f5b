"""Products on the tensor cores."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TypeVar

from oxide.lang.marks import kernel_only
from oxide.lang.tiles.values import SharedTile, Tile

T = TypeVar("T")


@kernel_only
def mma(
    a: SharedTile[T] | Tile[T],
    b: SharedTile[T] | Tile[T],
    accumulator: Tile[float] | None = None,
    *,
    tf32: bool = False,
) -> Tile[float]:
    """`a @ b + accumulator` in f32, on the tensor cores. It needs sm_80.

    `a` and `b` both hold f16 or both bf16. With `tf32` they may hold f32, which is rounded to 10 bits of fraction.
    """
