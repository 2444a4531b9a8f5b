"""Every raw operation is assembled to a cubin, and runs against NumPy: under the sanitizer, or on a GPU of sm_90."""

import re
from pathlib import Path
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest

import oxide as ox
from oxide import Const, MutSlice, MutSlice2D, Slice, Slice2D, f16, i32, u32
from oxide.experimental import TensorMap, raw, tiles

T = TypeVar("T")
S = TypeVar("S")
E4M3 = ml_dtypes.float8_e4m3fn
RNG = np.random.default_rng(0)


def run(launch, *arguments, arch="sm_90"):
    assert launch.compile(*arguments, arch=arch).cubin
    device = ox.Device()
    if device.name == "cpu":
        device = ox.Device("cpu", sanitize=True, arch=arch)
    elif device.arch != "sm_90":
        pytest.skip("the GPU is not sm_90")
    with device:
        launch(*arguments)


def small(shape, dtype):
    """Integers, whose products are exact in every type."""
    return RNG.integers(0 if dtype is np.uint8 else -4, 5, shape).astype(dtype)


def test_no_operation_is_left_out():
    used = set(re.findall(r"\braw\.(\w+)", Path(__file__).read_text()))
    assert set(raw.__all__) <= used


@ox.device
def word(x: Slice2D[T], row: int, column: int, size: Const[int]) -> u32:
    """The word that begins at byte `4 * column` of a row."""
    if size == 4:
        return raw.to_tf32(x[row, column])
    if size == 2:
        return raw.pack(T, x[row, 2 * column], x[row, 2 * column + 1])
    return raw.pack(T, x[row, 4 * column], x[row, 4 * column + 1], x[row, 4 * column + 2], x[row, 4 * column + 3])


