"""Windows on views, against NumPy under the sanitizer. Whatever a view leaves out is NaN."""

import numpy as np
import pytest

import oxide as ox
from oxide import MutSlice2D, Slice2D, Slice3D, f16, tiles
from tests.support.tiles import patch, run, whole

VIEWS = {
    "ranges": lambda a, n: a[1, n : 2 * n + 9, 8:43],
    "steps": lambda a, n: a[1, n::2, 1:50:3],
    "rows apart": lambda a, n: a[0, n:39:3, 8:],
    "transposed": lambda a, n: a[1, n:33, 16:37].T,
    "inner axis": lambda a, n: a[:, n, 8:29],
    "last axis": lambda a, n: a[:, n:30, 5],
    "view of a view": lambda a, n: a[1:][1].T[8:][:20, n:35],
    "empty": lambda a, n: a[1, n:2],
}
WAYS = {"producer": ("sm_90", True), "TMA": ("sm_90", False), "cp.async": ("sm_80", False)}


@pytest.mark.parametrize(
    ("name", "way"), [*((name, "producer") for name in VIEWS), ("ranges", "TMA"), ("transposed", "cp.async")]
)
def test_a_window_stops_at_the_edges_of_its_view(name, way):
    view, (arch, producer) = VIEWS[name], WAYS[way]

    @ox.kernel(block=32)
    def slide(a: Slice3D[f16], out: MutSlice2D[f16], n: int, top: int, left: int) -> None:
        window = tiles.window(view(a, n), (top * 8, left * 8), (16, 32), step=(8, 8))
        for k, x in enumerate(tiles.pipeline(window, turns=5, stages=2, producer=producer)):
            tiles.store(out, (16 * k, 0), x.load())

    a = np.full((3, 40, 64), np.nan, f16)
    view(a, 5)[...] = whole(*view(a, 5).shape)
    for top, left in [(0, 0), (-2, -3), (1, -5), (2**59, 0)]:
        run(slide[1, 32], a, out := np.ones((80, 32), f16), 5, top, left, arch=arch)
        expected = [patch(view(a, 5), 8 * (top + k), 8 * (left + k), 16, 32) for k in range(5)]
        np.testing.assert_array_equal(out, np.vstack(expected))


def test_a_window_with_a_function_cannot_outlive_its_loop():
    @ox.kernel(block=32)
    def late(a: Slice2D[f16], out: MutSlice2D[f16], n: int) -> None:
        top = 0
        while True:
            window = tiles.window(a[2 * top :], lambda i: (16 * i, 0), (16, 16))
            if (top := top + 1) >= n:
                break
        for x in tiles.pipeline(window, turns=1):
            tiles.store(out, (0, 0), x.load())

    with pytest.raises(ox.CompileError, match="cannot outlive its loop"):
        late[1, 32](whole(32, 16), whole(16, 16), 2)
