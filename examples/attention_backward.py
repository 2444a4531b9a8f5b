"""Attention's backward pass in one pass over the scores, on the tensor cores.

A block keeps some keys and values in shared memory, and streams the queries past them. It makes their scores again,
transposed, so that the keys' and the values' gradients stay in its registers. Every block adds to the queries'
gradient, by atomics, so the last bits of that one may differ between runs.
"""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

import oxide as ox
from oxide import Const, MutSlice2D, MutSlice3D, Slice2D, Slice3D, block, f32, tiles

T = TypeVar("T", bound=float)
KEYS, QUERIES = 64, 64


@ox.kernel(block=128)
def row_products(out: Slice3D[T], d_out: Slice3D[T], products: MutSlice2D[f32], width: Const[int]) -> None:
    """For each query, the mean of its shares' gradients, by the shares."""
    head, top = block.idx.y, block.idx.x * QUERIES
    rows = tiles.load(out[head], (top, 0), (QUERIES, width)).astype(f32)
    tiles.store(products[head], top, (rows * tiles.load(d_out[head], (top, 0), (QUERIES, width))).row_sum())


@ox.kernel(block=128, fast_math=True)
def backward(
    q: Slice3D[T],
    k: Slice3D[T],
    v: Slice3D[T],
    d_out: Slice3D[T],
    log_sums: Slice2D[f32],
    products: Slice2D[f32],
    d_q: MutSlice3D[f32],
    d_k: MutSlice3D[T],
    d_v: MutSlice3D[T],
    scale: f32,
    width: Const[int],
    causal: Const[bool],
) -> None:
    """Arrays are indexed `[head, position, feature]`. `d_q` starts as zeros."""
    head, first = block.idx.y, block.idx.x * KEYS
    start = first if causal else 0
    my_keys, my_values = (
        tiles.window(k[head], (first, 0), (KEYS, width)),
        tiles.window(v[head], (first, 0), (KEYS, width)),
    )
    down_q = tiles.window(q[head], (start, 0), (QUERIES, width), step=(QUERIES, 0))
    down_d_out = tiles.window(d_out[head], (start, 0), (QUERIES, width), step=(QUERIES, 0))
    my_log_sums, my_products, my_d_q = log_sums[head], products[head], d_q[head]
    position, steps = first + tiles.row_numbers(KEYS), -((start - q.shape[1]) // QUERIES)

    for keys, values in tiles.pipeline(my_keys, my_values, turns=1, stages=1):
        d_keys, d_values = tiles.zeros((KEYS, width)), tiles.zeros((KEYS, width))
        for step, (queries, d_results) in enumerate(tiles.pipeline(down_q, down_d_out, turns=steps, stages=2)):
            top = start + step * QUERIES
            scores, d_shares = tiles.mma(keys, queries.transpose()), tiles.mma(values, d_results.transpose())
            shares = tiles.map(ox.math.exp, scores * scale - tiles.load(my_log_sums, top, (1, QUERIES)))
            shares = tiles.where(position < k.shape[1], shares, 0)
            if causal:
                shares = tiles.where(position <= top + tiles.column_numbers(QUERIES), shares, 0)
            d_values = tiles.mma(shares.astype(keys.dtype), d_results, d_values)
            d_scores = (shares * (d_shares - tiles.load(my_products, top, (1, QUERIES))) * scale).astype(keys.dtype)
            d_keys = tiles.mma(d_scores, queries, d_keys)
            tiles.atomic_add(my_d_q, (top, 0), tiles.mma(d_scores.transpose(), keys))
        tiles.store(d_k[head], (first, 0), d_keys)
        tiles.store(d_v[head], (first, 0), d_values)


def gradients(
    q: NDArray[Any],
    k: NDArray[Any],
    v: NDArray[Any],
    out: NDArray[Any],
    log_sums: NDArray[np.float32],
    d_out: NDArray[Any],
    causal: bool,
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Of `q`, `k` and `v`. The forward pass has kept `out`, and the logarithm of each query's sum of exponentials."""
    heads, length, features = q.shape
    width, products = -(-features // 16) * 16, np.empty_like(log_sums)
    d_q, d_k, d_v = np.zeros(q.shape, f32), np.empty_like(k), np.empty_like(v)
    row_products[(-(-length // QUERIES), heads), 128](out, d_out, products, width)
    launch = backward[(-(-k.shape[1] // KEYS), heads), 128]
    launch(q, k, v, d_out, log_sums, products, d_q, d_k, d_v, features**-0.5, width, causal)
    return d_q.astype(q.dtype), d_k, d_v


def check(queries: int, keys: int, features: int, causal: bool) -> None:
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, n, features).half().float().requires_grad_() for n in (queries, keys, keys))
    out, d_out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal), torch.randn_like(q).half()
    expected = torch.autograd.grad(out, (q, k, v), d_out.float())
    scores = q.detach() @ k.detach().mT / math.sqrt(features)
    if causal:
        scores = scores.masked_fill(torch.ones(queries, keys).triu(1).bool(), -math.inf)
    a, b, c, result = (x.detach().half().numpy() for x in (q, k, v, out))
    found = gradients(a, b, c, result, scores.logsumexp(2).numpy(), d_out.numpy(), causal)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=5e-3)


def main() -> None:
    check(150, 140, 64, causal=True)
    print("attention_backward: the gradients of 2 causal heads, of 150 queries and 140 keys, match torch's")


if __name__ == "__main__":
    main()
