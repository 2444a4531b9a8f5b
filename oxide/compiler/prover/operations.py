"""The value of each of the IR's variables in one symbolic thread.

An integer is kept only up to a multiple of its type's modulus, which `+`, `-` and `*` respect, and is wrapped when
something looks at it. What the prover does not follow, floats included, is an unknown function of whatever it was
computed from, so that it stays the same in two threads that must agree on it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set

import numpy as np

from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.evaluate import to_bits
from oxide.compiler.operations.bits import BREV, CLZ, POPC
from oxide.compiler.prover import arithmetic, terms
from oxide.compiler.prover.relevance import is_proved, sums
from oxide.compiler.prover.terms import FALSE, TRUE, Kind, Symbol, Term, const
from oxide.compiler.prover.world import World
from oxide.compiler.types import Scalar

_MOST_MONOMIALS = 64
_MOST_DEGREE = 8
_MOST_TABLE = 1 << 16
_STRUCTURE = frozenset({"sum", "mul", "ite", "le", "eq", "not", "all", "any", "apply"})


def ingredients(values: Iterable[Term], hidden: Set[Symbol] = frozenset()) -> tuple[Term, ...]:
    """Atoms that determine some values, given the launch and the `hidden` symbols.

    An atom such as `thread // 32` is kept whole, since more threads agree on it than on its parts.
    """
    found: set[Term] = set()
    seen: set[Term] = set()
    pending = list(values)
    while pending:
        term = pending.pop()
        if term in seen or not terms.varies(term):
            continue
        seen.add(term)
        if (term.args and term.op in _STRUCTURE) or not hidden.isdisjoint(term.symbols):
            pending.extend(term.args)
        else:
            found.add(term)
    return terms.ordered(found)


def typed(term: Term, kind: Scalar) -> Term:
    """An integer as the term that stands for a variable of this type."""
    return term >= 1 if kind.is_bool else term


class Values:
    def __init__(self, world: World) -> None:
        self.world = world
        self.variables = {variable: typed(term, variable.type) for variable, term in world.inputs.items()}
        self.iterations: list[Term] = []
        """Which iteration each enclosing loop is on, unless it is unrolled."""
        self.unwrapped: set[tuple[Term, Scalar]] = set()
        """Loop variables that cannot wrap on an iteration that is reached, whatever their intervals say."""
        self.made: list[Symbol] = []
        self.probing = 0
        """How many of the enclosing loops have placeholders for their variables."""

    def loose(self, value: ir.Value) -> Term:
        """A value, which if it is an integer may be off by a multiple of its type's modulus."""
        if isinstance(value, ir.Var):
            return self.variables[value]
        if value.type.is_bool:
            return TRUE if value.value else FALSE
        return const(to_bits(value.type, value.value) if value.type.is_float else int(value.value))

    def exact(self, value: ir.Value) -> Term:
        return self.wrap(self.loose(value), value.type)

    def wrap(self, term: Term, kind: Scalar) -> Term:
        if not kind.is_integer or (term, kind) in self.unwrapped:
            return term
        return self.world.overflow.wrap(term, kind)

    def symbol(self, kind: Kind, low: int, high: int, origin: ir.Statement) -> Symbol:
        if kind == "data" and self.world.relevance.trust.silence and not self.probing and _is_opaque(origin):
            kind = "approximate"
        self.made.append(Symbol(f"{kind}{len(self.made)}", kind, low, high, origin))
        return self.made[-1]

    def _description(self, result: ir.Var, bounds: tuple[int, int] | None = None) -> tuple[Kind, int, int]:
        low, high = (0, 1 << 64) if result.type.is_float else bounds or (result.type.low, result.type.high)
        return "data" if result in self.world.from_data else "approximate", low, high

    def unknown(
        self, result: ir.Var, origin: ir.Statement, arguments: Iterable[Term], bounds: tuple[int, int] | None = None
    ) -> Term:
        """A value of which nothing is known, but that equal arguments give an equal value."""
        symbol = self.symbol(*self._description(result, bounds), origin)
        return typed(symbol(*(terms.as_integer(term) for term in arguments if terms.varies(term))), result.type)

    def own(self, result: ir.Var, origin: ir.Statement, bounds: tuple[int, int] | None = None) -> Term:
        """A value that may differ for each thread, each time."""
        return self.unknown(result, origin, (*self.iterations, *self.world.block_idx, *self.world.thread_idx), bounds)

    def own_integer(self, result: ir.Var, origin: ir.Statement, bounds: tuple[int, int]) -> Term:
        """The same as an integer, whose arguments are the variables that say whose it is."""
        whose = (*self.iterations, *self.world.block_idx, *self.world.thread_idx)
        return self.symbol(*self._description(result, bounds), origin)(*filter(terms.varies, whose))

    def group(self, level: int) -> list[Term]:
        """What tells the thread's group of some level from the others."""
        world = self.world
        group = {ir.BLOCK: world.block_idx, ir.CLUSTER: world.cluster_idx, ir.GRID: []}.get(level)
        return [*world.block_idx, world.warp_group(level)] if group is None else group

    def _agreed(
        self, result: ir.Var, origin: ir.Statement, level: int, *more: Term, bounds: tuple[int, int] | None = None
    ) -> Term:
        """A value that each group of a level agrees on each time."""
        return self.unknown(result, origin, (*self.iterations, *self.group(level), *more), bounds)

    def _derived(self, result: ir.Var, origin: ir.Let | ir.Call, bounds: tuple[int, int] | None = None) -> Term:
        return self.unknown(result, origin, ingredients(map(self.loose, origin.operands)), bounds)

    def choose(self, result: ir.Var, origin: ir.Statement, condition: Term, then: Term, otherwise: Term) -> Term:
        if result.type.is_float and not condition.is_const and then is not otherwise:
            return self.unknown(result, origin, ingredients([condition, then, otherwise]))
        return terms.ite(condition, then, otherwise)

    def let(self, node: ir.Let) -> Term:
        if node.op in ir.GEOMETRY:
            axes: list[Term] = getattr(self.world, node.op)
            return axes[self.loose(node.operands[0]).low]
        if node.op == "uniform":
            value = self.loose(node.operands[0])
            if not any(symbol.kind in ("data", "approximate") for symbol in value.symbols):
                return value
            return self._agreed(node.result, node, self.loose(node.operands[1]).low)
        if node.op == "select":
            return self.choose(node.result, node, *map(self.loose, node.operands))
        if any(value.type.is_float for value in (node.result, *node.operands)):
            return self._derived(node.result, node)
        if node.op in ("cast", "bitcast"):
            return self._cast(node)
        if node.result.type.is_bool:
            return self._test(node)
        return self._integer(node) or self._derived(node.result, node)

    def _cast(self, node: ir.Let) -> Term:
        (value,), kind = node.operands, node.result.type
        if kind.is_bool:
            return ~terms.equal(terms.as_integer(self.exact(value)), 0)
        return terms.as_integer(self.exact(value) if kind.bits > value.type.bits else self.loose(value))

    def _test(self, node: ir.Let) -> Term:
        operands = [self.exact(value) for value in node.operands]
        if node.op == "not":
            return ~operands[0]
        a, b = operands
        if node.op in ("and", "or"):
            return a & b if node.op == "and" else a | b
        a, b = terms.as_integer(a), terms.as_integer(b)
        match node.op:
            case "lt":
                return a < b
            case "le":
                return a <= b
            case "inbounds":
                return (a >= 0) & (a < b)
            case "eq":
                return terms.equal(a, b)
        return ~terms.equal(a, b)

    def _integer(self, node: ir.Let) -> Term | None:
        first, second = node.operands[0], node.operands[-1]
        match node.op:
            case "add":
                return self.loose(first) + self.loose(second)
            case "sub":
                return self.loose(first) - self.loose(second)
            case "neg":
                return -self.loose(first)
            case "not":
                return -self.loose(first) - 1
            case "mul":
                return _product(self.loose(first), self.loose(second))
            case "shl":
                return _product(self.loose(first), arithmetic.power_of_two(self.exact(second)))
        a, b = self.exact(first), self.exact(second)
        if node.op == "shr":
            shifted = arithmetic.floordiv(a, arithmetic.power_of_two(b))
            return terms.ite((a < 0) & ((b < 0) | (b > 63)), const(-1), shifted)
        return _BINARY[node.op](a, b)

    def call(self, node: ir.Call) -> list[Term]:
        row, bounds = node.op, node.bounds
        if row.effect != "pure" or node.places:
            return [self.own(result, node, bounds) for result in node.results]
        if any(value.type.is_float for value in (*node.results, *node.operands)):
            return [self._derived(result, node, bounds) for result in node.results]
        operands = [terms.as_integer(self.exact(value)) for value in node.operands]
        if row in (BREV, POPC, CLZ):
            bits = node.operands[0].type.bits
            unsigned = arithmetic.mod(operands[0], const(1 << bits))
            if row == BREV:
                return [arithmetic.reverse(unsigned, bits)]
            return [arithmetic.bit_count(unsigned) if row == POPC else -arithmetic.bit_length(unsigned) + bits]
        signature = tuple(value.type for value in (*node.results, *node.operands))
        found = []
        for position, result in enumerate(node.results):
            description = self._description(result, bounds)
            function = self.world.function((row, signature, position, description), "call", *description, node)
            found.append(typed(function(*operands), result.type))
        return found

    def element(self, node: ir.Load | ir.Atomic, result: ir.Var) -> Symbol:
        """The function that gives the elements of an array that the kernel does not write."""
        array, kind = node.place.array, result.type
        description = self._description(result, (0, kind.high) if array.claim == "offsets" else None)
        return self.world.function((array, node.place.offset, kind), array.name, *description, node)

    def load(self, node: ir.Load | ir.Atomic, result: ir.Var) -> Term:
        """What an access gives if it is made."""
        place, array, kind = node.place, node.place.array, result.type
        indices = [self.exact(index) for index in place.indices]
        if array in self.world.exposed:
            return self.own(result, node)
        if array.space == "constant" and (entry := _table_entry(array, indices, kind)):
            return entry
        if array.space in ("global", "constant") and array not in self.world.written:
            return typed(self.element(node, result)(*indices), kind)
        if isinstance(node, ir.Load) and is_proved(array) and not place.unsafe:
            # Two threads that make this load at the same point see the same value: a write that one sees and the
            # other does not races with one of them, and the earliest race of a run does not depend on itself.
            block = self.world.block_idx if array.space == "shared" else []
            if place.block is not None:
                block = [*self.world.cluster_idx, self.exact(place.block)]
            return self.unknown(result, node, (*self.iterations, *block, *indices))
        return self.own(result, node)

    def collective(self, node: ir.Convergent, result: ir.Var, bounds: tuple[int, int] | None = None) -> Term:
        if isinstance(node, ir.Reduce) and node.mask is None:
            return self._agreed(result, node, ir.group_level(node), bounds=bounds)
        if not isinstance(node, ir.Collective) or node.unsafe or node.mask is not None or node.group == "grid":
            return self.own(result, node, bounds)
        if node.group == "block":
            return self._agreed(result, node, ir.BLOCK)
        if node.op == "shuffle":
            return self._agreed(result, node, node.width, self.exact(node.operands[1]), bounds=bounds)
        alike = node.op in ("ballot", "all", "any") or node.op.startswith("reduce_")
        return self._agreed(result, node, node.width) if alike else self.own(result, node, bounds)