@ox.kernel(block=32)
def warp_products(a: Slice2D[T], b: Slice2D[T], out: MutSlice2D[S], size: Const[int], both: Const[bool]) -> None:
    """The small form on the first 16 bytes, and then the large one on all 32."""
    row, column = ox.thread.idx.x // 4, ox.thread.idx.x % 4
    sums = ox.LocalArray(S, (2, 4))
    with ox.unsafe("each lane has its own elements"):
        left, right = (word(a, row, column, size), word(a, row + 8, column, size)), (word(b, row, column, size),)
        raw.mma(sums[1], left, right, T)
        if both:
            more = (word(a, row, column + 4, size), word(a, row + 8, column + 4, size))
            raw.mma(sums[1], left + more, (right[0], word(b, row, column + 4, size)), T)
        for k in range(4):
            out[row + 8 * (k // 2), 2 * column + k % 2] = sums[1, k]


@pytest.mark.parametrize(
    ("dtype", "arch"),
    [
        (np.float16, "sm_75"),
        *((dtype, "sm_80") for dtype in (np.float16, ml_dtypes.bfloat16, np.float32, np.int8, np.uint8)),
    ],
)
def test_mma(dtype, arch):
    size, both = np.dtype(dtype).itemsize, arch != "sm_75"
    a, b = small((16, 32 // size), dtype), small((8, 32 // size), dtype)
    out = np.zeros((16, 8), np.int32 if size == 1 else np.float32)
    run(warp_products[1, 32], a, b, out, size, both, arch=arch)
    x, y, half = a.astype(float), b.astype(float), 16 // size
    np.testing.assert_array_equal(out, x[:, :half] @ y[:, :half].T + both * x @ y.T)


def test_mma_of_8_bit_floats_is_32_deep_and_needs_sm_89():
    @ox.kernel(block=32)
    def twos(out: ox.DisjointSlice[ox.f32], deep: Const[bool]) -> None:
        sums, w = ox.LocalArray(ox.f32, 4), raw.pack(E4M3, 2, 2, 2, 2)
        with ox.unsafe("the whole warp calls it"):
            raw.mma(sums, (w, w, w, w) if deep else (w, w), (w, w) if deep else (w,), E4M3)
        out[ox.thread.index_1d()] = sums[3]

    run(twos[1, 32], out := np.zeros(32, np.float32), True, arch="sm_89")
    assert (out == 32 * 4).all()
    for deep, arch, message in [(True, "sm_86", "needs sm_89"), (False, "sm_89", "give it 4, 4 and 2$")]:
        with pytest.raises(ox.CompileError, match=message):
            twos[1, 32].compile(out, deep, arch=arch)


@ox.kernel(block=32)
def matrices(x: Slice2D[f16], words: MutSlice2D[f16], moved: MutSlice2D[f16], rounded: MutSlice[u32]) -> None:
    tile, other, lane = ox.SharedArray(f16, (32, 8)), ox.SharedArray(f16, (32, 8)), ox.thread.idx.x
    with ox.unsafe("the warp syncs between its writes and its reads"):
        for column in range(8):
            tile[lane, column] = x[lane, column]
        ox.warp.sync()
        words[lane, 0], words[lane, 1] = raw.unpack(f16, raw.ldmatrix(tile[lane], 1)[0])
        words[lane, 2], words[lane, 3] = raw.unpack(f16, raw.ldmatrix(tile[lane], 2, transposed=True)[1])
        raw.stmatrix(other[lane], raw.ldmatrix(raw.at(tile, (lane, 0)), 4), transposed=True)
        ox.warp.sync()
        for column in range(8):
            moved[lane, column] = other[lane, column]
        rounded[lane] = raw.to_tf32(1 + lane / 4096)


def test_ldmatrix_and_stmatrix():
    x = np.arange(256, dtype=np.float16).reshape(32, 8)
    words, moved, rounded = np.zeros((32, 4), np.float16), np.zeros_like(x), np.zeros(32, np.uint32)
    run(matrices[1, 32], x, words, moved, rounded)
    np.testing.assert_array_equal(words, np.hstack([x[:8].reshape(32, 2), x[8:16].T.reshape(32, 2)]))
    np.testing.assert_array_equal(moved, x.reshape(4, 8, 8).transpose(0, 2, 1).reshape(32, 8))
    np.testing.assert_array_equal(rounded.view(np.float32), 1 + (np.arange(32) + 2) // 4 / 1024)


@ox.kernel(block=32)
def ampere_copies(x: Slice2D[i32], out: MutSlice2D[i32]) -> None:
    tile, barriers, lane = ox.SharedArray(i32, (32, 12)), raw.mbarriers(2), ox.thread.idx.x
    with ox.unsafe("each lane reads its own row, once it has waited for it"):
        if lane == 0:
            raw.mbarrier_init(barriers[0], 32)
            raw.mbarrier_init(barriers[1], 32)
        ox.block.sync()
        raw.cp_async(tile[lane], x[lane % 8], 4)
        raw.cp_async_commit()
        raw.cp_async(raw.at(tile, (lane, 4)), raw.at(x, (lane - 1, 4)), 4, fill=True)
        raw.cp_async_commit()
        raw.cp_async_wait(1)
        out[lane, 12] = tile[lane, 3]
        raw.cp_async_wait()

        raw.cp_async(raw.at(tile, (lane, 8)), raw.at(x, (0, 2)), 2)
        raw.cp_async_arrive(barriers[0])
        raw.mbarrier_wait(barriers[0], 0)
        raw.cp_async(raw.at(tile, (lane, 10)), raw.at(x, (1, 1)), 1)
        raw.cp_async(raw.at(tile, (lane, 11)), raw.at(x, (1, 6)), 1, fill=True)
        raw.cp_async_arrive(barriers[1], counted=False)
        token = raw.mbarrier_arrive(barriers[1], drop=True) if lane else raw.mbarrier_arrive(barriers[1])
        raw.mbarrier_wait(barriers[1], token=token)
        for column in range(12):
            out[lane, column] = tile[lane, column]

        ox.block.sync()
        if lane == 0:
            before = raw.mbarrier_test(barriers[1], 1)
            token = raw.mbarrier_arrive(barriers[1])  # The others have dropped out.
            out[0, 13] = 10 * before + raw.mbarrier_test(barriers[1], token=token)
            raw.mbarrier_invalidate(barriers[1])


def test_cp_async_and_mbarriers_on_sm_80():
    padded = np.arange(1, 65, dtype=np.int32).reshape(8, 8)
    out = np.zeros((32, 14), np.int32)
    with ox.Device("cpu", sanitize=True, arch="sm_80") if ox.Device().name == "cpu" else ox.Device():
        run(ampere_copies[1, 32], ox.DeviceBuffer.from_host(padded)[:, :6], out, arch="sm_80")
    expected = np.zeros_like(out)
    expected[:, :4], expected[1:9, 4:6] = np.tile(padded[:, :4], (4, 1)), padded[:, 4:6]
    expected[:, 8:11], expected[:, 12], expected[0, 13] = (3, 4, 10), expected[:, 3], 1
    np.testing.assert_array_equal(out, expected)


def test_a_token_may_be_a_parameter():
    @ox.kernel(block=32)
    def wait(token: ox.u64, out: ox.MutSlice[i32]) -> None:
        barrier = raw.mbarriers()
        with ox.unsafe("it is only assembled"):
            out[0] = raw.mbarrier_test(barrier, token=token)
            raw.mbarrier_wait(barrier, token=token)

    assert wait.compile(arch="sm_80").cubin


@ox.kernel(block=64, cluster=2)
def bulk_copies(x: Slice[i32], source: TensorMap[i32], count: int, out: MutSlice2D[i32], seen: MutSlice2D[i32]) -> None:
    """Each block gathers four rows of 32: its own, two by multicast, and the other's first."""
    rows, barriers = raw.shared(i32, (4, 32), align=128), raw.mbarriers(4)
    thread, rank = ox.thread.idx.x, ox.block.idx.x
    with ox.unsafe("each copy is waited for, and the blocks leave together"):
        if thread == 0:
            for number, arrivals in enumerate((1, 1, 3, 1)):
                raw.mbarrier_init(barriers[number], arrivals)
            raw.fence_mbarrier_init()
            raw.fence_proxy_async("all")
        raw.cluster_arrive(relaxed=True)
        raw.cluster_wait()
        ox.block.sync()
        if thread < 32 and raw.elect():
            raw.mbarrier_expect(barriers[0], 4 * count)
            raw.mbarrier_arrive(barriers[0], expect=256)
            raw.bulk_load(rows[0], raw.at(x, 32 * rank), count, barriers[0])
            if rank == 0:
                raw.bulk_load(rows[1], raw.at(x, 64), 32, barriers[0], multicast=0b11)
            else:
                raw.tma_load(rows[2], source, 96, barriers[0], multicast=0b11)
            while not raw.mbarrier_try_wait(barriers[0], 0, scope="cluster"):
                pass
            raw.mbarrier_arrive(barriers[1], expect=128, block=1 - rank)
            raw.bulk_send(rows[3], rows[0], 32, barriers[1], block=1 - rank)
            raw.mbarrier_wait(barriers[1], 0, scope="cluster")
            raw.fence_proxy_async("global")
            raw.bulk_store(out[rank], rows, 128)
            raw.bulk_commit()
            raw.bulk_wait()

            raw.mbarrier_expect(barriers[2], 16, block=1 - rank)
            raw.mbarrier_arrive(barriers[2], count=2, block=1 - rank)
            raw.mbarrier_complete(barriers[2], 16, block=1 - rank)
            raw.mbarrier_arrive(barriers[2], scope="cluster")
            raw.mbarrier_wait(barriers[2], 0, scope="cluster")
            there = raw.mapa(raw.at(rows, (0, 5)), 1 - rank)
            seen[rank, 0] = ox.hardware.ptx(i32, "ld.shared::cluster.s32 %0, [%1];", there)
            seen[rank, 1] = ox.hardware.ptx(i32, "ld.shared.s32 %0, [%1];", raw.shared_address(rows[1]))
            raw.mbarrier_arrive(barriers[3], expect=16)
            early = raw.mbarrier_test(barriers[3], 0)
            raw.mbarrier_complete(barriers[3], 16)
            seen[rank, 2] = 10 * early + raw.mbarrier_test(barriers[3], 0)
        if thread < 32:
            ox.warp.sync()
            raw.named_arrive(3, 64)
        else:
            raw.named_sync(3, 64)
            if thread == 63:
                seen[rank, 3] = seen[rank, 1] + 1
        raw.cluster_arrive()
        raw.cluster_wait()


def test_bulk_copies_in_a_cluster():
    x, out, seen = np.arange(128, dtype=np.int32), np.zeros((2, 128), np.int32), np.zeros((2, 4), np.int32)
    run(bulk_copies[2, 64], x, TensorMap(x, 32), 32, out, seen)
    np.testing.assert_array_equal(out.reshape(2, 4, 32), x.reshape(4, 32)[[[0, 2, 3, 1], [1, 2, 3, 0]]])
    np.testing.assert_array_equal(seen, [[37, 64, 1, 65], [5, 64, 1, 65]])


@ox.device
def corner(rank: Const[int], outer: int, inner: int):
    return (*((), (outer,), (outer, outer), (outer, outer, outer), (outer, outer, outer, outer))[rank - 1], inner)


@ox.kernel(block=1)
def move_box(source: TensorMap[T], target: TensorMap[T], flat: MutSlice[T]) -> None:
    """From one before the start of each axis to one after it, and to `flat`."""
    box, arrived = raw.shared(T, 256), raw.mbarriers()
    with ox.unsafe("one thread waits for each copy"):
        raw.prefetch_tensor_map(source)
        raw.tma_prefetch(source, corner(len(source.shape), 0, 0))
        raw.mbarrier_init(arrived, 1)
        raw.fence_proxy_async()
        raw.mbarrier_arrive(arrived, expect=source.box_bytes)
        raw.tma_load(box, source, corner(len(source.shape), -1, -4), arrived)
        raw.mbarrier_wait(arrived, 0)
        for k in range(len(flat)):
            flat[k] = box[k]
        raw.tma_store(target, corner(len(target.box), 1, 4), box)
        raw.bulk_commit()
        raw.bulk_wait(read=True)


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_tma_fills_and_clips_at_the_edges(rank):
    shape, box = (2, 3, 4, 3, 8)[-rank:], (2, 2, 3, 3, 8)[-rank:] if rank < 5 else (2, 2, 2, 3, 8)
    x = RNG.standard_normal(shape).astype(np.float32)
    y, flat, fill = np.zeros_like(x), np.zeros(np.prod(box), np.float32), "nan" if rank == 2 else "zero"
    run(move_box[1, 1], TensorMap(x, box, fill=fill), TensorMap(y, box, l2_promotion=0), flat)
    margins = [(1, 0)] * (rank - 1) + [(4, 0)]
    loaded = np.pad(x, margins, constant_values=np.nan if fill == "nan" else 0)[tuple(map(slice, box))]
    np.testing.assert_array_equal(flat.reshape(box), loaded)
    np.testing.assert_array_equal(y, np.pad(loaded, [(before, 4) for before, _ in margins])[tuple(map(slice, shape))])


def test_tma_takes_every_so_many_rows():
    x, y, flat = np.arange(72, dtype=np.float32).reshape(9, 8), np.zeros((4, 8), np.float32), np.zeros(24, np.float32)
    run(move_box[1, 1], TensorMap(x, (3, 8), element_strides=(3, 1)), TensorMap(y, (3, 8)), flat)
    np.testing.assert_array_equal(flat.reshape(3, 8), np.pad(x[[2, 5], :4], [(1, 0), (4, 0)]))


@ox.kernel(block=1)
def unswizzle(source: TensorMap[i32], sums: TensorMap[i32], most: TensorMap[i32], out: MutSlice2D[i32]) -> None:
    tile, arrived = raw.shared(i32, source.box), raw.mbarriers()
    with ox.unsafe("one thread waits for each copy"):
        raw.mbarrier_init(arrived, 1)
        raw.fence_proxy_async()
        raw.mbarrier_arrive(arrived, expect=source.box_bytes)
        raw.tma_load(tile, source, (0, 0), arrived)
        raw.mbarrier_wait(arrived, 0)
        for row in range(source.box[0]):
            for column in range(source.box[1]):
                out[row, column] = tile[row, raw.swizzled(tile, row, column)]
        raw.tma_store(sums, (0, 0), tile, reduce="add")
        raw.tma_store(most, (0, 0), tile, reduce="max")
        raw.bulk_commit()
        raw.bulk_wait()


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_swizzles_and_reductions(swizzle):
    x = RNG.integers(-99, 99, (16, swizzle // 4), np.int32)
    sums, most, out = np.full_like(x, 7), np.full_like(x, 7), np.zeros_like(x)
    run(unswizzle[1, 1], *(TensorMap(array, x.shape, swizzle=swizzle) for array in (x, sums, most)), out)
    np.testing.assert_array_equal([out, sums, most], [x, x + 7, np.maximum(x, 7)])


@ox.kernel(block=1)
def unswizzle_planes(source: TensorMap[i32], out: MutSlice2D[i32]) -> None:
    rows, columns = source.box
    planes, arrived = raw.shared(i32, (4, rows, columns)), raw.mbarriers()
    with ox.unsafe("one thread waits for each copy"):
        raw.mbarrier_init(arrived, 1)
        raw.fence_proxy_async()
        for k in range(4):
            raw.mbarrier_arrive(arrived, expect=source.box_bytes)
            raw.tma_load(planes[k], source, (k * rows, 0), arrived)
            raw.mbarrier_wait(arrived, k)
            for row in range(rows):
                for column in range(columns):
                    out[k * rows + row, column] = planes[k, row, raw.swizzled(planes[k], row, column)]


@pytest.mark.parametrize(("swizzle", "rows"), [(32, 4), (64, 6), (128, 3)])
def test_a_plane_may_start_anywhere_in_the_swizzles_pattern(swizzle, rows):
    x = np.arange(rows * swizzle, dtype=np.int32).reshape(4 * rows, -1)
    run(unswizzle_planes[1, 1], TensorMap(x, (rows, swizzle // 4), swizzle=swizzle), out := np.zeros_like(x))
    np.testing.assert_array_equal(out, x)


@ox.device
def multiply(sums: MutSlice[S], a: raw.Descriptor, b: raw.Descriptor) -> None:
    raw.wgmma(sums, a, b, add=False)


@ox.kernel(block=128, min_blocks=1)
def group_products(a: Slice2D[T], b: Slice2D[T], out: MutSlice2D[S], size: Const[int], flip: Const[bool]) -> None:
    """The product twice: with `a` in shared memory, and with it in registers. `b` has no swizzle."""
    depth, thread = 32 // size, ox.thread.idx.x
    left, right = raw.shared(T, (64, depth)), raw.shared(T, (2, 16, depth // 2))
    flipped = raw.shared(T, (2, depth, 64 // size))
    sums, words = ox.LocalArray(S, 8), ox.LocalArray(u32, 4)
    row, column = thread // 32 * 16 + thread % 32 // 4, thread % 4
    with ox.unsafe("the matrices are written before a fence and a barrier, and each thread has its own results"):
        raw.setmaxnreg_dec(96)
        for k in range(depth):
            if thread < 64:
                left[thread, raw.swizzled(left, thread, k)] = a[thread, k]
                if flip:
                    flipped[thread // 32, k, raw.swizzled(flipped, k, thread % 32)] = a[thread, k]
            if thread < 16:
                right[k // (depth // 2), thread, k % (depth // 2)] = b[thread, k]
        raw.fence_proxy_async()
        ox.block.sync()
        raw.setmaxnreg_inc(104)
        for k in ox.unroll(range(4)):
            words[k], sums[k] = word(a, row + 8 * (k % 2), column + 4 * (k // 2), size), 99
        matrix = raw.descriptor(right, swizzle=0, leading=256, stride=128)
        raw.wgmma_fence()
        if flip:
            multiply(sums, raw.descriptor(flipped, swizzle=64, transposed=True, leading=1024), matrix)
        else:
            multiply(sums, raw.descriptor(left, swizzle=32), matrix)
        raw.wgmma(sums, words, matrix)
        raw.wgmma_commit()
        raw.wgmma_wait()
        for k in ox.unroll(range(8)):
            out[row + 8 * (k // 2 % 2), 8 * (k // 4) + 2 * column + k % 2] = sums[k]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.int8, np.uint8, E4M3])
def test_wgmma(dtype):
    size = np.dtype(dtype).itemsize
    a, b = small((64, 32 // size), dtype), small((16, 32 // size), dtype)
    out = np.zeros((64, 16), np.int32 if np.issubdtype(dtype, np.integer) else np.float32)
    run(group_products[1, 128], a, b, out, size, dtype is ml_dtypes.bfloat16)
    np.testing.assert_array_equal(out, 2 * a.astype(float) @ b.astype(float).T)


@ox.kernel(block=128)
def beside_safe_code(x: Slice2D[f16], out: MutSlice2D[ox.f32], echo: ox.DisjointSlice[f16]) -> None:
    """Raw memory, a pipeline's and a proved array lie apart, and a raw wait does not upset the prover."""
    mine, arrived, proved = raw.shared(f16, 64), raw.mbarriers(), ox.SharedArray(f16, 128)
    thread = ox.thread.idx.x
    with ox.unsafe("the row is read only after it has arrived"):
        if thread == 0:
            raw.mbarrier_init(arrived, 1)
            raw.fence_proxy_async()
            raw.mbarrier_arrive(arrived, expect=128)
            raw.bulk_load(mine, x[3], 64, arrived)
        ox.block.sync()
        while not raw.mbarrier_test(arrived, 0):
            pass
    total, whole = tiles.zeros((64, 64)), tiles.window(x, (0, 0), (64, 64), step=(0, 0))
    for left, right in tiles.pipeline(whole, whole, turns=1, stages=2):
        total = tiles.mma(left, right, total)
    tiles.store(out, (0, 0), total)
    with ox.unsafe("nothing writes it any more"):
        value = mine[thread % 64]
    proved[thread] = value
    ox.block.sync()
    echo[ox.thread.index_1d()] = proved[127 - thread]


def test_they_mix_with_tiles_and_proved_code():
    x, out, echo = small((64, 64), np.float16), np.zeros((64, 64), np.float32), np.zeros(128, np.float16)
    run(beside_safe_code[1, 128], x, out, echo)
    np.testing.assert_array_equal(out, x.astype(float) @ x.astype(float))
    np.testing.assert_array_equal(echo, np.tile(x[3], 2)[::-1])
