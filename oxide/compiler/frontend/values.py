"""What a Python expression stands for while it is translated. Only the numbers inside reach the IR."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Claim, Scalar, Struct, slice_name
from oxide.errors import Code
from oxide.tuples import NamedTuple

if TYPE_CHECKING:
    from oxide.compiler.frontend.frame import Frame

_FlagClass: TypeAlias = type[enum.Flag]
_Classes: TypeAlias = frozenset[type]


class Number(NamedTuple):
    """A real number or a boolean. A known `int` may exceed 64 bits until it is converted."""

    value: ir.Value
    type: Scalar
    constant: bool = False
    """Made only of literals, globals, closure cells and `Const`: it takes the type of the operand beside it."""
    product: tuple[ir.Value, ir.Value] | None = None
    """The factors, if this is a product that the enclosing expression may fuse with an addition."""
    flag: _FlagClass | None = None
    """The class of an `IntFlag`. It is `IntFlag` itself if the class differs between paths."""
    overriders: _Classes = frozenset()
    """The classes that it may be of which replace a member of `int`, such as `__add__`. See `subclasses.py`."""
    literal: bool = False
    """It is written as `-` and an integer, so as an index it counts from the end."""

    @property
    def known(self) -> bool | int | float | None:
        return self.value.value if isinstance(self.value, ir.Const) else None


class Complex(NamedTuple):
    real: Number
    imag: Number
    type: Scalar


class Tuple(NamedTuple):
    items: tuple[Value, ...]
    is_list: bool | ir.Value = False
    """A constant list never equals a tuple. This is a variable if it differs between paths."""
    cls: Any = None
    """The class of a named tuple."""
    host: object = None
    """The named tuple that this is, if it was made outside the kernel."""

    @property
    def listed(self) -> ir.Value:
        return ir.Const(self.is_list, Scalar.BOOL) if isinstance(self.is_list, bool) else self.is_list


class Record(NamedTuple):
    """A struct."""

    type: Struct
    fields: tuple[Value, ...]
    identities: frozenset[object]
    """The Python objects that this may be. Two records that share one may be the same object."""


class Witness(NamedTuple):
    coordinates: tuple[ir.Value, ...]
    """In NumPy's order."""
    identity: object


class AxisRange(NamedTuple):
    """Index `k` of a view's axis is index `start + k * step` of its array's. `views.py` keeps that in bounds."""

    start: ir.Value
    length: ir.Value
    step: ir.Value


Order: TypeAlias = tuple[int | None, ...]
"""Which axis of its array each axis of a view runs along. `None` is a fixed axis of length 1 that the array lacks."""


class View(NamedTuple):
    """An array or a part of one. Its leading axes may be fixed, by indices that are checked at each access."""

    arrays: tuple[ir.Array, ...]
    """More than one where paths have met. They have one element type."""
    choice: ir.Value = ir.Const(0, Scalar.I64)
    prefix: tuple[ir.Value, ...] = ()
    owner: Witness | None = None
    """The witness that gave the first of the fixed indices."""
    read_only: bool = False
    """It was passed to a parameter annotated `Slice`."""
    block: ir.Value | None = None
    """For a shared array from `cluster.shared`: the rank of the block that holds it. It is checked at each access."""
    orders: tuple[Order, ...] = ()
    """One for each array, or none if the axes are the arrays' own."""
    ranges: tuple[AxisRange | None, ...] = ()
    """One for each axis, or none. `None` is all of the array's axis."""
    merged: bool = False
    """Its ranges have been through a label."""
    proved: int = 0
    """How many of the fixed indices need no check. Only a view that is used at once has any."""

    @property
    def axes(self) -> int:
        """How many there are, with those that are fixed."""
        return len(self.order(0))

    @property
    def rank(self) -> int:
        return self.axes - len(self.prefix)

    @property
    def claim(self) -> Claim | None:
        """The fact that it is declared to have. Any range of an array with one has it too, since steps are positive."""
        claims = {array.claim for array in self.arrays}
        return claims.pop() if len(claims) == 1 and not self.read_only else None

    def order(self, position: int) -> Order:
        return self.orders[position] if self.orders else tuple(range(len(self.arrays[position].shape)))

    def range_of(self, axis: int) -> AxisRange | None:
        return self.ranges[axis] if self.ranges else None

    def with_orders(self, orders: tuple[Order, ...]) -> View:
        own = tuple(tuple(range(len(array.shape))) for array in self.arrays)
        return self._replace(orders=() if orders == own else orders)


class Slot(NamedTuple):
    """What `get_mut` gives: a view with every index fixed."""

    view: View


class Maybe(NamedTuple):
    """`None` on some paths."""

    present: ir.Value
    value: Value
    implied: bool = False
    """For a slot: it is absent only when its index is out of range."""


class Static(NamedTuple):
    """A Python object that is known now: `None`, a string, a module, a class, a function."""

    object: object
    needs: tuple[ir.Value, ...] = ()
    """For a function defined in a kernel, the run-time values in its defaults."""


class Method(NamedTuple):
    """A function together with its first argument."""

    function: Value
    receiver: Value


class Scope(NamedTuple):
    """Emits the code that goes before a loop, and that which goes on every path out of it."""

    enter: Callable[[], None]
    leave: Callable[[], None] | None
    name: str = "a pipeline"


