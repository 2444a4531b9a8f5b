"""Tensor cores, asynchronous copies and clusters, checked on PTX from Triton: code known to be right on GPUs."""

import random
import re

import numpy as np
import pytest

from oxide.errors import SanitizerError
from oxide.ptx import toolchain
from oxide.ptx.syntax import PtxError
from oxide.ptx.translate import translate
from tests.ptx.hopper import aligned
from tests.ptx.test_refusals import mangle
from tests.ptx.triton_kernels import FOLDER, fixture

NAMES = sorted(path.name.partition(".")[0] for path in FOLDER.iterdir())
REGISTERS = {"r": "b32", "rd": "b64", "rs": "b16", "p": "pred"}


def integers(shape, dtype, seed):
    """Small enough that every product and sum here is exact, even in f16."""
    return aligned(shape, dtype, np.random.default_rng(seed).integers(-2, 3, shape))


def product(kernel, **options):
    """No tile divides these sizes, and the loop goes round each ring of stages more than once."""
    constants = {"BM": 64, "BN": 64, "BK": 32, "ORDER": "nn"} | kernel.constants
    m, n, k = constants["BM"] + 16, constants["BN"] + 16, 7 * constants["BK"] + 16
    a, b = integers((m, k), kernel.dtype(0), 0), integers((k, n), kernel.dtype(1), 1)
    stored = [x.T if order == "t" else x for x, order in zip((a, b), constants["ORDER"], strict=True)]
    c = aligned((m, n), kernel.dtype(2), 99)
    kernel((2, 2), *(aligned(x.shape, x.dtype, x) for x in stored), c, *(m, n, k)[6 - len(kernel.types) :], **options)
    return np.array_equal(c, (a.astype(np.float64) @ b.astype(np.float64)).astype(c.dtype))


def attention(kernel, **options):
    q, k, v = (np.random.default_rng(0).normal(size=(3, 128, 32)) / 2).astype(np.float16)
    out = np.zeros_like(q)
    kernel((2,), q, k, v, out, 128, **options)
    weights = np.exp2(q.astype(np.float64) @ k.astype(np.float64).T)
    return np.allclose(out, weights / weights.sum(1, keepdims=True) @ v, rtol=0, atol=1e-3)


def every_layout(kernel, **options):
    a, b = integers((2, 64, 64), np.float16, 0)
    c = np.zeros((64, 64), np.float32)
    kernel((1,), a, b, c, **options)
    return np.array_equal(c, 8 * (a.astype(np.float64) @ b))


def left_in_registers(kernel, **options):
    a, b, c = (integers((64, 64), kernel.dtype(position), position) for position in range(3))
    kernel((1,), a, b, c, **options)
    return np.array_equal(c, a.astype(np.float64) @ b.astype(np.float64).T)


def add_box(kernel, **options):
    source, target = integers((3, 2, 5, 2, 12), np.float32, 0), integers((2, 3, 3, 2, 8), np.float32, 1)
    expected = target.copy()
    expected[1:, :2, 1:, :1, 4:] += source[:1, :, :2, 1:, :4]
    kernel((1,), source, target, -1, **options)
    return np.array_equal(target, expected)


def row_sums(kernel, **options):
    x, out = integers((3, 1024), np.float32, 0), np.zeros((3, 1024), np.float32)
    kernel((3,), x, out, **options)
    return np.array_equal(out, x - x.sum(1, keepdims=True))


def multicast(kernel, **options):
    x, out = integers((96, 64), np.float16, 0), np.zeros((96, 64), np.float16)
    kernel((3,), x, out, **options)
    return np.array_equal(out, x)


def is_right(name, **options):
    kernel = fixture(name)
    return globals()["product" if kernel.entry.endswith("product") else kernel.entry](kernel, **options)


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_numpy_and_the_sanitizer_finds_nothing(name):
    for seed in (None, 1):
        assert is_right(name, sanitize=True, seed=seed)


@pytest.mark.parametrize("name", ["mma_attention", "wgmma_attention", "specialised", "tma_f16_cluster", "cluster_sum"])
def test_it_matches_numpy_on_the_plain_device(name):
    assert is_right(name)


