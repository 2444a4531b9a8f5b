"""A stable sort of keys and values, a byte at a time from the least significant.

Each pass counts the digits in each tile, and a scan of the counts gives every (digit, tile) a segment of the output. A
block then sorts its tile in shared memory, so that neighbouring threads write neighbouring elements.
"""

import numpy as np

import oxide as ox
from oxide import DeviceBuffer, MutSlice, MutSlice2D, Offsets, Slice, atomic, bits, block, grid, i32, thread, u32, warp

DIGITS = 256
WARPS = DIGITS // 32
ITEMS = 8
TILE = DIGITS * ITEMS


@ox.device
def digit_of(key: u32, byte: u32) -> int:
    """One of the key's bytes."""
    return int(bits.byte_perm(key, u32(0), byte)) % DIGITS


@ox.kernel(block=DIGITS, grid=lambda keys: (len(keys) + TILE - 1) // TILE)
def count_digits(keys: Slice[u32], byte: u32, counts: MutSlice2D[i32]) -> None:
    found, t = ox.SharedArray(i32, DIGITS), thread.idx.x
    tile = keys[block.idx.x * TILE : (block.idx.x + 1) * TILE]
    found[t] = 0
    block.sync()
    for j in range(t, len(tile), DIGITS):
        atomic.add(found, digit_of(tile[j], byte), 1, scope="block")
    block.sync()
    counts[t, block.idx.x] = found[t]


@ox.kernel(block=DIGITS, grid=lambda keys: (len(keys) + TILE - 1) // TILE)
def scatter(
    keys: Slice[u32],
    values: Slice[i32],
    byte: u32,
    starts: Offsets[i32],
    new_keys: MutSlice[u32],
    new_values: MutSlice[i32],
) -> None:
    counts, earlier = ox.SharedArray(i32, (WARPS, DIGITS)), ox.SharedArray(i32, (WARPS, DIGITS))
    totals, firsts = ox.SharedArray(i32, DIGITS), ox.SharedArray(i32, DIGITS)
    staged_keys, staged_values = ox.SharedArray(u32, TILE), ox.SharedArray(i32, TILE)
    mine, seats = ox.LocalArray(u32, ITEMS), ox.LocalArray(i32, ITEMS)
    t, w, lane = thread.idx.x, warp.warp_id(), warp.lane_id()
    first = block.idx.x * TILE + w * 32 * ITEMS + lane
    totals[t] = 0
    for v in range(WARPS):
        counts[v, t] = 0
    block.sync()

    # Seat each key among its warp's keys with that digit, in their order. The padding sorts last.
    for k in range(ITEMS):
        mine[k] = keys.get(first + 32 * k, 0xFFFFFFFF)
        digit, taken = digit_of(mine[k], byte), i32(0)
        peers = warp.match_any(digit)
        rank = bits.popc(peers & ((1 << lane) - 1))
        if rank == 0:
            taken = atomic.add(counts, (w, digit), bits.popc(peers), scope="block")
        seats[k] = warp.shuffle(taken, bits.ctz(peers)) + rank
        warp.sync()
    block.sync()

    # Thread `t` lays out digit `t`: warp by warp, after the lesser digits.
    for v in range(WARPS):
        earlier[v, t] = atomic.add(totals, t, counts[v, t], scope="block")
    block.sync()
    firsts[t] = block.exclusive_scan(totals[t])
    block.sync()

    for k in range(ITEMS):
        digit = digit_of(mine[k], byte)
        place = firsts[digit] + earlier[w, digit] + seats[k]
        staged_keys[place], staged_values[place] = mine[k], values.get(first + 32 * k, 0)
    block.sync()

    for j in range(t, min(TILE, len(keys) - block.idx.x * TILE), DIGITS):
        digit = digit_of(staged_keys[j], byte)
        segment = digit * grid.dim.x + block.idx.x
        start, stop, seat = starts[segment], starts[segment + 1], j - firsts[digit]
        new_keys[start:stop][seat], new_values[start:stop][seat] = staged_keys[j], staged_values[j]


def sort(keys: DeviceBuffer[u32], values: DeviceBuffer[i32]) -> None:
    """Sort both by the keys, in place: after an even number of passes they are back in their own buffers."""
    with (
        DeviceBuffer.empty(len(keys), u32) as spare_keys,
        DeviceBuffer.empty(len(keys), i32) as spare_values,
        DeviceBuffer.empty((DIGITS, -(-len(keys) // TILE)), i32) as counts,
    ):
        old, new = (keys, values), (spare_keys, spare_values)
        for byte in range(4):
            count_digits(old[0], byte, counts)
            with Offsets.from_counts(counts.reshape(-1)) as starts:
                scatter(*old, byte, starts, *new)
            old, new = new, old


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.choice(rng.integers(0, 2**32, 5000, np.uint32), 20_003)
    with DeviceBuffer.from_host(x) as keys, DeviceBuffer.from_host(np.arange(len(x), dtype=np.int32)) as order:
        sort(keys, order)
        np.testing.assert_array_equal(keys.to_host(), np.sort(x))
        np.testing.assert_array_equal(order.to_host(), np.argsort(x, kind="stable"))
    print(f"radix_sort: {len(x):,} keys, many of them equal, are in the order of NumPy's stable sort")


if __name__ == "__main__":
    main()
