"""A producer warp: threads that the launch adds to the block, and that start every copy of every pipeline.

It runs the slice of the kernel that leads to the `fill`s. That slice must give it the values that it gives the kernel's
own threads, the *consumers*, so it may read only the launch and memory that nothing writes. Each pipeline then has
memory of its own, and its stages rotate from the kernel's start to its end, however many times its loop is entered. So
the next tile's copies are under way during this tile's epilogue.

**No deadlock.** The producer fills in the order in which the consumers wait, and a fill waits only for the release of
an iteration that they waited for earlier. No loop is left early, so each stage that is filled is released.

**Multicast.** A window that is the same in all the blocks of a cluster is copied once, a share by each. Every block's
consumers then release a stage to every producer, and no block ends before the others are done with its barriers.
That makes the blocks wait for each other, so it is not for a kernel in which one may wait for another by itself.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from oxide.compiler.analysis import dependence, uniformity
from oxide.compiler.analysis.slices import runnable_slice
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir import tiles
from oxide.compiler.ir.builder import freeze
from oxide.compiler.ir.integers import Integer
from oxide.compiler.ir.rewrite import inlined, rewritten
from oxide.compiler.lower.tiles.copies import WindowCopy
from oxide.compiler.lower.tiles.pipelines import EMPTY, FULL, runs_out
from oxide.compiler.lower.tiles.stages import HOPPER, TileEmitter
from oxide.compiler.operations import barriers
from oxide.compiler.operations.roles import RELEASE_STAGE, consumer_barrier
from oxide.compiler.types import Scalar
from oxide.target import ARCHITECTURES, MAX_THREADS, WARPGROUP, register_budget
from oxide.tuples import NamedTuple

_PRODUCER_REGISTERS = 40
_AMPLE_REGISTERS = 232
_STAGE, _PHASE = range(2)


class ProducerPlan(NamedTuple):
    code: ir.Body
    threads: int
    """A warp, or a warpgroup that gives its registers to the consumers."""
    registers: int
    """For each consumer."""
    starts: Mapping[tiles.Pipeline, int]
    stage_bytes: int


def plan_producer(b: TileEmitter, kernel: ir.Function, wgmmas: Collection[tiles.Mma]) -> ProducerPlan | None:
    """For a kernel whose every window suits TMA. Unasked, it is only for one whose block fills a multiprocessor."""
    statements = list(ir.walk(kernel.body))
    steps = [node for node in statements if isinstance(node, tiles.PipelineStep)]
    pipelines = [step.pipeline for step in steps if step.op == "open"]
    wishes = {pipeline.producer for pipeline in pipelines}
    if b.arch != HOPPER or not pipelines or False in wishes or any(map(_needs_the_whole_block, statements)):
        return None
    consumers, blocks = pipelines[0].consumers, kernel.min_blocks or 1
    sums = sum(layout.size for node in wgmmas if (layout := node.results[0].layout))
    is_large = 2 * b.stage_bytes > b.room or 2 * consumers.threads * (sums + 32) >= 1 << 16
    if True not in wishes and not (wgmmas and blocks == 1 and is_large):
        return None
    threads, registers = ir.WARP, register_budget(consumers.threads + ir.WARP, blocks)
    if consumers.is_warpgroups and registers < min(b.registers, _AMPLE_REGISTERS):
        pool = register_budget(consumers.threads + WARPGROUP, blocks) * (consumers.threads + WARPGROUP)
        if (shared_out := (pool - _PRODUCER_REGISTERS * WARPGROUP) // consumers.threads // 8 * 8) > registers:
            threads, registers = WARPGROUP, shared_out
    starts, stage_bytes = _apart(statements, pipelines)
    fits = (consumers.threads + threads) * blocks <= ARCHITECTURES[HOPPER].warps * ir.WARP
    fits &= consumers.threads + threads <= MAX_THREADS
    if not fits or stage_bytes + sum(16 * pipeline.stages for pipeline in pipelines) > b.room:
        return None
    bodies = [kernel.body, *(body for node in statements for body in ir.bodies(node))]
    closes = ((node, body) for body in bodies for node in body if isinstance(node, tiles.PipelineStep))
    if not all(runs_out(node, body[: body.index(node)]) for node, body in closes if node.op == "close"):
        return None
    code = runnable_slice(kernel.body, (step for step in steps if step.op == "fill"))
    return (
        ProducerPlan(code, threads, registers, starts, stage_bytes) if all(map(_is_portable, ir.walk(code))) else None
    )


def _needs_the_whole_block(node: ir.Statement) -> bool:
    """Whether it counts the block's threads, or may, in a way that cannot leave the producer out."""
    if isinstance(node, ir.Collective):
        return node.group in ("cluster", "grid") or node.barrier is not None or (node.unsafe and node.group == "block")
    if isinstance(node, ir.Call) and (node.op.raw or node.op.foreign or node.op.cpu_only or node.op.effect == "exit"):
        return True
    return any(place.block is not None for place in ir.places(node))


