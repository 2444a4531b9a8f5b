"""The lengths of a kernel's arrays, and the scalars that go with them, drawn so that they fit together."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence, Set
from fractions import Fraction
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.nodes import Source
from oxide.compiler.types import Scalar
from oxide.testing.requirements import Condition, FreeVariable, Requirements, Values
from oxide.testing.survey import Survey, Target

_EDGES = (8, 16, 32, 64, 128, 256, 512, 1024)
_LENGTHS = {0, 1, 2, 3, 4, 5, 6, 12, 24, 48, 100, 300, 1000, 2049} | {n + d for n in _EDGES for d in (-1, 0, 1)}
_LONGEST_AXIS = {0: 65, 1: 4099, 2: 257, 3: 33, 4: 9, 5: 7, 6: 5}
"""By the rank of the array; 0 is for a scalar that no array goes with."""
_MAY_BE_EMPTY = st.sampled_from([True, False, False, False])
"""For arrays of more than three axes, most of which would otherwise have an empty one."""
_MOST_ELEMENTS = 10_000
_MOST_SEARCHED = 4200


class _Partition:
    def __init__(self, items: Iterable[Source]) -> None:
        self.groups: dict[Source, tuple[Source, ...]] = {item: (item,) for item in items}

    def join(self, one: Source, other: Source) -> None:
        merged = tuple(dict.fromkeys(self.groups[one] + self.groups[other]))
        self.groups.update(dict.fromkeys(merged, merged))


class Sizes:
    """Splits lengths and steering scalars into groups that share a value.

    `requires` speaks first. What it leaves open is tied where the code uses one index for both, and an axis that is
    still alone follows the first array of its rank.
    """

    def __init__(self, survey: Survey, requirements: Requirements) -> None:
        self._survey, self._requirements = survey, requirements
        self._types = {source: value.type for value, source in survey.sources.items()}
        lengths = [source for source in self._types if source.kind == "shape"]
        self._axes = {s.parameter: [t for t in lengths if t.parameter == s.parameter] for s in lengths}
        related = _Partition(self._types)
        for condition in requirements.conditions:
            for source in condition.sources:
                related.join(min(condition.sources), source)
        self._related = related.groups
        scalars = [source for source, kind in self._types.items() if source.kind == "scalar" and kind.is_integer]
        steering = survey.steering | requirements.grid_sources
        scalars = [s for s in scalars if s in steering or set(related.groups[s]).intersection(lengths)]
        self.sources = [*lengths, *scalars]

        self._shared = _Partition(self.sources)
        for one, other in requirements.equalities():
            if one in self.sources and other in self.sources:
                self._shared.join(one, other)
        for link in survey.links:
            self._tie([source for source in link if source in self.sources])
        self._scaled = self._find_scaled()
        self._fixed = {source: n for source, n in survey.fixed.items() if self._is_alone(source)}
        self.ends = {
            Source("shape", at, 0) for at, claim in survey.claims.items() if claim == "offsets" and at is not None
        }
        """The length of each `Offsets`, which is one more than those that go with it."""
        targets = [survey.sources.get(target.length) for some in survey.targets.values() for target in some]
        open_axes = [s for s in lengths if s not in (*self._fixed, *survey.looked_up, *self._scaled, *targets)]
        for source in filter(self._is_alone, open_axes):
            alike = (s for s in open_axes if (self._rank(s), s.position) == (self._rank(source), source.position))
            self._tie([next((other for other in alike if other != source), source), source])
        self._groups = sorted(dict.fromkeys(self._shared.groups.values()), key=lambda g: g[0] in self._scaled)

    def _rank(self, source: Source) -> int:
        return len(self._axes[source.parameter]) if source.kind == "shape" else 0

    def _is_alone(self, source: Source) -> bool:
        return len(self._shared.groups[source]) == 1 and len(self._related[source]) == 1

    def _are_related(self, one: Source, other: Source) -> bool:
        theirs = self._shared.groups[other]
        return any(kin in theirs for source in self._shared.groups[one] for kin in self._related[source])

    def _tie(self, sources: Sequence[Source]) -> None:
        """Give each the value of an earlier one, unless `requires` has its own say about the two."""
        for position, source in enumerate(sources):
            if not any(self._are_related(earlier, source) for earlier in sources[:position]):
                self._shared.join(sources[0], source)

    def _find_scaled(self) -> dict[Source, tuple[Source, Fraction]]:
        """Lengths that are a multiple of another, such as one element for each block or two for each thread."""
        survey, scaled = self._survey, {}
        for axis in range(3):
            threads = survey.block[axis] if survey.block else survey.block_hint.get(axis)
            rates = {
                reach.length: reach.elements if reach.per_thread else reach.elements / (threads or 1)
                for reach in survey.reaches
                if reach.axis == axis and (reach.per_thread or threads)
            }
            base = max(rates, key=lambda source: (rates[source] == 1, rates[source]), default=None)
            for source, rate in rates.items():
                if base and base not in scaled and rate != rates[base] and not self._are_related(base, source):
                    scaled.update(dict.fromkeys(self._shared.groups[source], (base, rate / rates[base])))
        return scaled

    def draw(self, draw: st.DrawFn, values: Values, loose: Sequence[Source]) -> Condition | None:
        """Add all that `values` lacks. `loose` are scalars in it that may be changed to meet `requires`.

        Returns a condition that could not be met, if there is one.
        """
        given = set(values) - set(loose)
        unknowns = [FreeVariable((source,), self._candidates((source,))) for source in loose]
        limits = self._limits(draw)
        for group in limits:
            pinned = [source for source in group if source in given]
            free = tuple(source for source in group if source not in given)
            if pinned:
                length = max(values[pinned[0]] - 1, 0) if pinned[0] in self.ends else values[pinned[0]]
            else:
                length = self._choose(draw, group, values, *limits[group])
            values.update(dict.fromkeys(free, length))
            if not pinned:
                unknowns.append(FreeVariable(free, self._candidates(free)))
        broken = self._requirements.solve(values, unknowns)
        for source, (base, ratio) in self._scaled.items():
            if (given | self._requirements.sources).isdisjoint(self._shared.groups[source]):
                values[source] = math.ceil(values[base] * ratio)
        if broken is None:
            self._fit_grid(values, given)
            self._fit_claims(values, given)
        return broken

    def _try(self, values: Values, sources: Iterable[Source], length: int) -> None:
        """Change some lengths, if `requires` lets them."""
        changed = dict.fromkeys(sources, length)
        if self._requirements.broken(values | changed) is None:
            values.update(changed)

    def _resize(self, values: Values, source: Source | None, length: int, kept: Set[Source]) -> None:
        """Change a length and those that share its value, unless any must be kept."""
        if source in self._shared.groups and kept.isdisjoint(group := self._shared.groups[source]):
            self._try(values, group, length)

    def _fit_grid(self, values: Values, given: Set[Source]) -> None:
        """An array that a declared grid runs along, with no test, is as long as the grid reaches."""
        survey, kept = self._survey, given | self._requirements.grid_sources
        if survey.block and not survey.guarded and (grid := self._requirements.grid(values)):
            for length, axis, elements, per_thread in survey.reaches:
                reached = max(grid[axis], 0) * elements * (survey.block[axis] if per_thread else 1)
                self._resize(values, length, math.ceil(reached), kept)

    def _fit_claims(self, values: Values, given: Set[Source]) -> None:
        """Make room for a `Distinct` that cannot be negative, and give each `Offsets` its last element."""
        survey, kept = self._survey, given | self._requirements.grid_sources
        for position, claim in survey.claims.items():
            assert position is not None
            own = Source("shape", position, 0)
            for target in survey.targets[position] if own not in given else ():
                source = survey.sources.get(target.length)
                needed = math.ceil(values[own] * self._scale(target, values))
                if claim == "offsets" and not needed:
                    self._resize(values, source, 0, kept | survey.looked_up)
                elif claim == "distinct" and not survey.absent(position) and source and values[source] < needed:
                    self._resize(values, source, needed, kept | {own})
            room = self.room(position, values)
            if claim == "distinct" and not survey.absent(position) and room is not None and room < values[own]:
                self._resize(values, own, room, kept)
        for source in self.ends - given - self._fixed.keys():
            self._try(values, [source], values[source] + 1)

    def _scale(self, target: Target, values: Values) -> Fraction:
        return target.scale * (int(values.get(target.factor, 1)) if target.factor else 1)

    def room(self, position: int, values: Values) -> int | None:
        """How many places the axes have that a `Distinct` or an `Offsets` leads into, if there are any such."""
        rooms = []
        for target in self._survey.targets[position]:
            bound = target.length
            length = int(bound.value) if isinstance(bound, ir.Const) else values.get(self._survey.sources[bound])
            if length is not None and (scale := self._scale(target, values)) > 0:
                rooms.append(int(length / scale))
        return min(rooms, default=None)

    def _limits(self, draw: st.DrawFn) -> dict[tuple[Source, ...], tuple[int, int]]:
        """Each group's least and greatest length. Of more than three axes only one is long, so that any can be."""
        limits = {group: (self._least(group), _LONGEST_AXIS[max(map(self._rank, group))]) for group in self._groups}
        if deep := list(filter(self._is_deep, self._groups)):
            long, least = draw(st.sampled_from(deep)), int(not draw(_MAY_BE_EMPTY))
            for group in deep:
                limits[group] = max(limits[group][0], least), _LONGEST_AXIS[2] if group == long else limits[group][1]
            # The long one goes first, while there is room for it.
            return limits if long[0] in self._scaled else {long: limits[long]} | limits
        return limits

    def _is_deep(self, group: tuple[Source, ...]) -> bool:
        return max(map(self._rank, group)) > 3

    def _choose(self, draw: st.DrawFn, group: tuple[Source, ...], values: Values, least: int, longest: int) -> int:
        if group[0] in self._fixed:
            return self._fixed[group[0]]
        if group[0] in self._scaled:
            base, ratio = self._scaled[group[0]]
            return math.ceil(int(values.get(base, 1)) * ratio)
        for source, (base, ratio) in self._scaled.items():
            if base in group and source in values:
                return int(values[source] / ratio)
        longest = min(longest, *(self._types[source].high for source in group))
        for axes in self._axes.values():
            if repeats := sum(axis in group for axis in axes):
                room = _MOST_ELEMENTS // math.prod(max(values.get(axis, 1), 1) for axis in axes)
                longest = min(longest, max(int(room ** (1 / repeats)), 3))
        if any(source in self._survey.thread_lengths for source in group):
            longest = min(longest, 1024 if len(self._survey.block_axes) == 1 else 8)
        return draw(_lengths(least, longest, self._survey.block or ()))

    def _least(self, group: Sequence[Source]) -> int:
        return int(any(source in self._survey.looked_up for source in group))

    def _candidates(self, group: tuple[Source, ...]) -> NDArray[Any]:
        kinds = tuple(self._types[source] for source in group)
        least = self._least(group) if group[0] in self.sources else None
        return _candidates(kinds, least, tuple(self._requirements.constants))


