"""Annotations and classes to the compiler's types."""

from __future__ import annotations

import ast
import collections.abc
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from oxide.compiler.frontend import generics
from oxide.compiler.frontend.definitions import Definition, Unresolved
from oxide.compiler.groups import ArgumentGroup
from oxide.compiler.launch import MISSING, Parameter, Template
from oxide.compiler.types import Access, Claim, Element, Scalar, Struct, TupleType, scalar_of_class
from oxide.errors import CompileError, Diagnostic, Span
from oxide.lang import marks, memory, slices, structs, witness

ONE_OF_ARRAYS = "pass one such struct by itself, with an element in each of its arrays for each item"
USUAL_LENGTH = 2
"""Of a `tuple[X, ...]` where there is no argument to tell."""
_LONGEST_PATH = 200
"""It ends a named tuple that holds itself."""
_EXAMPLES = "such as Slice[f32], DisjointSlice[f32], int, f32 or an @ox.struct class"


def element_of(cls: object) -> Element | None:
    """The number or struct type that a class stands for, if an array can hold it."""
    return kind if generics.is_element(kind := generics.type_of(cls)) else None


def struct_of(cls: object) -> Struct | None:
    """As `element_of`, for a struct."""
    return kind if isinstance(kind := element_of(cls), Struct) else None


def stored(element: Element) -> Element:
    """The element type of an array that holds these."""
    return element.sized if isinstance(element, Scalar) else element


def value_type(annotation: object) -> Element | TupleType | None:
    """The type of a number, a struct, or a tuple of a fixed number of those."""
    return kind if generics.is_value(kind := generics.type_of(annotation)) else None


def without_none(annotation: object) -> tuple[object, bool]:
    """`X` for `X | None`, and whether the annotation had that form."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        rest = [option for option in typing.get_args(annotation) if option is not type(None)]
        if len(rest) == 1:
            return rest[0], True
    return annotation, False


def without_marks(annotation: object) -> tuple[object, bool]:
    """`X` for `Annotated[X, ...]`, and whether it is `Const[X]`."""
    if typing.get_origin(annotation) is not Annotated:
        return annotation, False
    inner, *extras = typing.get_args(annotation)
    return inner, any(isinstance(extra, str) and extra == marks.CONST_MARK for extra in extras)


def array_form(annotation: object) -> tuple[type, Access, int, object] | None:
    """The class, access, rank (0 for any) and element annotation of an array's annotation."""
    cls = typing.get_origin(annotation) or annotation
    if not (isinstance(cls, type) and issubclass(cls, slices._Array) and hasattr(cls, "_access")):
        return None
    return cls, cls._access, cls._rank, next(iter(typing.get_args(annotation)), MISSING)


def claim_of(annotation: object) -> Claim | None:
    """What an array's annotation says of its elements."""
    return getattr(typing.get_origin(annotation) or annotation, "_claim", None)


def witness_rank(annotation: object) -> int | None:
    for rank, cls in enumerate((witness.ThreadIndex, witness.ThreadIndex2D, witness.ThreadIndex3D), 1):
        if isinstance(annotation, type) and issubclass(annotation, cls):
            return rank
    return None


def is_callable(annotation: object) -> bool:
    return (typing.get_origin(annotation) or annotation) is collections.abc.Callable


def is_tensor_map(annotation: object) -> bool:
    return getattr(typing.get_origin(annotation) or annotation, "__oxide_tensor_map__", False) is True


def format_type(annotation: object) -> str:
    if kind := element_of(annotation):
        return str(kind)
    if claim_of(annotation) and (form := array_form(annotation)) and form[3] is not MISSING:
        return f"{form[0].__name__}[{form[3].__name__ if isinstance(form[3], TypeVar) else format_type(form[3])}]"
    if structs.fields_of(annotation) or typing.get_origin(annotation) is tuple:
        return structs.name_of(annotation)
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")


def kernel_parameters(definition: Definition, skip: int = 0) -> tuple[Parameter, ...]:
    """What a kernel's annotations say, after the first `skip` parameters. Raises `CompileError`."""
    arguments = definition.node.args
    for extra in (arguments.vararg, arguments.kwarg, *arguments.kwonlyargs):
        if extra is not None:
            message = "a kernel takes a fixed list of positional parameters"
            raise CompileError(
                Diagnostic("oxide-unsupported", message, definition.span(extra), "name each one, with no `*` or `**`")
            )
    if isinstance(definition.node, ast.FunctionDef) and definition.node.returns is not None:
        span = definition.span(definition.node.returns)
        if annotation_at(definition, "return", span) not in (None, type(None)):
            fix = "annotate it `-> None`, and write results to a DisjointSlice"
            raise CompileError(Diagnostic("oxide-type", "a kernel cannot return a value", span, fix))
    return parameters_after(definition, skip)


