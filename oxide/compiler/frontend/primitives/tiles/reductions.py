"""Reducing each row or each column of a tile: within a thread, then across lanes, and then across warps.

**Why the result is one tile.** Every copy of a result comes from the same terms, joined in the same order by a function
that cannot tell threads apart. Padding comes after the last real element of a line, so of two parts it is only the
later that can be all padding, and the earlier then stands for both. No identity is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from oxide.compiler.frontend import comparison, operators
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.tiles import conversions, elementwise, kinds
from oxide.compiler.frontend.primitives.tiles.kinds import Registers, RegisterTile, TileShape
from oxide.compiler.frontend.promotion import convert, promote, real_as_held, working
from oxide.compiler.frontend.registry import method
from oxide.compiler.frontend.values import Handle, Number, Static, Value, describe
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.layouts import Digit, RegisterLayout, spread
from oxide.compiler.operations.tiles import extreme
from oxide.compiler.types import Scalar
from oxide.lang import warp

_MOST_PARTIALS = 64
"""That a thread reads from other warps. Past it, the threads share the joining and exchange once more."""


class _Reduction:
    """It works along rows. `symmetric` says that `join` commutes to the bit."""

    def __init__(
        self, frame: Frame, what: str, work: Scalar, join: Callable[[Number, Number], Value], symmetric: bool
    ) -> None:
        self.frame, self.b, self.what, self.work = frame, frame.builder, what, work
        self.join, self.symmetric = join, symmetric
        self.used: list[ir.Value] = []

    def joined(self, earlier: ir.Value, later: ir.Value, has_later: ir.Value, has_row: ir.Value) -> ir.Value:
        b, work = self.b, self.work
        numbers = Number(earlier, work), Number(later, work)
        result, outside = elementwise.pure(
            b, lambda: self.join(*numbers), self.what, lambda: b.test("and", has_row, has_later)
        )
        self.used += (value for value in outside if value not in (earlier, later))
        if promote(b, [result, numbers[0]]) is not work:
            message = f"{self.what} gives {describe(result)} for two of {work}"
            raise b.error("oxide-type", message, f"convert the tile first, with .astype({result.type})")
        return b.select(has_later, convert(b, result, work).value, earlier)

    def within_warps(
        self, values: Sequence[ir.Value], layout: RegisterLayout, sides: tuple[int, int] | None
    ) -> list[ir.Value]:
        """The total of a warp's part of each row, alike in the lanes that share it."""
        b, edges, totals = self.b, conversions.Edges(self.b, layout, sides), []
        rows: dict[int, list[tuple[int, ir.Value]]] = {}
        for (row, column), value in zip(layout.offsets, values, strict=True):
            rows.setdefault(row, []).append((column, value))
        for row, terms in rows.items():
            has_row = edges.before(0, row)
            while len(terms) > 1:
                # Pairwise, which both rounds less and leaves more to do at once.
                pairs = zip(terms[::2], terms[1::2], strict=False)
                joined = [(at, self.joined(x, y, edges.before(1, later), has_row)) for (at, x), (later, y) in pairs]
                terms = [*joined, *terms[len(terms) & ~1 :]]
            total, done = terms[0][1], 0
            for bit in layout.lane_bits(1):
                distance = Number(ir.Const(bit, Scalar.I64), Scalar.INT, constant=True)
                other = self.frame.call(Static(warp.shuffle_xor), Number(total, self.work), distance)
                both, has_later = [total, real_as_held(b, other).value], edges.before(1, 0)
                if has_later != ir.TRUE:
                    has_later = edges.before(1, 0, conversions.this_thread(b) & ~done | bit)
                if not self.symmetric or has_later != ir.TRUE:
                    is_first = (conversions.this_thread(b) & bit).equals(0).value
                    both = [b.select(is_first, x, y) for x, y in (both, both[::-1])]
                total, done = self.joined(both[0], both[1], has_later, has_row), done | bit
            totals.append(total)
        return totals

    def rows(
        self, values: Sequence[ir.Value], layout: RegisterLayout, result: RegisterLayout, sides: tuple[int, int] | None
    ) -> Sequence[ir.Value]:
        """Each row's total, in the layout `result`."""
        b, totals, held = self.b, self.within_warps(values, layout, sides), layout.collapsed(1)
        split = next((digit for digit in layout.warps if digit.across and digit.base > 1), None)
        if split and sides:
            # The warps' totals are a tile with a column for each warp that holds any of the row.
            count = min(split.base, -(-sides[1] // split.across))
            warps = (
                Digit(d.base, 0, 1) if d == split else own for d, own in zip(layout.warps, held.warps, strict=True)
            )
            partial, held = held._replace(warps=tuple(warps)), result
            if result.size * count > _MOST_PARTIALS:
                held = spread(sides[0], kinds.warps(b) or 1).transposed()
            gathered = held._replace(registers=(Digit(count, 0, 1), *held.registers))
            partials = conversions.relaid(b, totals, partial, gathered, (sides[0], count))
            totals = self.within_warps(partials, gathered, (sides[0], count))
        return conversions.relaid(b, totals, held, result, sides and (sides[0], 1))

    def of(self, source: RegisterTile, axis: int, kind: Scalar) -> Value:
        """A tile of this element type, whose length along the axis is 1."""
        b, work = self.b, self.work
        kinds.together(b, [source.mark])
        shape = TileShape(source.shape.rows, ir.ONE) if axis else TileShape(ir.ONE, source.shape.columns)
        layout, result, sides = source.shape.layout(b), shape.layout(b), source.shape.exact(b)
        if not axis:
            layout, result, sides = layout.transposed(), result.transposed(), sides and sides[::-1]
        totals = self.rows([convert(b, number, work).value for number in source.numbers(b)], layout, result, sides)
        kinds.together(b, self.used)
        return kinds.tile(b, kind, shape, [convert(b, Number(total, work), kind).value for total in totals])


def _sum(frame: Frame, self: Handle, what: str, axis: int) -> Value:
    """Narrow integers and 8-bit floats widen, as they do in `block.sum`."""
    source = kinds.in_registers(frame.builder, self, what)
    kind = Scalar.INT if not source.element.is_float and source.element.bits < 32 else source.element
    kind = Scalar.F32 if kind.is_float8 else kind
    work = working(kind) if kind.is_float else kind
    add = functools.partial(operators.binary, frame, "+")
    return _Reduction(frame, what, work, add, symmetric=True).of(source, axis, kind)


def _extreme(frame: Frame, self: Handle, what: str, axis: int, greatest: bool) -> Value:
    b = frame.builder
    source = kinds.in_registers(b, self, what)
    work = working(source.element) if source.element.is_float else source.element

    def join(x: Number, y: Number) -> Value:
        if work is Scalar.F32:
            return Number(b.apply(extreme(greatest), x.value, y.value), work)
        ahead = comparison.compare(b, ">" if greatest else "<", x, y).value
        return Number(b.select(b.test("or", ahead, comparison.compare(b, "!=", x, x).value), x.value, y.value), work)

    return _Reduction(frame, what, work, join, symmetric=work is not Scalar.F64).of(source, axis, source.element)


def _reduce(frame: Frame, self: Handle, what: str, axis: int, function: Value) -> Value:
    source, join = kinds.in_registers(frame.builder, self, what), functools.partial(frame.call, function)
    return _Reduction(frame, what, source.element, join, symmetric=False).of(source, axis, source.element)


def _register(line: str, axis: int) -> None:
    method(Registers, f"{line}_sum")(lambda frame, self: _sum(frame, self, f"{line}_sum", axis))
    method(Registers, f"{line}_max")(lambda frame, self: _extreme(frame, self, f"{line}_max", axis, greatest=True))
    method(Registers, f"{line}_min")(lambda frame, self: _extreme(frame, self, f"{line}_min", axis, greatest=False))
    method(Registers, f"{line}_reduce")(
        lambda frame, self, function, /: _reduce(frame, self, f"{line}_reduce's function", axis, function)
    )


_register("row", 1)
_register("column", 0)
