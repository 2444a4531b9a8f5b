"""What the raw operations share: operands in memory, with their checks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from oxide.compiler.frontend import arrays, views
from oxide.compiler.frontend.builder import Builder, literally
from oxide.compiler.frontend.frame import Frame
from oxide.compiler.frontend.primitives.core import require_unsafe
from oxide.compiler.frontend.promotion import as_index, known_integer, present
from oxide.compiler.frontend.registry import Handler, primitive
from oxide.compiler.frontend.values import NONE, Slot, Static, Value, View, describe
from oxide.compiler.ir import nodes as ir
from oxide.compiler.types import Scalar
from oxide.target import WARPGROUP
from oxide.tuples import NamedTuple

_Word = TypeVar("_Word", bound=str)


class Region(NamedTuple):
    """Where an operand starts, in an array whose bounds have not been checked yet."""

    array: ir.Array
    indices: tuple[ir.Value, ...]
    fixed: int
    """How many leading axes the operand may not run along: those of the row that it was given as."""


class RawCall:
    """One call of a raw function. Its checks gather in `guard`, without which the instruction is skipped."""

    def __init__(self, frame: Frame, name: str) -> None:
        self.frame, self.b, self.name = frame, frame.builder, f"raw.{name}()"
        self.guard: ir.Value = ir.TRUE
        self.fits: ir.Value = ir.TRUE
        """Whether each shared operand would fit at the start of its array."""

    # Plain arguments

    def constant(self, value: Value, what: str, allowed: Sequence[int]) -> int:
        number = known_integer(self.b, value, f"{what} of {self.name}")
        if number not in allowed:
            choices = ", ".join(map(str, allowed))
            if isinstance(allowed, range):
                choices = f"{allowed[0]} to {allowed[-1]}" + f" in steps of {allowed.step}" * (allowed.step > 1)
            raise self.b.error("oxide-type", f"{what} of {self.name} cannot be {number}", f"give it {choices}")
        return number

    def flag(self, value: Value, what: str) -> bool:
        return bool(known_integer(self.b, value, f"`{what}` of {self.name}"))

    def word(self, value: Value, what: str, allowed: Sequence[_Word]) -> _Word:
        if not (isinstance(value, Static) and isinstance(value.object, str) and value.object in allowed):
            given = repr(value.object) if isinstance(value, Static) else describe(value)
            fix = f"write one of {', '.join(map(repr, allowed))}"
            raise self.b.error("oxide-type", f"`{what}` of {self.name} cannot be {given}", fix)
        return allowed[allowed.index(value.object)]

    def demand(self, condition: ir.Value, problem: str, fix: str, *details: ir.Value, index: bool = False) -> None:
        """A fault unless the condition holds, or an error now if it never can. `{0}` and `{1}` are the details."""
        if condition == ir.FALSE and all(isinstance(detail, ir.Const) for detail in details):
            message = problem.format(*(detail.value for detail in details if isinstance(detail, ir.Const)))
            raise self.b.error("oxide-type", f"{self.name}: {message}", fix)
        passed = self.b.check(condition, "index" if index else "value", f"{self.name}: {problem}", *details)
        self.guard = self.b.test("and", self.guard, passed)

    def within(self, value: Value, what: str, low: int, high: int) -> ir.Value:
        b = self.b
        number = as_index(b, value, f"{what} of {self.name}")
        inside = b.test("and", b.test("le", constant(low), number), b.test("le", number, constant(high)))
        self.demand(inside, f"{what} is {{0}}, which is not from {low} to {high}", "keep it in that range", number)
        return number

    def multiple(self, value: ir.Value, of: int, problem: str, fix: str) -> None:
        """`of` is a power of two. `safety/raw.py` knows this form of check, and removes those that it can."""
        self.demand(self.b.test("eq", self.b.index_op("and", value, of - 1), ir.ZERO), problem, fix, value)

    def cluster_size(self) -> int:
        if self.b.cluster is None and not self.b.entry.open_cluster:
            fix = "declare one, as in @ox.kernel(cluster=2)"
            raise self.b.error("oxide-type", f"{self.name} needs a cluster, and this kernel has none", fix)
        x, y, z = self.b.cluster or (8, 1, 1)
        return x * y * z

    def in_block(self, place: ir.Place, block: Value) -> ir.Place:
        """The same place in the block of that rank."""
        return place._replace(block=self.within(block, "the block's rank", 0, self.cluster_size() - 1))

    # Memory

    def region(self, value: Value, what: str, space: ir.Space, writes: bool) -> Region:
        b, value = self.b, present(self.b, value)
        view = value.view if isinstance(value, Slot) else value
        if not isinstance(view, View):
            fix = "pass an array, a row of one, or raw.at(array, index)"
            raise b.error("oxide-type", f"{what} of {self.name} must be in memory, but it is {describe(value)}", fix)
        array = view.arrays[0]
        views.require_plain(b, view, self.name, "name the element of the array itself, with raw.at(array, index)")
        if len(view.arrays) > 1:
            message = f"{what} of {self.name} is one of several arrays, chosen at run time"
            raise b.error("oxide-unsupported", message, "make them the rows of one array, and choose by an index")
        if view.block is not None:
            message = f"{what} of {self.name} is another block's shared memory"
            raise b.error("oxide-type", message, "pass this block's own, and name the other with block= or multicast=")
        if array.space != space and not self.stands_for_any(array):
            fix = {"shared": "use raw.shared", "local": "use a LocalArray"}.get(space, "use an array parameter")
            message = f"{what} of {self.name} must be in {space} memory, but it is a {describe(view)}"
            raise b.error("oxide-type", message, fix)
        if array.access == "disjoint":
            message = f"{self.name} reaches past one thread's own element, and `{array.name}` is a {describe(view)}"
            raise b.error("oxide-witness", message, "annotate it as a MutSlice")
        if writes:
            arrays.require_writable(b, view)
        return Region(array, (*view.prefix, *[ir.ZERO] * view.rank), 0 if isinstance(value, Slot) else len(view.prefix))

    def stands_for_any(self, array: ir.Array) -> bool:
        """When mypy checks a helper by itself, a parameter may be any kind of array."""
        return self.b.entry.open_cluster and array.parameter is not None

    def require_alignment(self, array: ir.Array, alignment: int) -> None:
        if array.alignment < alignment and not self.stands_for_any(array):
            message = f"{self.name} needs `{array.name}` to be aligned to {alignment} bytes, not {array.alignment}"
            raise self.b.error("oxide-type", message, f"declare it with raw.shared(dtype, shape, align={alignment})")

    def offset(self, region: Region, alignment: int) -> ir.Value:
        """The bytes from the start of a shared array. Its indices are checked, and so is its alignment."""
        b, array = self.b, region.array
        self.require_alignment(array, alignment)
        self.guard = b.test("and", self.guard, arrays.check_indices(b, array, region.indices))
        offset = bytes_to(b, array, region.indices)
        problem = f"byte {{0}} of `{literally(array.name)}` is not a multiple of {alignment}"
        self.multiple(offset, alignment, problem, "start at an element that is")
        return offset

    def require_room(self, array: ir.Array, nbytes: ir.Value, room: ir.Value) -> None:
        problem = f"it reaches {{0}} bytes of `{literally(array.name)}`, but only {{1}} are left there"
        self.demand(self.b.test("le", nbytes, room), problem, "make the array larger", nbytes, room, index=True)

    def shared(self, region: Region, nbytes: ir.Value, alignment: int) -> ir.Place:
        """The start of so many bytes of shared memory."""
        b, array, offset = self.b, region.array, self.offset(region, alignment)
        whole = size_from(b, array, region.fixed)
        self.require_room(array, nbytes, whole if region.fixed else b.index_op("sub", whole, offset))
        self.fits = b.test("and", self.fits, b.test("le", nbytes, size_from(b, array, 0)))
        return ir.Place(array, region.indices, 0, ir.TRUE, True)

    def or_start(self, place: ir.Place) -> ir.Place:
        """The place, or after a failed check the start of its array."""
        return place._replace(indices=tuple(self.b.select(self.guard, index, ir.ZERO) for index in place.indices))

    def barrier(self, value: Value) -> ir.Place:
        region = self.region(value, "the barrier", "shared", True)
        if region.array.element is not Scalar.U64:
            message = f"an mbarrier is a u64, but `{region.array.name}` holds {region.array.element}"
            raise self.b.error("oxide-type", message, "declare it with raw.mbarriers()")
        return self.shared(region, constant(8), 8)

    def registers(self, value: Value, what: str, writes: bool) -> tuple[ir.Place, int]:
        """A row of a local array, and its length. After a failed check it is the first row."""
        b = self.b
        array, indices, fixed = self.region(value, what, "local", writes)
        if isinstance(value, Slot) or fixed != len(indices) - 1:
            fix = "pass a LocalArray with one axis, or one row of a larger one"
            raise b.error("oxide-type", f"{what} of {self.name} must have one axis", fix)
        if not isinstance(length := array.shape[-1], ir.Const):
            raise b.error("oxide-type", f"the length of {what} must be known when the kernel is compiled", "")
        inside = arrays.check_indices(b, array, indices)
        place = ir.Place(array, tuple(b.select(inside, index, ir.ZERO) for index in indices), 0, ir.TRUE, True)
        return place, int(length.value)

    def emit(self, row: ir.Intrinsic, *operands: ir.Value, places: Sequence[ir.Place] = ()) -> tuple[ir.Var, ...]:
        """A fault makes no lane skip what a whole warp must do: its shared operands start where their arrays do.

        Only if an array is too short for even that does every lane skip it.
        """
        b = self.b
        if row.group == "cluster":
            self.cluster_size()
        elif row.group:
            if row.group == "warpgroup" and not b.entry.open_block and math.prod(b.block or (1,)) % WARPGROUP:
                message = f"{self.name} needs a declared block of whole warpgroups, which have {WARPGROUP} threads"
                raise b.error("oxide-type", message, f"declare one, as in @ox.kernel(block={WARPGROUP})")
            b.emit(ir.Collective(None, "converge", "warp", (), b.span, unsafe=True))
            if places:
                pairs = zip(places, row.places, strict=True)
                places, self.guard = (
                    [self.or_start(at) if use.space == "shared" else at for at, use in pairs],
                    self.fits,
                )
        if places or self.guard == ir.TRUE:
            return b.call(row, *operands, places=[place._replace(guard=self.guard) for place in places])
        b.emit_if(self.guard, [ir.Call((), row, operands, b.span)], [])
        return ()

    def do(self, row: ir.Intrinsic, *operands: ir.Value, places: Sequence[ir.Place] = ()) -> Value:
        """`emit`, for a function that returns nothing."""
        self.emit(row, *operands, places=places)
        return NONE


def handles(function: Callable[..., object], unsafe: bool = True) -> Callable[[Handler], Handler]:
    """Register a raw function's handler, which takes a `RawCall` in place of the frame."""

    def register(handler: Handler) -> Handler:
        @functools.wraps(handler)
        def translate(frame: Frame, /, *given: Value, **named: Value) -> Value:
            op = RawCall(frame, function.__name__)
            op.b.entry.admit_raw(op.b, op.name)
            if unsafe:
                require_unsafe(op.b, op.name)
            return handler(op, *given, **named)

        return primitive(function)(translate)

    return register


def constant(number: int) -> ir.Const:
    return ir.Const(number, Scalar.I64)


def size_from(b: Builder, array: ir.Array, axis: int) -> ir.Value:
    """The bytes of a dense array's axes from this one on."""
    return functools.reduce(functools.partial(b.index_op, "mul"), (*array.shape[axis:], constant(array.element.size)))


def bytes_to(b: Builder, array: ir.Array, indices: Sequence[ir.Value]) -> ir.Value:
    terms = (b.index_op("mul", index, size_from(b, array, axis + 1)) for axis, index in enumerate(indices))
    return functools.reduce(functools.partial(b.index_op, "add"), terms)
