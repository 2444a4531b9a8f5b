"""`attention`, by each architecture's path, against float64 NumPy."""

import importlib
import itertools
import math

import numpy as np
import pytest

import oxide as ox
from benchmarks import attention as benchmark
from benchmarks import sass, tensor_cores
from oxide import DeviceBuffer, bf16, f16, f32, f64, library
from oxide.library import attention_plans
from oxide.target import ARCHITECTURES
from tests import standin
from tests.support.numerics import misaligned

pytestmark = pytest.mark.filterwarnings("error::oxide.ProofWarning")
rng = np.random.default_rng(0)
TOLERANCES = {bf16: 2e-2, f16: 3e-3, f32: 1e-5, f64: 1e-13}


def operands(dtype, batch=1, heads=(2, 1), lengths=(130, 200), features=(32, 32)):
    shapes = [(heads[0], lengths[0], features[0]), (heads[1], lengths[1], features[0])]
    shapes.append((heads[1], lengths[1], features[1]))
    return [rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def exact(q, k, v, causal=False, scale=None):
    k, v = (x.astype(f64).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.astype(f64) @ k.swapaxes(2, 3) * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    shares = np.exp(scores - scores.max(3, keepdims=True))
    return shares / shares.sum(3, keepdims=True) @ v


def check(q, k, v, causal=False, scale=None):
    got = library.attention(q, k, v, causal, scale).to_host()
    assert got.dtype == q.dtype
    np.testing.assert_allclose(got.astype(f64), exact(q, k, v, causal, scale), atol=TOLERANCES[q.dtype.type], rtol=0)


@pytest.fixture(params=["sm_80", "sm_90", "gpu"])
def arch(request):
    if request.param == "gpu" and not standin.has_real_gpu():
        pytest.skip("there is no GPU")
    with ox.Device("cuda:0") if request.param == "gpu" else ox.Device("cpu", arch=request.param, sanitize=True):
        yield


@pytest.fixture
def hopper():
    with ox.Device("cpu", arch="sm_90"):
        yield


def test_ragged_lengths_and_features_with_shared_heads(arch):
    for lengths in (130, 200), (200, 70):
        q, k, v = operands(f16, 2, (4, 2), lengths, (24, 32))
        check(np.ascontiguousarray(q.swapaxes(1, 2)).swapaxes(1, 2), k, v, causal=True)


def test_the_overlapped_schedule(monkeypatch):
    monkeypatch.setattr(attention_plans, "_WORTH_OVERLAPPING", 0)
    with ox.Device("cpu", arch="sm_90", sanitize=True):
        check(*operands(bf16, 1, (1, 1), (520, 500), (32, 40)), causal=True)


def test_decoding_splits_the_keys_and_gives_the_same_bits_again(arch):
    q, k, v = operands(f16, 2, (8, 2), (3, 600))
    check(q[:, :, :1], k, v)
    scattered = DeviceBuffer.from_host(q.swapaxes(1, 2).copy()).transpose(0, 2, 1, 3)
    check(q, k, v)
    np.testing.assert_array_equal(library.attention(scattered, k, v).to_host(), library.attention(q, k, v).to_host())


def test_a_graph_captures_every_layout(hopper):
    q, k, v = operands(f16, 2, (8, 2), (3, 100))
    buffers = [DeviceBuffer.from_host(x.swapaxes(1, 2).copy()).transpose(0, 2, 1, 3) for x in (q * 0, k, v, q)]
    with ox.Graph() as graph:
        library.attention(*buffers[:3], out=buffers[3])
    buffers[0].copy_from(q)
    graph.replay()
    np.testing.assert_allclose(buffers[3].to_host(), exact(q, k, v), atol=3e-3)


def test_any_strides_and_alignment(hopper):
    q, k, v = operands(f16, 1, (2, 2), (20, 70), (17, 9))
    check(misaligned(q), np.asfortranarray(k), v[:, :, ::-1], causal=True)


def test_every_gpu_has_a_tiling_for_any_features():
    widths = attention_plans._WIDTHS
    for gpu, rows, width, value_width in itertools.product(set(ARCHITECTURES) - {75}, (1, 500), widths, widths):
        choices = attention_plans.tilings(rows, 5000, value_width, gpu)
        assert min(one.shared_bytes(width, value_width) for one in choices) <= ARCHITECTURES[gpu].shared_bytes


@pytest.mark.parametrize(("dtype", "gpu", "features"), [(f64, "sm_90", (260, 140)), (f16, "sm_75", (16, 16))])
def test_the_plain_path(dtype, gpu, features):
    with ox.Device("cpu", arch=gpu, sanitize=True):
        check(*operands(dtype, 2, (4, 2), (37, 45), features), causal=dtype is f64)


@pytest.mark.parametrize("scale", [0, -0.3, 1, 2.5])
def test_any_scale(hopper, scale):
    check(*operands(f16, lengths=(5, 100)), scale=scale)


@pytest.mark.parametrize("keys", [200, 600])
def test_huge_scores_pick_one_value(hopper, keys):
    q, k, v = operands(f16, lengths=(30, keys))
    rising = np.geomspace(1, 10000, keys)[:, None]
    check(q * f16(10000), (k * rising).astype(f16), v)


@pytest.mark.parametrize("dtype", [f16, f32])
def test_a_score_of_minus_infinity_masks_its_key_and_a_nan_spoils_only_its_query(hopper, dtype):
    q, k, v = operands(dtype, lengths=(5, 600))
    q[..., 0], k[:, :, :300, 0], q[0, 1, 2, 3] = 1, -np.inf, np.nan
    check(q, k, v)


def test_empty_axes(hopper):
    for options in {"batch": 0}, {"heads": (0, 0)}, {"heads": (0, 2)}, {"lengths": (0, 5)}, {"features": (8, 0)}:
        q, k, v = operands(f16, **options)
        assert library.attention(q, k, v).shape == (*q.shape[:3], v.shape[3])
    np.testing.assert_array_equal(library.attention(*operands(f16, lengths=(3, 0))).to_host(), np.zeros((1, 2, 3, 32)))
    check(*operands(f16, lengths=(3, 5), features=(0, 4)))


@pytest.mark.parametrize(("batch", "heads"), [(5, (2, 1)), (2, (6, 3)), (2, (14, 2))])
def test_more_heads_than_a_grid_can_number(hopper, monkeypatch, batch, heads):
    monkeypatch.setattr(attention_plans, "_MOST_BLOCKS", 5)
    check(*operands(f32, batch, heads, (3, 4), (4, 4)))


def test_it_means_what_torch_means(hopper):
    torch = pytest.importorskip("torch")
    for lengths in (5, 9), (9, 5):
        q, k, v = map(torch.from_numpy, operands(f32, 2, (4, 2), lengths, (8, 3)))
        theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        np.testing.assert_allclose(library.attention(q, k, v, causal=True).to_host(), theirs, atol=1e-5)


@pytest.mark.skipif(sass.disassembler() is None, reason="nvdisasm is missing")
def test_the_main_loop_is_short_and_its_softmax_overlaps_a_product():
    kernel = benchmark.planned(benchmark.LONG).compiled
    code = tensor_cores.code_of(kernel)
    loop = benchmark.main_loop(code.everything)
    assert loop.instructions <= 260 and loop.overlapped == loop.exponentials >= 64
    assert (code.spilled_bytes, code.warnings) == (0, []) and "setmaxnreg" in kernel.ptx


@pytest.mark.parametrize("batch", [1, 9, 20])
def test_decoding_fills_the_gpu(batch):
    waves = benchmark.planned(benchmark.DECODING._replace(batch=batch, features=32)).blocks / 132
    assert waves >= 0.9 * math.ceil(waves)


def test_the_benchmark_checks_and_times_both_sides(hopper):
    pytest.importorskip("torch")
    (result,) = benchmark.race("cpu", [benchmark.Problem(1, 2, 1, 1, 300, False, 32)], rounds=1, repeats=1)
    assert result.baseline_name == "torch" and result.value > 0


@pytest.mark.parametrize("name", ["attention_backward", "paged_decode"])
def test_an_example_is_right_and_clean_as_sm_80_too(name, capsys):
    pytest.importorskip("torch")
    with ox.Device("cpu", arch="sm_80", sanitize=True):
        importlib.import_module(f"examples.{name}").main()
    assert "match torch's" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda q, k, v: (q[0], k, v), "needs four axes"),
        (lambda q, k, v: (q, k[:1], v[:1]), "batches differ"),
        (lambda q, k, v: (q, k, v[:, :, 1:]), "not every key has one value"),
        (lambda q, k, v: (q[..., 1:], k, v), "differ in their features"),
        (lambda q, k, v: (q[:, 1:], k, v), "3 heads of queries cannot share 2"),
        (lambda q, k, v: (q, k[:, :0], v[:, :0]), "cannot share 0"),
        (lambda q, k, v: (q, k, v.astype(f32)), "`v` holds f32"),
        (lambda q, k, v: (q.astype(np.int32), k, v), "`q` must hold"),
        (lambda q, k, v: (q, k, v, "yes"), "causal"),
        (lambda q, k, v: (q, k, v, False, "1"), "`scale` must be a number"),
    ],
)
def test_bad_input_is_explained(change, words):
    with pytest.raises(ox.OxideError, match=words):
        library.attention(*change(*operands(f16, 2, (4, 2), (3, 4))))
