"""Tiles against NumPy: under the sanitizer as each architecture, and on a GPU if there is one."""

import functools
import re
from typing import TypeVar

import numpy as np
import pytest

import oxide as ox
from oxide import Const, DeviceBuffer, MutSlice, MutSlice2D, Slice, Slice2D, Slice3D, bf16, block, f16, f32, i32
from oxide.experimental import tiles
from tests import standin

T = TypeVar("T")
U = TypeVar("U")
rng = np.random.default_rng(0)
TMA_LOAD = "d.shared::cluster.global.mbarrier"


def whole(*shape, dtype=np.float16):
    """Small whole numbers, whose products add exactly in any order."""
    return rng.integers(-4, 5, shape).astype(dtype)


def patch(array, top, left, rows, columns, fill=0):
    """A rectangle of an array that is surrounded by `fill`."""
    out = np.full((rows, columns), fill, array.dtype)
    for row in range(max(-top, 0), min(len(array) - top, rows)):
        first, last = max(-left, 0), min(array.shape[1] - left, columns)
        out[row, first : max(last, first)] = array[top + row, left + first : left + max(last, first)]
    return out


@pytest.fixture(params=["sm_80", "sm_90", "gpu"])
def arch(request):
    if request.param == "gpu" and not standin.has_real_gpu():
        pytest.skip("there is no GPU")
    with (
        ox.Device("cuda:0") if request.param == "gpu" else ox.Device("cpu", arch=request.param, sanitize=True) as device
    ):
        yield device.arch


@pytest.fixture
def checked():
    with ox.Device(ox.Device().name, sanitize=ox.Device().name == "cpu"):
        yield


# ---- In registers ----


@ox.kernel(block=64)
def move(
    a: Slice2D[T], c: MutSlice2D[U], source: tuple[int, int], target: tuple[int, int], columns: Const[int]
) -> None:
    tiles.store(c, target, tiles.load(a, source, (64, columns), fill=7))


@pytest.mark.parametrize(("dtype", "stored", "columns"), [(f16, f16, 32), (f32, bf16, 64), (np.int8, i32, 24)])
def test_loads_and_stores_leave_out_what_is_past_any_edge(checked, dtype, stored, columns):
    a = rng.integers(-99, 99, (70, 72)).astype(dtype)
    for source, target in [
        ((0, 0), (0, 0)),
        ((-3, -5), (2, 1)),
        ((40, 51), (-9, -3)),
        ((2**63 - 2, -(2**63)), (30, 40)),
    ]:
        c = np.zeros((80, 72), stored)
        move[1, 64](a, c, source, target, columns)
        tile = patch(a, *source, 64, columns, fill=7).astype(stored)
        np.testing.assert_array_equal(c, patch(tile, -target[0], -target[1], *c.shape))


@ox.kernel(block=64)
def arithmetic(a: Slice2D[f32], bias: Slice[f32], scale: Slice[f32], c: MutSlice2D[f32], n: int) -> None:
    top = block.idx.x * 64
    x = tiles.load(a, (top, 0), (64, 16))
    y = (2 - x) * tiles.load(scale, top, (64, 1)) + tiles.load(bias, 0, (1, 16))
    below = (tiles.column_numbers(16) <= top + tiles.row_numbers(64)) & (x != n)
    looked_up = tiles.map(lambda column, v: bias[15 - column] * abs(v), tiles.column_numbers(16), x)
    tiles.store(c, (top, 0), tiles.where(below, -y, looked_up))


def test_operators_broadcast_as_numpys(checked):
    a, bias, scale = (whole(*shape, dtype=f32) for shape in [(100, 16), (16,), (100,)])
    c = np.zeros_like(a)
    arithmetic[2, 64](a, bias, scale, c, 3)
    below = np.tri(100, 16, dtype=bool) & (a != 3)
    np.testing.assert_array_equal(c, np.where(below, -((2 - a) * scale[:, None] + bias), bias[::-1] * abs(a)))


