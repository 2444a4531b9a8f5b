"""The front end's entry: one specialisation of a kernel, as IR."""

from __future__ import annotations

import ast
import collections
from collections.abc import Mapping, Sequence

from oxide.compiler.frontend import (
    closures,
    comparison,
    elements,
    expressions,
    generics,
    grids,
    merging,
    named_tuples,
    objects,
    records,
    signatures,
    syntax,
    unrolling,
)
from oxide.compiler.frontend.builder import Builder, LimitExceeded, collector_paused, literally
from oxide.compiler.frontend.conformance import conform
from oxide.compiler.frontend.definitions import Definition
from oxide.compiler.frontend.entry import Declaration, Entry
from oxide.compiler.frontend.frame import Closure, Frame
from oxide.compiler.frontend.host_code import for_host
from oxide.compiler.frontend.registry import Primitive
from oxide.compiler.frontend.translator import Translator
from oxide.compiler.frontend.values import NONE, Number, Static, Tuple, Value, View, Witness
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import freeze
from oxide.compiler.ir.schema import family, signature
from oxide.compiler.launch import Guard
from oxide.compiler.types import (
    ArgumentType,
    ArrayType,
    Constant,
    Element,
    FunctionType,
    MapType,
    Resident,
    Scalar,
    TupleType,
    Unknown,
    WitnessType,
    leaves,
)
from oxide.errors import Diagnostic, Span
from oxide.lang import structs
from oxide.tuples import NamedTuple


class Translation(NamedTuple):
    kernel: ir.Function | None
    """`None` if there are errors."""
    errors: tuple[Diagnostic, ...]
    guards: tuple[Guard, ...]
    message_parts: Mapping[Span, frozenset[Span]]


@collector_paused()
def translate(
    declaration: Declaration, arguments: Sequence[ArgumentType], stepping: bool = False, estimate: bool = True
) -> Translation:
    """There is one argument for each `Parameter`. `estimate` refuses a far too large kernel sooner.

    With `stepping`, a debugger may stop at each line.
    """
    definition, options, requires, entry, unevaluated = declaration
    span = definition.span(definition.node)._replace(end_line=0)
    b = grids.GridBuilder(span, options, entry)
    b.costs, b.unevaluated = {} if estimate else None, unevaluated
    frame = Translator(b, Closure(definition, None, {}), None)
    preamble: list[ir.Statement] = []
    try:
        frame.attempt(lambda: _bind_parameters(frame, arguments, entry))
        if not b.errors:
            if requires is not None:
                frame.attempt(lambda: preamble.extend(_preamble(frame, requires)))
            if options.grid is not None:
                frame.attempt(lambda: preamble.extend(_declared_grid(frame, b, options.grid)))
            b.stepping = stepping
            frame.attempt(lambda: preamble.extend(entry.run(frame)))
        if b.has_gaps:
            return translate(declaration, arguments, stepping, estimate=False)
    except LimitExceeded as error:
        b.errors = [*(() if b.has_gaps else b.errors), error.diagnostic]
    except RecursionError:
        b.errors.append(Diagnostic("oxide-unsupported", "this kernel is nested too deeply", span, "use variables"))

    guards = tuple({(id(guard.holder), guard.name): guard for guard in b.guards}.values())
    if b.errors:
        return Translation(None, tuple(dict.fromkeys(b.errors)), guards, b.message_parts)
    body = freeze(b.code)
    if b.work > unrolling.MAX_STORES and (excess := unrolling.too_many_stores(body)):
        return Translation(None, (excess,), guards, b.message_parts)
    parts = (tuple(b.inputs), tuple(b.arrays), tuple(preamble), unrolling.bounded(body) if b.unrolls else body)
    shape = (options.block, b.witness_rank, options.min_blocks, options.cluster)
    kernel = ir.Function(definition.name, *parts, span, *shape, frozenset(b.class_attributes))
    return Translation(kernel, (), guards, b.message_parts)


def _bind_parameters(frame: Frame, arguments: Sequence[ArgumentType], entry: Entry) -> None:
    entry.begin(frame)
    b, parameters = frame.builder, frame.definition.node.args
    nodes = (*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs)[entry.hidden :]
    remaining = collections.deque(enumerate(arguments))
    for node in nodes:
        with b.at(frame.span(node)):
            annotation = signatures.annotation_at(frame.definition, node.arg, b.span)
            frame.variables[node.arg] = _parameter_value(frame, node.arg, annotation, remaining)
    assert not remaining


