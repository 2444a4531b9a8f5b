"""The instructions of Ampere and Hopper, one function each, for use under `ox.unsafe`.

An operand in memory is an array or a row of one, which stands for its first element, or else `at(array, index)`.
Bounds and alignment are checked. The order of accesses is not, except by the sanitizer.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar, overload

from oxide.lang.marks import kernel_only
from oxide.lang.scalars import f32, u32, u64
from oxide.lang.slices import ElementRef, MutSlice, MutSlice2D, Slice, Slice2D, Slice3D, _Array

if TYPE_CHECKING:
    from oxide.lang.memory import Array2D, Array3D, SharedArray

__all__ = [
    "Descriptor", "at", "bulk_commit", "bulk_load", "bulk_send", "bulk_store", "bulk_wait", "cluster_arrive",
    "cluster_wait", "cp_async", "cp_async_arrive", "cp_async_commit", "cp_async_wait", "descriptor", "elect",
    "fence_mbarrier_init", "fence_proxy_async", "ldmatrix", "mapa", "mbarrier_arrive", "mbarrier_complete",
    "mbarrier_expect", "mbarrier_init", "mbarrier_invalidate", "mbarrier_test", "mbarrier_try_wait", "mbarrier_wait",
    "mbarriers", "mma", "named_arrive", "named_sync", "pack", "prefetch_tensor_map", "setmaxnreg_dec",
    "setmaxnreg_inc", "shared", "shared_address", "stmatrix", "swizzled", "tma_load", "tma_prefetch", "tma_store",
    "to_tf32", "unpack", "wgmma", "wgmma_commit", "wgmma_fence", "wgmma_wait",
]  # fmt: skip

_T = TypeVar("_T")
Memory: TypeAlias = _Array[Any] | ElementRef[Any]
Fragment: TypeAlias = tuple[u32, ...] | Slice[u32]
Coordinates: TypeAlias = int | tuple[int, ...]
Scope: TypeAlias = Literal["block", "cluster"]


class AnyTensorMap(Protocol):
    """A `TensorMap` of any element type."""

    __oxide_tensor_map__: bool


class Descriptor:
    """A matrix in shared memory, as `wgmma` takes it. `descriptor` makes one."""

    __oxide_handle__ = True


# Memory. These are allowed outside `unsafe` too, but for the two that give addresses.


@overload
def shared(dtype: type[_T] | TypeVar, shape: tuple[int, int], align: int = 1024) -> Array2D[_T]: ...
@overload
def shared(dtype: type[_T] | TypeVar, shape: tuple[int, int, int], align: int = 1024) -> Array3D[_T]: ...
@overload
def shared(dtype: type[_T] | TypeVar, shape: int | tuple[int, ...], align: int = 1024) -> SharedArray[_T]: ...
@kernel_only
def shared(dtype: Any, shape: Any, align: int = 1024) -> Any:
    """A `SharedArray` that is aligned to `align` bytes, and that the limit of 48 KB does not apply to.

    Every launch adds its size to the dynamic shared memory.
    """


@kernel_only
def mbarriers(count: int = 1) -> MutSlice2D[u64]:
    """Shared memory for some mbarriers, yet to be initialised. Index it for one; by itself it stands for the first."""


@kernel_only
def at(array: _Array[_T], index: Any, /) -> ElementRef[_T]:
    """The place of `array[index]`, as an operand. It is checked where it is used."""


@kernel_only
def swizzled(tile: Slice2D[Any] | Slice3D[Any], row: int, column: int, /) -> int:
    """The column at which a swizzled tile keeps `(row, column)`. Its rows are as wide as its swizzle.

    An array of several tiles stands for any of them if each has a multiple of eight rows. Otherwise pass one plane.
    """


@kernel_only
def shared_address(memory: Memory, /) -> u32:
    """The address of shared memory in its own state space, for inline PTX."""


@kernel_only
def mapa(memory: Memory, block: int, /) -> u32:
    """The `shared::cluster` address of the same place in the block of that rank, for inline PTX. sm_90."""


# Threads


@kernel_only
def elect() -> bool:
    """True in one lane of the warp, always the same. The whole warp calls it. sm_90."""


@kernel_only
def named_sync(barrier: int, threads: int, /) -> None:
    """`bar.sync`: wait until `threads` threads, in whole warps, have come to the barrier of this number, 1 to 15."""


@kernel_only
def named_arrive(barrier: int, threads: int, /) -> None:
    """`bar.arrive`: count towards a `named_sync` without waiting."""


@kernel_only
def cluster_arrive(*, relaxed: bool = False) -> None:
    """The first half of a cluster's barrier. Unless `relaxed`, it releases this thread's accesses. sm_90."""


@kernel_only
def cluster_wait() -> None:
    """The second half: wait until every thread of the cluster has arrived. sm_90."""


@kernel_only
def setmaxnreg_dec(registers: int, /) -> None:
    """Give up all but this many registers of each thread of the warpgroup: a multiple of 8 from 24 to 256.

    The assembler may ignore it unless the kernel declares `min_blocks=`. sm_90 alone.
    """


@kernel_only
def setmaxnreg_inc(registers: int, /) -> None:
    """Wait until each thread of the warpgroup can have this many registers, and take them. sm_90 alone.

    They come from other warpgroups of the block, so a plan that needs more than those give up is refused.
    """


@kernel_only
def fence_proxy_async(space: Literal["shared", "global", "all"] = "shared") -> None:
    """Order ordinary accesses to that memory with those of bulk copies, TMA and `wgmma`. sm_90."""


@kernel_only
def fence_mbarrier_init() -> None:
    """Release this thread's `mbarrier_init` calls to the cluster, ahead of a cluster barrier. sm_90."""


