"""`s.view(u32)` and `s.reshape(4, 8)`: a shared or local array as other elements, or in another shape.

The result is a view of an *alias*: all the declared array's bytes as one axis, counted in units of the new element's
alignment. Every axis of the view is a range of that one, and an element lies at the sum of them. The first is fixed.
It holds the offset, and its length is 1 if all the checks here passed, and otherwise 0.

So a result covers just the bytes of the view that it came from, or nothing. `lower/aliases.py` then makes one array of
each declared array and its aliases, before any rule sees them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from oxide.compiler.frontend import signatures, views
from oxide.compiler.frontend.builder import Builder, literally
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.promotion import as_index
from oxide.compiler.frontend.type_arguments import element_named
from oxide.compiler.frontend.values import AxisRange, Tuple, Value, View, describe, integer
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Element
from oxide.lang.slices import MAX_RANK
from oxide.tuples import NamedTuple

_BEYOND_ANY_SIZE = 1 << 30
"""No shared or local array has this many elements, and the product of two such numbers does not wrap."""


class _Strided(NamedTuple):
    """An axis."""

    length: ir.Value
    stride: ir.Value


class _Placement:
    """Where a view lies in its declared array, in units of its element's alignment."""

    def __init__(self, b: Builder, view: View, method: str) -> None:
        self.b, self.view, self.array = b, view, view.arrays[0]
        for array in view.arrays:
            # Where mypy checks a device function by itself, a parameter stands for any array.
            stands_in = b.entry.open_cluster and array.parameter is not None and array.access != "disjoint"
            if array.space not in ("shared", "local") and not stands_in:
                message = f"only a shared or local array has `.{method}()`, and `{array.name}` is a {describe(view)}"
                raise b.error("oxide-type", message, f"call `.{method}()` on the host, and give the kernel the result")
        if len(view.arrays) > 1:
            message = f"`.{method}()` needs one array, and this is one of several, chosen at run time"
            raise b.error("oxide-unsupported", message, f"call `.{method}()` on each, and then choose")
        self.name = f"`{literally(self.array.name)}`"
        self.valid = views.check_prefix(b, view)
        element = self.array.element
        strides: list[ir.Value] = [integer(1 if self.array.declared else element.size // element.alignment).value]
        for length in reversed(self.array.shape[1:]):
            strides.insert(0, b.index_op("mul", strides[0], length))
        self.offset: list[tuple[ir.Value, ir.Value]] = []
        """Products, whose sum it is."""
        self.axes: list[_Strided] = []
        for axis, base in enumerate(view.order(0)):
            part, stride = views.range_or_whole(b, view, axis), ir.ZERO if base is None else strides[base]
            self.offset.append((part.start, stride))
            stride = b.index_op("mul", stride, part.step)
            if axis < len(view.prefix):
                self.offset.append((view.prefix[axis], stride))
            else:
                self.axes.append(_Strided(part.length, stride))

    def demand(self, condition: ir.Value, message: str, fix: str, *details: ir.Value) -> None:
        """An error if it is known not to hold, and otherwise a check."""
        if condition == ir.FALSE:
            shown = [detail.value if isinstance(detail, ir.Const) else "so many" for detail in details]
            raise self.b.error("oxide-type", message.format(*shown), fix)
        self.valid = self.b.test("and", self.valid, self.b.check(condition, "value", message, *details))

    def divides(self, value: ir.Value, divisor: int) -> ir.Value:
        b, mask = self.b, divisor - 1
        excess = b.index_op("mod", value, divisor) if divisor & mask else b.index_op("and", value, mask)
        return b.test("eq", excess, ir.ZERO)

    def total(self, products: Sequence[tuple[ir.Value, ir.Value]]) -> ir.Value:
        total: ir.Value = ir.ZERO
        for pair in products:
            total = self.b.index_op("add", total, self.b.index_op("mul", *pair))
        return total

    def rescaled(self, products: Sequence[tuple[ir.Value, ir.Value]], element: Element, what: str) -> ir.Value:
        """A distance in units of another element's alignment. Terms that plainly divide stay plain products."""
        b, old, new = self.b, self.array.element.alignment, element.alignment
        if new <= old:
            return b.index_op("mul", self.total(products), old // new)
        ratio = new // old
        exact = [(n, by) for n, by in products if isinstance(by, ir.Const) and by.value % ratio == 0]
        rest = self.total([pair for pair in products if pair not in exact])
        message = f"{what} of {self.name}, which is not a multiple of {new}, as {literally(str(element))} needs"
        nbytes = b.index_op("mul", self.total(products), old)
        self.demand(self.divides(rest, ratio), message, f"pad or move it to a multiple of {new} bytes", nbytes)
        scaled = [(n, b.index_op("floordiv", by, ratio)) for n, by in exact]
        return self.total([*scaled, (b.index_op("floordiv", rest, ratio), ir.ONE)])

    def result(self, element: Element, offset: ir.Value, axes: Sequence[_Strided]) -> View:
        b, declared = self.b, self.array.declared or self.array
        if (declared, element) not in b.memo:
            alias = dataclasses.replace(declared, element=element, shape=(ir.ZERO,), strides=(ir.ONE,))
            b.memo[declared, element] = View((dataclasses.replace(alias, declared=declared),))
        made = b.memo[declared, element]
        assert isinstance(made, View)
        first = AxisRange(offset, b.select(self.valid, ir.ONE, ir.ZERO), ir.ZERO)
        ranges = (first, *(AxisRange(ir.ZERO, *axis) for axis in axes))
        orders = ((0,) * len(ranges),)
        return self.view._replace(arrays=made.arrays, prefix=(ir.ZERO,), owner=None, orders=orders, ranges=ranges)


def as_elements(frame: Frame, view: View, dtype: Value) -> View:
    b, memory = frame.builder, _Placement(frame.builder, view, "view")
    old, new = memory.array.element, signatures.stored(element_named(frame, dtype, "the argument of `.view()`"))
    *outer, last = memory.axes
    if new.size != old.size:
        neighbours = b.test("eq", last.stride, integer(old.size // old.alignment).value)
        message = f"the elements on the last axis of this view of {memory.name} are not neighbours in memory"
        memory.demand(neighbours, message, "call `.view()` first, and then take the step, the column or `.T`")
        nbytes = b.index_op("mul", last.length, old.size)
        message = f"{{0}} bytes of {memory.name} do not divide into {literally(str(new))}, which has {new.size}"
        memory.demand(memory.divides(nbytes, new.size), message, f"make it a multiple of {new.size} bytes long", nbytes)
    else:
        outer.append(last)
    offset = memory.rescaled(memory.offset, new, "this view starts at byte {0}")
    axes = [_Strided(n, memory.rescaled([(ir.ONE, by)], new, "a row takes {0} bytes")) for n, by in outer]
    if new.size != old.size:
        axes.append(_Strided(b.index_op("floordiv", nbytes, new.size), integer(new.size // new.alignment).value))
    return memory.result(new, offset, axes)


def in_shape(frame: Frame, view: View, given: Sequence[Value]) -> View:
    b, memory = frame.builder, _Placement(frame.builder, view, "reshape")
    sizes = given[0].items if len(given) == 1 and isinstance(given[0], Tuple) else given
    if not 1 <= len(sizes) <= MAX_RANK:
        raise b.error("oxide-type", f"an array has 1 to {MAX_RANK} axes, not {len(sizes)}", "merge some of them")
    lengths = [as_index(b, size, "a shape") for size in sizes]

    old = [axis for axis in memory.axes if axis.length != ir.ONE] or memory.axes
    step = stride = old[-1].stride
    size: ir.Value = ir.ONE
    for axis in reversed(old):
        follows = b.test("or", b.test("eq", axis.stride, stride), b.test("le", axis.length, ir.ONE))
        message = f"the rows of this view of {memory.name} do not follow each other in memory"
        memory.demand(follows, message, "call `.reshape()` first, and then take the range or `.T`")
        stride, size = b.index_op("mul", stride, axis.length), b.index_op("mul", size, axis.length)

    missing = next((k for k, n in enumerate(lengths) if n == integer(-1).value), None)
    product: ir.Value = ir.ONE
    for length in (length for k, length in enumerate(lengths) if k != missing):
        possible = b.test("inbounds", length, integer(_BEYOND_ANY_SIZE).value)
        memory.demand(possible, "an axis cannot have length {0}", "give -1 for at most one axis", length)
        product = b.index_op("min", b.index_op("mul", product, length), _BEYOND_ANY_SIZE)
    if missing is not None:
        lengths[missing] = b.index_op("floordiv", size, product)
        fits = b.test("and", b.test("lt", ir.ZERO, product), b.test("eq", b.index_op("mod", size, product), ir.ZERO))
    else:
        fits = b.test("eq", size, product)
    message = f"{{0}} elements of {memory.name} cannot take a shape of {'a multiple of ' * (missing is not None)}{{1}}"
    memory.demand(fits, message, "give lengths whose product is its size, or take a range of it first", size, product)

    axes = []
    for length in reversed(lengths):
        axes.append(_Strided(b.index_op("max", length, 0), step))
        step = b.index_op("mul", step, length)
    return memory.result(memory.array.element, memory.total(memory.offset), axes[::-1])
