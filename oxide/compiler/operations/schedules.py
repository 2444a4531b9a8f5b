"""What a tile scheduler tells the race prover."""

from __future__ import annotations

from oxide.compiler.ir.schema import Intrinsic, family, signature
from oxide.compiler.types import Scalar


@family
def visits(sizes: int, coordinates: int) -> Intrinsic:
    """It makes no code. The operands are a block's number and its iteration, some sizes, and a tile's coordinates.

    oxide vouches that, for the same sizes, no other block and no other iteration has these coordinates here. The
    whole block agrees on them all.
    """
    return Intrinsic("visits", signature([Scalar.I64] * (2 + sizes + coordinates)), "")