def _is_portable(node: ir.Statement) -> bool:
    """Whether a statement does the same in any thread of the block, at any time."""
    if isinstance(node, ir.Load | ir.Store):
        return not node.place.silenced and (node.place.array.access == "read" or node.place.array.space == "local")
    if isinstance(node, ir.Call):
        return node.op.effect == "pure" and all(place.array.access == "read" for place in node.places)
    if isinstance(node, ir.Let):
        return node.op != "thread_idx"
    return isinstance(node, ir.If | ir.Block | ir.Loop | ir.Jump | ir.Clear | tiles.PipelineStep)


def _apart(
    statements: Sequence[ir.Statement], pipelines: Sequence[tiles.Pipeline]
) -> tuple[dict[tiles.Pipeline, int], int]:
    """Where each pipeline starts, so that it shares no byte with any other user of the stages; and where all end."""
    others = (tile.pipeline for node in statements for tile in tiles.written(node))
    taken, starts = [(other.start, other.end) for other in others], {}
    for pipeline in pipelines:
        size = pipeline.end - pipeline.start
        free = (at for at in (0, *(end for _, end in taken)) if all(at + size <= a or z <= at for a, z in taken))
        starts[pipeline] = min(free)
        taken.append((starts[pipeline], starts[pipeline] + size))
    return starts, max(end for _, end in taken)


def _may_spin(kernel: ir.Function) -> bool:
    """Whether a loop may go on until an atomic gives some value."""
    loops = (loop for loop in ir.find(kernel.body, ir.Loop) if dependence.exits(loop))
    return any(node.result for loop in loops for node in ir.find(loop.body, ir.Atomic))


def _shared_windows(kernel: ir.Function, code: ir.Body) -> dict[tiles.Pipeline, set[int]]:
    """The slots that all the blocks of a cluster fill alike, and equally often."""
    probes: list[tuple[tiles.Pipeline, int, ir.Collective]] = []

    def probe(node: ir.Statement) -> Iterator[ir.Statement]:
        if not isinstance(node, tiles.PipelineStep):
            yield node
            return
        for slot, (has_plane, plane, top, left) in enumerate(node.origins):
            values = (*node.operands[:2], has_plane, *plane, top, left)
            probes.append((node.pipeline, slot, ir.Collective(None, "converge", "cluster", values, node.span)))
            yield probes[-1][2]

    reaches = uniformity.analyse(replace(kernel, body=rewritten(code, probe)), uniformity.Geometry(), {}).collectives
    found = {pipeline: set(range(len(pipeline.slots))) for pipeline, _, _ in probes}
    for pipeline, slot, node in probes:
        if node in reaches and reaches[node].level < ir.CLUSTER:
            found[pipeline].discard(slot)
    return found


