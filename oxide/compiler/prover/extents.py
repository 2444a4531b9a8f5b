"""Finds out whether a race between two blocks needs a large grid, by proving that a smaller one does not have it."""

from __future__ import annotations

from collections.abc import Callable

from oxide.compiler.analysis.grids import without_grid
from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover.addresses import LEAST_GRID, AddressParts
from oxide.compiler.prover.dependence import Influences
from oxide.compiler.prover.relevance import Touch
from oxide.compiler.prover.verdicts import Conflict, Scenario

_MOST_PROOFS = 6
_BLOCKS_IN_A_ROW = 8


def with_least_grid(
    kernel: ir.Function,
    scenario: Scenario,
    race: Conflict,
    refusal_in: Callable[[ir.Function, Scenario], Conflict | None],
) -> Conflict:
    """The race, or another of the same accesses, with a `LEAST_GRID` if it has one. `refusal_in` runs the prover."""
    if race.doubt or race.first.block == race.second.block:
        return race
    depends = Influences(kernel.body)
    pair = [node for side in (race.first, race.second) if isinstance(node := depends.statements[side.statement], Touch)]
    if any(isinstance(node, Touch) for node in depends.sources(x for access in pair for x in access.place.selectors)):
        return race
    deciding, variables = depends.deciding(pair)
    overrun = AddressParts(depends, pair[0], race).overrun()
    steering = {source for x, source in kernel.inputs if x in variables}
    block = tuple(dict(race.launch).get(("block", -1, axis), n) for axis, n in enumerate(scenario.block))

    def reach(found: Conflict, axis: int) -> int:
        return max(found.first.block[axis], found.second.block[axis])

    def is_alike(found: Conflict) -> bool:
        return (found.first.statement, found.second.statement) == (race.first.statement, race.second.statement)

    def with_sizes(sizes: dict[ir.Source, int]) -> Scenario:
        return scenario._replace(block=block, values=(*scenario.values, *sizes.items()))

    def restated(found: Conflict, sizes: dict[ir.Source, int]) -> Conflict:
        shape = [(quantity, n) for quantity, n in race.launch if quantity[0] == "block"]
        return found._replace(launch=tuple(dict([*shape, *sizes.items(), *found.launch]).items()))

    found, sizes = race, {ir.Source._make(quantity): n for quantity, n in race.launch if quantity in steering}
    axis = overrun.axis if overrun else max(range(3), key=lambda axis: reach(race, axis))
    if sizes and reach(race, axis) < 2:
        # The solver prefers sizes such as 0, at which no grid is small enough.
        usual = dict.fromkeys(sizes, _BLOCKS_IN_A_ROW * (block[axis] or 1))
        if (other := refusal_in(kernel, with_sizes(usual))) and not other.doubt and is_alike(other):
            found, sizes = restated(other, usual), usual
            axis = overrun.axis if overrun else max(range(3), key=lambda axis: reach(found, axis))
    # With the grid's own size in the address, a smaller grid may race where a larger one does not.
    read = (node.operands[0] for node in deciding if isinstance(node, ir.Let) and node.op == "grid_dim")
    if any(isinstance(x, ir.Const) and x.value == axis for x in read):
        return race

    # A bisection in whole clusters, between a grid that is proved and the one that `found` needs.
    unit, fewest, proved = (kernel.cluster or (1, 1, 1))[axis], 1 if overrun else 2, 0
    known = {x: n for x, source in kernel.inputs if (n := dict(with_sizes(sizes).values).get(source)) is not None}
    length = overrun and (overrun.length.value if isinstance(overrun.length, ir.Const) else known.get(overrun.length))
    likely = int(length) // (block[axis] or 1) if length else reach(found, axis)
    guesses = [likely, likely + unit]
    for _ in range(_MOST_PROOFS):
        if (low := max(proved + unit, fewest + -fewest % unit)) > (high := reach(found, axis)):
            break
        blocks = next((n for n in guesses if low <= n <= high), (low + high) // 2) // unit * unit
        guesses, grid = guesses[1:], (*scenario.grid[:axis], blocks, *scenario.grid[axis + 1 :])
        other = refusal_in(without_grid(kernel), with_sizes(sizes)._replace(grid=grid))
        if other is None or not (other.doubt or is_alike(other)):
            proved = blocks
        elif other.doubt or reach(other, axis) < fewest:
            return race
        else:
            found = restated(other, sizes)
    return found._replace(launch=(*found.launch, ((LEAST_GRID, -1, axis), proved + 1))) if proved else race
