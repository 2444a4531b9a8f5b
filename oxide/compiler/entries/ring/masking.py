"""What the threads of a batch do when they have no message, or once theirs has faulted.

If the handler has no collective, an idle thread skips it and a fault ends it, as an exception would. Otherwise every
thread must run it through. An idle thread then has a message of zeros, and what it computes from that is *personal*.

- It does its share of the block's work: it writes shared memory, and takes part in collectives.
- It writes no state, makes no atomic update, prints and sends nothing, and its checks fail silently.
- It leaves out what is personal: its votes, its terms of a reduction, its shared addresses and its loops.
- It makes no unchecked access at an index from its message.

A thread that has faulted is idle from then on. The race proof is of the masked code, but takes a thread to be idle
throughout or not at all, so `optimize/containment.py` counts what changes at the fault among the made-up values.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from oxide.compiler.analysis.dependence import dataflow, deciders
from oxide.compiler.entries.ring.operations import HAS_MESSAGE, LIVE, is_personal
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.rewrite import closed, rewritten
from oxide.compiler.lower.collectives import lower_collectives
from oxide.compiler.optimize import escapes
from oxide.compiler.types import Scalar
from oxide.errors import Span
from oxide.tuples import NamedTuple

_VOTES = {"sync_count": False, "sync_or": False, "any": False, "ballot": False, "sync_and": True, "all": True}
"""The vote that changes nothing."""


def cooperates(kernel: ir.Function) -> bool:
    return any(isinstance(node, ir.Convergent) for node in ir.walk(kernel.body))


def _neutral(op: ir.Commutative, kind: Scalar) -> ir.Const:
    """The term that changes nothing."""
    return ir.Const(
        -0.0 if kind.is_float else {"min": kind.high, "max": kind.low, "and": kind.wrap(-1)}.get(op, 0), kind
    )


def solitary(kernel: ir.Function) -> ir.Function:
    """A handler with no collective, run only for a message and only up to its first fault."""
    end, span, has_message = ir.Label(), kernel.span, ir.Var(Scalar.BOOL)

    def leave_on_failure(node: ir.Statement) -> Iterable[ir.Statement]:
        yield node
        if isinstance(node, ir.Check):
            yield ir.If(node.result, (), (ir.Jump(end, (), node.span),), node.span)

    start = (ir.Call((has_message,), HAS_MESSAGE, (), span), ir.If(has_message, (), (ir.Jump(end, (), span),), span))
    return replace(kernel, body=(closed((*start, *rewritten(kernel.body, leave_on_failure)), end, span),))


class Dependence(NamedTuple):
    personal: set[object]
    """Computed from the thread's own message, without passing through another thread."""
    doubtful: set[object]
    """Perhaps different because something was masked."""


def dependence(kernel: ir.Function) -> Dependence:
    # Only the steps of a scan show which of a thread's own values each of its results comes from.
    statements = list(ir.walk(lower_collectives(kernel).body))
    written = {node.place.array for node in statements if isinstance(node, ir.Store | ir.Atomic)}
    own, passed = set[ir.Var](), set[ir.Var]()
    for node in statements:
        match node:
            case ir.Call() if is_personal(node.op):
                own.update(node.results)
            case ir.Atomic():
                own.update(ir.results(node))
            case ir.Load() if node.place.array in written and node.place.array.space != "local":
                passed.add(node.result)
    unagreed = [node for node in statements if not _is_agreed(node)]
    private = [node for node in unagreed if not isinstance(node, ir.Collective)]
    return Dependence(dataflow(private).reached(own), dataflow(unagreed).reached(own | passed))


def _is_agreed(node: ir.Statement) -> bool:
    """Whether a whole group gets the same result, so that an idle thread has that of the others."""
    if isinstance(node, ir.Collective):
        return not node.op.startswith(("shuffle", "match_any"))
    return isinstance(node, ir.Let) and node.op == "uniform" and node.operands[1] != ir.Const(ir.THREAD, Scalar.I64)


def masked(kernel: ir.Function) -> ir.Function:
    """A handler with collectives, which every thread runs."""
    values = dependence(kernel)
    skipped = [node for node in ir.find(kernel.body, ir.Loop) if _is_skipped(node, values)]
    kernel = escapes.leave_unless(kernel, skipped, LIVE)
    return replace(kernel, body=rewritten(kernel.body, _Masker(dependence(kernel).personal).statements))


