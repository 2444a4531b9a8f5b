"""Whether a value suits the annotation of a device function's parameter or result, or of a local variable.

As in Python, an annotation converts nothing. Python's own numbers suit any sized type of their kind or above,
but two sized types of one kind must be the same, because a silent change of width is what nobody expects.
"""

from __future__ import annotations

import functools
import typing
from typing import TypeVar

from oxide.compiler.frontend import generics, signatures, subclasses
from oxide.compiler.frontend.definitions import Unresolved
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import numeric, present
from oxide.compiler.frontend.values import (
    Complex,
    Handle,
    Maybe,
    Number,
    Record,
    Tuple,
    Value,
    View,
    Witness,
    describe,
    is_none,
    settled,
)
from oxide.compiler.launch import MISSING
from oxide.compiler.types import CLAIM_NAMES, Element, Scalar, Struct
from oxide.errors import Code, CompileError
from oxide.lang import structs
from oxide.lang.positions import GridPos


def conform(frame: Frame, value: Value, annotation: object, what: str) -> Value:
    """The value as the annotated variable holds it. Binds the frame's type variables."""
    b = frame.builder
    if annotation is MISSING:
        return settled(value)
    annotation, optional = signatures.without_none(annotation)
    annotation, constant = signatures.without_marks(annotation)

    def refuse(
        fix: str = "pass a value of that type, or change the annotation", code: Code = "oxide-type"
    ) -> CompileError:
        return b.error(
            code, f"{what} is annotated {signatures.format_type(annotation)}, but this is {describe(value)}", fix
        )

    if annotation is None or annotation is type(None):
        if not is_none(value):
            raise refuse("annotate the type that it has")
        return value
    if optional and is_none(value):
        return value
    if optional and isinstance(value, Maybe):
        return value._replace(value=conform(frame, value.value, annotation, what))
    if constant:
        number = conform(frame, value, annotation, what)
        if not isinstance(number, Number) or (number.known is None and not b.speculative):
            raise b.error(
                "oxide-type",
                f"{what} is a Const, but this value is known only at run time",
                "pass a constant, or leave `Const` out",
            )
        return number._replace(constant=number.type.weak)

    if isinstance(value, Handle) and value.kind.suits(frame, annotation):
        return value
    if getattr(typing.get_origin(annotation) or annotation, "__oxide_handle__", False):
        raise refuse()
    if rank := signatures.witness_rank(annotation):
        if not isinstance(value, Witness):
            raise refuse("pass the witness that ox.thread gave, unchanged", "oxide-witness")
        # A `GridPos` is a witness of its stencil's rank.
        if len(value.coordinates) != rank and not (annotation is GridPos and len(value.coordinates) == 3):
            raise refuse()
    elif form := signatures.array_form(annotation):
        value = present(b, value)
        _, access, rank, inner = form
        if not isinstance(value, View) or rank not in (0, value.rank):
            raise refuse()
        element = value.arrays[0].element
        declared = bind(frame, inner, element) if isinstance(inner, TypeVar) else signatures.element_of(inner)
        if declared is not None and not _stores(declared, element):
            raise refuse()
        if declared is None and not _binds(frame, inner, element):
            raise refuse()
        if (claim := signatures.claim_of(annotation)) is None:
            value = value._replace(read_only=value.read_only or access == "read")
        elif value.claim != claim:
            raise refuse(f"annotate the array as ox.{CLAIM_NAMES[claim]} all the way from the kernel's parameter")
    elif typing.get_origin(annotation) is tuple:
        value = present(b, value)
        wanted = list(typing.get_args(annotation))
        if isinstance(value, Tuple) and wanted[1:] == [...]:
            wanted = wanted[:1] * len(value.items)
        if not isinstance(value, Tuple) or len(wanted) != len(value.items):
            raise refuse()
        items = [conform(frame, item, kind, what) for item, kind in zip(value.items, wanted, strict=True)]
        value = value._replace(items=tuple(items))
    elif structs.is_named_tuple(origin := structs.origin_of(annotation)):
        # Whatever else it is, such as an object whose attributes are constants, is judged by its uses.
        if isinstance(value, Tuple) and value.cls and issubclass(value.cls, origin):
            value = _named(frame, value, annotation, what)
    elif structs.fields_of(origin) and signatures.element_of(annotation) is None:
        value = present(b, value)
        if not isinstance(value, Record) or value.type.cls is not origin:
            raise refuse()
        if not all(map(functools.partial(_binds, frame), typing.get_args(annotation), value.type.arguments)):
            raise refuse()
    elif isinstance(annotation, TypeVar):
        if isinstance(value, Number | Complex | Record) and not suits(
            value.type, _as_operand(bind(frame, annotation, value.type))
        ):
            raise refuse(
                f"{annotation.__name__} is already {frame.type_variables[annotation]}: convert it with ox.cast"
            )
    elif declared := signatures.element_of(annotation):
        value = present(b, value)
        if isinstance(value, Witness) and len(value.coordinates) == 1:
            value = numeric(b, value)
        if not isinstance(value, Number | Complex | Record):
            raise refuse()
        if not suits(value.type, declared):
            numbers = isinstance(declared, Scalar) and not isinstance(value, Record)
            raise refuse(f"convert it with {declared}(...), or change the annotation") if numbers else refuse()
        value = subclasses.mark(value, annotation) if isinstance(value, Number) else value
    return settled(value)


