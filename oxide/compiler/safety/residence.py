"""A neighbour's shared memory is there whenever a thread reaches for it.

**Why.** A block's shared memory exists only from its start to its exit, and the blocks of a cluster neither start nor
exit together. An access is in time if the thread has passed a cluster barrier, which every block must have started to
reach. It is not too late if the thread passes another afterwards, which no block can exit without reaching.

So a kernel gets a barrier at its start if some path comes to such an access before any of its own, and one at its end
if some path comes there from such an access. Every thread reaches both: a `return` is a jump to the end, and so is the
way out after a fault. A thread that gets there early cannot be mistaken for one at another barrier, because the
convergence rule leaves none that it has skipped. Barriers inside `unsafe` are not counted on.
"""

from __future__ import annotations

from oxide.compiler.analysis.dependence import exits
from oxide.compiler.analysis.flow import Flow
from oxide.compiler.ir import nodes as ir
from oxide.tuples import NamedTuple


class _ResidenceState(NamedTuple):
    met: bool
    """The thread has surely passed a cluster barrier."""
    visited: bool
    """It may have reached into a neighbour since its last."""


def needed(kernel: ir.Function) -> tuple[bool, bool]:
    """Whether the code, with its escapes, needs a barrier added at its start, and whether one at its end."""
    statements = list(ir.walk(kernel.body))
    visits = [node for node in statements if _is_visit(node)]
    if not visits:
        return False, False
    flow = _Visits()
    end = flow.run(kernel.body, _ResidenceState(met=False, visited=False))
    # An address that raw code holds may be used at any later time.
    exposed = any(isinstance(node, ir.Call) and node.op.places[0].access == "exposes" for node in visits)
    return flow.early, end is not None and (end.visited or exposed or any(map(_is_endless, statements)))


def _is_endless(node: ir.Statement) -> bool:
    """Whether it is a loop with no way out, in which a visitor would outlive the blocks that go round it."""
    return isinstance(node, ir.Loop) and not node.counter and not exits(node)


def _is_visit(node: ir.Statement) -> bool:
    """Whoever uses a raw operation sees to it that the neighbour is there."""
    return not (isinstance(node, ir.Call) and node.op.raw) and any(at.block is not None for at in ir.places(node))


class _Visits(Flow[_ResidenceState]):
    early = False

    def join(self, first: _ResidenceState, second: _ResidenceState) -> _ResidenceState:
        return _ResidenceState(first.met and second.met, first.visited or second.visited)

    def step(self, node: ir.Statement, state: _ResidenceState) -> _ResidenceState:
        if isinstance(node, ir.Collective) and (node.group, node.op) == ("cluster", "sync") and not node.unsafe:
            return _ResidenceState(met=True, visited=False)
        if _is_visit(node):
            self.early |= not state.met
            return state._replace(visited=True)
        return state
