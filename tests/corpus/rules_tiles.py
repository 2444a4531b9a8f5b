"""The rules of tiles. `rules.py` explains the marks."""

from typing import TypeVar

import oxide as ox
from oxide import Const, DisjointSlice2D, MutSlice, MutSlice2D, Slice2D, block, f16, f32, i8, i32, thread, u8
from oxide.experimental import tiles
from oxide.experimental.tiles import SharedTile, Tile

T = TypeVar("T", bound=float)


@ox.kernel(block=64)
def overlapping_blocks(c: MutSlice2D[f32]) -> None:
    t = tiles.zeros((32, 8))
    tiles.store(c, (block.idx.x * 32, 0), t)  # oxide-race: tiles.store(c, (block.idx.x * 31, 0), t)


@ox.kernel(block=64)
def overlapping_blocks_of_any_size(c: MutSlice2D[f32], n: Const[int]) -> None:
    t = tiles.zeros((32 * n, 8))
    tiles.store(c, (block.idx.x * (32 * n), 0), t)  # oxide-race: tiles.store(c, (block.idx.x * 16, 0), t)


@ox.kernel(block=64)
def read_by_another_thread(out: MutSlice[f32]) -> None:
    s = ox.SharedArray(f32, (32, 8))
    tiles.store(s, (0, 0), tiles.zeros((32, 8)))
    block.sync()  # fault: pass
    out[thread.index_1d()] = s[0, 7]  # then oxide-race


@ox.kernel(block=64)
def reached_by_some(c: MutSlice2D[f32]) -> None:
    t = tiles.zeros((32, 8))
    if block.idx.x < 1:  # fault: if block.idx.x < 1 and thread.idx.x < 32:
        tiles.store(c, (0, 0), t)  # then oxide-barrier


@ox.kernel(block=64)
def own_origin(a: Slice2D[f32]) -> None:
    tiles.load(a, (block.idx.x, 0), (32, 8))  # oxide-barrier: tiles.load(a, (thread.idx.x, 0), (32, 8))