@ox.kernel(block=32)
def reductions(a: Slice2D[T], out: MutSlice2D[ox.f64], first_row: MutSlice[T]) -> None:
    x = tiles.load(a, (0, 0), (32, 40))
    tiles.store(out[0], 0, x.row_sum())
    tiles.store(out[1], 0, x.row_max())
    tiles.store(out[2], 0, x.row_min())
    tiles.store(out[3], 0, (x > 3).row_reduce(lambda p, q: p ^ q))
    tiles.store(out[4], 0, tiles.load(a, (0, 0), (1, 40)).row_sum())
    tiles.store(first_row, 0, tiles.load(a, (0, 0), (1, 40)))


@pytest.mark.parametrize("dtype", [f32, f16, np.float64, np.int8])
def test_row_reductions(checked, dtype):
    a = rng.integers(-30, 60, (32, 40)).astype(dtype)
    if a.dtype.kind == "f":
        a[5, 17] = np.nan
    out, first_row = np.zeros((5, 32)), np.zeros(40, dtype)
    reductions[1, 32](a, out, first_row)
    wide = a.astype(np.float64)
    expected = [wide.sum(1), wide.max(1), wide.min(1), (wide > 3).sum(1) % 2, [wide[0].sum(), *[0] * 31]]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(first_row, a[0])


@ox.kernel(block=64)
def through_shared(a: Slice2D[f16], c: MutSlice2D[f16]) -> None:
    s, t = ox.SharedArray(f16, (32, 32)), ox.thread.idx.x
    tiles.store(s, (0, 0), tiles.load(a, (0, 0), (32, 32)))
    block.sync()
    if t < 32:
        s[t, t] = 9
    block.sync()
    tiles.store(c, (0, 0), tiles.load(s, (0, 0), (32, 32)) + tiles.load(c, (0, 0), (32, 32)))


def test_threads_and_tiles_meet_in_a_shared_array(checked):
    a, c = whole(2, 32, 32)
    expected = np.where(np.eye(32), 9, a) + c
    through_shared[1, 64](a, c)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(
    ("attempt", "fix"),
    [
        (lambda t: ox.math.exp(t), "tiles.map"),
        (lambda t: t.T, "transpose"),
        (lambda t: t.sum(1), "row_sum"),
        (lambda t: t.to(f16), "astype"),
    ],
)
def test_other_libraries_methods_are_answered_with_ours(attempt, fix):
    @ox.kernel(block=32)
    def kernel() -> None:
        attempt(tiles.zeros((16, 16)))

    with pytest.raises(ox.CompileError, match=fix):
        kernel[1, 32]()


# ---- Pipelines ----


@ox.kernel(block=64)
def weighted(
    a: Slice3D[T],
    c: MutSlice2D[f32],
    plane: int,
    origin: tuple[int, int],
    turns: int,
    stop: int,
    eighths: Const[int],
    stages: Const[int],
) -> None:
    """Each turn has its own weight, so a tile from the wrong one shows."""
    window = tiles.window(a[plane], (origin[0] * eighths, origin[1] * eighths), (32, 48), step=(8, 16))
    total = tiles.zeros((32, 48))
    for _ in range(2):
        for turn, x in enumerate(tiles.pipeline(window, turns=turns, stages=stages)):
            if turn == stop:
                break
            if turn == 1:
                continue
            total += x.load().astype(f32) * (turn + 1)
    tiles.store(c, (0, 0), total)


def run_weighted(a, host, plane=1, origin=(0, 0), turns=9, stop=-1, eighths=8, stages=3):
    c = np.zeros((32, 48), f32)
    arguments = (a, c, plane, origin, turns, stop, eighths, stages)
    weighted[1, 64](*arguments)
    taken = [turn for turn in range(turns if stop < 0 else stop) if turn != 1]
    top, left = (eighths * x for x in origin)
    terms = (patch(host[plane].astype(f32), top + 8 * turn, left + 16 * turn, 32, 48) * (turn + 1) for turn in taken)
    np.testing.assert_array_equal(c, 2 * sum(terms, np.zeros_like(c)))
    return weighted[1, 64].compile(*arguments, arch=ox.Device().arch).ptx


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_every_way_through_a_pipeline(arch, stages):
    host = whole(2, 90, 152)
    a = DeviceBuffer.from_host(host)
    for turns, stop in [(11, -1), (11, 0), (11, 5), (11, 10), (1, -1), (0, -1), (-4, -1)]:
        ptx = run_weighted(a, host, turns=turns, stop=stop, stages=stages)
    assert (TMA_LOAD if int(arch[3:]) >= 90 else "cp.async.cg") in ptx


