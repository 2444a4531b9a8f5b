"""Kernels from programs that route, sort, bin and transpose, in the spellings that such programs have."""

import oxide as ox
from oxide import (
    Distinct,
    MutSlice,
    MutSlice2D,
    MutSlice3D,
    MutSlice4D,
    Offsets,
    Slice,
    Slice2D,
    Slice3D,
    atomic,
    bits,
    block,
    grid,
    i32,
    i64,
    thread,
    u8,
    u32,
    u64,
    warp,
)


@ox.device
def reserve(count: MutSlice[u32], wanted: bool) -> int:
    """A place for each lane that wants one, by one atomic for the warp."""
    votes, first = warp.ballot(wanted), u32(0)
    if warp.lane_id() == 0 and votes != 0:
        first = atomic.add(count, 0, u32(bits.popc(votes)))
    return int(warp.shuffle(first, 0)) + bits.popc(votes & ((1 << warp.lane_id()) - 1))


@ox.device
def bounds(starts: Offsets[i64], row: int) -> tuple[int, int]:
    return starts[row], starts[row + 1]


@ox.kernel(block=(8, 2))
def append_heads(keys: Slice3D[i32], slots: Distinct[i64], cache: MutSlice4D[i32]) -> None:
    token = block.idx.x
    slot = slots[token]
    if slot < 0:
        return
    page, within = slot // cache.shape[2], slot % cache.shape[2]
    for head in range(thread.idx.y, keys.shape[1], block.dim.y):  # fault: for head in range(keys.shape[1]):
        for j in range(thread.idx.x, keys.shape[2], block.dim.x):
            cache[page, head, within, j] = keys[token, head, j]


@ox.kernel(block=16, requires=lambda heads, width: heads > 0 and width > 0)
def append_flat(keys: Slice[i32], slots: Distinct[i32], heads: int, width: int, cache: MutSlice[i32]) -> None:
    slot = int(slots[block.idx.x])
    if slot >= 0:
        for i in range(thread.idx.x, heads * width, 16):
            head, j = i // width, i % width
            value = keys[block.idx.x * heads * width + i]
            cache[(slot * heads + head) * width + j] = value  # fault: cache[(slot + head) * width + j] = value


