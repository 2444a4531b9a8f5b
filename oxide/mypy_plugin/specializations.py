"""Which specialisations stand for all the launches of a kernel, and what their verdicts add up to.

A safety error is reported if any specialisation has it. A type error is reported if it comes with every type that
the TypeVars admit, since a generic kernel need not make sense for all of them. Each `Const[bool]` is tried both ways
and each optional argument given and absent, so that dead code is dropped as the decorator drops it. Any other `Const`
is an unknown number, so that one proof covers all its values.
"""

from __future__ import annotations

import ast
import itertools
import math
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard, TypeVar

from oxide.compiler import groups, pipeline
from oxide.compiler.admission import Admission
from oxide.compiler.entries.static import OpenBlockEntry
from oxide.compiler.frontend import signatures
from oxide.compiler.frontend.definitions import Definition
from oxide.compiler.frontend.entry import Declaration
from oxide.compiler.frontend.merging import UNASSIGNED
from oxide.compiler.launch import Parameter
from oxide.compiler.types import ArgumentType, Constant, Element, MapType, Scalar, Struct, Unknown, WitnessType
from oxide.errors import CompileError, Diagnostic
from oxide.lang import structs
from oxide.lang.positions import GridPos
from oxide.mypy_plugin.scopes import parameters_of
from oxide.runtime import values
from oxide.target import ARCHITECTURES

Slot: TypeAlias = Parameter | WitnessType
_Choice: TypeAlias = Mapping[object, Element]
_Arguments: TypeAlias = tuple[ArgumentType, ...]

_USUAL = (Scalar.F32, Scalar.I32, Scalar.F64, Scalar.I64, Scalar.U32, Scalar.C64)
_SCALARS = (
    *_USUAL,
    *(kind for kind in Scalar if kind.is_numpys and not kind.weak and kind not in (*_USUAL, Scalar.BOOL)),
)
"""Anything can be stored as a `bool`, so trying that would excuse real mistakes."""
_MOST_CHOICES = 64
_MOST_SWITCHES = 4
_MOST_SAMPLES = 8
_TYPICAL_SIZE = 32
_RANKS = (2, 1, 3, 4, 5)
_ABSENT = Constant.of(None)
_SHARED_LIMIT = max(limits.shared_bytes for limits in ARCHITECTURES.values())


class Subject(NamedTuple):
    """A kernel or a device function, with what its decorator says."""

    declaration: Declaration
    slots: Sequence[Slot]
    structs: Sequence[Struct] = ()
    """Those that a TypeVar may stand for."""

    @property
    def definition(self) -> Definition:
        return self.declaration.definition

    @property
    def helper(self) -> bool:
        return self.declaration.entry.is_helper


def check(subject: Subject) -> list[Diagnostic]:
    unsafe: list[Diagnostic] = []
    mistyped: list[list[Diagnostic]] = []
    for choice, needed in _choices(subject):
        if not needed and not all(mistyped):
            continue
        errors = [error for arguments in _variants(subject, choice) for error in _errors(subject, arguments)]
        mistyped.append([error for error in errors if is_about_types(error)])
        unsafe += [error for error in errors if not is_about_types(error)]
    if not mistyped:
        message = f"`{subject.definition.name}` cannot be checked: no number or struct in its file suits its TypeVars"
        span = subject.definition.span(subject.definition.node)._replace(end_line=0)
        return [] if subject.helper else [Diagnostic("oxide-type", message, span, "bound them by a number or a struct")]
    places = [{_place(error) for error in errors} for errors in mistyped]
    common = [error for error in mistyped[0] if all(_place(error) in found for found in places)]
    reported = unsafe + ((common or mistyped[0]) if all(mistyped) else [])
    reported += filter(None, [_never_admitted(subject)])
    return list({_place(error): error for error in reversed(reported)}.values())[::-1]


