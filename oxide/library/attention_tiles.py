"""Attention on the tensor cores. A block streams the keys and values past some queries, and no score reaches memory.

Each query has a *peak*, its greatest score so far, a *weight*, the sum of the exponentials of its scores less that, and
a *total*, the sum of the values by those exponentials. The last two fade whenever the peak rises.
"""

import functools
import math
from typing import NamedTuple, TypeVar

import oxide as ox
from oxide import Const, MutSlice3D, MutSlice4D, Slice2D, Slice3D, Slice4D, block, f32, i32, tiles
from oxide.lang.tiles import SharedTile, Tile

T = TypeVar("T", bound=float)

_LOWEST = -3.4028234663852886e38
"""The first peak. It is finite, so that a score of `-inf` less the peak is never `nan`."""
_COARSE = 2.0**24
"""From here on, an f32 has no fraction."""


class ScoreScale(NamedTuple):
    """The exponential of a score is `2 ** (score * factor * rate)`."""

    rate: f32
    """Positive, so that it keeps the order of the scores, and less than 2."""
    exact_rate: f32
    """The greatest power of two that is not above `rate`."""
    factor: f32 | None


@ox.device
def _softmax_step(
    scores: Tile[f32], peak: Tile[f32], excess: Tile[f32], scale: ScoreScale
) -> tuple[Tile[f32], Tile[f32], Tile[f32], Tile[f32]]:
    """The scores' exponentials, the new peak and excess, and how much the old sums fade.

    An exponent is one FMA, which leaves the rounding error of `peak * rate` in all those of a row: its *excess*. That
    cancels in the end, but must not overflow. So a row whose exponents have no fraction left takes the exact rate.
    """
    higher = tiles.map(ox.math.fmax, peak, scores.row_reduce(ox.math.fmax))
    rate = tiles.where(tiles.map(ox.math.abs, higher * scale.rate) < _COARSE, scale.rate, scale.exact_rate)
    shift = -(higher * rate)
    shares = tiles.map(ox.math.exp2, tiles.map(ox.math.fma, scores, rate, shift))
    fade = tiles.map(ox.math.exp2, tiles.map(ox.math.fma, peak, rate, shift) - excess)
    return shares, higher, tiles.map(ox.math.fma, higher, rate, shift), fade


@ox.device
def _masked(scores: Tile[f32], first: int, top: int, length: int, causal: Const[bool]) -> Tile[f32]:
    """`first` and `top` are the positions of the first key and the first query."""
    rows, keys = scores.shape
    if first + keys > (min(top + 1, length) if causal else length):
        last = tiles.full((rows, 1), i32(min(length - first, keys) - 1))
        if causal:
            last = tiles.map(min, last, (tiles.row_numbers(rows) + min(top - first, keys)).astype(i32))
        scores = tiles.where(tiles.column_numbers(keys).astype(i32) <= last, scores, -math.inf)
    return scores


@ox.device
def _stream(
    queries: SharedTile[T],
    k: Slice2D[T],
    v: Slice2D[T],
    start: int,
    steps: int,
    top: int,
    scale: ScoreScale,
    causal: Const[bool],
    value_width: Const[int],
    keys: Const[int],
    stages: Const[int],
    overlaps: Const[bool],
) -> tuple[Tile[f32], Tile[f32], Tile[f32]]:
    """The result, the weight and the peak over `steps * keys` keys from `start` on.

    If it `overlaps`, the values lag one step behind, and their product runs during the next keys' softmax.
    """
    rows, width = queries.shape
    lag = 1 if overlaps else 0
    down_k = tiles.window(k, (start, 0), (keys, width), step=(keys, 0))
    down_v = tiles.window(v, (start - lag * keys, 0), (keys, value_width), step=(keys, 0))
    total, shares = tiles.zeros((rows, value_width)), tiles.zeros((rows, keys)).astype(queries.dtype)
    peak, weight, excess = tiles.full((rows, 1), _LOWEST), tiles.zeros((rows, 1)), tiles.zeros((rows, 1))
    for step, (key, value) in enumerate(tiles.pipeline(down_k, down_v, turns=steps + lag, stages=stages)):
        scores, fade = tiles.mma(queries, key.transpose()), tiles.full((rows, 1), 1.0)
        if overlaps:
            total = tiles.mma(shares, value, total)
        # The branch also keeps the assembler from moving the wait for `total` above the softmax.
        if step < steps:
            if scale.factor is not None:
                scores *= scale.factor
            scores = _masked(scores, start + step * keys, top, len(k), causal)
            scores, peak, excess, fade = _softmax_step(scores, peak, excess, scale)
            weight = weight * fade + scores.row_sum()
        total, shares = total * fade, scores.astype(queries.dtype)
        if not overlaps:
            total = tiles.mma(shares, value, total)
    return total * tiles.where(weight == 0, 0, 1 / weight), weight * tiles.map(ox.math.exp2, -excess), peak


