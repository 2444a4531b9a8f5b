"""Kernels that find their places by tickets, scans and ballots."""

import oxide as ox
from oxide import (
    MutSlice,
    MutSlice2D,
    Offsets,
    Slice,
    Slice2D,
    atomic,
    bits,
    block,
    cluster,
    i32,
    i64,
    thread,
    u8,
    u32,
    warp,
)


@ox.kernel
def expand_a_frontier(starts: Slice[i32], count: MutSlice[i32], queue: MutSlice[i32]) -> None:
    for row in thread.grid_stride(len(starts) - 1):
        for edge in range(starts[row], starts[row + 1]):
            queue[atomic.add(count, 0, 1)] = edge  # fault: queue[atomic.add(count, 0, 1) // 2] = edge


@ox.kernel
def reserve_a_run(starts: Offsets[i32], count: MutSlice[u32], queue: MutSlice[i32]) -> None:
    for row in thread.grid_stride(len(starts) - 1):
        length = u32(starts[row + 1] - starts[row])
        first = atomic.add(count, 0, length)  # fault: first = atomic.add(count, 0, length // 2)
        for k in range(length):
            queue[first + k] = starts[row] + i32(k)


@ox.kernel(block=8, grid=3)
def drain_a_queue(count: MutSlice[i32], x: MutSlice[i32]) -> None:
    job = atomic.add(count, 0, 1)
    while job < len(x):
        x[job] *= 2
        job = atomic.add(count, 0, 1)  # fault: job = atomic.add(count, 0, 1) - 1


@ox.kernel(block=8, grid=3)
def blocks_take_rows(count: MutSlice[i32], x: MutSlice2D[i32]) -> None:
    job, t = ox.SharedArray(i32, 1), thread.idx.x
    while True:
        if t == 0:
            job[0] = atomic.add(count, 0, 1)  # fault: job[0] = atomic.add(count, 0, 1) // 2
        block.sync()
        row = job[0]
        block.sync()
        if row >= x.shape[0]:
            break
        for j in range(t, x.shape[1], 8):
            x[row, j] *= 2


@ox.kernel(block=64)
def warps_take_chunks(count: MutSlice[i64], x: MutSlice[i32]) -> None:
    while True:
        first = i64(0)
        if warp.lane_id() == 0:
            first = atomic.add(count, 0, 32)  # fault: first = atomic.add(count, 0, 31)
        first = warp.shuffle(first, 0)
        if first >= len(x):
            return
        if first + warp.lane_id() < len(x):
            x[first + warp.lane_id()] *= 2


@ox.kernel
def bins_with_a_capacity(keys: Slice[u8], filled: MutSlice[i32], bins: MutSlice2D[i32]) -> None:
    for i in thread.grid_stride(keys):
        seat = atomic.add(filled, keys[i], 1)  # fault: seat = atomic.add(filled, 0, 1) % 2
        if seat < bins.shape[1]:
            bins[keys[i], seat] = 1


@ox.kernel(block=64)
def pack_by_a_scan(x: Slice[i32], out: MutSlice[i32]) -> None:
    value = x[thread.index_1d()]
    place = block.exclusive_scan(value > 0)
    if value > 0:  # fault: if value > -50:
        out[block.idx.x * 64 + place] = value


@ox.kernel(block=32)
def pack_by_an_inclusive_scan(x: Slice[i32], out: MutSlice2D[i32]) -> None:
    value = x[thread.index_1d()]
    place = warp.inclusive_scan(i32(value > 0))  # fault: place = warp.inclusive_scan(i32(value > 50)) + 1
    if value > 0:
        out[block.idx.x, place - 1] = value


@ox.kernel(block=64)
def split_by_sign(x: Slice[i32], out: MutSlice[i32]) -> None:
    value, t = x[thread.index_1d()], thread.idx.x
    before, negatives = block.exclusive_scan(value < 0), block.sum(value < 0)
    place = before if value < 0 else negatives + t - before  # fault: place = before if value < 0 else t - before
    out[block.idx.x * 64 + place] = value


@ox.kernel(block=64)
def repeat_each(counts: Slice[i32], total: MutSlice[i32], out: MutSlice[i32]) -> None:
    first = ox.SharedArray(i32, 1)
    n = max(counts[thread.index_1d()], 0)  # fault: n = counts[thread.index_1d()]
    place, together = block.exclusive_scan(n), block.sum(n)
    if thread.idx.x == 0:
        first[0] = atomic.add(total, 0, together)
    block.sync()
    for k in range(n):
        out[first[0] + place + k] = n


