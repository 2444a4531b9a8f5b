"""A launch's arguments against its kernel's parameters, as far as their static types tell.

The rules are those of `runtime/binding.py`. Only what rests on mypy's subtyping is decided here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from mypy.erasetype import erase_type, erase_typevars
from mypy.messages import format_type_bare
from mypy.nodes import ARG_NAMED_OPT, ARG_OPT, ARG_STAR, ARG_STAR2, Context, Expression
from mypy.options import Options
from mypy.plugin import MethodContext
from mypy.subtypes import is_subtype
from mypy.typeops import make_simplified_union
from mypy.types import (
    AnyType,
    CallableType,
    DeletedType,
    ErasedType,
    Instance,
    NoneType,
    Parameters,
    PartialType,
    ProperType,
    TupleType,
    Type,
    TypeOfAny,
    TypeVarType,
    UninhabitedType,
    UnionType,
    get_proper_type,
    has_type_vars,
)
from mypy.typevars import fill_typevars

from oxide.compiler.launch import Parameter
from oxide.compiler.types import Scalar, Struct
from oxide.errors import Code, Span
from oxide.mypy_plugin import groups, widths
from oxide.mypy_plugin.ownership import Referent
from oxide.mypy_plugin.widths import SLICES, ArrayInfo, Lookup
from oxide.runtime import binding
from oxide.runtime.callers import Refusal

STENCIL = "oxide.patterns.stencils.Stencil"
DECLARED = "oxide.runtime.kernels.DeclaredKernel"
_ANY = AnyType(TypeOfAny.special_form)
_VAGUE = (AnyType, UninhabitedType, ErasedType, DeletedType, PartialType)
"""The last four are what mypy has for a type that it is still inferring."""
_ARRAY_METHODS = ("__dlpack__", "__cuda_array_interface__")
_NUMPY_KINDS = {
    "builtins.bool": ("bool",),
    "builtins.int": ("bool", "integer"),
    "builtins.float": ("bool", "integer", "floating"),
    "builtins.complex": ("bool", "number"),
}


class ArgumentProblem(NamedTuple):
    where: Context
    message: str
    fix: str
    code: Code = "oxide-type"


class Known(NamedTuple):
    """What the function around a launch tells of an argument, or of a member of one."""

    type: Type
    possible: Sequence[Type | None]
    """The types that it may really have."""
    referent: Referent | None


class Knowledge(Protocol):
    def of(self, expression: Expression, typed: Type) -> Known: ...
    def members(self, group: Known) -> Mapping[str | int, Known]:
        """Those that it is sure to have."""

    def rank(self, array: Known) -> int | None: ...
    def overlap(self, one: Known, other: Known) -> bool: ...
    def is_freed(self, array: Known) -> bool: ...


class _Given(NamedTuple):
    name: str
    formal: ProperType
    """Without its `| None`."""
    optional: bool
    expression: Expression
    known: Known
    is_member: bool = False
    is_checked: bool = False
    """Whether its type was judged when its group was made."""

    @property
    def type(self) -> Type:
        return self.known.type


def parameters_of(launch: Type) -> Parameters | None:
    """Those of a `Launch`, or of a ring kernel's state, if they are known."""
    launch = get_proper_type(launch)
    found = get_proper_type(launch.args[-1]) if isinstance(launch, Instance) and launch.args else None
    return found if isinstance(found, Parameters) and not any(kind.is_star() for kind in found.arg_kinds) else None


def lenient(signature: CallableType, parameters: Parameters, anything: Type) -> CallableType:
    """A signature that sorts any arguments into their places and leaves the verdict to `LaunchCheck`.

    A function parameter keeps its type, from which mypy infers a lambda's. The others are `anything`, which is
    `object`: under `Any`, mypy would infer less of the arguments.
    """
    kinds = [ARG_NAMED_OPT if kind.is_named() else ARG_OPT for kind in parameters.arg_kinds]
    types = [
        erase_typevars(kind) if isinstance(_required(kind)[0], CallableType) else anything
        for kind in parameters.arg_types
    ]
    positional = kinds.count(ARG_OPT)
    names: list[str | None] = list(parameters.arg_names)
    return signature.copy_modified(
        arg_types=[*types[:positional], anything, *types[positional:], anything],
        arg_kinds=[*kinds[:positional], ARG_STAR, *kinds[positional:], ARG_STAR2],
        arg_names=[*names[:positional], None, *names[positional:], None],
        variables=[],
    )


def _required(formal: Type) -> tuple[ProperType, bool]:
    """`X` for `X | None`, and whether it had that form."""
    formal = get_proper_type(formal)
    if isinstance(formal, UnionType):
        rest = [item for item in map(get_proper_type, formal.items) if not isinstance(item, NoneType)]
        if len(rest) == 1:
            return rest[0], True
    return formal, False


