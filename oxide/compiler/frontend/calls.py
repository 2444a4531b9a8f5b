"""Calls: device functions are inlined, classes construct or convert, and primitives go to their handlers."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeVar

from oxide.compiler.frontend import (
    advice,
    aliasing,
    attributes,
    comparison,
    estimates,
    flags,
    generics,
    merging,
    named_tuples,
    objects,
    records,
    registry,
    signatures,
    subclasses,
    syntax,
)
from oxide.compiler.frontend.builder import MAX_CALL_DEPTH, Builder, literally
from oxide.compiler.frontend.conformance import conform
from oxide.compiler.frontend.definitions import Definition, Unresolved
from oxide.compiler.frontend.frame import RESULT, Closure, Frame
from oxide.compiler.frontend.live import LiveDefinition
from oxide.compiler.frontend.promotion import as_held, convert, convert_numeric, present, whole
from oxide.compiler.frontend.values import (
    NONE,
    Broken,
    Iteration,
    Method,
    Number,
    Record,
    Static,
    Text,
    Tuple,
    Value,
    Witness,
    describe,
    integer,
    is_none,
    parts,
)
from oxide.compiler.ir import nodes as ir
from oxide.compiler.launch import MISSING
from oxide.compiler.types import Scalar, Struct
from oxide.errors import CompileError
from oxide.lang import marks, structs
from oxide.tuples import NamedTuple


class Outcome(NamedTuple):
    value: Value
    changed: Sequence[tuple[Value, Value]] = ()
    """Each struct argument whose fields the callee assigned, and what it became."""


def call(frame: Frame, function: Value, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Outcome:
    b = frame.builder
    function = present(b, function)
    if isinstance(function, Method):
        return call(frame, function.function, [function.receiver, *arguments], keywords)
    if method := attributes.special(b, function, "__call__"):
        return call(frame, method, arguments, keywords)
    if not isinstance(function, Static) or function.object is None:
        raise b.error("oxide-type", f"{describe(function)} cannot be called", advice.for_calling(function))
    callee = frame.type_argument(function.object)

    if isinstance(callee, Closure):
        given = [*arguments, *keywords.values(), *map(Static, keywords)]
        return estimates.call(b, callee, given, lambda: _inline(frame, callee, arguments, keywords))
    if isinstance(callee, Definition) or (isinstance(callee, FunctionType) and _is_device_code(callee)):
        return call(frame, objects.closure_of(b, callee), arguments, keywords)
    if signatures.witness_rank(callee):
        fix = "ask for this thread's own: ox.thread.index_1d(), index_2d(), index_3d() or grid_stride()"
        raise b.error("oxide-witness", "a witness cannot be constructed", fix)
    if isinstance(callee, Struct) or structs.fields_of(callee):
        return Outcome(_construct(frame, callee, arguments, keywords))
    if structs.is_named_tuple(structs.origin_of(callee)):
        return Outcome(_named_tuple(b, structs.origin_of(callee), arguments, keywords))
    kind = callee if isinstance(callee, Scalar) else signatures.element_of(callee)
    assert not isinstance(kind, Struct)
    if kind is not None and len(arguments) == 1 and not keywords:
        subclasses.require_plain_call(b, str(kind), arguments)
        if isinstance(callee, type) and issubclass(callee, enum.IntFlag):
            number = convert(b, whole(b, arguments[0], f"{callee.__name__}(...)"), Scalar.INT)
            return Outcome(subclasses.mark(flags.make(b, callee, number), callee))
        if isinstance(callee, enum.EnumType):
            _check_member(b, callee, whole(b, arguments[0], f"{callee.__name__}(...)"))
        result = cast(b, kind, arguments[0])
        return Outcome(subclasses.mark(result, callee) if isinstance(result, Number) else result)
    if entry := registry.find(callee):
        subclasses.require_plain_call(b, entry.name, [*arguments, *keywords.values()])
        try:
            return Outcome(entry.handler(frame, *arguments, **keywords))
        except TypeError:
            _explain_arguments(b, entry, arguments, keywords)
            raise
    raise _not_callable(b, callee, kind, arguments)


def _check_member(b: Builder, kind: enum.EnumType, number: Number) -> None:
    """`Kind(number)` faults unless the number is a member's."""
    members: list[enum.Enum] = list(kind.__members__.values())
    found: ir.Value = ir.FALSE
    for member in members:
        found = b.test("or", found, comparison.compare(b, "==", number, integer(int(member.value))).value)
    b.check(found, "value", f"{{0}} is not a valid {literally(kind.__name__)}", number.value)


