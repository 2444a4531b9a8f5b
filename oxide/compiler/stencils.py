"""What a stencil's decorator says, as plain data that the launcher, the front end and the mypy plugin share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

from oxide.compiler import groups
from oxide.compiler.launch import Parameter
from oxide.compiler.types import Dim3
from oxide.errors import ArgumentError, shown
from oxide.integers import integer, integers
from oxide.target import MAX_BLOCK, MAX_THREADS
from oxide.tuples import NamedTuple

Boundary: TypeAlias = Literal["clamp", "wrap", "reflect", "zero"]
MAX_HALO = 1024
_PLANE_TILE, _VOLUME_TILE = (16, 16), (4, 4, 16)


class Tiling(NamedTuple):
    tile: tuple[int, ...]
    """In NumPy's order, as is `halo`. Its length is the stencil's rank."""
    halo: tuple[int, ...]
    boundary: Boundary
    shared: bool | None
    """Whether inputs go through shared memory. `None` leaves that to the compiler."""
    provisional: bool = False
    """The decorator did not say how many axes there are, so the function may yet make this 3-D."""

    @staticmethod
    def of(tile: Any = None, halo: Any = 1, boundary: Any = "clamp", shared: Any = None) -> Tiling:
        """From the decorator's arguments. Raises `ArgumentError`."""
        widths = _integers(halo)
        sizes = _integers(tile) if tile is not None else _VOLUME_TILE if len(widths) == 3 else _PLANE_TILE
        if len(sizes) not in (2, 3) or min(sizes) < 1:
            raise ArgumentError(f"tile= takes two or three positive sizes, such as (16, 16), not {shown(tile)}")
        if math.prod(sizes) > MAX_THREADS or math.prod(sizes[:-2]) > MAX_BLOCK[2]:
            limits = f"at most {MAX_THREADS} cells and {MAX_BLOCK[2]} planes"
            raise ArgumentError(f"a tile has a thread for each cell, so it has {limits}; {sizes} is too large")
        reach = widths or _integers([halo] * len(sizes))
        if len(reach) != len(sizes) or not all(0 <= width <= MAX_HALO for width in reach):
            wanted = f"a width from 0 to {MAX_HALO}, or one for each of the tile's {len(sizes)} axes"
            raise ArgumentError(f"halo= takes {wanted}, not {shown(halo)}")
        if not isinstance(boundary, str) or boundary not in get_args(Boundary):
            raise ArgumentError(f"boundary= takes one of {get_args(Boundary)}, not {shown(boundary)}")
        if not isinstance(shared, bool | None):
            raise ArgumentError(f"shared= takes True, False or None, not {shown(shared)}")
        chosen: Any = boundary
        return Tiling(sizes, reach, chosen, shared, provisional=tile is None and not widths)

    def as_volume(self) -> Tiling:
        """What a provisional tiling becomes in 3-D."""
        return Tiling.of(_VOLUME_TILE, self.halo[0], self.boundary, self.shared)

    @property
    def block(self) -> Dim3:
        return self.tile[-1], self.tile[-2], math.prod(self.tile[:-2])

    def domain(self, parameters: Sequence[Parameter]) -> int | None:
        """Which parameter's shape the stencil covers: its first `DisjointSlice`, else its first array."""
        doubtful = {start + k for start, group in groups.every(parameters) if group.optional for k in range(group.size)}
        arrays = [
            (parameter.access != "disjoint", position)
            for position, parameter in enumerate(parameters)
            if parameter.kind == "array"
            and parameter.rank >= len(self.tile)
            and not parameter.optional
            and position not in doubtful
        ]
        return min(arrays)[1] if arrays else None


def _integers(values: Any) -> tuple[int, ...]:
    """Nothing, unless this is a sequence of integers."""
    return () if integer(values) is not None else integers(values) or ()
