"""`tiles.mma` on each type of factor, against NumPy: under the sanitizer as each architecture, and on any GPU."""

import functools
import re
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest

import oxide as ox
from oxide import DeviceBuffer, MutSlice2D, Slice2D, bf16, block, f16, f32, i8, i32, tiles, u8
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


@pytest.mark.parametrize(
    ("tf32", "held", "kept", "name"),
    [(True, "", 2, "wgmma"), (True, "a", 2, "wgmma"), (True, "b", 2, "mma"), ("truncate", "", 1, "wgmma")],
)
def test_f32_is_rounded_or_truncated_on_its_way_to_wgmma(tf32, held, kept, name):
    a, c = np.full((64, 16), 1 + 1.75 * 2**-10, f32), np.zeros((64, 16), f32)
    b = np.eye(16, dtype=f32) * a[0, 0]
    with device("sm_90"):
        used = instructions(product((64, 16, 16), held, tf32), laid_out(a, "n"), laid_out(b, "t"), c)
    assert (c == (1 + kept * 2**-10) ** 2).all() and used == {f"{name} tf32 tf32"}


def test_a_window_that_is_also_loaded_keeps_all_its_bits():
    @ox.kernel(block=128)
    def both(a: Slice2D[f32], b: Slice2D[f32], c: MutSlice2D[f32]) -> None:
        for x, y in tiles.pipeline(tiles.window(a, (0, 0), (64, 16)), tiles.window(b, (0, 0), (16, 16)), turns=1):
            tiles.store(c, (0, 0), x.load() - tiles.mma(x, y.transpose(), tf32=True))

    a, c = np.full((64, 16), 1 + 2**-20, f32), np.zeros((64, 16), f32)
    with device("sm_90"):
        both[1, 128](a, np.eye(16, dtype=f32), c)
    assert (c == 2**-20).all()


@ox.kernel(block=32)
def first_column(a: Slice2D[T], b: Slice2D[U], c: MutSlice2D[V]) -> None:
    top = block.idx.x * 16
    tiles.store(c, (top, 0), tiles.mma(tiles.load(a, (top, 0), (16, 32)), tiles.load(b, (0, 0), (32, 16))))


@pytest.mark.parametrize("dtype", [e4m3, e5m2])
def test_a_gpu_with_no_8_bit_floats_widens_every_one_exactly(dtype):
    codes = np.arange(256, dtype=u8)[:, None]
    a, c = np.where(codes % 32 == np.arange(32), codes, u8(0)).view(dtype), np.zeros((256, 1), f32)
    with device("sm_80"):
        first_column[16, 32](a, np.ones((32, 1), dtype), c)
    np.testing.assert_array_equal(c, codes.view(dtype).astype(f32))


@ox.kernel(block=128)
def scaled(x: Slice2D[f32], w: Slice2D[T], by_row: Slice2D[f32], by_block: Slice2D[f32], out: MutSlice2D[f32]) -> None:
    """`x` is narrowed in registers, and each 32 of the depth have scales of their own."""
    total = tiles.zeros((64, 16))
    for i, y in enumerate(tiles.pipeline(tiles.window(w, (0, 0), (16, 32), (0, 32)), turns=by_row.shape[1])):
        part = tiles.mma(tiles.load(x, (0, 32 * i), (64, 32)).astype(y.dtype), y.transpose())
        scale = tiles.load(by_row, (0, i), (64, 1)) * by_block[0, i]
        total = tiles.map(lambda t, p, s: t + p * s, total, part, scale)
    tiles.store(out, (0, 0), total)


@pytest.mark.parametrize("arch", ["sm_90", "gpu"])
def test_scales_for_each_block_of_the_depth(arch):
    x, w, by_row, by_block = whole((60, 96), f32), whole((13, 96), e4m3), whole((60, 3), f32), whole((1, 3), f32)
    out = np.zeros((60, 13), f32)
    with device(arch):
        scaled[1, 128](x, w, by_row, by_block, out)
    np.testing.assert_array_equal(out, x * np.repeat(by_row * by_block, 32, 1) @ w.astype(f32).T)


