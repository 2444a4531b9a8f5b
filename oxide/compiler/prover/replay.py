"""Settles the wording of a refusal by running the kernel, so that a race is claimed exactly when it can be shown.

The prover takes what it does not follow to be any value at all. Its counterexample may then be impossible, or be a
doubt although the race is certain. A replay looks for a real one in a few small launches. It accepts no kernel.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import samples
from oxide.compiler.prover.addresses import LEAST_GRID
from oxide.compiler.prover.dependence import Influences
from oxide.compiler.prover.lockstep import Excerpt, Lockstep, OutOfSteps, TrialLaunch
from oxide.compiler.prover.relevance import Touch, sums
from oxide.compiler.prover.samples import Filling
from oxide.compiler.prover.verdicts import Conflict, Quantity, Scenario

_BUDGET = 200_000
_STEPS_PER_RUN = 200
_MOST_LAUNCHES, _MOST_FILLINGS = 6, 40
_FEW_THREADS, _MANY_THREADS = 64, 8192
_VOTES = ("ballot", "sync_count")


class Exhibit(NamedTuple):
    """A race, and the run that has it."""

    race: Conflict
    launch: TrialLaunch
    filling: Filling


def confirmed(kernel: ir.Function, scenario: Scenario, refusal: Conflict) -> Conflict:
    """A race that a run shows, or else the refusal: as a doubt, if it rests on values that may be impossible."""
    statements = list(ir.walk(kernel.body))
    loose = tuple(position for position in refusal.causes if not _is_free(statements[position]))
    # It is for the author of an `unsafe` barrier to say on which contents every thread reaches it.
    if refusal.doubt == "barrier" or not (refusal.doubt or loose):
        return refusal
    # The kernel is refused either way, so no failure here, such as a format whose package is missing, may hide why.
    with contextlib.suppress(Exception):
        if found := exhibit(kernel, scenario, refusal):
            return _with_least_grid(found.race, refusal)
    if refusal.doubt:
        return refusal
    looping = all(isinstance(statements[position], ir.Loop) for position in loose)
    return refusal._replace(doubt="loop" if looping else "operation", causes=loose)


def _with_least_grid(race: Conflict, refusal: Conflict) -> Conflict:
    """What was proved of a smaller grid still holds, of the same accesses with the same sizes."""
    sizes, statements = dict(refusal.launch), [(x.first.statement, x.second.statement) for x in (race, refusal)]
    alike = statements[0] == statements[1] and all(sizes.get(quantity) == n for quantity, n in race.launch)
    least = [item for item in refusal.launch if alike and item[0][0] == LEAST_GRID]
    return race._replace(launch=(*race.launch, *least))


def _is_free(node: ir.Statement) -> bool:
    """Whether, if the prover counts it as data, some contents give it the value that a counterexample chose."""
    if isinstance(node, ir.Collective):
        return node.op in _VOTES
    if isinstance(node, ir.Call):
        return node.op.brings_data
    if isinstance(node, ir.Reduce | ir.Scan):
        return sums(node)
    return node.op == "add" if isinstance(node, ir.Atomic) else isinstance(node, ir.Load)


@np.errstate(all="ignore")
def exhibit(kernel: ir.Function, scenario: Scenario, refusal: Conflict) -> Exhibit | None:
    """The first race in the runs that the budget allows. It need not be of the refusal's two accesses."""
    with contextlib.suppress(OutOfSteps):
        return _search(kernel, scenario, refusal)
    # A launch may be too long to run. A race that comes from the data is then as well shown by a shorter one.
    if scenario.values and refusal.first.block:
        sizes = zip(scenario.grid, kernel.cluster or (1, 1, 1), strict=True)
        shorter = Scenario(scenario.block, tuple(n if n == least else None for n, least in sizes))
        with contextlib.suppress(OutOfSteps):
            return found if (found := _search(kernel, shorter, refusal)) and found.race.causes else None
    return None


def _search(kernel: ir.Function, scenario: Scenario, refusal: Conflict) -> Exhibit | None:
    """Raises `OutOfSteps` if no run came to its end."""
    excerpt, depends = Excerpt(kernel), Influences(kernel.body)
    accesses = (node for node in depends.statements if isinstance(node, Touch))
    deciding, steering = depends.deciding([node for node in accesses if node.place.array in excerpt.contested])
    compared = samples.constants(node for node in depends.statements if node in deciding)
    launches = list(itertools.islice(samples.launches(kernel, scenario, refusal, steering, compared), _MOST_LAUNCHES))
    has_floats = any(x.type.is_float and x in excerpt.variables for x, _ in kernel.inputs)
    steps, settled, finished = _BUDGET, set[object](), not launches
    chosen = functools.cache(lambda position, threads: samples.clusters(kernel, launches[position], refusal, threads))
    for number, position, threads in _schedule(len(launches)):
        blocks = chosen(position, threads)
        if not settled.isdisjoint([(position, len(blocks)), (position, len(blocks), number)]):
            continue
        filling, allowed = Filling(number, compared), steps * 2 // 3
        run = Lockstep(excerpt, launch := filling.scalars(launches[position]), blocks, filling, allowed)
        with contextlib.suppress(OutOfSteps):
            if race := run.race():
                return Exhibit(_explained(race, scenario, launch, run, depends, kernel), launch, filling)
            finished = True
        # A run that reads no contents is the same with any.
        settled.add((position, len(blocks), number) if run.given or has_floats else (position, len(blocks)))
        steps -= allowed - max(run.steps, 0) + _STEPS_PER_RUN
        if steps < 10 * _STEPS_PER_RUN:
            break
    if not finished:
        raise OutOfSteps
    return None


def _schedule(launches: int) -> Iterator[tuple[int, int, int]]:
    """Each run's filling, launch and number of threads. Those that are early in all three come first."""
    runs = itertools.product(range(_MOST_FILLINGS), range(launches), (_FEW_THREADS, _MANY_THREADS))
    return iter(sorted(runs, key=lambda run: (run[0] + 1) * (run[1] + 1) * (8 if run[2] > _FEW_THREADS else 1)))


def _explained(
    race: Conflict, scenario: Scenario, launch: TrialLaunch, run: Lockstep, depends: Influences, kernel: ir.Function
) -> Conflict:
    """With the sizes that the scenario left open and the data, as far as either bears on the two accesses."""
    pair = [node for side in (race.first, race.second) if isinstance(node := depends.statements[side.statement], Touch)]
    deciding, variables = depends.deciding(pair)
    floats = {x for x, _ in kernel.inputs if x.type.is_float}
    causes = [node for node in deciding if node in run.given or not floats.isdisjoint(ir.operands(node))]
    addressing = depends.sources(value for node in pair for value in node.place.selectors)
    order = sorted((node not in addressing, node not in run.given, depends.positions[node]) for node in causes)

    sizes: list[tuple[Quantity, int]] = []
    for kind, extents, fixed in (("block", launch.block, scenario.block), ("grid", launch.grid, scenario.grid)):
        lets = (node for node in deciding if isinstance(node, ir.Let) and node.op == f"{kind}_dim")
        read = {axis.value for node in lets for axis in node.operands if isinstance(axis, ir.Const)}
        needed = (axis for axis in range(3) if fixed[axis] is None and (axis in read or kind == "block"))
        sizes += [((kind, -1, axis), extents[axis]) for axis in needed]
    for x, source in kernel.inputs:
        if x in variables - floats and source.kind not in ("pointer", "stride") and source not in dict(scenario.values):
            sizes.append((source, int(launch.inputs[x])))
    return race._replace(launch=tuple(sizes), causes=tuple(position for *_, position in order))
