"""Scans over a cluster go through its blocks in the order of their ranks."""

import math

import numpy as np
import pytest

import oxide as ox
from oxide import MutSlice3D, Slice2D, block, cluster, f32, grid, i32, i64, thread


@ox.device
def compose(first: tuple[i32, i32], second: tuple[i32, i32]) -> tuple[i32, i32]:
    """Of two maps `a * x + b`, which is not commutative."""
    return first[0] * second[0], first[1] * second[0] + second[1]


@pytest.mark.parametrize(
    ("blocks", "together", "threads"),
    [((4,), (2,), (32,)), ((8,), (8,), (5,)), ((3,), (3,), (70,)), ((4, 2), (2, 2), (8, 5)), ((2,), (1,), (1,))],
)
def test_they_agree_with_a_loop(blocks, together, threads):
    @ox.kernel(block=threads, cluster=together)
    def scans(x: Slice2D[i32], out: MutSlice3D[i64]) -> None:
        group = cluster.idx.x + grid.dim.x // cluster.dim.x * cluster.idx.y
        rank = (cluster.block_rank() * block.dim.y + thread.idx.y) * block.dim.x + thread.idx.x
        value = x[group, rank]
        results = (
            int(cluster.inclusive_scan(value)),
            int(cluster.exclusive_scan(f32(value))),
            int(cluster.inclusive_scan(value, max)),
            int(cluster.exclusive_scan(value, min, i32(50))),
            int(cluster.sum(value)),
            int(cluster.inclusive_scan((value | 1, value), compose)[1]),
            int(cluster.exclusive_scan((value | 1, value), compose, (i32(1), i32(7)))[1]),
            cluster.exclusive_scan(value > 0),
        )
        for k, result in enumerate(results):
            ox.atomic.store(out, (k, group, rank), result)

    shape = math.prod(blocks) // math.prod(together), math.prod(together + threads)
    x, out = np.random.default_rng(0).integers(-99, 100, shape, i32), np.zeros((8, *shape), i64)
    with ox.Device("cpu", sanitize=True):
        scans[blocks, threads](x, out)

    def composed(start):
        rows = [np.full(len(x), start, i32)]
        for column in x.T:
            rows.append(rows[-1] * (column | 1) + column)
        return np.stack(rows, 1)

    least = np.minimum.accumulate(np.pad(x, ((0, 0), (1, 0)), constant_values=50), 1)[:, :-1]
    sums, total = x.cumsum(1), np.broadcast_to(x.sum(1, keepdims=True), shape)
    expected = [sums, sums - x, np.maximum.accumulate(x, 1), least, total, composed(0)[:, 1:], composed(7)[:, :-1]]
    np.testing.assert_array_equal(out, [*expected, (x > 0).cumsum(1) - (x > 0)])


def test_every_block_must_reach_one():
    @ox.kernel(block=32, cluster=2)
    def first_alone(out: ox.DisjointSlice[i32]) -> None:
        if cluster.block_rank() == 0:
            out[thread.index_1d()] = cluster.inclusive_scan(i32(1))

    with pytest.raises(ox.CompileError, match="oxide-barrier"):
        first_alone[2, 32](np.zeros(64, i32))
