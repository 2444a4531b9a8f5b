"""A persistent matrix product on the tensor cores, with no `unsafe`.

On sm_90 a producer warp copies by TMA, the two blocks of a cluster share their copies of `b`, `wgmma` multiplies, and
TMA stores one tile while the next begins. On sm_80 the same source uses `cp.async` and `mma.sync`.
"""

import torch

import oxide as ox
from oxide import Const, MutSlice2D, Slice2D, bf16, tiles

ROWS, COLUMNS, DEPTH = 128, 256, 64


@ox.device
def multiply(a: Slice2D[bf16], b: Slice2D[bf16], c: MutSlice2D[bf16], stages: Const[int]) -> None:
    for top, left in tiles.schedule(c.shape, (ROWS, COLUMNS)):
        along_a = tiles.window(a, (top, 0), (ROWS, DEPTH), step=(0, DEPTH))
        down_b = tiles.window(b, (0, left), (DEPTH, COLUMNS), step=(DEPTH, 0))
        total = tiles.zeros((ROWS, COLUMNS))
        for x, y in tiles.pipeline(along_a, down_b, turns=-(-a.shape[1] // DEPTH), stages=stages):
            total = tiles.mma(x, y, total)
        tiles.store(c, (top, left), total)


@ox.kernel(block=256, cluster=2)
def gemm_hopper(a: Slice2D[bf16], b: Slice2D[bf16], c: MutSlice2D[bf16]) -> None:
    multiply(a, b, c, stages=4)


@ox.kernel(block=256)
def gemm(a: Slice2D[bf16], b: Slice2D[bf16], c: MutSlice2D[bf16]) -> None:
    """Each stage takes 48 KB, and some GPUs give a block only 99 KB."""
    multiply(a, b, c, stages=2)


def main() -> None:
    torch.manual_seed(0)
    device, (m, n, k) = ox.Device(), (300, 264, 328)
    kernel = gemm_hopper if device.arch == "sm_90" else gemm
    a, b = torch.randn(m, k).bfloat16(), torch.randn(k, n).bfloat16()
    # A block for each multiprocessor is fastest, but any number of whole clusters covers the result.
    for blocks in (device.multiprocessors // 2 * 2, 2):
        c = torch.full((m, n), torch.nan, dtype=torch.bfloat16)
        kernel[blocks, 256](a, b, c)
        torch.testing.assert_close(c.float(), a.float() @ b.float(), rtol=2**-8, atol=1e-3)
    print(f"gemm_tensor_core: the {m} by {n} product matches PyTorch's")


if __name__ == "__main__":
    main()
