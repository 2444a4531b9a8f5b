"""The two protocols by which a block fills a pipeline's stages for itself. `producers.py` has the third."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import assert_never

from oxide.compiler.analysis.dependence import jumps_out
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.tiles import Origin, Pipeline, PipelineStep, StagedTile, TileSlot
from oxide.compiler.lower.tiles.copies import WindowCopy
from oxide.compiler.lower.tiles.stages import TileEmitter
from oxide.compiler.operations import barriers, copies
from oxide.compiler.types import Scalar

FULL, EMPTY = 0, 1


def _iterations(b: TileEmitter, node: PipelineStep) -> tuple[Integer, Integer, Integer]:
    """The step's own, how many there are, and its stage."""
    iteration, count = (Integer(b, operand).to(Scalar.U64) for operand in node.operands[:2])
    return iteration, count, (iteration % node.pipeline.stages).to(Scalar.U32)


def _stages_in(pipeline: Pipeline | None) -> int:
    """With those of the pipelines that it is in."""
    return pipeline.stages + _stages_in(pipeline.outer) if pipeline else 0


def runs_out(close: PipelineStep, before: ir.Body) -> bool:
    """Whether it closes a pipeline whose loop no `break` or fault can cut short, so that no copy is pending."""
    for loop in before:
        if isinstance(loop, ir.Loop) and loop.counter and loop.counter[1:] == (ir.ZERO, close.operands[1], ir.ONE):
            for node in itertools.takewhile(lambda node: not jumps_out((node,)), loop.body):
                if isinstance(node, PipelineStep) and node.op == "wait" and node.pipeline is close.pipeline:
                    return node.operands[0] is loop.counter.variable and not jumps_out((loop,))
    # The simplifier writes out a loop of one iteration.
    steps = [node for node in before if isinstance(node, PipelineStep) and node.pipeline is close.pipeline]
    waits = [node.operands[0] for node in steps if node.op == "wait"]
    return close.operands[1] == ir.ONE and waits == [ir.ZERO]


def _copies(b: TileEmitter, node: PipelineStep, stage: Integer) -> list[WindowCopy]:
    return [WindowCopy(b.view(StagedTile(node.pipeline, k), stage), origin) for k, origin in enumerate(node.origins)]


class CommitGroups:
    """The consumers fill the stages themselves, and each iteration's copies are one group of `cp.async`.

    One barrier in each iteration says both that its tiles are there and that the last one's stage is free.
    """

    def __init__(self, b: TileEmitter, is_aligned: Callable[[TileSlot, Origin], bool]) -> None:
        self.b, self.is_aligned = b, is_aligned

    def step(self, node: PipelineStep, late: bool = False) -> None:
        b, pipeline = self.b, node.pipeline
        iteration, count, stage = _iterations(b, node)
        match node.op:
            case "open" | "release":
                if node.op == "open" or pipeline.stages == 1:
                    b.sync("block")
            case "fill":
                with b.when((iteration < count).value):
                    for copy, slot, origin in zip(_copies(b, node, stage), pipeline.slots, node.origins, strict=True):
                        copy.by_threads(pipeline.consumers, self.is_aligned(slot, origin))
                b.call(copies.CP_ASYNC_COMMIT)
            case "wait" | "close":
                b.call(copies.cp_async_wait(max(pipeline.stages - 2, 0) if node.op == "wait" else 0))
                b.proxy_fence()
                b.sync("block")
                b.held[pipeline] = stage
            case _:
                assert_never(node.op)


class Mbarriers:
    """One lane of the first consumer starts every copy, by TMA.

    Each stage has a `full` barrier, which its bytes complete, and an `empty` one, at which each consumer arrives. So
    warps drift apart, and one's arithmetic covers another's waiting. An arrival alone does not keep TMA from overtaking
    a thread's loads, so if the consumers `load` from the stages, and not only by `wgmma`, a proxy fence comes first.
    """

    def __init__(self, b: TileEmitter, pipeline: Pipeline, loads: bool) -> None:
        self.b, self.pipeline, self.loads = b, pipeline, loads
        self.barriers = b.shared(Scalar.U64, 2 * pipeline.stages, b.stage_bytes + 16 * _stages_in(pipeline.outer))

    def barrier(self, stage: Integer | int, which: int) -> ir.Place:
        return self.b.place(self.barriers, stage * 2 + which)

    def wait(self, iteration: Integer, which: int) -> None:
        """For an iteration's stage to be full, or to be empty of what it held before."""
        stage, parity = (
            x.to(Scalar.U32) for x in (iteration % self.pipeline.stages, iteration // self.pipeline.stages)
        )
        self.b.call(barriers.mbarrier_poll("spin"), (parity & 1 ^ which).value, places=[self.barrier(stage, which)])

    def step(self, node: PipelineStep, late: bool = False) -> None:
        b, pipeline, stages = self.b, self.pipeline, self.pipeline.stages
        iteration, count, stage = _iterations(b, node)
        every = [(number, which) for number in range(stages) for which in (FULL, EMPTY)]
        match node.op:
            case "open":
                with b.elected(pipeline.consumers.first):
                    for number, which in every:
                        arrivals = ir.Const(1 if which == FULL else pipeline.consumers.warps, Scalar.U32)
                        b.call(barriers.MBARRIER_INIT, arrivals, places=[self.barrier(number, which)])
                # For the new barriers, and for the memory, which any thread may have loaded from in its last use.
                b.proxy_fence()
                b.sync("block")
            case "fill":
                with b.elected(pipeline.consumers.first), b.when((iteration < count).value):
                    with b.when((iteration.like(stages) <= iteration).value):
                        self.wait(iteration, EMPTY)
                    full, nbytes = self.barrier(stage, FULL), stage.like(sum(slot.nbytes for slot in pipeline.slots))
                    b.call(barriers.mbarrier_arrive("bytes"), nbytes.value, places=[full])
                    for copy in _copies(b, node, stage):
                        copy.by_tma(full)
                b.sync("warp")
            case "wait":
                self.wait(iteration, FULL)
                b.sync("warp")
                b.held[pipeline] = stage
            case "release":
                if self.loads:
                    b.proxy_fence()
                b.sync("warp")
                has_stage = b.test("ne", iteration.value, iteration.like(-1).value)
                with b.when(has_stage, (b.thread % ir.WARP).equals(0).value):
                    b.call(barriers.mbarrier_arrive(), places=[self.barrier(stage, EMPTY)])
            case "close":
                b.sync("block")
                with b.elected(pipeline.consumers.first):
                    unfilled = (count - iteration < stages).select(count, iteration + (stages - 1))
                    with b.counting(iteration.value, unfilled.value, count.like(1).value, unroll=1) as filled:
                        self.wait(Integer(b, filled), FULL)
                    for number, which in every:
                        b.call(barriers.MBARRIER_INVALIDATE, places=[self.barrier(number, which)])
                # After a `break`, the next user of this memory must not write it before the last copies have.
                with b.when((iteration < count).value):
                    b.sync("block")
                b.sync("warp")
            case _:
                assert_never(node.op)