def _is_skipped(loop: ir.Loop, values: Dependence) -> bool:
    """Whether an idle thread leaves out a loop, which for it might not end."""
    inside = list(ir.walk(loop.body))
    if any(isinstance(node, ir.Convergent) for node in inside):
        return False
    steering = set(loop.counter[1:] if loop.counter else deciders(loop))
    if steering & values.personal:
        return True
    if loop.counter or not steering & values.doubtful:
        return False
    # It is steered by memory. One that fills shared memory and reads none of what it writes is the block's work.
    written = {node.place.array for node in inside if isinstance(node, ir.Store | ir.Atomic)}
    read = {node.place.array for node in inside if isinstance(node, ir.Load)}
    return bool(written & read) or not any(array.space == "shared" for array in written)


def without_faults(kernel: ir.Function) -> ir.Function:
    """Masked code as the race proof sees it."""
    has_message = ir.Var(Scalar.BOOL, "ctx.has_message()")
    known: dict[ir.Intrinsic, ir.Value] = {LIVE: has_message, HAS_MESSAGE: has_message}

    def fix(node: ir.Statement) -> Iterable[ir.Statement]:
        if isinstance(node, ir.Call) and node.op in known:
            node = ir.Let(node.results[0], "cast", (known[node.op],), node.span)
        yield node

    return replace(kernel, body=(ir.Call((has_message,), HAS_MESSAGE, (), kernel.span), *rewritten(kernel.body, fix)))


class _Masker:
    def __init__(self, personal: set[object]) -> None:
        self.personal = personal
        self.out: list[ir.Statement] = []

    def statements(self, node: ir.Statement) -> list[ir.Statement]:
        self.out = []
        changed = self.statement(node)
        return [*self.out, changed]

    def statement(self, node: ir.Statement) -> ir.Statement:
        match node:
            case ir.Load() | ir.Store() | ir.Atomic() if self.needs_message(node):
                guard = self.let("and", node.span, node.place.guard, self.ask(LIVE, node.span))
                return replace(node, place=node.place._replace(guard=guard))
            case ir.Check() if node.condition in self.personal:
                idle = self.let("not", node.span, self.ask(HAS_MESSAGE, node.span))
                condition = self.let("or", node.span, node.condition, idle)
                self.out.append(replace(node, result=ir.Var(Scalar.BOOL), condition=condition))
                return ir.Let(node.result, "cast", (node.condition,), node.span)
            case ir.Collective() if node.op in _VOTES:
                abstention = ir.Const(_VOTES[node.op], Scalar.BOOL)
                return replace(node, operands=(self.unless_idle(node.operands[0], abstention, node.span),))
            case ir.Reduce(operator=str() as op):
                return replace(
                    node, terms=tuple(self.unless_idle(x, _neutral(op, x.type), node.span) for x in node.terms)
                )
            case ir.Call() if node.op.effect == "output":
                return ir.If(self.ask(LIVE, node.span), (node,), (), node.span)
        return node

    def unless_idle(self, value: ir.Value, neutral: ir.Const, span: Span) -> ir.Value:
        return self.let("select", span, self.ask(LIVE, span), value, neutral) if value in self.personal else value

    def needs_message(self, node: ir.Load | ir.Store | ir.Atomic) -> bool:
        array, personal = node.place.array, not self.personal.isdisjoint(node.place.indices)
        if personal and not node.place.checked:
            return True
        if array.trusted or array.space not in ("global", "shared"):
            return False
        reads = isinstance(node, ir.Load) or (isinstance(node, ir.Atomic) and node.op == "load")
        if not reads and (array.space == "global" or isinstance(node, ir.Atomic)):
            return True
        return personal and array.access != "read"

    def ask(self, row: ir.Intrinsic, span: Span) -> ir.Var:
        result = ir.Var(Scalar.BOOL)
        self.out.append(ir.Call((result,), row, (), span))
        return result

    def let(self, op: ir.Op, span: Span, *operands: ir.Value) -> ir.Var:
        result = ir.Var(operands[-1].type)
        self.out.append(ir.Let(result, op, operands, span))
        return result