def _is_device_code(function: FunctionType) -> bool:
    return marks.is_device_function(function) or function.__code__.co_name == "<lambda>"


def _explain_arguments(
    b: Builder, entry: registry.Primitive, given: Sequence[Value], named: Mapping[str, Value]
) -> None:
    signature = inspect.signature(entry.handler)
    try:
        signature.bind(None, *given, **named)
    except TypeError as error:
        parameters = [one for one in list(signature.parameters.values())[1:] if one.name not in ("self", "mask")]
        by_keyword = [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]
        positional = [
            "*" * (one.kind is one.VAR_POSITIONAL) + one.name for one in parameters if one.name not in by_keyword
        ]
        form = advice.call_form(entry.name, positional, by_keyword)
        fix = f"in a kernel it is {form}"
        if positional[:2] == ["buffer", "index"] and "scope" in positional:
            fix += f"; {advice.for_atomic(entry.name)}"
        if "mask" in signature.parameters:
            fix += ", for the whole warp; to name the lanes, add `mask=` and put the call under `ox.unsafe`"
        raise b.error("oxide-type", f"{entry.name}(): {error}", fix) from None


def _not_callable(b: Builder, callee: object, kind: Scalar | None, arguments: Sequence[Value]) -> CompileError:
    name = getattr(callee, "__name__", type(callee).__name__)
    if kind is not None:
        return b.error("oxide-type", f"{kind}() converts exactly one value", f"write {kind}(x)")
    if hasattr(callee, "forall"):
        return b.error(
            "oxide-unsupported", "a kernel cannot call a kernel", "move the shared code to an @ox.device function"
        )
    if isinstance(callee, FunctionType) and not advice.is_installed(callee):
        return b.error("oxide-unsupported", f"`{name}` is a host function", "mark it @ox.device")
    if isinstance(callee, enum.EnumType):
        fix = "use the number itself, or make the class an enum.IntEnum"
        return b.error("oxide-unsupported", f"a kernel cannot make a {name} from a number", fix)
    if isinstance(callee, type) and not advice.is_installed(callee):
        return b.error("oxide-unsupported", f"`{name}` is not a struct", "mark it @ox.struct")
    if isinstance(callee, functools.partial) or signatures.struct_of(type(getattr(callee, "__self__", callee))):
        fix = "call it from a lambda, as in `lambda x: f(x, gain)` or `lambda x: shape.distance(x)`"
        return b.error("oxide-unsupported", f"`{name}` is not a plain function", fix)
    return b.error("oxide-unsupported", f"`{name}` cannot run in a kernel", advice.for_call(callee, name, arguments))


def cast(b: Builder, kind: Scalar, value: Value) -> Value:
    """`kind(value)`."""
    if isinstance(value, Static) and isinstance(value.object, str) and kind.is_float:
        text = value.object
        try:
            value = objects.constant(float(text), Scalar.FLOAT)
        except ValueError:
            raise b.error("oxide-type", f"{text!r} is not a number", "write the number itself") from None
    if kind.is_bool:
        return Number(comparison.truth(b, value), kind)
    number = as_held(b, value, f"{kind}(...)")
    if kind is Scalar.INT and number.type is kind and isinstance(number, Number):
        return number._replace(flag=None, overriders=frozenset())
    return convert_numeric(b, number, kind)


