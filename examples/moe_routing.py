"""A mixture-of-experts layer: choose two experts for each token, group the rows by expert, and mix the results.

The slots and the segments are computed on the device, and passed as plain arrays. Each launch checks there that they
are `Distinct` and `Offsets`, so the host never waits and one graph replays the layer.
"""

import math

import numpy as np

import oxide as ox
from oxide import (
    DeviceBuffer,
    Distinct,
    MutSlice,
    MutSlice2D,
    Offsets,
    Slice,
    Slice2D,
    atomic,
    block,
    f32,
    grid,
    i32,
    thread,
    warp,
)

EXPERTS = 32
CHOICES = 2
WIDTH = 256


@ox.struct
class Choice:
    expert: i32
    seat: i32
    weight: f32


@ox.kernel(block=128, grid=lambda logits: (logits.shape[0] + 3) // 4)
def choose(logits: Slice2D[f32], counts: MutSlice[i32], choices: MutSlice[Choice]) -> None:
    """A warp for each token, and a lane for each expert. The weights are a softmax of the best logits."""
    token, lane = thread.index_1d() // 32, warp.lane_id()
    if token < logits.shape[0]:
        logit, expert, chosen = logits[token, lane], 0, f32(-math.inf)
        for k in range(CHOICES):
            best, where = warp.max((logit, lane))
            if lane == where:
                logit = f32(-math.inf)
            if lane == k:
                expert, chosen = where, best
        weight = math.exp(chosen - warp.shuffle(chosen, 0))
        weight /= warp.sum(weight)
        if lane < CHOICES:
            choices[token * CHOICES + lane] = Choice(i32(expert), atomic.add(counts, expert, 1), f32(weight))


@ox.kernel(block=256, grid=lambda choices: len(choices) // 256 + 1)
def place(counts: Slice[i32], choices: Slice[Choice], starts: MutSlice[i32], slots: MutSlice[i32]) -> None:
    """Every warp scans the counts for itself, which is cheaper than another launch."""
    i, count = thread.index_1d(), counts[warp.lane_id()]
    through = warp.inclusive_scan(count)
    if i < EXPERTS:
        starts[i + 1] = through
    choice = choices.get(i, Choice(0, 0, 0.0))
    first = warp.shuffle(through - count, choice.expert)
    if i < len(choices):
        slots[i] = first + choice.seat


@ox.kernel(block=WIDTH // 4, grid=lambda x: x.shape[0])
def dispatch(x: Slice2D[f32], slots: Distinct[i32], grouped: MutSlice2D[f32]) -> None:
    """A block copies a token's row to each of its slots, 16 bytes to a thread."""
    token, j = block.idx.x, 4 * thread.idx.x
    part = x[token, j], x[token, j + 1], x[token, j + 2], x[token, j + 3]
    for k in range(CHOICES):
        slot = slots[token * CHOICES + k]
        for n in range(4):
            grouped[slot, j + n] = part[n]


@ox.kernel(block=WIDTH, grid=(8, EXPERTS))
def run_experts(starts: Offsets[i32], gains: Slice2D[f32], grouped: MutSlice2D[f32]) -> None:
    """Eight blocks share an expert's rows. A gain and a ReLU stand for its network."""
    expert, j = block.idx.y, thread.idx.x
    rows, gain = grouped[starts[expert] : starts[expert + 1]], gains[expert, j]
    for row in range(block.idx.x, rows.shape[0], grid.dim.x):
        rows[row, j] = max(rows[row, j] * gain, 0.0)


@ox.kernel(block=WIDTH, grid=lambda out: out.shape[0])
def combine(grouped: Slice2D[f32], choices: Slice[Choice], slots: Slice[i32], out: MutSlice2D[f32]) -> None:
    token, j, total = block.idx.x, thread.idx.x, 0.0
    for i in range(token * CHOICES, (token + 1) * CHOICES):
        total += choices[i].weight * grouped[slots[i], j]
    out[token, j] = total


def main() -> None:
    rng, tokens = np.random.default_rng(0), 301
    host_x, host_gains = rng.standard_normal((tokens, WIDTH), np.float32), rng.random((EXPERTS, WIDTH), np.float32)
    x, gains = DeviceBuffer.from_host(host_x), DeviceBuffer.from_host(host_gains)
    logits, out = DeviceBuffer.empty((tokens, EXPERTS), f32), DeviceBuffer.empty((tokens, WIDTH), f32)
    counts, starts = DeviceBuffer.empty(EXPERTS, i32), DeviceBuffer.zeroed(EXPERTS + 1, i32)
    choices, slots = DeviceBuffer.empty(tokens * CHOICES, Choice), DeviceBuffer.empty(tokens * CHOICES, i32)
    grouped = DeviceBuffer.empty((tokens * CHOICES, WIDTH), f32)

    with ox.Graph() as layer:
        choose(logits, counts, choices)
        place(counts, choices, starts, slots)
        dispatch(x, slots, grouped)
        run_experts(starts, gains, grouped)
        combine(grouped, choices, slots, out)

    # The second batch favours a few experts, and leaves most with no token.
    for skew in (0, 1):
        scores = (rng.standard_normal((tokens, EXPERTS)) + skew * np.arange(EXPERTS)).astype(np.float32)
        logits.copy_from(scores)
        counts.fill(0)
        layer.replay()
        best = np.argsort(-scores, axis=1)[:, :CHOICES]
        weights = np.exp(np.take_along_axis(scores, best, axis=1))
        results = np.maximum(host_x[:, None] * host_gains[best], 0)
        expected = (weights[:, :, None] * results).sum(axis=1) / weights.sum(axis=1, keepdims=True)
        np.testing.assert_allclose(out.to_host(), expected, rtol=1e-5, atol=1e-6)
    print(f"moe_routing: two batches of {tokens} tokens through {EXPERTS} experts match NumPy's")


if __name__ == "__main__":
    main()
