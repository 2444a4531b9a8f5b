"""Turns a refusal into words."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence

from oxide.compiler.ir import nodes as ir
from oxide.compiler.prover.addresses import LEAST_GRID
from oxide.compiler.prover.advice import Advice
from oxide.compiler.prover.relevance import Touch, distributed, narrowest_scope, writes
from oxide.compiler.prover.verdicts import Conflict, Quantity, RaceSide, Scenario
from oxide.errors import Diagnostic, Note, Span


def _place(coordinates: Sequence[int]) -> str:
    return f"({','.join(map(str, coordinates))})"


def _block(place: Sequence[int]) -> str:
    return f"block {_place(place) if any(place[1:]) else place[0]}"


def _done(node: Touch) -> str:
    if isinstance(node, ir.Atomic):
        return "updated atomically" if writes(node) else "read atomically"
    return "written" if writes(node) else "read"


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


class RaceReport:
    def __init__(self, kernel: ir.Function, scenario: Scenario, refusal: Conflict) -> None:
        self.kernel, self.refusal = kernel, refusal
        statements = list(ir.walk(kernel.body))
        first, second = statements[refusal.first.statement], statements[refusal.second.statement]
        assert isinstance(first, Touch) and isinstance(second, Touch)
        self.first, self.second, self.array = first, second, first.place.array
        self.causes = [statements[position] for position in refusal.causes]
        self.same_block = refusal.first.block == refusal.second.block
        self.cluster = kernel.cluster or (1, 1, 1)
        self.same_cluster = self._corner(refusal.first) == self._corner(refusal.second)
        self.advice = Advice(kernel, scenario, refusal, first, second)

    def _corner(self, party: RaceSide) -> list[int]:
        """The first block of a party's cluster."""
        return [index - index % extent for index, extent in zip(party.block, self.cluster, strict=False)]

    def _element(self) -> str:
        indices, holder = self.refusal.element, ""
        if self.array in distributed(self.kernel):
            rank, indices, (width, height, _) = indices[0], indices[1:], self.cluster
            within = (rank % width, rank // width % height, rank // (width * height))
            holder = f" of {_block([*map(operator.add, self._corner(self.refusal.first), within)])}"
        if declared := self.array.declared:
            rest, inner = indices[0] * self.array.element.size // declared.element.size, list[int]()
            for length in reversed(declared.constant_shape[1:]):
                rest, inner = rest // length, [rest % length, *inner]
            indices = (rest, *inner)
        return f"`{self.array.name}[{', '.join(map(str, indices))}]`{holder}"

    def diagnostic(self) -> Diagnostic:
        notes = []
        if self.first.span != self.second.span:
            notes.append(Note(f"it is {_done(self.first)} here", self.first.span))
        if self.refusal.doubt:
            return self._unproved(notes)
        if self.causes:
            notes.append(Note("whether they meet depends on this value, which could be anything", self.causes[0].span))
        launch = self.refusal.launch
        if sizes := [f"{self._name(quantity)} is {value}" for quantity, value in launch if quantity[0] != LEAST_GRID]:
            notes.append(Note(f"that is in a launch where {_listed(sizes)}"))
        for (kind, _, axis), blocks in launch:
            if kind == LEAST_GRID:
                notes.append(Note(f"the race needs a large grid, of at least {blocks} blocks along {'xyz'[axis]}"))
        message = f"{self._meeting('may both' if self.causes else 'both')}: {self._accesses()}, {self._disorder()}"
        group = "block" if self.same_block else "cluster" if self.same_cluster else "grid"
        fix = self._fix(self.advice.for_race(group))
        return Diagnostic("oxide-race", message, self.second.span, fix, tuple(notes))

    def _meeting(self, both: str) -> str:
        one, other = self.refusal.first, self.refusal.second
        threads = " and ".join(f"thread {_place(party.thread)} of {_block(party.block)}" for party in (one, other))
        if self.same_block:
            threads = f"threads {_place(one.thread)} and {_place(other.thread)} of {_block(one.block)}"
        return f"{threads} {both} reach {self._element()}"

    def _accesses(self) -> str:
        if self.first is self.second:
            return f"{_done(self.first)} by each on {self._line(self.first.span)}"
        first, second = (f"{_done(node)} on {self._line(node.span)}" for node in (self.first, self.second))
        return f"{second}, {first} in a later iteration of the loop" if self.refusal.backwards else f"{first}, {second}"

    def _line(self, span: Span) -> str:
        return f"line {span.line}" + ("" if span.filename == self.second.span.filename else f" of {span.filename}")

    def _disorder(self) -> str:
        if scope := narrowest_scope(self.first, self.second):
            return f'and `scope="{scope}"` does not reach another {scope}'
        if isinstance(self.first, ir.Atomic) and isinstance(self.second, ir.Atomic):
            return "and atomics of different widths are not atomic to each other"
        if self.first.place.unsafe != self.second.place.unsafe:
            return "and only one of the two is under `ox.unsafe`"
        if self.same_cluster and self.first is self.second and not self.refusal.backwards:
            return "with nothing to order them"
        if self.same_cluster:
            return f"with no `{'block' if self.same_block else 'cluster'}.sync()` between"
        group = "cluster" if self.kernel.cluster else "block"
        return f"and a {group}'s barrier cannot order two {group}s"

    def _name(self, quantity: Quantity) -> str:
        kind, parameter, position = quantity
        if kind in ("block", "grid"):
            return f"`{kind}.dim.{'xyz'[position]}`"
        for array in self.kernel.arrays:
            if (kind == "shape" and array.parameter == parameter) or (kind == "dynamic_length" and array.dynamic):
                return f"`len({array.name})`" if len(array.shape) == 1 else f"`{array.name}.shape[{position}]`"
        hint = next(variable.hint for variable, source in self.kernel.inputs if source == quantity)
        return f"`{hint}`" if hint else f"argument {parameter + 1}"

    def _declarations(self) -> Iterator[str]:
        """What the decorator could say, to rule out the launches in question."""
        chosen, unknown = self.refusal.launch, self.refusal.doubt == "budget"
        if any(quantity[0] == "block" for quantity, _ in chosen):
            yield "if the kernel is right only for some shape of block, declare it with `@ox.kernel(block=...)`"
        inputs = [
            self._name(quantity)
            for quantity, value in chosen
            if quantity[0] in ("scalar", "unknown") or (quantity[0] == "shape" and not value and not unknown)
        ]
        if inputs:
            yield f"if it is right only for some values of {_listed(inputs)}, say which with `@ox.kernel(requires=...)`"

    def _fix(self, fixes: Iterable[str]) -> str:
        return "; or ".join([*fixes, *self._declarations(), *self.advice.waiver()])

    def _unproved(self, notes: list[Note]) -> Diagnostic:
        doubt = self.refusal.doubt
        culprits = (node for node in self.causes if doubt != "operation" or not isinstance(node, ir.Loop))
        culprit = next(culprits, None)
        if doubt == "budget":
            notes.append(Note("the prover used up its budget on this pair"))
        elif doubt == "size":
            notes.append(Note("the kernel has too many such pairs with no barrier between for the prover to take on"))
        elif doubt == "barrier":
            masked = isinstance(culprit, ir.Collective) and culprit.mask is not None
            why = "this barrier names its lanes" if masked else "some threads may miss this barrier"
            notes.append(Note(f"{why}, so the prover does not count on it", culprit.span if culprit else None))
        else:
            what = "this loop" if doubt == "loop" else "this value"
            reason = f"the prover cannot follow {what} exactly, so cannot rule out that {self._meeting('both')}"
            notes.append(Note(reason, culprit.span if culprit else None))
        message = f"cannot prove that two threads never meet at an element of `{self.array.name}`: {self._accesses()}"
        fix = self._fix(self.advice.for_doubt(culprit))
        return Diagnostic("oxide-unproved", message, self.second.span, fix, tuple(notes))
