"""The product of a mixture-of-experts layer: each expert multiplies its own tokens by its own weights, in one launch.

The tokens are sorted by expert, as `moe_routing.py` leaves them, and `starts` says where each expert's begin. The
blocks share out the tiles of all the segments, so the grid does not depend on the routing, and an expert with no token
costs no tile. A tile stops at the end of its segment, so nothing is padded.
"""

import torch

import oxide as ox
from oxide import MutSlice2D, Offsets, Slice2D, Slice3D, bf16, i32, tiles

ROWS, COLUMNS, DEPTH = 128, 128, 64


@ox.kernel(block=256)
def grouped_gemm(starts: Offsets[i32], x: Slice2D[bf16], w: Slice3D[bf16], out: MutSlice2D[bf16]) -> None:
    """`w` is indexed `[expert, output, input]`."""
    for expert, top, left in tiles.schedule((starts, out.shape[1]), (ROWS, COLUMNS)):
        first, stop = starts[expert], starts[expert + 1]
        # Rows of the next expert may come along. They reach only rows of the product that the store leaves out.
        tokens = tiles.window(x, (first + top, 0), (ROWS, DEPTH), step=(0, DEPTH))
        weights = tiles.window(w[expert], (left, 0), (COLUMNS, DEPTH), step=(0, DEPTH))
        total = tiles.zeros((ROWS, COLUMNS))
        for a, b in tiles.pipeline(tokens, weights, turns=-(-x.shape[1] // DEPTH), stages=3, producer=True):
            total = tiles.mma(a, b.transpose(), total)
        tiles.store(out[first:stop], (top, left), total)


def main() -> None:
    torch.manual_seed(0)
    counts, inputs, outputs = [0, 150, 1, 0, 128, 37, 0], 200, 136
    starts = torch.tensor([0, *counts]).cumsum(0).int()
    x, w = torch.randn(sum(counts), inputs).bfloat16(), torch.randn(len(counts), outputs, inputs).bfloat16()
    segments = torch.split(x.float(), counts)
    expected = torch.cat([rows @ weights.T for rows, weights in zip(segments, w.float(), strict=True)])
    # A block for each multiprocessor is fastest, but any number covers the result.
    for blocks in (ox.Device().multiprocessors, 3):
        out = torch.full((len(x), outputs), torch.nan, dtype=torch.bfloat16)
        grouped_gemm[blocks, 256](starts, x, w, out)
        torch.testing.assert_close(out.float(), expected, rtol=2**-8, atol=1e-3)
    print(f"grouped_gemm: experts with {counts} tokens match PyTorch's")


if __name__ == "__main__":
    main()