# mbarriers. A phase ends when all its arrivals have come, and all the bytes that it was told to expect.


@kernel_only
def mbarrier_init(barrier: Memory, count: int, /) -> None:
    """Begin phase 0 of a barrier, each of whose phases takes `count` arrivals. sm_80."""


@kernel_only
def mbarrier_invalidate(barrier: Memory, /) -> None:
    """End a barrier's life, so that its memory may hold something else. sm_80."""


@overload
def mbarrier_arrive(
    barrier: Memory, /, *, count: int = 1, expect: int | None = None, drop: bool = False, scope: Scope = "block"
) -> u64: ...
@overload
def mbarrier_arrive(
    barrier: Memory, /, *, block: int, count: int = 1, expect: int | None = None, drop: bool = False
) -> None: ...
@kernel_only
def mbarrier_arrive(barrier: Memory, /, **options: Any) -> Any:
    """Release this thread's accesses to `scope` and arrive. The result is a token for the phase. sm_80.

    `drop` also takes these arrivals out of later phases. On sm_90 it can arrive `count` times, or first `expect` so
    many more bytes, and it can do so at the same barrier of another `block` of the cluster.
    """


@kernel_only
def mbarrier_expect(barrier: Memory, nbytes: int, /, *, block: int | None = None) -> None:
    """Make the current phase wait for so many more bytes, without arriving. sm_90."""


@kernel_only
def mbarrier_complete(barrier: Memory, nbytes: int, /, *, block: int | None = None) -> None:
    """Count bytes as having come, as a copy does. sm_90."""


@kernel_only
def mbarrier_wait(
    barrier: Memory, parity: int | None = None, /, *, token: u64 | None = None, scope: Scope = "block"
) -> None:
    """Wait for the end of a phase, and acquire what was released to it. sm_80.

    The phase is the current one or the one before, and is named by the lowest bit of `parity` or by a token. So on a
    new barrier, parity 1 does not wait. What other blocks released needs `scope="cluster"`.
    """


@kernel_only
def mbarrier_test(
    barrier: Memory, parity: int | None = None, /, *, token: u64 | None = None, scope: Scope = "block"
) -> bool:
    """Whether `mbarrier_wait` would return at once. If so, it has the same effect. sm_80."""


@kernel_only
def mbarrier_try_wait(
    barrier: Memory, parity: int | None = None, /, *, token: u64 | None = None, scope: Scope = "block"
) -> bool:
    """`mbarrier_test`, after waiting for as long as the hardware chooses. sm_90."""


# Asynchronous copies. Counts are in elements, and a run of global memory lies along its array's last axis.


@kernel_only
def cp_async(destination: Memory, source: Memory, count: int, /, *, fill: bool = False) -> None:
    """Start copying 4, 8 or 16 bytes, aligned to their size, from global to shared memory. sm_80.

    With `fill`, what is out of the source's range reads as zero instead of faulting.
    """


@kernel_only
def cp_async_commit() -> None:
    """Make a group of this thread's `cp_async` copies since the last group. sm_80."""


@kernel_only
def cp_async_wait(pending: int = 0, /) -> None:
    """Wait for all but the newest `pending` of this thread's groups. sm_80."""


@kernel_only
def cp_async_arrive(barrier: Memory, /, *, counted: bool = True) -> None:
    """Arrive at a barrier once this thread's `cp_async` copies so far are done. sm_80.

    If `counted` is false, the arrival is not among the barrier's `count`, and only holds the current phase back.
    """


@kernel_only
def bulk_load(
    destination: Memory, source: Memory, count: int, barrier: Memory, /, *, multicast: int | None = None
) -> None:
    """Start copying from global to shared memory, counting the bytes at a barrier. sm_90.

    The size and both addresses are multiples of 16 bytes. `multicast` has a bit for each block of the cluster that gets
    the data, at the same place and with the same barrier.
    """


@kernel_only
def bulk_store(destination: Memory, source: Memory, count: int, /) -> None:
    """Start copying from shared to global memory, as part of this thread's next bulk group. sm_90."""


@kernel_only
def bulk_send(destination: Memory, source: Memory, count: int, barrier: Memory, /, *, block: int) -> None:
    """Start copying from this block's shared memory to that of another, whose barrier counts the bytes. sm_90."""


