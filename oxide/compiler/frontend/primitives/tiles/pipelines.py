"""Pipelines, which copy windows to shared memory ahead of the loop that uses them.

**Why a tile is never read early or refilled too soon.** The only way to get a `SharedTile` is as a pipeline's item,
after the wait for its copy, and its stage is released only when the loop goes on to the next iteration or ends. It
expires there (`loops.py`), so no name for it is left. Every thread takes every iteration, because each is a `converge`.
The copies read only arrays that the kernel cannot write, so running ahead is not a race. Every way out of the loop
passes `close`, which waits for the copies in flight before the memory is used again or the block ends.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from oxide.compiler.frontend import sequences
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.loops import Fleeting
from oxide.compiler.frontend.primitives.tiles import kinds
from oxide.compiler.frontend.primitives.tiles.bulk import OPEN_PIPELINE
from oxide.compiler.frontend.primitives.tiles.kinds import TileKind, TileShape, known
from oxide.compiler.frontend.primitives.tiles.windows import Sliding, WindowPath
from oxide.compiler.frontend.promotion import as_index, present
from oxide.compiler.frontend.registry import method, primitive
from oxide.compiler.frontend.values import NONE, Handle, Scope, Static, Tuple, Value, describe, integer, is_none
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.layouts import Role
from oxide.compiler.ir.tiles import ClipTile, LoadTile, Pipeline, PipelineStep, StagedTile, StepOp, TileSlot
from oxide.compiler.types import Scalar
from oxide.lang import tiles

_MOST_STAGES, _MOST_WINDOWS = 16, 4


@dataclass(frozen=True)
class Staged(Fleeting, TileKind):
    """A tile in shared memory."""

    annotation = tiles.SharedTile
    loop_depth: int
    tile: StagedTile

    def operate(self, frame: Frame, symbol: str, *operands: Value) -> Value | None:
        fix = "write tiles.mma(a, b, accumulator)" if symbol == "@" else "copy it to registers with .load()"
        raise frame.builder.error("oxide-type", f"a SharedTile has no `{symbol}`", fix)


def _innermost(b: Builder) -> Pipeline | None:
    entry = b.memo.get(OPEN_PIPELINE)
    return entry.object if isinstance(entry, Static) and isinstance(entry.object, Pipeline) else None


def declare(b: Builder, slots: Iterable[TileSlot], stages: int, producer: bool | None = None) -> Pipeline:
    return Pipeline(tuple(slots), stages, Role(0, kinds.warps(b) or 1), _innermost(b), producer)


def require_live(b: Builder, kind: Staged) -> None:
    pipeline = _innermost(b)
    while pipeline not in (None, kind.tile.pipeline):
        pipeline = pipeline and pipeline.outer
    if pipeline is None:
        message = "this SharedTile belongs to a pipeline's iteration that has ended"
        raise b.error("oxide-unsupported", message, "keep a copy in registers, from .load()")


class _PipelineLoop:
    """What a `for` loop calls. The loop's body may be translated several times between `enter` and `leave`."""

    def __init__(
        self, frame: Frame, windows: list[Handle], iterations: ir.Value, stages: int, producer: bool | None
    ) -> None:
        self.b, self.iterations, self.stages, self.producer = frame.builder, iterations, stages, producer
        self.windows = [WindowPath(frame, window) for window in windows]

    def step(self, op: StepOp, iteration: ir.Value, *origins: ir.Value) -> None:
        self.b.emit(PipelineStep((), (iteration, self.iterations, *origins), self.b.span, op, self.pipeline))

    def fill(self, iteration: ir.Value) -> None:
        exists = self.b.test("lt", iteration, self.iterations)
        origins = [value for window in self.windows for value in window.origin(iteration, exists)]
        self.step("fill", iteration, *origins)

    def enter(self) -> None:
        b = self.b
        self.pipeline = declare(b, (window.kind.slot for window in self.windows), self.stages, self.producer)
        kinds.together(b, [self.iterations, *(leaf for window in self.windows for leaf in window.leaves)])
        b.arrays.append(b.dense("iterations", "local", Scalar.I64, (1,)))
        b.emit(ir.Clear(b.arrays[-1], b.span))
        self.begun = ir.Place(b.arrays[-1], (ir.ZERO,), 0, ir.TRUE)
        self.step("open", ir.ZERO)
        if self.stages > 1:
            with b.counting(ir.ZERO, integer(self.stages - 1).value, ir.ONE, unroll=1) as early:
                self.fill(early)
        b.memo[OPEN_PIPELINE] = Static(self.pipeline)

    def item(self, iteration: ir.Value) -> Value:
        b = self.b
        kinds.together(b, [])
        b.emit(ir.Store(self.begun, b.index_op("add", iteration, 1), b.span))
        self.step("release", b.index_op("sub", iteration, 1))
        if self.stages == 1:
            self.fill(iteration)
        self.step("wait", iteration)
        if self.stages > 1:
            self.fill(b.index_op("add", iteration, self.stages - 1))
        items = []
        for number, window in enumerate(self.windows):
            kind, tile = window.kind, StagedTile(self.pipeline, number)
            if edges := window.edges(iteration):
                b.emit(ClipTile((), edges, b.span, tile))
            items.append(
                kinds.handle(b, Staged(kind.element, kind.rows, kind.columns, b.loop_depth, tile), window.sides, ())
            )
        return items[0] if len(items) == 1 else Tuple(tuple(items))

    def leave(self) -> None:
        b = self.b
        b.memo[OPEN_PIPELINE] = Static(self.pipeline.outer)
        kinds.together(b, [])
        b.emit(ir.Load(begun := b.variable(Scalar.I64), self.begun, b.span))
        self.step("close", begun)


