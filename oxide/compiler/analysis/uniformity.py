"""Which threads reach each statement together.

A statement's *reach* is the widest group (see `variation.py`) of which all threads or none run it, in each iteration of
the loops around it. A condition narrows the reach of its arms. A jump narrows that of all that it skips, later
iterations included, until its label, where the threads meet again; the values that they bring there vary as the jumps
did.

**Memory.** An array that the kernel never writes gives equal values at equal indices. So does one that the race prover
covers, to threads that make the load together: a write that one of them sees and another does not is separated from the
two loads by no barrier, and so races with one. The prover in turn assumes that barriers converge, which is no circle,
because a run's first race or divergence cannot rest on an earlier one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Set
from typing import TypeAlias

from oxide.compiler.analysis import variation
from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.analysis.variation import Variation, exactly
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.nodes import BLOCK, CLUSTER, GRID, THREAD, WARP, group_level
from oxide.compiler.types import Dim3, Scalar
from oxide.tuples import NamedTuple

_VARYING = Variation(THREAD)


class Geometry(NamedTuple):
    """What is known of a block's threads. The default is true of every block."""

    thread_idx: tuple[Variation, ...] = (_VARYING,) * 3
    block_dim: tuple[Variation, ...] = (Variation(GRID),) * 3
    threads: int = BLOCK
    """At most this many."""

    @staticmethod
    def of_block(shape: Dim3) -> Geometry:
        threads = math.prod(shape)
        indices = (
            exactly(*(rank // math.prod(shape[:axis]) % shape[axis] for rank in range(threads))) for axis in range(3)
        )
        return Geometry(tuple(indices), tuple(map(exactly, shape)), threads)

    @staticmethod
    def of_axes(axes: frozenset[int], multiple: int) -> Geometry:
        """Any block whose other axes are 1, and whose size is a multiple of a power of two up to 32."""
        lanes = multiple if len(axes) == 1 else 1
        index, length = Variation(lanes, lanes, tuple(range(lanes))), Variation(GRID, lanes)
        return Geometry(
            tuple(index if axis in axes else exactly(0) for axis in range(3)),
            tuple(length if axis in axes else exactly(1) for axis in range(3)),
        )


class Reach(NamedTuple):
    level: int
    cause: ir.If | ir.Loop | None = None
    """The condition, or the loop's bounds, that made it no wider. With none, it is the operands of a `converge`."""
    jump: ir.Jump | None = None
    """By which some threads left, if the statement is not simply under `cause`."""


class Uniformity(NamedTuple):
    """Code that cannot run is left out."""

    collectives: dict[ir.Convergent, Reach]
    iterations: dict[ir.Loop, Reach]
    """The reach of the top of each loop."""
    accesses: dict[ir.Statement, int]
    """The widest group that makes each load, or each store to a local array, together and with one value."""


def analyse(
    kernel: ir.Function, geometry: Geometry, given: Mapping[ir.Var, Variation], positive: Set[ir.Var] = frozenset()
) -> Uniformity:
    """`given` holds what is already known of some variables, and `positive` those known to be above zero."""
    analysis = _UniformityWalker(kernel, geometry, given, positive)
    # What is assumed of loops and local arrays starts hopeful and only narrows, so this ends.
    while analysis.changed:
        analysis.changed = False
        analysis.body(kernel.body, Reach(GRID), GRID)
    return analysis.result


_Departures: TypeAlias = dict[ir.Label, Reach]
"""The narrowest reach of the jumps to each label outside some code."""


def _narrowest(*reaches: Reach) -> Reach:
    return min(reaches, key=lambda reach: reach.level)


def _merge(departures: _Departures, more: _Departures) -> None:
    for label, reach in more.items():
        departures[label] = _narrowest(departures.get(label, reach), reach)


class _Arrival(NamedTuple):
    values: tuple[ir.Value, ...]
    level: int
    iteration_level: int
    """The reach of the top of the innermost loop around the jump."""


class _UniformityWalker:
    def __init__(
        self, kernel: ir.Function, geometry: Geometry, given: Mapping[ir.Var, Variation], positive: Set[ir.Var]
    ) -> None:
        self.geometry, self.given, self.positive = geometry, given, positive
        self.cluster = kernel.cluster or (1, 1, 1)
        self.result = Uniformity({}, {}, {})
        self.changed = True
        self.values = {variable: Variation(GRID) for variable, _ in kernel.inputs}
        self.arrivals: dict[ir.Label, list[_Arrival]] = {}
        self.locals: dict[ir.Array, int] = {}
        """The level of all that is stored in each local array."""
        code = UseDef(kernel.body)
        statements, self.operands = code.statements, code.operands
        self.written = {node.place.array for node in statements if isinstance(node, ir.Store | ir.Atomic)}
        self.exposed = {array for call in ir.find(kernel.body, ir.Call) for array in call.written}
        """Arrays that raw code may write at any moment."""
        self.barriers_match = not any(ir.is_sync(node) and node.unsafe for node in statements)

    def get(self, value: ir.Value) -> Variation:
        if isinstance(value, ir.Const):
            return Variation(GRID) if value.type.is_float else exactly(int(value.value))
        return self.given.get(value) or self.values[value]

    def agreement(self, *values: ir.Value) -> int:
        return min((self.get(value).agreement for value in values), default=GRID)

    def under(self, reach: Reach, level: int, cause: ir.If | ir.Loop | None) -> Reach:
        level = BLOCK if self.geometry.threads <= level < BLOCK else level
        whole_cluster = level == BLOCK and self.cluster == (1, 1, 1)
        return _narrowest(reach, Reach(CLUSTER if whole_cluster else level, cause))

    def body(self, body: ir.Body, entry: Reach, iteration_level: int) -> _Departures:
        departures: _Departures = {}
        reach = entry
        for node in body:
            match node:
                case ir.If():
                    leaving, continues = self.branch(node, reach, iteration_level)
                case ir.Block():
                    leaving, continues = self.block(node, reach, iteration_level)
                case ir.Loop():
                    leaving, continues = self.loop(node, reach), True
                case ir.Jump():
                    self.arrivals.setdefault(node.label, []).append(_Arrival(node.values, reach.level, iteration_level))
                    leaving, continues = {node.label: reach._replace(jump=reach.jump or node)}, False
                case _:
                    self.statement(node, reach)
                    continue
            _merge(departures, leaving)
            if not continues:
                break
            reach = _narrowest(reach, *departures.values())
        if len(departures) == 1 and not ir.falls_through(body):
            # By whatever paths, all the threads that came in go to one place.
            return {label: entry._replace(jump=entry.jump or left.jump) for label, left in departures.items()}
        return departures

    def branch(self, node: ir.If, reach: Reach, iteration_level: int) -> tuple[_Departures, bool]:
        condition = self.get(node.condition)
        arms = [arm for truth, arm in ((1, node.then), (0, node.otherwise)) if condition.constant in (None, truth)]
        departures: _Departures = {}
        for arm in arms:
            _merge(departures, self.body(arm, self.under(reach, condition.agreement, node), iteration_level))
        return departures, any(map(ir.falls_through, arms))

    def block(self, node: ir.Block, reach: Reach, iteration_level: int) -> tuple[_Departures, bool]:
        self.arrivals[node.label] = []
        departures = self.body(node.body, reach, iteration_level)
        departures.pop(node.label, None)
        if not self.arrivals[node.label]:
            return departures, False
        self.values.update(zip(node.label.parameters, self.brought(node.label), strict=True))
        return departures, True

    def brought(self, label: ir.Label) -> list[Variation]:
        arrivals, variations = self.arrivals[label], []
        for position, parameter in enumerate(label.parameters):
            first, *others = dict.fromkeys(arrival.values[position] for arrival in arrivals)
            # One variable is the same by any path, but not in any iteration.
            choice = min(arrival.level if others else arrival.iteration_level for arrival in arrivals)
            joined = self.get(first)
            for value in (first, *others):
                joined = variation.either(parameter.type, joined, self.get(value), choice)
            variations.append(joined)
        return variations

    def widen(self, parameter: ir.Var, arriving: Variation, choice: int) -> None:
        old = self.values.get(parameter)
        self.values[parameter] = variation.either(parameter.type, old or arriving, arriving, choice)
        self.changed |= old is not None and self.values[parameter] != old

    def loop(self, node: ir.Loop, entry: Reach) -> _Departures:
        top = _narrowest(entry, self.result.iterations.get(node, entry))
        if node.counter:
            top = self.under(top, self.count(node.counter), node)
        for parameter, initial in zip(node.label.parameters, node.initial, strict=True):
            self.widen(parameter, self.get(initial), top.level)
        self.arrivals[node.label] = []
        departures = self.body(node.body, top, top.level)
        departures.pop(node.label, None)
        if self.arrivals[node.label]:
            for parameter, arriving in zip(node.label.parameters, self.brought(node.label), strict=True):
                self.widen(parameter, arriving, top.level)
        self.result.iterations[node] = _narrowest(top, *departures.values())
        self.changed |= self.result.iterations[node].level < top.level
        return departures

    def count(self, counter: ir.Counter) -> int:
        """The level of whether an iteration is taken."""
        start, stop, step = map(self.get, counter[1:])
        index = self.values[counter.variable] = variation.stepped(start, step)
        sign = step.constant or int(counter.step in self.positive)
        tests = [(index, stop)] * (sign >= 0) + [(stop, index)] * (sign <= 0)
        return min(step.agreement, *(variation.apply("lt", Scalar.BOOL, Scalar.I64, test).agreement for test in tests))

    def statement(self, node: ir.Statement, reach: Reach) -> None:
        result = _VARYING
        match node:
            case ir.Let():
                result = self.let(node)
            case ir.Check():
                result = self.get(node.condition)
            case ir.Call() if node.op.effect == "pure" and not node.places:
                result = Variation(self.agreement(*node.operands))
            case ir.Load():
                result = Variation(min(self.contents(node.place, reach), self.agreement(*ir.operands(node))))
                self.result.accesses[node] = self.under(reach, result.agreement, None).level
            case ir.Store() if node.place.array.space == "local":
                level = THREAD if node.place.silenced else min(reach.level, self.agreement(*ir.operands(node)))
                self.store_locally(node.place.array, level)
                self.result.accesses[node] = self.under(reach, level, None).level
            case ir.Clear():
                self.store_locally(node.array, reach.level)
            case ir.Collective(op="converge"):
                self.result.collectives[node] = self.under(reach, self.agreement(*node.operands), None)
            case ir.Collective() | ir.Reduce() | ir.Scan():
                self.result.collectives[node] = reach
                self.values.update({x: Variation(self.shared_result(node, k)) for k, x in enumerate(ir.results(node))})
                return
        self.values.update(dict.fromkeys(ir.results(node), result))

    def let(self, node: ir.Let) -> Variation:
        operands = tuple(map(self.get, node.operands))
        match node.op:
            case "thread_idx":
                return self.geometry.thread_idx[operands[0].offsets[0]]
            case "block_dim":
                return self.geometry.block_dim[operands[0].offsets[0]]
            case "block_idx":
                return Variation(CLUSTER if self.cluster[operands[0].offsets[0]] == 1 else BLOCK)
            case "uniform":
                vouched = operands[1].offsets[0]
                return operands[0] if operands[0].agreement >= vouched else Variation(vouched)
            case "sub" if node.result.type.is_integer and (rest := self.other("add", *node.operands)):
                return self.get(rest)
            case "floordiv" if self.is_block_index(*node.operands):
                return Variation(BLOCK)
            case "floordiv" if self.counts_clusters(*node.operands):
                return Variation(CLUSTER)
            case "sub" if self.is_first_block(*node.operands):
                return Variation(CLUSTER)
        return variation.apply(node.op, node.result.type, node.operands[-1].type, operands)

    def other(self, op: ir.Op, result: ir.Value, operand: ir.Value) -> ir.Value | None:
        """The `x` for which `result` is `op(x, operand)` or `op(operand, x)`."""
        both = self.operands(op, result)
        return both[1 - both.index(operand)] if operand in both else None

    def is_block_index(self, dividend: ir.Value, divisor: ir.Value) -> bool:
        """Whether a quotient is `(block_idx * block_dim + thread_idx) // block_dim`, whatever the block's size."""
        for start, place in itertools.permutations(self.operands("add", dividend), 2):
            axis, block = self.operands("thread_idx", place), self.other("mul", start, divisor)
            if axis and block and self.operands("block_idx", block):
                size = self.geometry.block_dim[self.get(axis[0]).offsets[0]]
                return self.operands("block_dim", divisor) == axis or (size.is_exact and size == self.get(divisor))
        return False

    def block_axis(self, value: ir.Value) -> int | None:
        """The axis along which a value is the block's index, if it is."""
        axis = self.operands("block_idx", value)
        return self.get(axis[0]).constant if axis else None

    def counts_clusters(self, dividend: ir.Value, divisor: ir.Value) -> bool:
        """Whether a quotient is a block's index over a whole number of clusters."""
        axis, blocks = self.block_axis(dividend), self.get(divisor).constant
        return axis is not None and blocks is not None and blocks > 0 and blocks % self.cluster[axis] == 0

    def is_first_block(self, minuend: ir.Value, subtrahend: ir.Value) -> bool:
        """Whether a difference is a block's index less its place in a whole number of clusters."""
        rest = self.operands("mod", subtrahend)
        return bool(rest) and self.counts_clusters(*rest) and self.block_axis(minuend) == self.block_axis(rest[0])

    def store_locally(self, array: ir.Array, level: int) -> None:
        if level < self.locals.get(array, GRID):
            self.locals[array], self.changed = level, True

    def contents(self, place: ir.Place, reach: Reach) -> int:
        """The level of a load at an index that all threads share."""
        array = place.array
        if array in self.exposed or place.silenced:
            return THREAD
        if array.space == "local":
            return self.locals.get(array, GRID)
        copies = GRID if array.space != "shared" else BLOCK if place.block is None else CLUSTER
        if array not in self.written:
            return copies
        proved = array.access == "mutable" and not array.trusted and not place.unsafe and self.barriers_match
        return min(copies, reach.level) if proved else THREAD

    def shared_result(self, node: ir.Convergent, position: int) -> int:
        if isinstance(node, ir.Scan) or node.mask not in (None, ir.Const((1 << WARP) - 1, Scalar.U32)):
            return THREAD
        if isinstance(node, ir.Reduce):
            by = node.operator
            separate = node.group == "warp" and (isinstance(by, str) or by.results[position] is by.parameters[position])
            return max(group_level(node), self.agreement(node.terms[position]) if separate else 0)
        if node.result is None or node.barrier:
            return THREAD
        group, offered = group_level(node), self.agreement(node.operands[0])
        if offered >= group or node.op == "match_any":
            return offered
        if node.op == "shuffle":
            return min(group, self.agreement(node.operands[1]))
        return THREAD if node.op.startswith("shuffle") else group
