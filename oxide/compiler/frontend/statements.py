"""Statements. Each function says whether control can reach the statement's end."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Sequence

from oxide.compiler.frontend import (
    aliasing,
    calls,
    expressions,
    locations,
    merging,
    operators,
    syntax,
    views,
)
from oxide.compiler.frontend.builder import AlreadyReported, literally
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import present
from oxide.compiler.frontend.values import NONE, Broken, Static, Tuple, View
from oxide.compiler.ir import nodes as ir
from oxide.errors import CompileError
from oxide.lang import marks


def execute(frame: Frame, node: ast.stmt) -> bool:
    match node:
        case ast.Assign():
            value = frame.evaluate(node.value)
            if isinstance(value, View) and any(isinstance(target, ast.Subscript) for target in node.targets):
                # The copy checks its source too, but only the first check stays, and this one has the source's span.
                with frame.builder.at(frame.span(node.value)):
                    views.check_prefix(frame.builder, value)
            for target in node.targets:
                frame.assign(target, value)
        case ast.AugAssign():
            _update(frame, node)
        case ast.AnnAssign():
            _declare(frame, node)
        case ast.Expr():
            frame.evaluate(node.value)
        case ast.If():
            return _if(frame, node)
        case ast.For() | ast.While():
            from oxide.compiler.frontend import loops

            return loops.for_loop(frame, node) if isinstance(node, ast.For) else loops.while_loop(frame, node)
        case ast.Match():
            from oxide.compiler.frontend import matching

            return matching.match(frame, node)
        case ast.With():
            return _unsafe(frame, node)
        case ast.Return():
            _return(frame, node)
            return False
        case ast.Break():
            frame.leave(frame.loops[-1].breaks, "break")
            return False
        case ast.Continue():
            frame.leave(frame.loops[-1].continues, "continue")
            return False
        case ast.Assert():
            _assert(frame, node)
        case ast.Raise() if frame.definition.name == "__post_init__":
            # It is inherited from a class that was written for the host, where this is how a field is validated.
            _raise(frame, node)
        case ast.FunctionDef():
            _define(frame, node)
        case ast.Pass():
            pass
        case _:
            raise frame.builder.error("oxide-unsupported", *syntax.unsupported(node))
    return True


def test(frame: Frame, node: ast.expr, then: Callable[[], bool], otherwise: Callable[[], bool]) -> bool:
    """Branch on a condition. Where a `:=` may be skipped, each operand gets a branch of its own, so that the arm which
    needs the name sees it assigned."""
    if not syntax.binds_conditionally(node):
        return frame.branch(expressions.condition(frame, node), then, otherwise)
    if isinstance(node, ast.UnaryOp):
        return test(frame, node.operand, otherwise, then)
    assert isinstance(node, ast.BoolOp)
    first, *others = node.values
    rest = others[0] if len(others) == 1 else ast.BoolOp(node.op, others)
    conjunction = isinstance(node.op, ast.And)

    def carry_on() -> bool:
        return test(frame, rest, then, otherwise)

    arms = (carry_on, otherwise) if conjunction else (then, carry_on)
    # An operand that branches by itself would double the code of all those after it.
    once = syntax.binds_conditionally(first) and syntax.binds_conditionally(rest)
    return _test_once(frame, first, arms, (once and conjunction, once and not conjunction))


def _if(frame: Frame, node: ast.If) -> bool:
    """`test` may translate an arm several times, which would double the code at each `elif` that does the same."""
    arms = (lambda: frame.execute(node.body), lambda: frame.execute(node.orelse))
    if not syntax.binds_conditionally(node.test):
        return frame.test(node.test, *arms)

    def does_the_same(body: list[ast.stmt]) -> bool:
        return any(isinstance(x, ast.If) and syntax.binds_conditionally(x.test) for x in syntax.in_scope(body))

    return _test_once(frame, node.test, arms, (does_the_same(node.body), does_the_same(node.orelse)))


def _test_once(frame: Frame, node: ast.expr, arms: Sequence[Callable[[], bool]], once: Sequence[bool]) -> bool:
    """`test`, in which an arm that is to be translated only `once` waits until the paths to it have met."""
    if not any(once):
        return frame.test(node, *arms)
    b, outer, moment = frame.builder, frame.variables, frame.builder.now()
    waiting: list[tuple[Callable[[], bool], list[merging.Edge]]] = []

    def deferred(arm: Callable[[], bool]) -> Callable[[], bool]:
        edges: list[merging.Edge] = []
        waiting.append((arm, edges))

        def wait() -> bool:
            frame.leave(edges)
            return False

        return wait

    done: list[merging.Edge] = []
    frame.variables = dict(outer)
    with b.into([]) as code:
        if frame.test(node, *(deferred(arm) if waits else arm for arm, waits in zip(arms, once, strict=True))):
            frame.leave(done)
    for arm, edges in waiting:
        earlier = code
        with b.into([]) as code:
            if frame.join(earlier, edges, moment, outer) and arm():
                frame.leave(done)
    return frame.join(code, done, moment, outer)


def _update(frame: Frame, node: ast.AugAssign) -> None:
    b = frame.builder
    location = locations.locate(frame, node.target)
    with b.at(frame.span(node.target)):
        if isinstance(location, locations.Element) and location.view.rank:
            message = f"`{syntax.SYMBOLS[type(node.op)]}=` changes one element, and this is a whole view"
            raise b.error("oxide-type", message, "give one index for each axis, in a `for` loop over the elements")
        old = locations.load(frame, location)
    since = len(b.changes)
    old, operand = expressions.followed_by(frame, old, node.value)
    location = locations.updated(frame, location, since)
    old, symbol = present(b, old), syntax.SYMBOLS[type(node.op)]
    if isinstance(old, Tuple) and old.is_list is not False and not syntax.owns_list(frame.definition.node, node):
        raise b.error("oxide-unsupported", f"`{symbol}=` would change a list in place", f"write `x = x {symbol} y`")
    method, since = operators.in_place(b, symbol, old), len(b.changes)
    if method is None:
        new = operators.binary(frame, symbol, old, operand)
    else:
        new, changed = calls.call(frame, method, [operand], {})
        operators.implemented(b, new)
        if any(before is not old for before, _ in changed):
            raise b.error("oxide-unsupported", f"`{symbol}=` cannot change its right operand", "call a method instead")
        for record in aliasing.changed_in(b, old, since):
            aliasing.require_one_name(frame, record)
    with b.at(frame.span(node.target)):
        locations.store(frame, location, new)


def _declare(frame: Frame, node: ast.AnnAssign) -> None:
    # Python never evaluates a local's annotation, so one that names nothing is no error.
    if isinstance(node.target, ast.Name) and isinstance(node.annotation, ast.Name | ast.Attribute):
        with contextlib.suppress(CompileError, AlreadyReported):
            if isinstance(annotation := frame.evaluate(node.annotation), Static):
                frame.declared[node.target.id] = annotation.object
    if node.value is not None:
        frame.assign(node.target, frame.evaluate(node.value))


def _return(frame: Frame, node: ast.Return) -> None:
    values = []
    frame.attempt(lambda: values.append(frame.evaluate(node.value) if node.value else NONE))
    frame.attempt(lambda: calls.leave(frame, values[0] if values else Broken(None)))


def _assert(frame: Frame, node: ast.Assert) -> None:
    condition, failed = expressions.condition(frame, node.test), f"assert {ast.unparse(node.test)} failed"
    if node.msg is None or isinstance(node.msg, ast.Constant):
        _check(frame, condition, failed if node.msg is None else f"{node.msg.value!s} ({failed})")
    else:
        _check(frame, condition, f"{ast.unparse(node.msg)} ({failed})", [node.msg], lambda x: f"{x!s} ({failed})")


def _raise(frame: Frame, node: ast.Raise) -> None:
    if not isinstance(node.exc, ast.Call) or node.exc.keywords:
        return _check(frame, ir.FALSE, ast.unparse(node))
    head = f"raise {ast.unparse(node.exc.func)}"
    _check(frame, ir.FALSE, ast.unparse(node), node.exc.args, lambda *given: f"{head}({', '.join(map(repr, given))})")


def _check(
    frame: Frame, condition: ir.Value, written: str, parts: Sequence[ast.expr] = (), say: Callable[..., str] = str
) -> None:
    if parts:
        from oxide.compiler.frontend import messages

        messages.check(frame, condition, parts, written, say)
    else:
        frame.builder.check(condition, "assertion", literally(written))
    if condition == ir.FALSE:
        frame.variables[merging.FAULTED] = NONE


def _unsafe(frame: Frame, node: ast.With) -> bool:
    b = frame.builder
    item = node.items[0]
    call = item.context_expr
    callee = frame.evaluate(call.func if isinstance(call, ast.Call) else call)
    if len(node.items) > 1 or item.optional_vars or not (isinstance(callee, Static) and callee.object is marks.unsafe):
        fix = "keep its body, and leave out the `with`"
        if isinstance(callee, Static) and callee.object is marks.unsafe:
            fix = 'write `with ox.unsafe("why this is right"):` by itself, with no `as`'
        raise b.error("oxide-unsupported", "the only `with` in a kernel is `with ox.unsafe(...):`", fix)
    reason = frame.evaluate(call.args[0]) if isinstance(call, ast.Call) and len(call.args) == 1 else NONE
    if not (isinstance(reason, Static) and isinstance(reason.object, str) and reason.object.strip()):
        raise b.error("oxide-type", "`unsafe` needs its reason", 'write `with ox.unsafe("why this is right"):`')
    outer, b.unsafe = b.unsafe, True
    try:
        return frame.execute(node.body)
    finally:
        b.unsafe = outer


def _define(frame: Frame, node: ast.FunctionDef) -> None:
    for decorator in node.decorator_list:
        mark = frame.evaluate(decorator)
        if not (isinstance(mark, Static) and mark.object is marks.device):
            raise frame.builder.error(
                "oxide-unsupported",
                "a kernel cannot run decorators",
                "remove it, and do its work in the function's own body",
            )
    locations.bind(frame, node.name, expressions.define(frame, node))