def _parameter_value(
    frame: Frame, name: str, annotation: object, remaining: collections.deque[tuple[int, ArgumentType]]
) -> Value:
    """A parameter, from the next argument. A group takes one for each of its members."""
    inner, _ = signatures.without_none(annotation)
    if not signatures.is_group(inner):
        position, argument = remaining.popleft()
        value = _argument_value(frame.builder, position, name, argument)
        return elements.with_flags(conform(frame, value, annotation, f"parameter `{name}`"), annotation)
    group = signatures.group_of(name, annotation, frame.definition, frame.builder.span)
    if remaining[0][1] == group.absent:
        for _ in range(group.size):
            remaining.popleft()
        return NONE
    members = signatures.members_of(inner, frame.definition)
    values = [_parameter_value(frame, group.path(key), kind, remaining) for key, kind in members.items()]
    if group.cls is tuple:
        return Tuple(tuple(values))
    if structs.is_named_tuple(group.cls):
        named_tuples.require_plain(frame.builder, group.cls)
        return Tuple(tuple(values), cls=group.cls)
    written = structs.arguments_of(inner).items()
    known = {
        name: kind for name, one in written if generics.is_element(kind := generics.type_of(one, frame.type_variables))
    }
    return records.make(frame, records.inferred(frame.builder, group.cls, values, known), values)


def _resident(b: Builder, position: int, name: str, argument: Resident) -> Value:
    """A number that every thread reads from memory. The launcher refuses a launch that also writes it."""
    array = ir.Array(name, "global", "read", argument.element, (ir.ONE,), (ir.ONE,), b.span, position)
    b.arrays.append(array)
    loaded = []
    for offset, kind in elements.layout(argument.element):
        loaded.append(b.variable(kind, name))
        b.emit(ir.Load(loaded[-1], ir.Place(array, (ir.ZERO,), offset, ir.TRUE), b.span))
    value, wanted = elements.assemble(argument.element, iter(loaded)), argument.type
    if isinstance(value, Number) and isinstance(wanted, Scalar) and value.type.is_integer and wanted.is_integer:
        inside: ir.Value = ir.TRUE
        for symbol, end in ((">=", wanted.low), ("<=", wanted.high)):
            if value.type.low < end < value.type.high:
                inside = b.test(
                    "and",
                    inside,
                    comparison.compare(b, symbol, value, Number(ir.Const(end, value.type), value.type)).value,
                )
        detail = value.value if value.type is Scalar.U64 else b.cast(value.value, Scalar.I64)
        b.check(inside, "value", f"`{literally(name)}` is {{0}}, which does not fit {wanted}", detail)
    return elements.coerce(b, value, wanted, f"`{name}`")


def _argument_value(b: Builder, position: int, name: str, argument: ArgumentType) -> Value:
    if isinstance(argument, ArrayType | MapType):
        shape, strides = (
            tuple(
                b.input(Scalar.I64, ir.Source(kind, position, axis), f"{name}.{kind}{axis}")
                for axis in range(argument.rank)
            )
            for kind in ("shape", "stride")
        )
        access, claim = (argument.access, argument.claim) if isinstance(argument, ArrayType) else ("mutable", None)
        if claim and not (isinstance(argument.element, Scalar) and argument.element.is_integer):
            raise b.error("oxide-type", f"`{name}` cannot hold {argument.element}", "let its TypeVar admit integers")
        element = argument.element
        b.arrays.append(ir.Array(name, "global", access, element, shape, strides, b.span, position, claim=claim))
        if isinstance(argument, ArrayType):
            return View((b.arrays[-1],))
        from oxide.compiler.frontend import tensor_maps

        return tensor_maps.argument(b, b.arrays[-1], argument)
    if isinstance(argument, Resident):
        return _resident(b, position, name, argument)
    if isinstance(argument, Constant):
        return objects.from_python(b, argument.value, name)
    if isinstance(argument, WitnessType):
        return Witness(tuple(b.unknown(Scalar.I64, name) for _ in range(argument.rank)), object())
    if isinstance(argument, Unknown):
        if argument.callable:
            return Static(unknown_function(name, argument.type))
        assert isinstance(argument.type, Scalar)
        b.entry.has_open_const = True
        return Number(b.unknown(argument.type, name), argument.type, constant=True)

    scalars = iter([b.input(kind, ir.Source("scalar", position, k), name) for k, kind in enumerate(leaves(argument))])
    if isinstance(argument, FunctionType):
        captured = {variable: elements.assemble(kind, scalars) for variable, kind in argument.captured}
        function = closures.resolve(b, argument)
        return Static(Closure(function, None, captured) if isinstance(function, Definition) else function)
    return elements.assemble(argument, scalars)


