"""What a kernel's code suggests about the arguments and launches that it was written for.

These are guesses that steer the strategies. Nothing here bears on safety: a wrong guess gives a fault, never a race.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from oxide.compiler.analysis.grids import constant_grid
from oxide.compiler.analysis.linear import Linear, LinearForms
from oxide.compiler.analysis.ssa import UseDef
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Scalar


class _Axis(NamedTuple):
    op: str
    """One of `ir.GEOMETRY`, or `origin` for `block_idx * block_dim`."""
    axis: int


class Coverage(NamedTuple):
    """How far along an array's axis each block gets, as the block's index along one axis of the grid grows."""

    length: ir.Source
    axis: int
    elements: Fraction
    per_thread: bool
    """Whether `elements` is for each thread of the block, or for the whole block."""


class Lookup(NamedTuple):
    """An array whose elements index an axis."""

    length: ir.Value
    guarded: bool
    """The kernel tests them against an upper bound, so it is meant to cope with any that are out of range."""
    sentinels: frozenset[int | ir.Source]
    """The constants and scalars that it tests them for, which need not be in range. A test for negatives gives -1."""


class Target(NamedTuple):
    """An axis that the elements of a `Distinct` or an `Offsets` lead into."""

    length: ir.Value
    scale: Fraction
    """How far along it each unit of an element goes."""
    factor: ir.Source | None = None
    """A length or scalar that multiplies the scale."""


class _RoughForms(LinearForms):
    """An atom may also be an `_Axis` or an `ir.Source`, and a quotient is taken to be exact."""

    def expand(self, node: ir.Let, depth: int) -> Linear | None:
        if node.op in ir.GEOMETRY:
            return Linear(0, {_Axis(node.op, _constant(node.operands[0])): 1})
        a, b = self.of(node.operands[0], depth), self.of(node.operands[-1], depth)
        if node.op in ("floordiv", "shr") and not b.terms and b.constant > 0:
            return a.times(1 / Fraction(b.constant if node.op == "floordiv" else 1 << min(int(b.constant), 64)))
        for axis in range(3) if node.op == "mul" and len(a.terms) == len(b.terms) == 1 else ():
            factors, parts = {**a.terms, **b.terms}, (_Axis("block_idx", axis), _Axis("block_dim", axis))
            if factors.keys() == set(parts) and a.constant == b.constant == 0:
                return Linear(0, {_Axis("origin", axis): factors[parts[0]] * factors[parts[1]]})
        return super().expand(node, depth)


class Survey:
    def __init__(self, kernel: ir.Function) -> None:
        self.kernel = kernel
        self.sources: dict[ir.Value, ir.Source] = dict(kernel.inputs)
        self._code = UseDef(kernel.body)
        self._statements = statements = self._code.statements
        self._forms = _RoughForms(self._code)
        self._forms.known.update((variable, Linear(0, {source: 1})) for variable, source in kernel.inputs)
        self._form, self._causes = self._forms.of, functools.cache(self._find_causes)

        self.warp = ir.warp_multiple(kernel)[0]
        """What the number of threads in a block must be a multiple of."""
        self.block = kernel.block
        self.block_axes = self._axes_of("thread_idx")
        self.grid_axes = self._axes_of("block_idx")
        self.strided: set[int] = set()
        """The axes of the grid along which a loop covers everything, however few blocks there are."""
        self.guarded = False
        """Whether threads past the end of the data are tested for."""
        self.reaches: list[Coverage] = []
        self.thread_lengths: dict[ir.Source, int] = {}
        """Array axes that a thread's index within its block runs along."""
        self.block_hint: dict[int, int] = {}
        """The lengths of the shared arrays that it runs along."""
        self.links: list[list[ir.Source]] = []
        """Lengths and scalars that bound one and the same index, the surest first."""
        self.fixed: dict[ir.Source, int] = {}
        """Lengths that the indices themselves imply, as in `point[i, 2]`."""
        self.looked_up: set[ir.Source] = set()
        """Lengths of the axes that data indexes."""
        self.lookups: dict[int, Lookup] = {}
        self.claims = {array.parameter: array.claim for array in kernel.arrays if array.claim}
        self.targets: dict[int | None, set[Target]] = defaultdict(set)
        """By the position of each of those."""
        self.steering: set[object] = set()
        """The scalars, and the positions of the arrays, that indices and the bounds of loops depend on."""
        self.counts: set[object] = set()
        """Those that the bounds of loops depend on."""
        self.thresholds: set[float] = set()
        """Constants that data is compared with."""
        self.loaded: set[int | None] = set()
        self.atomics: dict[int | None, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        """For each array, the operations at each byte offset in an element."""

        self._groups: dict[object, list[ir.Source]] = defaultdict(list)
        self._indexing_axes: set[int] = set()
        self._bounded: set[int] = set()
        self._signed: set[int] = set()
        self._in_bounds: set[int] = set()
        self._initial: dict[ir.Var, ir.Value] = {}
        self._sentinels: dict[int, set[int | ir.Source]] = defaultdict(set)
        self._unprotected: set[object] = set()
        for node in statements:
            self._follow(node)
        self._read_comparisons()
        for node in statements:
            for place in ir.places(node):
                self._read_access(node, place)
                self._read_targets(place)
        # Collectives read every axis to number the threads, which does not mean that the kernel expects them all.
        self.block_axes &= {0, *self.grid_axes, *self._indexing_axes}
        self.links = [list(dict.fromkeys(group)) for group in self._groups.values()]
        self.fixed = {length: n for length, n in self.fixed.items() if length not in self._unprotected}

    @functools.cached_property
    def needs_sanitizer(self) -> bool:
        """Whether the kernel can go wrong in a way that neither the prover nor a bounds check stops."""
        places = (place for node in self._statements for place in ir.places(node))
        waived = any(isinstance(node, ir.Collective) and node.unsafe for node in self._statements)
        return waived or any(p.unsafe or (p.array.space == "shared" and not p.array.trusted) for p in places)

    def _axes_of(self, op: str) -> set[int]:
        read = {_constant(node.operands[0]) for node in self._code.lets.values() if node.op == op}
        return read & set(range(self.kernel.witness_rank))

    def _find_causes(self, value: ir.Value) -> set[object]:
        """The inputs, the axes of the launch and the arrays (by position) that flow into a value."""
        opaque = ir.Load | ir.Atomic | ir.Loop
        statements, variables = self._code.slice([value], lambda n: () if isinstance(n, opaque) else ir.operands(n))
        causes: set[object] = {self.sources[variable] for variable in variables if variable in self.sources}
        causes.update(node.place.array.parameter for node in statements if isinstance(node, ir.Load | ir.Atomic))
        geometry = (node for node in statements if isinstance(node, ir.Let) and node.op in ir.GEOMETRY)
        return causes.union(_Axis(node.op, _constant(node.operands[0])) for node in geometry)

    def _follow(self, node: ir.Statement) -> None:
        if isinstance(node, ir.Let):
            self._form(node.result)  # In order, so that no chain is too long to follow.
        if not isinstance(node, ir.Loop):
            return
        starts = list(zip(node.label.parameters, node.initial, strict=True))
        self._initial.update(starts)
        if counter := node.counter:
            starts.append((counter.variable, counter.start))
            self._note_axes(self._form(counter.start))
            self.counts.update(*(self._causes(bound) for bound in counter[1:]))
            self.steering |= self.counts
            # A counter stands for its last value, which ties what it indexes to where it stops.
            stop = self._form(counter.stop)
            if all(isinstance(atom, ir.Source) for atom in stop.terms):
                self._forms.known[counter.variable] = stop.plus(Linear(-1))
        for variable, start in starts:
            if moving := _moving(self._form(start)):
                self._forms.known[variable] = self._form(start)
                if _Axis("grid_dim", moving[0].axis) in self._causes(variable):
                    self.strided.add(moving[0].axis)

    def _read_comparisons(self) -> None:
        used = {value for node in self._statements if not isinstance(node, ir.Check) for value in ir.operands(node)}
        pairs = [
            (node.op, node.operands)
            for node in self._code.lets.values()
            if node.op in ("lt", "le", "eq", "ne", "inbounds") and node.result in used
        ]
        pairs += [("lt", (counter.variable, counter.stop)) for counter in self._code.counters.values()]
        bounds: dict[object, list[ir.Source]] = defaultdict(list)
        for op, pair in pairs:
            for index, bound in (pair, pair[::-1]):
                form = self._form(index)
                if self._read_test(op, index, bound):
                    continue
                if isinstance(bound, ir.Const) and any(isinstance(cause, int) for cause in self._causes(index)):
                    self.thresholds.add(bound.value)
                if _moving(form) and not isinstance(bound, ir.Const):
                    self.guarded = True
                    self.steering |= self._causes(bound)
                if (source := _lone(self._form(bound))) and not _lone(form) and (key := _key(form)):
                    bounds[key].append(source)
        for index_key, found in bounds.items():
            # Beside a length, a scalar is more likely a place within the data than its end.
            self._groups[index_key] += [source for source in found if source.kind == "shape"] or found[:1]

    def _read_test(self, op: str, index: ir.Value, bound: ir.Value) -> bool:
        """Note what an element is tested for. It is true if that is a scalar sentinel, which is no length."""
        if (position := self._loaded_from(index)) is None:
            return False
        source = self.sources.get(self._uncast(bound))
        if op == "inbounds":
            self._in_bounds.add(position)
        if op not in ("eq", "ne"):
            if op != "inbounds" and isinstance(bound, ir.Const) and bound.value <= 1:
                self._signed.add(position)
                self._sentinels[position].add(-1)
            else:
                self._bounded.add(position)
        elif not bound.type.is_integer:
            return False
        elif isinstance(bound, ir.Const):
            self._sentinels[position].add(int(bound.value))
        elif source and source.kind in ("scalar", "shape"):
            self._sentinels[position].add(source)
            return source.kind == "scalar"
        return False

    def _loaded_from(self, value: ir.Value) -> int | None:
        """The position of the array of which an integer is an element."""
        node = self._code.makers.get(value := self._uncast(value))
        return node.place.array.parameter if isinstance(node, ir.Load) and value.type.is_integer else None

    def _read_access(self, node: ir.Statement, place: ir.Place) -> None:
        array = place.array
        if isinstance(node, ir.Load):
            self.loaded.add(array.parameter)
        elif isinstance(node, ir.Atomic):
            self.atomics[array.parameter][place.offset].add(node.op)
        for index, length in zip(place.indices, array.shape, strict=True):
            form, causes = self._form(index), self._causes(index)
            self.steering |= causes
            self._read_lookup(index, length)
            self._note_axes(Linear(0) if array.trusted else form)
            alone = _axes(form, "thread_idx") if len(form.terms) == 1 and not form.constant else []
            own = alone[0].axis if alone else None
            if array.parameter is None:
                if own is not None and array.space == "shared" and isinstance(length, ir.Const) and not array.trusted:
                    self.block_hint.setdefault(own, int(length.value))
                continue
            source = self.sources[length]
            if (extent := self._extent(index)) is not None:
                self.fixed[source] = max(extent, self.fixed.get(source, 0))
                continue
            self._unprotected.add(source)
            if own is not None:
                self.thread_lengths[source] = own
            if any(isinstance(cause, int) for cause in causes):
                self.looked_up.add(source)
            if key := _key(form):
                self._groups[key] += [*filter(None, [_lone(form)]), source]
            for atom in _moving(form):
                self.reaches.append(Coverage(source, atom.axis, Fraction(abs(form.terms[atom])), atom.op == "origin"))

    def _read_targets(self, place: ir.Place) -> None:
        if not self.claims or place.array.claim:
            return
        for index, length in zip(place.indices, place.array.shape, strict=True):
            for position, scale, factor in self._claimed_in(index):
                self.targets[position].add(Target(length, scale, factor))

    def _claimed_in(self, index: ir.Value) -> Iterator[tuple[int, Fraction, ir.Source | None]]:
        """The claimed elements that an index is a sum of multiples of. A counter stands for where it starts."""
        for atom, scale in self._form(index).terms.items():
            if not isinstance(atom, ir.Var) or scale <= 0:
                continue
            pair = self._code.operands("mul", atom)
            clamped = self._code.operands("max", atom) or self._code.operands("select", atom)[1:]
            inner: list[tuple[ir.Value, ir.Source | None]] = [(option, None) for option in clamped]
            inner += [(a, by) for a, b in (pair, pair[::-1]) if (by := _lone(self._form(b)))] if pair else []
            inner += [(self._code.counters[atom].start, None)] if atom in self._code.counters else []
            inner += [(self._initial[atom], None)] if atom in self._initial else []
            if (position := self._loaded_from(atom)) is not None and position in self.claims:
                yield position, Fraction(scale), None
            for value, factor in inner:
                yield from ((at, scale * more, factor or by) for at, more, by in self._claimed_in(value))

    def absent(self, position: int) -> tuple[int, ...]:
        """The negative numbers that a `Distinct` may hold: any, unless one would be used as an index untested."""
        tested = self._sentinels[position] | (self.lookups[position].sentinels if position in self.lookups else set())
        if position in self._signed or not self.targets[position]:
            return -1, -1, -1, -2, -128
        return tuple(n for n in tested if isinstance(n, int) and n < 0) or (-1,) * (position in self._in_bounds)

    def _note_axes(self, form: Linear) -> None:
        self._indexing_axes |= {atom.axis for atom in _axes(form, "thread_idx")}

    def _uncast(self, value: ir.Value) -> ir.Value:
        while inner := self._code.operands("cast", value):
            (value,) = inner
        return value

    def _read_lookup(self, index: ir.Value, length: ir.Value) -> None:
        """An index may be an element, or a choice between one and a safe index, as in `max(label, 0)`."""
        value = self._uncast(index)
        clamped = self._code.operands("max", value)
        for option in clamped or self._code.operands("select", value) or [value]:
            if (position := self._loaded_from(option)) is not None:
                sentinels = frozenset(self._sentinels[position] | ({-1} if clamped else set()))
                self.lookups.setdefault(position, Lookup(length, position in self._bounded, sentinels))

    def _extent(self, index: ir.Value) -> int | None:
        """One more than the greatest value of an index, if no argument's size changes that."""
        value, (greatest, terms) = self._uncast(index), self._form(index)
        if value.type is Scalar.U8 and isinstance(value, ir.Var):
            return 256
        node = self._code.lets.get(value)
        if node and node.op in ("mod", "and") and isinstance(node.operands[1], ir.Const):
            extent = _constant(node.operands[1]) + (node.op == "and")
            return extent if 0 < extent <= 1 << 16 else None
        highest = {_Axis("thread_idx", axis): threads - 1 for axis, threads in enumerate(self.block or ())}
        for axis, blocks in enumerate(constant_grid(self.kernel) if not self.guarded else ()):
            highest |= {_Axis("block_idx", axis): blocks - 1} if blocks else {}
        greatest += sum(max(terms.get(atom, 0), 0) * most for atom, most in highest.items())
        return int(greatest) + 1 if terms.keys() <= highest.keys() and 0 <= greatest < 1 << 16 else None


def _constant(value: ir.Value) -> int:
    assert isinstance(value, ir.Const)
    return int(value.value)


def _axes(form: Linear, *ops: str) -> list[_Axis]:
    return [atom for atom in form.terms if isinstance(atom, _Axis) and atom.op in ops]


def _moving(form: Linear) -> list[_Axis]:
    """The atoms that differ from block to block."""
    return _axes(form, "block_idx", "origin")


def _key(form: Linear) -> frozenset[tuple[object, Fraction]]:
    """Equal for indices that differ only by a constant or by a place within the block."""
    return functools.reduce(Linear.without, _axes(form, "thread_idx"), form).key or form.key


def _lone(form: Linear) -> ir.Source | None:
    """The length or scalar that an index runs up to, if it is no more than that."""
    match list(_key(form)):
        case [(ir.Source(kind="shape" | "scalar") as source, factor)] if factor == 1:
            return source
    return None
