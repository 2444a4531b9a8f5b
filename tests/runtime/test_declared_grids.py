"""`grid=`, and calls with no brackets."""

import pickle

import numpy as np
import pytest

import oxide as ox
from oxide import DeviceBuffer, DisjointSlice, MutSlice, Slice, block, grid, i32, thread
from oxide.errors import ArgumentError
from oxide.experimental import autotune
from tests.support.programs import define

SCALE = 1


@ox.kernel(block=4, grid=lambda n: n // 4, requires=lambda n: n % 4 == 0)
def planes(n: int, out: MutSlice[i32], first: i32 = 0) -> None:
    for channel in range(3):
        out[channel * n + thread.index_1d()] = first + channel


@ox.kernel(block=(2, 2), grid=(3, 2))
def board(out: MutSlice[i32]) -> None:
    widths = ox.LocalArray(i32, grid.dim.x)
    widths[0] = len(widths) * 2
    x, y = block.idx.x * 2 + thread.idx.x, block.idx.y * 2 + thread.idx.y
    out[y * 6 + x] = widths[0]


@ox.kernel(block=1, grid=lambda out: (out.shape[1] * SCALE, len(out)))
def sizes(out: ox.MutSlice2D[i32]) -> None:
    if block.idx.x < out.shape[1]:
        out[block.idx.y, block.idx.x] = grid.dim.x * 10 + grid.dim.y


def test_a_call_computes_its_grid_each_time(device):
    out = DeviceBuffer.zeroed(24, i32)
    for n in (8, 8, 8, 4, 4, 4, 8, 4, 0, 8):
        out.fill(-1)
        planes(n, out)
        assert out.to_host().tolist() == [*np.repeat(range(3), n), *[-1] * (24 - 3 * n)]
    assert planes._usual._shortcut(8, out, 0) and not planes._usual._shortcut(4, out, 0)
    planes(out=out, first=5, n=np.int16(4))
    assert out.to_host()[0] == 5
    planes(DeviceBuffer.from_host(np.int64(8)), out)
    assert out.to_host().tolist() == [*np.repeat(range(3), 8)]


def test_shapes_and_constants_that_change(monkeypatch):
    for scale, shape in [(1, (2, 3))] * 3 + [(2, (2, 3)), (2, (3, 1)), (1, (2, 3))]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        sizes(out := DeviceBuffer.zeroed(shape, i32))
        assert (out.to_host() == shape[1] * scale * 10 + shape[0]).all()


def test_a_constant_grid_is_folded():
    board(out := np.zeros(24, i32))
    assert (out == 6).all() and "gridDim" not in board.compile().cuda_source


def test_no_other_grid_is_admitted():
    out = np.zeros(24, i32)
    planes[2, 4](8, out), planes.forall(7)(8, out), board.forall((4, 6))(out), planes[0, 4](0, out)
    for launch, arguments, words in (
        (planes[3, 4], (8, out), r"grid=\(2, 1, 1\) for these arguments, but this launch has grid \(3, 1, 1\)"),
        (planes[0, 4], (8, out), r"has grid \(0, 1, 1\)"),
        (planes.forall(4), (8, out), r"has grid \(1, 1, 1\)"),
        (board[(3, 2, 2), (2, 2)], (out,), r"grid=\(3, 2, 1\), but"),
        (planes, (2, out), "requires `n % 4 == 0`"),
        (planes, (-4, out), "negative"),
        (planes, (1 << 40, out), "the limit is"),
        (planes, (8,), "nothing was given for `out`"),
    ):
        with pytest.raises(ox.LaunchError, match=words) as caught:
            launch(*arguments)
        assert __file__ in str(caught.value)


def test_a_function_with_branches_or_no_value():
    def blocks(out, each):
        if each > len(out):
            return 1
        return len(out) // each

    @ox.kernel(block=1, grid=blocks)
    def mark(out: DisjointSlice[i32], each: int) -> None:
        out[thread.index_1d()] = 1

    for each, marked in ((9, 1), (2, 2)):
        mark(out := np.zeros(4, i32), each)
        assert out.sum() == marked
    with pytest.raises(ox.LaunchError, match=r"`len\(out\) // each` in its `grid` can be computed"):
        mark(out, 0)


def test_a_stream_and_shared_memory(device):
    @ox.kernel(block=1, grid=lambda out: len(out))
    def room(out: DisjointSlice[i32]) -> None:
        out[thread.index_1d()] = len(ox.DynamicSharedArray(i32))

    out, stream = DeviceBuffer.zeroed(2, i32), ox.Stream()
    launch = room.using(stream, shared_bytes=12)
    launch(out)
    assert out.to_host().tolist() == [3, 3] and launch.config.stream is stream
    assert room.using(stream, shared_bytes=12) is launch and board.using(stream) is board[(3, 2), (2, 2), stream]
    for wrong in (lambda: room.using("main"), lambda: room.using(stream, shared_bytes=12.0), lambda: room.using([])):
        with pytest.raises(ox.LaunchError):
            wrong()
    with pytest.raises(ox.LaunchError, match=r"room.using\(stream\)"):
        room(out, stream=stream)


def test_graphs_operations_code_and_pickles(device):
    out = DeviceBuffer.zeroed(24, i32)
    with ox.Graph() as graph:
        planes(8, out, 1)
    graph.replay()
    planes.lazy(4, out, 7).sync()
    assert out.to_host()[::4].tolist() == [7, 8, 9, 2, 3, 3]
    assert planes.compile(8, out).ptx == planes[2, 4].compile(8, out).ptx != planes.compile().ptx
    assert pickle.loads(pickle.dumps(planes)) is planes
    pickle.loads(pickle.dumps(planes.using()))(8, out)
    assert out.to_host()[-1] == 2


def test_a_kernel_sent_by_value_keeps_its_grid():
    cloudpickle = pytest.importorskip("cloudpickle")
    step = 2

    @ox.kernel(block=1, grid=lambda out: len(out) // step)
    def mark(out: DisjointSlice[i32]) -> None:
        out[thread.index_1d()] = 1

    cloudpickle.loads(cloudpickle.dumps(mark))(out := np.zeros(4, i32))
    assert out.tolist() == [1, 1, 0, 0]


def test_groups_consts_and_tuning():
    @ox.kernel(block=1, grid=lambda both, width: (len(both[0]) + width - 1) // width)
    def add(both: tuple[Slice[i32], ...], width: ox.Const[int], out: MutSlice[i32]) -> None:
        for i in range(block.idx.x * width, min((block.idx.x + 1) * width, len(out))):
            out[i] = both[0][i] + both[-1][i]

    x, tuned = np.arange(5, dtype=i32), autotune(width=[1, 4])(add)
    for launch in (lambda out: add((x,), 2, out), lambda out: add((x, x), 3, out), lambda out: tuned((x, x), out)):
        launch(out := np.zeros(5, i32))
        assert (out == 2 * x).all()


def test_clusters_must_divide_it():
    @ox.kernel(block=1, cluster=2, grid=lambda out: len(out))
    def paired(out: DisjointSlice[i32]) -> None:
        out[thread.index_1d()] = 1

    with ox.Device("cpu", arch="sm_90"):
        paired(out := np.zeros(4, i32))
        assert out.all()
        with pytest.raises(ox.LaunchError, match="round `grid=` up"):
            paired(out[:3])


@pytest.mark.parametrize("option", [{}, {"block": 4}, {"grid": 2}])
def test_a_kernel_that_lacks_either_needs_brackets(option):
    missing = " and ".join(f"{name}=" for name in ("block", "grid") if name not in option)
    with pytest.raises(ox.LaunchError, match=f"or declare {missing}$"):
        ox.kernel(**option)(planes.__wrapped__)(8, np.zeros(24, i32))


@pytest.mark.parametrize("grid", [0, -1, 2.5, (1, 2, 3, 4), (1, 1 << 16), "4", len])
def test_a_bad_option(grid):
    with pytest.raises(ArgumentError, match="grid"):
        ox.kernel(grid=grid)


SOURCE = "@ox.kernel(block=1, grid={})\ndef k(n: int, x: Slice[i32], out: MutSlice[i32]) -> None:\n    out[{}] = 1"


@pytest.mark.parametrize(
    ("accepted", "refused", "index"),
    [
        ("1", "2", "0"),
        ("lambda n: (n, 1)", "lambda n: (n, 2)", "ox.block.idx.x"),
        ("lambda n: n", "lambda n: (n, n)", "ox.block.idx.x"),
        ("(4, 3)", "(5, 3)", "ox.block.idx.y * 4 + ox.block.idx.x"),
        ("lambda x: (len(x), 3)", "lambda x: (len(x) + 1, 3)", "ox.block.idx.y * len(x) + ox.block.idx.x"),
    ],
)
def test_the_proof_is_for_the_declared_grid_whichever_axes_are_read(accepted, refused, index):
    assert define(SOURCE.format(accepted, index))["k"].compile().ptx
    kernel = define(SOURCE.format(refused, index))["k"]
    for action in (kernel.compile, lambda: kernel(2, np.zeros(2, i32), np.zeros(64, i32))):
        with pytest.raises(ox.CompileError) as caught:
            action()
        assert caught.value.code == "oxide-race"


@pytest.mark.parametrize(
    ("grid", "words"),
    [
        ("lambda m: m", "`grid` takes `m`"),
        ("lambda n: n / 2", "one to three integers"),
        ("lambda n: (n, n, n, n)", "one to three integers"),
        ("lambda x: x[0]", "computed on the host"),
        ("lambda: ox.grid.dim.x", "computed on the host"),
        ("lambda: -1", "gives -1 blocks"),
    ],
)
def test_a_bad_function(grid, words):
    with pytest.raises(ox.CompileError, match=words):
        define(SOURCE.format(grid, "ox.block.idx.x"))["k"].compile()
