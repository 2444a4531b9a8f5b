"""Replaces each tile by its registers, and each tile statement by instructions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from oxide.compiler.analysis.divisibility import Divisibility
from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir import tiles
from oxide.compiler.ir.builder import freeze
from oxide.compiler.ir.layouts import CHUNK
from oxide.compiler.ir.rewrite import with_bodies, with_operands
from oxide.compiler.launch import BoxPlan
from oxide.compiler.lower.tiles.pipelines import CommitGroups, Mbarriers
from oxide.compiler.lower.tiles.products import TileProduct, suits_wgmma
from oxide.compiler.lower.tiles.registers import TileRegisters
from oxide.compiler.lower.tiles.sources import TileTarget
from oxide.compiler.lower.tiles.stages import HOPPER, TileEmitter
from oxide.compiler.operations.matrices import wgmma_wait
from oxide.compiler.operations.tiles import MMA, PIPELINE
from oxide.compiler.types import Scalar


def lower_tiles(kernel: ir.Function, target: TileTarget) -> tuple[ir.Function, tuple[BoxPlan, ...]]:
    """The kernel with no tile left in it, and the tensor maps that it takes."""
    lowering = _TileLowering(kernel, target)
    b, body = lowering.b, lowering.body(kernel.body)
    inputs = (*kernel.inputs, *(ir.Input(variable, source) for source, variable in b.inputs.items()))
    kernel = replace(kernel, body=freeze(b.code) + body, inputs=inputs, arrays=(*kernel.arrays, *b.arrays.values()))
    ends = [array.start + array.nbytes for array in b.arrays.values() if array.start is not None]
    kernel = replace(kernel, reserved_shared=max([b.start + b.stage_bytes, *ends]))
    return kernel, tuple(plan for _, plan in b.maps)


def _leaves(node: ir.Statement) -> bool:
    inner = list(ir.walk((node,)))
    labels = {item.label for item in inner if isinstance(item, ir.Block | ir.Loop)}
    return any(isinstance(item, ir.Jump) and item.label not in labels for item in inner)


def _ran_out(close: tiles.PipelineStep, before: ir.Body) -> bool:
    """Whether it closes a nested pipeline whose loop no `break` or fault can cut short, so that no copy is pending.

    An outermost one gains little by knowing that, and NVRTC then makes a product's main loop longer.
    """
    if close.op != "close" or not close.pipeline.outer:
        return False
    for loop in before:
        if isinstance(loop, ir.Loop) and loop.counter and loop.counter[1:] == (ir.ZERO, close.operands[1], ir.ONE):
            for node in itertools.takewhile(lambda node: not _leaves(node), loop.body):
                if isinstance(node, tiles.PipelineStep) and node.op == "wait" and node.pipeline is close.pipeline:
                    return node.operands[0] is loop.counter.variable and not _leaves(loop)
    return False


class _TileLowering(TileRegisters):
    def __init__(self, kernel: ir.Function, target: TileTarget) -> None:
        statements = list(ir.walk(kernel.body))
        steps = [node for node in statements if isinstance(node, tiles.PipelineStep)]
        super().__init__(b := TileEmitter(kernel, target))
        self.divisors = Divisibility(UseDef(kernel.body))
        self.labels: dict[ir.Label, ir.Label] = {}
        self.casts: dict[ir.Value, ir.Value] = {}
        self.wgmmas = {node for node in statements if isinstance(node, tiles.Mma) and suits_wgmma(b, node)}
        loaded = {tile.pipeline for node in statements if node not in self.wgmmas for tile in tiles.staged(node)}
        unmapped = {step.pipeline for step in steps if not self.suits_tma(step)}
        self.protocols = {
            pipeline: CommitGroups(b, self.is_aligned)
            if pipeline in unmapped
            else Mbarriers(b, pipeline, pipeline in loaded)
            for pipeline in (step.pipeline for step in steps if step.op == "open")
        }

    def is_aligned(self, slot: tiles.TileSlot, origin: tiles.Origin) -> bool:
        """Whether a window is known to start on a whole chunk of its lines."""
        place = origin.top if self.b.order(slot).by_columns else origin.left
        return self.divisors.of(place) * slot.element.size % CHUNK == 0

    def suits_tma(self, step: tiles.PipelineStep) -> bool:
        windows = zip(step.pipeline.slots, step.origins, strict=False)
        return self.b.arch >= HOPPER and all(self.b.order(s).mappable and self.is_aligned(s, at) for s, at in windows)

    def given(self, label: ir.Label, values: Iterable[ir.Value]) -> tuple[ir.Value, ...]:
        return tuple(x for to, value in zip(label.parameters, values, strict=True) for x in self.of(value, to.layout))

    def label(self, old: ir.Label) -> ir.Label:
        if old not in self.labels:
            for tile in old.parameters:
                if tile.layout:
                    self.registers[tile] = [ir.Var(tile.type, tile.hint) for _ in range(tile.layout.size)]
            self.labels[old] = ir.Label(cast(tuple[ir.Var, ...], self.given(old, old.parameters)))
        return self.labels[old]

    def body(self, body: ir.Body) -> ir.Body:
        b, postponed = self.b, dict[ir.Statement, list[tiles.PipelineStep]]()
        with b.into([]) as code:
            for position, original in enumerate(body):
                node = with_operands(original, lambda value: self.renamed.get(value, value))
                if isinstance(node, tiles.PipelineStep) and _ran_out(node, body[:position]):
                    node = replace(node, operands=(node.operands[1], *node.operands[1:]))
                if isinstance(node, tiles.PipelineStep) and (host := self.host(node, body[position + 1 :])):
                    postponed.setdefault(host, []).append(node)
                elif isinstance(node, ir.TileStatement):
                    with b.at(node.span):
                        self.tile_statement(cast(tiles.Operation, node), postponed.get(original, ()))
                else:
                    b.emit(self.statement(node))
        return freeze(code)

    def host(self, step: tiles.PipelineStep, rest: ir.Body) -> ir.Statement | None:
        """A `wgmma` that is sure to follow a `fill`. During it, the wait for the slowest consumer costs nothing."""
        for node in rest if step.op == "fill" and isinstance(self.protocols[step.pipeline], Mbarriers) else ():
            if node in self.wgmmas:
                return node
            if _leaves(node) or (isinstance(node, tiles.PipelineStep) and node.pipeline is step.pipeline):
                break
        return None

    def statement(self, node: ir.Statement) -> ir.Statement:
        match node:
            case ir.Let(op="cast"):
                self.casts[node.result] = node.operands[0]
            case ir.Jump():
                node = replace(node, label=self.label(node.label), values=self.given(node.label, node.values))
            case ir.Loop():
                node = replace(node, label=self.label(node.label), initial=self.given(node.label, node.initial))
            case ir.Block():
                node = replace(node, label=self.label(node.label))
        return with_bodies(node, self.body)

    def tile_statement(self, node: tiles.Operation, fills: Sequence[tiles.PipelineStep]) -> None:
        b = self.b
        if isinstance(node, tiles.Mma) or (isinstance(node, tiles.PipelineStep) and node.op == "open"):
            b.call(MMA if isinstance(node, tiles.Mma) else PIPELINE)
        match node:
            case tiles.PipelineStep():
                self.protocols[node.pipeline].step(node)
            case tiles.Mma((result,)):
                product = TileProduct(b, node, self.of, self.casts)
                if node in self.wgmmas:
                    product.issue(ir.Const(1, Scalar.U32))
                    for fill in fills:
                        with b.at(fill.span):
                            self.protocols[fill.pipeline].step(fill)
                    b.call(wgmma_wait(0))
                    product.pin(product.accumulator)
                else:
                    product.by_warps()
                self.registers[result] = product.result()
            case _:
                self.move(node)
