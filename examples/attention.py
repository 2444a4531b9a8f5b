"""Attention's forward pass in one kernel, on the tensor cores: batched, multi-head and causal.

The scores never reach memory. A block keeps some queries in registers, streams the keys and values past them, and
rescales its running result whenever a row's greatest score rises. `oxide.library.attention` is the fast one: it
also overlaps the softmax with a product, and splits the keys when there are few queries.
"""

import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import oxide as ox
from oxide import Const, MutSlice3D, Slice3D, f32, tiles

T = TypeVar("T", bound=float)
QUERIES, KEYS = 128, 64


@ox.kernel(block=256, fast_math=True, requires=lambda q, k, v, width: k.shape == v.shape and q.shape[2] <= width)
def attend(
    q: Slice3D[T], k: Slice3D[T], v: Slice3D[T], out: MutSlice3D[T], scale: f32, width: Const[int], causal: Const[bool]
) -> None:
    """Arrays are indexed `[head, position, feature]`. `width` is the number of features, rounded up to 16."""
    head, top, length = ox.block.idx.y, ox.block.idx.x * QUERIES, k.shape[1]
    queries = tiles.load(q[head], (top, 0), (QUERIES, width))
    keys = tiles.window(k[head], (0, 0), (KEYS, width), step=(KEYS, 0))
    values = tiles.window(v[head], (0, 0), (KEYS, width), step=(KEYS, 0))
    seen_by_any, seen_by_all = (min(top + QUERIES, length), min(top + 1, length)) if causal else (length, length)
    exponent = scale * f32(math.log2(math.e))

    peak, weight, total = tiles.full((QUERIES, 1), -math.inf), tiles.zeros((QUERIES, 1)), tiles.zeros((QUERIES, width))
    for step, (key, value) in enumerate(tiles.pipeline(keys, values, turns=-(-seen_by_any // KEYS))):
        scores = tiles.mma(queries, key.transpose()) * exponent
        if (step + 1) * KEYS > seen_by_all:
            position = step * KEYS + tiles.column_numbers(KEYS)
            visible = position < length
            if causal:
                visible &= position <= top + tiles.row_numbers(QUERIES)
            scores = tiles.where(visible, scores, -math.inf)
        higher = tiles.map(ox.math.fmax, peak, scores.row_max())
        shares, fade = tiles.map(ox.math.exp2, scores - higher), tiles.map(ox.math.exp2, peak - higher)
        peak, weight = higher, weight * fade + shares.row_sum()
        total = tiles.mma(shares.astype(queries.dtype), value, total * fade)
    tiles.store(out[head], (top, 0), total * (1 / weight))


def attention(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], causal: bool = False) -> NDArray[Any]:
    """For arrays of f16 or bf16, indexed `[batch, head, position, feature]`."""
    batch, heads, length, features = q.shape
    stacks = [x.reshape(batch * heads, -1, features) for x in (q, k, v)]
    out = np.empty_like(stacks[0])
    launch = attend[(-(-length // QUERIES), batch * heads), 256]
    launch(stacks[0], stacks[1], stacks[2], out, features**-0.5, -(-features // 16) * 16, causal)
    return out.reshape(q.shape)


def reference(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], causal: bool = False) -> NDArray[np.float64]:
    scores = q.astype(np.float64) @ k.astype(np.float64).swapaxes(2, 3) / math.sqrt(q.shape[3])
    if causal:
        scores = np.where(np.tri(q.shape[2], k.shape[2], dtype=bool), scores, -np.inf)
    shares = np.exp(scores - scores.max(axis=3, keepdims=True))
    return np.asarray(shares / shares.sum(axis=3, keepdims=True) @ v.astype(np.float64))


def main() -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 3, 200, 64)).astype(np.float16)
    np.testing.assert_allclose(attention(q, k, v, causal=True), reference(q, k, v, causal=True), atol=2e-3)
    print("attention: 2 sequences of 200 positions with 3 heads match NumPy's")


if __name__ == "__main__":
    main()
