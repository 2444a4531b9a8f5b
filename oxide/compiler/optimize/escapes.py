"""Ways out after a fault: from the kernel, and from its loops. `containment.py` argues that they are safe.

A thread whose check fails ends there, if nothing that follows needs it. Otherwise it carries on with made-up values
and writes nothing, so a loop that would have ended may not: its own, or that of a thread which waits for it or takes
values from it. Such a loop gets a test at its top that leaves it.

- Where only the thread's own fault can prolong the loop, the test reads the thread's flag.
- Otherwise it also reads the launch's log, which is slow, and so only now and then. Leaving counts as a fault.
- Where collectives depend on threads leaving together, they vote on what they read. Elsewhere a check that fails in the
  loop also leaves at once, so the accesses after it need no guards.

The convergence and life-cycle rules are applied again to the result, so an escape never makes a barrier diverge or
slip a phase.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal

from oxide.compiler.analysis import dependence, ranges
from oxide.compiler.analysis.intervals import Interval
from oxide.compiler.analysis.runs import demands, is_short
from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.nodes import ESCAPE, group_level
from oxide.compiler.ir.rewrite import closed, with_bodies, with_operands
from oxide.compiler.operations import fault_log
from oxide.compiler.optimize.votes import Votes
from oxide.compiler.types import Dim3, Scalar
from oxide.tuples import NamedTuple

POLL_INTERVAL = 256
"""Iterations between reads of the log. A power of two."""
_MANY_ITERATIONS = 1 << 16
"""A counted loop with a larger bound, or a nest of more iterations, may be meant to end by a `break`."""


class _Escape(NamedTuple):
    polls: bool
    voters: ir.Collective | None = None
    """A collective of the group that must leave together."""
    unless: ir.Intrinsic | None = None
    """A test that takes the place of the one for a fault."""
    way: Literal["top", "late", "in range", "end", "exit"] = "top"
    """How the loop is left.

    - `top`: as if its counter had run out, or by its nearest exit with zeros for what the iteration has yet to compute.
    - `late`: the same, from just before that exit, where a split barrier is as the code after the loop expects.
    - `in range`: with values in the ranges that they would have had, on which a later barrier may rest.
    - `end`: to the end of the kernel, if no one else waits for those who leave.
    - `exit`: the thread exits by itself, so that no collective waits for it. This is only for `unsafe` ones.
    """


def add_escapes(kernel: ir.Function, block: Dim3 | None = None) -> ir.Function:
    """The kernel for launches that may fault, in blocks of this shape."""
    escapes = dict(_needed(kernel))
    if escapes and any(ir.find(kernel.body, ir.Collective)):
        return _converging(kernel, block, escapes)
    return _Rewriter(kernel, escapes).kernel()


def leave_unless(kernel: ir.Function, loops: Iterable[ir.Loop], test: ir.Intrinsic) -> ir.Function:
    """The kernel, in which a thread leaves each of these loops at the first iteration for which the test is false."""
    return _Rewriter(kernel, dict.fromkeys(loops, _Escape(polls=False, unless=test)), faults=False).kernel()


def exit_after_run(following: ir.Body) -> tuple[ir.Body, ir.Body]:
    """From what follows a loop that has runs: the test by which a faulted thread leaves, if it may, and its way out."""
    match following:
        case (ir.Call((failed,), fault_log.HAS_FAULTED), ir.If(condition, leave), *_) if condition is failed:
            return following[:2], leave
    return (), ()


def _needed(kernel: ir.Function) -> Iterator[tuple[ir.Loop, _Escape]]:
    statements = list(ir.walk(kernel.body))
    if not (loops := [node for node in statements if isinstance(node, ir.Loop)]):
        return
    graph = dependence.dataflow(statements)
    backwards, communicates = graph.reversed(), dependence.communicates(statements)
    foreign = graph.reached(dependence.received(statements))
    fetched = (node for node in statements if isinstance(node, ir.Load | ir.Call) and ir.places(node))
    loaded = graph.reached(result for node in fetched for result in ir.results(node)) | foreign
    # A loop may also rely on what a check says of an argument or of the thread's place.
    checks = [node for node in statements if isinstance(node, ir.Check)]
    tested = backwards.reached(node.condition for node in checks if node.site.kind != "index")
    places = (node.result for node in statements if isinstance(node, ir.Let) and node.op in ir.GEOMETRY)
    checked = backwards.reached(node.condition for node in checks).intersection([*dict(kernel.inputs), *places])
    checked |= tested
    variable = loaded | graph.reached([*dict(kernel.inputs), *checked])
    made_up: list[ir.Var] = []
    for loop in (loop for loop in loops if not loop.counter):
        if not (exits := dependence.exits(loop)) or not variable.isdisjoint(dependence.deciders(loop)):
            made_up += (parameter for jump in exits for parameter in jump.label.parameters)
            yield loop, _Escape(polls=communicates)

    # Bounds that come from shapes and geometry alone keep a loop about as short as a pass over an array, unless a
    # value that a check should have stopped is magnified on the way.
    unchecked = graph.reached(checked)
    made_up += (n.result for n in statements if isinstance(n, ir.Let) and n.result in unchecked and _magnifies(n))
    scalars = [name for name, source in kernel.inputs if source.kind == "scalar"]
    # An index is what limits many a count, but only a thread that outlives its fault can find that out too late.
    outlives = any(map(is_short, loops)) or _awaited(kernel.body, set())
    made_up += (name for name in scalars if name in (checked if outlives else tested))
    given, doubtful = graph.reached(scalars), loaded | graph.reached(made_up)
    lets = {node.result: node for node in statements if isinstance(node, ir.Let)}

    def is_capped(value: ir.Value) -> bool:
        """Whether shapes and geometry limit it from above."""
        if isinstance(value, ir.Const):
            return value.value <= _MANY_ITERATIONS
        if value in lets and lets[value].op in ("min", "max"):
            return (any if lets[value].op == "min" else all)(map(is_capped, lets[value].operands))
        return value not in given and value not in doubtful

    for loop, bounds in ((loop, loop.counter[1:]) for loop in loops if loop.counter):
        # An escape would cost a pipeline its producer, and keep its products from overlapping.
        is_pipeline = any(map(_shares_tiles, loop.body)) and bounds[::2] == (ir.ZERO, ir.ONE)
        if is_pipeline and is_capped(bounds[1]) and not dependence.exits(loop):
            continue
        vast = any(x in given or (isinstance(x, ir.Const) and abs(x.value) > _MANY_ITERATIONS) for x in bounds)
        deciders = dependence.deciders(loop) if vast or _iterations(loop) > _MANY_ITERATIONS else bounds
        if not doubtful.isdisjoint(deciders):
            yield loop, _Escape(polls=not foreign.isdisjoint(deciders))


def _magnifies(node: ir.Let) -> bool:
    """Whether the result may be vast although the variables among its operands are small, as when -1 is unsigned."""
    kind = node.result.type
    constants = [x.value for x in node.operands if isinstance(x, ir.Const)]
    large = any((-value if node.op == "min" else abs(value)) > _MANY_ITERATIONS for value in constants)
    return not kind.is_bool and (large or kind.kind != "signed" or node.op == "shl")


def _iterations(node: ir.Statement) -> int:
    """About how often the innermost statement of a nest runs. A count that is not known is taken to be large."""
    inner = max((_iterations(statement) for body in ir.bodies(node) for statement in body), default=1)
    if not isinstance(node, ir.Loop) or not node.counter:
        return inner
    values = node.counter.constant
    return inner * (_MANY_ITERATIONS if values is None else abs(values.stop - values.start) // abs(values.step))


def _converging(kernel: ir.Function, block: Dim3 | None, escapes: Mapping[ir.Loop, _Escape]) -> ir.Function:
    """Add the escapes with as few votes as keep every collective convergent."""
    from oxide.compiler.safety import convergence, lifecycle

    iterations, votes = convergence.analyse(kernel, block).iterations, Votes(kernel)
    # A kernel cannot end while its copies are in flight, nor a thread while a barrier or a neighbour counts on it.
    may_end = not any(call.op.awaited for call in ir.find(kernel.body, ir.Call))
    may_end &= not any(map(_shares_tiles, ir.walk(kernel.body)))
    widest = max(map(group_level, ir.find(kernel.body, ir.Collective)))
    may_exit = may_end and not kernel.cluster
    may_exit &= not any(node.barrier or node.group == "grid" for node in ir.find(kernel.body, ir.Collective))

    def agreed(always: bool) -> Iterator[tuple[ir.Loop, _Escape]]:
        for loop, escape in escapes.items():
            voters = votes.widest(iterations[loop].level) if loop in iterations else None
            inside = [group_level(node) for node in ir.find(loop.body, ir.Collective)]
            if not inside and not (always and voters):
                yield loop, escape
            elif voters and max(inside, default=0) <= group_level(voters):
                ends = may_end and group_level(voters) == widest
                yield loop, _Escape(escape.polls, voters, way="end" if ends else "top")
            # With no group wide enough, the loop's collectives are `unsafe`.
            elif may_exit:
                yield loop, _Escape(polls=True, way="exit")

    def attempt(chosen: Mapping[ir.Loop, _Escape]) -> ir.Function | None:
        candidate = _Rewriter(kernel, chosen).kernel()
        broken = convergence.divergent(convergence.analyse(candidate, block)) or lifecycle.check(candidate)
        return None if broken else candidate

    if result := attempt(dict(agreed(always=False))) or attempt(dict(agreed(always=True))):
        return result
    # Some barrier relies on how one of the loops ends. Each gets the first way out that will do.
    result, kept = _Rewriter(kernel, {}).kernel(), dict[ir.Loop, _Escape]()
    for loop, escape in agreed(always=True):
        ways = [escape]
        if not loop.counter and escape.way == "top":
            ways += [escape._replace(way="late")] * any(node.barrier for node in ir.find(loop.body, ir.Collective))
            ways.append(escape._replace(way="in range"))
        for way in ways:
            if candidate := attempt(kept | {loop: way}):
                result, kept[loop] = candidate, way
                break
    return result


def _shares_tiles(node: ir.Statement) -> bool:
    return isinstance(node, ir.TileStatement) and not node.is_pure


def _awaited(body: ir.Body, found: set[ir.Statement]) -> set[ir.Statement]:
    """Adds the statements in which other threads, or the hardware, may be counting on this one."""
    for node in body:
        opaque = isinstance(node, ir.Call) and node.op.effect not in ("pure", "output")
        nested = [not _awaited(inner, found).isdisjoint(inner) for inner in ir.bodies(node)]
        if opaque or _shares_tiles(node) or isinstance(node, ir.Collective) or any(nested):
            found.add(node)
    return found


def _is_idle(loop: ir.Loop) -> bool:
    """Whether a thread that faults in a loop has no use for its other iterations, which leave it nothing of its own."""
    if not loop.counter or loop.label.parameters or is_short(loop) or dependence.exits(loop):
        return False
    inside = list(ir.walk(loop.body))
    keeps = any(array.space == "local" for array in dependence.written(inside))
    return not keeps and any(isinstance(node, ir.Check) for node in inside)


def _least(kind: Scalar, interval: Interval = (0, 0)) -> ir.Const:
    return ir.Const(bool(interval[0]) if kind.is_bool else 0.0 if kind.is_float else interval[0], kind)


class _Rewriter:
    def __init__(self, kernel: ir.Function, escapes: Mapping[ir.Loop, _Escape], faults: bool = True) -> None:
        self.original, self.escapes, self.faults = kernel, escapes, faults
        self.votes, self.awaited = Votes(kernel), _awaited(kernel.body, set())
        self.end = ir.Label()
        self.open: list[ir.Label] = []
        self.on_fault: ir.Body = ()
        """The way out of the innermost loop that a thread may leave by itself."""
        self.in_run = False
        """In a loop whose accesses may be made wide, which an exit would prevent."""
        self.runs = demands(kernel, UseDef(kernel.body)).loops if faults else frozenset()
        """The loops that do have runs. A thread that faults in one leaves only after it."""
        self.renamed: dict[ir.Value, ir.Value] = {}
        self.counted: dict[ir.Label, tuple[ir.Label, ir.Var]] = {}
        """For the label of a loop that polls: the new one, and the next iteration's number."""

    def kernel(self) -> ir.Function:
        body = self.body(self.original.body, self.faults)
        return self.votes.finish((closed(body, self.end, self.original.span),))

    def body(self, body: ir.Body, free: bool) -> ir.Body:
        """It is `free` if nothing after it needs the thread, which may then end."""
        last = max((position for position, node in enumerate(body) if node in self.awaited), default=0)
        statements: list[ir.Statement] = []
        for position, original in enumerate(body):
            node = self.statement(original, may_end := free and position >= last)
            leave = self.on_fault or (ir.Jump(self.end, (), node.span, ESCAPE),) * (may_end and not self.in_run)
            if leave and isinstance(node, ir.Check):
                statements.append(ir.If(node.condition, (), (node, *map(replace, leave)), node.span))
                self.renamed[node.result] = ir.TRUE
                continue
            statements.append(node)
            if leave and isinstance(node, ir.Loop) and node.label in self.runs and any(ir.find(node.body, ir.Check)):
                ask = ir.Call((failed := ir.Var(Scalar.BOOL),), fault_log.HAS_FAULTED, (), node.span)
                statements += (ask, ir.If(failed, tuple(map(replace, leave)), (), node.span))
        return tuple(statements)

    def inside(self, node: ir.Block | ir.Loop, free: bool) -> ir.Body:
        self.open.append(node.label)
        outer = self.in_run, self.on_fault
        self.in_run |= isinstance(node, ir.Loop) and is_short(node)
        self.on_fault = () if node.label in self.runs else self.on_fault
        body = self.body(node.body, free)
        self.in_run, self.on_fault = outer
        self.open.pop()
        return body

    def statement(self, original: ir.Statement, free: bool = False) -> ir.Statement:
        node = with_operands(original, lambda value: self.renamed.get(value, value))
        free &= not (isinstance(node, ir.Loop) and original in self.awaited)
        match node:
            case ir.If():
                return with_bodies(node, lambda arm: self.body(arm, free))
            case ir.Loop() if isinstance(original, ir.Loop) and original in self.escapes:
                escape = self.escapes[original]
                return self.loop(node, _Escape(escape.polls, way="end") if free else escape)
            case ir.Loop() if (
                self.faults and not (free or self.on_fault or original in self.awaited) and _is_idle(node)
            ):
                return self.loop(node, _Escape(polls=False))
            case ir.Block() | ir.Loop():
                return replace(node, body=self.inside(node, free))
            case ir.Jump() if node.label in self.counted:
                label, iteration = self.counted[node.label]
                return replace(node, label=label, values=(*node.values, iteration))
        return node

    def loop(self, node: ir.Loop, escape: _Escape) -> ir.Statement:
        span, carried, keyword = node.span, node.label.parameters, ESCAPE * self.faults
        if escape.way == "exit":
            return self.tested(node, escape, (ir.Call((), fault_log.EXIT, (), span),))
        if escape.way == "end" or not (node.counter or dependence.exits(node)):
            return self.tested(node, escape, (ir.Jump(self.end, (), span, keyword),))
        if not node.counter:
            return self.tested(node, escape, *self.way_out(node, escape, keyword))
        after = ir.Label(tuple(ir.Var(parameter.type, parameter.hint, parameter.layout) for parameter in carried))
        loop = self.tested(node, escape, (ir.Jump(after, carried, span, keyword),))
        self.renamed.update(zip(carried, after.parameters, strict=True))
        return ir.Block(after, (loop, ir.Jump(after, carried, span)), span)

    def way_out(self, loop: ir.Loop, escape: _Escape, keyword: str) -> tuple[ir.Body, int]:
        """A jump like the loop's nearest exit, and how many of the loop's statements come before it."""
        nearest = max(dependence.exits(loop), key=lambda jump: self.open.index(jump.label))
        late = escape.way == "late"
        position = next(k for k, node in enumerate(loop.body) if nearest in ir.walk((node,))) if late else 0
        later: set[ir.Value] = {result for node in ir.walk(loop.body[position:]) for result in ir.results(node)}
        later.update(node.counter.variable for node in ir.find(loop.body, ir.Loop) if node.counter)
        values = [_least(value.type) if value in later else value for value in nearest.values]
        if escape.way == "in range":
            known = ranges.in_any_launch(self.original).values
            values = [_least(name.type, known.get(name, (0, 0))) for name in nearest.label.parameters]
        # An array that the loop declares may be read after it, though the thread left before the declaration.
        clears = [replace(node) for node in ir.find(loop.body[position:], ir.Clear)]
        return (*clears, self.statement(ir.Jump(nearest.label, tuple(values), loop.span, keyword))), position

    def tested(self, loop: ir.Loop, escape: _Escape, leave: ir.Body, position: int = 0) -> ir.Loop:
        span, stop = loop.span, ir.Var(Scalar.BOOL)
        if escape.unless:
            stays = ir.Call((stop,), escape.unless, (), span)
            return replace(loop, body=(stays, ir.If(stop, (), leave, span), *self.inside(loop, False)))
        alone, own = not escape.voters and escape.way != "exit", ir.Var(Scalar.BOOL)
        test = (
            (ir.Call((own,), fault_log.OWN_FAULT, (), span), ir.If(own, (*map(replace, leave),), (), span))
            if alone
            else ()
        )
        if alone and not escape.polls:
            return replace(loop, body=(*test, *self.leavable(loop, leave)))
        iteration, following, phase = (ir.Var(Scalar.U32) for _ in range(3))
        due = ir.Var(Scalar.BOOL)
        label = ir.Label((*loop.label.parameters, iteration))
        self.counted[loop.label] = label, following
        count = (
            ir.Let(following, "add", (iteration, ir.Const(1, Scalar.U32)), span),
            ir.Let(phase, "and", (following, ir.Const(POLL_INTERVAL - 1, Scalar.U32)), span),
            ir.Let(due, "eq", (phase, _least(Scalar.U32)), span),
        )
        leaving = ir.If(stop, (ir.Call((), fault_log.GIVE_UP, (), span), *leave), (), span)
        vote = ir.If(due, (*self.votes.poll(stop, fault_log.ANY_FAULT, escape.voters, span), leaving), (), span)
        body = self.leavable(loop, leave if alone else ())
        body = (*count, *body[:position], *test, vote, *body[position:])
        return replace(loop, label=label, initial=(*loop.initial, _least(Scalar.U32)), body=body)

    def leavable(self, loop: ir.Loop, leave: ir.Body) -> ir.Body:
        outer, self.on_fault = self.on_fault, leave
        body = self.inside(loop, False)
        self.on_fault = outer
        return body
