"""The life-cycle rule: on every path, a `Barrier` is made, arrives and waits by turns, and then may be invalidated.

**Why.** The hardware's barrier counts arrivals, and when it has one for each thread of the block it moves to its next
*phase*. A token names the phase of an arrival, and a wait ends once that phase is over.

- *Nothing before it is made, or after it is invalidated.* Its word then holds no count, so a wait may never end.
- *It is not made again while it is valid*, as the second iteration of a loop would. A slow thread may be waiting on it.
- *No second `arrive` before the `wait`.* A fast thread would be counted twice, and end the phase without a slow one.
- *A `wait` takes the token of this barrier's last `arrive`, once.* The hardware tells only the current phase from the
  one before, so an older token may name a phase that has yet to end, and that then waits for the waiter.
- *No `invalidate` between an `arrive` and its `wait`*, which could never come.

The convergence rule makes all the threads of a block make the same calls in the same order. So each thread's k-th
`arrive` counts towards phase k, which cannot end without all of them; no thread reaches phase k + 1 before it has seen
k end; and whatever a thread waits for lies earlier in every other thread's code, so there is no deadlock.

A kernel may end at any point of the cycle, since the barrier goes with its block.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

from oxide.compiler.analysis.flow import Flow
from oxide.compiler.ir import nodes as ir
from oxide.errors import Diagnostic, Note
from oxide.tuples import NamedTuple

_Stage: TypeAlias = Literal["unmade", "ready", "arrived", "invalid"]

_CYCLE: dict[str, tuple[tuple[_Stage, ...], _Stage]] = {
    "initialise": (("unmade", "invalid"), "ready"),
    "arrive": (("ready",), "arrived"),
    "wait": (("arrived",), "ready"),
    "invalidate": (("ready",), "invalid"),
}
"""The stages that each call may find, and the one that it leaves."""


class _LifecycleState(NamedTuple):
    last: frozenset[ir.Collective | None]
    """The calls that may have been the barrier's last."""
    tokens: frozenset[ir.Value] = frozenset()
    """The variables that are sure to hold the token which is yet to be waited for."""


def check(kernel: ir.Function) -> list[Diagnostic]:
    """The first misuse of each barrier."""
    errors = []
    for barrier in dict.fromkeys(node.barrier for node in ir.find(kernel.body, ir.Collective) if node.barrier):
        life = _Life(barrier)
        life.run(kernel.body, _LifecycleState(frozenset([None])))
        errors += life.errors[:1]
    return errors


def _stage(last: ir.Collective | None) -> _Stage:
    return "unmade" if last is None else _CYCLE[last.op][1]


class _Life(Flow[_LifecycleState]):
    def __init__(self, barrier: ir.Array) -> None:
        super().__init__()
        self.barrier = barrier
        self.errors: list[Diagnostic] = []

    def join(self, first: _LifecycleState, second: _LifecycleState) -> _LifecycleState:
        return _LifecycleState(first.last | second.last, first.tokens & second.tokens)

    def carry(self, label: ir.Label, values: tuple[ir.Value, ...], state: _LifecycleState) -> _LifecycleState:
        given = {name for name, value in zip(label.parameters, values, strict=True) if value in state.tokens}
        return state._replace(tokens=state.tokens.difference(label.parameters) | given)

    def step(self, node: ir.Statement, state: _LifecycleState) -> _LifecycleState:
        if isinstance(node, ir.Let) and node.op == "select" and state.tokens.issuperset(node.operands[1:]):
            return state._replace(tokens=state.tokens | {node.result})
        if not isinstance(node, ir.Collective) or node.barrier is not self.barrier:
            return state._replace(tokens=state.tokens.difference(ir.results(node)))
        if wrong := [last for last in state.last if _stage(last) not in _CYCLE[node.op][0]]:
            first = min(wrong, key=lambda last: (last.span.line, last.span.column) if last else (0, 0))
            self.errors.append(self._misuse(node, first, sure=len(wrong) == len(state.last)))
        elif node.op == "wait" and node.operands[0] not in state.tokens:
            message = f"this may not be the token that the last `{self.barrier.name}.arrive()` gave"
            fix = "keep each barrier's token in a variable of its own, and assign it at every `arrive()`"
            self.errors.append(Diagnostic("oxide-barrier", message, node.span, fix))
        return _LifecycleState(frozenset([node]), frozenset(ir.results(node)))

    def _misuse(self, node: ir.Collective, last: ir.Collective | None, sure: bool) -> Diagnostic:
        name, stage = self.barrier.name, _stage(last)
        if stage == "unmade":
            problem, fix = "is used before it is initialised", "make it on every path that leads here"
        elif stage == "invalid":
            problem, fix = "is used after it is invalidated", f"move `{name}.invalidate()` after its last use"
        elif node.op == "initialise":
            problem = "is initialised again while it is still valid"
            fix = f"make it once, before the loop, or end each iteration with `{name}.invalidate()`"
        elif node.op == "wait":
            problem, fix = "is waited on with no `arrive()` to wait for", f"put one `{name}.arrive()` before each wait"
        else:
            done = "arrived at again" if node.op == "arrive" else "invalidated"
            problem, fix = f"is {done} before its last `arrive()` is waited for", f"call `{name}.wait(token)` first"
        notes = [Note("its last use is here", last.span)] if last and last is not node else []
        message = f"{'' if sure else 'on some path, '}`{name}` {problem}"
        return Diagnostic("oxide-barrier", message, node.span, fix, tuple(notes))
