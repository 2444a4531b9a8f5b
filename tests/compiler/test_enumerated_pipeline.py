"""`enumerate` does not change how a pipeline is filled."""

import numpy as np

import oxide as ox
from oxide import MutSlice2D, Slice2D, f16, f32, tiles


@ox.kernel(block=128, grid=1)
def weighted_sum(x: Slice2D[f16], out: MutSlice2D[f32], count: int) -> None:
    total = tiles.zeros((64, 16))
    down = tiles.window(x, (0, 0), (64, 16), step=(64, 0))
    for number, tile in enumerate(tiles.pipeline(down, turns=count, producer=True), 1):
        total += tile.load().astype(f32) * f32(number)
    tiles.store(out, (0, 0), total)


def test_it_keeps_its_producer_warp():
    x, out = np.ones((5 * 64, 16), f16), np.empty((64, 16), f32)
    for count, expected in (5, 15), (-2, 0):
        with ox.Device("cpu", arch="sm_90", sanitize=True), ox.profile() as found:
            weighted_sum(x, out, count)
        assert (out == expected).all() and ".maxntid 160" in found.kernels[0].compiled.ptx