_BINARY = {
    "floordiv": arithmetic.floordiv,
    "mod": arithmetic.mod,
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "and": arithmetic.bit_and,
    "or": arithmetic.bit_or,
    "xor": arithmetic.bit_xor,
}


def _is_opaque(origin: ir.Statement) -> bool:
    """Whether there may be results that it gives for no contents at all, as two threads cannot both win an exchange."""
    if isinstance(origin, ir.Scan):
        return not sums(origin)
    return isinstance(origin, ir.Atomic) and origin.op != "add"


def _product(a: Term, b: Term) -> Term | None:
    """`a * b`, unless it is too large to be an address, as in a hash."""
    left, right = terms.monomials(a), terms.monomials(b)
    degree = sum(max((len(terms.factors(part)) for part in side), default=0) for side in (left, right))
    return a * b if len(left) * len(right) <= _MOST_MONOMIALS and degree <= _MOST_DEGREE else None


def _table_entry(array: ir.Array, indices: Sequence[Term], kind: Scalar) -> Term | None:
    strides = [int(stride.value) for stride in array.strides if isinstance(stride, ir.Const)]
    if array.element is not kind or kind.is_float or len(strides) != len(indices):
        return None
    if not 0 < len(array.data) // kind.size <= _MOST_TABLE:
        return None
    table = tuple(map(int, np.frombuffer(array.data, kind.dtype).tolist()))
    return typed(arithmetic.lookup(terms.total(zip(strides, indices, strict=True)), table), kind)