class Rotation:
    """One pipeline's stages, between the producer and the consumers. Each thread keeps its own place in the rotation.

    A stage has a `full` barrier, which its bytes complete, and an `empty` one, at which each consumer warp arrives.
    """

    def __init__(self, b: TileEmitter, pipeline: tiles.Pipeline, loads: bool, shared: Collection[int]) -> None:
        self.b, self.pipeline, self.loads = b, pipeline, loads
        blocks = math.prod(b.cluster or (1,))
        lines = (b.view(tiles.StagedTile(pipeline, slot), b.thread.like(0)).layout.lines for slot in shared)
        self.shared = {
            slot for slot, count in zip(shared, lines, strict=True) if blocks > 1 and count % (8 * blocks) == 0
        }
        self.blocks = blocks if self.shared else 1
        self.barriers = b.reserve(Scalar.U64, 2 * pipeline.stages)
        self.state = b.dense("rotation", "local", Scalar.U32, (2,))
        b.arrays[self.state] = self.state

    def barrier(self, stage: Integer | int, which: int) -> ir.Place:
        return self.b.place(self.barriers, stage * 2 + which)

    def initialise(self) -> None:
        for stage in range(self.pipeline.stages):
            for which, arrivals in ((FULL, 1), (EMPTY, self.pipeline.consumers.warps * self.blocks)):
                self.b.call(barriers.MBARRIER_INIT, ir.Const(arrivals, Scalar.U32), places=[self.barrier(stage, which)])

    def _get(self, field: int) -> Integer:
        return Integer(self.b, self.b.load(self.b.place(self.state, field), Scalar.U32))

    def _acquire(self, which: int) -> Integer:
        """Wait for the next stage, and move on. The phase before a barrier's first counts as over."""
        b, stage, phase = self.b, self._get(_STAGE), self._get(_PHASE)
        b.call(barriers.mbarrier_poll("spin"), (phase ^ which).value, places=[self.barrier(stage, which)])
        wraps = stage.equals(self.pipeline.stages - 1)
        for field, value in enumerate((wraps.select(stage.like(0), stage + 1), phase ^ wraps.to(Scalar.U32))):
            b.emit(ir.Store(b.place(self.state, field), value.value, b.span))
        return stage

    def _release(self, following: Integer, condition: ir.Value) -> None:
        """The stage before another."""
        b, lane = self.b, self.b.thread % ir.WARP
        stage = following.equals(0).select(following.like(self.pipeline.stages), following) - 1
        if self.loads:
            # An arrival alone does not keep TMA from overtaking a thread's loads.
            b.proxy_fence()
        b.sync("warp")
        with b.when(condition, (lane < self.blocks).value):
            if self.shared:
                b.call(RELEASE_STAGE, places=[self.barrier(stage, EMPTY)._replace(block=lane.value)])
            else:
                b.call(barriers.mbarrier_arrive(), places=[self.barrier(stage, EMPTY)])

    def step(self, node: tiles.PipelineStep, late: bool = False) -> None:
        """What the consumers do. A `release` is `late` if it follows the next iteration's `wait`."""
        b = self.b
        if node.op == "wait":
            b.held[self.pipeline] = self._acquire(FULL)
            b.sync("warp")
        elif node.op == "close":
            self._release(self._get(_STAGE), b.test("lt", ir.ZERO, node.operands[1]))
        elif node.op == "release":
            self._release(b.held[self.pipeline] if late else self._get(_STAGE), b.test("le", ir.ZERO, node.operands[0]))

    def fill(self, node: tiles.PipelineStep) -> None:
        b, pipeline = self.b, self.pipeline
        with b.when(b.test("lt", *node.operands[:2])):
            stage = self._acquire(EMPTY)
            full, nbytes = self.barrier(stage, FULL), stage.like(sum(slot.nbytes for slot in pipeline.slots))
            b.call(barriers.mbarrier_arrive("bytes"), nbytes.value, places=[full])
            for slot, origin in enumerate(node.origins):
                copy = WindowCopy(b.view(tiles.StagedTile(pipeline, slot), stage), origin)
                copy.by_tma(full, self.blocks if slot in self.shared else 1)


def rotations(
    b: TileEmitter, kernel: ir.Function, plan: ProducerPlan, loaded: Collection[tiles.Pipeline]
) -> dict[tiles.Pipeline, Rotation]:
    shared = _shared_windows(kernel, plan.code) if kernel.cluster and not _may_spin(kernel) else {}
    return {one: Rotation(b, one, one in loaded, sorted(shared.get(one, ()))) for one in plan.starts}


def with_producer(
    b: TileEmitter, plan: ProducerPlan, every: Mapping[tiles.Pipeline, Rotation], consume: ir.Body
) -> dict[ir.Var, ir.Var]:
    """Emit the whole kernel, given the consumers' code. It gives the original of each of the producer's variables."""
    consumers = next(iter(every)).consumers
    multicasts = any(rotation.shared for rotation in every.values())
    counters = [node.counter.variable for node in ir.find(plan.code, ir.Loop) if node.counter]
    originals = (*counters, *(result for node in ir.walk(plan.code) for result in ir.results(node)))
    code, copies = inlined(ir.Operator((), plan.code, originals), ())

    def produce(node: ir.Statement) -> Iterable[ir.Statement]:
        if not isinstance(node, tiles.PipelineStep):
            return (node,)
        with b.into([]) as filling, b.at(node.span):
            every[node.pipeline].fill(node)
        return freeze(filling)

    def among_consumers(node: ir.Statement) -> Iterable[ir.Statement]:
        if not isinstance(node, ir.Collective) or node.group != "block" or node.op == "converge":
            return (node,)
        with b.into([]) as barrier, b.at(node.span):
            answer = b.call(
                consumer_barrier(node.op, consumers.threads), *(b.cast(x, Scalar.U32) for x in node.operands)
            )
            b.code += [ir.Let(node.result, "cast", answer, node.span)] if node.result else []
        return freeze(barrier)

    b.code += (ir.Clear(rotation.state, b.span) for rotation in every.values())
    with b.elected(consumers.warps):
        for rotation in every.values():
            rotation.initialise()
        b.call(barriers.FENCE_MBARRIER_INIT) if multicasts else None
    b.proxy_fence()
    b.sync("cluster" if multicasts else "block")
    with b.when((b.warp < consumers.warps).value) as producer:
        b.call(barriers.setmaxnreg("inc", plan.registers)) if plan.threads == WARPGROUP else None
        b.code += rewritten(consume, among_consumers)
    with b.into(producer):
        b.call(barriers.setmaxnreg("dec", _PRODUCER_REGISTERS)) if plan.threads == WARPGROUP else None
        with b.elected(consumers.warps):
            b.code += rewritten(code, produce)
    if multicasts:
        b.sync("cluster")
    return {copy: original for copy, original in zip(copies, originals, strict=True) if isinstance(copy, ir.Var)}