@ox.kernel(block=64)
def own_factor(a: Slice2D[f32]) -> None:
    t, n = tiles.zeros((32, 8)), thread.idx.x
    t = t * (n // 64)  # oxide-barrier: t = t * (n // 32)


@ox.kernel(block=64)
def own_capture(a: Slice2D[f32]) -> None:
    n = block.idx.x  # fault: n = thread.idx.x
    tiles.map(lambda v: v if v > n else 0.0, tiles.zeros((32, 8)))  # then oxide-barrier


@ox.kernel(block=64)
def own_choice_of_tile(a: Slice2D[f32]) -> None:
    x, y = tiles.zeros((32, 8)), tiles.full((32, 8), 1.0)
    chosen = x if block.idx.x else y  # fault: chosen = x if thread.idx.x else y
    chosen.row_sum()  # then oxide-barrier


@ox.kernel(block=64)
def function_of_the_thread(a: Slice2D[f32]) -> None:
    t = tiles.zeros((32, 8))
    tiles.map(lambda v: v + block.idx.x, t)  # oxide-unsupported: tiles.map(lambda v: v + thread.idx.x, t)


@ox.kernel(block=64)
def function_with_an_effect(a: Slice2D[f32], n: MutSlice[f32]) -> None:
    t = tiles.zeros((32, 8))
    tiles.map(lambda v: v + n[0], t)  # oxide-unsupported: tiles.map(lambda v: ox.atomic.add(n, 0, v), t)


@ox.kernel(block=64)
def function_with_a_scan(a: Slice2D[f32]) -> None:
    t = tiles.zeros((32, 8))
    tiles.map(lambda v: v + 1, t)  # oxide-unsupported: tiles.map(lambda v: block.inclusive_scan(v), t)


@ox.kernel(block=64)
def function_with_a_reduction(a: Slice2D[f32]) -> None:
    t = tiles.zeros((32, 8))
    t.row_reduce(lambda x, y: x + y)  # oxide-unsupported: t.row_reduce(lambda x, y: x + ox.warp.max(y))


@ox.kernel(block=64)
def own_turns(a: Slice2D[f16]) -> None:
    n = block.idx.x  # fault: n = thread.idx.x
    for _ in tiles.pipeline(tiles.window(a, (0, 0), (32, 16)), turns=n):  # then oxide-barrier
        pass


@ox.kernel(block=64)
def own_break(a: Slice2D[f16]) -> None:
    for _ in tiles.pipeline(tiles.window(a, (0, 0), (32, 16)), turns=9):  # then oxide-barrier
        if block.idx.x:  # fault: if thread.idx.x:
            break


@ox.kernel(block=64)
def return_with_copies_in_flight(a: Slice2D[f16]) -> None:
    for _ in tiles.pipeline(tiles.window(a, (0, 0), (32, 16)), turns=9):
        if block.idx.x:
            break  # oxide-unsupported: return


@ox.kernel(block=64)
def kept_for_the_next_turn(a: Slice2D[f16]) -> None:
    last: Tile[f16] | SharedTile[f16] | None = None
    for x in tiles.pipeline(tiles.window(a, (0, 0), (32, 32), (32, 0)), turns=9):
        if last is not None:  # then oxide-unsupported
            tiles.zeros((32, 8))
        last = x.load()  # fault: last = x


@ox.kernel(block=64)
def kept_after_a_break(a: Slice2D[f16]) -> None:
    last: Tile[f16] | SharedTile[f16] | None = None
    for x in tiles.pipeline(tiles.window(a, (0, 0), (32, 32)), turns=9):
        last = x.load()  # fault: last = x
        break
    if last is not None:  # then oxide-unsupported
        tiles.mma(last, last)


@ox.kernel(block=64)
def turns_out_of_step(a: Slice2D[f16]) -> None:
    w = tiles.window(a, (0, 0), (32, 16))
    for _ in enumerate(tiles.pipeline(w, turns=9)):  # oxide-unsupported: for _ in zip(a, tiles.pipeline(w, turns=9)):
        pass


@ox.kernel(block=64)
def read_ahead_of_a_write(a: Slice2D[f16], c: MutSlice2D[f16]) -> None:
    tiles.window(a, (0, 0), (32, 16))  # oxide-type: tiles.window(c, (0, 0), (32, 16))


@ox.kernel(block=64)
def one_threads_array(c: MutSlice2D[f32], d: DisjointSlice2D[f32]) -> None:
    tiles.load(c, (0, 0), (32, 8))  # oxide-witness: tiles.load(d, (0, 0), (32, 8))


@ox.kernel(block=64)  # fault: @ox.kernel
def no_block(a: Slice2D[f32]) -> None:
    tiles.zeros((32, 8))  # then oxide-type


@ox.kernel(block=64)
def an_empty_tile(a: Slice2D[f32]) -> None:
    tiles.zeros((1, 8))  # oxide-type: tiles.zeros((0, 8))


@ox.kernel(block=64)
def window_sides(a: Slice2D[f32]) -> None:
    tiles.window(a, (0, 0), (32, 16))  # oxide-type: tiles.window(a, (0, 0), (32, 8))


@ox.kernel(block=64)
def shapes_that_do_not_broadcast(a: Slice2D[f32]) -> None:
    t = tiles.zeros((32, 8))
    t = t + tiles.zeros((1, 8))  # oxide-type: t = t + tiles.zeros((1, 16))


@ox.kernel(block=64)
def depths_that_differ(a: Slice2D[f16]) -> None:
    for x in tiles.pipeline(tiles.window(a, (0, 0), (32, 16)), turns=1):
        tiles.mma(x, x.transpose())  # oxide-type: tiles.mma(x, x)


@ox.kernel(block=64)
def silent_tf32(a: Slice2D[f32]) -> None:
    t = tiles.zeros((32, 32))
    tiles.mma(t, t, tf32=True)  # oxide-type: tiles.mma(t, t)


@ox.kernel(block=64)
def half_accumulator(a: Slice2D[f16]) -> None:
    t = tiles.load(a, (0, 0), (32, 32))
    tiles.mma(t, t, t.astype(f32))  # oxide-type: tiles.mma(t, t, t)


@ox.kernel(block=64)
def sums_of_bytes(a: Slice2D[i8], b: Slice2D[u8]) -> None:
    t, u = tiles.load(a, (0, 0), (32, 32)), tiles.load(b, (0, 0), (32, 32))
    total = tiles.full((32, 32), i32(0))
    tiles.mma(t, u, total)  # oxide-type: tiles.mma(t, u, total.astype(f32))


@ox.kernel(block=64)
def depth_of_bytes(a: Slice2D[i8]) -> None:
    t = tiles.load(a, (0, 0), (16, 32))
    tiles.mma(t, t.transpose())  # oxide-type: tiles.mma(t.transpose(), t)


@ox.kernel(block=64)
def factor_read_before_a_barrier(a: Slice2D[f16]) -> None:
    s, t = ox.SharedArray(f16, (16, 16)), tiles.load(a, (0, 0), (16, 16))
    s[thread.idx.x // 16, thread.idx.x % 16] = 1
    block.sync()  # fault: pass
    tiles.mma(s, t)  # then oxide-race


@ox.kernel(block=64)
def factor_written_before_a_barrier(a: Slice2D[f16]) -> None:
    s, t = ox.SharedArray(f16, (16, 16)), tiles.load(a, (0, 0), (16, 16))
    tiles.mma(t, s.T)
    block.sync()  # fault: pass
    s[thread.idx.x // 16, thread.idx.x % 16] = 1  # then oxide-race


@ox.kernel(block=64)
def nibbles_of_any_size(a: Slice2D[u8], b: Slice2D[f16], n: Const[int]) -> None:
    scale = tiles.load(b, (0, 0), (1, 32))
    for x in tiles.pipeline(tiles.window(a, (0, 0), (32 * n, 16 * n)), turns=1):
        tiles.unpack_int4(x, f16, scale=scale)  # oxide-type: tiles.unpack_int4(x, f32, scale=scale)


@ox.kernel(block=64)
def own_scale(a: Slice2D[u8]) -> None:
    t = tiles.load(a, (0, 0), (32, 8))
    tiles.unpack_int4(t, f16, scale=block.idx.x)  # oxide-barrier: tiles.unpack_int4(t, f16, scale=thread.idx.x)


@ox.device
def _squared(x: SharedTile[T], total: Tile[f32]) -> Tile[f32]:
    return tiles.mma(x, x, total)


@ox.kernel(block=64)
def annotated_element(a: Slice2D[f16]) -> None:
    t = tiles.zeros((32, 32))
    for x in tiles.pipeline(tiles.window(a, (0, 0), (32, 32)), turns=1):
        _squared(x, t)  # oxide-type: _squared(x, t.astype(f16))


@ox.kernel(block=64)
def type_of_another_tile(a: Slice2D[f16]) -> None:
    t, total = tiles.load(a, (0, 0), (32, 32)), tiles.zeros((32, 32))
    tiles.mma(t, total.astype(t.dtype))  # oxide-type: tiles.mma(t, t.astype(t.dtype).row_max())


@ox.kernel(block=64)
def past_the_segment(starts: ox.Offsets[ox.i32], c: MutSlice2D[f32]) -> None:
    first, last = starts[block.idx.x], starts[block.idx.x + 1]
    t = tiles.zeros((5, 8))
    tiles.store(c[first:last], (0, 0), t)  # oxide-race: tiles.store(c[first:], (0, 0), t)


@ox.kernel(block=64)
def overlapping_ragged_tiles(c: MutSlice2D[f32]) -> None:
    t = tiles.zeros((5, 7))
    tiles.store(c, (block.idx.x * 5, 0), t)  # oxide-race: tiles.store(c, (block.idx.x * 4, 0), t)


@ox.kernel(block=64)
def stored_where_others_add(c: MutSlice2D[f32], n: Const[int]) -> None:
    t = tiles.zeros((16, 8 * n)).transpose().column_sum()
    tiles.atomic_add(c, (0, 0), t)  # oxide-race: tiles.store(c, (block.idx.x // 2, 0), t)


@ox.kernel(block=64)
def added_to_a_slice(a: Slice2D[f32], c: MutSlice2D[f32]) -> None:
    t = tiles.zeros((16, 8))
    tiles.atomic_add(c, (0, 0), t)  # oxide-readonly: tiles.atomic_add(a, (0, 0), t)


@ox.kernel(block=64)
def an_exchange_is_no_barrier(out: MutSlice[f32]) -> None:
    s = ox.SharedArray(f32, (1, 64))
    tiles.store(s, (0, 0), tiles.full((32, 64), 1.0).column_sum())
    block.sync()  # fault: tiles.zeros((32, 64)).transpose()
    out[thread.index_1d()] = s[0, 7]  # then oxide-race


@ox.kernel(block=64)
def transposed_by_some(a: Slice2D[f32]) -> None:
    t = tiles.zeros((16, 8))
    if block.idx.x < 32:  # fault: if thread.idx.x < 32:
        t.transpose()  # then oxide-barrier


@ox.kernel(block=64)
def own_column_function(a: Slice2D[f32]) -> None:
    n = block.idx.x  # fault: n = thread.idx.x
    tiles.zeros((32, 8)).column_reduce(lambda x, y: min(x + y, n))  # then oxide-barrier


@ox.kernel(block=64)
def own_mask(a: Slice2D[f32]) -> None:
    n = block.idx.x  # fault: n = thread.idx.x
    tiles.load(a, (0, 0), (16, 8), mask=n < 3)  # then oxide-barrier


@ox.kernel(block=64)
def mask_of_another_shape(a: Slice2D[f32]) -> None:
    wanted = tiles.row_numbers(16) < 3
    tiles.load(a, (0, 0), (16, 8), mask=wanted)  # oxide-type: tiles.load(a, (0, 0), (8, 16), mask=wanted)


@ox.kernel(block=64)
def stored_by_one_block(c: MutSlice2D[f32]) -> None:
    t = tiles.zeros((16, 16))
    tiles.store(c, (0, 0), t, mask=block.idx.x < 1)  # oxide-race: tiles.store(c, (0, 0), t, mask=block.idx.x < 2)
