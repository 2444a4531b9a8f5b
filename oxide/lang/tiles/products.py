"""Products on the tensor cores."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from oxide.lang.marks import kernel_only
from oxide.lang.tiles.values import SharedTile, Tile

T = TypeVar("T")

if TYPE_CHECKING:
    from oxide.lang.slices import Slice2D

    Factor: TypeAlias = SharedTile[T] | Tile[T] | Slice2D[T]


@kernel_only
def mma(
    a: Factor[T], b: Factor[T], accumulator: Tile[Any] | None = None, *, tf32: bool | Literal["truncate"] = False
) -> Tile[Any]:
    """`a @ b + accumulator`, on the tensor cores. It needs sm_80.

    A factor is a `Tile`, a `SharedTile`, or a `SharedArray` or a view of one. Both hold f16, or bf16, or 8-bit floats,
    and are summed in f32; or each holds i8 or u8, and they are summed in i32, which wraps. With `tf32=True` they may
    hold f32, which is rounded to 10 bits of fraction. `tf32="truncate"` drops the other bits, which is faster.

    A GPU sums 8-bit floats with fewer bits than f32 has. `total += mma(a, b)` keeps that loss within each product.
    """
