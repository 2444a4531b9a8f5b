"""An access as one symbolic thread makes it, and the clocks that say which accesses a barrier orders."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import terms
from oxide.compiler.prover.relevance import Touch, is_barrier
from oxide.compiler.prover.terms import FALSE, ZERO, Term, all_of, equal, implies

if TYPE_CHECKING:
    from oxide.compiler.prover.summaries import LoopIteration
    from oxide.compiler.prover.world import Fact, World


class Split(NamedTuple):
    """One of the two clocks of a split barrier."""

    barrier: ir.Array
    counts: Literal["waits", "pending"]


Clock: TypeAlias = str | int | Split
"""`"grid"`, `"block"`, `"cluster"`, the width of a run of lanes, or a `Split`."""
Time: TypeAlias = tuple[tuple[Term, ...], tuple[int, ...]]
"""Each clock, as a base and a constant."""
Renaming: TypeAlias = Callable[[Term], Term]
"""Turns a term of the symbolic thread into that of some other thread, or of some other iteration."""


@dataclass(frozen=True, eq=False)
class MemoryOp:
    node: Touch
    indices: tuple[Term, ...]
    """For a `distributed` array, the first is the rank of the block that holds the element."""
    condition: Term
    clocks: tuple[Term, ...]
    iterations: tuple[LoopIteration, ...]
    facts: tuple[Fact, ...]
    """About the code that is over by now."""


def itself(term: Term) -> Term:
    return term


def same(first: Sequence[Term], second: Sequence[Term]) -> Term:
    return all_of(map(equal, first, second))


def agree(on: Sequence[Term], one: Renaming, other: Renaming) -> Term:
    return same([*map(one, on)], [*map(other, on)])


def split_clocks(clocks: Sequence[Term]) -> Time:
    counts = tuple(terms.monomials(clock).get(terms.ONE, 0) for clock in clocks)
    return tuple(clock - count for clock, count in zip(clocks, counts, strict=True)), counts


def clocks_of(kernel: ir.Function) -> list[Clock]:
    barriers = [node for node in ir.walk(kernel.body) if is_barrier(node)]
    clocks: list[Clock] = ["grid", "block", *(["cluster"] if kernel.cluster else [])]
    clocks += sorted({node.width for node in barriers if node.group == "warp"})
    for barrier in dict.fromkeys(node.barrier for node in barriers if node.barrier):
        clocks += [Split(barrier, "waits"), Split(barrier, "pending")]
    return clocks


def tick(clock: Clock, node: ir.Convergent) -> int:
    """What a barrier adds to a clock."""
    if isinstance(node, ir.Collective) and node.barrier:
        steps = {"arrive": 1, "wait": -1} if clock == Split(node.barrier, "pending") else {}
        return steps.get(node.op, node.op == "wait" and clock == Split(node.barrier, "waits"))
    if isinstance(clock, int):
        return node.group == "warp" and clock <= node.width
    return clock == node.group or (clock, node.group) == ("block", "cluster")


def concurrent(
    world: World,
    clocks: Sequence[Clock],
    first: tuple[MemoryOp, Renaming],
    second: tuple[MemoryOp, Renaming],
    same_block: Term,
) -> Term:
    """Whether no barrier lies between two accesses. A barrier orders only the threads of its own group."""
    (a, one), (b, other), parts = first, second, []
    for at, clock in enumerate(clocks):
        if clock not in ("grid", "cluster") and same_block is FALSE:
            continue
        lead = one(a.clocks[at]) - other(b.clocks[at])
        if clock in ("grid", "cluster"):
            parts.append(implies(agree(world.cluster_idx if clock == "cluster" else (), one, other), equal(lead, 0)))
        elif not isinstance(clock, Split):
            group = ZERO if isinstance(clock, str) else world.warp_group(clock)
            parts.append(implies(same_block & agree([group], one, other), equal(lead, 0)))
        elif clock.counts == "waits":
            mine, theirs = one(a.clocks[at + 1]), other(b.clocks[at + 1])
            parts.append(implies(same_block, (lead <= theirs) & (-lead <= mine)))
    return all_of(parts)
