"""Kernels whose addresses come from a `Distinct`, an `Offsets`, or memory that the kernel itself has written."""

import oxide as ox
from oxide import (
    Distinct,
    MutSlice,
    MutSlice2D,
    MutSlice3D,
    Offsets,
    Slice,
    Slice2D,
    atomic,
    block,
    f32,
    grid,
    i32,
    i64,
    thread,
    u8,
    u32,
    warp,
)


@ox.struct
class Particle:
    x: f32
    charge: i32


@ox.kernel
def scatter(x: Slice[i32], places: Distinct[i32], out: MutSlice[i32]) -> None:
    for i in thread.grid_stride(x):
        out[places[i]] = x[i]  # fault: out[places[i] // 2] = x[i]


@ox.kernel
def scatter_structs(x: Slice[i32], places: Distinct[u32], out: MutSlice[Particle]) -> None:
    i = thread.index_1d()
    if i < len(x):
        out[places[i]] = Particle(f32(i), x[i])  # fault: out[places[i // 2]] = Particle(f32(i), x[i])


@ox.kernel
def scatter_add(x: Slice[i32], places: Distinct[i64], out: MutSlice[i32]) -> None:
    for i in thread.grid_stride(x):
        if places[i] >= 0:  # fault: if True:
            out[max(places[i], 0)] += x[i]


@ox.kernel(block=8)
def append_to_pages(rows: Slice2D[i32], slots: Distinct[i64], cache: MutSlice3D[i32]) -> None:
    slot = slots[block.idx.x]
    if slot >= 0:
        page, within = divmod(slot, cache.shape[1])  # fault: page, within = slot // cache.shape[1], 0
        for j in range(thread.idx.x, rows.shape[1], 8):
            cache[page, within, j] = rows[block.idx.x, j]


@ox.kernel
def scatter_flat_rows(x: Slice[i32], slots: Distinct[i32], width: int, out: MutSlice[i32]) -> None:
    for i in thread.grid_stride(x):
        row, column = i // width, i % width
        if width > 0 and slots[row] >= 0:
            out[int(slots[row]) * width + column] = x[i]  # fault: out[int(slots[row]) * (width - 1) + column] = x[i]


@ox.kernel
def scatter_through_two(x: Slice[i32], first: Distinct[i32], second: Distinct[i32], out: MutSlice[i32]) -> None:
    for i in thread.grid_stride(x):
        out[second[first[i]]] = x[i]  # fault: out[second[i] if i % 2 else first[i]] = x[i]


@ox.kernel(block=32)
def route_to_experts(x: Slice[i32], places: Distinct[i32], out: MutSlice[i32]) -> None:
    token = thread.index_1d()
    if token < len(x):
        for choice in range(2):
            out[places[2 * token + choice]] = x[token]  # fault: out[places[token + choice]] = x[token]


@ox.kernel
def scale_segments(starts: Offsets[i32], values: MutSlice[i32]) -> None:
    for row in thread.grid_stride(len(starts) - 1):
        stop = starts[row + 1]  # fault: stop = starts[row + 1] + 1
        for entry in range(starts[row], stop):
            values[entry] *= i32(row)


@ox.kernel(block=64)
def a_warp_per_segment(starts: Offsets[i64], values: MutSlice[i32]) -> None:
    row = thread.index_1d() // 32  # fault: row = thread.index_1d() // 64
    if row < len(starts) - 1:
        segment = values[starts[row] : starts[row + 1]]
        for k in range(warp.lane_id(), len(segment), 32):
            segment[k] += i32(k)


@ox.kernel
def sort_each_segment(starts: Offsets[u32], values: MutSlice[i32]) -> None:
    for row in thread.grid_stride(len(starts) - 1):
        segment = values[starts[row] : starts[row + 1]]  # fault: segment = values[starts[row] :]
        for k in range(1, len(segment)):
            while k > 0 and segment[k - 1] > segment[k]:
                segment[k - 1], segment[k] = segment[k], segment[k - 1]
                k -= 1