@functools.cache
def over_all_keys(rows: int) -> ox.Kernel[...]:
    """Its grid is the tiles of `rows` queries, the heads and the batch. `group` heads have the same keys."""

    @ox.kernel(block=2 * rows, fast_math=True)
    def attend(
        q: Slice4D[T],
        k: Slice4D[T],
        v: Slice4D[T],
        out: MutSlice4D[T],
        scale: ScoreScale,
        group: int,
        causal: Const[bool],
        width: Const[int],
        value_width: Const[int],
        rows: Const[int],
        keys: Const[int],
        stages: Const[int],
        overlaps: Const[bool],
    ) -> None:
        # The last queries see the most keys, so they go first.
        batch, head, top = block.idx.z, block.idx.y, (ox.grid.dim.x - 1 - block.idx.x) * rows
        mine, my_k, my_v = out[batch, head], k[batch, head // group], v[batch, head // group]
        steps = ((min(top + rows, len(my_k)) if causal else len(my_k)) + keys - 1) // keys
        for queries in tiles.pipeline(tiles.window(q[batch, head], (top, 0), (rows, width)), turns=1, stages=1):
            result = _stream(queries, my_k, my_v, 0, steps, top, scale, causal, value_width, keys, stages, overlaps)[0]
            tiles.store(mine, (top, 0), result)

    return attend


@functools.cache
def over_some_keys(rows: int) -> ox.Kernel[...]:
    """Its grid is the tiles of `rows` queries, the shares of the keys, and every head of the batch."""

    @ox.kernel(block=2 * rows, fast_math=True)
    def attend_to_a_share(
        q: Slice4D[T],
        k: Slice4D[T],
        v: Slice4D[T],
        results: MutSlice4D[f32],
        weights: MutSlice3D[f32],
        peaks: MutSlice3D[f32],
        scale: ScoreScale,
        group: int,
        width: Const[int],
        value_width: Const[int],
        rows: Const[int],
        keys: Const[int],
        stages: Const[int],
    ) -> None:
        plane, share, top = block.idx.z, block.idx.y, block.idx.x * rows
        batch, head = divmod(plane, q.shape[1])
        my_k, my_v = k[batch, head // group], v[batch, head // group]
        mine, my_weights, my_peaks = results[plane, share], weights[plane, share], peaks[plane, share]
        steps = (len(my_k) + keys - 1) // keys
        first, end = steps * share // ox.grid.dim.y, steps * (share + 1) // ox.grid.dim.y
        for queries in tiles.pipeline(tiles.window(q[batch, head], (top, 0), (rows, width)), turns=1, stages=1):
            result, weight, peak = _stream(
                queries, my_k, my_v, first * keys, end - first, top, scale, False, value_width, keys, stages, False
            )
            tiles.store(mine, (top, 0), result)
            tiles.store(my_weights, top, weight)
            tiles.store(my_peaks, top, peak)

    return attend_to_a_share


@ox.kernel(block=128, fast_math=True)
def join_shares(
    results: Slice4D[f32], weights: Slice3D[f32], peaks: Slice3D[f32], out: MutSlice4D[T], rate: f32
) -> None:
    """The mean of the shares' results by their weights, in a fixed order.

    Its grid is the queries, the heads and the batch. The rows of `results` may be those of several heads.
    """
    batch, head, query, lane = block.idx.z, block.idx.y, block.idx.x, ox.thread.idx.x
    plane, row = divmod((batch * out.shape[1] + head) * out.shape[2] + query, results.shape[2])
    peak = f32(_LOWEST)
    for share in range(results.shape[1]):
        peak = f32(ox.math.fmax(peak, peaks[plane, share, row]))
    for feature in range(lane, out.shape[3], 128):
        total = weight = f32(0)
        for share in range(results.shape[1]):
            part = f32(weights[plane, share, row] * ox.math.exp2((peaks[plane, share, row] - peak) * rate))
            total, weight = f32(total + part * results[plane, share, row, feature]), f32(weight + part)
        out[batch, head, query, feature] = ox.cast(T, 0 if weight == 0 else total / weight)
