"""`tiles.mma` on each type of factor, against NumPy: under the sanitizer as each architecture, and on any GPU."""

import functools
import re
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest

import oxide as ox
from oxide import DeviceBuffer, MutSlice2D, Slice2D, block, f16, f32, i8, i32, tiles, u8
from tests import standin

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
e4m3, e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
rng = np.random.default_rng(0)


def device(arch):
    if arch == "gpu" and not standin.has_real_gpu():
        pytest.skip("there is no GPU")
    return ox.Device("cuda:0") if arch == "gpu" else ox.Device("cpu", arch=arch, sanitize=True)


def whole(shape, dtype):
    """Bytes take every value. Floats are small whole numbers, whose products add exactly in any order."""
    low, high = {i8: (-128, 128), u8: (0, 256)}.get(dtype, (-4, 5))
    return rng.integers(low, high, shape).astype(dtype)


def laid_out(host, order):
    """By rows (n) or by columns (t) with aligned lines, or with no two elements neighbours (s)."""
    if order == "t":
        return laid_out(host.T, "n").T
    (rows, columns), step = host.shape, 1 + (order == "s")
    padded = np.ones((rows, step * (columns + -columns % 16)), host.dtype)
    padded[:, : step * columns : step] = host
    return DeviceBuffer.from_host(padded)[:, : step * columns : step]


def instructions(launch, *arguments):
    """The products in the code that a launch runs, each as its opcode and its factors' types."""
    launch(*arguments)
    ptx = launch.compile(*arguments, arch=ox.Device().arch).ptx
    return {" ".join(found) for found in re.findall(r"\b(wgmma|mma)\.\S+?[fs]32\.(\w+)\.(\w+)", ptx)}


@functools.cache
def product(shape, held="", tf32="truncate", threads=128):
    """`held` names the factors that are in registers."""
    (rows, columns, depth), holds_a, holds_b = shape, "a" in held, "b" in held

    @ox.kernel(block=threads)
    def kernel(a: Slice2D[T], b: Slice2D[U], c: MutSlice2D[V]) -> None:
        top, left = block.idx.x * rows, block.idx.y * columns
        first = tiles.window(a, (top, 0), (rows, depth), (0, depth))
        second = tiles.window(b, (0, left), (depth, columns), (depth, 0))
        total = tiles.load(c, (top, left), (rows, columns))
        for x, y in tiles.pipeline(first, second, turns=-(-len(b) // depth), stages=2):
            total = tiles.mma(x.load() if holds_a else x, y.load() if holds_b else y, total, tf32=tf32)
        block.sync()
        tiles.store(c, (top, left), total)

    return kernel[(2, 2), threads]


def multiplied(types, orders, shape=(64, 16, 64), **options):
    m, n, k = shape[0] + 6, shape[1] + 5, 2 * shape[2] + 9
    a, b = whole((m, k), types[0]), whole((k, n), types[1])
    c = whole((m, n), i32 if a.dtype.kind in "iu" else f32)
    expected = a.astype(float) @ b.astype(float) + c
    used = instructions(product(shape, **options), laid_out(a, orders[0]), laid_out(b, orders[1]), c)
    np.testing.assert_array_equal(c, expected)
    return used


@pytest.mark.parametrize(
    ("arch", "types", "orders", "held", "instruction"),
    [
        ("sm_90", (i8, i8), "nt", "", "wgmma s8 s8"),
        ("sm_90", (u8, i8), "tn", "ab", "wgmma u8 s8"),
        ("sm_90", (i8, u8), "tn", "", "mma s8 u8"),
        ("sm_80", (u8, u8), "nt", "", "mma u8 u8"),
        ("sm_80", (i8, i8), "ss", "ab", "mma s8 s8"),
        ("sm_90", (e4m3, e5m2), "nt", "", "wgmma e4m3 e5m2"),
        ("sm_90", (e5m2, e4m3), "st", "a", "wgmma e5m2 e4m3"),
        ("sm_89", (e4m3, e5m2), "nn", "", "mma e4m3 e5m2"),
        ("sm_80", (e4m3, e5m2), "tt", "", "mma f16 f16"),
        ("sm_90", (f32, f32), "nt", "", "wgmma tf32 tf32"),
        ("sm_90", (f32, f32), "nn", "ab", "wgmma tf32 tf32"),
        ("sm_90", (f32, f32), "tn", "", "mma tf32 tf32"),
        ("sm_80", (f32, f32), "nt", "", "mma tf32 tf32"),
    ],
)
def test_each_type_reaches_its_instruction(arch, types, orders, held, instruction):
    with device(arch):
        assert multiplied(types, orders, held=held) == {instruction}


@pytest.mark.parametrize("orders", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("dtype", [i8, e4m3, f32])
def test_each_type_and_layout_on_a_gpu(dtype, orders):
    with device("gpu"):
        assert multiplied((dtype, dtype), orders) and multiplied((dtype, dtype), orders, held="ab")


@pytest.mark.parametrize(
    ("dtype", "orders", "shape", "held", "threads", "instruction"),
    [
        (f16, "nt", (16, 128, 32), "", 128, "mma"),
        (f16, "tn", (16, 32, 32), "ab", 128, "mma"),
        (i8, "tn", (32, 48, 32), "a", 256, "mma"),
        (f16, "nn", (64, 128, 16), "a", 256, "wgmma"),
        (f16, "nn", (64, 64, 16), "", 256, "mma"),
        (i8, "nt", (64, 48, 32), "", 256, "wgmma"),
        (i8, "nt", (64, 80, 32), "", 256, "mma"),
    ],
)
def test_warps_split_the_columns_of_a_few_rows(dtype, orders, shape, held, threads, instruction):
    with device("sm_90"):
        (used,) = multiplied((dtype, dtype), orders, shape, held=held, threads=threads)
    assert used.split()[0] == instruction
