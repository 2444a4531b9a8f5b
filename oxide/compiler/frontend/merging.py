"""Where paths meet: the value that a variable has there, and the label parameters that carry it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from oxide.compiler.frontend import clusters, generics, subclasses
from oxide.compiler.frontend.builder import Builder
from oxide.compiler.frontend.promotion import Numeric, check_fits, convert, fits, promote
from oxide.compiler.frontend.values import (
    AxisRange,
    Broken,
    Complex,
    Handle,
    Iteration,
    Maybe,
    Method,
    Number,
    Order,
    Record,
    Slot,
    Static,
    Tuple,
    Value,
    View,
    Witness,
    common_flag,
    describe,
    integer,
    is_none,
    zero,
)
from oxide.compiler.frontend.views import padded, range_or_whole
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.builder import Statements
from oxide.compiler.types import Scalar
from oxide.errors import CompileError, Span
from oxide.tuples import NamedTuple

Variables: TypeAlias = dict[str, Value]
_V = TypeVar("_V")

UNASSIGNED = Broken("oxide-type", "may be unassigned here", "give it a value on every path, or before the `if` or loop")
FAULTED = "<faulted>"
"""The name of a variable that only the paths past an `assert False` have. Python would never get there, so they may
lack any other variable."""
_CHOSEN = Broken(
    "oxide-witness",
    "is a witness that a condition chooses, so it proves nothing",
    "use each witness directly, in the branch where it applies",
)


class Edge(NamedTuple):
    """A path that has ended and is waiting for its jump."""

    code: Statements
    variables: Variables
    span: Span
    keyword: str = ""


class _Conflict(Exception):
    def __init__(self, broken: Broken) -> None:
        self.broken = broken


def unify(b: Builder, values: Sequence[Value], moment: int, hint: str = "", fresh: bool = False) -> Value:
    """The value that stands for any of these, with a new variable for each number that differs between them.

    A number that is alike on every path keeps its variable if that predates `moment`, unless `fresh` is set.
    The result is `Broken` if the values have nothing in common.
    """
    try:
        return _Unifier(b, moment, hint, fresh).value(values)
    except _Conflict as conflict:
        return conflict.broken


def _all(values: Sequence[Value], cls: type[_V]) -> list[_V]:
    """The values if all are of this class, and otherwise nothing."""
    chosen: list[_V] = [value for value in values if isinstance(value, cls)]
    return chosen if len(chosen) == len(values) else []


def _decay(value: Value) -> Value:
    return integer(value.coordinates[0]) if isinstance(value, Witness) and len(value.coordinates) == 1 else value


def _same_object(first: object, second: object) -> bool:
    return first is second or (isinstance(first, str) and first == second)


class _Unifier:
    def __init__(self, b: Builder, moment: int, hint: str, fresh: bool) -> None:
        self.b, self.moment, self.hint, self.fresh = b, moment, hint, fresh

    def is_visible(self, value: ir.Value) -> bool:
        return self.b.predates(value, self.moment)

    def leaf(self, values: Sequence[ir.Value], kind: Scalar) -> ir.Value:
        first = values[0]
        alike = first.type is kind.sized and all(value == first for value in values)
        if alike and not self.fresh and self.is_visible(first):
            return first
        return self.b.variable(kind, self.hint, first.layout if isinstance(first, ir.Var) else None)

    def value(self, values: Sequence[Value]) -> Value:
        if broken := [value for value in values if isinstance(value, Broken)]:
            raise _Conflict(min(broken, key=lambda value: value.code is not None))
        if (statics := _all(values, Static)) and all(_same_object(s.object, statics[0].object) for s in statics):
            if not all(map(self.is_visible, statics[0].needs)):
                problem = "is a function whose default was computed inside a branch or loop that has ended"
                raise _Conflict(Broken("oxide-unsupported", problem, "pass that value as an argument"))
            return values[0]
        if any(is_none(value) or isinstance(value, Maybe) for value in values):
            inner = self.value([v.value if isinstance(v, Maybe) else v for v in values if not is_none(v)])
            return Maybe(self.leaf([_presence(value) for value in values], Scalar.BOOL), inner)
        if witnesses := _all(values, Witness):
            if all(witness.identity is witnesses[0].identity for witness in witnesses):
                return witnesses[0]._replace(coordinates=self.columns([w.coordinates for w in witnesses]))
            if any(len(witness.coordinates) > 1 for witness in witnesses):
                raise _Conflict(_CHOSEN)
        values = [_decay(value) for value in values]
        if len(numbers := [value for value in values if isinstance(value, Number | Complex)]) == len(values):
            return self.number(numbers)
        if (named := _all(values, Tuple)) and named[0].host is not None and all(v.host is named[0].host for v in named):
            return named[0]
        if (tuples := _all(values, Tuple)) and len({len(value.items) for value in tuples}) == 1:
            items = tuple(map(self.value, zip(*(value.items for value in tuples), strict=True)))
            if classes := {value.cls for value in tuples} - {None}:
                if any(value.cls is not tuples[0].cls for value in tuples):
                    raise self.mismatch(values)
                return Tuple(items, cls=classes.pop())
            if isinstance(known := tuples[0].is_list, bool) and all(value.is_list is known for value in tuples):
                return Tuple(items, known)
            return Tuple(items, self.leaf([value.listed for value in tuples], Scalar.BOOL))
        if (records := _all(values, Record)) and (struct := generics.common([record.type for record in records])):
            fields = tuple(map(self.value, zip(*(record.fields for record in records), strict=True)))
            return Record(struct, fields, frozenset().union(*(record.identities for record in records)))
        if views := _all(values, View):
            return self.view(views)
        if slots := _all(values, Slot):
            return Slot(self.view([slot.view for slot in slots]))
        if methods := _all(values, Method):
            return Method(self.value([m.function for m in methods]), self.value([m.receiver for m in methods]))
        if (handles := _all(values, Handle)) and all(handle.kind == handles[0].kind for handle in handles):
            columns = zip(*(handle.leaves for handle in handles), strict=True)
            return Handle(handles[0].kind, tuple(self.leaf(column, column[0].type) for column in columns))
        ranges = [item for item in _all(values, Iteration) if item.scope is None]
        if ranges and all(item is ranges[0] for item in values) and all(map(self.is_visible, ranges[0][:3])):
            return ranges[0]
        raise self.mismatch(values)

    def mismatch(self, values: Sequence[Value]) -> _Conflict:
        kinds = list(dict.fromkeys(map(describe, values)))
        if len(kinds) == 1:
            problem = f"is {kinds[0]} that is chosen at run time, which a kernel cannot do"
            return _Conflict(Broken("oxide-unsupported", problem, "use each one in its own branch"))
        problem = f"is {kinds[0]} on one path and {kinds[1]} on another"
        return _Conflict(Broken("oxide-type", problem, "give it one type, or use two variables"))

    def columns(self, rows: Sequence[tuple[ir.Value, ...]]) -> tuple[ir.Value, ...]:
        return tuple(self.leaf(column, Scalar.I64) for column in zip(*rows, strict=True))

    def number(self, numbers: Sequence[Numeric]) -> Numeric:
        try:
            kind = promote(self.b, numbers)
        except CompileError:
            raise self.mismatch(numbers) from None
        if kind.is_complex:
            pairs = [_halves(number) for number in numbers]
            real, imag = (self.leaf([pair[k].value for pair in pairs], kind.part) for k in (0, 1))
            return Complex(Number(real, kind.part), Number(imag, kind.part), kind)
        if kind is Scalar.INT and _need_unsigned(numbers):
            # The seed of a 64-bit hash, before its loop has shown that it is a u64.
            kind = Scalar.U64
        value = self.leaf([_halves(number)[0].value for number in numbers], kind)
        for number in numbers:
            if isinstance(value, ir.Var) and isinstance(number, Number) and not fits(number, kind):
                problem = f"is {kind} on one path and {number.known}, which that cannot hold, on another"
                raise _Conflict(Broken("oxide-type", problem, "convert both to one type, such as i64 or u64"))
        flag = common_flag(numbers) if kind is Scalar.INT else None
        return Number(value, kind, flag=flag, overriders=subclasses.common(numbers))

    def view(self, given: Sequence[View]) -> View:
        if len({array.element for view in given for array in view.arrays}) > 1 or len({v.rank for v in given}) > 1:
            raise self.mismatch(given)
        axes = max(view.axes for view in given)
        views = [padded(view, axes) for view in given]
        options = list(dict.fromkeys(option for view in views for option in _options(view)))
        arrays, orders = zip(*options, strict=True)
        owners = {id(view.owner.identity) if view.owner else None for view in views}
        if len(owners) > 1 and any(array.access == "disjoint" for array in arrays):
            raise _Conflict(_CHOSEN)
        if all(_options(view) == options for view in views):
            choice = views[0].choice if len(arrays) == 1 else self.leaf([view.choice for view in views], Scalar.I64)
        else:
            choice = self.b.variable(Scalar.I64, self.hint)
        owner = views[0].owner if len(owners) == 1 else None
        prefix = self.columns([view.prefix for view in views])
        result = View(arrays, choice, prefix, owner, any(view.read_only for view in views), self.holder(views))
        if any(view.ranges for view in views):
            ranges = [self.range([view.range_of(axis) for view in views], choice) for axis in range(axes)]
            result = result._replace(ranges=tuple(ranges), merged=True)
        return result.with_orders(orders)

    def range(self, parts: Sequence[AxisRange | None], choice: ir.Value) -> AxisRange | None:
        """The length is a new variable if anything that it must agree with is, so that an absent view has none."""
        if not any(parts):
            return None
        start, step = self.columns([(part.start, part.step) if part else (ir.ZERO, ir.ONE) for part in parts])
        if all(parts) and all(map(self.is_visible, (start, step, choice))):
            return AxisRange(start, self.leaf([part.length for part in parts if part], Scalar.I64), step)
        return AxisRange(start, self.b.variable(Scalar.I64, self.hint), step)

    def holder(self, views: Sequence[View]) -> ir.Value | None:
        """The rank of the block that holds a view, if on some path it is another's. On the rest it is this block's."""
        ranks = [view.block for view in views if view.block is not None]
        if not ranks:
            return None
        if len(ranks) == len(views):
            return self.leaf(ranks, Scalar.I64)
        if not self.b.entry.open_cluster and any(array.space != "shared" for view in views for array in view.arrays):
            problem = "is another block's shared array on one path, and not shared memory on another"
            raise _Conflict(Broken("oxide-type", problem, "use each one in its own branch"))
        return self.b.variable(Scalar.I64, self.hint)


def _options(view: View) -> list[tuple[ir.Array, Order]]:
    """What its `choice` chooses between."""
    return [(array, view.order(position)) for position, array in enumerate(view.arrays)]


def _need_unsigned(numbers: Sequence[Numeric]) -> bool:
    known = [number.known for number in numbers if isinstance(number, Number) and number.known is not None]
    return len(known) == len(numbers) and min(known) >= 0 and max(known) > Scalar.INT.high


def _presence(value: Value) -> ir.Value:
    return value.present if isinstance(value, Maybe) else ir.Const(not is_none(value), Scalar.BOOL)


def _halves(number: Numeric) -> tuple[Number, Number]:
    return (number.real, number.imag) if isinstance(number, Complex) else (number, integer(0))


def leaves(value: Value) -> list[ir.Value]:
    """The IR values that a value consists of."""
    match value:
        case Number():
            return [value.value]
        case Complex():
            return [value.real.value, value.imag.value]
        case Tuple(items, ir.Var() as listed):
            return [*leaves(Tuple(items)), listed]
        case Tuple(items) | Record(_, items):
            return [leaf for item in items for leaf in leaves(item)]
        case Witness():
            return list(value.coordinates)
        case Handle():
            return list(value.leaves)
        case View():
            ranges = (leaf for part in value.ranges for leaf in part or ())
            return [value.choice, *ranges, *value.prefix, *([] if value.block is None else [value.block])]
        case Slot():
            return leaves(value.view)
        case Maybe():
            return [value.present, *leaves(value.value)]
        case Method():
            return [*leaves(value.function), *leaves(value.receiver)]
        case _:
            return []


def form(value: Value) -> object:
    """All that a value says apart from its leaves. A loop is translated again until this stops changing."""
    match value:
        case Number():
            return value.type, value.flag, value.overriders
        case Complex():
            return value.type
        case Tuple() if value.host is not None:
            return id(value.host)
        case Tuple():
            return value.is_list if isinstance(value.is_list, bool) else None, value.cls, *map(form, value.items)
        case Record():
            return value.type, *map(form, value.fields if value.type.holds_arrays else ())
        case Witness():
            return Witness, id(value.identity)
        case Handle():
            return value.kind
        case View():
            owner = value.owner and id(value.owner.identity)
            layout = value.orders, tuple(part is None for part in value.ranges), len(value.prefix)
            return value.arrays, layout, value.read_only, owner, value.block is None
        case Slot(inner) | Maybe(_, inner) | Method(_, inner):
            return type(value), form(inner)
        case Static():
            return value.object if isinstance(value.object, str) else id(value.object)
        case _:
            return type(value)


def _check_chosen(b: Builder, value: Value, target: Value) -> None:
    """An `int` that meets a u32, a u64 or an f16 must fit it."""
    value = _decay(value.value if isinstance(value, Maybe) else value)
    match target, value:
        case Maybe(), _:
            _check_chosen(b, value, target.value)
        case Number(), Number() if isinstance(target.value, ir.Var):
            check_fits(b, value, target.type, "the value on this path")
        case (Tuple(targets), Tuple(items)) | (Record(_, targets), Record(_, items)):
            for item, goal in zip(items, targets, strict=True):
                _check_chosen(b, item, goal)


def adapt(b: Builder, value: Value, target: Value) -> list[ir.Value]:
    """Convert one of the values that were unified, giving what it supplies for each of the result's `leaves`."""
    if not isinstance(target, Witness):
        value = _decay(value)
    match target, value:
        case Maybe(), _:
            inner = value.value if isinstance(value, Maybe) else value
            rest = _absent(target.value) if is_none(value) else adapt(b, inner, target.value)
            return [_presence(value), *rest]
        case Number(), Number():
            return [value.value if isinstance(target.value, ir.Const) else convert(b, value, target.type).value]
        case Complex(), Number() | Complex():
            return [convert(b, half, target.type.part).value for half in _halves(value)]
        case Tuple(targets, ir.Var()), Tuple():
            return [*adapt(b, value, Tuple(targets)), value.listed]
        case (Tuple(targets), Tuple(items)) | (Record(_, targets), Record(_, items)):
            return [leaf for item, goal in zip(items, targets, strict=True) for leaf in adapt(b, item, goal)]
        case View(), View():
            value, options = padded(value, target.axes), _options(target)
            choice = value.choice
            if _options(value) != options[: len(value.arrays)]:
                for position, option in enumerate(_options(value)):
                    here = b.test("eq", value.choice, ir.Const(position, Scalar.I64))
                    choice = b.select(here, ir.Const(options.index(option), Scalar.I64), choice)
            parts = [range_or_whole(b, value, axis) for axis, part in enumerate(target.ranges) if part]
            if choice is not value.choice and isinstance(choice, ir.Var):
                # A way out of a loop gives zeros for what is computed here. A length must not outlast its choice.
                chosen = b.test("le", ir.ZERO, choice)
                parts = [part._replace(length=b.select(chosen, part.length, ir.ZERO)) for part in parts]
            ranges = [leaf for part in parts for leaf in part]
            if target.block is None:
                return [choice, *ranges, *value.prefix]
            return [choice, *ranges, *value.prefix, clusters.block_rank(b) if value.block is None else value.block]
        case Slot(), Slot():
            return adapt(b, value.view, target.view)
        case Method(), Method():
            return [*adapt(b, value.function, target.function), *adapt(b, value.receiver, target.receiver)]
        case _:
            return leaves(value) if isinstance(target, Witness | Handle) else []


