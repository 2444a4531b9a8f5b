"""The loops of a tile kernel: pipelines over windows, and schedules over a result."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from oxide.lang.marks import kernel_only
from oxide.lang.tiles.values import Pair, SharedTile, Window

if TYPE_CHECKING:
    from oxide.lang.slices import Slice, Slice2D

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
W = TypeVar("W")


@kernel_only
def window(
    array: Slice2D[T] | Callable[[int], Slice2D[T]],
    origin: Pair | Callable[[int], Pair],
    shape: Pair,
    step: Pair = (0, 0),
) -> Window[T]:
    """The rectangle of `shape` that starts at `origin + i * step` in iteration `i`. Outside the array it holds zeros.

    The array is a read-only parameter, or a view of one, whose edge is then the one that counts. Each side is a
    multiple of 16, up to 256. Either `array` or `origin` may be a function of `i`, such as one that looks up a page. It
    is called ahead of its iteration, so it may read only what the kernel does not write.
    """


@overload
def pipeline(
    a: Window[T], /, *, turns: int, stages: int = 3, producer: bool | None = None
) -> Iterable[SharedTile[T]]: ...
@overload
def pipeline(
    a: Window[T], b: Window[U], /, *, turns: int, stages: int = 3, producer: bool | None = None
) -> Iterable[tuple[SharedTile[T], SharedTile[U]]]: ...
@overload
def pipeline(
    a: Window[T], b: Window[U], c: Window[V], /, *, turns: int, stages: int = 3, producer: bool | None = None
) -> Iterable[tuple[SharedTile[T], SharedTile[U], SharedTile[V]]]: ...
@overload
def pipeline(
    a: Window[T],
    b: Window[U],
    c: Window[V],
    d: Window[W],
    /,
    *,
    turns: int,
    stages: int = 3,
    producer: bool | None = None,
) -> Iterable[tuple[SharedTile[T], SharedTile[U], SharedTile[V], SharedTile[W]]]: ...
@kernel_only
def pipeline(*windows: Any, turns: int, stages: int = 3, producer: bool | None = None) -> Any:
    """For a `for` loop: each window's tile in shared memory, in each of `turns` iterations. It needs sm_80.

    While the loop works on one stage, the other `stages - 1` are being filled. `producer` asks for, or rules out,
    a warp that does nothing else, where the GPU and the kernel allow one. It changes only the speed.
    """


@overload
def schedule(extents: Pair, shape: Pair, *, group: int = 8) -> Iterable[Pair]: ...
@overload
def schedule(
    extents: tuple[int, int, int] | tuple[Slice[Any], int], shape: Pair, *, group: int = 8
) -> Iterable[tuple[int, int, int]]: ...
@kernel_only
def schedule(extents: Any, shape: Pair, *, group: int = 8) -> Any:
    """For a `for` loop: the origin of each tile that this block takes, of all those of `shape` that cover a result.

    `(rows, columns)` gives `top, left`, and `(planes, rows, columns)` gives `plane, top, left`. With an `ox.Offsets`,
    `(offsets, columns)` gives `segment, top, left`, where `top` counts from the segment's start. The blocks along the
    grid's x share the tiles, however many they are, and go down `group` rows of tiles before they go across. The blocks
    of a cluster take neighbouring rows together, so the last may get a tile that lies wholly past the edge.
    """
