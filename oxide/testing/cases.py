"""The strategy for a kernel's arguments."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import hypothesis
import numpy as np
from hypothesis import strategies as st

from oxide.compiler import groups
from oxide.compiler.ir import nodes as ir
from oxide.compiler.launch import Parameter
from oxide.compiler.types import ArrayType, Constant, Scalar, Struct, TupleType
from oxide.errors import ArgumentError
from oxide.runtime import values as value_rules
from oxide.runtime.buffers import DeviceBuffer
from oxide.runtime.callers import Refusal, calling_line, refusals_as
from oxide.runtime.groups import join, joined, members
from oxide.runtime.host_data import host_data
from oxide.runtime.kernels import Kernel
from oxide.target import MAX_GRID
from oxide.testing import contents, indices
from oxide.testing.instances import Instance, Instances, Subject, kernel_of
from oxide.testing.layouts import laid_out, layouts
from oxide.testing.requirements import Condition, Values

_MOST_COUNT = 20
"""For elements that give a loop's trip count."""
_POOL = 8


class Case(NamedTuple):
    arguments: tuple[Any, ...]
    """One for each `Parameter`, so with the members of a group in its place."""
    instance: Instance
    values: Values
    """Every length and scalar."""


class Cases:
    """Draws a kernel's arguments: first those with keywords, then a specialisation, then sizes, then contents."""

    def __init__(self, kernel: Kernel[...], strategies: Mapping[str, Any], finite: bool = False) -> None:
        self._instances = Instances(kernel)
        self._name, self._finite = kernel.__name__, finite
        self._parameters = {parameter.name: parameter for parameter in kernel._parameters()}
        self._groups = {group.name: (start, group) for start, group in groups.every(kernel._parameters())}
        self.caller = calling_line()
        """For messages. When a draw fails, the nearest frame outside oxide is Hypothesis's."""
        self.unmet: Condition | None = None
        """The last condition for which a draw was given up."""
        variables = self._instances.variables
        self._types = {
            name: st.sampled_from(kinds) if isinstance(kinds, list | tuple) and kinds else kinds
            for name, kinds in strategies.items()
            if name in variables
        }
        strategies = {name: strategy for name, strategy in strategies.items() if name not in variables}
        self._require_names(strategies, "a keyword")
        self._dependent: dict[str, tuple[Callable[..., Any], list[str]]] = {}
        covered = {member for name in strategies for member in self._members(name)}
        self._strategies = {
            n: _flags(one.flags) for n, one in self._parameters.items() if one.flags and n not in covered
        }
        for name, strategy in strategies.items():
            if inspect.isfunction(strategy) and (
                name in self._groups or self._parameters[name].kind in ("array", "value")
            ):
                self._dependent[name] = (strategy, self.wanted_by(strategy, f"the function for `{name}`"))
            else:
                self._strategies[name] = strategy

    def _require_names(self, names: Any, what: str) -> None:
        for name in names:
            if name not in self._parameters and name not in self._groups:
                raise ArgumentError(
                    f"{what} names `{name}`, but the parameters of {self._name} are ({', '.join(self._parameters)})\n"
                    "fix: use one of those. Settings go by position, as in "
                    "check_kernel(kernel, reference, hypothesis.settings(max_examples=500), Options(rtol=1e-3))"
                )

    def _members(self, name: str) -> list[str]:
        """The parameters that a name stands for."""
        if name not in self._groups:
            return [name]
        start, group = self._groups[name]
        return list(self._parameters)[start : start + group.size]

    def named(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """The argument of a parameter or of a group."""
        group = self._groups[name][1] if name in self._groups else None
        return joined(group, [arguments[member] for member in self._members(name)])

    def wanted_by(self, function: Callable[..., Any], what: str) -> list[str]:
        """The kernel's parameters that a function takes by name, as `requires` does."""
        try:
            signature = inspect.signature(function)
            declared = signature.parameters.values()
            names = [
                each.name
                for each in declared
                if each.default is each.empty or each.name in (*self._parameters, *self._groups)
            ]
            signature.bind(**dict.fromkeys(names))
        except (TypeError, ValueError):
            problem = f"{what} cannot be given the kernel's parameters by name"
            raise ArgumentError(f"{problem}; write a lambda that names those it needs") from None
        self._require_names(names, what)
        return names

    def draw(self, draw: st.DrawFn) -> Case:
        with refusals_as(ArgumentError, where=self.caller):
            return self._draw(draw)

    def _draw(self, draw: st.DrawFn) -> Case:
        given: dict[str, Any] = {}
        for name, strategy in self._strategies.items():
            given |= self._take(draw, name, strategy)
        waiting = dict(self._dependent)
        for name, (function, wanted) in self._dependent.items():
            if all(member in given for other in wanted for member in self._members(other)):
                given |= self._take(draw, name, function(**{other: self.named(other, given) for other in wanted}))
                del waiting[name]
        present = frozenset(one for name in waiting for one in self._members(name))
        fixed = {name: draw(one) if isinstance(one, st.SearchStrategy) else one for name, one in self._types.items()}
        options = self._instances.fitting(given, present, fixed)
        instance = options[draw(st.integers(0, len(options) - 1))] if len(options) > 1 else options[0]
        values = self._draw_values(draw, instance, given, final=not waiting)

        arguments = {
            name: self._argument(draw, instance, position, parameter, given, values)
            for position, (name, parameter) in enumerate(self._parameters.items())
        }
        for name, (function, wanted) in waiting.items():
            taken = self._take(draw, name, function(**{other: self.named(other, arguments) for other in wanted}))
            given |= taken
            for member, value in taken.items():
                position = list(self._parameters).index(member)
                values.update(values_of(instance, position, member, value))
                arguments[member] = self._argument(draw, instance, position, self._parameters[member], given, values)
        if waiting:
            self._give_up(instance.requirements.broken(values))
        hypothesis.assume(
            all(0 <= n <= most for n, most in zip(instance.requirements.grid(values), MAX_GRID, strict=False))
        )
        return Case(tuple(arguments.values()), instance, values)

    def _take(self, draw: st.DrawFn, name: str, strategy: Any) -> dict[str, Any]:
        """A keyword's value, by parameter. The members of a group may be strategies too."""
        value = draw(strategy) if isinstance(strategy, st.SearchStrategy) else strategy
        if name not in self._groups:
            return {name: self._checked(name, value)}
        pairs = zip(self._members(name), members(self._groups[name][1], value), strict=True)
        return {name: one for member, item in pairs for name, one in self._take(draw, member, item).items()}

    def _checked(self, name: str, value: Any) -> Any:
        """For an array parameter it is an array, `None`, or else one element."""
        parameter = self._parameters[name]
        if isinstance(value, Constant):
            return value
        if parameter.kind != "array" or not isinstance(value, np.ndarray | DeviceBuffer | list | tuple | range):
            return value
        kind = parameter.type
        convert = isinstance(value, list | tuple | range)
        array = host_data(value, contents.dtype_of(kind) if convert and isinstance(kind, Scalar | Struct) else None)
        if array.ndim != parameter.rank:
            raise Refusal(f"`{name}` has rank {parameter.rank}, but its keyword gave shape {array.shape}")
        if isinstance(kind, Scalar | Struct) and array.dtype != contents.dtype_of(kind):
            raise Refusal(f"`{name}` holds {kind}, but its keyword gave {array.dtype}", "convert it with astype")
        return array

    def _draw_values(self, draw: st.DrawFn, instance: Instance, given: Mapping[str, Any], final: bool) -> Values:
        values: Values = {}
        loose = []
        for position, (name, kind) in enumerate(zip(self._parameters, instance.types, strict=True)):
            if name in given:
                values.update(values_of(instance, position, name, given[name]))
            elif isinstance(kind, Scalar | Struct | TupleType):
                for number, leaf in enumerate(contents.leaf_types(kind)):
                    if (source := ir.Source("scalar", position, number)) not in instance.sizes.sources:
                        finite = self._finite or source in instance.survey.steering
                        values[source] = draw(contents.leaf_values(leaf, finite, instance.int_range))
                        loose.append(source)
        unmet = instance.sizes.draw(draw, values, loose)
        self._give_up(unmet if final else None)
        return values

    def _give_up(self, condition: Condition | None) -> None:
        if condition is not None:
            self.unmet = condition
            hypothesis.reject()

    def _argument(
        self,
        draw: st.DrawFn,
        instance: Instance,
        position: int,
        parameter: Parameter,
        given: Mapping[str, Any],
        values: Values,
    ) -> Any:
        kind, name = instance.types[position], parameter.name
        if isinstance(kind, Scalar | Struct | TupleType):
            if parameter.flags:
                return given[name]
            count = len(contents.leaf_types(kind))
            return contents.assembled(kind, (values[ir.Source("scalar", position, n)] for n in range(count)))
        if not isinstance(kind, ArrayType):
            return given[name] if name in given else instance.chosen[name]
        if isinstance(array := given.get(name), np.ndarray):
            # A plain value serves every example, so a test must not be able to change it.
            return array if parameter.access == "read" else array.copy()
        shape = tuple(values[ir.Source("shape", position, axis)] for axis in range(kind.rank))
        if name in given:
            array = self._from_elements(draw, name, given[name], shape, kind)
        else:
            array = self._usual_array(draw, instance, position, shape, values)
        return laid_out(array, draw(layouts(kind.rank)))

    def _from_elements(
        self, draw: st.DrawFn, name: str, first: Any, shape: tuple[int, ...], kind: ArrayType
    ) -> contents.Array:
        pool = [first]
        if isinstance(strategy := self._strategies.get(name), st.SearchStrategy):
            pool += draw(st.lists(strategy, max_size=_POOL))
        with np.errstate(all="ignore"):
            elements = host_data(pool, contents.dtype_of(kind.element))
        if elements.ndim != 1:
            raise Refusal(f"the strategy for `{name}` must give either arrays or elements, but it gave both")
        picks = np.random.default_rng(draw(contents.SEEDS)).integers(0, len(pool), shape)
        return elements[picks]

    def _usual_array(
        self, draw: st.DrawFn, instance: Instance, position: int, shape: tuple[int, ...], values: Values
    ) -> contents.Array:
        kind, survey = instance.types[position], instance.survey
        assert isinstance(kind, ArrayType)
        if kind.claim:
            return _claimed_array(draw, instance, position, shape[0], values)
        dtype = contents.dtype_of(kind.element)
        atomics = survey.atomics.get(position, {}) if position in instance.program.written else {}
        if atomics and not (isinstance(kind.element, Struct) and position in survey.loaded):
            return contents.with_neutral(np.zeros(shape, dtype), atomics)
        # No boolean is unlikely, so random ones serve as their poison.
        if kind.access != "read" and position not in survey.loaded and kind.element is not Scalar.BOOL:
            return contents.poisoned(shape, dtype)
        integers = (0, _MOST_COUNT) if position in survey.counts else None
        sentinels: list[int] = []
        if lookup := survey.lookups.get(position):
            bound = lookup.length
            length = int(bound.value) if isinstance(bound, ir.Const) else values.get(survey.sources[bound], 1)
            length -= survey.sources.get(bound) in instance.sizes.ends
            integers = (-2, length + 1) if lookup.guarded else (0, length - 1)
            sentinels = sorted({int(values[one]) if isinstance(one, ir.Source) else one for one in lookup.sentinels})
        finite = self._finite or position in survey.steering
        taste = contents.Taste(finite, tuple(sorted(survey.thresholds)), integers, tuple(sentinels))
        array = contents.generated(shape, dtype, draw(contents.FLAVOURS), [draw(contents.SEEDS), position], taste)
        return contents.with_neutral(array, atomics)


def values_of(instance: Instance, position: int, name: str, value: Any) -> Values:
    """The lengths or scalars of an argument. Raises `Refusal`."""
    kind = instance.types[position]
    if isinstance(kind, ArrayType):
        shape = value.shape if isinstance(value, np.ndarray | DeviceBuffer) else ()
        return {ir.Source("shape", position, axis): length for axis, length in enumerate(shape)}
    leaves = value_rules.reader(kind, name)(value) if isinstance(kind, Scalar | Struct | TupleType) else ()
    return {ir.Source("scalar", position, number): leaf for number, leaf in enumerate(leaves)}


def _claimed_array(draw: st.DrawFn, instance: Instance, position: int, length: int, values: Values) -> contents.Array:
    """A `Distinct` within the axes that it indexes, or an `Offsets` that covers them."""
    kind, room = instance.types[position], instance.sizes.room(position, values)
    assert isinstance(kind, ArrayType) and isinstance(kind.element, Scalar)
    element, flavour, seed = kind.element, draw(contents.FLAVOURS), [draw(contents.SEEDS), position]
    if kind.claim == "offsets":
        last = min(3 * length if room is None else room, element.high)
        return indices.offsets_array(element, length, 0, last, flavour, seed)
    below = min(2 * length if room is None else room, element.high + 1)
    absent = tuple(n for n in instance.survey.absent(position) if n >= element.low)
    hypothesis.assume(bool(absent) or length <= below)
    return indices.distinct_array(element, length, below, absent, flavour, seed)


def _flags(cls: type[enum.IntFlag]) -> st.SearchStrategy[enum.IntFlag]:
    chosen = st.sets(st.sampled_from(list(cls.__members__.values()) or [cls(0)]))
    return chosen.map(lambda flags: functools.reduce(operator.or_, flags, cls(0)))


_T = TypeVar("_T")


@st.composite
def drawn_by(draw: st.DrawFn, function: Callable[[st.DrawFn], _T]) -> _T:
    return function(draw)


def arguments(kernel: Subject, /, **strategies: Any) -> st.SearchStrategy[tuple[Any, ...]]:
    """A strategy for tuples of a kernel's arguments, as NumPy values, that meet its `requires`.

    Outputs are poisoned. The keywords are as for `check_kernel`.
    """
    cases = Cases(kernel_of(kernel), strategies)
    return drawn_by(lambda draw: join(kernel_of(kernel)._parameters(), cases.draw(draw).arguments))
