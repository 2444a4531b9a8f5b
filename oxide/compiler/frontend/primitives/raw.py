"""`raw`: the instructions that take at most a constant, and those for memory and threads.

Importing the other families registers them.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

from oxide.compiler.frontend import arrays
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives import declarations, raw_barriers, raw_copies, raw_matrices
from oxide.compiler.frontend.primitives.raw_operands import RawCall, constant, handles
from oxide.compiler.frontend.promotion import as_index, present
from oxide.compiler.frontend.registry import primitive
from oxide.compiler.frontend.values import Number, Slot, Static, Tuple, Value, View, boolean, describe, integer
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.swizzles import permutation
from oxide.compiler.operations import barriers, copies, matrices
from oxide.compiler.types import Scalar
from oxide.lang import raw

FAMILIES = (raw_barriers, raw_copies, raw_matrices)
_NO, _ZERO, _ONE, _ALIGNED, _SHARED = boolean(False), integer(0), integer(1), integer(1024), Static("shared")


_PLAIN = (
    copies.CP_ASYNC_COMMIT, copies.BULK_COMMIT, barriers.FENCE_MBARRIER_INIT, barriers.CLUSTER_WAIT,
    matrices.WGMMA_COMMIT, matrices.WGMMA_FENCE,
)  # fmt: skip
_COUNTED: tuple[tuple[Callable[[int], ir.Intrinsic], Sequence[int]], ...] = (
    (copies.cp_async_wait, copies.PENDING),
    (matrices.wgmma_wait, matrices.PENDING),
    (functools.partial(barriers.setmaxnreg, "dec"), barriers.REGISTER_COUNTS),
    (functools.partial(barriers.setmaxnreg, "inc"), barriers.REGISTER_COUNTS),
)


def _plain(row: ir.Intrinsic, op: RawCall) -> Value:
    return op.do(row)


def _counted(make: Callable[[int], ir.Intrinsic], counts: Sequence[int], op: RawCall, count: Value = _ZERO, /) -> Value:
    return op.do(make(op.constant(count, "the argument", counts)))


for _row in _PLAIN:
    handles(getattr(raw, _row.name))(functools.partial(_plain, _row))
for _make, _counts in _COUNTED:
    handles(getattr(raw, _make(0).name))(functools.partial(_counted, _make, _counts))


@handles(raw.bulk_wait)
def _bulk_wait(op: RawCall, pending: Value = _ZERO, /, *, read: Value = _NO) -> Value:
    return op.do(copies.bulk_wait(op.constant(pending, "the argument", copies.PENDING), op.flag(read, "read")))


@handles(raw.cluster_arrive)
def _cluster_arrive(op: RawCall, *, relaxed: Value = _NO) -> Value:
    return op.do(barriers.cluster_arrive(op.flag(relaxed, "relaxed")))


@handles(raw.fence_proxy_async)
def _fence_proxy_async(op: RawCall, space: Value = _SHARED) -> Value:
    return op.do(barriers.fence_proxy_async(op.word(space, "space", ("shared", "global", "all"))))


@handles(raw.elect)
def _elect(op: RawCall) -> Value:
    (chosen,) = op.emit(barriers.ELECT)
    return boolean(op.b.test("ne", chosen, ir.Const(0, Scalar.U32)))


def _named(action: Literal["sync", "arrive"], op: RawCall, barrier: Value, threads: Value, /) -> Value:
    b = op.b
    count = op.constant(threads, "the number of threads", range(32, (math.prod(b.block) if b.block else 1024) + 1, 32))
    # Barrier 0 is the block's own.
    number = b.cast(op.within(barrier, "the barrier's number", 1, 15), Scalar.U32)
    return op.do(barriers.named_barrier(action, count), number)


handles(raw.named_sync)(functools.partial(_named, "sync"))
handles(raw.named_arrive)(functools.partial(_named, "arrive"))


@handles(raw.shared, unsafe=False)
def _shared(op: RawCall, dtype: Value, shape: Value, align: Value = _ALIGNED) -> Value:
    b = op.b
    alignment = op.constant(align, "`align`", (16, 32, 64, 128, 256, 512, 1024))
    if b.loop_depth:
        raise b.error("oxide-unsupported", "raw.shared() cannot be inside a loop", "declare the array before the loop")
    end = max((array.start + array.nbytes for array in b.arrays if array.start is not None), default=0)
    plain = declarations._declare(op.frame, "shared", dtype, shape, declarations.MAX_SHARED_BYTES)
    b.arrays[-1] = dataclasses.replace(plain, start=end + -end % alignment, alignment=alignment)
    return View((b.arrays[-1],))


@primitive(raw.mbarriers)
def _mbarriers(frame: Frame, count: Value = _ONE) -> Value:
    shape = Tuple((count, _ONE))
    return View((declarations._declare(frame, "shared", Static(Scalar.U64), shape, declarations.MAX_SHARED_BYTES),))


@primitive(raw.at)
def _at(frame: Frame, array: Value, index: Value, /) -> Value:
    b = frame.builder
    if not isinstance(view := present(b, array), View):
        raise b.error("oxide-type", f"raw.at() needs an array, not {describe(view)}", "write raw.at(array, index)")
    return Slot(arrays.require_element(b, arrays.select(b, view, index, from_end=False)))


@handles(raw.swizzled, unsafe=False)
def _swizzled(op: RawCall, tile: Value, row: Value, column: Value, /) -> Value:
    """The hardware exchanges the 16-byte pieces of a row by bits 7 to 9 of their address."""
    b = op.b
    array, start, _ = region = op.region(tile, "the tile", "shared", False)
    y, x = as_index(b, row, "the row"), as_index(b, column, "the column")
    if not isinstance(columns := array.shape[-1], ir.Const) and (b.speculative or op.stands_for_any(array)):
        return integer(b.index_op("xor", x, b.index_op("and", y, b.unknown(Scalar.I64, "swizzle"))))
    width = int(columns.value) * array.element.size if isinstance(columns, ir.Const) else 0
    if width not in (32, 64, 128) or array.element.size > 16:
        message = f"the rows of `{array.name}` are not 32, 64 or 128 bytes wide, as those of a swizzled tile are"
        raise b.error("oxide-type", message, "make its last axis as wide as the swizzle")
    op.require_alignment(array, 8 * width)
    if len(start) == 3 and isinstance(rows := array.shape[1], ir.Const) and int(rows.value) % 8:
        # The pattern repeats every eight rows of the whole array, so it differs from plane to plane.
        if not region.fixed:
            message = f"the planes of `{array.name}` have {rows.value} rows, so each is swizzled differently"
            raise b.error("oxide-type", message, f"pass one plane, as in {array.name}[stage]")
        y = b.index_op("add", y, b.index_op("mul", start[0], rows))
    pieces = permutation(Integer(b, y), width).value
    return integer(b.index_op("xor", x, b.index_op("mul", pieces, 16 // array.element.size)))


def _element(op: RawCall, memory: Value) -> ir.Place:
    region = op.region(memory, "the operand", "shared", False)
    return op.shared(region, constant(region.array.element.size), 1)


@handles(raw.shared_address)
def _shared_address(op: RawCall, memory: Value, /) -> Value:
    return Number(op.b.call(barriers.SHARED_ADDRESS, places=[op.or_start(_element(op, memory))])[0], Scalar.U32)


@handles(raw.mapa)
def _mapa(op: RawCall, memory: Value, block: Value, /) -> Value:
    return Number(op.emit(barriers.MAPA, places=[op.in_block(_element(op, memory), block)])[0], Scalar.U32)
