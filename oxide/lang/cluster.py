"""The blocks of one cluster, which run at the same time and can reach each other's shared memory.

A kernel declares its cluster with `@kernel(cluster=...)`, and then needs sm_90 or newer. Blocks are ranked with x
fastest. Every thread of the cluster must reach a `sync()`, a reduction or a scan, and each of those is a `sync()`.
"""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from oxide.lang.axes import Axes
from oxide.lang.marks import kernel_only
from oxide.lang.slices import _Array

__all__ = [
    "block_idx",
    "block_rank",
    "dim",
    "exclusive_scan",
    "idx",
    "inclusive_scan",
    "max",
    "min",
    "reduce",
    "shared",
    "size",
    "sum",
    "sync",
]

_T = TypeVar("_T")
_Shared = TypeVar("_Shared", bound=_Array[Any])

idx = Axes("cluster_idx")
"""This cluster's place in the grid, counted in clusters."""
dim = Axes("cluster_dim")
"""The cluster's shape, in blocks. It is a constant."""
block_idx = Axes("cluster_block_idx")
"""This block's place in its cluster."""


@kernel_only
def size() -> int:
    """The number of blocks in a cluster. It is a constant."""


@kernel_only
def block_rank() -> int:
    """This block's number in its cluster, from 0 to `size() - 1`."""


@kernel_only
def sync() -> None:
    """Wait for every thread of the cluster, and see what they wrote before."""


@kernel_only
def shared(array: _Shared, rank: int) -> _Shared:
    """A shared array, or a row of one, as the block of this rank holds it.

    It is read, written and updated atomically like any shared array. A rank out of range is a fault at the access.
    """


@kernel_only
def sum(value: _T) -> _T:
    """The sum over every thread of the cluster, with the types of `block.sum`."""


@kernel_only
def min(value: _T) -> _T:
    """The least `value`. As in NumPy, one `nan` makes it `nan`. Tuples compare as in Python."""


@kernel_only
def max(value: _T) -> _T:
    """The greatest `value`. As in NumPy, one `nan` makes it `nan`. Tuples compare as in Python."""


@kernel_only
def reduce(value: _T, op: Callable[[_T, _T], _T]) -> _T:
    """All the threads' values, combined in order by an associative `op`. It need not be commutative."""


@kernel_only
def inclusive_scan(value: _T, op: Callable[[_T, _T], _T] = operator.add) -> _T:
    """As `block.inclusive_scan`, over the cluster's blocks in the order of their ranks."""


@kernel_only
def exclusive_scan(
    value: _T, op: Callable[[_T, _T], _T] = operator.add, initial: _T | None = None, *, identity: _T | None = None
) -> _T:
    """As `block.exclusive_scan`, over the cluster's blocks in the order of their ranks."""
