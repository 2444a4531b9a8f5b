"""The matrix instructions that test_triton.py does not reach, with fragments laid out as the PTX manual says."""

import functools

import ml_dtypes
import numpy as np
import pytest

from oxide.profiler.roofline import GPUS, Gpu, estimate
from oxide.ptx.profiling import Counts, ProfiledProgram, total
from tests.ptx.harness import launch
from tests.ptx.hopper import Cases, aligned, compiled
from tests.ptx.test_triton import is_right
from tests.ptx.triton_kernels import fixture

DTYPES = {
    **{"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32, "f64": np.float64},
    **{"s8": np.int8, "u8": np.uint8, "s32": np.int32, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2},
}
# The shape, and the types of D, A and B.
FORMS = [
    (16, 8, "f32", "f16", "f16"),
    (16, 8, "f16", "f16", "f16"),
    (16, 8, "f32", "bf16", "bf16"),
    (16, 4, "f32", "tf32", "tf32"),
    (8, 16, "s32", "u8", "s8"),
    (16, 16, "s32", "s8", "u8"),
    (16, 32, "satfinite.s32", "u8", "u8"),
    (16, 4, "f64", "f64", "f64"),
    (16, 16, "f64", "f64", "f64"),
    (16, 32, "f32", "e4m3", "e5m2"),
    (16, 32, "f32", "e5m2", "e4m3"),
]


def fragments(matrix, per_lane):
    """Lane by lane: of every 8 rows and `4 * per_lane` columns, with the rows first, it has a run of one row."""
    return matrix.reshape(-1, 8, matrix.shape[1] // (4 * per_lane), 4, per_lane).transpose(1, 3, 2, 0, 4).copy()


@functools.cache
def mma_kernel():
    cases = []
    for number, (m, k, d, a, b) in enumerate(FORMS):
        word, kind = (8, "d") if a == "f64" else (4, "r")
        sums = m * 8 * np.dtype(DTYPES[d[-3:]]).itemsize // 32 // word
        counts = [sums, *(size * k * np.dtype(DTYPES[a]).itemsize // 32 // word for size in (m, 8))]
        slots = iter(range(99))
        lists = [f"{{{', '.join(f'%{next(slots)}' for _ in range(count))}}}" for count in counts]
        cells = [
            f'"{"+" * (name == "c")}{kind}"((({"double" if word == 8 else "u32"} *){name})[T * {count} + {n}])'
            for name, count in zip("cab", counts, strict=True)
            for n in range(count)
        ]
        text = f"mma.sync.aligned.m{m}n8k{k}.row.col.{d}.{a}.{b}.{d[-3:]} {', '.join(lists)}, {lists[0]};"
        cases.append(f'if (form == {number}) ASM("{text}" : {", ".join(cells[:sums])} : {", ".join(cells[sums:])});')
    return compiled(f"KERNEL k(void *a, void *b, void *c, int form) {{ {' '.join(cases)} }}")


def multiply(form, a, b, c):
    """The result's fragments."""
    c, a, b = (x.astype(DTYPES[type.rpartition(".")[2]]) for x, type in zip((c, a, b), form[2:], strict=True))
    per_word = max(4 // a.itemsize, 1)
    out = fragments(c, 2)
    launch(mma_kernel(), 1, 32, fragments(a, per_word), fragments(b.T, per_word), out, FORMS.index(form))
    return out


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_mma(form):
    m, k, _, *types = form
    rng = np.random.default_rng(0)
    ranges = [{"u8": (0, 256), "s8": (-128, 128)}.get(type, (-8, 9)) for type in types]
    a, b, c = rng.integers(*ranges[0], (m, k)), rng.integers(*ranges[1], (k, 8)), rng.integers(-99, 99, (m, 8))
    assert np.array_equal(multiply(form, a, b, c), fragments(a @ b + c, 2))


def test_mma_at_the_edges_of_its_types():
    column = np.resize([2.0**-24, -(2.0**-15), 65504, np.inf, np.nan, -0.5], (16, 1))
    halves, expected = np.pad(column, ((0, 0), (0, 7))), fragments(np.repeat(column, 8, 1), 2)
    assert np.array_equal(multiply(FORMS[0], halves, np.ones((8, 8)), np.zeros((16, 8))), expected, equal_nan=True)
    truncated = multiply(FORMS[3], np.full((16, 4), 1 + 2**-10 + 2**-11 + 2**-12), np.ones((4, 8)), np.zeros((16, 8)))
    assert (truncated == 4 + 2**-8).all()
    assert (multiply(FORMS[6], np.ones((16, 32)), np.ones((32, 8)), np.full((16, 8), 2**31 - 9)) == 2**31 - 1).all()


@pytest.mark.parametrize("form", FORMS[-2:], ids=str)
def test_mma_reads_every_8_bit_float(form):
    for codes in np.arange(256, dtype=np.uint8).reshape(16, 16, 1):
        a = np.where(np.eye(16, 32, dtype=bool), codes, np.uint8(0)).view(DTYPES[form[3]])
        expected = fragments(np.repeat(codes.view(a.dtype).astype(np.float32), 8, 1), 2)
        assert np.array_equal(multiply(form, a, np.ones((32, 8)), np.zeros((16, 8))), expected, equal_nan=True)


def test_moving_matrices():
    ptx = compiled(r"""KERNEL k(u32 *in, u32 *out) {
        __shared__ __align__(16) u32 tile[2][32];
        u32 x = in[T], y = in[32 + T], *row = T < 16 ? tile[0] + 4 * (15 - T) : (u32 *)tile + 1, lane, elected;
        ASM("stmatrix.sync.aligned.m8n8.x2.trans.b16 [%0], {%1, %2};" :: "l"(row), "r"(x), "r"(y));
        __syncwarp();
        out[T] = tile[0][T], out[32 + T] = tile[1][T];
        ASM("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];" : "=r"(out[64 + T]), "=r"(out[96 + T]) : AT(row));
        ASM("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];" : "=r"(out[128 + T]) : AT(row));
        ASM("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out[160 + T]) : "r"(y));
        if (T < 8) return;
        ASM("{.reg .pred p; elect.sync %0|p, 0xffffff00; selp.u32 %1, 1, 0, p;}" : "=r"(lane), "=r"(elected) :);
        out[192 + T] = lane | elected << 16;
    }""")  # noqa: E501
    x, y = squares = aligned((2, 8, 8), np.uint16, np.arange(128).reshape(2, 8, 8))
    launch(ptx, 1, 32, squares, out := aligned((7, 8, 8), np.uint16), sanitize=True)
    assert np.array_equal(out[:6], [y.T[::-1], x.T[::-1], x.T, y.T, x, y.T])
    assert out[6].reshape(32, 2)[8:].tolist() == [[8, 1]] + [[8, 0]] * 23


# Every element of A and B is 1, so a product adds 16.
WGMMA = """\
__shared__ __align__(1024) Int tile[256];
__shared__ u64 empty;
#define PIN asm volatile("" : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3) :: "memory")
#define WGMMA(a, options) ASM("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, " a ", %4, 1, " options ";" : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3) : "l"(descriptor), "r"(ones))
float d0 = a[0], d1 = 0, d2 = 0, d3 = 0;
u32 ones = 0x3c003c00 * a[0];
u64 descriptor = at(tile) / 16 + (8 << 16) + (CASE(varying) && T == 99) + ((u64)CASE(base_offset) * 8193 << 49) + 9000 * CASE(outside);
if (T < 64 && !CASE(unwritten)) tile[T] = ones;
if (T == 0) init(&empty, 1);
proxy_fence();
if (CASE(warp_sync)) __syncwarp(); else __syncthreads();
if (T == 128 && (CASE(released) || CASE(released_early))) wait(&empty, 0), tile[0] = 0;
if (T >= 128 || (CASE(three_warps) && T >= 96)) return;
PIN; PTX("wgmma.fence.sync.aligned;");
if (CASE(unfenced)) { PIN; d1 = d0 * 3; }
WGMMA("%4", "1, 1, 0, 0");
WGMMA("{%5, %5, %5, %5}", "-1, 1, 0");
WGMMA("%4", "-1, -1, 0, 0");
if (!CASE(uncommitted)) PTX("wgmma.commit_group.sync.aligned;");
if (T == 0 && CASE(released_early)) arrive(&empty);
if (T == 0 && CASE(changed)) tile[0] = 0;
if (CASE(peeks)) b[128 + T] = d2;
PTX("wgmma.wait_group.sync.aligned 0;"); PIN;
if (T == 0 && CASE(released)) arrive(&empty);
b[T] = d0 + d1 + d2 + d3;
"""  # noqa: E501


@pytest.fixture(scope="module")
def wgmma(tmp_path_factory):
    return Cases(WGMMA, tmp_path_factory.mktemp("wgmma"), 1, 160)


def test_wgmma_negates_either_operand(wgmma):
    assert (wgmma.run()[:128] == 1 + 4 * 16).all()


@pytest.mark.parametrize(
    ("case", "report"),
    [
        ("peeks", "a register is used while a wgmma has it"),
        ("uncommitted", "a register is used while a wgmma has it"),
        ("changed", "shared memory changed while a wgmma was reading it"),
        ("three_warps", "some of its four warps"),
        ("varying", "different descriptors"),
        ("base_offset", "has a base offset"),
        ("outside", "out-of-bounds"),
    ],
)
def test_the_plain_device_reports_a_misused_wgmma(wgmma, case, report):
    assert report in wgmma.report(case)


@pytest.mark.parametrize(
    ("case", "report"),
    [
        *((case, "clean") for case in ("", "released")),
        ("peeks", r"starts the wgmma.*WGMMA.*uses the register.*b\[128 \+ T\] = d2"),
        ("unfenced", r"lacks a `wgmma.fence`.*WGMMA.*has changed one of its registers.*d1 = d0 \* 3"),
        ("changed", r"data race.*wgmma that reads it.*WGMMA.*tile\[0\] = 0"),
        ("released_early", r"data race.*wgmma that reads it.*wait\(&empty"),
        ("warp_sync", "data race.*wgmma that reads it"),
        ("unwritten", "unwritten memory"),
        ("outside", "out-of-bounds"),
    ],
)
def test_the_sanitizer_follows_wgmma(wgmma, case, report):
    wgmma.check(case, report)


def profile(name):
    profiled = ProfiledProgram(fixture(name).ptx, fixture(name).entry)
    assert is_right(name, program=profiled.program)
    return total(profiled.take().lines.values())


def test_the_profiler_counts_products_and_the_bytes_that_copies_move():
    # 2 x 2 tiles of 64 x 16, and 8 steps of 16, cover a product of 80 x 32 x 128.
    counts = profile("tma_f16_nt_32")
    assert (counts.tensor_operations, counts.f32_operations) == (2 * 128 * 32 * 128, 0)
    assert (counts.bytes_loaded, counts.bytes_stored) == (2 * 2 * (80 + 32) * 128, 2 * 80 * 32)
    assert (counts.global_loads, counts.global_stores, counts.bytes_moved) == (4 * 8 * 2, 4, counts.bytes_used)
    assert counts.bank_conflicts == 0 < counts.shared_passes
    # Here the tiles are 32 x 32, and 8 steps of 32 cover 48 x 48 x 240.
    counts = profile("mma_f16_sums")
    assert (counts.tensor_operations, counts.bytes_loaded) == (2 * 64 * 64 * 256, 2 * 2 * (48 + 48) * 240)
    assert profile("multicast").bytes_loaded == 2 * 96 * 64


def test_the_roofline_runs_tensor_cores_beside_the_other_units():
    counts = Counts(f32_operations=10**12, tensor_operations=989 * 10**12)
    assert estimate(GPUS["H100"], counts, 0).arithmetic == 1
    assert estimate(Gpu("without", 1, 1, 1, 1, 1), counts, 0).arithmetic == 989