@functools.lru_cache(maxsize=512)
def _lengths(least: int, longest: int, block: tuple[int, ...]) -> st.SearchStrategy[int]:
    edges = {blocks * threads + offset for threads in block for blocks in (1, 2, 4) for offset in (-1, 0, 1)}
    return st.sampled_from(sorted(n for n in _LENGTHS | edges if least <= n <= longest))


@functools.lru_cache(maxsize=64)
def _candidates(kinds: tuple[Scalar, ...], least: int | None, constants: tuple[float, ...]) -> NDArray[Any]:
    """All small values, and those near the constants in `requires`. `least` is `None` for what is not a size."""
    finite = np.array([value for value in constants if math.isfinite(value)], float)
    if kinds[0].is_float:
        between = (finite[1:] + finite[:-1]) / 2
        return np.concatenate([np.arange(-256, 257) / 16, between, *(finite * n for n in (1, 0.5, 2)), finite + 1])
    near = np.concatenate([finite - 1, finite, finite + 1, 2 * finite, 2.0 ** np.arange(17)])
    low, high = (-(2**53), 2**53) if least is None else (least, 2**22)
    values = np.concatenate([np.arange(-_MOST_SEARCHED, _MOST_SEARCHED), near])
    low, high = max(low, *(kind.low for kind in kinds)), min(high, *(kind.high for kind in kinds))
    return np.unique(values[(low <= values) & (values <= high)].astype(np.int64))
