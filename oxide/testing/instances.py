"""The specialisations of a kernel that a test tries: its type variables, constants, functions and absent arguments."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import itertools
import math
import random
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from oxide.compiler.frontend import signatures
from oxide.compiler.launch import Parameter, Template
from oxide.compiler.pipeline import Program
from oxide.compiler.types import ArgumentType, ArrayType, Constant, Element, Scalar, scalar_of_dtype
from oxide.errors import ArgumentError, CompileError
from oxide.lang import structs
from oxide.patterns.stencils import Stencil
from oxide.runtime import arguments as argument_rules
from oxide.runtime import values as value_rules
from oxide.runtime.callers import Refusal, describe
from oxide.runtime.kernels import Kernel
from oxide.testing.precision import precisions
from oxide.testing.requirements import Requirements
from oxide.testing.sizes import Sizes
from oxide.testing.survey import Survey

_MOST_INSTANCES = 6
"""Each costs a compile or several."""
_MOST_TRIED = 100
_TYPES = (Scalar.F32, Scalar.I32, Scalar.F64, Scalar.U32, Scalar.I64, Scalar.C64, Scalar.C128, Scalar.BOOL)
_INDICES = (Scalar.I32, Scalar.I64, Scalar.U32)
_HALVES = (Scalar.F16, Scalar.BF16) if importlib.util.find_spec("ml_dtypes") else (Scalar.F16,)
_CONSTANTS: dict[object, Sequence[object]] = {
    Scalar.PY_BOOL: (False, True),
    Scalar.FLOAT: (1.0, 0.5, -2.0),
    Scalar.INT: (1, 2, 3, 8, 32, 4, 16, 64, 128, 256, 512, 1024, 0, 5, 6, 7, *range(9, 16)),
}
_FUNCTIONS: dict[tuple[int, bool], Sequence[object]] = {
    (1, False): (
        lambda x: x + x,
        lambda x: x * x,
    ),
    (2, False): (lambda x, y: x + y,),
    (1, True): (lambda x: x > 0,),
    (2, True): (lambda x, y: x < y,),
}
"""By the number of arguments, and whether the result is a `bool`. They work on NumPy's arrays too."""


class Instance:
    """One specialisation, and all that is worked out from its code."""

    def __init__(self, types: tuple[ArgumentType, ...], program: Program, chosen: Mapping[object, Any]) -> None:
        self.types = types
        self.program = program
        self.chosen = chosen
        """By name, the arguments that go with it."""
        self.survey = Survey(program.kernel)
        self.precisions = precisions(program.kernel)
        self.requirements = Requirements(program.kernel)
        self.sizes = Sizes(self.survey, self.requirements)
        elements = [kind.element for kind in types if isinstance(kind, ArrayType)]
        integers = [Scalar.I32, *(kind for kind in elements if isinstance(kind, Scalar) and kind.is_integer)]
        self.int_range = (max(kind.low for kind in integers), min(kind.high for kind in integers))


Subject: TypeAlias = Kernel[...] | Stencil[...]


def kernel_of(subject: Subject) -> Kernel[...]:
    if not isinstance(subject, Kernel | Stencil):
        raise ArgumentError(f"the first argument must be an @ox.kernel or an @ox.stencil, not {describe(subject)}")
    return subject._kernel if isinstance(subject, Stencil) else subject


