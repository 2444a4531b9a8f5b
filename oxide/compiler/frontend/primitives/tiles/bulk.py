"""Marks a tile's store as one that TMA could make. The stores themselves stay, for the prover and for other GPUs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from oxide.compiler.frontend import views
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.primitives.tiles.kinds import TileShape
from oxide.compiler.frontend.values import View
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.tiles import BulkStore, TileSlot
from oxide.compiler.types import Scalar

OPEN_PIPELINE = "the innermost open pipeline"
"""A key of `Builder.memo`, which has it once there has been a pipeline."""


@contextlib.contextmanager
def offered(
    b: Builder, view: View, exists: ir.Value, origin: Sequence[ir.Value], shape: TileShape, values: Sequence[ir.Value]
) -> Iterator[None]:
    """Round the stores of a thread's `values`. Only a kernel with a pipeline has other work to overlap them with."""
    array, sides, axes = view.arrays[0], shape.exact(b), tuple(axis for axis in view.order(0) if axis is not None)
    is_plain = len(view.arrays) == 1 and not view.merged and sorted(axes) == [*range(view.axes)] and len(origin) == 2
    ranges = [view.range_of(axis) for axis in (view.axes - 2, view.axes - 1)] if is_plain else []
    is_plain &= all(part.step == ir.ONE for part in ranges if part) and array.parameter is not None
    if not (is_plain and sides and OPEN_PIPELINE in b.memo and isinstance(array.element, Scalar)) or b.unsafe:
        yield
        return
    tests = [exists, *(b.test("le", ir.ZERO, index) for index in origin)]
    for part, index, side in zip(ranges, origin, sides, strict=True):
        tests += [b.test("le", index, b.index_op("sub", part.length, side))] if part else []
    corner = views.place(b, view._replace(prefix=(*view.prefix, *origin)), 0, ir.TRUE).indices
    operands = (functools.reduce(functools.partial(b.test, "and"), tests), *(corner[axis] for axis in axes), *values)
    slot = TileSlot(array.element, *sides, array, axes)
    b.emit(BulkStore((), operands, b.span, slot, shape.layout(b)))
    yield
    b.emit(BulkStore((), (), b.span, slot, shape.layout(b)))
