"""Tiles: small matrices that the threads of a block hold and work on together.

The kernel declares a 1-D `block` of whole warps. Every thread of the block must reach each operation, with the same
arguments. Which thread holds which element is the compiler's business.
"""

from oxide.lang.tiles.loops import pipeline, schedule, window
from oxide.lang.tiles.products import mma, unpack_int4
from oxide.lang.tiles.values import (
    SharedTile,
    Tile,
    Window,
    atomic_add,
    column_numbers,
    full,
    load,
    map,
    row_numbers,
    store,
    where,
    zeros,
)

__all__ = [
    "SharedTile", "Tile", "Window", "atomic_add", "column_numbers", "full", "load", "map", "mma", "pipeline",
    "row_numbers", "schedule", "store", "unpack_int4", "where", "window", "zeros",
]  # fmt: skip
