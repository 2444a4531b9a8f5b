"""Which types and shapes a tile in shared memory may have."""

from __future__ import annotations

from collections.abc import Sequence

from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.primitives.tiles.kinds import TileShape, known
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.tiles import TileSlot
from oxide.compiler.types import Scalar

FACTORS = (Scalar.F16, Scalar.BF16, Scalar.F32, Scalar.F8E4M3, Scalar.F8E5M2, Scalar.I8, Scalar.U8)
ELEMENTS = (*FACTORS, Scalar.I32, Scalar.U32)
SIDE_STEP, LONGEST_SIDE = 16, 256


def listed(elements: Sequence[Scalar]) -> str:
    return f"{', '.join(map(str, elements[:-1]))} or {elements[-1]}"


def slot_for(b: Builder, element: Scalar, shape: TileShape, what: str, array: ir.Array | None = None) -> TileSlot:
    if element not in ELEMENTS:
        message = f"{what} holds {listed(ELEMENTS)}, not {element}"
        raise b.error("oxide-type", message, "use tiles.load and .astype(f16) in its place")
    for length in map(known, shape):
        if length is not None and not (0 < length <= LONGEST_SIDE and length % SIDE_STEP == 0):
            message = f"each side of {what} is a multiple of {SIDE_STEP} up to {LONGEST_SIDE}, not {length}"
            short = "round it up; what is past an array's edge reads as zero"
            fix = short if length < LONGEST_SIDE else f"split it into several of at most {LONGEST_SIDE}"
            raise b.error("oxide-type", message, fix)
    return TileSlot(element, known(shape.rows) or SIDE_STEP, known(shape.columns) or SIDE_STEP, array)