def _named(frame: Frame, value: Tuple, annotation: object, what: str) -> Tuple:
    """A named tuple binds the type variables of its annotation, and its slices have the access that it declares."""
    try:
        members = signatures.members_of(annotation, frame.definition).values()
    except Unresolved:
        return value
    pairs = zip(value.items, members, strict=True)
    generic = bool(typing.get_args(annotation))
    items = [conform(frame, item, kind, what) if generic or isinstance(item, View) else item for item, kind in pairs]
    return value._replace(items=tuple(items))


def _binds(frame: Frame, argument: object, given: Element) -> bool:
    """Whether a generic struct's type argument suits that of an annotation, whose type variables it binds."""
    if isinstance(argument, TypeVar):
        return suits(given, bind(frame, argument, given))
    if declared := signatures.element_of(argument):
        return suits(given, declared)
    if isinstance(given, Struct) and given.cls is structs.origin_of(argument):
        return all(map(functools.partial(_binds, frame), typing.get_args(argument), given.arguments))
    return not structs.fields_of(argument)


def bind(frame: Frame, variable: TypeVar, kind: Element) -> Element:
    """A type variable takes the first sized type that it meets."""
    bound = frame.type_variables.get(variable)
    if bound is None or generics.widens(bound, kind):
        bound = frame.type_variables[variable] = kind
    return bound


def _stores(declared: Element, element: Element) -> bool:
    if isinstance(declared, Struct) and isinstance(element, Struct):
        pairs = zip(declared.arguments, element.arguments, strict=False)
        return declared.cls is element.cls and all(_stores(one, signatures.stored(other)) for one, other in pairs)
    return signatures.stored(declared) == element


def _as_operand(kind: Element) -> Element:
    """Where `T` is an 8-bit float, `x + x` is an f32, and a function from `T` to `T` may return it."""
    return Scalar.F32 if isinstance(kind, Scalar) and kind.is_float8 else kind


def suits(given: Element, declared: Element) -> bool:
    if isinstance(given, Struct) and isinstance(declared, Struct):
        return given.cls is declared.cls and all(map(suits, given.arguments, declared.arguments))
    if not isinstance(given, Scalar) or not isinstance(declared, Scalar):
        return given == declared
    if given.level != declared.level:
        return given.level < declared.level
    return given.weak or declared.weak or declared in (given, _as_operand(given))
