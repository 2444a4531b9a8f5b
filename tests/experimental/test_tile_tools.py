"""What launches or reports on a kernel copes with the larger block that a producer warp makes."""

import numpy as np

import oxide as ox
from oxide import Const, DeviceBuffer, MutSlice2D, Slice2D, f16, f32, tiles
from oxide.cli import main
from oxide.experimental import autotune
from tests.support.tiles import means, whole


@ox.kernel(block=256)
def gemm(a: Slice2D[f16], b: Slice2D[f16], c: MutSlice2D[f32], stages: Const[int] = 2) -> None:
    for top, left in tiles.schedule(c.shape, (128, 16)):
        rows, columns = tiles.window(a, (top, 0), (128, 16), (0, 16)), tiles.window(b, (left, 0), (16, 16), (0, 16))
        total = tiles.zeros((128, 16))
        for x, y in tiles.pipeline(rows, columns, turns=-(-a.shape[1] // 16), stages=stages, producer=True):
            total = tiles.mma(x, y.transpose(), total)
        tiles.store(c, (top, left), total)


A, B = whole(300, 56), whole(40, 56)
C = A.astype(f32) @ B.astype(f32).T


def test_a_launch_a_repeated_one_and_a_graph(device):
    a, b, c = map(DeviceBuffer.from_host, (A, B, np.zeros_like(C)))
    with ox.Graph() as graph:
        gemm[2, 256](a, b, c)
    for start in (*[lambda: gemm[2, 256](a, b, c)] * 3, graph.replay):
        c.fill(0)
        start()
        np.testing.assert_array_equal(c.to_host(), C)


def test_autotuning_over_blocks():
    with ox.Device("cpu"):
        autotune(gemm, block=[128, 256])[lambda block: (2, block)](A, B, c := np.zeros_like(C))
    np.testing.assert_array_equal(c, C)


def test_a_profile_counts_the_producers_warps():
    with ox.profile(gpu="H100") as found:
        gemm[2, 256](A, B, c := np.zeros_like(C))
    np.testing.assert_array_equal(c, C)
    (kernel,) = found.kernels
    assert (kernel.threads, kernel.warps) == (384, 24)


def test_compiling_and_inspecting(capsys):
    compiled = gemm[2, 256].compile(A, B, C, arch="sm_90")
    assert means(compiled) == {"producer", "wgmma", "bulk store"}
    assert compiled.registers * 384 <= 1 << 16 and not compiled.spilled_bytes
    assert main(["inspect", f"{__file__}:gemm", "a=300x56", "b=40x56", "c=300x40", "--grid=2", "--arch=sm_90"]) == 0
    assert "producer       128 more threads" in capsys.readouterr().out
