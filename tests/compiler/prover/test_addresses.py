"""A refusal offers a grid, a guard, an annotation or a clamp where that can help, and nowhere else."""

import numpy as np
import pytest

from oxide.compiler.safety import races
from tests.compiler.prover.interpreter import launch_of
from tests.compiler.prover.test_replay import kernel_of
from tests.support.compile import subject

PLANE = "a, b = block.idx.x * 8 + thread.idx.x, block.idx.y * 8 + thread.idx.y\n"
CHANNELS = "for c in range(3):\n    out[c * n + i] = 1"


def refusal(case):
    return races.check(subject(kernel_of(case)))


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
    code = subject(kernel_of("out[block.idx.y * n + i] = 1"))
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


@pytest.mark.parametrize(
    ("body", "first"),
    [
        ("out[keys[i]] = 1", "ox.Distinct[i32]"),
        ("for j in thread.grid_stride(keys):\n    if keys[j] >= 0:\n        out[keys[j]] = 1", "ox.Distinct[i32]"),
        ("out[keys[block.idx.x] * 64 + t] = 1", "ox.Distinct[i32]"),
        ("for j in range(keys[i], keys[i + 1]):\n    out[j] += 1", "ox.Offsets[i32]"),
        ("for j in range(keys[block.idx.x] + t, keys[block.idx.x + 1], 64):\n    out[j] = 1", "ox.Offsets[i32]"),
        ("row = out[keys[i] : keys[i + 1]]\nfor j in range(len(row)):\n    row[j] = 1", "ox.Offsets[i32]"),
        ("out[keys[block.idx.x] + t] = 1", "ox.Offsets[i32]` and stay within one segment"),
        ("out[starts[keys[i]] + atomic.add(other, keys[i], 1)] = 1", "`out[starts[r] : starts[r + 1]]`"),
        ("c = keys[i]\nat = block.exclusive_scan(c)\nfor j in range(c):\n    s[at + j] = 1", "`max(c, 0)`"),
        ("at = atomic.add(other, 0, keys[i] - 1)\nfor j in range(keys[i] - 1):\n    out[at + j] = 1", "keys[i] - 1, 0"),
        ("out[keys[i]] += 1", "ox.atomic.add"),
    ],
)
def test_a_fact_about_the_data_is_offered_first(body, first):
    assert first in refusal(body).fix.split("; or ")[0]


@pytest.mark.parametrize(
    "body",
    [
        "out[keys[i] % 8] = 1",
        "out[keys[block.idx.x]] = 1",
        "out[slots[i // 2]] = 1",
        "out[other[i]] = 1",
        "for j in range(starts[i], starts[i + 1] + 1):\n    out[j] = 1",
        "s[block.exclusive_scan(keys[i] > 0)] = 1",
        "s[block.exclusive_scan(max(keys[i], 0))] = 1",
        "if keys[i] >= 0:\n    out[atomic.add(other, 0, keys[i])] = 1",
    ],
)
def test_no_fact_is_offered_where_it_cannot_help(body):
    fix = refusal(body).fix
    assert not any(words in fix for words in ("Distinct", "Offsets", "segment", "negative amount")), fix
