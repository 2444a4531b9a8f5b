"""The rule for `setmaxnreg`: a plan that is sure to hang, or to be undefined, is refused.

**Why.** A block's registers are a fixed pool, which its threads hold between them at the start. `setmaxnreg_inc` waits
until others have given back enough, so it waits for ever if they never do. A thread that ends is not promised to give
back any. The PTX manual also leaves undefined a `dec` to more than the thread has, an `inc` to fewer, and a request
that only part of a warpgroup makes.

The rule speaks only where each thread's requests follow from its index alone, as they do when warpgroups have roles.
It ignores barriers, which can only take orders away, so what it refuses fails in every order. The CPU device checks
the other plans as they run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from oxide.compiler.ir import evaluate
from oxide.compiler.ir import nodes as ir
from oxide.compiler.operations.barriers import setmaxnreg
from oxide.compiler.operations.hardware import may_set_registers
from oxide.errors import Diagnostic, Span
from oxide.target import WARPGROUP, registers_at_entry
from oxide.tuples import NamedTuple

_MOST_PATHS = 16


class _RegisterRequest(NamedTuple):
    increases: bool
    registers: int
    span: Span

    def __str__(self) -> str:
        return f"raw.setmaxnreg_{'inc' if self.increases else 'dec'}({self.registers})"


_Plan: TypeAlias = tuple[_RegisterRequest, ...]
_Paths: TypeAlias = dict[_Plan, set[int]]
"""The threads that may get somewhere, by the requests that they have made on the way."""


class _Unknown(Exception):
    """Only a run can tell the plan."""


def _request(node: ir.Statement) -> _RegisterRequest | None:
    if not isinstance(node, ir.Call) or node.op.family is not setmaxnreg:
        return None
    action, count = node.op.attributes
    return _RegisterRequest(action == "inc", count, node.span)


def check(kernel: ir.Function) -> list[Diagnostic]:
    """A `min_blocks` of 0 is one that mypy cannot know."""
    statements = list(ir.walk(kernel.body))
    requests = list(filter(None, map(_request, statements)))
    hidden = any(may_set_registers(call.op) for call in ir.find(kernel.body, ir.Call))
    if not requests or hidden or kernel.block is None or kernel.min_blocks == 0:
        return []
    try:
        plans = _Tracer(kernel.block, statements).plans(kernel.body)
    except _Unknown:
        return []
    start = registers_at_entry(len(plans), kernel.min_blocks, (each.registers for each in requests if each.increases))
    groups = plans[::WARPGROUP]
    error = _split(plans) or _backwards(groups, start) or _starved(groups, start)
    return [error] if error else []


def _split(plans: Sequence[_Plan]) -> Diagnostic | None:
    for thread, plan in enumerate(plans):
        first = plans[thread - thread % WARPGROUP]
        for position in range(max(len(plan), len(first))):
            made = [each[position] for each in (first, plan) if position < len(each)]
            if len(made) < 2 or str(made[0]) != str(made[1]):
                message = f"only some threads of warpgroup {thread // WARPGROUP} run {made[0]}, which needs them all"
                fix = f"choose by the warpgroup, as in `thread.idx.x // {WARPGROUP}`, before any narrower condition"
                return Diagnostic("oxide-barrier", message, made[0].span, fix)
    return None


def _backwards(groups: Sequence[_Plan], start: int) -> Diagnostic | None:
    for number, plan in enumerate(groups):
        for held, request in zip((start, *(each.registers for each in plan)), plan, strict=False):
            if held > request.registers if request.increases else held < request.registers:
                verb, other = ("lower", "dec") if request.increases else ("raise", "inc")
                message = f"{request} would {verb} the registers of warpgroup {number}, whose threads have {held} here"
                fix = f"use raw.setmaxnreg_{other}, or a count of at {'least' if request.increases else 'most'} {held}"
                return Diagnostic("oxide-type", message, request.span, fix)
    return None


def _starved(groups: Sequence[_Plan], start: int) -> Diagnostic | None:
    """Looks for an order in which every request is met. A state is how many each warpgroup has made."""
    pool = start * len(groups)

    def held(state: tuple[int, ...]) -> list[int]:
        return [plan[made - 1].registers if made else start for plan, made in zip(groups, state, strict=True)]

    pending = [(0,) * len(groups)]
    seen = set(pending)
    while pending:
        state = pending.pop()
        waiting = [number for number, plan in enumerate(groups) if state[number] < len(plan)]
        if not waiting or len(seen) > 10_000:
            return None
        for number in reversed(waiting):
            after = (*state[:number], state[number] + 1, *state[number + 1 :])
            if after not in seen and sum(held(after)) <= pool:
                seen.add(after)
                pending.append(after)

    state = max(seen, key=lambda state: (sum(state), state))
    number = next(number for number, plan in enumerate(groups) if state[number] < len(plan))
    request, counts = groups[number][state[number]], held(state)
    counts[number] = request.registers
    message = (
        f"{request} would wait for ever in warpgroup {number}: the block has {len(groups)} * {start} = {pool} "
        f"registers for each thread of a warpgroup, and the plan needs {' + '.join(map(str, counts))} = {sum(counts)}"
    )
    fix = f"lower the counts until they come to at most {pool}; one that never calls raw.setmaxnreg_dec keeps {start}"
    return Diagnostic("oxide-barrier", message, request.span, fix)


class _Tracer:
    """Follows all of a block's threads through the kernel. A condition that is not known sends them both ways."""

    def __init__(self, block: tuple[int, int, int], statements: Sequence[ir.Statement]) -> None:
        self.block, self.threads = block, math.prod(block)
        self.definitions: dict[ir.Value, ir.Let] = {n.result: n for n in statements if isinstance(n, ir.Let)}
        self.values: dict[ir.Value, list[evaluate.Number] | None] = {}
        self.arrivals: dict[ir.Label, _Paths] = {}

    def plans(self, body: ir.Body) -> list[_Plan]:
        """Each thread's requests."""
        ends = self.body(body, {(): set(range(self.threads))})
        found = {thread: plan for plan, threads in ends.items() for thread in threads}
        if len(found) < self.threads or sum(map(len, ends.values())) > self.threads:
            raise _Unknown
        return [found[thread] for thread in range(self.threads)]

    def value(self, value: ir.Value) -> list[evaluate.Number] | None:
        """In each thread."""
        if isinstance(value, ir.Const):
            return [value.value] * self.threads
        if value not in self.values:
            self.values[value] = self.compute(node) if (node := self.definitions.get(value)) else None
        return self.values[value]

    def compute(self, node: ir.Let) -> list[evaluate.Number] | None:
        if node.op == "thread_idx" and isinstance(first := node.operands[0], ir.Const):
            axis = int(first.value)
            return [rank // math.prod(self.block[:axis]) % self.block[axis] for rank in range(self.threads)]
        if not evaluate.can_apply(node.op) or any(self.value(operand) is None for operand in node.operands):
            return None
        rows = zip(*(self.value(operand) or () for operand in node.operands), strict=True)
        return [evaluate.apply(node.op, node.result.type, row) for row in rows]

    def body(self, body: ir.Body, paths: _Paths) -> _Paths:
        """The paths that come out at the end."""
        for node in body:
            if request := _request(node):
                paths = {(*plan, request): threads for plan, threads in paths.items()}
            elif isinstance(node, ir.Jump):
                self.arrivals[node.label], paths = _joined(self.arrivals.get(node.label, {}), paths), {}
            elif isinstance(node, ir.If):
                paths = self.branch(node, paths)
            elif isinstance(node, ir.Block):
                self.body(node.body, paths)
                paths = self.arrivals.pop(node.label, {})
            elif isinstance(node, ir.Loop):
                if any(map(_request, ir.walk(node.body))):
                    raise _Unknown
                self.body(node.body, paths)
                paths = paths if node.counter else {}
        return paths

    def branch(self, node: ir.If, paths: _Paths) -> _Paths:
        inner = ir.walk((node,))
        if not any(isinstance(each, ir.Jump) or _request(each) for each in inner):
            return paths
        if (values := self.value(node.condition)) is None:
            return _joined(self.body(node.then, paths), self.body(node.otherwise, paths))
        true = {thread for thread, value in enumerate(values) if value}
        then = self.body(node.then, {plan: threads & true for plan, threads in paths.items()})
        return _joined(then, self.body(node.otherwise, {plan: threads - true for plan, threads in paths.items()}))


def _joined(first: _Paths, second: _Paths) -> _Paths:
    merged = {plan: first.get(plan, set()) | second.get(plan, set()) for plan in (*first, *second)}
    if len(paths := {plan: threads for plan, threads in merged.items() if threads}) > _MOST_PATHS:
        raise _Unknown
    return paths
