"""Stores by TMA, against NumPy under the sanitizer."""

from typing import TypeVar

import numpy as np
import pytest

import oxide as ox
from oxide import Const, MutSlice2D, MutSlice3D, Slice2D, bf16, block, f16, f32, i32, thread, tiles
from oxide.experimental import Barrier
from tests.support.tiles import means, patch, run, whole

T = TypeVar("T")


@ox.kernel(block=128)
def placed(a: Slice2D[f16], c: MutSlice2D[T], top: int, left: int, rows: Const[int], columns: Const[int]) -> None:
    for x in tiles.pipeline(tiles.window(a, (0, 0), (rows, columns)), turns=1, stages=1, producer=True):
        tiles.store(c, (top, left * 8), (x.load() * 3).astype(i32))


@pytest.mark.parametrize(
    ("dtype", "shape"), [(f16, (64, 160)), (bf16, (32, 64)), (np.int16, (128, 16)), (f32, (64, 80)), (i32, (16, 32))]
)
def test_a_store_leaves_out_what_is_past_any_edge(dtype, shape):
    a = whole(*shape)
    for top, left in [(0, 0), (61, 19), (-3, 1), (5, -1), (2**40, 0), (0, 2**29)]:
        memory = np.full((80, 184), 77, dtype)
        expected, c = memory.copy(), memory[2:72, 8:176]
        used = run(placed[1, 128], a, c, top, left, *shape)
        inside = patch(np.ones(shape, bool), -top, -8 * left, *c.shape)
        expected[2:72, 8:176][inside] = patch(3 * a, -top, -8 * left, *c.shape)[inside].astype(dtype)
        np.testing.assert_array_equal(memory.astype(f32), expected.astype(f32))
        assert "bulk store" in used or (top, left) != (0, 0)


VIEWS = {
    "ranges": lambda c, n: c[1, n : n + 70, 8:44],
    "inner axis": lambda c, n: c[:, n],
    "transposed": lambda c, n: c[1, n:].T,
    "steps": lambda c, n: c[1, n::2],
    "planes": lambda c, n: c[1:][n - 2],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_store_stays_in_its_view(name):
    view = VIEWS[name]

    @ox.kernel(block=128)
    def into(a: Slice2D[f16], c: MutSlice3D[f16], n: int) -> None:
        for left in range(0, 64, 32):
            for k, x in enumerate(tiles.pipeline(tiles.window(a, (0, left), (64, 32), (64, 0)), turns=2)):
                tiles.store(view(c, n), (64 * k, left), x.load())

    a, c = whole(128, 64), np.full((3, 80, 56), 77, f16)
    expected = c.copy()
    part = view(expected, 3)[:, :64]
    part[...] = a[: len(part), : part.shape[1]]
    used = run(into[1, 128], a, c, 3)
    np.testing.assert_array_equal(c, expected)
    assert ("bulk store" in used) == (name not in ("transposed", "steps"))


@ox.kernel(block=128)
def in_place(a: Slice2D[f16], c: MutSlice2D[f32], d: MutSlice2D[f32], n: int) -> None:
    for x in tiles.pipeline(tiles.window(a, (0, 0), (64, 32), (64, 0)), turns=n, producer=True):
        tiles.store(c, (0, 0), tiles.load(c, (0, 0), (64, 32)) * 2 + x.load())
        tiles.store(d, (0, 0), tiles.full((64, 32), 5.0))
        tiles.store(d, (0, 0), x.load())


def test_stores_to_one_place_keep_their_order_and_are_read_back():
    a, c, d = whole(3, 64, 32), np.ones((64, 32), f32), np.zeros((64, 32), f32)
    assert "bulk store" in run(in_place[1, 128], a.reshape(-1, 32), c, d, 3)
    np.testing.assert_array_equal(c, 8 + 4 * a[0] + 2 * a[1] + a[2])
    np.testing.assert_array_equal(d, a[2])


@pytest.mark.parametrize(("split", "by_tile"), [(False, True), (True, True), (False, False)])
def test_another_warp_reads_a_store_after_a_barrier(split, by_tile):
    @ox.kernel(block=128)
    def handed_over(a: Slice2D[f16], c: MutSlice2D[f32], d: MutSlice2D[f32]) -> None:
        barrier = Barrier()
        tile = tiles.zeros((64, 32))
        for x in tiles.pipeline(tiles.window(a, (0, 0), (64, 32)), turns=1):
            tile += x.load()
        tiles.store(c, (0, 0), tile)
        if split:
            barrier.wait(barrier.arrive())
        else:
            block.sync()
        if by_tile:
            tiles.store(d, (0, 0), tiles.load(c, (32, 0), (64, 32)))
        else:
            for k in range(32 * (thread.idx.x < 32)):
                d[k, thread.idx.x] = c[32 + k, thread.idx.x]

    a, c, d = whole(64, 32), np.zeros((64, 32), f32), np.zeros((32, 32), f32)
    used = run(handed_over[1, 128], a, c, d)
    np.testing.assert_array_equal(d, a[32:])
    assert ("bulk store" in used) == by_tile


@ox.kernel(block=128)
def overwritten(a: Slice2D[f16], c: MutSlice2D[f32]) -> None:
    tiles.store(c, (0, 0), tiles.zeros((64, 32)))
    for x in tiles.pipeline(tiles.window(a, (0, 0), (64, 32)), turns=1):
        tiles.store(c, (0, 0), x.load())


def test_a_fence_for_global_memory_parts_the_threads_own_stores_from_a_later_one_by_tma():
    a, c = whole(64, 32), np.ones((64, 32), f32)
    assert "bulk store" in run(overwritten[1, 128], a, c)
    np.testing.assert_array_equal(c, a)
    assert "fence.proxy.async;" in overwritten[1, 128].compile(a, c, arch="sm_90").ptx


def test_tma_does_not_store_where_a_tile_could_overflow_its_coordinates():
    for columns, is_sent in [(2**30, True), (2**31 - 1024, False)]:
        c = np.empty((1, columns), f32)
        assert ("bulk store" in means(overwritten[1, 128].compile(whole(64, 32), c, arch="sm_90"))) == is_sent
