"""Attention's forward pass in Triton, for contiguous arrays whose positions are a multiple of 128."""

import math

import torch
import triton
import triton.language as tl

ROWS = 128


@triton.jit
def _steps(queries, k, v, total, weight, peak, start, end, rows, rate, masks: tl.constexpr, keys: tl.constexpr):
    width: tl.constexpr = queries.shape[1]
    for first in range(start, end, keys):
        positions = first + tl.arange(0, keys)
        places = positions[:, None] * width + tl.arange(0, width)[None, :]
        scores = tl.dot(queries, tl.load(k + places).T)
        if masks:
            scores = tl.where(positions[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * rate)
        shares, fade = tl.exp2(scores * rate - higher[:, None]), tl.exp2(peak - higher)
        peak, weight = higher, weight * fade + tl.sum(shares, 1)
        total = tl.dot(shares.to(queries.dtype), tl.load(v + places), total * fade[:, None])
    return total, weight, peak


@triton.jit
def attend(
    q, k, v, out, length, rate, causal: tl.constexpr, width: tl.constexpr, tile: tl.constexpr, keys: tl.constexpr
):
    top, plane = (tl.num_programs(0) - 1 - tl.program_id(0)) * tile, tl.program_id(1) * length * width
    rows = top + tl.arange(0, tile)
    places = plane + rows[:, None] * width + tl.arange(0, width)[None, :]
    queries, k, v = tl.load(q + places), k + plane, v + plane
    total, weight = tl.zeros((tile, width), tl.float32), tl.zeros((tile,), tl.float32)
    peak = tl.full((tile,), -float("inf"), tl.float32)
    end = top if causal else length
    total, weight, peak = _steps(queries, k, v, total, weight, peak, 0, end, rows, rate, False, keys)
    if causal:
        total, weight, peak = _steps(queries, k, v, total, weight, peak, top, top + tile, rows, rate, True, keys)
    tl.store(out + places, (total / weight[:, None]).to(queries.dtype))


tuned = triton.autotune([triton.Config({"keys": n}, num_warps=8, num_stages=3) for n in (64, 128)], ["causal"])(attend)


def attention(q, k, v, causal):
    """All three have one shape."""
    (batch, heads, length, features), out = q.shape, torch.empty_like(q)
    rate, launch = math.log2(math.e) / math.sqrt(features), tuned[(length // ROWS, batch * heads)]
    launch(q, k, v, out, length, rate, causal, features, ROWS)
    return out
