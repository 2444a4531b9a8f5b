"""Two quantised forms of `x @ w.T`: 8-bit floats with scales, and 4-bit weights that are widened in registers.

Both have a scale for each 128 elements of the depth, which is one iteration of their pipelines.
"""

import torch
from torch import Tensor

import oxide as ox
from oxide import MutSlice2D, Slice2D, bf16, f8e4m3, f16, f32, tiles, u8

GROUP = 128
TILE = 128
OUTPUTS, TOKENS = 64, 16


@ox.kernel(block=256)
def gemm_fp8(
    x: Slice2D[f8e4m3], x_scales: Slice2D[f32], w: Slice2D[f8e4m3], w_scales: Slice2D[f32], out: MutSlice2D[bf16]
) -> None:
    """In each group, every row of `x` has a scale, and so does every `TILE` rows of `w`."""
    groups = x_scales.shape[1]
    for top, left in tiles.schedule(out.shape, (TILE, TILE)):
        inputs = tiles.window(x, (top, 0), (TILE, GROUP), step=(0, GROUP))
        weights = tiles.window(w, (left, 0), (TILE, GROUP), step=(0, GROUP))
        total = tiles.zeros((TILE, TILE))
        for i, (a, b) in enumerate(tiles.pipeline(inputs, weights, turns=groups, stages=3, producer=True)):
            scale = tiles.load(x_scales, (top, i), (TILE, 1)) * tiles.load(w_scales, (left // TILE, i), (1, 1))
            # Each group's product starts from zero, since a GPU sums 8-bit floats with fewer bits than f32 has.
            total = tiles.map(lambda t, p, s: t + p * s, total, tiles.mma(a, b.transpose()), scale)
        tiles.store(out, (top, left), total)


@ox.kernel(block=128)
def gemm_int4(x: Slice2D[f16], w: Slice2D[u8], zeros: Slice2D[u8], scales: Slice2D[f16], out: MutSlice2D[f16]) -> None:
    """For the few tokens of decoding. A byte of `w` holds two weights. Each row's groups have a zero and a scale.

    Only a left factor can stay in registers, so it computes `w @ x.T`, and stores that to `out.T`.
    """
    top, left = ox.block.idx.x * OUTPUTS, ox.block.idx.y * TOKENS
    weights = tiles.window(w, (top, 0), (OUTPUTS, GROUP // 2), step=(0, GROUP // 2))
    inputs = tiles.window(x, (left, 0), (TOKENS, GROUP), step=(0, GROUP))
    total = tiles.zeros((OUTPUTS, TOKENS))
    for i, (packed, b) in enumerate(tiles.pipeline(weights, inputs, turns=scales.shape[1], stages=4)):
        zero, scale = tiles.load(zeros, (top, i), (OUTPUTS, 1)), tiles.load(scales, (top, i), (OUTPUTS, 1))
        total = tiles.mma(tiles.unpack_int4(packed, f16, zero=zero, scale=scale), b.transpose(), total)
    tiles.store(out.T, (top, left), total)


def to_fp8(matrix: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, a scale for each `rows` by `GROUP` of them, and the values that they stand for."""
    peaks = torch.nn.functional.max_pool2d(matrix.abs()[None], (rows, GROUP), ceil_mode=True)[0]
    scales = peaks / torch.finfo(torch.float8_e4m3fn).max
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(GROUP, 1)[: len(matrix)]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def to_int4(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The packed codes, a zero and a scale for each group of each row, and the values that they stand for."""
    groups = matrix.reshape(len(matrix), -1, GROUP)
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    nibbles, values = codes.byte().flatten(1), (codes - zeros).half() * scales
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, zeros[..., 0].byte(), scales[..., 0], values.flatten(1).float()


def main() -> None:
    torch.manual_seed(0)
    m, n, k = 150, 136, 3 * GROUP
    x, w = torch.randn(m, k), torch.randn(n, k) / k**0.5

    (x_codes, x_scales, x_values), (w_codes, w_scales, w_values) = to_fp8(x, 1), to_fp8(w, TILE)
    out = torch.empty(m, n, dtype=torch.bfloat16)
    gemm_fp8[ox.Device().multiprocessors, 256](x_codes, x_scales, w_codes, w_scales, out)
    torch.testing.assert_close(out.float(), x_values @ w_values.T, rtol=2**-8, atol=5e-3)

    packed, zeros, scales, w_values = to_int4(w)
    few, out = x[:5].half(), torch.empty(5, n, dtype=torch.float16)
    gemm_int4[(-(-n // OUTPUTS), -(-len(few) // TOKENS)), 128](few, packed, zeros, scales, out)
    torch.testing.assert_close(out.float(), few.float() @ w_values.T, rtol=2**-11, atol=1e-4)
    print(f"gemm_quantized: products of fp8 and of int4 weights, {n} by {k}, match PyTorch's")


if __name__ == "__main__":
    main()
