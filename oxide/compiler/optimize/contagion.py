"""A fault spreads to the threads that would otherwise take a value from the faulted one.

Some proofs know what one thread gets from another: a ticket through a shuffle, its place from a scan, an index from
shared memory. A faulted thread would pass on a made-up value, or leave a stale one. So before each exchange the group
votes, and gives up together if any of it has faulted. Every access that is still made then rests only on true values.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from oxide.compiler.analysis.flow import Flow
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.rewrite import rewritten
from oxide.compiler.operations import fault_log
from oxide.compiler.optimize.votes import Votes
from oxide.compiler.types import Scalar


class _Agreement(Flow[int]):
    """The level of the widest group whose threads have all faulted if any has."""

    def __init__(self, groups: Collection[str]) -> None:
        super().__init__()
        self._groups = groups
        self.votes: dict[ir.Statement, ir.Collective] = {}

    def join(self, first: int, second: int) -> int:
        return min(first, second)

    def step(self, node: ir.Statement, state: int) -> int:
        if isinstance(node, ir.Check) or (isinstance(node, ir.Call) and node.op is fault_log.GIVE_UP):
            return ir.THREAD
        if not isinstance(node, ir.Collective) or node.op == "converge" or node.barrier:
            return state
        # A cluster's barrier is also that of each of its blocks.
        group = "block" if node.group == "cluster" and "cluster" not in self._groups else node.group
        voters = ir.Collective(None, "sync", group, (), node.span, node.width)
        if group not in self._groups or state >= ir.group_level(voters):
            return state
        self.votes[node] = voters
        return ir.group_level(voters)


def spread_faults(kernel: ir.Function, groups: Collection[str]) -> ir.Function:
    """The kernel with a vote before each collective of these groups that may be the first since a fault."""
    agreement, votes = _Agreement(groups), Votes(kernel)
    agreement.run(kernel.body, ir.GRID)

    def change(node: ir.Statement) -> Iterable[ir.Statement]:
        if (voters := agreement.votes.get(node)) is None:
            return (node,)
        stop, span = ir.Var(Scalar.BOOL), node.span
        vote = votes.poll(stop, fault_log.HAS_FAULTED, voters, span)
        give_up = ir.If(stop, (ir.Call((), fault_log.GIVE_UP, (), span),), (), span)
        is_a_barrier_too = isinstance(node, ir.Collective) and node.op == "sync" and node.group == "block"
        return (*vote, give_up) if is_a_barrier_too else (*vote, give_up, node)

    return votes.finish(rewritten(kernel.body, change))
