"""Expressions, evaluated in Python's order."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from oxide.compiler.frontend import (
    advice,
    aliasing,
    arrays,
    attributes,
    calls,
    locations,
    objects,
    operators,
    sequences,
    syntax,
    type_arguments,
    views,
)
from oxide.compiler.frontend.builder import MAX_STATEMENTS, Builder
from oxide.compiler.frontend.comparison import truth
from oxide.compiler.frontend.definitions import Unresolved
from oxide.compiler.frontend.frame import Closure, Frame
from oxide.compiler.frontend.merging import leaves
from oxide.compiler.frontend.promotion import known_integer, present
from oxide.compiler.frontend.values import (
    NONE,
    Formatted,
    Maybe,
    Method,
    Number,
    Static,
    Text,
    Tuple,
    Value,
    View,
    Witness,
    boolean,
    describe,
    integer,
    parts,
    settled,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.launch import MISSING
from oxide.lang import structs


def evaluate(frame: Frame, node: ast.expr) -> Value:
    b = frame.builder
    match node:
        case ast.Name():
            return _name(frame, node.id)
        case ast.Constant():
            return objects.from_python(b, node.value, "")
        case ast.Attribute():
            return attributes.read(frame, frame.evaluate(node.value), node.attr)
        case ast.Subscript():
            return _subscript(frame, node)
        case ast.BinOp():
            return _binary(frame, node)
        case ast.Call():
            return _call(frame, node)
        case ast.Compare():
            return _chain(frame, frame.evaluate(node.left), list(zip(node.ops, node.comparators, strict=True)))
        case ast.Tuple():
            return _tuple(frame, node)
        case ast.UnaryOp(ast.Not()):
            return boolean(condition(frame, node))
        case ast.UnaryOp(ast.USub(), ast.Constant(int() as number)):
            return integer(-number)._replace(constant=True, literal=True)
        case ast.Slice():
            return views.bounds(b, *(frame.evaluate(x) if x else NONE for x in (node.lower, node.upper, node.step)))
        case ast.UnaryOp():
            return operators.unary(frame, syntax.SYMBOLS[type(node.op)], frame.evaluate(node.operand))
        case ast.BoolOp():
            return _logical(frame, isinstance(node.op, ast.And), node.values)
        case ast.IfExp():
            return _conditional(frame, node)
        case ast.NamedExpr():
            frame.assign(node.target, frame.evaluate(node.value))
            return frame.variables[node.target.id]
        case ast.Lambda():
            return define(frame, node)
        case ast.JoinedStr():
            return Text(tuple([_piece(frame, piece) for piece in node.values]))
        case _:
            raise b.error("oxide-unsupported", *syntax.unsupported(node))


def _name(frame: Frame, name: str) -> Value:
    b = frame.builder
    scope: Frame | None = frame
    while scope is not None:
        if name in scope.locals:
            return aliasing.captured(frame, scope, name)
        if name in scope.closure.given:
            return scope.closure.given[name]
        scope = scope.closure.outer
    try:
        thing = frame.definition.lookup(name, b.guards)
    except Unresolved as error:
        raise b.error("oxide-type", str(error), error.fix) from None
    if thing is MISSING:
        fix = advice.for_undefined(name, b.span, frame.locals)
        raise b.error("oxide-type", f"name `{name}` is not defined", fix)
    return objects.from_python(b, thing, name)


def _tuple(frame: Frame, node: ast.Tuple) -> Value:
    made = Tuple(tuple([value for value, _ in _in_order(frame, node.elts)]))
    if sum(1 for _ in parts(made)) > MAX_STATEMENTS:
        raise frame.builder.too_large(f"a tuple holds more than {MAX_STATEMENTS:,} values", "use an array")
    return made


def _in_order(frame: Frame, nodes: Sequence[ast.expr]) -> list[tuple[Value, ast.expr]]:
    """Operands, as they are once all have been evaluated, and the node of each."""
    found: list[tuple[Value, ast.expr, int]] = []
    for node in nodes:
        starred = isinstance(node, ast.Starred)
        value = frame.evaluate(node.value if isinstance(node, ast.Starred) else node)
        items = locations.unpack(frame, value) if starred else (value,)
        found += [(item, node, len(frame.builder.changes)) for item in items]
    return [(aliasing.updated(frame, value, since), node) for value, node, since in found]


def followed_by(frame: Frame, first: Value, node: ast.expr) -> tuple[Value, Value]:
    """Two operands, of which the first has already been evaluated."""
    since = len(frame.builder.changes)
    second = frame.evaluate(node)
    return aliasing.updated(frame, first, since), second


def _binary(frame: Frame, node: ast.BinOp) -> Value:
    # A long sum is a deep tree, so its left spine is walked without recursion.
    spine = [node]
    while isinstance(spine[-1].left, ast.BinOp):
        spine.append(spine[-1].left)
    value = frame.evaluate(spine[-1].left)
    for step in reversed(spine):
        value, right = followed_by(frame, value, step.right)
        with frame.builder.at(frame.span(step)):
            value = operators.binary(frame, syntax.SYMBOLS[type(step.op)], value, right)
    return value


def _subscript(frame: Frame, node: ast.Subscript) -> Value:
    b = frame.builder
    base = present(b, frame.evaluate(node.value))
    if isinstance(base, View):
        return arrays.subscript(frame, base, frame.evaluate(node.slice))
    if isinstance(base, Tuple):
        if not isinstance(node.slice, ast.Slice):
            items, index = followed_by(frame, base, node.slice)
            assert isinstance(items, Tuple)
            return sequences.item_of(frame, items, index)
        ends = (node.slice.lower, node.slice.upper, node.slice.step)
        start, stop, step = (known_integer(b, frame.evaluate(end), "a tuple's slice") if end else None for end in ends)
        if step == 0:
            raise b.error("oxide-type", "a slice's step cannot be zero", "leave it out")
        return Tuple(base.items[start:stop:step], base.is_list)
    if method := attributes.special(b, base, "__getitem__"):
        return frame.call(*followed_by(frame, method, node.slice))
    if isinstance(base, Static) and structs.fields_of(base.object) and structs.parameters_of(base.object):
        return Static(type_arguments.specialized(frame, base.object, frame.evaluate(node.slice)))
    if isinstance(base, Static) and isinstance(base.object, type) and hasattr(base.object, "__class_getitem__"):
        return base
    if isinstance(base, Static) and base.object is not None:
        fix = "pass arrays to the kernel as arguments; a constant table is a tuple or a NumPy array"
        raise b.error("oxide-unsupported", f"a kernel cannot index {describe(base)}", fix)
    fix = "index an array or a tuple"
    if isinstance(base, Witness):
        names = ", ".join(["plane", "row", "col"][-len(base.coordinates) :])
        fix = f"unpack it: {names} = idx" if len(base.coordinates) > 1 else "use it as it is, since it is one number"
    raise b.error("oxide-type", f"{describe(base)} cannot be indexed", fix)


def _call(frame: Frame, node: ast.Call) -> Value:
    b = frame.builder
    names = [keyword.arg for keyword in node.keywords if keyword.arg is not None]
    if len(names) < len(node.keywords):
        raise b.error("oxide-unsupported", "a kernel cannot use `**` in a call", "name each argument")
    sources = _in_order(frame, [node.func, *node.args, *(keyword.value for keyword in node.keywords)])
    function, *given = (value for value, _ in sources)
    count = len(given) - len(names)
    if isinstance(function, Method) and isinstance(node.func, ast.Attribute):
        sources[0] = function.receiver, node.func.value

    since = len(b.changes)
    outcome = calls.call(frame, function, given[:count], dict(zip(names, given[count:], strict=True)))
    for old, new in outcome.changed:
        source = next((source for value, source in sources if value is old), None)
        if isinstance(source, ast.Call):
            locations.mutate(frame, None, old, new, since)
        elif source is not None and syntax.is_plain_target(source):
            locations.mutate(frame, locations.locate(frame, source), old, new, since)
        else:
            message = "this call changes a struct that it is given, but not one that has a plain name"
            raise b.error("oxide-unsupported", message, "put the struct in a variable first")
    return outcome.value


def _short_circuit(frame: Frame, conjunction: bool, first: ir.Value, rest: Callable[[], ir.Value]) -> ir.Value:
    """`first and rest()` or `first or rest()`, as a plain `and` or `or` from which the analyses can learn."""
    b = frame.builder
    decided = boolean(not conjunction)
    arms = (lambda: boolean(rest()), lambda: decided)
    second = truth(b, frame.choose(first, *(arms if conjunction else arms[::-1])))
    return _as_logic(b, conjunction, first, second)


def _as_logic(b: Builder, conjunction: bool, first: ir.Value, result: ir.Value) -> ir.Value:
    """The boolean `result` of a short circuit. If it was just selected by `first`, that selection is left out."""
    match b.code[-1] if b.code else None:
        case ir.Let(made, "select", (selector, then, otherwise)) if made is result and selector is first:
            result = then if conjunction else otherwise
    return b.test("and" if conjunction else "or", first, result)


def condition(frame: Frame, node: ast.expr) -> ir.Value:
    """An expression of which only the truth matters, so the operands of `and` and `or` need no common type."""
    b = frame.builder
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return b.test("not", condition(frame, node.operand))
    if not isinstance(node, ast.BoolOp):
        value = frame.evaluate(node)
        with b.at(frame.span(node)):
            return truth(b, value)
    result = condition(frame, node.values[0])
    for operand in node.values[1:]:
        result = _short_circuit(frame, isinstance(node.op, ast.And), result, lambda: condition(frame, operand))  # noqa: B023
    return result


def _select_logically(frame: Frame, conjunction: bool, first: Value, rest: Callable[[], Value]) -> Value:
    """`first and rest()` or `first or rest()`, whose value is one of its operands."""
    b = frame.builder
    test = truth(b, first)
    kept = first.value if isinstance(first, Maybe) and not conjunction else first
    arms = (rest, lambda: kept)
    result = frame.choose(test, *(arms if conjunction else arms[::-1]))
    if isinstance(result, Number) and result.type.is_bool:
        return result._replace(value=_as_logic(b, conjunction, test, result.value))
    return result


def _logical(frame: Frame, conjunction: bool, operands: Sequence[ast.expr]) -> Value:
    result = frame.evaluate(operands[0])
    for operand in operands[1:]:
        result = _select_logically(frame, conjunction, result, lambda: frame.evaluate(operand))  # noqa: B023
    return result


def _chain(frame: Frame, left: Value, links: Sequence[tuple[ast.cmpop, ast.expr]]) -> Value:
    """`a < b < c`, in which `b` is evaluated once, and `c` only if `a < b`."""
    op, operand = links[0]
    left, right = followed_by(frame, left, operand)
    result = operators.compare(frame, syntax.SYMBOLS[type(op)], left, right)
    return _select_logically(frame, True, result, lambda: _chain(frame, right, links[1:])) if links[1:] else result


def _conditional(frame: Frame, node: ast.IfExp) -> Value:
    test = condition(frame, node.test)
    values: list[Value] = []

    def arm(operand: ast.expr) -> Value:
        values.append(frame.evaluate(operand))
        if len(values) == 2 and all(isinstance(value, Witness) for value in values):
            fix = "use each witness directly, in its own branch of an `if`"
            raise frame.builder.error("oxide-witness", "a witness cannot be chosen by a condition", fix)
        return values[-1]

    return frame.choose(test, lambda: arm(node.body), lambda: arm(node.orelse))


def define(frame: Frame, node: ast.FunctionDef | ast.Lambda) -> Value:
    """A function defined in device code. As in Python, it reads the frame's variables when it is called."""
    parameters = node.args
    positional = [*parameters.posonlyargs, *parameters.args]
    pairs = [*zip(positional[len(positional) - len(parameters.defaults) :], parameters.defaults, strict=True)]
    pairs += [(name, value) for name, value in zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True) if value]
    given = {f"<default {name.arg}>": settled(frame.evaluate(value)) for name, value in pairs}
    needs = tuple(leaves(Tuple(tuple(given.values()))))
    needs += tuple(leaf for value in given.values() if isinstance(value, Static) for leaf in value.needs)
    return Static(Closure(syntax.NestedDefinition(node, frame.definition), frame, given), needs)


def _piece(frame: Frame, node: ast.expr) -> str | Formatted:
    if not isinstance(node, ast.FormattedValue):
        return str(ast.literal_eval(node))
    specification = ""
    for piece in node.format_spec.values if isinstance(node.format_spec, ast.JoinedStr) else ():
        if isinstance(piece, ast.FormattedValue):
            specification += str(known_integer(frame.builder, frame.evaluate(piece.value), "a format's width"))
        else:
            specification += str(ast.literal_eval(piece))
    from oxide.compiler.frontend import array_printing

    value = array_printing.written(frame, frame.evaluate(node.value))
    return Formatted(value, chr(node.conversion) if node.conversion > 0 else "", specification)
