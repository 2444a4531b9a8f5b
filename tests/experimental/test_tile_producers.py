"""Pipelines with a producer warp and without one, and products in flight, against NumPy under the sanitizer."""

import functools

import numpy as np
import pytest

import oxide as ox
from oxide import Const, MutSlice, MutSlice2D, Slice, Slice2D, Slice3D, block, f16, f32, i32, thread, tiles
from oxide.runtime import context
from tests.support.tiles import run, whole

WAYS = pytest.mark.parametrize(("arch", "producer"), [("sm_90", True), ("sm_90", False), ("sm_80", True)])


def product(a, b):
    return a.astype(f32) @ b.astype(f32).T


@functools.cache
def gemm_in(cluster, threads):
    @ox.kernel(block=threads, cluster=cluster)
    def gemm(a: Slice2D[f16], b: Slice2D[f16], c: MutSlice2D[f32], depth: int, producer: Const[bool]) -> None:
        for top, left in tiles.schedule(c.shape, (threads // 2, 32), group=4):
            rows = tiles.window(a, (top, 0), (threads // 2, 16), step=(0, 16))
            columns = tiles.window(b, (left, 0), (32, 16), step=(0, 16))
            total = tiles.zeros((threads // 2, 32))
            for x, y in tiles.pipeline(rows, columns, turns=depth, stages=2, producer=producer):
                total = tiles.mma(x, y.transpose(), total)
            tiles.store(c, (top, left), total)

    return gemm


@pytest.mark.parametrize(
    ("cluster", "threads", "arch", "producer"),
    [(None, 128, "sm_80", True), (2, 128, "sm_90", False), (2, 256, "sm_90", True), (4, 128, "sm_90", True)],
)
def test_a_persistent_product_at_any_depth_and_with_idle_blocks(cluster, threads, arch, producer):
    gemm, a, b = gemm_in(cluster, threads), whole(threads * 3 // 2 - 7, 80), whole(72, 80)
    for clusters, depth in [(1, 5), (2, 0), (2, 1), (11, 2), (2, -3)]:
        c = np.full((len(a), len(b)), np.nan, f32)
        used = run(gemm[clusters * (cluster or 1), threads], a, b, c, depth, producer, arch=arch)
        np.testing.assert_array_equal(c, product(a[:, : 16 * max(depth, 0)], b[:, : 16 * max(depth, 0)]))
        assert ({"producer", "multicast"} <= used) == (producer and arch == "sm_90") or depth <= 0


@ox.kernel(block=128, cluster=(2, 2))
def square_cluster(a: Slice2D[f16], b: Slice2D[f16], c: MutSlice2D[f32], stop: int) -> None:
    top, left = block.idx.x * 64, block.idx.y * 32
    total = tiles.zeros((64, 32))
    own, common = tiles.window(a, (top, 0), (64, 16), (0, 16)), tiles.window(b, (0, 0), (32, 16), (0, 16))
    for x, y in tiles.pipeline(own, common, turns=3, stages=2, producer=True):
        total = tiles.mma(x, y.transpose(), total)
    tiles.store(c, (top, left), total)
    if block.idx.x + block.idx.y >= stop:
        return
    for x, y in tiles.pipeline(own, common, turns=block.idx.y + 1, stages=2, producer=True):
        total = tiles.mma(x, y.transpose(), total)
    tiles.store(c, (top, left), total)


def test_blocks_of_a_square_cluster_share_one_pipeline_and_return_before_another():
    a, b, c = whole(256, 48), whole(32, 48), np.zeros((256, 64), f32)
    assert {"producer", "multicast"} <= run(square_cluster[(4, 2), 128], a, b, c, 2)
    for x, y in np.ndindex(4, 2):
        rows, depth = a[64 * x : 64 * x + 64], 16 * (y + 1) * (x + y < 2)
        expected = product(rows, b) + product(rows[:, :depth], b[:, :depth])
        np.testing.assert_array_equal(c[64 * x : 64 * x + 64, 32 * y : 32 * y + 32], expected)


@ox.kernel(block=128)
def skipping(a: Slice2D[f16], b: Slice2D[f16], c: MutSlice2D[f32], last: Const[int], producer: Const[bool]) -> None:
    for top, left in tiles.schedule(c.shape, (64, 32)):
        if top == 64:
            continue
        if top == 192:
            break
        rows, columns = tiles.window(a, (top, 0), (64, 16), (0, 16)), tiles.window(b, (left, 0), (32, 16), (0, 16))
        total = tiles.zeros((64, 32))
        for k, (x, y) in enumerate(tiles.pipeline(rows, columns, turns=a.shape[1] // 16, producer=producer)):
            if k == 1:
                continue
            total = tiles.mma(x, y.transpose(), total)
            if last and k == last:
                break
        tiles.store(c, (top, left), total)


@pytest.mark.parametrize(("last", "producer"), [(0, True), (2, True), (0, False)])
def test_continue_and_break_in_a_schedule_and_in_its_pipeline(last, producer):
    a, b, c = whole(320, 80), whole(32, 80), np.zeros((320, 32), f32)
    used = run(skipping[1, 128], a, b, c, last, producer)
    a[:, 16:32] = a[64:128] = a[192:] = a[:, 16 * (last or 4) + 16 :] = 0
    np.testing.assert_array_equal(c, product(a, b))
    assert ("producer" in used) == (producer and not last)


@ox.kernel(block=128)
def beside(a: Slice2D[f16], out: MutSlice2D[f32], sums: MutSlice2D[f32], n: int, producer: Const[bool]) -> None:
    notes, t = ox.SharedArray(i32, 128), thread.idx.x
    total, count = tiles.zeros((1, 16)), 0
    for k, x in enumerate(tiles.pipeline(tiles.window(a, (0, 0), (64, 16), (64, 0)), turns=n, producer=producer)):
        total += x.load().astype(f32).column_sum()
        notes[t] = t * k
        count += block.sync_count(t < k) + block.sync_and(t < 128) + block.sync_or(t > 127)
        count += notes[127 - t] + block.sum(t) + block.dim.x
        block.sync()
    tiles.store(out, (0, 0), total)
    sums[0, t] = count


@WAYS
def test_barriers_reductions_and_shared_arrays_count_only_the_kernels_own_threads(arch, producer):
    a, out, sums = whole(250, 16), np.zeros((1, 16), f32), np.zeros((1, 128), f32)
    used = run(beside[1, 128], a, out, sums, 4, producer, arch=arch)
    np.testing.assert_array_equal(out[0], a.astype(f32).sum(0))
    np.testing.assert_array_equal(sums[0], 6 + 4 * (1 + 127 * 64 + 128) + 6 * (127 - np.arange(128)))
    assert ("producer" in used) == (producer and arch == "sm_90")


@ox.kernel(block=128)
def products(a: Slice2D[f16], b: Slice2D[f16], out: MutSlice2D[f32], n: int, producer: Const[bool]) -> None:
    rows, columns = tiles.window(a, (0, 0), (64, 16), (0, 16)), tiles.window(b, (0, 0), (16, 16), (0, 16))
    twice, other = tiles.zeros((64, 16)), tiles.full((64, 16), 1.0)
    for x, y in tiles.pipeline(rows, columns, turns=n, stages=2, producer=producer):
        twice = tiles.mma(x, y.transpose(), twice)
        other = tiles.mma(x, y, other)
        twice = tiles.mma(x, y.transpose(), twice)
    chained, chosen = tiles.zeros((64, 16)), tiles.zeros((64, 16))
    for k, y in enumerate(tiles.pipeline(columns, turns=n, stages=1, producer=producer)):
        for x in tiles.pipeline(rows, turns=2, producer=producer):
            fresh = tiles.mma(x, y.transpose())
            reused = tiles.mma(x, y, fresh)
            if k % 2:
                chosen += fresh
            chained = tiles.mma(reused.astype(f16), y, chained)
            chained = tiles.mma(x, tiles.full((16, 16), f16(1)), chained)
    tiles.store(out, (0, 0), twice)
    tiles.store(out, (0, 16), other)
    tiles.store(out, (0, 32), chained)
    tiles.store(out, (0, 48), chosen)


@WAYS
def test_products_in_flight_in_consecutive_and_nested_pipelines(arch, producer):
    a, b = whole(64, 48), whole(16, 48)
    for n in (0, 1, 3):
        out = np.zeros((64, 64), f32)
        used = run(products[1, 128], a, b, out, n, producer, arch=arch)
        xs, ys = np.hsplit(a.astype(f32), 3), np.hsplit(b.astype(f32), 3)[:n]
        terms = [
            [2 * x @ y.T for x, y in zip(xs, ys, strict=False)],
            [1, *(x @ y for x, y in zip(xs, ys, strict=False))],
            [(x @ y.T + x @ y) @ y + x.sum(1, keepdims=True) for y in ys for x in xs[:2]],
            [x @ y.T for y in ys[1::2] for x in xs[:2]],
        ]
        np.testing.assert_array_equal(out, np.hstack([sum(part, np.zeros((64, 16))) for part in terms]))
    assert ("producer" in used) == (producer and arch == "sm_90")


@ox.kernel(block=128, cluster=2)
def faulting(a: Slice3D[f16], planes: Slice[i32], c: MutSlice2D[f32], n: int, bad: int, producer: Const[bool]) -> None:
    top, total = block.idx.x * 64, tiles.zeros((64, 16))
    rows = tiles.window(a[planes[block.idx.x]], (0, 0), (64, 16), (0, 16))
    assert block.idx.x * 128 + thread.idx.x != bad
    for x, y in tiles.pipeline(rows, tiles.window(a[0], (0, 0), (16, 16), (0, 16)), turns=n, producer=producer):
        total = tiles.mma(x, y.transpose(), total)
    tiles.store(c, (top, 0), total)


@pytest.mark.parametrize("producer", [True, False])
def test_a_fault_hangs_no_block_and_its_threads_write_nothing(producer):
    a = whole(2, 64, 80)
    for planes, bad, error in [([1, 2], -1, IndexError), ([-5, 1], -1, IndexError), ([1, 1], 133, AssertionError)]:
        c = np.full((128, 16), np.nan, f32)
        with pytest.raises(error):
            run(faulting[2, 128], a, np.array(planes, i32), c, 5, bad, producer)
        assert (np.isnan(c) | (c == np.tile(product(a[1], a[0, :16]), (2, 1)))).all()
        assert np.isnan(c[65, 2:4] if bad > 0 else c[64:] if planes[0] == 1 else c[:64]).all()
    used = run(faulting[2, 128], a, np.array([1, 1], i32), c, 5, -1, producer)
    np.testing.assert_array_equal(c, np.tile(product(a[1], a[0, :16]), (2, 1)))
    assert ("producer" in used) == producer


@ox.kernel(block=128)
def grouped(starts: ox.Offsets[i32], x: Slice2D[f16], w: Slice3D[f16], out: MutSlice2D[f16]) -> None:
    for group, top, left in tiles.schedule((starts, out.shape[1]), (64, 32)):
        first, last = starts[group], starts[group + 1]
        rows = tiles.window(x[first:last], (top, 0), (64, 16), (0, 16))
        columns = tiles.window(w[group], (left, 0), (32, 16), (0, 16))
        total = tiles.zeros((64, 32))
        for a, b in tiles.pipeline(rows, columns, turns=-(-x.shape[1] // 16), producer=True):
            total = tiles.mma(a, b.transpose(), total)
        tiles.store(out[first:last], (top, left), total)


def test_a_grouped_product_keeps_its_producer_and_stores_only_in_its_segments():
    starts, x, w = np.array([3, 3, 140, 141, 141, 205], i32), whole(210, 40), whole(5, 40, 40)
    out = np.full((210, 40), 99, f16)
    expected = out.copy()
    for group, rows in enumerate(map(slice, starts, starts[1:])):
        expected[rows] = product(x[rows], w[group])
    used = run(grouped[3, 128], starts, x, w, out)
    np.testing.assert_array_equal(out, expected)
    assert {"producer", "bulk store"} <= used


@ox.kernel(block=128)
def paged(cache: Slice3D[f16], pages: Slice[i32], out: MutSlice2D[f32], length: int, capped: Const[bool]) -> None:
    keys = tiles.window(lambda i: cache[pages[i], : max(min(length - 16 * i, 16), 0)], (0, 0), (16, 32))
    total, count = tiles.zeros((16, 32)), -(-length // 16)
    for k, x in enumerate(tiles.pipeline(keys, turns=min(count, len(pages)) if capped else count, producer=True)):
        total += x.load().astype(f32) * (k + 1)
    tiles.store(out, (0, 0), total)


@pytest.mark.parametrize(("arch", "capped"), [("sm_90", True), ("sm_90", False), ("sm_80", False)])
def test_pages_are_looked_up_and_a_bad_one_is_a_fault(arch, capped):
    cache, pages, out = whole(6, 16, 32), np.array([4, 0, 5, 2], i32), np.zeros((16, 32), f32)
    cache[2, 5:] = cache[1] = np.nan
    used = run(paged[1, 128], cache, pages, out, 53, capped, arch=arch)
    np.testing.assert_array_equal(out, np.tensordot([1, 2, 3, 4], np.nan_to_num(cache[pages]), 1))
    assert ("producer" in used) == capped
    for wrong, length in [([6, 0, 1, 2], 53), ([4, 0, 5, -7], 2**62), *[(pages, 65), (pages, 2**62)] * (not capped)]:
        with pytest.raises(IndexError):
            run(paged[1, 128], cache, np.array(wrong, i32), out := np.zeros_like(out), length, capped, arch=arch)
        assert not out.any()


@pytest.mark.parametrize("seed", range(4))
def test_under_shuffled_schedules(seed, monkeypatch):
    """A device takes its seed when it is first opened."""
    monkeypatch.setattr(context, "_open", {})
    monkeypatch.setenv("OXIDE_SANITIZE_SEED", str(seed))
    a, b = whole(185, 80), whole(72, 80)
    for cluster, producer in [(2, False), (4, True)]:
        run(gemm_in(cluster, 128)[cluster, 128], a, b, c := np.zeros((185, 72), f32), 5, producer)
        np.testing.assert_array_equal(c, product(a, b))


@ox.kernel(block=32, cluster=2)
def waiting(a: Slice2D[f16], out: MutSlice2D[f16], flag: MutSlice[i32]) -> None:
    if block.idx.x == 1 and thread.idx.x == 0:
        while not ox.atomic.load(flag, 0):
            pass
    block.sync()
    for x in tiles.pipeline(tiles.window(a, (0, 0), (16, 16), (16, 0)), turns=4, stages=2, producer=True):
        tiles.store(out, (16 * block.idx.x, 0), x.load())
    ox.atomic.store(flag, 0, 1)


def test_a_block_may_wait_for_its_neighbours_pipeline():
    a, out = whole(64, 16), whole(32, 16)
    assert "producer" in run(waiting[2, 32], a, out, np.zeros(1, i32))
    np.testing.assert_array_equal(out, np.tile(a[48:], (2, 1)))


@ox.kernel(block=256)
def chosen_plane(a: Slice3D[f16], which: Slice[i32], out: MutSlice2D[f16]) -> None:
    for top, left in tiles.schedule(out.shape, (128, 16)):
        for x in tiles.pipeline(tiles.window(a[which[0]], (top, left), (128, 16)), turns=1, producer=True):
            tiles.store(out, (top, left), x.load())


def test_a_schedule_keeps_its_producer_beside_a_check_that_may_fail():
    a, out = whole(2, 300, 40), np.zeros((300, 40), f16)
    with pytest.raises(IndexError):
        run(chosen_plane[2, 256], a + 9, np.array([2], i32), out)
    assert not out.any()
    assert "producer" in run(chosen_plane[2, 256], a, np.array([1], i32), out)
    np.testing.assert_array_equal(out, a[1])
