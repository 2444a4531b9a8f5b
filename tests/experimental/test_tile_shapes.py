"""Tiles of any shape against NumPy, under the sanitizer."""

import collections
import functools
import itertools
from typing import TypeVar

import numpy as np
import pytest

import oxide as ox
from oxide import Const, MutSlice, MutSlice2D, Slice, Slice2D, bf16, f16, f32, f64, i8, i32, i64, tiles
from oxide.compiler.ir.layouts import fragments

T = TypeVar("T")
rng = np.random.default_rng(0)


@pytest.mark.parametrize("warps", [1, 3, 4, 8])
def test_a_layout_holds_each_element_equally_often(warps):
    for rows, columns in itertools.product((1, 2, 3, 8, 9, 16, 48, 100), (1, 2, 8, 20, 48, 128, 300)):
        layout = fragments(rows, columns, warps)
        held = collections.Counter((r + y, c + x) for r, c in layout.starts() for y, x in layout.offsets)
        assert len(layout.starts()) == 32 * warps and len(set(held.values())) == 1
        assert len(held) == layout.shape[0] * layout.shape[1] and (rows - 1, columns - 1) in held
        if rows % 16 == columns % 8 == 0:
            assert layout.shape == (rows, columns)


@pytest.mark.parametrize("shape", [(16, 128), (1, 4096), (8, 256), (4, 512), (48, 64)])
def test_four_warps_share_a_short_tile_with_no_copies(shape):
    assert fragments(*shape, 4).size * 128 == shape[0] * shape[1]


@functools.cache
def everyday(threads):
    @ox.kernel(block=threads)
    def kernel(
        a: Slice2D[T],
        bias: Slice[T],
        mixed: MutSlice2D[T],
        flipped: MutSlice2D[T],
        rows: MutSlice2D[f64],
        columns: MutSlice2D[f64],
        m: Const[int],
        n: Const[int],
    ) -> None:
        x = tiles.load(a, (0, 0), (m, n))
        tiles.store(mixed, (0, 0), x - x.row_max() + tiles.load(bias, 0, (1, n)))
        tiles.store(flipped, (0, 0), x.transpose())
        tiles.store(rows, (0, 0), x.row_sum())
        tiles.store(columns, (0, 0), x.column_sum())
        tiles.store(columns, (1, 0), x.column_min())

    return kernel


@pytest.mark.parametrize(
    ("threads", "m", "n", "dtype", "arch"),
    [
        (128, 16, 128, f16, "sm_90"),
        (128, 1, 1000, f32, "sm_80"),
        (128, 4, 72, i64, "sm_90"),
        (128, 48, 16, bf16, "sm_80"),
        (96, 7, 13, i8, "sm_80"),
        (256, 70, 66, f32, "sm_90"),
        (64, 3, 300, f64, "sm_90"),
    ],
)
def test_any_shape_broadcasts_reduces_and_transposes(threads, m, n, dtype, arch):
    """The arrays are larger than the tile, so padding that leaked would show."""
    a, bias = rng.integers(-4, 5, (m + 9, n + 9)).astype(dtype), rng.integers(-4, 5, n + 9).astype(dtype)
    mixed, flipped, rows, columns = np.zeros_like(a), np.zeros_like(a.T), np.zeros((m + 9, 2)), np.zeros((3, n + 9))
    with ox.Device("cpu", arch=arch, sanitize=True):
        everyday(threads)[1, threads](a, bias, mixed, flipped, rows, columns, m, n)
    x = a[:m, :n].astype(float)
    expected = x - x.max(1, keepdims=True) + bias[:n].astype(float), x.T, x.sum(1)[:, None], [x.sum(0), x.min(0)]
    for got, wanted in zip((mixed, flipped, rows, columns), map(np.array, expected), strict=True):
        margins = [(0, whole - part) for whole, part in zip(got.shape, wanted.shape, strict=True)]
        np.testing.assert_array_equal(got.astype(float), np.pad(wanted, margins))


@ox.kernel(block=64)
def partial_functions(a: Slice2D[i32], table: Slice[i32], out: MutSlice2D[i32], last: MutSlice[i32]) -> None:
    x = tiles.load(a, (0, 0), (5, 11))
    tiles.store(out, (0, 0), 60 // x + tiles.map(lambda k: table[k], tiles.column_numbers(11)))
    tiles.store(last, 0, x.column_reduce(lambda p, q: table[max(p, q) - 1] + 1))


def test_padding_cannot_fault():
    a, table = rng.integers(1, 6, (5, 11)).astype(i32), np.arange(11, dtype=i32)
    out, last = np.zeros_like(a), np.zeros(11, i32)
    with ox.Device("cpu", sanitize=True):
        partial_functions[1, 64](a, table, out, last)
        np.testing.assert_array_equal(out, 60 // a + table)
        np.testing.assert_array_equal(last, a.max(0))
        a[4, 10] = 0
        with pytest.raises((ZeroDivisionError, IndexError)):
            partial_functions[1, 64](a, table, out, last)


@ox.kernel(block=128)
def few_rows_from_a_stage(a: Slice2D[f16], c: MutSlice2D[f16]) -> None:
    for x in tiles.pipeline(tiles.window(a, (0, 0), (48, 96)), turns=1):
        tiles.store(c[:48], (0, 0), x.load())
        tiles.store(c[48:], (0, 0), x.transpose().load())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_shared_tile_of_any_height_loads(arch):
    a, c = rng.integers(-99, 99, (48, 96)).astype(f16), np.zeros((144, 96), f16)
    with ox.Device("cpu", arch=arch, sanitize=True):
        few_rows_from_a_stage[1, 128](a, c)
    np.testing.assert_array_equal(c[:48], a)
    np.testing.assert_array_equal(c[48:, :48], a.T)


@ox.kernel(block=128)
def between_products(a: Slice2D[f16], sums: MutSlice[f32], flipped: MutSlice2D[f32]) -> None:
    total, top = tiles.zeros((64, 32)), ox.block.idx.x * 64
    windows = tiles.window(a, (top, 0), (64, 32), (0, 32)), tiles.window(a, (0, 0), (32, 32), (0, 32))
    for x, y in tiles.pipeline(*windows, turns=3):
        total = tiles.mma(x, y.transpose(), total)
        tiles.atomic_add(sums, 0, total.column_sum())
    tiles.store(flipped, (0, top), total.transpose())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_an_exchange_leaves_a_pipeline_and_its_products_alone(arch):
    a, sums, flipped = rng.integers(-3, 4, (100, 96)).astype(f16), np.zeros(32, f32), np.zeros((32, 100), f32)
    with ox.Device("cpu", arch=arch, sanitize=True):
        between_products[2, 128](a, sums, flipped)
    totals = [a[:, :depth].astype(f32) @ a[:32, :depth].astype(f32).T for depth in (32, 64, 96)]
    np.testing.assert_array_equal(sums, sum(totals).sum(0))
    np.testing.assert_array_equal(flipped, totals[-1].T)
