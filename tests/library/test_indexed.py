"""`take`, `segment_sum` and `dot`, against NumPy."""

import itertools

import numpy as np
import pytest

import oxide as ox
from oxide import DeviceBuffer, library
from tests.support.numerics import assert_same, misaligned

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def sanitized():
    with ox.Device("cpu", sanitize=True):
        yield


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_take(axis):
    x, indices = rng.normal(size=(5, 6, 8)).astype(ox.f32), rng.integers(0, 5, (3, 40), ox.i32)
    for source in (x, misaligned(x), DeviceBuffer.from_host(x.T.copy()).T):
        assert_same(library.take(source, indices, axis), np.take(x, indices, axis))
    assert_same(library.take(x, indices[:0], axis), np.take(x, indices[:0], axis))


def test_take_moves_structs_at_one_index():
    @ox.struct
    class Pair:
        a: ox.i32
        b: ox.f32

    x = DeviceBuffer.from_host([Pair(1, 2.5), Pair(3, 4.5)], Pair)
    assert library.take(x, np.uint8(1)).to_host().tolist() == (3, 4.5)


@pytest.mark.parametrize("index", [np.int64(-1), np.int64(3), np.uint64(2**63)])
def test_an_index_out_of_range_is_a_fault(index):
    with pytest.raises(ox.KernelFault, match=f"index {index} is out of range for an axis of length 3") as caught:
        library.take(np.ones((3, 4), ox.f32), np.array([0, index], index.dtype), axis=0)
    assert __file__ in str(caught.value) and str(caught.value).endswith("one less than that length")


@pytest.mark.parametrize(("rows", "rest"), [(0, ()), (300, (2, 5)), (3000, (9,)), (70_000, ())])
def test_segment_sum_with_empty_short_and_long_segments(rows, rest):
    x = rng.integers(-9, 9, (rows, *rest), ox.i32)
    cuts = [1, 1, 2, 127, 128, 256, 256, 700, 1024, 16_000, 66_000, rows - 1, *rng.integers(0, 300, 40)]
    starts = np.sort(np.clip(cuts, 0, rows))
    expected = np.array([x[a:b].sum(0) for a, b in itertools.pairwise(starts)])
    assert_same(library.segment_sum(x, ox.Offsets(starts)), expected)
    assert_same(library.segment_sum(x, np.array([0, rows])), x.sum(0)[None])
    assert library.segment_sum(x, starts[:1]).shape == (0, *rest)


def test_a_nan_stays_in_its_segment():
    x = np.ones(2000, ox.f16)
    x[[0, 640, 1999]] = np.nan
    assert_same(library.segment_sum(x, np.array([1, 640, 641, 1999])), np.array([639, np.nan, 1358], ox.f16))


def test_segments_are_read_once_however_skewed():
    x = DeviceBuffer.zeroed(1 << 18, ox.f32)
    for starts in (np.arange(0, len(x) + 1, 100), np.array([0, 5, len(x)])):
        offsets = ox.Offsets(starts.astype(ox.i32))
        with ox.Device("cpu"), ox.profile() as found:
            library.segment_sum(x.to_host(), offsets.to_host())
        sums = [kernel for kernel in found.kernels if kernel.name.startswith("sum_")]
        assert x.nbytes * 0.99 <= 32 * sum(kernel.distinct_sectors for kernel in sums) <= 1.1 * x.nbytes


def test_bad_offsets():
    x = np.ones(10, ox.f32)
    with pytest.raises(ox.KernelFault, match="offset 11 is beyond the 10 rows"):
        library.segment_sum(x, np.array([0, 11]))
    for starts in ([0, 5, 3], [-1, 5]):
        with pytest.raises(ox.OxideError, match="offsets"):
            library.segment_sum(x, np.array(starts)).to_host()
    with pytest.raises(ValueError, match="one more element than there are segments"):
        library.segment_sum(x, np.zeros(0, ox.i32))
    with pytest.raises(ValueError, match="`offsets` must hold integers"):
        library.segment_sum(x, x)


@pytest.mark.parametrize("length", [0, 5, 1001, 100_000])
def test_dot(length):
    a, b = rng.integers(-3, 4, (2, length)).astype(ox.f32)
    assert_same(library.dot(a, b), np.dot(a, b))


def test_dot_of_halves_can_be_wide_and_needs_vectors():
    x = np.full(100, 100, ox.f16)
    assert library.dot(x, x, out=np.zeros((), ox.f32)).to_host() == 1e6
    with pytest.raises(ValueError, match="give them one length"):
        library.dot(x, x[1:])
    with pytest.raises(ValueError, match="use matmul"):
        library.dot(x[None], x[None])


def test_a_graph_captures_all_three():
    x, rows = DeviceBuffer.zeroed(1000, ox.f32), DeviceBuffer.from_host(np.arange(1000)[::-1])
    starts, moved = ox.Offsets([0, 1, 1000]), DeviceBuffer.zeroed(1000, ox.f32)
    sums, total = DeviceBuffer.zeroed(2, ox.f32), DeviceBuffer.zeroed((), ox.f32)
    with ox.Graph() as graph:
        library.segment_sum(library.take(x, rows, out=moved), starts, out=sums)
        library.dot(sums, sums, out=total)
    x.copy_from(np.arange(1000, dtype=ox.f32) % 2)
    graph.replay()
    assert total.to_host() == 1 + 499**2
