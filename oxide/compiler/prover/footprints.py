"""Decides a pair of accesses by listing the elements that each thread of a block, or of a cluster, reaches.

A block has at most 1,024 threads, so this is quick however intricate the index, with its `xor`s and bit reversals.
It only ever widens an access: a condition that it cannot evaluate goes both ways, and an axis that it cannot
evaluate is left out. So it may fail to tell two accesses apart, but is right when it does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from oxide.compiler.ir.evaluate import apply_to_arrays
from oxide.compiler.prover import terms
from oxide.compiler.prover.arithmetic import Substitution
from oxide.compiler.prover.summaries import LoopIteration
from oxide.compiler.prover.terms import Symbol, Term
from oxide.compiler.prover.trace import MemoryOp
from oxide.compiler.prover.world import World
from oxide.compiler.types import Scalar

Grid: TypeAlias = NDArray[Any]
_Loops: TypeAlias = tuple[LoopIteration, ...]

_MOST_POINTS = 1 << 16
_MOST_POINTS_AT_LAST = 1 << 20
_ROOM = 1 << 62


def _evaluate(term: Term, arguments: Sequence[Grid]) -> Any:
    match term.op:
        case "const" | "true" | "false":
            return np.array(bool(term.low) if term.is_bool else term.low)
        case "sum":
            return sum(factor * argument for factor, argument in zip(term.data, arguments, strict=True))
        case "wrap":
            return (arguments[0] - term.data.low) % (1 << term.data.bits) + term.data.low
        case "unsigned":
            return np.where(arguments[0] < 0, arguments[0] % (1 << term.data.bits), arguments[0])
        case "reverse":
            return sum((arguments[0] >> bit & 1) << (term.data - 1 - bit) for bit in range(term.data))
        case "lookup":
            reached = [entry if term.low <= entry <= term.high else 0 for entry in term.data]
            return np.array(reached, np.int64).take(arguments[0], mode="clip")
        case "le" | "eq":
            arguments = (arguments[0], np.array(0))
        case "pow2":
            return _apply("shl", Scalar.I64, (np.array(1), arguments[0]))
        case "bit_count":
            return np.bitwise_count(arguments[0]).astype(np.int64)
        case "bit_length":
            return sum((np.abs(arguments[0]) >> bit > 0).astype(np.int64) for bit in range(63))
    return _apply(term.op, Scalar.BOOL if term.is_bool else Scalar.I64, arguments)


def _apply(op: str, kind: Scalar, arguments: Sequence[Grid]) -> Grid:
    if op not in ("mul", "all", "any"):
        return apply_to_arrays("select" if op == "ite" else op, kind, arguments)
    joined = {"all": "and", "any": "or"}.get(op, op)
    return functools.reduce(lambda *pair: apply_to_arrays(joined, kind, pair), arguments)


def _fits(term: Term) -> bool:
    """Whether a term, and each step of computing it, is safe in 64 bits."""
    if term.op == "sum":
        return sum(abs(n) * max(-part.low, part.high) for n, part in zip(term.data, term.args, strict=True)) < _ROOM
    return term.op != "apply" and max(-term.low, term.high) < _ROOM


class _Space:
    """Every combination of the values of some variables, with one axis for each."""

    def __init__(self, variables: Sequence[Term]) -> None:
        self.symbols = terms.symbols_of(variables)
        axes = np.ix_(*(np.arange(variable.low, variable.high + 1) for variable in variables))
        self.shape = tuple(axis.size for axis in axes)
        self._values: dict[Term, Grid | None] = dict(zip(variables, axes, strict=True))

    def value(self, root: Term) -> Grid | None:
        if not root.symbols <= self.symbols:
            return None
        for term in terms.subterms([root], self._values.__contains__):
            arguments = [value for argument in term.args if (value := self._values[argument]) is not None]
            known = _fits(term) and len(arguments) == len(term.args)
            self._values[term] = np.asarray(_evaluate(term, arguments)) if known else None
        return self._values[root]

    def may_hold(self, condition: Term) -> Grid:
        if condition.op in ("all", "any"):
            return _apply(condition.op, Scalar.BOOL, [*map(self.may_hold, condition.args)])
        value = self.value(condition)
        return np.array(True) if value is None else value

    def points(self, condition: Term, keys: Grid, axes: int) -> tuple[Grid, Grid]:
        """The key at each point where a condition may hold, and the point's place along the first `axes`."""
        leading = self.shape[:axes]
        places = np.arange(math.prod(leading)).reshape(leading + (1,) * (len(self.shape) - axes))
        active = np.broadcast_to(self.may_hold(condition), self.shape)
        return np.broadcast_to(keys, self.shape)[active], np.broadcast_to(places, self.shape)[active]

    def split(self, term: Term) -> tuple[Term, Term]:
        """The part of a polynomial that can be listed, and the rest."""
        parts = terms.monomials(term).items()
        listed = terms.polynomial({part: factor for part, factor in parts if self.value(part) is not None})
        return listed, term - listed