def parameters_after(definition: Definition, skip: int) -> tuple[Parameter, ...]:
    arguments = definition.node.args
    nodes = (*arguments.posonlyargs, *arguments.args)[skip:]
    return tuple(parameter for node in nodes for parameter in parameters_for(definition, node))


def parameters_for(definition: Definition, node: ast.arg) -> list[Parameter]:
    """One parameter, or the members of a group. Raises `CompileError`."""
    span, found = definition.span(node), list[Parameter]()
    group = _declare(node.arg, annotation_at(definition, node.arg, span), span, found, definition)
    return [parameter._replace(group=group) for parameter in found]


def group_of(name: str, annotation: object, user: Definition, span: Span) -> ArgumentGroup:
    """For an annotation that `is_group`. Raises `CompileError`."""
    group = _declare(name, annotation, span, [], user)
    assert group
    return group


def _declare(
    name: str, annotation: object, span: Span, found: list[Parameter], user: Definition
) -> ArgumentGroup | None:
    inner, optional = without_none(annotation)
    if not is_group(inner):
        found.append(_parameter(name, annotation, span))
        return None
    group = ArgumentGroup(name, structs.origin_of(inner), inner, (), optional)
    try:
        members = members_of(inner, user)
        if not members or ... in members.values() or len(name) > _LONGEST_PATH:
            fix = "write out the type of each item, as in tuple[Slice[f32], Slice[f32]]"
            raise Unresolved(f"`{name}` is a {format_type(inner)}, but a launch needs a fixed number of members", fix)
    except Unresolved as error:
        raise CompileError(Diagnostic("oxide-type", str(error), span, error.fix)) from None
    declared = [(key, _declare(group.path(key), kind, span, found, user)) for key, kind in members.items()]
    return group._replace(members=tuple(declared))


def is_group(annotation: object) -> bool:
    """Whether a launch takes such an argument apart."""
    origin = structs.origin_of(annotation)
    composite = typing.get_origin(annotation) is tuple or structs.is_named_tuple(origin) or structs.fields_of(origin)
    return bool(composite) and value_type(annotation) is None


def members_of(annotation: object, user: Definition) -> Mapping[Any, object]:
    """The annotation of each field or position. Quoted ones may use the names that `user` can. Raises `Unresolved`."""
    origin = structs.origin_of(annotation)
    if origin is tuple:
        return dict(enumerate(typing.get_args(annotation)))
    if fields := structs.fields_of(annotation):
        return fields
    home = next(base for base in origin.__mro__ if "_fields" in vars(base))
    written = vars(home)["__oxide_annotations__"]() if "__oxide_annotations__" in vars(home) else _hints(home, user)
    bound = structs.arguments_of(next(one for one in structs.ancestors(annotation) if structs.origin_of(one) is home))
    return {name: structs.substituted(written.get(name, MISSING), bound) for name in origin._fields}


def _hints(cls: type, user: Definition) -> dict[str, object]:
    class Names(dict[str, object]):
        def __missing__(self, name: str) -> object:
            if (found := user.lookup(name, [])) is MISSING:
                raise KeyError(name)
            return found

    names = Names(getattr(sys.modules.get(cls.__module__), "__dict__", {}))
    names.update({parameter.__name__: parameter for parameter in getattr(cls, "__type_params__", ())})
    try:
        written = {name: getattr(kind, "__forward_arg__", kind) for name, kind in inspect.get_annotations(cls).items()}
        return {name: eval(kind, {}, names) if isinstance(kind, str) else kind for name, kind in written.items()}
    except Exception as error:
        fix = "define or import what it names at the top of its module, outside `if TYPE_CHECKING`"
        raise Unresolved(f"an annotation in {cls.__name__} cannot be evaluated: {error}", fix) from None


def _template(annotation: object) -> Template | None:
    """For a generic struct that any numbers would make an element."""
    if not structs.fields_of(annotation) or not (variables := structs.parameters_of(annotation)):
        return None
    if isinstance(annotation, type):
        annotation = structs.Specialized(annotation, variables)
    apply: Any = functools.partial(generics.type_of, annotation)
    if not generics.is_element(apply(dict.fromkeys(variables, Scalar.INT))):
        return None
    return Template(annotation, structs.name_of(annotation), variables, apply)


def annotation_at(definition: Definition, name: str, span: Span) -> object:
    annotation = _as_written(definition, name, span)
    if definition.lengths is None or not _has_any_length(annotation):
        return annotation
    inner, optional = without_none(annotation)
    fixed = types.GenericAlias(tuple, typing.get_args(inner)[:1] * definition.lengths.get(name, USUAL_LENGTH))
    return fixed | None if optional else fixed