def _never_admitted(subject: Subject) -> Diagnostic | None:
    """Why every launch is refused. One specialisation that can be launched is enough, as `requires` may intend."""
    definition, options, requires, entry, _ = subject.declaration
    open_block = entry.sizes if isinstance(entry, OpenBlockEntry) else ()
    declares = options.block or open_block or options.cluster or options.grid or requires
    if subject.helper or not (declares or any("raw" in line for line in definition.lines)):
        return None
    refusals = []
    for choice in (choice for choice, needed in _choices(subject) if needed):
        for arguments in _variants(subject, choice):
            general = _admission(subject, arguments)
            if general and (contradiction := general.contradiction()):
                refusals.append(contradiction)
                continue
            sizes = [size if isinstance(size, int) else None for size in open_block]
            # A `Const` may leave out the code that the block does not suit.
            trials = itertools.chain([general], (_admission(subject, one) for one in _trials(subject, arguments)))
            for admission in filter(None, trials):
                if (refusal := admission.refusal(sizes, _SHARED_LIMIT)) is None:
                    return None
                refusals.append(refusal)
    return next(iter(refusals), None)


def _admission(subject: Subject, arguments: _Arguments) -> Admission | None:
    accepted, _ = pipeline.lower(subject.declaration, arguments)
    return Admission(accepted.kernel) if accepted else None


def _trials(subject: Subject, arguments: _Arguments) -> Iterator[_Arguments]:
    """The arguments with small values for each unknown `Const`, and with those that the code mentions."""
    for extra in (0, 1, 2, None) if any(map(_is_unknown_number, arguments)) else ():
        yield from _samples(subject, arguments, extra)


def _is_unknown_number(kind: ArgumentType) -> TypeGuard[Unknown]:
    return isinstance(kind, Unknown) and not kind.callable


def _place(error: Diagnostic) -> object:
    return error.code, error.span.filename, error.span.line, error.span.column


def is_about_types(error: Diagnostic) -> bool:
    return error.code in ("oxide-type", "oxide-unsupported")


def _choices(subject: Subject) -> Iterator[tuple[_Choice, bool]]:
    """A type for each TypeVar, and whether to try it even when another has been found to compile."""
    parameters = [slot for slot in subject.slots if isinstance(slot, Parameter)]
    variables = list(dict.fromkeys(variable for slot in parameters for variable in slot.variables))
    options = [_admitted(variable, subject.structs) for variable in variables]
    # Those of a `Distinct` or an `Offsets` stand for integers. The front end refuses one that admits none.
    indices = {variable for slot in parameters if slot.claim for variable in slot.variables}
    options = [
        [kind for kind in kinds if variable not in indices or (isinstance(kind, Scalar) and kind.is_integer)] or kinds
        for variable, kinds in zip(variables, options, strict=True)
    ]
    if not all(options):
        return
    # Safety can depend on a type only through integers, which may become indices, or through a struct's methods.
    needed = [
        kinds if variable.__constraints__ else [*kinds[:2], *(kind for kind in kinds if isinstance(kind, Struct))]
        for variable, kinds in zip(variables, options, strict=True)
    ]
    alike = [tuple(kind for _ in options) for kind in _SCALARS if all(kind in kinds for kinds in options)]
    first = list(itertools.islice(itertools.product(*needed), _MOST_CHOICES))
    for kinds in dict.fromkeys([*first, *alike, *itertools.islice(itertools.product(*options), _MOST_CHOICES)]):
        yield dict(zip(variables, kinds, strict=True)), kinds in first


def _admitted(variable: TypeVar, structs: Sequence[Struct]) -> list[Element]:
    limits = variable.__constraints__ or (variable.__bound__,)
    alternatives = (one for limit in limits for one in typing.get_args(limit) or (limit,))
    named = [kind for one in alternatives if (kind := signatures.element_of(one))]
    if variable.__constraints__:
        return list(dict.fromkeys(map(signatures.stored, named)))
    # Structs are tried only where the bound asks for one: with no bound, a kernel can do no more than copy them.
    asked = isinstance(variable.__bound__, type) and not named
    bounding = [kind for kind in named if isinstance(kind, Struct)]
    candidates: list[Element] = [*_SCALARS, *bounding, *(structs if asked else ())]
    return [kind for kind in dict.fromkeys(candidates) if values.admits(variable.__bound__, kind)]