@ox.kernel(block=64)
def expand_by_warps(starts: Offsets[i32], count: MutSlice[i32], queue: MutSlice[i32]) -> None:
    row, first = thread.index_1d(), i32(0)
    degree = starts[row + 1] - starts[row] if row + 1 < len(starts) else i32(0)
    through = warp.inclusive_scan(degree)
    if warp.lane_id() == 31:  # fault: if warp.lane_id() == 30:
        first = atomic.add(count, 0, through)
    place = warp.shuffle(first, 31) + through - degree
    for k in range(degree):
        queue[place + k] = starts[row] + i32(k)


@ox.kernel(block=32)
def pack_by_a_ballot(x: Slice[i32], out: MutSlice[i32]) -> None:
    value, lane = x[thread.index_1d()], warp.lane_id()
    kept = warp.ballot(value > 0)  # fault: kept = warp.ballot(value > 50)
    earlier = kept & ((1 << lane) - 1)
    if value > 0:
        out[block.idx.x * 32 + bits.popc(earlier)] = value


@ox.kernel(block=(16, 4))
def pack_by_a_shifted_ballot(x: Slice2D[i32], out: MutSlice2D[i32]) -> None:
    value, lane = x[thread.idx.y, thread.idx.x], warp.lane_id()
    through = bits.popc(warp.ballot(value > 0) << u32(31 - lane))
    if value > 0:
        out[warp.warp_id(), through - 1] = value  # fault: out[0, through - 1] = value


@ox.kernel
def one_atomic_for_a_warp(x: Slice[i32], count: MutSlice[i32], out: MutSlice[i32]) -> None:
    value, lane, first = x.get(thread.index_1d(), 0), warp.lane_id(), i32(0)
    kept = warp.ballot(value > 0)
    if lane == 0:
        first = atomic.add(count, 0, bits.popc(kept))  # fault: first = atomic.add(count, 0, 1)
    first = warp.shuffle(first, 0)
    if value > 0:
        out[first + bits.popc(kept & ((1 << lane) - 1))] = value


@ox.kernel(block=64)
def the_first_lane_leads(x: Slice[i32], count: MutSlice[u32], out: MutSlice[i32]) -> None:
    value, lane, first = x.get(thread.index_1d(), 0), warp.lane_id(), u32(0)
    kept = warp.ballot(value > 0)
    if kept == 0:
        return
    leader = bits.ffs(kept) - 1
    if lane == leader:
        first = atomic.add(count, 0, u32(bits.popc(kept)))
    first = warp.shuffle(first, leader)  # fault: first = warp.shuffle(first, 0)
    if value > 0:
        out[first + bits.popc(kept & ~(u32(0xFFFFFFFF) << u32(lane)))] = value


@ox.kernel(block=64)
def one_atomic_for_each_key(keys: Slice[u8], starts: Offsets[i32], filled: MutSlice[i32], out: MutSlice[i32]) -> None:
    key, lane, first = int(keys[thread.index_1d()]), warp.lane_id(), i32(0)
    peers = warp.match_any(key)  # fault: peers = warp.match_any(key // 2)
    rank = bits.popc(peers & ((1 << lane) - 1))
    if rank == 0:
        first = atomic.add(filled, key, bits.popc(peers))
    out[starts[key] : starts[key + 1]][warp.shuffle(first, bits.ctz(peers)) + rank] = i32(key)


@ox.kernel(block=64)
def one_atomic_for_a_block(x: Slice[i32], count: MutSlice[i32], out: MutSlice[i32]) -> None:
    found, first, t = ox.SharedArray(i32, 1), ox.SharedArray(i32, 1), thread.idx.x
    if t == 0:
        found[0] = 0
    block.sync()
    value, seat = x.get(thread.index_1d(), 0), i32(0)
    if value > 0:
        seat = atomic.add(found, 0, 1)
    block.sync()
    if t == 0:
        first[0] = atomic.add(count, 0, found[0])  # fault: first[0] = atomic.add(count, 0, found[0] // 2)
    block.sync()
    if value > 0:
        out[first[0] + seat] = value


