"""Two 4-bit integers as a word of two halves, and arithmetic on such words."""

from __future__ import annotations

from oxide.compiler.ir.schema import Intrinsic, family
from oxide.compiler.operations.tiles import MIN_ARCH
from oxide.compiler.types import Scalar

_MASKED = 'asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"({r0}) : "r"({0}), "r"({1}), "r"({2}))'

AND_XOR = Intrinsic("and_xor", "u32, u32, u32 -> u32", _MASKED, "pure")
"""`a & b ^ c`. Left to itself, the assembler makes two instructions of it when two of them are constants."""


@family
def fma_pairs(kind: Scalar) -> Intrinsic:
    """`a * b + c` for each half, which is all that sm_80 has for bf16. An old GPU is refused under the user's name."""
    code = f'asm("fma.rn.{kind}x2 %0, %1, %2, %3;" : "=r"({{r0}}) : "r"({{0}}), "r"({{1}}), "r"({{2}}))'
    return Intrinsic("tiles.unpack_int4", "u32, u32, u32 -> u32", code, "pure", min_arch=MIN_ARCH)