def _variants(subject: Subject, choice: _Choice) -> Iterator[_Arguments]:
    variants = list(_with_all_groups(subject, choice))
    yield from variants
    for start, group in groups.every(subject.slots):
        if group.optional:
            absent = (group.absent,) * group.size
            yield from dict.fromkeys((*one[:start], *absent, *one[start + group.size :]) for one in variants)


def _with_all_groups(subject: Subject, choice: _Choice) -> Iterator[_Arguments]:
    options = [_options(slot, choice) for slot in subject.slots]
    switches = [place for place, kinds in enumerate(options) if len(kinds) > 1]
    if len(switches) <= _MOST_SWITCHES:
        yield from itertools.product(*options)
        return
    # With many, an unknown flag covers both of its values, and optional arguments are left out one by one.
    given = [Unknown(Scalar.PY_BOOL) if isinstance(kinds[0], Constant) else kinds[0] for kinds in options]
    optional = [place for place in switches if _ABSENT in options[place]]
    for absent in dict.fromkeys([(), *((place,) for place in optional), tuple(optional)]):
        yield tuple(_ABSENT if place in absent else kind for place, kind in enumerate(given))


def _options(slot: Slot, choice: _Choice) -> list[ArgumentType]:
    if isinstance(slot, WitnessType):
        return [slot]
    kind = slot.given(choice)
    found: list[ArgumentType]
    if slot.kind == "function":
        found = [Unknown(kind, callable=True)]
    elif slot.kind == "const" and isinstance(kind, Scalar):
        weak = Scalar.FLOAT if kind.is_float else Scalar.INT
        found = [Constant.of(True), Constant.of(False)] if kind.is_bool else [Unknown(weak)]
    elif slot.kind == "tensor_map":
        assert isinstance(kind, Scalar | Struct)
        found = [MapType(_RANKS[0], kind)]
    else:
        assert kind is not None
        found = [slot.holding(kind)]
    return found + [_ABSENT] * slot.optional


def _errors(subject: Subject, arguments: _Arguments) -> list[Diagnostic]:
    errors = _run(subject, arguments)
    if errors and any(isinstance(kind, MapType) for kind in arguments):
        arguments, errors = _with_best_ranks(subject, arguments, errors)
    if any(map(_is_unknown_number, arguments)) and any(map(_rests_on_a_value, errors)):
        # These errors may only mean that a Const's value is unknown, and they stop the proofs. So some are tried.
        errors = [error for error in errors if not _rests_on_a_value(error)]
        for sample in _samples(subject, arguments):
            errors += _run(subject, sample)
    if subject.helper:
        errors = [error for error in errors if not needs_a_value(error) and "in an unsafe block" not in error.message]
    return errors


def _with_best_ranks(
    subject: Subject, arguments: _Arguments, errors: list[Diagnostic]
) -> tuple[_Arguments, list[Diagnostic]]:
    """A tensor map's rank is not in its annotation, so each takes the one under which the code gets furthest."""

    def progress(found: list[Diagnostic]) -> tuple[float, int]:
        lines = [error.span.line for error in found if is_about_types(error) and not needs_a_value(error)]
        return min(lines, default=math.inf), -len(lines)

    maps = [(place, kind) for place, kind in enumerate(arguments) if isinstance(kind, MapType)]
    for _, (place, kind), rank in itertools.product(maps, maps, _RANKS):
        if progress(errors)[1] == 0:
            break
        trial = (*arguments[:place], kind._replace(rank=rank), *arguments[place + 1 :])
        if trial != arguments and progress(found := _run(subject, trial)) > progress(errors):
            arguments, errors = trial, found
    return arguments, errors


def _run(subject: Subject, arguments: _Arguments) -> list[Diagnostic]:
    errors = pipeline.check(subject.declaration, arguments)
    # mypy has its own rule for `None`, which unlike the compiler's takes an `assert` for an answer.
    absent = any(isinstance(kind, Constant) and kind.value is None for kind in arguments)
    return [error for error in errors if not (absent and error.code == "oxide-type" and "None" in error.message)]


def needs_a_value(error: Diagnostic) -> bool:
    return "known when the kernel is compiled" in error.message or "known only at run time" in error.message


