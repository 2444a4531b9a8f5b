"""What each warp of a lowered kernel does to barriers and stages, found by running its IR.

A kernel's course must depend on no data, and each of its windows must have 16 columns of halves.
"""

import itertools
import math
import re
from collections import defaultdict
from typing import NamedTuple

from oxide.compiler.analysis.slices import runnable_slice
from oxide.compiler.ir import audit, evaluate
from oxide.compiler.ir import nodes as ir

PAGE = 1024
"""Each tile in a stage starts a page, which stands for the whole tile."""
_CALLS = re.compile("mbarrier_|release_stage|consumer_sync|tma_load|wgmma|ldmatrix|fence_proxy")


class Event(NamedTuple):
    kind: str
    barrier: tuple | None = None
    """Its block and its address."""
    number: int = 0
    """Arrivals for `init` and `sync`, a parity for `wait`, groups for `land`, and bytes for `arrive` and `copy`."""
    tile: tuple | None = None
    """Its block and its address."""
    column: int | None = None
    """Where in its array a copy starts."""


class Lowered:
    def __init__(self, program):
        audit.auditors.append((seen := []).append)
        try:
            self.maps = program.typical(90).tensor_maps
        finally:
            audit.auditors.pop()
        self.kernel = seen[-1]
        self.blocks, self.warps = math.prod(self.kernel.cluster or (1,)), self.kernel.block[0] // ir.WARP
        self.body = runnable_slice(self.kernel.body, filter(_is_event, ir.walk(self.kernel.body)))

    def traces(self, scalars):
        """For each block and warp of one cluster. `scalars` gives the arguments by position."""
        return {at: self._of_warp(*at, scalars) for at in itertools.product(range(self.blocks), range(self.warps))}

    def _of_warp(self, block, warp, scalars):
        """The first lane stands for the warp. The others' arrivals come as soon as the warp's barriers allow."""
        lanes = [_Thread(self, block, warp * ir.WARP + lane, scalars).runs for lane in range(self.blocks)]
        trace = []
        for own, *others in zip(*lanes, strict=True):
            trace += [event for run in others for event in run if event.kind == "arrive"] + own
        return trace


def _is_event(node):
    return ir.is_sync(node) or (isinstance(node, ir.Call) and _CALLS.match(node.op.name))


class _Thread:
    def __init__(self, lowered, block, thread, scalars):
        self.lowered, self.block, self.thread = lowered, block, thread
        self.values, self.local = {}, defaultdict(int)
        for variable, source in lowered.kernel.inputs:
            known = {"scalar": scalars.get(source.parameter), "tensor_map": source.position}
            self.values[variable] = known.get(source.kind)
        self.runs = [[]]
        """The events between one barrier of the warp and the next."""
        self.run(lowered.body)

    def value(self, value):
        return evaluate.value_of(value, self.values)

    def run(self, body):
        """It gives the label that is jumped to."""
        for node in body:
            if (label := self.statement(node)) is not None:
                return label
        return None

    def assign(self, label, values):
        self.values.update(zip(label.parameters, [*map(self.value, values)], strict=True))

    def statement(self, node):
        match node:
            case ir.Let(op="thread_idx" | "block_idx" | "grid_dim", operands=(axis,)):
                along_x = {"thread_idx": self.thread, "block_idx": self.block, "grid_dim": self.lowered.blocks}
                self.values[node.result] = int(node.op == "grid_dim") if axis.value else along_x[node.op]
            case ir.Let():
                self.values[node.result] = evaluate.apply(node.op, node.result.type, [*map(self.value, node.operands)])
            case ir.Load():
                self.values[node.result] = self.local[node.place.array, self.value(*node.place.indices)]
            case ir.Store():
                self.local[node.place.array, self.value(*node.place.indices)] = self.value(node.value)
            case ir.Clear():
                self.local.update({key: 0 for key in self.local if key[0] is node.array})
            case ir.If():
                return self.run(node.then if self.value(node.condition) else node.otherwise)
            case ir.Block():
                return None if (label := self.run(node.body)) is node.label else label
            case ir.Loop():
                self.assign(node.label, node.initial)
                for count in range(*map(self.value, node.counter[1:])):
                    self.values[node.counter.variable] = count
                    if (label := self.run(node.body)) is not node.label:
                        return label
            case ir.Jump():
                self.assign(node.label, node.values)
                return node.label
            case ir.Collective(op="shuffle"):
                self.values[node.result] = self.value(node.operands[0])
            case ir.Collective(op="sync", group="warp"):
                self.runs.append([])
            case ir.Collective(op="sync"):
                blocks = self.lowered.blocks if node.group == "cluster" else 1
                barrier = (self.block if node.group == "block" else None, node.group)
                self.runs[-1].append(Event("sync", barrier, self.lowered.warps * blocks))
            case ir.Call(op=ir.Intrinsic(name="elect")):
                self.values[node.results[0]] = self.thread % ir.WARP == 0
            case _:
                self.runs[-1] += self.events(node, [*map(self.value, node.operands)])
        return None

    def address(self, place):
        index = self.value(*place.indices) * place.array.element.size
        return self.block if place.block is None else self.value(place.block), place.array.start + index + place.offset

    def events(self, node, operands):
        shared = [self.address(place) for place in node.places if place.array.space == "shared"]
        match name := node.op.name:
            case "mbarrier_init" | "mbarrier_invalidate" | "mbarrier_spin" | "mbarrier_arrive" | "release_stage":
                kinds = {"mbarrier_init": "init", "mbarrier_invalidate": "invalidate", "mbarrier_spin": "wait"}
                return [Event(kinds.get(name, "arrive"), *shared, *operands)]
            case "consumer_sync":
                threads = int(re.search(r"bar.sync 1, (\d+)", node.op.code(node.op))[1])
                return [Event("sync", (self.block, name), threads // ir.WARP)]
            case "tma_load":
                (_, tile), (_, barrier), (tensor, column, _, *mask) = *shared, operands
                nbytes = 2 * math.prod(self.lowered.maps[tensor].box)
                blocks = [k for k in range(16) if mask[0] >> k & 1] if mask else [self.block]
                return [Event("copy", (k, barrier), nbytes, (k, tile), column) for k in blocks]
            case "wgmma" | "ldmatrix":
                return [Event(name, tile=tile) for tile in shared]
            case "wgmma_wait":
                return [Event("land", number=int(re.search(r"aligned (\d+)", node.op.code(node.op))[1]))]
        return {"wgmma_commit": [Event("commit")], "fence_proxy_async": [Event("fence")], "wgmma_fence": []}[name]
