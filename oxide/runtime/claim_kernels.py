"""The kernels that check a `Distinct` or an `Offsets`. `claims.py` compiles and launches them.

Each check closes the gate before it faults, since a thread that has faulted writes nothing.
"""

from __future__ import annotations

from typing import TypeVar

from oxide.lang import atomic, thread
from oxide.lang.marks import device
from oxide.lang.scalars import cast, u32, u64
from oxide.lang.slices import DisjointSlice, MutSlice, Slice

T = TypeVar("T", bound=int)
P = TypeVar("P", bound=int)


def copy_indices(
    given: Slice[T], copy: DisjointSlice[T], table: DisjointSlice[P] | None, gate: DisjointSlice[u32]
) -> None:
    """Take the snapshot, and clear what its check writes."""
    for i in thread.grid_stride(copy):
        copy[i] = given[i]
    if table is not None:
        for i in thread.grid_stride(table):
            table[i] = 0
    for i in thread.grid_stride(gate):
        gate[i] = 0


@device
def _mixed(key: u64) -> u64:
    """SplitMix64's finalizer. Each bit of the result depends on every bit of the key, so no stride clusters."""
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    return key ^ (key >> 31)


def check_distinct(indices: Slice[T], table: MutSlice[P], gate: MutSlice[u32], salt: u64) -> None:
    """Insert each position, plus one, in a hash table that is at most half full and whose length is a power of two.

    Two equal values probe the same slots, and a slot never changes once it is taken. So the one that comes second to
    the slot that the other took finds it there.
    """
    last = len(table) - 1
    for i in thread.grid_stride(indices):
        value = indices[i]
        slot = int(_mixed(u64(value) ^ salt) >> 1) & last
        while value >= 0:
            j = int(atomic.compare_exchange(table, slot, cast(P, 0), cast(P, i + 1))) - 1
            if j < 0:
                break
            if indices[j] == value:
                atomic.store(gate, 0, 1)
            assert indices[j] != value, f"elements {min(i, j)} and {max(i, j)} are both {value}"
            slot = (slot + 1) & last


def check_offsets(indices: Slice[T], gate: MutSlice[u32]) -> None:
    """If the first is not negative and none is less than the one before, none is negative."""
    for i in thread.grid_stride(indices):
        value, before = indices[i], indices.get(i - 1, 0)
        if value < before:
            atomic.store(gate, 0, 1)
            assert i > 0, f"element 0 is {value}, which is negative"
        assert value >= before, f"element {i - 1} is {before} and element {i} is {value}, which is less"
