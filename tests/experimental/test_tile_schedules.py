"""`tiles.schedule` gives each tile once, and the prover knows just that."""

import itertools

import numpy as np
import pytest

import oxide as ox
from oxide import MutSlice2D, MutSlice3D, atomic, block, f32, i32, thread, tiles
from tests.support import checker

pytestmark = pytest.mark.filterwarnings("error::oxide.ProofWarning")


def counters(cluster):
    @ox.kernel(block=32, cluster=cluster)
    def over_planes(visits: MutSlice3D[i32], planes: int, rows: int, columns: int, group: int) -> None:
        for plane, top, left in tiles.schedule((planes, rows, columns), (3, 5), group=group):
            if thread.idx.x == 0:
                atomic.add(visits, (plane, top, left), 1)

    @ox.kernel(block=32, cluster=cluster)
    def over_segments(visits: MutSlice3D[i32], starts: ox.Offsets[i32], columns: int, group: int) -> None:
        for segment, top, left in tiles.schedule((starts, columns), (3, 5), group=group):
            if thread.idx.x == 0:
                atomic.add(visits, (segment, top, left), 1)

    return over_planes, over_segments


def expected(heights, columns, cluster):
    visits = np.zeros((6, 48, 24), i32)
    for plane, rows in enumerate(heights):
        visits[plane, : max(rows + -rows % (3 * cluster), 0) : 3, : max(columns, 0) : 5] = 1
    return visits


@pytest.mark.parametrize("cluster", [1, 2, 4])
def test_each_tile_is_visited_once(cluster):
    over_planes, over_segments = counters(cluster if cluster > 1 else None)
    for clusters, group, columns in itertools.product((1, 3, 40), (-1, 3, 8), (-7, 0, 5, 23)):
        for planes, rows in [(1, 34), (3, 1), (2, 12), (0, 9), (-1, -9), (2, 0)]:
            over_planes[clusters * cluster, 32](visits := expected((), 0, 1), planes, rows, columns, group)
            np.testing.assert_array_equal(visits, expected([rows] * planes, columns, cluster))
        for starts in [[0], [4, 4], [2, 2, 36, 37, 37, 49, 49]]:
            over_segments[clusters * cluster, 32](visits := expected((), 0, 1), np.array(starts, i32), columns, group)
            np.testing.assert_array_equal(visits, expected(np.diff(starts), columns, cluster))


def filling(rows=16, shift=0, shrink=0):
    @ox.kernel(block=32)
    def fill(c: MutSlice2D[f32]) -> None:
        for top, left in tiles.schedule((c.shape[0], c.shape[1] - shrink * block.idx.x), (16, 16)):
            tiles.store(c, (top + shift * block.idx.x, left), tiles.full((rows, 16), 1.0))

    return fill


def test_the_tiles_of_a_schedule_are_proved_apart():
    filling()[3, 32](c := np.zeros((200, 50), f32))
    assert c.all()


@pytest.mark.parametrize(
    ("twin", "grid"), [({"rows": 32}, 3), ({"shift": 1}, 3), ({"shrink": 16}, 3), ({}, (3, 2))], ids=str
)
def test_tiles_that_may_overlap_are_refused(twin, grid):
    with pytest.raises(ox.OxideError, match=r"oxide-race|along y"):
        filling(**twin)[grid, 32](np.zeros((200, 50), f32))


CHECKED = """
import oxide as ox
from oxide import Const, MutSlice2D, MutSlice3D, i32, f32, tiles

@ox.kernel(block=32, cluster=2)
def constant(c: MutSlice2D[f32], rows: Const[int], columns: Const[int]) -> None:
    for at in tiles.schedule(c.shape, (rows, columns)):
        tiles.store(c, at, tiles.zeros((rows, columns)))

@ox.kernel(block=32)
def planes(c: MutSlice3D[f32]) -> None:
    for plane, top, left in tiles.schedule(c.shape, (16, 16), group=2):
        tiles.store(c[plane], (top, left), tiles.zeros((16, 16)))

@ox.kernel(block=32)
def segments(starts: ox.Offsets[i32], c: MutSlice2D[f32], rows: Const[int]) -> None:
    for k, top, left in tiles.schedule((starts, c.shape[1]), (rows, 16)):
        tiles.store(c[starts[k] : starts[k + 1]], (top, left), tiles.zeros((rows, 16)))
"""
TWINS = {
    "one plane": ("c[plane]", "c[0]"),
    "the whole array": ("c[starts[k] : starts[k + 1]]", "c"),
    "two segments": ("starts[k + 1]]", "starts[k + 2]]"),
    "wider": ("zeros((rows, columns))", "zeros((rows, 2 * columns))"),
}


def test_mypy_proves_schedules_and_refuses_their_twins(tmp_path):
    header, *kernels = CHECKED.split("@")
    edits = ((kernel, edit) for edit in TWINS.values() for kernel in kernels if edit[0] in kernel)
    twins = {f"twin{k}.py": f"{header}@{kernel.replace(*edit)}" for k, (kernel, edit) in enumerate(edits)}
    checker.write(tmp_path, {"right.py": CHECKED, **twins})
    output = checker.run(tmp_path, ".")
    assert checker.places(output, "right.py", ours=False) == [], output
    assert len(twins) == len(TWINS)
    for name in twins:
        assert [code in ("oxide-race", "oxide-unproved") for _, code in checker.places(output, name)] == [True], output