def _absent(value: Value) -> list[ir.Value]:
    """Leaves for a value that is `None` or missing on this path.

    A thread that uses it all the same has faulted. Its indices are out of range, so that it reads no other thread's
    element, and the race proof finds no access there.
    """
    nowhere = ir.Const(-1, Scalar.I64)
    match value:
        case Witness():
            return [nowhere for _ in value.coordinates]
        case View():
            empty = [zero(Scalar.I64)] * (1 + sum(len(part) for part in value.ranges if part))
            return [*empty, *(nowhere for _ in leaves(value)[len(empty) :])]
        case Tuple(items, ir.Var()):
            return [*_absent(Tuple(items)), ir.FALSE]
        case Tuple(items) | Record(_, items):
            return [leaf for item in items for leaf in _absent(item)]
        case Slot(inner) | Method(_, inner):
            return _absent(inner)
        case Maybe():
            return [ir.FALSE, *_absent(value.value)]
        case _:
            return [zero(leaf.type) for leaf in leaves(value)]


class Meeting:
    """A label, and the variables that hold after a jump to it."""

    def __init__(self, b: Builder, variables: Variables, carried: Sequence[str], since: int) -> None:
        """The label's parameters are those leaves of the `carried` variables that were made after `since`."""
        self.b, self.variables = b, variables
        self.carried, self.since = list(carried), since
        every = [leaf for name in carried for leaf in leaves(variables[name])]
        self.label = ir.Label(tuple(leaf for leaf in every if isinstance(leaf, ir.Var) and not b.predates(leaf, since)))

    def arguments(self, variables: Variables) -> tuple[ir.Value, ...]:
        """Emit the conversions that a path with these variables needs, and give its values for the parameters."""
        supplied: dict[ir.Value, ir.Value] = {}
        for name in self.carried:
            target = self.variables[name]
            given = adapt(self.b, variables[name], target) if name in variables else _absent(target)
            supplied.update(zip(leaves(target), given, strict=True))
        return tuple(supplied[parameter] for parameter in self.label.parameters)

    def arrive(self, edge: Edge) -> None:
        with self.b.into(edge.code):
            with self.b.at(edge.span):
                for name in self.carried:
                    _check_chosen(self.b, edge.variables.get(name, UNASSIGNED), self.variables[name])
            self.b.emit(ir.Jump(self.label, self.arguments(edge.variables), edge.span, edge.keyword))


