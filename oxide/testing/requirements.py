"""`requires` as a list of conditions, and a search that moves drawn values to the nearest ones that meet them.

The search changes one unknown at a time, and tries all its candidates at once as a NumPy array. So it solves whatever
the host can evaluate, products, remainders and bit tricks included, and a smaller draw gives a smaller solution.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oxide.compiler.analysis.grids import declared_grid, without_grid
from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.ir import evaluate
from oxide.compiler.ir import nodes as ir
from oxide.errors import Span

Values = dict[ir.Source, Any]
_STEPS = 60


class Condition(NamedTuple):
    value: ir.Value
    sources: frozenset[ir.Source]
    span: Span


class FreeVariable(NamedTuple):
    """Lengths and scalars that share one value, and the values that the search may give them."""

    sources: tuple[ir.Source, ...]
    candidates: NDArray[Any]


class Requirements:
    def __init__(self, kernel: ir.Function) -> None:
        self._inputs = dict(kernel.inputs)
        self._steps: list[ir.Let] = []
        self._arrivals: dict[ir.Label, list[tuple[ir.Value, tuple[ir.Value, ...]]]] = defaultdict(list)
        self._required: list[tuple[ir.Value, Span]] = []
        self._span = kernel.span
        self._grid = declared_grid(kernel)
        self._flatten(without_grid(kernel).preamble, ir.TRUE)
        self._code = UseDef(tuple(self._steps))
        self.conditions = [part for value, span in self._required for part in self._conjuncts(value, span)]
        self.sources = frozenset[ir.Source]().union(*(condition.sources for condition in self.conditions))
        read = self._code.slice(self._grid, ir.operands).variables
        self.grid_sources = frozenset(source for variable, source in self._inputs.items() if variable in read)
        """What a declared grid is computed from."""
        self._constants = {x for step in self._steps for x in step.operands if isinstance(x, ir.Const)}
        self.constants = sorted({constant.value for constant in self._constants})
        self.has_remainder = any(step.op == "mod" for step in self._steps)

    def _step(self, op: ir.Op, *operands: ir.Value) -> ir.Value:
        self._steps.append(ir.Let(result := ir.Var(operands[-1].type), op, operands, self._span))
        return evaluate.fold(op, result.type, operands) or result

    def _flatten(self, body: ir.Body, reached: ir.Value) -> ir.Value:
        """Turn branches into selections. Takes and returns the condition under which control is there."""
        for node in body:
            match node:
                case ir.Let():
                    self._steps.append(node)
                case ir.Require():
                    self._required.append((self._step("or", self._step("not", reached), node.condition), node.span))
                case ir.If():
                    then = self._flatten(node.then, self._step("and", reached, node.condition))
                    other = self._flatten(node.otherwise, self._step("and", reached, self._step("not", node.condition)))
                    if any(isinstance(inner, ir.Jump) for inner in ir.walk((node,))):
                        reached = self._step("or", then, other)
                case ir.Block():
                    self._flatten(node.body, reached)
                    self._merge(node.label)
                case ir.Jump():
                    self._arrivals[node.label].append((reached, node.values))
                    reached = ir.FALSE
        return reached

    def _merge(self, label: ir.Label) -> None:
        for position, parameter in enumerate(label.parameters):
            *earlier, (_, last) = self._arrivals[label]
            value = last[position]
            for condition, values in reversed(earlier):
                value = self._step("select", condition, values[position], value)
            self._steps.append(ir.Let(parameter, "cast", (value,), self._span))

    def _uncast(self, value: ir.Value) -> ir.Value:
        while (inner := self._code.operands("cast", value)) and inner[0].type.kind == value.type.kind:
            value = inner[0]
        return value

    def _conjuncts(self, value: ir.Value, span: Span) -> list[Condition]:
        both, choice = self._code.operands("and", plain := self._uncast(value)), self._code.operands("select", plain)
        if both or (choice and choice[2] in (ir.FALSE, choice[0])):
            return [part for operand in both or choice[:2] for part in self._conjuncts(operand, span)]
        read = self._code.slice([value], ir.operands).variables
        sources = frozenset(source for variable, source in self._inputs.items() if variable in read)
        return [] if value == ir.TRUE else [Condition(value, sources, span)]

    def equalities(self) -> list[list[ir.Source]]:
        """The pairs of integers that must simply be equal."""
        pairs = [[*map(self._uncast, self._code.operands("eq", self._uncast(c.value)))] for c in self.conditions]
        found = [[s for v, s in self._inputs.items() if v in pair and v.type.is_integer] for pair in pairs]
        return [pair for pair in found if len(pair) == 2]

    def _evaluate(self, values: Mapping[ir.Source, Any]) -> dict[ir.Value, Any]:
        given: dict[ir.Value, Any] = {constant: constant.value for constant in (*self._constants, ir.FALSE)}
        given.update((variable, values.get(source, 0)) for variable, source in self._inputs.items())
        known = {value: evaluate.convert_array(value.type, number) for value, number in given.items()}
        for step in self._steps:
            known[step.result] = evaluate.apply_to_arrays(step.op, step.result.type, [known[x] for x in step.operands])
        return known

    def grid(self, values: Values) -> tuple[int, ...]:
        """The declared one, or nothing."""
        known = self._evaluate(values) if self._grid else {}
        return tuple(int(size.value if isinstance(size, ir.Const) else known[size]) for size in self._grid)

    def broken(self, values: Values) -> Condition | None:
        if not self.conditions:
            return None
        known = self._evaluate(values)
        return next((condition for condition in self.conditions if not known[condition.value]), None)

    def solve(self, values: Values, unknowns: Sequence[FreeVariable]) -> Condition | None:
        """Change the unknowns in `values` until every condition holds. Returns one that it could not mend."""
        chance: random.Random | None = None
        moved: set[tuple[ir.Source, ...]] = set()
        for _ in range(_STEPS):
            if (broken := self.broken(values)) is None:
                return None
            involved = [unknown for unknown in unknowns if broken.sources.intersection(unknown.sources)]
            if not involved:
                break
            # What was just moved stays put, so that a change travels along a chain of conditions.
            moves = [(move, u) for u in involved if u.sources not in moved and (move := self._move(values, u, broken))]
            if moves:
                (*_, value), unknown = min(moves, key=lambda pair: pair[0][:2])
                values.update(dict.fromkeys(unknown.sources, value))
                moved.add(unknown.sources)
                continue
            chance = chance or random.Random(repr(sorted(values.items())))
            moved.clear()
            for unknown in involved:
                plainest = unknown.candidates[np.argsort(abs(unknown.candidates), kind="stable")[:12]]
                values.update(dict.fromkeys(unknown.sources, chance.choice(plainest.tolist())))
        return broken

    def _move(self, values: Values, unknown: FreeVariable, broken: Condition) -> tuple[int, bool, Any] | None:
        """The nearest value that mends a condition and leaves the fewest broken: how many, and whether it is less."""
        candidates, current = unknown.candidates, values[unknown.sources[0]]
        known = self._evaluate(values | dict.fromkeys(unknown.sources, candidates))
        mends = np.broadcast_to(known[broken.value], candidates.shape)
        if not mends.any():
            return None
        others = np.broadcast_to(sum(1 - known[c.value].astype(int) for c in self.conditions), candidates.shape)
        fewest = others[mends].min()
        best = candidates[mends & (others == fewest)]
        value = best[np.argmin(np.nan_to_num(abs(best - float(current))))].item()
        # Growing is preferred, since shrinking ends at the empty arrays that meet nearly any condition.
        return int(fewest), value < current, value