class Instances:
    def __init__(self, kernel: Kernel[...]) -> None:
        self._kernel = kernel
        self._parameters = kernel._parameters()
        for parameter in self._parameters:
            if parameter.kind == "tensor_map":
                raise ArgumentError(
                    f"`{parameter.name}` is a TensorMap, whose box cannot be guessed; write the launch yourself"
                )
        self._signature = inspect.signature(kernel._function).parameters
        variables = (one for parameter in self._parameters for one in parameter.variables)
        self.variables = {one.__name__: one for one in variables if one.__name__ not in self._signature}
        """By the keyword that fixes each."""
        self._known: dict[object, list[Instance]] = {}

    def fitting(self, given: Mapping[str, Any], present: frozenset[str], fixed: Mapping[str, Any]) -> list[Instance]:
        """Those that suit the arguments that are given, and the types that are fixed for TypeVars.

        `present` names other arguments, which are not `None`.
        """
        types = {self.variables[name]: _fixed(self.variables[name], kind) for name, kind in fixed.items()}
        settled: dict[object, Any] = dict(types.items())
        for parameter in self._parameters:
            if parameter.name in given:
                settled.update(_settled_by(parameter, given[parameter.name], settled))
        for variable, kind in types.items():
            if settled[variable] != kind:
                problem = f"{variable.__name__} is fixed as {kind}, but a keyword gave an array of {settled[variable]}"
                raise Refusal(problem, "leave the type out, since the array settles it")
        key = (frozenset(given), *settled.items())
        if key not in self._known:
            self._known[key] = self._find(settled, present.union(given))
        return self._known[key]

    def _find(self, settled: dict[object, Any], present: frozenset[str]) -> list[Instance]:
        choices: dict[object, Sequence[Any]] = {}
        for parameter in self._parameters:
            if parameter.kind != "function":
                choices |= {
                    variable: _types_for(variable) for variable in parameter.variables if variable not in settled
                }
            if parameter.name not in present and parameter.name not in settled:
                choices[parameter.name] = [*self._values_for(parameter), *[None] * parameter.optional]
        for variable in {one for p in self._parameters if p.claim for one in p.variables} & choices.keys():
            kinds = dict.fromkeys([*choices[variable], *(k for k in _INDICES if value_rules.constrain(variable, k))])
            choices[variable] = [k for k in kinds if isinstance(k, Scalar) and k.is_integer] or choices[variable]
        # Code need not compile for every type or integer that we might guess, but it must for both of two choices.
        guessed = any(isinstance(name, TypeVar) or len(options) > 3 for name, options in choices.items())
        found: list[Instance] = []
        refusal: Exception | None = None
        for combination in itertools.islice(_combinations(list(choices.values())), _MOST_TRIED):
            chosen = dict(zip(choices, combination, strict=True))
            types = tuple(_type_of(parameter, settled, chosen) for parameter in self._parameters)
            try:
                instance = Instance(types, self._kernel._specializations.get(types).program, chosen)
            except CompileError as error:
                if not guessed:
                    raise
                refusal = refusal or error
                continue
            if not guessed or all(condition.sources for condition in instance.requirements.conditions):
                found.append(instance)
            if len(found) == _MOST_INSTANCES:
                break
        if not found:
            names = ", ".join(f"`{p.name}`" for p in self._parameters if p.kind == "const")
            raise refusal or ArgumentError(f"no usual value of {names} meets `requires`; give one by keyword")
        return found

    def _values_for(self, parameter: Parameter) -> Sequence[Any]:
        declared = self._signature.get(parameter.name)
        default = [] if declared is None or declared.default in (None, declared.empty) else [declared.default]
        if parameter.kind == "const":
            kind = Scalar.INT if isinstance(parameter.type, TypeVar) else parameter.type
            return default if default and kind is Scalar.INT else list(dict.fromkeys([*default, *_CONSTANTS[kind]]))
        if parameter.kind != "function":
            return [...]
        definition = self._kernel._source._define(self._kernel._function)
        annotation, _ = signatures.without_none(signatures.annotation_at(definition, parameter.name, parameter.span))
        takes = next(iter(typing.get_args(annotation)), None)
        numbers = isinstance(takes, list) and not any(map(structs.fields_of, takes))
        usual = _FUNCTIONS.get((len(takes or ()), parameter.type is Scalar.PY_BOOL), ()) if numbers else ()
        if not (default or usual or parameter.optional):
            raise ArgumentError(f"`{parameter.name}` is a function that cannot be guessed; give one by keyword")
        return default or usual