@ox.kernel(block=64)
def bucket_by_blocks(keys: Slice[u8], starts: Offsets[i32], filled: MutSlice[i32], out: MutSlice[i32]) -> None:
    counts, firsts, t = ox.SharedArray(i32, 8), ox.SharedArray(i32, 8), thread.idx.x
    if t < 8:
        counts[t] = 0
    block.sync()
    key = int(keys[thread.index_1d()])
    seat = atomic.add(counts, key, 1)
    block.sync()
    if t < 8:
        firsts[t] = atomic.add(filled, t, counts[t])  # fault: firsts[t] = atomic.add(filled, t, counts[7 - t])
    block.sync()
    out[starts[key] : starts[key + 1]][firsts[key] + seat] = i32(key)


@ox.kernel(block=32)
def queue_in_shared_memory(x: Slice[i32], count: MutSlice[i32], out: MutSlice[i32]) -> None:
    queue, sizes, t = ox.SharedArray(i32, 64), ox.SharedArray(i32, 2), thread.idx.x
    if t == 0:
        sizes[0] = 0
    block.sync()
    for k in range(2):
        if (value := x[block.idx.x * 64 + k * 32 + t]) > 0:
            queue[atomic.add(sizes, 0, 1)] = value
    block.sync()
    if t == 0:
        sizes[1] = atomic.add(count, 0, sizes[0])
    block.sync()
    for j in range(t, sizes[0], 32):  # fault: for j in range(t, 64, 32):
        out[sizes[1] + j] = queue[j]


@ox.kernel(block=64)
def sort_a_block_by_counting(keys: Slice[u8], out: MutSlice2D[i32]) -> None:
    counts, firsts, t = ox.SharedArray(i32, 64), ox.SharedArray(i32, 64), thread.idx.x
    counts[t] = 0
    block.sync()
    key = int(keys[thread.index_1d()])
    seat = atomic.add(counts, key, 1)
    block.sync()
    firsts[t] = block.exclusive_scan(counts[t])  # fault: firsts[t] = block.exclusive_scan(counts[t] // 2)
    block.sync()
    out[block.idx.x, firsts[key] + seat] = i32(key)


@ox.kernel(block=32)
def pack_a_long_row(x: Slice2D[i32], out: MutSlice2D[i32]) -> None:
    row, done = block.idx.x, 0
    for start in range(0, x.shape[1], 32):
        value = x.get((row, start + thread.idx.x), 0)
        place = block.exclusive_scan(value > 0)
        if value > 0:
            out[row, done + place] = value  # fault: out[row, done + place // 2] = value
        done += block.sync_count(value > 0)


@ox.kernel(block=32)
def pack_a_row_by_ballots(x: Slice2D[i32], out: MutSlice2D[i32]) -> None:
    row, lane, done = block.idx.x, warp.lane_id(), 0
    for start in range(0, x.shape[1], 32):
        value = x.get((row, start + lane), 0)
        kept = warp.ballot(value > 0)
        if value > 0:
            out[row, done + bits.popc(kept % (1 << lane))] = value
        done += bits.popc(kept)  # fault: done += bits.popc(kept >> 8)


@ox.kernel(block=32)
def pack_four_to_a_thread(x: Slice[i32], out: MutSlice2D[i32]) -> None:
    items, kept = ox.LocalArray(i32, 4), 0
    for k in range(4):
        items[k] = x[4 * thread.index_1d() + k]
        kept += items[k] > 0  # fault: kept += items[k] > 50
    place = block.exclusive_scan(kept)
    for k in range(4):
        if items[k] > 0:
            out[block.idx.x, place] = items[k]
            place += 1


@ox.kernel(block=32)
def pack_by_tiles_of_eight(x: Slice[i32], out: MutSlice[i32]) -> None:
    i = thread.index_1d()
    place = warp.tile(8).exclusive_scan(x[i] > 0)  # fault: place = warp.tile(4).exclusive_scan(x[i] > 0)
    if x[i] > 0:
        out[i // 8 * 8 + place] = x[i]


@ox.kernel(block=32, cluster=2)
def pack_across_a_cluster(x: Slice[i32], out: MutSlice2D[i32]) -> None:
    value = x[thread.index_1d()]
    place = cluster.exclusive_scan(value > 0)  # fault: place = block.exclusive_scan(value > 0)
    if value > 0:
        out[block.idx.x // 2, place] = value