def _rests_on_a_value(error: Diagnostic) -> bool:
    return needs_a_value(error) or error.message.endswith(UNASSIGNED.problem)


def _samples(subject: Subject, arguments: _Arguments, usual: int | None = None) -> Iterator[_Arguments]:
    """The arguments with each unknown `Const` at the literals that `requires` allows or, failing that, `usual`.

    That is by default what the code tests for.
    """
    names = [slot.name if isinstance(slot, Parameter) else "" for slot in subject.slots]
    options = [[kind] for kind in arguments]
    for place, kind in enumerate(arguments):
        if not _is_unknown_number(kind):
            continue
        convert = {Scalar.PY_BOOL: bool, Scalar.FLOAT: float}.get(kind.type, int)  # type: ignore[arg-type]
        tested = _compared(subject.definition.node, names[place]) if usual is None else [usual]
        literals = _required(subject.declaration.requires, names[place]) or tested or [_TYPICAL_SIZE]
        options[place] = list(dict.fromkeys(Constant.of(convert(literal)) for literal in literals))
    return itertools.islice(itertools.product(*options), _MOST_SAMPLES)


def _required(requires: Definition | None, name: str) -> list[float]:
    """The values that `name == 8` or `name in (4, 8)` admits."""
    tests = [node for node in ast.walk(requires.node) if isinstance(node, ast.Compare)] if requires else []
    exact = (test for test in tests if isinstance(test.ops[0], ast.Eq | ast.In))
    listed = (test for test in exact if isinstance(test.comparators[0], ast.Constant | ast.Tuple))
    return [literal for test in listed for literal in _compared(test, name)]


def _compared(function: ast.AST, name: str) -> list[float]:
    tests: list[ast.AST] = []
    for node in ast.walk(function):
        if isinstance(node, ast.Compare) and getattr(node.left, "id", None) == name:
            tests += node.comparators
        elif isinstance(node, ast.Match) and getattr(node.subject, "id", None) == name:
            tests += [case.pattern for case in node.cases]
    literals = [node.value for test in tests for node in ast.walk(test) if isinstance(node, ast.Constant)]
    return [literal for literal in literals if isinstance(literal, int | float) and abs(literal) < 1 << 63]


def helper_slots(definition: Definition) -> list[Slot] | None:
    """A device function's parameters, or `None` if only a caller can say what they are. Raises `CompileError`."""
    if definition.node.args.vararg or definition.node.args.kwarg:
        return None
    slots: list[Slot] = []
    for node in parameters_of(definition.node):
        span = definition.span(node)
        annotation, optional = signatures.without_none(signatures.annotation_at(definition, node.arg, span))
        annotation, constant = signatures.without_marks(annotation)
        form, is_function = signatures.array_form(annotation), signatures.is_callable(annotation)
        if annotation is GridPos:
            # Its rank, halo and boundary are those of the stencil that calls it.
            return None
        if rank := signatures.witness_rank(annotation):
            slots.append(WitnessType(rank))
            continue
        if signatures.is_group(annotation) or (form and structs.parameters_of(form[3]) and structs.fields_of(form[3])):
            try:
                slots += signatures.parameters_for(definition, node)
            except CompileError:
                return None  # A caller can pass what a launch cannot.
            continue
        inner = form[3] if form else (typing.get_args(annotation) or (None,))[-1] if is_function else annotation
        kind = inner if isinstance(inner, TypeVar) else signatures.value_type(inner)
        if is_function and (kind is not None or inner is type(None)):
            slots.append(Parameter(node.arg, "function", kind, span, optional=optional))
        elif form and form[2] and isinstance(kind, Scalar | Struct | TypeVar):
            element = kind if isinstance(kind, TypeVar) else signatures.stored(kind)
            claim = signatures.claim_of(annotation)
            slots.append(Parameter(node.arg, "array", element, span, form[1], form[2], optional, claim=claim))
        elif form or kind is None:
            return None
        else:
            slots.append(Parameter(node.arg, "const" if constant else "value", kind, span, optional=optional))
    return slots
