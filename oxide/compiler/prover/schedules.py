"""A tile that a schedule gives belongs to one block and one iteration, as `operations/schedules.py` vouches."""

from __future__ import annotations

from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover import terms
from oxide.compiler.prover.accesses import same
from oxide.compiler.prover.operations import Values
from oxide.compiler.prover.ownership import AppliedLaw, Holding, Law, Laws
from oxide.compiler.prover.terms import ONE, ZERO, Term


class _OneVisitor:
    """A pool whose key is a tile."""

    def relate(self, first: AppliedLaw, second: AppliedLaw) -> Term:
        return same(first.holding.holder, second.holding.holder)


class Schedules:
    def __init__(self, values: Values, laws: Laws) -> None:
        self._values, self._laws = values, laws
        self._pools: dict[ir.Call, _OneVisitor] = {}

    def visit(self, node: ir.Call, path: Term) -> None:
        """The arithmetic that finds the coordinates is hard to reason about, so unknowns take their place from here on.

        One that was computed outside this iteration is also used where the law does not hold, and so keeps its term.
        """
        values, world, code = self._values, self._values.world, self._values.world.relevance.code
        whose, unknowns = [*filter(terms.varies, (*values.iterations, *world.block_idx))], []
        for value in node.operands[-node.op.attributes[1] :]:
            maker = code.makers.get(value)
            if isinstance(value, ir.Var) and maker and code.parents.get(maker) is code.parents.get(node):
                old = values.exact(value)
                values.variables[value] = values.symbol("approximate", max(old.low, 0), max(old.high, 0), node)(*whose)
                unknowns += [] if values.variables[value].is_const else [values.variables[value]]
        block, iteration, *key = map(values.exact, node.operands)
        holding = Holding(self._pools.setdefault(node, _OneVisitor()), tuple(key), (block, iteration), ZERO, ONE)
        for unknown in unknowns[:1]:
            self._laws.declare(unknown, Law(tuple(whose), holding=holding, when=path))