def meet(b: Builder, edges: Sequence[Edge], moment: int, outer: Variables) -> Meeting:
    """Unify the variables of paths that parted at `moment`, when the variables were `outer`."""
    since = b.now()
    variables: Variables = {}
    for edge in edges:
        variables |= edge.variables
    # Most variables are the same on every path, and are passed over without a step of Python each.
    doubtful: set[str] = set()
    for own in (edge.variables for edge in edges):
        doubtful.update(itertools.compress(own, map(operator.is_not, own.values(), map(outer.get, own))))
        doubtful.update(variables.keys() - own.keys() if len(own) < len(variables) else ())
    changed = []
    for name in list(filter(doubtful.__contains__, variables)):
        if name == FAULTED and not all(FAULTED in edge.variables for edge in edges):
            del variables[name]
            continue
        sources = [edge for edge in edges if name in edge.variables or FAULTED not in edge.variables]
        values = [edge.variables.get(name, UNASSIGNED) for edge in sources]
        if all(value is outer.get(name) for value in values):
            variables[name] = values[0]
        else:
            variables[name] = unify(b, values, moment, name)
            changed.append(name)
    return Meeting(b, variables, changed, since)


def close(b: Builder, code: Statements, edges: Sequence[Edge], moment: int, outer: Variables) -> Variables | None:
    """Emit `code`, and carry on from wherever its `edges` end. Gives their variables, or `None` if there is no edge."""
    if not edges:
        b.code.append(code)
        return None
    if len(edges) == 1 and edges[0].code is code:
        b.code.extend(code)
        return edges[0].variables
    meeting = meet(b, edges, moment, outer)
    for edge in edges:
        meeting.arrive(edge)
    b.emit_block(meeting.label, code)
    return meeting.variables
