"""The loops of a tile kernel: pipelines over windows."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from oxide.lang.marks import kernel_only
from oxide.lang.tiles.values import Pair, SharedTile, Window

if TYPE_CHECKING:
    from oxide.lang.slices import Slice2D

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")


@kernel_only
def window(array: Slice2D[T], origin: Pair, shape: Pair, step: Pair = (0, 0)) -> Window[T]:
    """The rectangle of `shape` that starts at `origin + i * step` in iteration `i`. Outside the array it holds zeros.

    The array is a read-only parameter of f16, bf16 or f32. Each side is a multiple of 16, up to 256.
    """


@overload
def pipeline(a: Window[T], /, *, turns: int, stages: int = 3) -> Iterable[SharedTile[T]]: ...
@overload
def pipeline(
    a: Window[T], b: Window[U], /, *, turns: int, stages: int = 3
) -> Iterable[tuple[SharedTile[T], SharedTile[U]]]: ...
@overload
def pipeline(
    a: Window[T], b: Window[U], c: Window[V], /, *, turns: int, stages: int = 3
) -> Iterable[tuple[SharedTile[T], SharedTile[U], SharedTile[V]]]: ...
@overload
def pipeline(
    a: Window[T], b: Window[U], c: Window[V], d: Window[W], /, *, turns: int, stages: int = 3
) -> Iterable[tuple[SharedTile[T], SharedTile[U], SharedTile[V], SharedTile[W]]]: ...
@kernel_only
def pipeline(*windows: Any, turns: int, stages: int = 3) -> Any:
    """For a `for` loop: each window's tile in shared memory, in each of `turns` iterations. It needs sm_80.

    While the loop works on one stage, the other `stages - 1` are being filled.
    """