def _alternatives(kind: Type) -> list[ProperType]:
    kind = get_proper_type(kind)
    return [inner for item in kind.items for inner in _alternatives(item)] if isinstance(kind, UnionType) else [kind]


def _is_slice(formal: ProperType) -> bool:
    return isinstance(formal, Instance) and formal.type.fullname in SLICES


class ArgumentCheck:
    """Some arguments against the parameters of a kernel, or the fields of a group."""

    def __init__(self, options: Options, lookup: Lookup, knowledge: Knowledge) -> None:
        self.options, self.lookup, self.knowledge = options, lookup, knowledge
        self.given: list[_Given] = []
        self._bound: dict[object, tuple[_Given, ArrayInfo]] = {}

    def add(self, name: str, formal: Type, expression: Expression, typed: Type) -> None:
        self._add(_Given(name, *_required(formal), expression, self.knowledge.of(expression, typed)))

    def _add(self, given: _Given) -> None:
        if (item := groups.repeated_item(given.formal)) is not None and isinstance(given.formal, Instance):
            if isinstance(actual := get_proper_type(given.type), TupleType):
                given = given._replace(formal=TupleType([item] * len(actual.items), given.formal))
            elif (each := groups.repeated_item(actual)) is not None:
                given = _Given(f"{given.name}[0]", *_required(item), given.expression, Known(each, [each], None))
        self.given.append(given)
        if not groups.holds_arrays(given.formal):
            return
        known, instance = self.knowledge.members(given.known), groups.class_of(given.formal)
        if instance is None or _is_slice(given.formal):
            return
        declared = groups.members_of(fill_typevars(instance.type)) if groups.field_names(instance.type) else {}
        for key, formal in groups.members_of(given.formal).items():
            if key in known:
                name = f"{given.name}[{key}]" if isinstance(key, int) else f"{given.name}.{key}"
                checked = not has_type_vars(declared[key]) if declared else given.is_checked
                self._add(_Given(name, *_required(formal), given.expression, known[key], True, checked))

    def mistyped(self) -> Iterator[ArgumentProblem]:
        for given in sorted(self.given, key=lambda given: not _is_slice(given.formal)):
            if not given.is_checked and (refusal := self._problem(given)):
                yield ArgumentProblem(given.expression, refusal.problem, refusal.fix)

    def misused(self) -> Iterator[ArgumentProblem]:
        """The arrays that a launch would find freed, or overlapping."""
        arrays = [given for given in self.given if _is_slice(given.formal) or _is_buffer(given.type)]
        arrays = [given for given in arrays if not isinstance(get_proper_type(given.type), NoneType)]
        for given in arrays:
            if given.is_member and self.knowledge.is_freed(given.known):
                fix = "use it before it is freed, or free it later"
                yield ArgumentProblem(given.expression, f"`{given.name}` may have been freed", fix, "oxide-freed")

        def overlap(one: int, other: int) -> bool:
            return self.knowledge.overlap(arrays[one].known, arrays[other].known)

        for alias in binding.aliases([*map(self._parameter, arrays)], range(len(arrays)), overlap):
            assert isinstance(alias.culprit, int)
            yield ArgumentProblem(arrays[alias.culprit].expression, alias.problem, alias.fix, "oxide-alias")

    def _problem(self, given: _Given) -> Refusal | None:
        """Of several arrays or numbers, the program may take only the right one here, so all must be wrong."""
        possible = given.known.possible
        kinds = [kind for one in possible for kind in _alternatives(one or _ANY)]
        kinds = [kind for kind in dict.fromkeys(kinds) if not (given.optional and isinstance(kind, NoneType))]
        before, problems, bindings = self._bound, [], []
        for kind in kinds:
            self._bound, one = dict(before), given._replace(known=given.known._replace(type=kind))
            vague = isinstance(kind, _VAGUE)
            problem = None if vague else self._array(one) if _is_slice(given.formal) else self._value(one)
            is_numeric = widths.of_array(self.lookup, kind) or widths.scalar_of(kind)
            if problem and possible == [given.type] and not is_numeric:
                return problem
            problems.append(problem)
            bindings.append({key: array[:2] for key, (_, array) in self._bound.items()})
        if any(binding != bindings[0] for binding in bindings):
            self._bound = before
        return problems[0] if problems and all(problems) else None

    def _format(self, kind: Type) -> str:
        return format_type_bare(kind, self.options)

    def _elements(self, array: ArrayInfo) -> str:
        return str(array.width) if array.width else self._format(array.element or _ANY)

    def _parameter(self, given: _Given) -> Parameter:
        """An array's. Of an element that is not a number, only the name is known."""
        if not _is_slice(given.formal):
            return Parameter(given.name, "value", None, Span("", 0))
        assert isinstance(given.formal, Instance)
        wanted, (rank, access) = widths.of_slice(given.formal), SLICES[given.formal.type.fullname]
        claim = widths.CLAIMS.get(given.formal.type.fullname)
        element = wanted.width or Struct(self._elements(wanted), (), 0, 1, None)
        return Parameter(given.name, "array", element, Span("", 0), access, rank, claim=claim)

    def _array(self, given: _Given) -> Refusal | None:
        assert isinstance(given.formal, Instance)
        parameter, wanted = self._parameter(given), widths.of_slice(given.formal)
        if _is_checked(given.type) and parameter.access != "read":
            return binding.read_only(parameter)
        integers = ArrayInfo(widths.builtin_for(self.lookup, Scalar.INT), None, 1)
        if (actual := integers if _is_checked(given.type) else widths.of_array(self.lookup, given.type)) is None:
            return None if self._is_foreign(given.type) else binding.not_an_array(parameter, self._format(given.type))
        rank = self.knowledge.rank(given.known)
        if (rank := actual.rank if rank is None else rank) is not None and rank != parameter.rank:
            # NumPy's `reshape` may copy, and what the kernel wrote would be lost.
            refusal = binding.wrong_rank(parameter, rank)
            fix = f"make the array with {binding.axes(parameter.rank)}, and reshape it afterwards"
            return refusal if parameter.access == "read" else Refusal(refusal.problem, fix)
        if parameter.claim and _differ(integers, actual):
            return binding.not_integers(parameter, self._elements(actual))
        if isinstance(variable := get_proper_type(wanted.element), TypeVarType):
            return self._bind(given, variable, actual)
        if _differ(wanted, actual):
            return binding.wrong_elements(parameter, parameter.type, self._elements(actual), str(parameter.type))
        return None

    def _is_foreign(self, kind: Type) -> bool:
        kind = get_proper_type(kind)
        if isinstance(kind, TypeVarType):
            return all(isinstance(one, AnyType) or self._is_foreign(one) for one in _alternatives(kind.upper_bound))
        if not isinstance(kind, Instance):
            return False
        return _is_slice(kind) or kind.type.fallback_to_any or any(map(kind.type.has_readable_member, _ARRAY_METHODS))

    def _bind(self, given: _Given, variable: TypeVarType, actual: ArrayInfo) -> Refusal | None:
        if actual.element is None:
            return None
        source, earlier = self._bound.setdefault(variable.id, (given, actual))
        if _differ(earlier, actual) and source.name != given.name:
            kind, other = self._elements(earlier), self._elements(actual)
            message = f"{variable.name} is {kind} for `{source.name}` but {other} for `{given.name}`"
            is_written = _is_slice(given.formal) and self._parameter(given).access != "read"
            fix = f"make the array with dtype {kind}" if is_written else f"convert `{given.name}` to {kind}"
            return Refusal(message, fix)
        if actual.width and not earlier.width:
            self._bound[variable.id] = given, actual
        limit = make_simplified_union(variable.values) if variable.values else variable.upper_bound
        if source.name == given.name and not is_subtype(actual.element, self._widened(limit)):
            message = f"`{given.name}` makes {variable.name} {self._elements(actual)}, which it does not admit"
            return Refusal(message, "make the argument of a type that it admits, or widen the TypeVar")
        return None

    def _value(self, given: _Given) -> Refusal | None:
        formal: Type = given.formal
        if isinstance(given.formal, CallableType):
            return None
        if element := self._only_element(given):
            given = given._replace(known=given.known._replace(type=element))
        if isinstance(variable := given.formal, TypeVarType):
            # A NumPy scalar must have the arrays' type, and a Python number need only fit it.
            if (width := widths.scalar_of(given.type)) and not width.weak:
                return self._bind(given, variable, ArrayInfo(widths.builtin_for(self.lookup, width), width))
            limit = make_simplified_union(variable.values) if variable.values else variable.upper_bound
            formal = (self._bound[variable.id][1].element or limit) if variable.id in self._bound else limit
        if is_subtype(given.type, self._widened(erase_typevars(formal))):
            return None
        message = f"`{given.name}` takes {self._format(formal)}, but it is given {self._format(given.type)}"
        return Refusal(message, "convert the argument, or change the parameter's annotation")

    def _only_element(self, given: _Given) -> Type | None:
        """What an array stands for that is given for a number or a struct, unless it is known to have axes."""
        if isinstance(given.formal, TupleType) or groups.holds_arrays(given.formal):
            return None
        if (array := widths.of_array(self.lookup, given.type)) is None:
            is_number = widths.scalar_of(given.type) or _is_slice(get_proper_type(given.type))
            return _ANY if not is_number and self._is_foreign(given.type) else None
        if self.knowledge.rank(given.known) or array.rank:
            return None
        sized = array.width and widths.instance(self.lookup, f"numpy.{array.width.numpy_name}")
        return sized or array.element or _ANY

    def _widened(self, formal: Type) -> Type:
        """With the NumPy scalars that a launch takes for it."""
        formal = get_proper_type(formal)
        if _is_slice(formal):
            return _ANY
        if groups.holds_arrays(formal) and not groups.mentions_slices(formal) and not isinstance(formal, UnionType):
            return erase_type(formal)
        if isinstance(formal, TupleType):
            items = [self._widened(item) for item in formal.items]
            return formal.copy_modified(items=[_ANY for _ in items] if groups.holds_arrays(formal) else items)
        if isinstance(formal, UnionType):
            return UnionType([self._widened(item) for item in formal.items])
        if not isinstance(formal, Instance):
            return formal
        if scalar := widths.scalar_of(formal):
            formal = widths.builtin_for(self.lookup, scalar)
        names: Sequence[str] = _NUMPY_KINDS.get(formal.type.fullname, ("void",))
        if formal.type.has_base("enum.IntEnum") or formal.type.has_base("enum.IntFlag"):
            return self._widened(widths.builtin_for(self.lookup, Scalar.INT))
        return UnionType([formal, *filter(None, (widths.instance(self.lookup, f"numpy.{name}") for name in names))])


