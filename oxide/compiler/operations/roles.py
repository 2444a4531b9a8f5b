"""What pipelines need besides the operations of `raw`."""

from __future__ import annotations

from oxide.compiler.ir.schema import Intrinsic, Use, family
from oxide.compiler.operations.asm import constraint, instruction
from oxide.compiler.operations.barriers import BARRIER
from oxide.compiler.types import Scalar

RELEASE_STAGE = instruction(
    "release_stage", "->", "mbarrier.arrive.shared::cluster.b64 _, [$p0];", 90, BARRIER._replace(remote=True)
)
"""An arrival at a neighbour's barrier. It publishes no write, so it does without the fence of a cluster's scope."""
ZERO_CHUNK = instruction("zero_chunk", "->", "st.shared.v4.b32 [$p0], {0, 0, 0, 0};", 0, Use("writes", "shared"))


@family
def consumer_barrier(op: str, threads: int) -> Intrinsic:
    """One of a block's barriers, among its first threads alone. Each but `sync` takes a vote and gives the result."""
    if op == "sync":
        return instruction("consumer_sync", "->", f"bar.sync 1, {threads};", 0)
    reduce = f"bar.red.{op.removeprefix('sync_')}.pred q, 1, {threads}, p; selp.u32 $r, 1, 0, q;"
    reduce = f"bar.red.popc.u32 $r, 1, {threads}, p;" if op == "sync_count" else reduce
    return instruction("consumer_vote", "u32 -> u32", f"{{ .reg .pred p, q; setp.ne.u32 p, $0, 0; {reduce} }}", 0)


@family
def forget(kind: Scalar, count: int) -> Intrinsic:
    """It makes no instruction, and tells the C++ compiler that a fragment's old contents do not matter."""
    code = f'_Pragma("unroll") for (int k = 0; k < {count}; ++k) asm volatile("" : "={constraint(kind)}"(({{p0}})[k]))'
    return Intrinsic("forget", "->", code, places=(Use("writes", "local", registers=(kind,) * count),))
