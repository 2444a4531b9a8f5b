"""The usual forms of an address that races: a row that overruns, a loaded index, a segment and a running sum.

Each has a cure of its own. No verdict rests on this.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover.dependence import Axis, Influences
from oxide.compiler.prover.relevance import Touch
from oxide.compiler.prover.verdicts import Conflict
from oxide.compiler.types import Claim, Scalar

LEAST_GRID = "least_grid"
"""The kind of a quantity in a conflict's `launch` that says how many blocks the race needs along an axis."""
_MOVES = ("cast", "uniform", "add", "sub", "select", "min", "max")


class Overrun(NamedTuple):
    """`row * length + column`, where the column comes from the thread's place along one axis and has no bound."""

    total: ir.Let
    product: ir.Let
    length: ir.Value
    axis: int


class Loaded(NamedTuple):
    """A parameter whose elements would keep two threads apart, if a claim held of them."""

    array: ir.Array
    claim: Claim
    bounded: bool = True
    """Whether the index already stays below the next element."""


def differing(refusal: Conflict) -> set[Axis]:
    """The coordinates in which the two threads differ."""
    one, other = refusal.first, refusal.second
    places = zip(one.thread + one.block, other.thread + other.block, strict=True)
    axes = [(index, axis) for index in ("thread_idx", "block_idx") for axis in range(3)]
    return {axis for axis, (a, b) in zip(axes, places, strict=False) if a != b}


class AddressParts:
    """That of one of a refusal's accesses."""

    def __init__(self, depends: Influences, access: Touch, refusal: Conflict) -> None:
        self._depends, self._access, self._refusal = depends, access, refusal
        self._differing = differing(refusal)

    def _reached(self, values: Collection[ir.Value], through: Collection[str]) -> list[ir.Value]:
        """Some values and, the nearest first, those that flow into them by some operations, labels and counters."""
        found, depends = dict.fromkeys(pending := list(values)), self._depends
        for value in pending:
            parts = depends.incoming.get(value, [])[: 1 if value in depends.counters else None]
            if (node := depends.lets.get(value)) and node.op in through:
                parts = [*node.operands[:1]] if node.op == "sub" else [*node.operands[node.op == "select" :]]
            elif isinstance(maker := depends.makers.get(value), ir.Collective) and maker.op in through:
                parts = [maker.operands[0]]
            pending += [part for part in dict.fromkeys(parts) if part not in found]
            found.update(dict.fromkeys(parts))
        return pending

    def _makers(self, values: Collection[ir.Value], through: Collection[str]) -> list[ir.Statement]:
        return [node for value in self._reached(values, through) if (node := self._depends.makers.get(value))]

    def _terms(self, value: ir.Value) -> list[ir.Value]:
        """What it is the sum of."""
        parts, operands = self._reached([value], ["add", "cast"]), self._depends.operands
        return [x for x in parts if not (operands("add", x) or operands("cast", x))]

    def _varies(self, *values: ir.Value) -> bool:
        """Whether the two threads may have different ones."""
        counted = any(isinstance(node, ir.Loop) for node in self._depends.sources(values))
        return counted or not self._differing or not self._differing.isdisjoint(self._depends.axes(values))

    def _is_plain(self, value: ir.Value) -> bool:
        sums = ("add", "mul", "cast", *ir.GEOMETRY)
        nodes = self._depends.sources([value])
        return all(isinstance(node, ir.Loop) or (isinstance(node, ir.Let) and node.op in sums) for node in nodes)

    def overrun(self) -> Overrun | None:
        depends = self._depends
        tests = (depends.lets.get(test) for test in self._reached(depends.steering(self._access), ["and", "not"]))
        bounds = [node.operands for node in tests if node and node.op in ("lt", "inbounds")]
        collapsed = any(quantity[0] in ("scalar", "shape") and not value for quantity, value in self._refusal.launch)
        for total in self._makers(self._access.place.indices, ["add", "mul", "cast"]):
            if not isinstance(total, ir.Let) or total.op != "add":
                continue
            terms = self._terms(total.result)
            for product in (node for x in terms if (node := depends.lets.get(x)) and node.op == "mul"):
                rest = [x for x in terms if x is not product.result]
                along = depends.axes(rest)
                if len(axes := {axis for _, axis in along}) != 1 or not all(map(self._is_plain, rest)):
                    continue
                for row, length in (product.operands, product.operands[::-1]):
                    guarded = any(bound == length and depends.axes([x]) == along for x, bound in bounds)
                    if (
                        ("block_idx", *axes) in along
                        and (collapsed or along & self._differing)
                        and self._varies(row)
                        and axes.isdisjoint(axis for _, axis in depends.axes([row]))
                        and not (self._varies(length) or depends.axes([length]) or guarded)
                    ):
                        return Overrun(total, product, length, *axes)
        return None

    def loaded(self) -> Loaded | None:
        depends, place = self._depends, self._access.place

        def candidates(index: ir.Value, through: Collection[str]) -> Iterator[ir.Load]:
            for node in self._makers([index], through):
                if isinstance(node, ir.Load) and self._varies(*node.place.indices):
                    array, kind = node.place.array, node.place.array.element
                    is_vector = array.parameter is not None and array.access == "read" and len(array.shape) == 1
                    if is_vector and isinstance(kind, Scalar) and kind.is_integer:
                        yield node

        deciding = depends.sources([*place.indices, place.guard, *depends.steering(self._access)])
        for index in place.indices:
            terms = self._terms(index)
            for load in candidates(index, (*_MOVES, "shuffle")):
                array = load.place.array
                others = (node for node in deciding if isinstance(node, ir.Load) and node.place.array is array)
                if any(node.place.indices != load.place.indices for node in others):
                    return None if array.claim else Loaded(array, "offsets")
                if sum(x in depends.counters or bool(depends.axes([x])) or self._varies(x) for x in terms) > 1:
                    return None if array.claim == "distinct" else Loaded(array, "offsets", bounded=False)
            for load in candidates(index, ("cast", "uniform", "shuffle", "add", "mul")):
                return None if load.place.array.claim else Loaded(load.place.array, "distinct")
        return None

    def amount(self) -> ir.Scan | ir.Atomic | None:
        """The scan or atomic add that gives the index, if what it adds may be negative."""
        for node in self._makers(self._access.place.indices, (*_MOVES, "mul", "shuffle")):
            if isinstance(node, ir.Scan) and node.operator == "add":
                given = node.terms[0]
            elif isinstance(node, ir.Atomic) and node.op == "add":
                given = node.operands[0]
            else:
                continue
            tested = self._reached(self._depends.steering(node), ["and", "not", "lt", "le", "cast"])
            parts = self._reached([given], ["cast", "add", "mul", "min", "select"])
            if any(map(self._is_open, parts)) and not any(x in tested for x in parts if isinstance(x, ir.Var)):
                return node
        return None

    def _is_open(self, value: ir.Value) -> bool:
        """Whether it has a sign, and is a difference, an element or a scalar argument."""
        maker = self._depends.makers.get(value)
        if value.type.kind != "signed" or isinstance(value, ir.Const) or value in self._depends.counters:
            return False
        if isinstance(maker, ir.Let):
            loads = (node for node in self._depends.sources([value]) if isinstance(node, ir.Load))
            return maker.op in ("sub", "neg") and not any(load.place.array.claim == "offsets" for load in loads)
        if isinstance(maker, ir.Load):
            return maker.place.array.claim != "offsets"
        return maker is None and ".shape" not in value.hint