@ox.kernel(block=128)
def repeated(a: Slice2D[u8], c: MutSlice2D[i32], counts: ox.Slice[i32], which: int) -> None:
    total, window = tiles.full((64, 64), i32(2**31 - 1)), tiles.window(a, (0, 0), (64, 32))
    for x in tiles.pipeline(window, turns=counts[which]):
        total = tiles.mma(x, x.transpose(), total)
    tiles.store(c, (0, 0), total // 2)


def test_sums_of_bytes_wrap_and_a_fault_ends_their_loop():
    a, c, counts = whole((64, 32), u8), np.zeros((64, 64), i32), np.array([3], i32)
    with device("sm_90"):
        with pytest.raises(IndexError):
            repeated[1, 128](a, c, counts, 1)
        repeated[1, 128](a, c, counts, 0)
    np.testing.assert_array_equal(c, (3 * a.astype(int) @ a.T + 2**31 - 1).astype(i32) // 2)


@ox.kernel(block=128)
def from_shared_arrays(a: Slice2D[T], c: MutSlice2D[U]) -> None:
    s = ox.SharedArray(T, (2, 64, 40))
    tiles.store(s[1], (0, 0), tiles.load(a, (0, 0), (64, 40)))
    block.sync()
    total = tiles.mma(s[1, :, 8:], s[1, :32, 3:19])
    tiles.store(c, (0, 0), tiles.mma(s[1, :, :32], s[1, ::4, 8:].T, total))


@pytest.mark.parametrize(("arch", "dtype", "wide"), [("sm_90", i8, i32), ("sm_80", f16, f32), ("gpu", f16, f32)])
def test_views_of_a_shared_array_are_factors(arch, dtype, wide):
    a, c = whole((64, 40), dtype), np.zeros((64, 16), wide)
    with device(arch):
        from_shared_arrays[1, 128](a, c)
    a = a.astype(wide)
    np.testing.assert_array_equal(c, a[:, 8:] @ a[:32, 3:19] + a[:, :32] @ a[::4, 8:].T)


# ---- 4-bit integers ----


def nibbles(packed, signed):
    low_first = np.ascontiguousarray(packed).view(u8)[..., None] >> np.array([0, 4], u8) & 15
    return (low_first.reshape(len(packed), -1).astype(int) ^ 8 * signed) - 8 * signed


@pytest.mark.parametrize(
    ("arch", "packing", "order", "dtype", "signed", "rows", "instruction"),
    [
        ("sm_90", u8, "n", bf16, True, 64, "wgmma bf16 bf16"),
        ("sm_90", i32, "t", f16, False, 64, "wgmma f16 f16"),
        ("sm_80", i32, "n", bf16, False, 64, "mma bf16 bf16"),
        ("sm_80", i8, "t", f16, True, 32, "mma f16 f16"),
    ],
)
def test_4_bit_weights_with_a_zero_and_a_scale_for_each_group(arch, packing, order, dtype, signed, rows, instruction):
    group = 32 * np.dtype(packing).itemsize

    @ox.kernel(block=128)
    def kernel(w: Slice2D[T], x: Slice2D[U], zeros: Slice2D[u8], scales: Slice2D[U], out: MutSlice2D[f32]) -> None:
        weights, inputs = tiles.window(w, (0, 0), (rows, 16), (0, 16)), tiles.window(x, (0, 0), (16, group), (0, group))
        total = tiles.zeros((rows, 16))
        for i, (p, y) in enumerate(tiles.pipeline(weights, inputs, turns=zeros.shape[1], stages=2)):
            zero, scale = tiles.load(zeros, (0, i), (rows, 1)), tiles.load(scales, (0, i), (rows, 1))
            wide = tiles.unpack_int4(p, y.dtype, signed=signed, zero=zero, scale=scale)
            total = tiles.mma(wide, y.transpose(), total)
        tiles.store(out.T, (0, 0), total)

    w, x = whole((rows - 3, 41 * group // 32), u8).view(packing), whole((5, 41 * group // 16), dtype)
    zeros, scales, out = whole((len(w), 3), u8) % 16, whole((len(w), 3), dtype), np.zeros((5, len(w)), f32)
    with device(arch):
        used = instructions(kernel[1, 128], laid_out(w, order), laid_out(x, "n"), zeros, scales, out)
    zeros, scales = (np.repeat(each.astype(float), group, 1)[:, : x.shape[1]] for each in (zeros, scales))
    np.testing.assert_array_equal(out, x.astype(float) @ ((nibbles(w, signed) - zeros) * scales).T)
    assert used == {instruction}


@ox.kernel(block=64)
def widened(w: Slice2D[T], out: MutSlice2D[f32]) -> None:
    packed = tiles.load(w, (0, 0), (16, 4))
    tiles.store(out, (0, 0), tiles.unpack_int4(packed, f16, signed=True, zero=-3))
    tiles.store(out, (16, 0), tiles.unpack_int4(packed, bf16, zero=8, scale=0.5))


@pytest.mark.parametrize("arch", ["sm_80", "gpu"])
def test_every_byte_is_unpacked_from_registers(arch):
    w, out = np.arange(256, dtype=u8).reshape(16, 16).view(np.uint32), np.zeros((32, 32), f32)
    with device(arch):
        widened[1, 64](w, out)
    np.testing.assert_array_equal(out, np.vstack([nibbles(w, True) + 3, (nibbles(w, False) - 8) / 2]))


def test_an_old_gpu_is_told_that_it_cannot_unpack():
    with pytest.raises(ox.CompileError, match=r"tiles\.unpack_int4.*sm_80"):
        widened[1, 64].compile(np.zeros((16, 4), u8), np.zeros((32, 32), f32), arch="sm_75")
