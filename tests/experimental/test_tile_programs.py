"""Random programs of tile operations, at random shapes, against NumPy under the sanitizer."""

import os
import random

import numpy as np
import pytest

import oxide as ox
from tests.corpus import textbook

PROGRAMS = int(os.environ.get("OXIDE_TILE_PROGRAMS", "4"))
SIDES = (1, 2, 3, 4, 8, 11, 16, 24, 32, 40, 48, 70)
STEPS = [
    ("x.transpose()", "x.T"),
    ("x + x.row_sum()", "x + x.sum(1, keepdims=True)"),
    ("x - x.column_sum()", "x - x.sum(0)"),
    ("x.row_max() - x + x.column_min()", "x.max(1, keepdims=True) - x + x.min(0)"),
    ("x - x.row_min().column_max()", "x - x.min(1).max()"),
    ("x + x.column_reduce(lambda p, q: max(p, q))", "x + x.max(0)"),
    ("x + (x > 0).row_reduce(lambda p, q: p ^ q)", "x + (x > 0).sum(1, keepdims=True) % 2"),
    ("x + x.transpose().row_max().transpose()", "x + x.max(0)"),
    ("x + tiles.row_numbers(x.shape[0]).astype(x.dtype)", "x + np.arange(len(x))[:, None]"),
    ("x + tiles.load(a.T, (1, 0), (1, x.shape[1]))", "x + a.T[1, : x.shape[1]]"),
    ("x + tiles.load(a[2:], (0, 1), x.shape, mask=x < 0)", "x + a[2:, 1:][: len(x), : x.shape[1]] * (x < 0)"),
    (
        "x + tiles.map(lambda k: a[0, x.shape[1] - 1 - k], tiles.column_numbers(x.shape[1]))",
        "x + a[0, : x.shape[1]][::-1]",
    ),
]
"""Each in a kernel, and in NumPy."""
PROGRAM = """\
import oxide as ox
from oxide import tiles

@ox.kernel(block={threads})
def program(a: ox.Slice2D[ox.{kind}], c: ox.MutSlice2D[ox.f64]) -> None:
    x = tiles.load(a, (0, 0), {shape})
    {steps}
    tiles.{write}(c[1:], (0, 1), x, mask=x != 1)
"""


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_random_program(seed, tmp_path):
    choose = random.Random(seed)
    threads, kind = choose.choice((32, 64, 96, 128, 256)), choose.choice(("f32", "f64", "i32", "i64"))
    shape, steps = tuple(choose.choices(SIDES, k=2)), choose.sample(STEPS, 3)
    if choose.random() < 0.2:
        shape, threads = (choose.randint(1, 3), choose.randint(257, 300)), 256
    lines = "\n    ".join(f"x = {ours}" for ours, _ in steps)
    write = choose.choice(("store", "atomic_add"))
    source = PROGRAM.format(threads=threads, kind=kind, shape=shape, steps=lines, write=write)
    (path := tmp_path / f"tile_program_{seed}.py").write_text(source)

    a = np.random.default_rng(seed).integers(-3, 4, (304, 304))
    x, c, expected = a[: shape[0], : shape[1]], np.zeros(a.shape), np.zeros(a.shape)
    for _, theirs in steps:
        x = eval(theirs, {"x": x, "a": a, "np": np})
    expected[1 : 1 + len(x), 1 : 1 + x.shape[1]] = x * (x != 1)
    with ox.Device("cpu", arch=("sm_80", "sm_90")[seed % 2], sanitize=True):
        textbook.load(path).program[1, threads](a.astype(getattr(ox, kind)), c)
    np.testing.assert_array_equal(c, expected, source)
