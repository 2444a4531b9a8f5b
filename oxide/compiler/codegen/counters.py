"""A loop over a view counts from 0 and adds the view's start. Its index can be its counter, and NVRTC keeps both.

**Why the meaning is the same.** The index goes from the start up by one, until it equals the start plus the count in
32 bits, so there are as many iterations. Each that reaches its step has loaded an element at that index, from an axis
whose length fits in 32 bits, so the step does not overflow.
"""

from __future__ import annotations

from oxide.compiler.analysis.plan import Plan
from oxide.compiler.ir import nodes as ir
from oxide.tuples import NamedTuple


class RunningIndex(NamedTuple):
    """The one use of a loop's counter, which adds `start` to it."""

    sum: ir.Let
    start: ir.Value


def running_index(loop: ir.Loop, plan: Plan) -> RunningIndex | None:
    counter = loop.counter
    if not counter or (counter.start, counter.step) != (ir.ZERO, ir.ONE) or isinstance(counter.stop, ir.Const):
        return None
    inside = list(ir.walk(loop.body))
    match [node for node in inside if counter.variable in ir.operands(node)]:
        case [ir.Let(index, "add", operands) as use] if use in loop.body and {index, counter.variable} <= plan.narrow:
            start = operands[operands[0] is counter.variable]
        case _:
            return None
    if start in (counter.variable, *loop.label.parameters) or any(start in ir.results(node) for node in inside):
        return None
    for node in loop.body:
        if isinstance(node, ir.Load) and _is_always_in_bounds(index, node.place, plan):
            return RunningIndex(use, start)
        if any(jump.label is loop.label for jump in ir.find((node,), ir.Jump)):
            break
    return None


def _is_always_in_bounds(index: ir.Var, place: ir.Place, plan: Plan) -> bool:
    axes = zip(place.indices, place.array.shape, strict=True)
    is_short = any(at is index and length in plan.narrow for at, length in axes)
    return is_short and place.checked and place.guard == ir.TRUE and not place.silenced