def mutated(name, pattern, replacement=""):
    ptx, count = re.subn(pattern, replacement, fixture(name).ptx)
    assert count
    return ptx


WAIT = r"mbarrier.try_wait.*", "setp.eq.b32 complete, 0, 0;"


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mma_tf32", (r"cp.async.wait_group 2;",)),
        ("mma_f64", (r"cp.async.wait_group 2;", "cp.async.wait_group 3;")),
        ("multicast", WAIT),
        ("tma_f16_nt_32", (r"cp.async.bulk.wait_group.*",)),
        ("mma_f16_sums", (r"\.x4\.shared", ".x4.trans.shared")),
        ("mma_e4m3_e5m2", ("e4m3.e5m2", "e5m2.e4m3")),
        ("wgmma_e5m2_e4m3_registers", ("e5m2.e4m3", "e5m2.e5m2")),
        ("wgmma_layouts", (str((2 << 62) + (32 << 32) - 2**64), str((2 << 62) + (16 << 32) - 2**64))),
    ],
)
def test_a_missing_wait_or_a_changed_layout_gives_a_wrong_result(name, change):
    assert not is_right(name, ptx=mutated(name, *change))


def test_the_swizzle_of_the_map_must_be_that_of_the_code(monkeypatch):
    monkeypatch.setitem(fixture("multicast").maps[0], "swizzle", 0)
    assert not is_right("multicast", sanitize=True)


@pytest.mark.parametrize(
    ("name", "change", "report"),
    [
        ("mma_f64", (r"cp.async.wait_group 2;",), "data race.*starts a copy that writes it.* reads it"),
        ("multicast", WAIT, "data race.*starts a copy that writes it"),
        ("multicast", (r"@\S+ fence.mbarrier_init.*",), "may be used before it is initialised"),
        ("wgmma_f16_nn", (r"wait_group.sync.aligned 1", "wait_group.sync.aligned 2"), "wgmma that reads it.*copy"),
        ("wgmma_f16_nn", (r"wgmma.wait_group.sync.aligned 0;",), "a register is used while a wgmma has it"),
        ("wgmma_f16_sums", (r"fence.proxy.*",), "missing proxy fence"),
        ("wgmma_f16_sums", (r"wgmma.fence.*",), "lacks a `wgmma.fence`"),
        ("tma_f16_nt_32", (r"fence.proxy.*",), "missing proxy fence"),
        ("cluster_sum", (r"barrier.cluster.wait.aligned;\nret", "ret"), "may have ended"),
    ],
)
def test_the_sanitizer_catches_what_is_taken_out(name, change, report):
    with pytest.raises(SanitizerError, match=f"(?s){report}"):
        is_right(name, ptx=mutated(name, *change), sanitize=True)


def test_mangled_ptx_is_refused_or_becomes_valid_c():
    rng, accepted = random.Random(0), set()
    lines = {line for name in NAMES for line in fixture(name).ptx.splitlines() if len(line) < 200}
    special = {
        re.sub(r"\d+\b", "", line): line
        for line in sorted(lines)
        if re.match(r"(@\S+ )?(\w*mma|\w+matrix|cp\.|mbarrier|elect|mapa|fence|barrier\.c|setmax)", line)
    }
    registers = "".join(f".reg .{type} %{name}<999>;" for name, type in REGISTERS.items())
    for line in list(special.values()) * 30:
        text = mangle(re.findall(r"\s+|\.?[\w$%:]+|.", line), rng)
        try:
            translate(ptx := f".version 9.0 .entry k() {{ {registers} .reg .pred complete; {text} }}", "k")
            accepted.add(text)
        except PtxError as error:
            assert 10 < len(str(error)) < 500, ptx
    assert 20 < len(accepted) < 15 * len(special)
    ptx = f".version 9.0 .entry k() {{ {registers} .reg .pred complete; {' '.join(sorted(accepted))} }}"
    assert toolchain.compile_library(translate(ptx, "k", sanitize=True).source, ["-nostdlib"]).startswith(b"\x7fELF")
