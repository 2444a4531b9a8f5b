"""Works out before a short loop what its iterations will compute: their indices, and which accesses they will make."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from oxide.compiler.analysis.dependence import jumps_out
from oxide.compiler.analysis.numbering import LoopPass, Numbering, ValueNumber
from oxide.compiler.analysis.runs import Transfer
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import Emitter
from oxide.compiler.ir.rewrite import with_operands
from oxide.compiler.operations.memory import is_wide
from oxide.compiler.types import Scalar

Path: TypeAlias = tuple[tuple[ir.Value, bool], ...]
"""The conditions under which an iteration reaches a statement, each with the truth that it must have."""


def orders_memory(node: ir.Statement) -> bool:
    """Whether other threads could tell if an access to memory that is written moved past it."""
    if isinstance(node, ir.Call):
        return not is_wide(node.op) and (node.op.effect != "pure" or bool(node.places))
    if isinstance(node, ir.TileStatement):
        return not node.is_pure
    return isinstance(node, ir.Atomic | ir.Fence | ir.Collective)


def may_not_finish(node: ir.Statement) -> bool:
    """Whether control may not get past it. The ranges take no account of code that they find is never reached."""
    return bool(jumps_out((node,))) or any(not loop.counter for loop in ir.find((node,), ir.Loop))


class Hoister(Emitter):
    """For a loop that makes all its iterations. What it emits goes before the loop, and has no effect.

    A check's result is its condition, so the copies hold no check, and each fault is still found where it was written.
    A load is copied only if every iteration would get the same from it: its place is fixed, and nothing writes there.
    """

    def __init__(self, loop: ir.Loop, passes: Sequence[LoopPass], numbers: Numbering) -> None:
        super().__init__(loop.span, None)
        self.passes, self.numbers = passes, numbers
        inside = list(ir.walk(loop.body))
        self.is_ordered = any(map(orders_memory, inside))
        self.written = {at.array for node in inside if not isinstance(node, ir.Load) for at in ir.places(node)}
        self.paths: dict[ir.Statement, Path] = {}
        """For each statement that is reached under conditions that can be worked out ahead."""
        self.makers: dict[ir.Value, ir.Let | ir.Call | ir.Check | ir.Load] = {}
        """For each value of the loop that can."""
        self.settled: dict[ir.Statement, ir.Value] = {}
        """Statements that give every iteration one value, such as the loads that were copied, and that value."""
        self.copies: list[tuple[ir.Var, ir.Var]] = []
        """Each variable with a copy that has its range, since no condition was left behind."""
        self._emitted: dict[object, ir.Value] = {}
        self._follow(loop.body, ())

    def knows(self, values: Iterable[ir.Value]) -> bool:
        return all(value in self.makers or value not in self.passes[0].defined for value in values)

    def knows_place(self, node: Transfer) -> bool:
        return self.knows((*node.place.selectors, node.place.guard))

    def numbered(self, value: ir.Value) -> list[ValueNumber]:
        return [self.numbers.of(value, when) for when in self.passes]

    def _follow(self, body: ir.Body, path: Path) -> None:
        for node in body:
            self.paths[node] = path
            if isinstance(node, ir.If):
                if not self.knows([node.condition]):
                    if jumps_out((node,)):
                        return
                    continue
                ways = [(*path, (node.condition, truth)) for truth in (True, False)]
                for arm, way in zip(ir.bodies(node), ways, strict=True):
                    self._follow(arm, way)
                open_arms = [
                    (arm, way) for arm, way in zip(ir.bodies(node), ways, strict=True) if ir.falls_through(arm)
                ]
                if any(jumps_out(arm) for arm, _ in open_arms):
                    return
                path = open_arms[0][1] if len(open_arms) == 1 else path
            elif isinstance(node, ir.Block | ir.Loop):
                if isinstance(node, ir.Block):
                    self._follow(node.body, path)
                if jumps_out((node,)):
                    return
            elif isinstance(node, ir.Let | ir.Call | ir.Check | ir.Load) and self._can_copy(node):
                self.makers[ir.results(node)[0]] = node

    def _can_copy(self, node: ir.Let | ir.Call | ir.Check | ir.Load) -> bool:
        if not self.knows(ir.operands(node)):
            return False
        if isinstance(node, ir.Call):
            return node.op.effect == "pure" and not node.places and len(node.results) == 1
        if isinstance(node, ir.Load):
            array = node.place.array
            is_steady = array.access == "read" or not (
                self.is_ordered or array in self.written or array.space == "local"
            )
            return is_steady and node.place.checked and len(set(self.numbered(node.result))) == 1
        return True

    def value(self, value: ir.Value, when: LoopPass) -> ir.Value:
        """What a value that it `knows` will be in an iteration."""
        if isinstance(value, ir.Const) or not (value in when.defined or value is when.counter.variable):
            return value
        number = self.numbers.of(value, when)
        if not number.base:
            return ir.Const(bool(number.offset) if value.type.is_bool else number.offset, value.type)
        if number not in self._emitted:
            self._emitted[number] = self._copy(self.makers[value], when)
        return self._emitted[number]

    def _copy(self, node: ir.Let | ir.Call | ir.Check | ir.Load, when: LoopPass) -> ir.Value:
        if isinstance(node, ir.Check):
            return self.value(node.condition, when)
        (original,), moved = ir.results(node), with_operands(node, lambda operand: self.value(operand, when))
        copy = ir.Var(original.type, original.hint)
        if isinstance(node, ir.Load):
            assert isinstance(moved, ir.Load)
            guard = self.joined("or", [self.is_made(node, each) for each in self.passes])
            self.emit(ir.Load(copy, moved.place._replace(guard=guard), node.span))
            self.settled[node] = copy
        elif isinstance(moved, ir.Call):
            self.emit(replace(moved, results=(copy,)))
        else:
            assert isinstance(moved, ir.Let)
            self.emit(replace(moved, result=copy))
        if not self.paths[node] or isinstance(node, ir.Load):
            self.copies.append((original, copy))
        return copy

    def place(self, node: Transfer, when: LoopPass, guard: ir.Value) -> ir.Place:
        place = node.place
        indices = tuple(self.value(index, when) for index in place.indices)
        block = None if place.block is None else self.value(place.block, when)
        return place._replace(indices=indices, guard=guard, block=block)

    def is_reached(self, node: ir.Statement, when: LoopPass) -> ir.Value:
        tests = ((self.value(condition, when), truth) for condition, truth in self.paths[node])
        return self.joined("and", [test if truth else self.negated(test) for test, truth in tests])

    def is_made(self, node: Transfer, when: LoopPass) -> ir.Value:
        return self.joined("and", [self.is_reached(node, when), self.value(node.place.guard, when)])

    def joined(self, op: ir.Op, tests: Iterable[ir.Value]) -> ir.Value:
        """Equal tests give the same object."""
        neutral: ir.Value = ir.Const(op == "and", Scalar.BOOL)
        return functools.reduce(functools.partial(self._logic, op), dict.fromkeys(tests), neutral)

    def negated(self, test: ir.Value) -> ir.Value:
        return self._logic("not", test)

    def remnant(self, node: ir.Statement) -> ir.Statement:
        """What is left of a statement in the loop."""
        if node in self.settled:
            return ir.Let(ir.results(node)[0], "cast", (self.settled[node],), node.span)
        return node

    def _logic(self, op: ir.Op, *operands: ir.Value) -> ir.Value:
        if (op, operands) not in self._emitted:
            self._emitted[op, operands] = self.test(op, *operands)
        return self._emitted[op, operands]
