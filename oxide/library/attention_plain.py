"""Attention on the ordinary arithmetic units, for any floats and any number of features."""

import math
from typing import TypeVar

import oxide as ox
from oxide import MutSlice4D, Slice4D, block, thread, warp
from oxide.library.groups import WARP

T = TypeVar("T", bound=float)
A = TypeVar("A", bound=float)

THREADS = 128
_EACH = 4
"""The queries of a warp, and the features of the result in each of its lanes."""
QUERIES = THREADS // WARP * _EACH
FEATURES = WARP * _EACH


@ox.kernel(block=THREADS)
def attend_plainly(
    q: Slice4D[T], k: Slice4D[T], v: Slice4D[T], out: MutSlice4D[T], scale: A, group: int, causal: ox.Const[bool]
) -> None:
    """A block makes the first `FEATURES` features for `QUERIES` queries. Its lanes score 32 keys at a time."""
    batch, head, top = block.idx.z, block.idx.y, block.idx.x * QUERIES
    my_q, my_k, my_v = q[batch, head], k[batch, head // group], v[batch, head // group]
    number, lane = divmod(thread.idx.x, WARP)
    zero, masked, mine = ox.cast(A, 0), ox.cast(A, -math.inf), top + number * _EACH
    some_q, some_k = ox.SharedArray(A, (QUERIES, WARP)), ox.SharedArray(A, (WARP, WARP + 1))
    peaks, weights, totals = ox.LocalArray(A, _EACH), ox.LocalArray(A, _EACH), ox.LocalArray(A, (_EACH, _EACH))
    for row in ox.unroll(range(_EACH)):
        peaks[row] = masked
    seen = min(top + QUERIES, len(my_k)) if causal else len(my_k)
    for first in range(0, seen, WARP):
        shares = ox.LocalArray(A, _EACH)
        for left in range(0, my_q.shape[1], WARP):
            for row in ox.unroll(range(_EACH)):
                some_q[number * _EACH + row, lane] = ox.cast(A, my_q.get((mine + row, left + lane), 0))
            for key in range(number, WARP, THREADS // WARP):
                some_k[key, lane] = ox.cast(A, my_k.get((first + key, left + lane), 0))
            block.sync()
            for feature in range(WARP):
                for row in ox.unroll(range(_EACH)):
                    shares[row] = ox.cast(
                        A, shares[row] + some_q[number * _EACH + row, feature] * some_k[lane, feature]
                    )
            block.sync()
        for row in ox.unroll(range(_EACH)):
            is_visible = first + lane < seen and (not causal or first + lane <= mine + row)
            score = ox.cast(A, shares[row] * scale) if is_visible else masked
            peak = ox.cast(A, ox.math.fmax(peaks[row], warp.max(score)))
            shift = zero if peak == masked else peak
            fade, shares[row] = ox.math.exp(peaks[row] - shift), ox.cast(A, ox.math.exp(score - shift))
            peaks[row], weights[row] = peak, ox.cast(A, weights[row] * fade + warp.sum(shares[row]))
            for part in ox.unroll(range(_EACH)):
                totals[row, part] = ox.cast(A, totals[row, part] * fade)
        for key in range(min(WARP, seen - first)):
            for row in ox.unroll(range(_EACH)):
                share = warp.shuffle(shares[row], key)
                for part in ox.unroll(range(_EACH)):
                    value = ox.cast(A, my_v.get((first + key, part * WARP + lane), 0))
                    totals[row, part] = ox.cast(A, totals[row, part] + share * value)
    for row in ox.unroll(range(_EACH)):
        for part in ox.unroll(range(_EACH)):
            if mine + row < out.shape[2] and part * WARP + lane < out.shape[3]:
                result = zero if weights[row] == 0 else totals[row, part] / weights[row]
                out[batch, head, mine + row, part * WARP + lane] = ox.cast(T, result)
