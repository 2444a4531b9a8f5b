"""A refusal offers a grid, a guard, an annotation or a clamp where that can help, and nowhere else."""

import numpy as np
import pytest

from oxide.compiler.safety import races
from tests.compiler.prover.interpreter import launch_of
from tests.compiler.prover.test_replay import kernel_of, subject_of

PLANE = "a, b = block.idx.x * 8 + thread.idx.x, block.idx.y * 8 + thread.idx.y\n"
CHANNELS = "for c in range(3):\n    out[c * n + i] = 1"


def refusal(case):
    return races.check(subject_of(kernel_of(case)))


@pytest.mark.parametrize(
    ("case", "needs", "guard"),
    [
        ((PLANE + "out[b * 64 + a] = 1", "block=(8, 8)"), "9 blocks along x", "a < 64"),
        ((PLANE + "out[b + 32 * a] = 1", "block=(8, 8)"), "5 blocks along y", "b < 32"),
        ((PLANE + "if x[a] > 0:\n    out[b * 64 + a] = 1", "block=(8, 8)"), "9 blocks along x", "a < 64"),
        ((PLANE + "out[b * 64 + a] = 1", "block=(8, 8), grid=(20, 8)"), "9 blocks along x", "a < 64"),
        ((CHANNELS, "block=32, requires=lambda n: n % 32 == 0"), "9 blocks along x", "i < n"),
        ("at = block.idx.y * len(x) + i\nout[at] = 1", "9 blocks along x", "i < len(x)"),
        ("out[i % 256] = 1", "5 blocks along x", "block.idx.x < 4"),
        ("out[i + 1024] = out[i]", "17 blocks along x", "block.idx.x < 16"),
        (("out[i % 320] = 1", "block=64, cluster=2"), "5 blocks along x", "block.idx.x < 4"),
    ],
)
def test_a_race_that_needs_a_large_grid_says_how_large(case, needs, guard):
    found = refusal(case)
    assert found.code == "oxide-race" and found.notes[-1].message.endswith(f"at least {needs}")
    first = " ".join(found.fix.split("; or ")[:2])
    assert "`@ox.kernel(grid=...)`" in first and f"`if {guard}:`" in first


@pytest.mark.parametrize(("blocks", "n", "needs"), [(40, 640, 11), (2, 64, 2), (2, 100, 2), (1, 10, None)])
def test_a_launch_is_told_how_many_of_its_blocks_fit(blocks, n, needs):
    code = subject_of(kernel_of("out[block.idx.y * n + i] = 1"))
    found = races.check(code, launch_of(code, (blocks, 3), 64, [*[np.zeros(9999)] * 7, n, 0.0]))
    assert "`if i < n:`" in found.fix and ("grid=" in found.fix) == bool(needs)
    assert [note.message.split()[-4] for note in found.notes if "large grid" in note.message] == [str(needs)] * bool(
        needs
    )


@pytest.mark.parametrize(
    "case",
    [
        "if t == 0:\n    out[0] = i",
        "if t == 0:\n    out[block.idx.x // 2] = 1",
        "out[block.idx.x * 63 + t] = 1",
        "out[block.idx.x * n + t] = 1",
        "out[keys[block.idx.x] * 64 + t] = 1",
        "out[i] = out[i + 64]",
        "if t == 0 and block.idx.x >= grid.dim.x - 2 and block.idx.x > 5:\n    out[0] = 1",
        (PLANE + "if a < 64:\n    out[b // 2 * 64 + a] = 1", "block=(8, 8)"),
        (PLANE + "out[b * 64 + a // 2] = 1", "block=(8, 8)"),
    ],
)
def test_no_grid_or_guard_is_offered_where_it_cannot_help(case):
    found = refusal(case)
    assert found.code == "oxide-race" and "grid=" not in found.fix and "guard" not in found.fix
    assert "large grid" not in found.render()