LAYOUTS = {
    # How to view an array, and whether TMA and cp.async can copy from the view.
    "columns": (lambda x: x.transpose(0, 2, 1), True, True),
    "ragged": (lambda x: x[:, :37, :45], True, True),
    "upside down": (lambda x: x[::-1, ::-1], False, True),
    "misaligned": (lambda x: x[:, :, 1:], False, False),
    "strided": (lambda x: x[:, :, ::2].transpose(0, 2, 1), False, False),
    "empty": (lambda x: x[:, :0], False, None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_copied_by_the_best_means_that_suits_it(arch, layout):
    view, by_tma, by_chunks = LAYOUTS[layout]
    host = whole(2, 96, 104, dtype=f32 if layout == "ragged" else bf16)
    a = view(DeviceBuffer.from_host(host))
    for origin in [(-3, -5), (2**40, 0), (0, -(2**40)), (0, 0)]:
        ptx = run_weighted(a, view(host), origin=origin)
    by_tma &= int(arch[3:]) >= 90
    assert (TMA_LOAD in ptx) == by_tma
    assert by_chunks is None or ("cp.async.cg" in ptx) == (by_chunks and not by_tma)


def test_an_origin_that_may_be_misaligned_is_tested_as_the_kernel_runs(arch):
    host = whole(2, 90, 152)
    for origin in [(3, 8), (-1, -3), (0, 5)]:
        assert TMA_LOAD not in run_weighted(DeviceBuffer.from_host(host), host, origin=origin, eighths=1)


def test_a_plane_out_of_range_is_a_fault_that_the_device_survives(arch):
    host = whole(2, 90, 152)
    for plane in (2, -1, 2**40):
        with pytest.raises(IndexError, match=f"index {plane} is out of range for axis 0 of `a`"):
            run_weighted(host, host, plane=plane)
    run_weighted(host, host)


@ox.kernel(block=32)
def head(q: ox.Slice4D[f16], r: ox.Slice6D[f16], b: int, h: int, c: MutSlice2D[f32]) -> None:
    total = tiles.zeros((16, 16))
    first, second = tiles.window(q[b, h], (0, 0), (16, 16), (0, 16)), tiles.window(r[1, b, 0, h], (0, 0), (16, 16))
    for x, y in tiles.pipeline(first, second, turns=2):
        total += x.load() * y.load()
    tiles.store(c, (0, 0), total)


def test_a_window_slides_over_a_plane_of_many_axes(arch):
    q, r = whole(2, 3, 16, 32), whole(2, 2, 1, 3, 16, 16)
    by_position = np.ascontiguousarray(q.swapaxes(1, 2)).swapaxes(1, 2)
    shared_heads = np.broadcast_to(q[:, 1:2], q.shape)
    for q_, r_ in ((q, r), (by_position, r[..., :1, :, :].repeat(3, 3)), (shared_heads, r), (q[:, ::-1], r[::-1])):
        for b, h in ((1, 2), (0, 1)):
            head[1, 32](q_, r_, b, h, c := np.zeros((16, 16), f32))
            left = q_[b, h].astype(f32)
            np.testing.assert_array_equal(c, (left[:, :16] + left[:, 16:]) * r_[1, b, 0, h])
    on_device = map(DeviceBuffer.from_host, (q, r))
    assert ("tensor.4d" in head[1, 32].compile(*on_device, 0, 0, c).ptx) == arch.startswith("sm_90")
    with pytest.raises(IndexError, match="index 3 is out of range for axis 1 of `q`"):
        head[1, 32](q, r, 0, 3, c)


@ox.kernel(block=32)
def endless(a: Slice2D[f16], counts: Slice[ox.i64], c: MutSlice2D[f32]) -> None:
    total = tiles.zeros((16, 16))
    for x in tiles.pipeline(tiles.window(a, (0, 0), (16, 16)), turns=counts[0] - counts[1]):
        total += x.load()
    tiles.store(c, (0, 0), total)


def test_a_fault_ends_a_pipeline_whose_turns_were_loaded(arch):
    with pytest.raises(IndexError, match="`counts`"):
        endless[1, 32](whole(16, 16), np.array([2**60]), np.zeros((16, 16), f32))


@ox.kernel(block=32)
def beside_dynamic(a: Slice2D[f16], c: MutSlice2D[f16], stages: Const[int]) -> None:
    own = ox.DynamicSharedArray(f16)
    own[ox.thread.idx.x] = len(own)
    block.sync()
    for x in tiles.pipeline(tiles.window(a, (0, 0), (16, 64)), turns=1, stages=stages):
        tiles.store(c, (0, 0), x.load() + own[31])


def test_the_launchs_own_shared_bytes_stay_its_own(arch):
    a, c = whole(2, 16, 64)
    beside_dynamic[1, 32, None, 80](a, c, 2)
    np.testing.assert_array_equal(c, a + 40)
    limit = ox.Device()._context.backend.limits.shared_bytes
    with pytest.raises(ox.LaunchError, match="shared memory"):
        beside_dynamic[1, 32, None, limit - 4096 + 16](a, c, 2)


def test_an_old_gpu_is_told_what_it_lacks():
    with ox.Device("cpu", arch="sm_75"), pytest.raises(ox.CompileError, match="a pipeline needs sm_80") as refusal:
        beside_dynamic[1, 32, None, 80](*whole(2, 16, 64), 2)
    assert "tiles.pipeline" in str(refusal.value)


# ---- Products ----


@functools.cache
def product(threads, min_blocks=None):
    @ox.kernel(block=threads, min_blocks=min_blocks)
    def multiply(
        a: Slice2D[T], b: Slice2D[T], c: MutSlice2D[f32], n: Const[int], k: Const[int], held: Const[int]
    ) -> None:
        total = tiles.load(c, (0, 0), (128, n))
        windows = tiles.window(a, (0, 0), (128, k), (0, k)), tiles.window(b, (0, 0), (k, n), (k, 0))
        for x, y in tiles.pipeline(*windows, turns=3, stages=2):
            total = tiles.mma(x.load() if held else x, y.load() if held > 1 else y, total, tf32=True)
        tiles.store(c, (0, 0), total)

    return multiply


@pytest.mark.parametrize(
    ("dtype", "threads", "n", "k", "flipped", "held"),
    [
        (f16, 128, 64, 64, "", 0),
        (bf16, 256, 256, 32, "a", 0),
        (f16, 256, 48, 16, "", 0),
        (bf16, 128, 96, 128, "b", 0),
        (f16, 128, 32, 48, "ab", 0),
        (bf16, 64, 32, 32, "a", 1),
        (f16, 256, 32, 32, "b", 1),
        (f16, 128, 32, 64, "", 2),
        (f32, 128, 32, 16, "", 0),
        (f32, 256, 48, 32, "ab", 0),
        (f32, 128, 16, 64, "", 2),
    ],
)
def test_products_in_each_layout_and_swizzle(arch, dtype, threads, n, k, flipped, held):
    a, b, c = whole(120, 3 * k - 8, dtype=dtype), whole(3 * k - 8, n - 8, dtype=dtype), whole(120, n - 8, dtype=f32)
    expected = a.astype(f32) @ b.astype(f32) + c
    x, y = (
        DeviceBuffer.from_host(m.T.copy()).T if name in flipped else DeviceBuffer.from_host(m)
        for name, m in (("a", a), ("b", b))
    )
    product(threads)[1, threads](x, y, c, n, k, held)
    np.testing.assert_array_equal(c, expected)
    ptx = product(threads)[1, threads].compile(x, y, c, n, k, held, arch=arch).ptx
    assert ("wgmma.mma_async" if arch == "sm_90" and dtype is not f32 and threads > 64 else "mma.sync") in ptx


def test_tf32_rounds_to_nearest(arch):
    a, b, c = np.full((1, 1), 1 + 2.0**-11 + 2.0**-20, f32), np.ones((1, 1), f32), np.zeros((1, 1), f32)
    product(128)[1, 128](a, b, c, 32, 16, 0)
    assert c[0, 0] == 1 + 2.0**-10


@ox.kernel(block=128)
def chained(q: Slice2D[f16], k: Slice2D[f16], c: MutSlice2D[f32]) -> None:
    """Pipelines inside and after each other, whose copies are made by different means."""
    total = tiles.zeros((64, 32))
    for x in tiles.pipeline(tiles.window(q, (0, 0), (64, 32), (64, 0)), turns=2, stages=2):
        for y in tiles.pipeline(tiles.window(k, (0, 0), (32, 32), (32, 0)), turns=3):
            total = tiles.mma(tiles.mma(x, y.transpose()).astype(f16), y, total)
        total += x.load()
    for x in tiles.pipeline(tiles.window(k, (0, 0), (64, 32)), turns=1):
        total += x.load()
    tiles.store(c, (0, 0), total)


@pytest.mark.parametrize("offset", [0, 1])
def test_pipelines_nest_and_follow_each_other(arch, offset):
    q, k, c = whole(128, 32), whole(96, 40), np.zeros((64, 32), f32)
    chained[1, 128](q, DeviceBuffer.from_host(k)[:, offset : offset + 32], c)
    both, keys = q.astype(f32).reshape(2, 64, 32).sum(0), k[:, offset : offset + 32].astype(f32)
    np.testing.assert_array_equal(c, both @ keys.T @ keys + both + keys[:64])


@ox.kernel(block=128)
def nested(a: Slice2D[f16], c: MutSlice2D[f32], last: int, stops: Const[bool]) -> None:
    total = tiles.zeros((64, 32))
    for x in tiles.pipeline(tiles.window(a, (0, 0), (64, 32)), turns=2):
        for y in tiles.pipeline(tiles.window(a, (0, 0), (64, 32), (64, 0)), turns=4):
            total += x.load() * y.load()
            if stops and last == 0:
                break
    tiles.store(c, (0, 0), total)


@pytest.mark.parametrize(("stops", "used"), [(False, 4), (True, 1)])
def test_an_inner_pipeline_waits_for_the_copies_that_a_break_leaves(arch, stops, used):
    a, c = whole(256, 32), np.zeros((64, 32), f32)
    nested[1, 128](a, c, 0, stops)
    np.testing.assert_array_equal(c, 2 * a[:64] * a.astype(f32).reshape(4, 64, 32)[:used].sum(0))


def test_an_inner_pipeline_that_runs_out_has_no_copies_to_wait_for():
    a, c = whole(256, 32), np.zeros((64, 32), f32)
    sources = [nested[1, 128].compile(a, c, 0, stops, arch="compute_90").ptx for stops in (False, True)]
    assert sources[0].count("_wait.parity") < sources[1].count("_wait.parity")


@ox.kernel(block=96)
def three_warps(a: Slice2D[f16], b: Slice2D[f16], c: MutSlice2D[f32]) -> None:
    for x, y in tiles.pipeline(tiles.window(a, (0, 0), (48, 16)), tiles.window(b, (0, 0), (16, 16)), turns=1):
        tiles.store(c, (0, 0), tiles.mma(x, y))


def test_a_window_that_the_threads_cannot_share_evenly(arch):
    a, b, c = whole(48, 17), whole(17, 17), np.zeros((48, 16), f32)
    three_warps[1, 96](a, b, c)
    np.testing.assert_array_equal(c, a[:, :16].astype(f32) @ b[:16, :16].astype(f32))


@pytest.mark.parametrize("target", ["sm_86", "sm_100", "sm_120"])
def test_other_architectures_use_mma_sync(target):
    compiled = product(128)[1, 128].compile(
        whole(64, 64), whole(64, 64), whole(64, 64, dtype=f32), 64, 64, 0, arch=target
    )
    assert compiled.cubin and "mma.sync" in compiled.ptx and "wgmma.mma_async" not in compiled.ptx
    assert (TMA_LOAD in compiled.ptx) == (target != "sm_86")


@pytest.mark.parametrize(
    ("min_blocks", "n", "held", "by_groups"),
    [(2, 256, 0, False), (2, 192, 1, True), (8, 16, 0, False), (5, 32, 1, True)],
)
def test_a_product_assembles_with_however_few_registers(min_blocks, n, held, by_groups):
    a, b, c = whole(128, 48), whole(48, n), np.zeros((128, n), f32)
    compiled = product(256, min_blocks)[1, 256].compile(a, b, c, n, 16, held, arch="sm_90")
    assert compiled.cubin and ("wgmma.mma_async" in compiled.ptx) == by_groups


@pytest.mark.parametrize(
    ("dtype", "threads", "held", "loads"),
    [(f16, 128, 0, False), (f16, 128, 1, True), (f16, 64, 0, True), (f32, 128, 0, True)],
)
def test_tma_cannot_overtake_the_loads_from_the_stage_that_it_refills(dtype, threads, held, loads):
    """The sanitizer does not ask for these fences, but hardware does."""
    a, c = whole(64, 64, dtype=dtype), np.zeros((64, 64), f32)
    ptx = product(threads)[1, threads].compile(a, a, c, 16, 16, held, arch="compute_90").ptx
    opening, rest = ptx.rpartition("mbarrier.init")[2].split("bar.sync", 1)
    # A label ends the one lane's branch, so every thread runs the fence.
    assert re.search(r"\$L\w+:.*fence\.proxy\.async", opening, re.DOTALL)
    assert ("fence.proxy.async" in rest[: rest.index("mbarrier.arrive.shared")]) == loads


@ox.kernel(block=96)
def chosen(a: Slice2D[T], c: MutSlice2D[f32], rounds: int) -> None:
    """Whole tiles that meet at labels, on a number of warps that is no power of two, after static shared memory."""
    own = ox.SharedArray(f32, 96)
    own[ox.thread.idx.x] = 1
    block.sync()
    x, y = tiles.zeros((96, 96)), tiles.full((96, 96), own[5])
    for staged in tiles.pipeline(tiles.window(a, (0, 0), (96, 96)), turns=rounds, stages=1):
        factor = staged.transpose().load() if rounds > 2 else staged.load()
        x, y = y, tiles.mma(staged, factor, x, tf32=True)
    tiles.store(c, (0, 0), x - 2 * y)


@pytest.mark.parametrize("dtype", [bf16, f32])
def test_tiles_are_chosen_and_swapped_whole(arch, dtype):
    a, c = whole(96, 96, dtype=dtype), np.zeros((96, 96), f32)
    wide = a.astype(f32)
    for rounds, expected in [(0, -2), (2, -wide @ wide - 2), (3, 1 - 3 * wide @ wide.T)]:
        chosen[1, 96](a, c, rounds)
        np.testing.assert_array_equal(c, expected)


def test_the_assembler_pads_static_shared_memory_up_to_the_first_stage():
    a, c = whole(96, 96, dtype=bf16), np.zeros((96, 96), f32)
    # Two tiles, two buffers for each warp's stores, and the two barriers of the one stage.
    assert chosen[1, 96].compile(a, c, 1, arch="sm_90").shared_bytes == 1024 + 2 * a.nbytes + 2 * 3 * 2048 + 16


def test_the_driver_takes_the_maps_and_the_shared_memory(standin):
    a, b, c = whole(128, 192), whole(192, 256), np.zeros((128, 256), f32)
    with ox.Device("cuda:0"):
        product(256)[1, 256](a, b, c, 256, 64, 0)
    np.testing.assert_array_equal(c, a.astype(f32) @ b.astype(f32))