@ox.kernel(block=8)
def append_by_page_table(
    rows: Slice2D[i32], pages: Distinct[i32], lengths: Slice[i32], most: int, cache: MutSlice3D[i32]
) -> None:
    sequence = block.idx.x
    position = lengths[sequence]
    if 0 <= position // 4 < most:  # fault: if 0 <= position // 4:
        page = pages[sequence * most + position // 4]
        for j in range(thread.idx.x, rows.shape[1], 8):
            cache[page, position % 4, j] = rows[sequence, j]


@ox.kernel(block=32)
def dispatch_tokens(x: Slice2D[i32], experts: Slice[i32], load: MutSlice[u32], out: MutSlice3D[i32]) -> None:
    token, seat = block.idx.x, u32(0)
    if thread.idx.x == 0:
        seat = atomic.add(load, experts[token], 1)
    seat = warp.shuffle(seat, 0)  # fault: seat = warp.shuffle(seat, 1)
    if seat < out.shape[1]:
        for j in range(thread.idx.x, x.shape[1], 32):
            out[experts[token], seat, j] = x[token, j]


@ox.kernel
def bins_in_a_flat_array(cells: Slice[i32], capacity: int, filled: MutSlice[i32], members: MutSlice[i32]) -> None:
    for i in thread.grid_stride(cells):
        seat = atomic.add(filled, cells[i], 1)
        if 0 <= seat < capacity:  # fault: if 0 <= seat <= capacity:
            members[cells[i] * capacity + seat] = cells[i]


@ox.kernel
def visit_neighbours(
    starts: Offsets[i64],
    ends: Slice[u32],
    frontier: Slice[u32],
    seen: MutSlice[i32],
    count: MutSlice[u64],
    queue: MutSlice[u32],
) -> None:
    for k in thread.grid_stride(frontier):
        first, last = bounds(starts, int(frontier[k]))
        for edge in range(first, last):
            if atomic.exchange(seen, ends[edge], 1) == 0:
                queue[atomic.add(count, 0, 1)] = ends[edge]  # fault: queue[atomic.add(count, 0, 1) >> 1] = ends[edge]


@ox.kernel(block=(32, 2))
def select_in_a_loop(x: Slice[i32], count: MutSlice[u32], out: MutSlice[i32]) -> None:
    for start in range(block.idx.x * 64, len(x), grid.dim.x * 64):
        value = x.get(start + thread.idx.y * 32 + thread.idx.x, 0)
        place = reserve(count, value > 0)  # fault: place = reserve(count, value > 50)
        if value > 0:
            out[place] = value


@ox.kernel(block=64)
def partition_from_both_ends(x: Slice[i32], counts: MutSlice[i32], out: MutSlice2D[i32]) -> None:
    for i in thread.grid_stride(x):
        if x[i] > 0:
            out[0, atomic.add(counts, 0, 1)] = 1
        else:
            out[1, out.shape[1] - 1 - atomic.add(counts, 1, 1)] = 1  # fault: out[0, atomic.add(counts, 1, 1)] = 1


@ox.kernel(block=128)
def totals_summed_by_each_thread(x: Slice[i32], out: MutSlice2D[i32]) -> None:
    totals, value, lane = ox.SharedArray(i32, 4), x[thread.index_1d()], warp.lane_id()
    votes = warp.ballot(value > 0)
    if lane == 0:
        totals[warp.warp_id()] = bits.popc(votes)  # fault: totals[warp.warp_id()] = bits.popc(votes >> 9)
    block.sync()
    before = 0
    for w in range(warp.warp_id()):
        before += totals[w]
    if value > 0:
        out[block.idx.x, before + bits.popc(votes & ((1 << lane) - 1))] = value


@ox.kernel(block=128)
def totals_scanned_by_a_warp(x: Slice[i32], out: MutSlice2D[i32]) -> None:
    totals, firsts = ox.SharedArray(i32, 4), ox.SharedArray(i32, 32)
    value, lane, w = x[thread.index_1d()], warp.lane_id(), warp.warp_id()
    through = warp.inclusive_scan(i32(value > 0))
    if lane == 31:  # fault: if lane == 20:
        totals[w] = through
    block.sync()
    if w == 0:
        firsts[lane] = warp.exclusive_scan(totals[lane] if lane < 4 else i32(0))
    block.sync()
    if value > 0:
        out[block.idx.x, firsts[w] + through - 1] = value


@ox.kernel(block=128)
def totals_scanned_by_one_thread(x: Slice[i32], count: MutSlice[i32], out: MutSlice[i32]) -> None:
    totals, value, lane = ox.SharedArray(i32, 4), x[thread.index_1d()], warp.lane_id()
    votes = warp.ballot(value > 0)
    if lane == 0:
        totals[warp.warp_id()] = bits.popc(votes)
    block.sync()
    if thread.idx.x == 0:
        running = atomic.add(count, 0, totals[0] + totals[1] + totals[2] + totals[3])
        for w in range(4):
            totals[w], running = running, running + totals[w]  # fault: totals[w], running = running, running + 1
    block.sync()
    if value > 0:
        out[totals[warp.warp_id()] + bits.popc(votes & ((1 << lane) - 1))] = value


@ox.kernel(block=64)
def warps_reserve_in_the_block(x: Slice[i32], count: MutSlice[u32], out: MutSlice[i32]) -> None:
    found, first, value = ox.SharedArray(u32, 1), ox.SharedArray(u32, 1), x[thread.index_1d()]
    if thread.idx.x == 0:
        found[0] = 0
    block.sync()
    place = reserve(found, value > 0)
    block.sync()
    if thread.idx.x == 0:
        first[0] = atomic.add(count, 0, found[0])  # fault: first[0] = atomic.add(count, 0, 1)
    block.sync()
    if value > 0:
        out[first[0] + place] = value


@ox.kernel(block=64)
def radix_sort_by_splits(keys: MutSlice2D[u32]) -> None:
    tile, t = ox.SharedArray(u32, 64), thread.idx.x
    key = keys[block.idx.x, t]
    for shift in range(8):
        bit = key >> shift & 1
        ones_before, ones = block.exclusive_scan(bit), block.sum(bit)
        tile[64 - ones + ones_before if bit else t - ones_before] = key  # fault: tile[ones_before] = key
        block.sync()
        key = tile[t]
        block.sync()
    keys[block.idx.x, t] = key


@ox.kernel(block=64)
def radix_pass(keys: Slice[u32], starts: Offsets[u32], shift: int, out: MutSlice[u32]) -> None:
    key = keys[thread.index_1d()]
    for digit in range(4):
        mine = (key >> shift) & 3 == digit
        rank = block.exclusive_scan(mine)
        run = digit * grid.dim.x + block.idx.x  # fault: run = digit * grid.dim.x
        if mine:
            out[starts[run] : starts[run + 1]][rank] = key


@ox.kernel(block=32)
def radix_pass_by_matching(keys: Slice[u32], starts: Offsets[i32], out: MutSlice[u32]) -> None:
    key = keys[thread.index_1d()]
    digit = int(key & 3)
    rank = bits.popc(warp.match_any(digit) & ((1 << warp.lane_id()) - 1))
    run = digit * grid.dim.x + block.idx.x  # fault: run = digit * grid.dim.x
    if starts[run] + rank < starts[run + 1]:
        out[starts[run] + rank] = key


@ox.kernel(block=(4, 2))
def attention_output(starts: Offsets[i32], out: MutSlice3D[i32]) -> None:
    sequence, head = block.idx.z, block.idx.y
    first = starts[sequence]
    length = starts[sequence + 1] - first
    row = block.idx.x * 2 + thread.idx.y
    if row < length:  # fault: if row <= length:
        for j in range(thread.idx.x, out.shape[2], 4):
            out[first + row, head, j] = i32(row)


@ox.kernel(block=32)
def transpose_csr(
    starts: Offsets[u32], columns: Slice[u32], turned: Offsets[u32], filled: MutSlice[u32], rows: MutSlice[u32]
) -> None:
    row = block.idx.x
    for entry in range(starts[row] + thread.idx.x, starts[row + 1], 32):
        column = columns[entry]
        place = turned[column] + atomic.add(filled, column, 1)
        if turned[column] <= place < turned[column + 1]:  # fault: if turned[column] <= place:
            rows[place] = column


@ox.kernel
def cursors_within_segments(cells: Slice[u8], starts: Offsets[i32], cursors: MutSlice[i32], out: MutSlice[i32]) -> None:
    for i in thread.grid_stride(cells):
        cell = int(cells[i])
        place = atomic.add(cursors, cell, 1)
        if starts[cell] <= place < starts[cell + 1]:  # fault: if starts[cell] <= place:
            out[place] = i32(cell)


@ox.kernel
def count_down_within_segments(cells: Slice[u8], starts: Offsets[i32], left: MutSlice[i32], out: MutSlice[i32]) -> None:
    for i in thread.grid_stride(cells):
        cell = int(cells[i])
        seat = atomic.sub(left, cell, 1) - 1  # fault: seat = atomic.sub(left, cell, 1) // 2
        out[starts[cell] : starts[cell + 1]][seat] = i32(cell)


@ox.kernel
def neighbour_lists(near: Slice2D[i32], starts: Offsets[i64], out: MutSlice[i32]) -> None:
    i = thread.index_1d()
    if i < len(near):
        place, stop = bounds(starts, i)
        for j in range(near.shape[1]):
            if near[i, j] > 0 and place < stop:  # fault: if near[i, j] > -50:
                out[place] = near[i, j]
                place += 1


@ox.kernel(block=64)
def scan_from_a_base(x: Slice[i32], out: MutSlice[i32]) -> None:
    value = x[thread.index_1d()]
    place = block.exclusive_scan(int(value > 0), initial=block.idx.x * 64)  # fault: place = block.idx.x
    if value > 0:
        out[place] = value