def unknown_function(name: str, result: Element | TupleType | None) -> Primitive:
    """A function of which a static resolver knows only the type of its result."""
    return Primitive(name, lambda frame, *given, **named: _unknown_result(frame.builder, name, result, given))


def _unknown_result(b: Builder, name: str, kind: Element | TupleType | None, given: Sequence[Value]) -> Value:
    """A call of a function that only a launch will supply: some function of its arguments."""
    if kind is None:
        return NONE
    operands = tuple(merging.leaves(Tuple(tuple(given))))
    row = _unknown_call(name, signature([operand.type for operand in operands], leaves(kind)))
    return elements.assemble(kind, iter(b.call(row, *operands)))


@family
def _unknown_call(name: str, types: str) -> ir.Intrinsic:
    """It is only ever proved, so it has no code."""
    return ir.Intrinsic(f"argument {name}", types, "", "pure")


def _option_frame(kernel: Frame, option: str, function: Definition) -> Frame:
    """For an option's function, which takes the kernel's parameters by name."""
    b = kernel.builder
    frame = Translator(b, Closure(function, None, {}), None)
    frame.is_kernel = False
    parameters = function.node.args
    for parameter in (*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs):
        if parameter.arg not in kernel.variables:
            with b.at(frame.span(parameter)):
                fix = f"its parameters are the kernel's, by name: {', '.join(kernel.variables)}"
                raise b.error("oxide-type", f"`{option}` takes `{parameter.arg}`, which the kernel does not", fix)
        frame.variables[parameter.arg] = kernel.variables[parameter.arg]
    return frame


def _result_of(frame: Frame, function: Definition) -> ast.expr | None:
    """If an option's function is only assignments and a `return`, run those and give what it returns."""
    *setup, last = syntax.body_of(function.node)
    frame.locals = frozenset(frame.variables) | syntax.assigned_names([*setup, last])
    if isinstance(last, ast.Return) and last.value and all(isinstance(s, ast.Assign | ast.Expr) for s in setup):
        frame.execute(setup)
        return last.value
    return None


def _declared_grid(kernel: Frame, b: grids.GridBuilder, option: object) -> ir.Body:
    """Translate `grid`, and require the launch to have it."""
    if isinstance(option, tuple):
        with b.into([]) as code:
            grids.require(b, grids.constant(b, option))
        return freeze(code)
    frame = _option_frame(kernel, "grid", formula := grids.formula_of(b, option))
    fma, b.fma = b.fma, False
    with b.at(frame.span(syntax.body_of(formula.node)[-1])):
        with b.into([]) as computing:
            node = _result_of(frame, formula)
            grid = frame.evaluate(node) if node else kernel.call(Static(frame.closure), **frame.variables)
        with b.into([]) as requiring:
            grids.require(b, grid)
    b.fma = fma
    return grids.on_the_host(b, freeze(computing)) + freeze(requiring)


def _preamble(kernel: Frame, requires: Definition) -> ir.Body:
    """Translate `requires`, with one `Require` for each operand of its outermost `and`."""
    b, frame = kernel.builder, _option_frame(kernel, "requires", requires)
    fma, b.fma = b.fma, False
    with b.at(frame.span(syntax.body_of(requires.node)[-1])), b.into([]) as code:
        if node := _result_of(frame, requires):
            _require(frame, node)
        else:
            result = kernel.call(Static(frame.closure), **frame.variables)
            b.emit(ir.Require(comparison.truth(b, result), (), b.span))
    b.fma = fma
    return for_host(b, freeze(code))


def _require(frame: Frame, node: ast.expr) -> None:
    b = frame.builder
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        for operand in node.values:
            _require(frame, operand)
            if isinstance(b.code[-1], ir.Require) and b.code[-1].condition == ir.FALSE:
                break
        return
    sides = []
    for side in (node.left, *node.comparators) if isinstance(node, ast.Compare) else ():
        value = frame.evaluate(side)
        for position, item in enumerate(value.items if isinstance(value, Tuple) else (value,)):
            if isinstance(item, Number) and not item.constant:
                sides.append((ast.unparse(side) + f"[{position}]" * isinstance(value, Tuple), item.value))
    b.emit(ir.Require(expressions.condition(frame, node), tuple(sides), frame.span(node)))
