"""A small launch, and NumPy's answer to it, for each kernel whose addresses depend on data.

They are written as the textbook kernels are, each with a twin. Where tickets decide the order, the answer is sorted.
"""

import copy
import functools
from pathlib import Path
from typing import Any

import numpy as np

from tests.corpus.textbook import Case, _ints, _zeros

MODULES = [Path(__file__).with_name(f"irregular_{name}.py") for name in ("places", "queues", "programs")]
_COUNTS = np.array([3, 0, 40, 1, 0, 0, 7, 2, 11], np.int32)


def _offsets(counts: Any, like: Any = np.int32) -> Any:
    return np.concatenate([[0], np.cumsum(counts)]).astype(like)


def _shuffled(count: int, like: Any = np.int32, seed: int = 0) -> Any:
    return np.random.default_rng(seed).permutation(count).astype(like)


def _scattered(x: Any, places: Any, length: int) -> Any:
    out = np.zeros((length, *x.shape[1:]), x.dtype)
    out[places[places >= 0]] = x[places >= 0]
    return out


def _packed(rows: Any) -> Any:
    """The positive numbers of each row, and then zeros."""
    return np.take_along_axis(np.maximum(rows, 0), np.argsort(rows <= 0, axis=1, kind="stable"), 1)


def _places() -> dict[str, Case]:
    x, places, others, rows = _ints(64), _shuffled(64), _shuffled(64, seed=1), _ints(6, 11)
    holes, slots = np.where(x > 50, -1, places).astype(np.int64), np.array([5, -1, 0, 4, -1, 7], np.int64)
    starts, row_of = _offsets(_COUNTS), np.repeat(np.arange(9), _COUNTS)
    within, segments = np.arange(64) - starts[row_of], np.split(x, starts[1:-1])
    particles, chosen = np.zeros(64, [("x", "f4"), ("charge", "i4")]), np.array([2, -1, 3, 7, 6, -1], np.int32)
    keys, wide, pairs = (abs(x) % 5).astype(np.uint8), _ints(64, 32), _ints(256)
    kept = np.concatenate([_packed(segment[None])[0] for segment in segments])
    return {
        "scatter": Case(2, 8, (x, places, _zeros(64)), _scattered(x, places, 64)),
        "scatter_structs": Case(
            3, 32, (x, places.astype(np.uint32), particles), _scattered(x, places, 64), view=lambda out: out["charge"]
        ),
        "scatter_add": Case(2, 8, (x, holes, x.copy()), x + _scattered(x, holes, 64)),
        "append_to_pages": Case(6, 8, (rows, slots, _zeros(2, 4, 11)), _scattered(rows, slots, 8).reshape(2, 4, 11)),
        "scatter_flat_rows": Case(
            2, 8, (rows.ravel(), slots.astype(np.int32), 11, _zeros(88)), _scattered(rows, slots, 8).ravel()
        ),
        "scatter_through_two": Case(2, 8, (x, places, others, _zeros(64)), _scattered(x, others[places], 64)),
        "route_to_experts": Case(2, 32, (x[:32], places, _zeros(64)), _scattered(x[:32].repeat(2), places, 64)),
        "scale_segments": Case(2, 4, (starts[:-1], x.copy()), x * np.where(row_of < 8, row_of, 1)),
        "a_warp_per_segment": Case(5, 64, (starts.astype(np.int64), x.copy()), x + within),
        "sort_each_segment": Case(
            2, 4, (starts.astype(np.uint32), x.copy()), np.concatenate([*map(np.sort, segments)])
        ),
        "ragged_rows": Case((3, 9), 4, (starts, _zeros(66, 4)), np.pad(within, (0, 2))[:, None].repeat(4, 1)),
        "chosen_segments": Case(2, 2, (chosen, starts, x.copy()), x + np.isin(row_of, chosen)),
        "scatter_each_segment": Case(2, 4, (starts, places, _zeros(64)), _scattered(row_of, places, 64)),
        "filter_each_segment": Case(2, 4, (starts, x, _zeros(64)), kept),
        "fill_buckets": Case(2, 8, (keys, _offsets([2] * 5), _zeros(5), _zeros(10)), np.arange(10) // 2),
        "stage_the_slots": Case(2, 32, (wide, places, _zeros(64, 32)), _scattered(wide, places, 64)),
        "one_lane_reads_the_bounds": Case(9, 32, (starts, x.copy()), x + row_of),
        "reverse_through_a_table": Case(2, 64, (pairs, _zeros(256)), pairs.reshape(2, -1)[:, ::-1].ravel()),
        "remember_the_places": Case(2, 32, (pairs, _zeros(256)), pairs.reshape(2, 4, 32)[:, ::-1].ravel()),
        "swap_with_a_neighbour": Case(4, 64, (pairs, _zeros(256)), pairs.reshape(-1, 2)[:, ::-1].ravel()),
        "follow_the_first": Case(2, 32, (x.copy(),), np.full(64, x[0])),
    }


def _queues() -> dict[str, Case]:
    x, table, starts = _ints(128), _ints(7, 45), _offsets(_COUNTS)
    keys, positive, two, four = (
        (abs(x) % 8).astype(np.uint8),
        np.sort(np.maximum(x, 0)),
        *(x.reshape(n, -1) for n in (2, 4)),
    )
    sizes, counts, sparse = (
        np.bincount(keys),
        np.tile(np.array([4, -2, 3, 0], np.int32), 32),
        np.where(np.arange(128) % 32, x, -1).astype(np.int32),
    )
    repeated = np.repeat(counts, np.maximum(counts, 0))

    def edges(blocks: int, threads: int, like: Any = np.int32, starts: Any = starts) -> Case:
        return Case(
            blocks, threads, (starts, _zeros(1, like=like), _zeros(starts[-1])), np.arange(starts[-1]), view=np.sort
        )

    def compacted(threads: int, like: Any = np.int32, blocks: int = 2, x: Any = x) -> Case:
        return Case(blocks, threads, (x, _zeros(1, like=like), _zeros(128)), np.sort(np.maximum(x, 0)), view=np.sort)

    buckets = Case(2, 64, (keys, _offsets(sizes), _zeros(8), _zeros(128)), np.sort(keys))
    return {
        "expand_a_frontier": edges(2, 4),
        "reserve_a_run": edges(2, 4, np.uint32),
        "drain_a_queue": Case(3, 8, (_zeros(1), x.copy()), 2 * x),
        "blocks_take_rows": Case(3, 8, (_zeros(1), table.copy()), 2 * table),
        "warps_take_chunks": Case(2, 64, (_zeros(1, like=np.int64), table.ravel().copy()), 2 * table.ravel()),
        "bins_with_a_capacity": Case(2, 8, (keys, _zeros(8), _zeros(8, 16)), np.arange(16) < sizes[:, None]),
        "pack_by_a_scan": Case(2, 64, (x, _zeros(128)), _packed(two).ravel()),
        "pack_by_an_inclusive_scan": Case(4, 32, (x, _zeros(4, 32)), _packed(four)),
        "split_by_sign": Case(
            2, 64, (x, _zeros(128)), np.take_along_axis(two, np.argsort(two >= 0, axis=1, kind="stable"), 1).ravel()
        ),
        "repeat_each": Case(2, 64, (counts, _zeros(1), _zeros(len(repeated))), np.sort(repeated), view=np.sort),
        "expand_by_warps": edges(2, 64, starts=_offsets(abs(x[:120]) % 3 + 1)),
        "pack_by_a_ballot": Case(4, 32, (x, _zeros(128)), _packed(four).ravel()),
        "pack_by_a_shifted_ballot": Case(1, (16, 4), (x[:64].reshape(4, 16), _zeros(2, 32)), _packed(four[:2])),
        "one_atomic_for_a_warp": compacted(64),
        "the_first_lane_leads": compacted(64, np.uint32, x=sparse),
        "one_atomic_for_each_key": buckets,
        "one_atomic_for_a_block": compacted(64),
        "bucket_by_blocks": buckets,
        "queue_in_shared_memory": Case(2, 32, (x, _zeros(1), _zeros(128)), positive, view=np.sort),
        "sort_a_block_by_counting": Case(2, 64, (keys, _zeros(2, 64)), np.sort(keys.reshape(2, 64))),
        "pack_a_long_row": Case(7, 32, (table, _zeros(7, 45)), _packed(table)),
        "pack_a_row_by_ballots": Case(7, 32, (table, _zeros(7, 45)), _packed(table)),
        "pack_four_to_a_thread": Case(1, 32, (x, _zeros(1, 128)), _packed(x[None])),
        "pack_by_tiles_of_eight": Case(4, 32, (x, _zeros(128)), _packed(x.reshape(-1, 8)).ravel()),
        "pack_across_a_cluster": Case(4, 32, (x, _zeros(2, 64)), _packed(two)),
    }


def _programs() -> dict[str, Case]:
    x, heads, rows, slots = _ints(128), _ints(4, 3, 9), _ints(4, 9), np.array([5, -1, 0, 4], np.int64)
    cells, starts, words = abs(x) % 8, _offsets(_COUNTS), abs(x).astype(np.uint32)
    sizes, positive, row_of = np.bincount(cells), np.sort(np.maximum(x, 0)), np.repeat(np.arange(9), _COUNTS)
    pages, lengths, experts = _shuffled(8), np.array([9, 1, 5, 1], np.int32), np.array([1, 0, 1, 1], np.int32)
    paged, ends, near = _zeros(8, 4, 9), (words[:64] % 9), _ints(5, 9)
    paged[pages[[2, 5, 6]], 1] = rows[1:]
    reached = np.unique(ends[:43])
    by_digit = words[np.argsort(words & 3, kind="stable")]

    def runs(blocks: int, like: Any) -> Any:
        return _offsets([(part & 3 == digit).sum() for digit in range(4) for part in np.split(words, blocks)], like)

    def compacted(blocks: int, threads: Any, like: Any) -> Case:
        return Case(blocks, threads, (x, _zeros(1, like=like), _zeros(128)), positive, view=np.sort)

    in_one_block = Case(1, 128, (x, _zeros(1, 128)), _packed(x[None]))
    return {
        "append_heads": Case(
            4,
            (8, 2),
            (heads, slots, _zeros(2, 3, 4, 9)),
            _scattered(heads, slots, 8).reshape(2, 4, 3, 9).swapaxes(1, 2),
        ),
        "append_flat": Case(
            4, 16, (heads.ravel(), slots.astype(np.int32), 3, 9, _zeros(216)), _scattered(heads, slots, 8).ravel()
        ),
        "append_by_page_table": Case(4, 8, (rows, pages, lengths, 2, _zeros(8, 4, 9)), paged),
        "dispatch_tokens": Case(
            4,
            32,
            (rows[experts], experts, _zeros(2, like=np.uint32), _zeros(2, 2, 9)),
            rows[:2, None] * np.array([[1, 0], [1, 1]])[:, :, None],
        ),
        "bins_in_a_flat_array": Case(2, 8, (cells, 3, _zeros(8), _zeros(24)), np.arange(24) // 3),
        "visit_neighbours": Case(
            2,
            2,
            (
                starts.astype(np.int64),
                ends,
                np.arange(3, dtype=np.uint32),
                _zeros(9),
                _zeros(1, like=np.uint64),
                reached * 0,
            ),
            reached,
            view=np.sort,
        ),
        "select_in_a_loop": compacted(1, (32, 2), np.uint32),
        "partition_from_both_ends": Case(
            2, 64, (x, _zeros(2), _zeros(2, 128)), [np.arange(128) < (x > 0).sum(), np.arange(128) >= (x > 0).sum()]
        ),
        "totals_summed_by_each_thread": in_one_block,
        "totals_scanned_by_a_warp": in_one_block,
        "totals_scanned_by_one_thread": compacted(1, 128, np.int32),
        "warps_reserve_in_the_block": compacted(2, 64, np.uint32),
        "radix_sort_by_splits": Case(2, 64, (words.reshape(2, 64).copy(),), np.sort(words.reshape(2, 64))),
        "radix_pass": Case(2, 64, (words, runs(2, np.uint32), 0, words * 0), by_digit),
        "radix_pass_by_matching": Case(4, 32, (words, runs(4, np.int32), words * 0), by_digit),
        "attention_output": Case(
            (20, 1, 9), (4, 2), (starts, _zeros(64, 1, 5)), (np.arange(64) - starts[row_of]).repeat(5).reshape(64, 1, 5)
        ),
        "transpose_csr": Case(
            9,
            32,
            (starts.astype(np.uint32), ends, _offsets([2] * 9, np.uint32), _zeros(9, like=np.uint32), ends[:18] * 0),
            np.arange(18) // 2,
        ),
        "cursors_within_segments": Case(
            2, 8, (cells.astype(np.uint8), _offsets([2] * 8), _offsets([2] * 8), _zeros(16)), np.arange(16) // 2
        ),
        "count_down_within_segments": Case(
            2, 8, (cells.astype(np.uint8), _offsets(sizes), sizes.astype(np.int32), _zeros(128)), np.sort(cells)
        ),
        "neighbour_lists": Case(
            2, 4, (near, _offsets((near > 0).sum(1), np.int64), near[near > 0] * 0), near[near > 0]
        ),
        "scan_from_a_base": Case(2, 64, (x, _zeros(128)), _packed(x.reshape(2, 64)).ravel()),
    }


@functools.cache
def _cases() -> dict[str, Case]:
    return _places() | _queues() | _programs()


def case(name: str) -> Case:
    """A kernel's launch, with arrays of its own."""
    return copy.deepcopy(_cases()[name])
