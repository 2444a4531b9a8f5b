"""`for` and `while`.

A variable's type at the top of a loop depends on what the body assigns it: `acc = 0.0` becomes f32 if the body adds
an f32. So the body is translated again until those types stop changing. They only ever widen.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from oxide.compiler.frontend import aliasing, estimates, merging, sequences, stops, syntax
from oxide.compiler.frontend.builder import MAX_LOOP_DEPTH, Builder
from oxide.compiler.frontend.frame import Frame, LoopExits
from oxide.compiler.frontend.merging import Edge, Meeting, Variables
from oxide.compiler.frontend.promotion import present
from oxide.compiler.frontend.values import (
    Broken,
    Complex,
    Handle,
    Kind,
    Maybe,
    Number,
    Record,
    Slot,
    Tuple,
    Value,
    View,
    is_refused,
    parts,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import Draft, Statements
from oxide.compiler.types import Scalar

_EmitBody = Callable[[LoopExits], bool]
_MAX_PASSES = 64
_EXPIRED = Broken(
    "oxide-unsupported", "holds an array that the loop's last iteration declared", "declare it before the loop"
)
_PASSED = Broken(
    "oxide-unsupported",
    "holds a SharedTile of an iteration that has ended, whose memory is being refilled",
    "use it within its iteration, or keep a copy in registers, from .load()",
)


class Fleeting(Kind):
    """The kind of a handle that expires with the iteration of a loop."""

    loop_depth: int


def for_loop(frame: Frame, node: ast.For) -> bool:
    b = frame.builder
    iterable = present(b, frame.evaluate(node.iter))
    if isinstance(iterable, Tuple):
        return _unrolled(frame, node, iterable)
    with b.at(frame.span(node.iter)):
        loop = sequences.iteration(frame, iterable, scoped=True)
    bounds = [int(bound.value) for bound in loop[:3] if isinstance(bound, ir.Const)]
    if len(bounds) == 3 and not (bounds[2] and range(*bounds)):
        b.decisions += 1
        return frame.execute(node.orelse)
    counter = ir.Counter(b.variable(Scalar.I64, getattr(node.target, "id", "")), *loop[:3])

    def emit_body(exits: LoopExits) -> bool:
        with b.at(frame.span(node.iter)):
            item = loop.item(counter.variable)
        frame.assign(node.target, item)
        return _body(frame, node, exits)

    def run(emit_body: _EmitBody) -> bool:
        return _loop(frame, node, emit_body, counter, loop.unroll, always_runs=len(bounds) == 3)

    if loop.scope and loop.scope.leave:
        return _scoped(frame, node, loop.scope.enter, loop.scope.leave, run, emit_body)
    if loop.scope:
        loop.scope.enter()
    return run(emit_body)


def _scoped(
    frame: Frame,
    node: ast.For,
    enter: Callable[[], None],
    leave: Callable[[], None],
    run: Callable[[_EmitBody], bool],
    emit_body: _EmitBody,
) -> bool:
    """A loop with one way out, past the code that ends its scope, and whose items do not outlive their iteration."""
    b, returns = frame.builder, len(frame.returns)
    if node.orelse:
        raise b.error("oxide-unsupported", "a loop over a pipeline cannot have an `else`", "set a flag before `break`")

    def expiring(exits: LoopExits) -> bool:
        if emit_body(exits):
            frame.leave(exits.continues)
        for edge in (*exits.breaks, *exits.continues):
            for name, value in edge.variables.items():
                kinds = (part.kind for part in parts(value) if isinstance(part, Handle))
                if any(isinstance(kind, Fleeting) and kind.loop_depth >= b.loop_depth for kind in kinds):
                    edge.variables[name] = _PASSED
        return False

    with b.at(frame.span(node.iter)):
        enter()
    try:
        carries_on = run(expiring)
    finally:
        with b.at(frame.span(node.iter)):
            leave()
    for edge in frame.returns[returns:]:
        with b.at(edge.span):
            message = "a loop over a pipeline cannot `return`, because copies are still in flight"
            raise b.error("oxide-unsupported", message, "`break`, which waits for them, and return after the loop")
    return carries_on


def while_loop(frame: Frame, node: ast.While) -> bool:
    def emit_body(exits: LoopExits) -> bool:
        def finish() -> bool:
            if frame.execute(node.orelse):
                frame.leave(exits.breaks)
            return False

        return frame.test(node.test, lambda: True, finish) and _body(frame, node, exits)

    return _loop(frame, node, emit_body, None, None)


def _body(frame: Frame, node: ast.For | ast.While, exits: LoopExits) -> bool:
    frame.loops.append(exits)
    try:
        reaches_end = frame.execute(node.body)
    finally:
        frame.loops.pop()
    stops.at_back_edges(frame, node, exits.continues)
    if reaches_end:
        stops.at_statement(frame, node)
    return reaches_end


def _unrolled(frame: Frame, node: ast.For, sequence: Tuple) -> bool:
    """A loop over a tuple is written out, so its items may differ in type."""
    b, outer, moment = frame.builder, frame.variables, frame.builder.now()
    breaks: list[Edge] = []
    since, reaches_end = len(b.changes), True
    frame.variables = dict(outer)
    with b.into([]) as code:
        costs = estimates.Iterations(b, sequence.items)
        for item in sequence.items:
            exits, before, start = LoopExits(breaks, []), frame.variables, b.now()
            frame.variables = dict(before)
            with b.into([]) as last:
                frame.assign(node.target, aliasing.updated(frame, item, since))
                if _body(frame, node, exits):
                    frame.leave(exits.continues)
            if not frame.join(last, exits.continues, start, before):
                reaches_end = False
                break
            if costs.skips_the_rest():
                break
        if reaches_end and frame.execute(node.orelse):
            frame.leave(breaks)
    return frame.join(code, breaks, moment, outer)


def _loop(
    frame: Frame,
    node: ast.For | ast.While,
    emit_body: _EmitBody,
    counter: ir.Counter | None,
    unroll: int | None,
    always_runs: bool = False,
) -> bool:
    b, entry, span = frame.builder, frame.variables, frame.builder.span
    # The counter is not visible after the loop, so it must not seem to predate it.
    moment = b.now() - (counter is not None)
    b.loop_depth += 1
    b.unrolls |= unroll is not None
    try:
        if b.loop_depth > MAX_LOOP_DEPTH:
            raise b.too_large(f"loops are nested more than {MAX_LOOP_DEPTH} deep", "merge some of them")
        head, body, exits = _settle(frame, node, emit_body, moment)
    finally:
        b.loop_depth -= 1
    refused = {name: value for edge in exits.continues for name, value in edge.variables.items() if is_refused(value)}
    survivors = _survivors(b, head, exits.continues) if always_runs else {}
    if survivors:
        head = Meeting(b, head.variables | survivors, list(dict.fromkeys([*head.carried, *survivors])), head.since)
    for edge in () if refused else exits.continues:
        head.arrive(edge)
    with b.into([]) as code:
        initial = head.arguments({name: value for name, value in entry.items() if name not in survivors})
        b.emit(Draft(lambda inner: ir.Loop(head.label, initial, counter, inner, span, unroll), (body,)))
        frame.variables = head.variables | refused
        if counter is not None and frame.execute(node.orelse):
            frame.leave(exits.breaks)
    return frame.join(code, exits.breaks, moment, entry)


def _survivors(b: Builder, head: Meeting, back: list[Edge]) -> Variables:
    """The numbers that every iteration assigns, and that a loop with at least one iteration therefore leaves behind."""
    found: Variables = {}
    for name in back[0].variables if back else ():
        if isinstance(head.variables.get(name, merging.UNASSIGNED), Broken):
            values = [edge.variables.get(name, merging.UNASSIGNED) for edge in back]
            value = merging.unify(b, values, 0, name, fresh=True)
            if all(isinstance(part, Number | Complex | Tuple | Record | Maybe) for part in parts(value)):
                found[name] = value
    return found


def _settle(
    frame: Frame, node: ast.For | ast.While, emit_body: _EmitBody, moment: int
) -> tuple[Meeting, Statements, LoopExits]:
    b, entry = frame.builder, frame.variables
    assigned = syntax.assigned_names([node])
    seen: dict[str, list[Value]] = {name: [value] for name, value in entry.items() if name in assigned}
    pending: list[list[Any]] = [b.errors, frame.returns, *(edges for outer in frame.loops for edges in outer)]
    lengths = [len(entries) for entries in pending]
    first_array = len(b.arrays)
    # Each pass of an outer loop meets this one again, and would double the work if it had to learn it all anew.
    start = _start(frame, node) if b.loop_depth > 2 else None
    for name, values in b.settled.get(start, {}).items():
        seen[name] = [entry[name], *values]
    for _ in range(_MAX_PASSES):
        since = b.now()
        top = entry | {name: merging.unify(b, values, moment, name, fresh=True) for name, values in seen.items()}
        head, exits = Meeting(b, top, list(seen), since), LoopExits([], [])
        frame.variables = dict(top)
        with b.into([]) as body:
            if emit_body(exits):
                frame.leave(exits.continues)
        if _is_stable(b, top, exits.continues, seen, set(b.arrays[first_array:])):
            brought = {name: values[1:] for name, values in seen.items() if values[1:]}
            if start and brought.keys() <= assigned and all(map(_is_numbers, itertools.chain(*brought.values()))):
                b.settled[start] = brought
            return head, body, exits
        for entries, length in zip(pending, lengths, strict=True):
            del entries[length:]
    raise b.error("oxide-type", "the types of this loop's variables never settle", "give each one type before the loop")


def _is_numbers(value: Value) -> bool:
    return all(isinstance(part, Number | Complex | Tuple) for part in parts(value))


def _start(frame: Frame, node: ast.For | ast.While) -> Hashable | None:
    """Equal whenever a loop begins with variables that make it translate alike."""
    names = sorted(syntax.mentioned_names(node) & frame.variables.keys())
    values = [frame.variables[name] for name in names]
    key = estimates.likeness(frame.closure, values)
    constant = (part.constant for value in values for part in parts(value) if isinstance(part, Number))
    return key and (node, key, *names, *constant, *frame.type_variables.items())


def _is_stable(
    b: Builder, top: Variables, back: list[Edge], seen: dict[str, list[Value]], declared: set[ir.Array]
) -> bool:
    """Whether the top of the loop already suits what the back edges bring. If not, `seen` learns what they bring."""
    stable = True
    joined = dict(top)
    for name, value in top.items():
        arriving = [edge.variables[name] for edge in back if edge.variables[name] is not value]
        # The next pass forgets this one's errors, so it must meet them again rather than what they left behind.
        arriving = [item for item in arriving if not is_refused(item)]
        if not arriving:
            continue
        arriving = [_EXPIRED if _holds_one_of(item, declared) else item for item in arriving]
        joined[name] = merging.unify(b, [value, *arriving], 0, fresh=True)
        stable &= name in seen and merging.form(joined[name]) == merging.form(value)
        # The first is the value before the loop, which may be a constant that the new type cannot hold.
        seen[name] = [*seen.get(name, [])[:1], value, *arriving]
    return stable and _aliases(joined) == _aliases(top)


def _holds_one_of(value: Value, declared: set[ir.Array]) -> bool:
    views = [part.view if isinstance(part, Slot) else part for part in parts(value) if isinstance(part, View | Slot)]
    return any((a.declared or a) in declared and a.space != "constant" for view in views for a in view.arrays)


def _aliases(variables: Variables) -> set[tuple[str, str]]:
    """The pairs of variables that may hold one struct."""
    records = [(name, part) for name, value in variables.items() for part in parts(value) if isinstance(part, Record)]
    return {(one, other) for (one, x), (other, y) in itertools.combinations(records, 2) if x.identities & y.identities}