@kernel_only
def bulk_commit() -> None:
    """Make a group of this thread's `bulk_store` and `tma_store` copies since the last group. sm_90."""


@kernel_only
def bulk_wait(pending: int = 0, /, *, read: bool = False) -> None:
    """Wait for all but the newest `pending` groups: with `read`, only until they have read their sources. sm_90."""


@kernel_only
def tma_load(
    destination: Memory,
    source: AnyTensorMap,
    corner: Coordinates,
    barrier: Memory,
    /,
    *,
    multicast: int | None = None,
) -> None:
    """Start copying the box that begins at `corner` to shared memory, counting `source.box_bytes` at a barrier. sm_90.

    The box may hang over any edge, where it is filled. Along the last axis it begins at a multiple of 16 bytes.
    The destination is aligned to 128 bytes. `multicast` is as for `bulk_load`.
    """


@kernel_only
def tma_store(
    destination: AnyTensorMap,
    corner: Coordinates,
    source: Memory,
    /,
    *,
    reduce: Literal["add", "min", "max"] | None = None,
) -> None:
    """Start copying a box from shared memory, as part of this thread's next bulk group. sm_90.

    What hangs over the far edges is dropped, and `corner` is not negative. `reduce` combines each element atomically
    with the one that is there.
    """


@kernel_only
def tma_prefetch(source: AnyTensorMap, corner: Coordinates, /) -> None:
    """Start bringing a box into the L2 cache. sm_90."""


@kernel_only
def prefetch_tensor_map(source: AnyTensorMap, /) -> None:
    """Start fetching the map itself, ahead of its first copy. sm_90."""


# Matrices. A fragment is a lane's share of a matrix, in words, as the PTX manual lays it out.


@kernel_only
def pack(dtype: type | TypeVar, /, *values: float) -> u32:
    """One word of two `f16` or `bf16` or of four bytes, converted from `values`, with the first in its lowest bits."""


@kernel_only
def unpack(dtype: type[_T] | TypeVar, word: u32, /) -> tuple[_T, ...]:
    """The values in a word: the inverse of `pack`."""


@kernel_only
def to_tf32(value: f32, /) -> u32:
    """The word of the nearest TF32 number. Given the bits of an `f32`, the hardware truncates instead. sm_80."""


@kernel_only
def ldmatrix(row: Memory, count: int, /, *, transposed: bool = False) -> tuple[u32, ...]:
    """Load 1, 2 or 4 matrices of 8 rows of 16 bytes from shared memory, as a word of each. The whole warp calls it.

    Lane `8 * m + r` names row `r` of matrix `m`. Lane `4 * r + c` gets word `c` of row `r`.
    """


@kernel_only
def stmatrix(row: Memory, words: Fragment, /, *, transposed: bool = False) -> None:
    """The inverse of `ldmatrix`. sm_90."""


@kernel_only
def mma(accumulator: MutSlice[Any], a: Fragment, b: Fragment, dtype: type | TypeVar, /) -> None:
    """`mma.sync`: add the product of a 16 x K and a K x 8 matrix to 4 elements of a `LocalArray`. sm_80.

    `a` and `b` have 4 and 2 words, for a K of 32 bytes, or 2 and 1, for 16 bytes. `dtype` is `f16`, `bf16` or `f32`
    (which means TF32) with an accumulator of `f32`, or `i8` or `u8` with one of `i32`. The whole warp calls it. The
    smaller `f16` form runs on sm_75 too. 8-bit floats, with `f32`, have only the larger form and need sm_89.
    """


@kernel_only
def descriptor(
    start: Memory, /, *, swizzle: int, transposed: bool = False, leading: int | None = None, stride: int | None = None
) -> Descriptor:
    """A matrix in shared memory for `wgmma`. K runs along its rows, or down its columns if it is `transposed`.

    `stride` and `leading` are the manual's two byte offsets. With a swizzle they suit a tile as TMA writes it, whose
    rows are as wide as the swizzle, and only a transposed matrix that is wider needs `leading`: the distance from one
    such tile to the next. With `swizzle=0` both must be given.
    """


@kernel_only
def wgmma(accumulator: MutSlice[Any], a: Descriptor | Slice[u32], b: Descriptor, /, *, add: bool = True) -> None:
    """Start adding the product of a 64 x K and a K x N matrix to `N // 2` elements of a `LocalArray`. sm_90 alone.

    K is 32 bytes, and the types are as for `mma`. `a` may be 4 words of a `LocalArray`. Unless `add`, the product
    replaces the accumulator. The whole warpgroup, 128 threads, calls this and the next three.
    """


@kernel_only
def wgmma_fence() -> None:
    """Goes before the first `wgmma`, and between any other use of its registers and the next. sm_90 alone."""


@kernel_only
def wgmma_commit() -> None:
    """Make a group of the `wgmma` operations since the last group. sm_90 alone."""


@kernel_only
def wgmma_wait(pending: int = 0, /) -> None:
    """Wait for all but the newest `pending` groups, which until then use their registers and matrices. sm_90 alone."""
