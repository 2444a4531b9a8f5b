"""Use-def chains, and the backward slices that follow them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeAlias

from oxide.compiler.ir import nodes as ir
from oxide.tuples import NamedTuple

Item: TypeAlias = ir.Statement | ir.Value


class BackwardSlice(NamedTuple):
    statements: set[ir.Statement]
    variables: set[ir.Var]


def own_operands(node: ir.Statement) -> tuple[ir.Value, ...]:
    """Its operands, but for those that it only hands to a label's parameters."""
    if isinstance(node, ir.Let):  # Most statements are, and each pass of the simplifier asks.
        return node.operands
    if isinstance(node, ir.Loop):
        return node.counter[1:] if node.counter else ()
    return () if isinstance(node, ir.Jump) else ir.operands(node)


class UseDef:
    """Where each variable of a body gets its value."""

    def __init__(self, body: ir.Body, with_stops: bool = False) -> None:
        """`with_stops`, a counter also depends on where it stops, as its range does."""
        self.statements = list(ir.walk(body))
        self.makers: dict[ir.Value, ir.Statement] = {}
        """The statement of which each variable is a result. Inputs and counters have none."""
        self.lets: dict[ir.Value, ir.Let] = {}
        self.counters: dict[ir.Value, ir.Counter] = {}
        self.jumps: defaultdict[ir.Label, list[ir.Jump]] = defaultdict(list)
        self.incoming: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        """The values that a label's parameter is given, and a counter's start and step."""
        for node in self.statements:
            if isinstance(node, ir.Let):
                self.makers[node.result] = self.lets[node.result] = node
                continue
            self.makers.update(dict.fromkeys(ir.results(node), node))
            if isinstance(node, ir.Jump | ir.Loop):
                for parameter, value in zip(node.label.parameters, ir.operands(node), strict=False):
                    self.incoming[parameter].append(value)
            if isinstance(node, ir.Jump):
                self.jumps[node.label].append(node)
            elif isinstance(node, ir.Loop) and (counter := node.counter):
                self.counters[counter.variable] = counter
                self.incoming[counter.variable] = [counter.start, counter.step, *[counter.stop] * with_stops]

    @functools.cached_property
    def parents(self) -> dict[ir.Statement, ir.Statement]:
        return {inner: node for node in self.statements for body in ir.bodies(node) for inner in body}

    def around(self, node: ir.Statement) -> list[ir.Statement]:
        """The statements that hold this one, the innermost first."""
        found = []
        while node in self.parents:
            found.append(node := self.parents[node])
        return found

    def operands(self, op: ir.Op, value: ir.Value) -> tuple[ir.Value, ...]:
        """What a value is made from, if it is by this operation."""
        node = self.lets.get(value)
        return node.operands if node and node.op == op else ()

    def arrivals(self, node: ir.Statement) -> list[ir.Jump]:
        """The jumps to a statement's label, if it has one."""
        return self.jumps[node.label] if isinstance(node, ir.Block | ir.Loop) else []

    def slice(self, roots: Iterable[Item], needs: Callable[[ir.Statement], Iterable[Item]]) -> BackwardSlice:
        """The roots and all that they need. A variable needs its maker and its incoming values."""
        statements, variables = found = BackwardSlice(set(), set())
        pending = list(roots)
        while pending:
            item = pending.pop()
            if isinstance(item, ir.Var):
                if item not in variables:
                    variables.add(item)
                    pending += self.incoming.get(item, ())
                    if maker := self.makers.get(item):
                        pending.append(maker)
            elif not isinstance(item, ir.Const) and item not in statements:
                statements.add(item)
                pending += needs(item)
        return found