def _named_tuple(b: Builder, cls: Any, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    named_tuples.require_plain(b, cls)

    def default(name: str) -> Value | None:
        return objects.from_python(b, cls._field_defaults[name], name) if name in cls._field_defaults else None

    parameters = ast.arguments([], [ast.arg(name) for name in cls._fields], None, [], [], None, [])
    given = _bind(b, cls.__name__, parameters, arguments, keywords, default)
    return Tuple(tuple([given[name] for name in cls._fields]), cls=cls)


def _construct(frame: Frame, callee: object, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    """`callee` is a struct's type or its class. A generic class takes its types from the arguments."""
    b = frame.builder
    known = callee if isinstance(callee, Struct) else generics.type_of(callee)
    cls = structs.origin_of(callee)
    open_types = (Scalar.INT,) * len(structs.parameters_of(cls))
    struct = known if isinstance(known, Struct) else generics.instance(cls, open_types)._replace(name=cls.__name__)
    records.require_plain(b, struct)
    declared = {field.name: field for field in records.options(b, struct)}

    def default(name: str) -> Value | None:
        field = declared[name]
        if field.default_factory is not dataclasses.MISSING:
            return frame.call(Static(field.default_factory))
        return None if field.default is dataclasses.MISSING else objects.from_python(b, field.default, name)

    parameters = ast.arguments([], [], None, [], [], None, [])
    for name, field in declared.items():
        if field.init:
            (parameters.kwonlyargs if field.kw_only else parameters.args).append(ast.arg(name))
    given = _bind(b, struct.name, parameters, arguments, keywords, default)
    for name in (name for name in declared if name not in given):
        if (value := default(name)) is None:
            raise b.error("oxide-type", f"{struct}() leaves `{name}` unset", "give that field a default")
        given[name] = value
    fields = [given[name] for name in declared]
    record = records.make(frame, struct if struct is known else records.inferred(b, cls, fields), fields)
    if records.has_post_init(struct) and (hook := attributes.special(b, record, "__post_init__")):
        return next((new for _, new in call(frame, hook, [], {}).changed), record)
    return record


def _bind(
    b: Builder,
    name: str,
    parameters: ast.arguments,
    arguments: Sequence[Value],
    keywords: Mapping[str, Value],
    default: Callable[[str], Value | None],
) -> dict[str, Value]:
    """Match arguments to parameters, as Python does."""
    positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    named = [parameter.arg for parameter in (*parameters.args, *parameters.kwonlyargs)]
    every = list(dict.fromkeys(positional + named))

    def refuse(problem: str) -> CompileError:
        form = advice.call_form(name, positional, every[len(positional) :])
        return b.error("oxide-type", f"{name}() {problem}", f"call it as {form}")

    if parameters.kwarg:
        raise b.error("oxide-unsupported", f"{name}() takes **{parameters.kwarg.arg}", "name each parameter")
    bound = dict(zip(positional, arguments, strict=False))
    if parameters.vararg:
        bound[parameters.vararg.arg] = Tuple(tuple(arguments[len(positional) :]))
    elif len(arguments) > len(positional):
        raise refuse(f"takes {len(positional)} positional arguments, but was given {len(arguments)}")
    for keyword, value in keywords.items():
        if keyword in bound or keyword not in named:
            raise refuse(f"was given `{keyword}` twice" if keyword in bound else f"has no parameter `{keyword}`")
        bound[keyword] = value
    for parameter in every:
        if parameter not in bound:
            if (fallback := default(parameter)) is None:
                raise refuse(f"needs a value for `{parameter}`")
            bound[parameter] = fallback
    return bound


def _inline(caller: Frame, closure: Closure, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Outcome:
    b, definition = caller.builder, closure.definition
    _refuse_recursion(caller, definition, [*arguments, *keywords.values()])

    def default(name: str) -> Value | None:
        if f"<default {name}>" in closure.given:
            return aliasing.updated(caller, closure.given[f"<default {name}>"], 0)
        try:
            thing = definition.default(name)
        except Unresolved as error:
            raise b.error("oxide-type", str(error), error.fix) from None
        b.guards += definition.guards_of_default(name)
        return None if thing is MISSING else objects.from_python(b, thing, name)

    given = _bind(b, definition.name, definition.node.args, arguments, keywords, default)
    frame = type(caller)(b, closure, caller)
    spare = definition.node.args.vararg
    for name, value in given.items():
        annotation = MISSING if spare and name == spare.arg else signatures.annotation_at(definition, name, b.span)
        frame.variables[name] = conform(frame, value, annotation, f"parameter `{name}` of {definition.name}()")
    after = run(frame)
    changed = []
    for name, value in given.items():
        if aliasing.changed_in(b, value, frame.since):
            if name not in frame.borrowed:
                message = f"{definition.name}() both changes its parameter `{name}` in place and assigns it"
                raise b.error("oxide-unsupported", message, "give the new value another name")
            changed.append((value, frame.usable(after[name], name)))
    return Outcome(frame.usable(after[RESULT], f"the result of {definition.name}()"), changed)


def _refuse_recursion(caller: Frame, definition: Definition, arguments: Sequence[Value]) -> None:
    """A function may be entered again only with a function argument, as `twice(lambda x: twice(f, x), y)` does.

    Two closures that one factory made are two functions.
    """
    active, frame = [], caller
    while True:
        active.append(_identity(frame.definition))
        if frame.caller is None:
            break
        frame = frame.caller
    higher_order = any(isinstance(value, Static) and callable(value.object) for value in arguments)
    if active.count(_identity(definition)) > (4 if higher_order else 0):
        message = f"{definition.name}() calls itself, and device functions are inlined"
        raise caller.builder.error(
            "oxide-unsupported", message, "use a loop, with a LocalArray as its stack if need be"
        )
    if len(active) > MAX_CALL_DEPTH:
        raise caller.builder.too_large(f"calls are nested more than {MAX_CALL_DEPTH} deep", "flatten some of them")


def _identity(definition: Definition) -> object:
    return definition.function if isinstance(definition, LiveDefinition) else definition.node


def run(frame: Frame) -> merging.Variables:
    """Translate the body of a frame whose parameters are bound. Gives its result and its borrowed structs."""
    b, node = frame.builder, frame.definition.node
    body = syntax.body_of(node)
    rebound = syntax.locals_of(node)
    frame.locals = frozenset(frame.variables) | rebound
    frame.borrowed = [
        name
        for name, value in frame.variables.items()
        if frame.caller and name not in rebound and any(isinstance(part, Record) for part in parts(value))
    ]
    outer, moment = dict(frame.variables), b.now()
    with b.into([]) as code:
        reaches_end = frame.execute(body)
        if reaches_end and merging.FAULTED in frame.variables and frame.returns:
            frame.variables = {name: frame.variables[name] for name in (*frame.borrowed, merging.FAULTED)}
            frame.leave(frame.returns)
        elif reaches_end:
            with b.at(frame.span(node)._replace(end_line=0)):
                frame.attempt(lambda: leave(frame, NONE, implicit=True))
    after = merging.close(b, code, frame.returns, moment, outer)
    if after is None:
        if frame.caller is None:
            return {}
        fix = "give its loop a way out, or move the loop into the kernel"
        raise b.error("oxide-unsupported", f"{frame.definition.name}() never returns", fix)
    return after


def leave(frame: Frame, value: Value, implicit: bool = False) -> None:
    """`return value`."""
    b, name = frame.builder, frame.definition.name
    result: Value = Broken(None)
    try:
        for part in parts(frame.usable(value, "the result")):
            if isinstance(part, Text | Iteration):
                raise b.error("oxide-unsupported", f"{describe(part)} cannot be returned", "return the numbers in it")
            if isinstance(part, Witness):
                fix = "return its plain value, such as idx.get(), or pass the witness in as an argument"
                raise b.error("oxide-witness", "a witness cannot be returned", fix)
            if isinstance(part, Static) and isinstance(part.object, Closure) and part.object.outer is frame:
                raise b.error("oxide-unsupported", "a function cannot outlive the one that defines it", "call it here")
        if frame.is_kernel and not is_none(value):
            raise b.error("oxide-type", "a kernel cannot return a value", "write results to a DisjointSlice")
        annotation = signatures.annotation_at(frame.definition, "return", b.span)
        kind, optional = signatures.without_none(annotation)
        if (
            implicit
            and not optional
            and (signatures.value_type(kind) or isinstance(kind, TypeVar) or signatures.is_group(kind))
        ):
            raise b.error("oxide-type", f"{name}() can reach its end without returning a value", "add a last `return`")
        result = conform(frame, value, annotation, f"the result of {name}()")
        if frame.builder.stepping:
            from oxide.compiler.frontend import stops

            stops.at_return(frame, result)
    finally:
        # Even a refused `return` ends its path, so that what follows is not blamed for it.
        frame.variables = {name: frame.variables[name] for name in frame.borrowed} | {RESULT: result}
        frame.leave(frame.returns, "" if implicit else "return")