class Footprints:
    def __init__(self, world: World) -> None:
        self._threads = tuple(index for index in world.thread_idx if not index.is_const)
        self._blocks = tuple(index for index in world.block_idx if not index.is_const)
        self._distributed = world.distributed
        ranks, places = [], {}
        for axis, (index, extent) in enumerate(zip(world.block_idx, world.cluster_dim, strict=True)):
            # Two threads that meet in shared memory agree on their cluster as they do on the launch.
            cluster = Symbol(f"cluster{axis}", "launch", 0, index.high // extent.low)()
            ranks.append(Symbol(f"rank{axis}", "block", 0, extent.low - 1)())
            places[index] = cluster * extent + ranks[-1]
        self._ranks = tuple(rank for rank in ranks if not rank.is_const)
        self._by_rank = Substitution(places)
        self._small_space = functools.cache(_Space)
        self._reach = functools.cache(self._find_reach)

    def _space(self, places: tuple[Term, ...], coordinates: Sequence[Term], iterations: _Loops, most: int) -> _Space:
        """A space of some places, and of as many as fit of the iterations that the coordinates depend on."""
        variables, used = places, terms.symbols_of(coordinates)
        for iteration in sorted((iteration.number for iteration in iterations), key=lambda number: number.high):
            if iteration.data in used and _size((*variables, iteration)) <= most:
                variables += (iteration,)
        return _Space(variables) if most > _MOST_POINTS else self._small_space(variables)

    def apart(self, firsts: Sequence[MemoryOp], seconds: Sequence[MemoryOp], same_block: bool) -> bool:
        """Whether it is sure that none of some accesses races with any of some others, within a block or between two.

        They are all to one array. It is quick, and its work grows with their number and not with their pairs.
        """
        if _size(self._threads) > _MOST_POINTS:
            return False
        if firsts[0].node.place.array in self._distributed and _size(self._threads + self._ranks) <= _MOST_POINTS:
            who, others = (self._threads, self._ranks) if same_block else (self._ranks, self._threads)
            firsts, seconds = [*map(self._in_cluster, firsts)], [*map(self._in_cluster, seconds)]
            return self._listed_apart(firsts, seconds, who, others, same_block, _MOST_POINTS)
        if same_block:
            return self._listed_apart(firsts, seconds, self._threads, (), same_block, _MOST_POINTS)
        return set(self._blocks) <= {self._owner(firsts, seconds, axis) for axis in range(len(firsts[0].indices))}

    def _in_cluster(self, access: MemoryOp) -> MemoryOp:
        """An access in terms of its block's place in the cluster, whose clock then stands for the grid's."""
        _, block, cluster, *_ = map(self._by_rank, access.clocks)
        indices, condition = tuple(map(self._by_rank, access.indices)), self._by_rank(access.condition)
        return replace(access, indices=indices, condition=condition, clocks=(cluster, block))

    def apart_in_the_whole_grid(self, first: MemoryOp, second: MemoryOp, same_block: bool) -> bool:
        """The same, by listing every thread of a launch that is small enough. It is a last resort."""
        who, others = (self._threads, self._blocks) if same_block else (self._blocks, self._threads)
        small = _size(who + others) <= _MOST_POINTS_AT_LAST
        return small and self._listed_apart([first], [second], who, others, same_block, _MOST_POINTS_AT_LAST)

    def _listed_apart(
        self,
        firsts: Sequence[MemoryOp],
        seconds: Sequence[MemoryOp],
        who: tuple[Term, ...],
        others: tuple[Term, ...],
        same_block: bool,
        most: int,
    ) -> bool:
        """Whether no two values of `who` agree on all that racing accesses must: the element, the clocks, the block."""
        accesses = (*firsts, *seconds)
        agreed = [(*one.indices, one.clocks[0], *((one.clocks[1], *others) if same_block else ())) for one in accesses]
        spaces = [self._space(who + others, row, a.iterations, most) for row, a in zip(agreed, accesses, strict=True)]
        if sum(math.prod(space.shape) for space in spaces) > 2 * _MOST_POINTS_AT_LAST:
            return False
        private = ("thread", "iteration") if same_block else ("thread", "iteration", "block")
        keys: list[Grid] = [np.array(0)] * len(accesses)
        room = 1
        for column in zip(*agreed, strict=True):
            listed, rests = zip(*map(_Space.split, spaces, column), strict=True)
            low = min(term.low for term in listed)
            width = max(term.high for term in listed) - low + 1
            values = [value for value in map(_Space.value, spaces, listed) if value is not None]
            cancels = len(set(rests)) == 1 and all(symbol.kind not in private for symbol in rests[0].symbols)
            if cancels and len(values) == len(keys) and room * width < _ROOM:
                keys = [key * width + (value - low) for key, value in zip(keys, values, strict=True)]
                room *= width
        rows = zip(accesses, spaces, keys, strict=True)
        points = [space.points(one.condition, key, len(who)) for one, space, key in rows]
        return _apart(_joined(points[: len(firsts)]), _joined(points[len(firsts) :]))

    def _owner(self, firsts: Sequence[MemoryOp], seconds: Sequence[MemoryOp], axis: int) -> Term | None:
        """The axis of the grid along which each block has its own stretch of this axis of the array, if any."""
        reaches = [self._reach(one.indices[axis], one.condition, one.iterations) for one in (*firsts, *seconds)]
        bases, lows, highs = zip(*reaches[: len(firsts)], strict=True)
        other_bases, other_lows, other_highs = zip(*reaches[len(firsts) :], strict=True)
        moving = [(part, factor) for part, factor in terms.monomials(bases[0]).items() if terms.varies(part)]
        spread = max(max(highs) - min(other_lows), max(other_highs) - min(lows))
        if len({*bases, *other_bases}) == 1 and len(moving) == 1 and spread < abs(moving[0][1]):
            return moving[0][0]
        return None

    def _find_reach(self, index: Term, condition: Term, iterations: _Loops) -> tuple[Term, int, int]:
        """An index as a base, and the least and the most that any thread of a block adds to it."""
        space = self._space(self._threads, [index], iterations, _MOST_POINTS)
        listed, base = space.split(index)
        values = space.value(listed)
        found = np.array([]) if values is None else space.points(condition, values, 0)[0]
        return (base, int(found.min()), int(found.max())) if found.size else (base, listed.low, listed.high)


def _size(variables: Sequence[Term]) -> int:
    return math.prod(variable.high + 1 for variable in variables)


def _joined(points: Sequence[tuple[Grid, Grid]]) -> tuple[Grid, Grid]:
    keys, threads = zip(*points, strict=True)
    return np.concatenate(keys), np.concatenate(threads)


def _apart(first: tuple[Grid, Grid], second: tuple[Grid, Grid]) -> bool:
    (keys, threads), (other_keys, other_threads) = sorted((first, second), key=lambda points: points[0].size)
    if not keys.size:
        return True
    order = np.lexsort((threads, keys))
    keys, threads = keys[order], threads[order]
    start, stop = np.searchsorted(keys, other_keys, "left"), np.searchsorted(keys, other_keys, "right")
    met = start < stop
    visitors = other_threads[met]
    return bool((threads[start[met]] == visitors).all() and (threads[stop[met] - 1] == visitors).all())