def of_any_length(definition: Definition) -> list[str]:
    """The parameters that are annotated `tuple[X, ...]`. Raises `CompileError`."""
    nodes = (*definition.node.args.posonlyargs, *definition.node.args.args)
    return [node.arg for node in nodes if _has_any_length(_as_written(definition, node.arg, definition.span(node)))]


def _has_any_length(annotation: object) -> bool:
    inner, _ = without_none(annotation)
    return typing.get_origin(inner) is tuple and typing.get_args(inner)[1:] == (...,)


def _as_written(definition: Definition, name: str, span: Span) -> object:
    try:
        return definition.annotation(name)
    except Unresolved as error:
        raise CompileError(Diagnostic("oxide-type", str(error), span, error.fix)) from None


def _parameter(name: str, annotation: object, span: Span) -> Parameter:
    def refuse(message: str, fix: str, code: Literal["oxide-type", "oxide-witness"] = "oxide-type") -> CompileError:
        return CompileError(Diagnostic(code, message, span, fix))

    if annotation is MISSING:
        raise refuse(f"parameter `{name}` has no type", f"annotate it with one, {_EXAMPLES}")
    annotation, optional = without_none(annotation)
    annotation, constant = without_marks(annotation)
    annotation, inner_optional = without_none(annotation)
    optional |= inner_optional

    kind: Element | TupleType | TypeVar | None
    if constant:
        kind = annotation if isinstance(annotation, TypeVar) else element_of(annotation)
        if not isinstance(kind, TypeVar) and kind not in (Scalar.PY_BOOL, Scalar.INT, Scalar.FLOAT):
            raise refuse(
                f"a Const cannot be a {format_type(annotation)}", "write Const[int], Const[float] or Const[bool]"
            )
        return Parameter(name, "const", kind, span, optional=optional)
    if form := array_form(annotation):
        cls, access, rank, inner = form
        if cls.__module__ == memory.__name__:
            raise refuse(f"a launch cannot pass a {cls.__name__}", "declare it in the kernel's body")
        if claim := claim_of(annotation):
            kind = inner if isinstance(inner, TypeVar) else element_of(inner)
            if not (isinstance(kind, TypeVar) or (isinstance(kind, Scalar) and kind.is_integer)):
                problem = "has no element type" if inner is MISSING else f"cannot hold {format_type(inner)}"
                raise refuse(f"`{name}` {problem}", f"give it an integer type, as in ox.{cls.__name__}[i32]")
            kind = kind if isinstance(kind, TypeVar) else kind.sized
            return Parameter(name, "array", kind, span, access, rank, optional, claim=claim)
        if generic := inner if isinstance(inner, TypeVar) else _template(inner):
            return Parameter(name, "array", generic, span, access, rank, optional)
        if structs.fields_of(inner) and not element_of(inner):
            raise refuse(f"`{name}` cannot hold structs: {structs.why_no_element(inner)}", ONE_OF_ARRAYS)
        if witness_rank(inner):
            raise refuse("a witness cannot be stored in an array", "store plain integers", "oxide-witness")
        if (element := element_of(inner)) is None:
            problem = "has no element type" if inner is MISSING else f"cannot hold {format_type(inner)}"
            raise refuse(f"`{name}` {problem}", f"give it a number type or a struct, as in {cls.__name__}[f32]")
        return Parameter(name, "array", stored(element), span, access, rank, optional)
    if is_tensor_map(annotation):
        inner = next(iter(typing.get_args(annotation)), MISSING)
        kind = inner if isinstance(inner, TypeVar) else scalar_of_class(inner)
        if kind is None:
            raise refuse(f"`{name}` has no type of number to hold", "give it one, as in TensorMap[f16]")
        return Parameter(name, "tensor_map", kind.sized if isinstance(kind, Scalar) else kind, span, optional=optional)
    if witness_rank(annotation):
        raise refuse("a launch cannot pass a witness", "ask for it inside: ox.thread.index_1d()", "oxide-witness")
    if is_callable(annotation):
        result = (typing.get_args(annotation) or (None,))[-1]
        kind = result if isinstance(result, TypeVar) else value_type(result)
        return Parameter(name, "function", kind, span, optional=optional)
    kind = annotation if isinstance(annotation, TypeVar) else value_type(annotation)
    if kind is None:
        raise refuse(f"a kernel cannot take a {format_type(annotation)}", f"give `{name}` a kernel type, {_EXAMPLES}")
    flags = annotation if isinstance(annotation, type) and issubclass(annotation, enum.IntFlag) else None
    return Parameter(name, "value", kind, span, optional=optional, flags=flags)
