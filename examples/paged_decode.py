"""One step of decoding from a paged cache: append each sequence's new key and value, then attend to all that it has.

The cache is indexed `[page, position, head, feature]`, and a table lists each sequence's pages. A block takes one head
of one sequence's cache, for all the heads of queries that share it. Its windows are views that end where the sequence
does, so whatever the rest of the last page holds, even `nan`, is seen as zeros.
"""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

import oxide as ox
from oxide import Const, DeviceBuffer, MutSlice2D, MutSlice4D, Slice, Slice2D, Slice4D, block, f16, f32, i32, tiles

T = TypeVar("T", bound=float)
PAGE = 32
GROUP = 64
"""The most heads of queries that may share one head of the cache."""


@ox.kernel(block=128)
def append(new: Slice2D[T], slots: ox.Distinct[i32], cache: MutSlice2D[T]) -> None:
    """A row is one position. No two slots are equal, so plain stores cannot race. A negative slot is skipped."""
    sequence = block.idx.x
    if slots[sequence] >= 0:
        for column in range(ox.thread.idx.x, new.shape[1], 128):
            cache[slots[sequence], column] = new[sequence, column]


@ox.kernel(
    block=128,
    fast_math=True,
    requires=lambda q, k, width: q.shape[2] <= GROUP and k.shape[1] == PAGE and q.shape[3] <= width,
)
def decode(
    q: Slice4D[T],
    k: Slice4D[T],
    v: Slice4D[T],
    table: Slice2D[i32],
    lengths: Slice[i32],
    out: MutSlice4D[T],
    scale: f32,
    width: Const[int],
) -> None:
    """`q` and `out` are indexed `[sequence, head of the cache, head in its group, feature]`."""
    sequence, head = block.idx.x, block.idx.y
    length, pages = int(lengths[sequence]), table[sequence]
    queries = tiles.load(q[sequence, head], (0, 0), (GROUP, width))
    keys = tiles.window(lambda i: k[pages[i], : length - i * PAGE, head], (0, 0), (PAGE, width))
    values = tiles.window(lambda i: v[pages[i], : length - i * PAGE, head], (0, 0), (PAGE, width))

    peak, weight, total = tiles.full((GROUP, 1), -math.inf), tiles.zeros((GROUP, 1)), tiles.zeros((GROUP, width))
    for i, (key, value) in enumerate(tiles.pipeline(keys, values, turns=-(-length // PAGE), stages=4)):
        scores = tiles.mma(queries, key.transpose()) * scale
        scores = tiles.where(i * PAGE + tiles.column_numbers(PAGE) < length, scores, -math.inf)
        higher = tiles.map(ox.math.fmax, peak, scores.row_max())
        shares, fade = tiles.map(ox.math.exp, scores - higher), tiles.map(ox.math.exp, peak - higher)
        peak, weight = higher, weight * fade + shares.row_sum()
        total = tiles.mma(shares.astype(queries.dtype), value, total * fade)
    tiles.store(out[sequence, head], (0, 0), total * tiles.where(weight == 0, 0, 1 / weight))


def step(
    q: NDArray[Any],
    new: tuple[NDArray[Any], NDArray[Any]],
    caches: tuple[DeviceBuffer[Any], DeviceBuffer[Any]],
    table: NDArray[np.int32],
    lengths: NDArray[np.int32],
) -> NDArray[Any]:
    """`q` and the new keys and values are indexed `[sequence, head, feature]`. `lengths` counts the new position."""
    sequences, heads, features = new[0].shape
    page, position = np.divmod(lengths - 1, PAGE)
    slots = ox.Distinct(table[np.arange(sequences), page] * PAGE + position)
    for rows, cache in zip(new, caches, strict=True):
        append[sequences, 128](rows.reshape(sequences, -1), slots, cache.reshape(-1, heads * features))
    groups = q.reshape(sequences, heads, -1, features)
    out, width = np.empty_like(groups), -(-features // 16) * 16
    decode[(sequences, heads), 128](groups, caches[0], caches[1], table, lengths, out, features**-0.5, width)
    return out.reshape(q.shape)


def main() -> None:
    rng, lengths, heads, features = np.random.default_rng(0), np.array([1, 32, 33, 170], i32), 2, 64
    q = rng.standard_normal((len(lengths), 4 * heads, features)).astype(f16)
    histories = [rng.standard_normal((2, length, heads, features)).astype(f16) for length in lengths]

    # Pages are handed out in no order. What was never written is nan, and a table's spare entries name no page.
    free, table = iter(rng.permutation(16)), np.full((len(lengths), 8), -1, i32)
    k, v = memory = np.full((2, 16, PAGE, heads, features), np.nan, f16)
    for pages, history, length in zip(table, histories, lengths, strict=True):
        count, old = -(-length // PAGE), np.arange(length - 1)
        pages[:count] = [next(free) for _ in range(count)]
        memory[:, pages[old // PAGE], old % PAGE] = history[:, :-1]

    new_k, new_v = np.stack([history[:, -1] for history in histories], axis=1)
    out = step(q, (new_k, new_v), (DeviceBuffer.from_host(k), DeviceBuffer.from_host(v)), table, lengths)
    for ours, queries, history in zip(out, torch.from_numpy(q).float(), histories, strict=True):
        keys, values = torch.from_numpy(history).float().transpose(1, 2)
        theirs = torch.nn.functional.scaled_dot_product_attention(queries[:, None], keys, values, enable_gqa=True)
        np.testing.assert_allclose(ours, theirs[:, 0].numpy(), atol=2e-3)
    print(f"paged_decode: sequences of {lengths.tolist()} positions, with 8 heads that share 2, match torch's")


if __name__ == "__main__":
    main()