@ox.kernel(block=4)
def ragged_rows(starts: Offsets[i32], out: MutSlice2D[i32]) -> None:
    first, last = starts[block.idx.y], starts[block.idx.y + 1]
    for position in range(first + 2 * block.idx.x, last, 2 * grid.dim.x):
        for row in range(position, min(position + 2, last)):  # fault: for row in range(position, position + 2):
            out[row, thread.idx.x] = i32(row - first)


@ox.kernel
def chosen_segments(chosen: Distinct[i32], starts: Offsets[i32], values: MutSlice[i32]) -> None:
    for i in thread.grid_stride(chosen):
        row = chosen[i]  # fault: row = chosen[i] // 2
        if row >= 0:
            for entry in range(starts[row], starts[row + 1]):
                values[entry] += 1


@ox.kernel
def scatter_each_segment(starts: Offsets[i32], places: Distinct[i32], out: MutSlice[i32]) -> None:
    for row in thread.grid_stride(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            out[places[entry]] = i32(row)  # fault: out[places[entry - starts[row]]] = i32(row)


@ox.kernel
def filter_each_segment(starts: Offsets[i32], x: Slice[i32], out: MutSlice[i32]) -> None:
    for row in thread.grid_stride(len(starts) - 1):
        kept = 0
        for entry in range(starts[row], starts[row + 1]):
            if x[entry] > 0:
                out[starts[row] + kept] = x[entry]
                kept += 1  # fault: kept += 2


@ox.kernel
def fill_buckets(keys: Slice[u8], starts: Offsets[i32], filled: MutSlice[i32], out: MutSlice[i32]) -> None:
    for i in thread.grid_stride(keys):
        key = int(keys[i])
        place = starts[key] + atomic.add(filled, key, 1)
        if starts[key] <= place < starts[key + 1]:  # fault: if starts[key] <= place:
            out[place] = i32(key)


@ox.kernel(block=32)
def stage_the_slots(x: Slice2D[i32], slots: Distinct[i32], out: MutSlice2D[i32]) -> None:
    staged, t = ox.SharedArray(i32, 32), thread.idx.x
    staged[t] = slots[thread.index_1d()]
    block.sync()
    for row in range(32):
        out[staged[row], t] = x[block.idx.x * 32 + row, t]  # fault: out[staged[row], t // 2] = x[row, t]


@ox.kernel(block=32)
def one_lane_reads_the_bounds(starts: Offsets[i32], values: MutSlice[i32]) -> None:
    lane, bound = warp.lane_id(), i32(0)
    if lane < 2:
        bound = starts[block.idx.x + lane]
    first, last = warp.shuffle(bound, 0), warp.shuffle(bound, 1)  # fault: first, last = i32(0), warp.shuffle(bound, 1)
    for entry in range(first + lane, last, 32):
        values[entry] += i32(block.idx.x)


@ox.kernel(block=64)
def reverse_through_a_table(x: Slice[i32], out: MutSlice[i32]) -> None:
    table, t = ox.SharedArray(i32, 128), thread.idx.x
    for j in range(t, 128, 64):
        table[j] = 127 - j  # fault: table[j] = 127 - j // 4
    block.sync()
    for j in (2 * t, 2 * t + 1):
        out[block.idx.x * 128 + table[j]] = x[block.idx.x * 128 + j]


@ox.kernel(block=32)
def remember_the_places(x: Slice[i32], out: MutSlice[i32]) -> None:
    places = ox.LocalArray(i64, 4)
    for k in range(4):
        places[k] = block.idx.x * 128 + k * 32 + thread.idx.x  # fault: places[k] = k + thread.index_1d()
    for k in range(4):
        out[places[3 - k]] = x[places[k]]


@ox.kernel(block=64)
def swap_with_a_neighbour(x: Slice[i32], out: MutSlice[i32]) -> None:
    i = thread.index_1d()
    out[warp.shuffle_xor(i, 1)] = x[i]  # fault: out[warp.shuffle_up(i, 1)] = x[i]


@ox.kernel(block=32)
def follow_the_first(x: MutSlice[i32]) -> None:
    i = thread.index_1d()
    if x[i] != x[0]:  # fault: if x[i] != x[0] + 1:
        x[i] = x[0]