class Iteration(NamedTuple):
    """What a `for` loop can run over: `item(k) for k in range(start, stop, step)`."""

    start: ir.Value
    stop: ir.Value
    step: ir.Value
    item: Callable[[ir.Value], Value]
    unroll: int | None = None
    restartable: bool = True
    """False for Python's iterators, which a second loop would find used up."""
    scope: Scope | None = None
    """With one, the items must be taken once each and in order, so only `for` and `enumerate` accept it."""


class Kind:
    """The type of a `Handle`, and what Python's syntax does to one. Handles of equal kinds can meet.

    Its methods are registered under its class. A hook that gives `None` leaves the refusal to its caller.
    """

    def describe(self) -> str:
        raise NotImplementedError

    def suits(self, frame: Frame, annotation: object) -> bool:
        """Whether a parameter or variable with this annotation may hold it."""
        return False

    def attribute(self, frame: Frame, handle: Handle, name: str) -> Value | None:
        return None

    def operate(self, frame: Frame, symbol: str, *operands: Value) -> Value | None:
        """A unary, binary or comparison operator, among whose operands is a handle of this kind."""
        return None


class Handle(NamedTuple):
    """A value that only some kernels need, such as a tile or a barrier."""

    kind: Kind
    leaves: tuple[ir.Value, ...] = ()


class FieldPath(str):
    """`atomic.field` gives a `Method` that binds one to an array. Only an atomic can use that."""

    __slots__ = ()


class Formatted(NamedTuple):
    value: Value
    conversion: str
    """The letter after `!`, if any."""
    specification: str


class Text(NamedTuple):
    """An f-string, on its way to `print`."""

    pieces: tuple[str | Formatted, ...]


class Broken(NamedTuple):
    """A variable that is an error to read. With no code, the error has already been reported."""

    code: Code | None
    problem: str = ""
    """Follows the variable's name in the message."""
    fix: str = ""


Value: TypeAlias = (
    Number | Complex | Tuple | Record | Witness | View | Slot | Maybe | Static | Method | Iteration | Text | Broken
    | Handle
)  # fmt: skip
NONE = Static(None)


def is_none(value: Value) -> bool:
    return isinstance(value, Static) and value.object is None


def is_refused(value: Value) -> bool:
    """Whether it comes from a statement whose error has been reported."""
    return isinstance(value, Broken) and value.code is None


def integer(value: ir.Value | int) -> Number:
    """An `int` that is not a constant, even if its value is known."""
    return Number(ir.Const(value, Scalar.I64) if isinstance(value, int) else value, Scalar.INT)


def boolean(value: ir.Value | bool) -> Number:
    return Number(ir.Const(value, Scalar.BOOL) if isinstance(value, bool) else value, Scalar.PY_BOOL)


def zero(kind: Scalar) -> ir.Const:
    return ir.Const(False if kind.is_bool else 0.0 if kind.is_float else 0, kind.sized)


def settled(value: Value) -> Value:
    """The value as a variable holds it: no longer a constant, nor part of a larger expression."""
    match value:
        case Number() if value.constant or value.product or value.literal:
            return value._replace(constant=False, product=None, literal=False)
        case Tuple():
            return value._replace(items=tuple(map(settled, value.items)))
        case _:
            return value


def common_flag(numbers: Sequence[Number | Complex]) -> type[enum.Flag] | None:
    """The `flag` of a number that may be any of these."""
    classes = {number.flag if isinstance(number, Number) else None for number in numbers}
    return classes.pop() if len(classes) == 1 else enum.IntFlag


def parts(value: Value) -> Iterator[Value]:
    """A value and everything inside it."""
    yield value
    match value:
        case Tuple(inner) | Record(_, inner):
            for item in inner:
                yield from parts(item)
        case Maybe(_, item) | Method(_, item):
            yield from parts(item)


def describe(value: Value) -> str:
    """A value's type, for a message."""
    match value:
        case Number() | Complex() | Record():
            return str(value.type)
        case Tuple() if value.cls:
            return str(value.cls.__name__)
        case Tuple():
            return f"tuple[{', '.join(map(describe, value.items))}]"
        case Witness():
            return "ThreadIndex" + ("" if len(value.coordinates) == 1 else f"{len(value.coordinates)}D")
        case View():
            array = value.arrays[0]
            family = {"shared": "SharedArray", "local": "LocalArray", "constant": "table"}.get(array.space)
            return f"{family or slice_name(array.access, value.rank, value.claim)}[{array.element}]"
        case Maybe():
            return f"{describe(value.value)} | None"
        case Handle():
            return value.kind.describe()
        case Method(Static(FieldPath())):
            return "a field for an atomic"
        case Static(None):
            return "None"
        case Static(Struct() as struct):
            return f"the class {struct}"
        case Static(thing) if isinstance(thing, type | ModuleType):
            return f"the {'class' if isinstance(thing, type) else 'module'} {thing.__name__}"
        case Static(thing):
            return "a function" if callable(thing) else type(thing).__name__
        case _:
            return {Slot: "a slot", Method: "a method", Iteration: "an iterator", Text: "an f-string"}.get(
                type(value), "an unknown value"
            )
