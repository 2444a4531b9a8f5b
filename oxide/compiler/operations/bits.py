"""`ox.bits`. `I` is an unsigned integer unless its sign matters, and `W` is one of 32 bits."""

from __future__ import annotations

from oxide.compiler.ir.schema import Intrinsic
from oxide.compiler.types import Scalar

UNSIGNED = {8: Scalar.U8, 16: Scalar.U16, 32: Scalar.U32, 64: Scalar.U64}
SIGNED = {8: Scalar.I8, 16: Scalar.I16, 32: Scalar.I32, 64: Scalar.I64}


def _row(name: str, signature: str, narrow: str, wide: str = "", *signed: str) -> Intrinsic:
    """The code for up to 32 bits and for 64, and the same two for signed operands. `{n}` is their width."""
    code = {kind: (narrow, wide or narrow)[bits == 64] for bits, kind in UNSIGNED.items() if "I" in signature}
    code |= {Scalar.U32: narrow} | {kind: signed[bits == 64] for bits, kind in SIGNED.items() if signed}
    code = {kind: text.replace("{n}", str(kind.bits)) for kind, text in code.items()}
    counts = {kind: (0, kind.bits) for kind in code} if signature.endswith("i32") else None
    return Intrinsic(name, signature, code, "pure", bounds=counts, folds=True)


TABLE = (
    POPC := _row("popc", "I -> i32", "__popc({0})", "__popcll({0})"),
    CLZ := _row("clz", "I -> i32", "__clz({0}) - (32 - {n})", "__clzll({0})"),
    CTZ := _row("ctz", "I -> i32", "min(__clz(__brev({0})), {n})", "__clzll(__brevll({0}))"),
    FFS := _row("ffs", "I -> i32", "__ffs({0})", "__ffsll({0})"),
    BREV := _row("brev", "I -> I", "__brev({0}) >> (32 - {n})", "__brevll({0})"),
    _row("rotate_left", "I, u32 -> I", "{0} << ({1} & {n} - 1) | {0} >> (0 - {1} & {n} - 1)"),
    _row("rotate_right", "I, u32 -> I", "{0} >> ({1} & {n} - 1) | {0} << (0 - {1} & {n} - 1)"),
    _row(
        "mulhi", "I, I -> I",
        "(u64){0} * {1} >> {n}", "__umul64hi({0}, {1})", "(i64){0} * {1} >> {n}", "__mul64hi({0}, {1})",
    ),
    BYTE_PERM := _row("byte_perm", "W, W, u32 -> W", "__byte_perm({0}, {1}, {2})"),
    _row("funnel_shift_left", "W, W, u32 -> W", "__funnelshift_l({0}, {1}, {2})"),
    _row("funnel_shift_right", "W, W, u32 -> W", "__funnelshift_r({0}, {1}, {2})"),
)  # fmt: skip
HIGHEST_BIT = Intrinsic("highest_bit", "u32 -> i32", "31 - __clz({0})", "pure", bounds=(-1, 31))