class LaunchCheck:
    """One call of a signature made by `lenient`."""

    def __init__(self, call: MethodContext, parameters: Parameters, lookup: Lookup, knowledge: Knowledge) -> None:
        self.call, self.parameters = call, parameters
        self.arguments = ArgumentCheck(call.api.options, lookup, knowledge)
        self.names = [name or f"parameter {place + 1}" for place, name in enumerate(parameters.arg_names)]

    def problems(self) -> Iterator[ArgumentProblem]:
        if miscount := self._count():
            yield miscount
            return
        call, positional = self.call, sum(not kind.is_named() for kind in self.parameters.arg_kinds)
        for place, (name, formal) in enumerate(zip(self.names, self.parameters.arg_types, strict=True)):
            place += place >= positional
            if len(call.args[place]) == 1 and not call.arg_kinds[place][0].is_star():
                self.arguments.add(name, formal, call.args[place][0], call.arg_types[place][0])
        yield from self.arguments.mistyped()
        yield from self.arguments.misused()

    def _count(self) -> ArgumentProblem | None:
        call, kinds = self.call, self.parameters.arg_kinds
        if any(kind.is_star() for given in call.arg_kinds for kind in given):
            return None
        pairs = [pair for row in zip(call.arg_names, call.args, strict=True) for pair in zip(*row, strict=True)]
        positional = [expression for keyword, expression in pairs if keyword is None]
        named = {keyword: expression for keyword, expression in pairs if keyword is not None}
        takes_stream = isinstance(owner := get_proper_type(call.type), Instance) and owner.type.fullname == STENCIL
        is_declared = isinstance(owner, Instance) and owner.type.fullname == DECLARED
        keywords = [name for name in named if name in self.names or not (takes_stream and name == "stream")]
        optional = [name for name, kind in zip(self.names, kinds, strict=True) if not kind.is_required()]
        try:
            binding.check_call("kernel", self.names, 0, optional, len(positional), keywords, is_declared)
        except binding.BadArgument as mismatch:
            at = mismatch.culprit
            where = call.context if at is None else named[at] if isinstance(at, str) else positional[at]
            return ArgumentProblem(where, f"cannot launch the kernel: {mismatch.problem}", mismatch.fix)
        return None


def _is_checked(kind: Type) -> bool:
    return isinstance(kind := get_proper_type(kind), Instance) and kind.type.fullname in widths.CLAIMS


def _is_buffer(kind: Type) -> bool:
    return isinstance(kind := get_proper_type(kind), Instance) and kind.type.fullname == widths.BUFFER


def _differ(one: ArrayInfo, other: ArrayInfo) -> bool:
    if one.width and other.width:
        return one.width is not other.width
    first, second = get_proper_type(one.element), get_proper_type(other.element)
    if not isinstance(first, Instance) or not isinstance(second, Instance):
        return False
    return _family(first) != _family(second)


def _family(element: Instance) -> str:
    if scalar := widths.scalar_of(element):
        return "int" if scalar.is_integer else scalar.kind
    return "int" if element.type.has_base("builtins.int") else element.type.fullname
