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
    hold f32, which is rounded to 10 bits of fraction. `tf32="truncate"` drops the other bits instead.

    A GPU sums 8-bit floats with fewer bits than f32 has. `total += mma(a, b)` keeps that loss within each product.
    """


@kernel_only
def unpack_int4(
    packed: SharedTile[int] | Tile[int],
    dtype: type[T] | TypeVar,
    /,
    *,
    signed: bool = False,
    zero: Tile[Any] | float = 0,
    scale: Tile[Any] | float = 1,
) -> Tile[T]:
    """`(n - zero) * scale` for each 4-bit integer `n` in a tile, as f16 or bf16. It needs sm_80.

    An element of 8 bits gives 2 columns and one of 32 bits gives 8, its lowest nibble first. A nibble is from 0 to 15,
    or if `signed` from -8 to 7. `zero` and `scale` broadcast, and they and both steps are rounded to `dtype`.
    """