def _settled_by(parameter: Parameter, value: Any, settled: Mapping[object, Any]) -> dict[object, Any]:
    """The type of an argument whose value is part of it, and the type variable that it binds."""
    if isinstance(value, Constant):
        return {parameter.name: value}
    if value is None and parameter.optional:
        return {parameter.name: argument_rules.ABSENT}
    if parameter.kind == "function":
        return {parameter.name: argument_rules.read_function(parameter, value)[0]}
    if parameter.kind == "const":
        kind = value_rules.type_of(value) if isinstance(parameter.type, TypeVar) else parameter.given({})
        return {parameter.name: Constant.of(value_rules.reader(kind or Scalar.INT, parameter.name)(value)[0])}
    if isinstance(parameter.type, Template) and isinstance(value, np.ndarray):
        return dict(argument_rules.bound_by_record(parameter.type.annotation, value.dtype))
    if not isinstance(parameter.type, TypeVar):
        return {}
    if isinstance(value, np.ndarray):
        return {parameter.type: scalar_of_dtype(value.dtype) or signatures.struct_of(structs.class_of(value.dtype))}
    kind = value_rules.type_of(value)
    if kind is Scalar.INT or parameter.type in settled:
        return {}
    weak = isinstance(kind, Scalar) and kind.weak
    return {parameter.type: next((t for t in _types_for(parameter.type) if _holds(t, kind)), kind) if weak else kind}


def _fixed(variable: TypeVar, given: Any) -> Element:
    kind = signatures.element_of(given.type if isinstance(given, np.dtype) else given)
    if kind is None or value_rules.constrain(variable, signatures.stored(kind)) is None:
        usual = ", ".join(map(str, _types_for(variable)))
        problem = f"the TypeVar {variable.__name__} cannot be {describe(given) if kind is None else kind}"
        raise Refusal(problem, f"give a type that it admits, such as {usual}")
    return signatures.stored(kind)


def _holds(wanted: object, given: object) -> bool:
    return isinstance(wanted, Scalar) and isinstance(given, Scalar) and value_rules.fits_kind(given, wanted)


@functools.cache
def _types_for(variable: TypeVar) -> Sequence[Any]:
    options = variable.__constraints__ or typing.get_args(variable.__bound__)
    if named := [signatures.stored(kind) for kind in map(signatures.element_of, options) if kind]:
        return named
    usual, halves = ([kind for kind in some if value_rules.constrain(variable, kind)] for some in (_TYPES, _HALVES))
    return [*usual[:3], *halves] or [signatures.element_of(variable.__bound__)]


def _type_of(parameter: Parameter, settled: Mapping[object, Any], chosen: Mapping[object, Any]) -> ArgumentType:
    value = chosen.get(parameter.name, ...)
    if value is not ...:
        settled = _settled_by(parameter, value, settled)
    kind = settled.get(parameter.name) or parameter.given(
        {**chosen, **{key: one for key, one in settled.items() if one}}
    )
    if kind is None:
        raise ArgumentError(f"no type is known for `{parameter.name}`; give it numbers or structs, by keyword")
    return kind if isinstance(kind, Constant) else parameter.holding(kind)


def _combinations(choices: Sequence[Sequence[Any]]) -> Iterator[tuple[Any, ...]]:
    """Each once. The first few hold every option between them, and the rest come in a fixed, shuffled order."""
    sizes = [len(options) for options in choices]
    diagonal = [tuple(step % size for size in sizes) for step in range(max(sizes, default=1))]
    chance = random.Random(0)
    others = [tuple(map(chance.randrange, sizes)) for _ in range(min(10 * math.prod(sizes), 10 * _MOST_TRIED))]
    for picks in dict.fromkeys(diagonal + others):
        yield tuple(options[pick] for options, pick in zip(choices, picks, strict=True))