@primitive(tiles.pipeline)
def _pipeline(frame: Frame, *windows: Value, turns: Value, stages: Value = integer(3), producer: Value = NONE) -> Value:  # noqa: B008
    b = frame.builder
    given = [present(b, window) for window in windows]
    found = [item for item in given if isinstance(item, Handle) and isinstance(item.kind, Sliding)]
    if len(found) < len(given) or not 1 <= len(found) <= _MOST_WINDOWS:
        message = f"a pipeline takes 1 to {_MOST_WINDOWS} windows, not ({', '.join(map(describe, given))})"
        raise b.error("oxide-type", message, "make each with tiles.window(array, origin, shape, step)")
    count = known(kinds.side(b, stages, "a pipeline's stages"))
    if count is not None and not 1 <= count <= _MOST_STAGES:
        raise b.error("oxide-type", f"a pipeline has 1 to {_MOST_STAGES} stages, not {count}", "3 or 4 suit most")
    wanted = None if is_none(producer) else known(kinds.side(b, producer, "a pipeline's `producer`"))
    iterations = b.index_op("max", as_index(b, turns, "a pipeline's turns"), 0)
    loop = _PipelineLoop(frame, found, iterations, count or 1, None if wanted is None else bool(wanted))
    return sequences.counted(loop.iterations, loop.item, unroll=1)._replace(scope=Scope(loop.enter, loop.leave))


@method(Staged, "transpose")
def _transpose(frame: Frame, self: Handle) -> Value:
    kind = self.kind
    assert isinstance(kind, Staged)
    flipped = replace(
        kind, rows=kind.columns, columns=kind.rows, tile=kind.tile._replace(transposed=not kind.tile.transposed)
    )
    return Handle(flipped, (self.leaves[0], *kind.sides(self)[::-1]))


@method(Staged, "load")
def _load(frame: Frame, self: Handle) -> Value:
    b, kind = frame.builder, self.kind
    assert isinstance(kind, Staged)
    require_live(b, kind)
    shape = kinds.checked(b, TileShape(*kind.sides(self)))
    kinds.together(b, self.leaves[:1])
    result = b.variable(kind.element, layout=shape.layout(b))
    b.emit(LoadTile((result,), (), b.span, kind.tile))
    return kinds.whole_tile(b, shape, result)
