"""Collects IR statements, and folds those whose operands are known. The front end and the lowering passes share it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

from oxide.compiler.ir import evaluate
from oxide.compiler.ir import nodes as ir
from oxide.compiler.ir.schema import MACHINE_TYPES
from oxide.compiler.types import Access, Dim3, Element, Scalar
from oxide.errors import Span
from oxide.tuples import NamedTuple

if TYPE_CHECKING:
    from oxide.compiler.ir.layouts import RegisterLayout

_SLOW = ("div", "floordiv", "mod")
_MAX_SPECULATED = 8


class Draft(NamedTuple):
    """A compound statement whose bodies can still grow: a path's last conversions are known only where it ends."""

    make: Callable[..., ir.Statement]
    bodies: tuple[Statements, ...]


Statements: TypeAlias = list["ir.Statement | Draft | Statements"]
"""A list inside a list is simply more statements, whose end can still grow."""


def freeze(code: Statements) -> ir.Body:
    body: list[ir.Statement] = []
    for item in code:
        if isinstance(item, list):
            body.extend(freeze(item))
        else:
            body.append(item.make(*[freeze(inner) for inner in item.bodies]) if isinstance(item, Draft) else item)
    return tuple(body)


class Emitter:
    def __init__(self, span: Span, block: Dim3 | None, cluster: Dim3 | None = None) -> None:
        self.span = span
        """What new statements are attributed to."""
        self.block, self.cluster = block, cluster
        """The declared shapes: of a block in threads, and of a cluster in blocks."""
        self.code: Statements = []

    def variable(self, kind: Scalar, hint: str = "", layout: RegisterLayout | None = None) -> ir.Var:
        return ir.Var(kind.sized, hint, layout)

    def dense(
        self, name: str, space: ir.Space, element: Element, shape: tuple[int, ...], data: bytes = b""
    ) -> ir.Array:
        """An array of a constant shape, for the caller to add to the kernel."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        lengths, steps = (tuple(ir.Const(size, Scalar.I64) for size in sizes) for sizes in (shape, strides))
        access: Access = "read" if space == "constant" else "mutable"
        return ir.Array(name, space, access, element, lengths, steps, self.span, data=data)

    @contextlib.contextmanager
    def at(self, span: Span) -> Iterator[None]:
        """Attribute code and errors to another place for a while."""
        outer, self.span = self.span, span
        try:
            yield
        finally:
            self.span = outer

    @contextlib.contextmanager
    def into(self, code: Statements) -> Iterator[Statements]:
        """Emit into another body for a while."""
        outer, self.code = self.code, code
        try:
            yield code
        finally:
            self.code = outer

    def emit(self, statement: ir.Statement | Draft) -> None:
        self.code.append(statement)

    def emit_if(self, condition: ir.Value, then: Statements, otherwise: Statements) -> None:
        span = self.span
        self.emit(Draft(lambda first, second: ir.If(condition, first, second, span), (then, otherwise)))

    def emit_block(self, label: ir.Label, body: Statements) -> None:
        span = self.span
        self.emit(Draft(lambda inner: ir.Block(label, inner, span), (body,)))

    @contextlib.contextmanager
    def when(self, *conditions: ir.Value) -> Iterator[Statements]:
        """Emit what runs only if they all hold. It gives the other arm."""
        condition = functools.reduce(functools.partial(self.test, "and"), conditions)
        otherwise: Statements = []
        with self.into([]) as code:
            yield otherwise
        self.emit_if(condition, code, otherwise)

    @contextlib.contextmanager
    def counting(self, start: ir.Value, stop: ir.Value, step: ir.Value, unroll: int | None = 0) -> Iterator[ir.Value]:
        """Emit the body of a loop that carries nothing but its counter."""
        if (start, stop) == (ir.Const(0, start.type), ir.Const(1, start.type)):
            yield start
            return
        counter, label, span = ir.Counter(self.variable(start.type), start, stop, step), ir.Label(), self.span
        with self.into([]) as code:
            yield counter.variable
            self.emit(ir.Jump(label, (), span))
        self.emit(Draft(lambda body: ir.Loop(label, (), counter, body, span, unroll), (code,)))

    def emit_choice(self, condition: ir.Value, then: Statements, otherwise: Statements, label: ir.Label) -> None:
        """Two arms that each end with a jump to `label`.

        Short arms of plain arithmetic are joined without a branch, which keeps their values easy to reason about.
        """
        work = [*then[:-1], *otherwise[:-1]]
        is_plain = all(isinstance(node, ir.Let) and node.op not in _SLOW for node in work)
        if len(work) > _MAX_SPECULATED or not is_plain or any(parameter.layout for parameter in label.parameters):
            with self.into([]) as code:
                self.emit_if(condition, then, otherwise)
            self.emit_block(label, code)
            return
        self.code.extend(work)
        first, second = (code[-1].values for code in (then, otherwise) if isinstance(code[-1], ir.Jump))
        for parameter, *choices in zip(label.parameters, first, second, strict=True):
            self.emit(ir.Let(parameter, "select", (condition, *choices), self.span))

    def choose(
        self, condition: ir.Value, then: Callable[[], Sequence[ir.Value]], otherwise: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        """`then() if condition else otherwise`. What `then` emits has its effects only where the condition holds."""
        if isinstance(condition, ir.Const):
            return then() if condition.value else otherwise
        with self.into([]) as code:
            values = tuple(then())
        label = ir.Label(tuple(self.variable(value.type) for value in values))
        taken, skipped = (ir.Jump(label, given, self.span) for given in (values, tuple(otherwise)))
        self.emit_choice(condition, [*code, taken], [skipped], label)
        return label.parameters

    def op(self, op: ir.Op, kind: Scalar, *operands: ir.Value) -> ir.Value:
        """Emit an operation with a result of this type, unless its value is already at hand."""
        if (folded := evaluate.fold(op, kind.sized, operands)) is not None:
            return folded
        result = self.variable(kind)
        self.emit(ir.Let(result, op, operands, self.span))
        return result

    def test(self, op: ir.Op, *operands: ir.Value) -> ir.Value:
        return self.op(op, Scalar.BOOL, *operands)

    def index_op(self, op: ir.Op, *operands: ir.Value | int) -> ir.Value:
        """An operation on `int` values."""
        return self.op(op, Scalar.I64, *[ir.Const(x, Scalar.I64) if isinstance(x, int) else x for x in operands])

    def cast(self, value: ir.Value, kind: Scalar) -> ir.Value:
        if value.type is kind and (isinstance(value, ir.Var) or kind.is_float):
            return value
        return self.op("cast", kind, value)

    def select(self, condition: ir.Value, then: ir.Value, otherwise: ir.Value) -> ir.Value:
        return self.op("select", then.type, condition, then, otherwise)

    def call(
        self, row: ir.Intrinsic, *operands: ir.Value, places: Sequence[ir.Place] = (), kind: Scalar | None = None
    ) -> tuple[ir.Var, ...]:
        """Emit an operation of the table. `kind` says which admitted type, where no operand does."""
        generic = (value.type for role, value in zip(row.operands, operands, strict=True) if role.isupper())
        admitted = kind or next(generic, Scalar.I64)
        results = tuple(self.variable(MACHINE_TYPES.get(role, admitted)) for role in row.results)
        self.emit(ir.Call(results, row, operands, self.span, tuple(places)))
        return results

    def apply(self, row: ir.Intrinsic, *operands: ir.Value) -> ir.Var:
        """`call`, for one result."""
        return self.call(row, *operands)[0]

    def geometry(self, register: ir.Op, axis: int) -> ir.Value:
        if self.block is not None and register == "block_dim":
            return ir.Const(self.block[axis], Scalar.I64)
        return self.index_op(register, axis)

    def thread_rank(self) -> ir.Value:
        """This thread's number in its block, with x fastest."""
        rank: ir.Value = ir.ZERO
        for axis in (2, 1, 0):
            if self.block is None or self.block[axis] > 1:
                # Asking for a lane must not make mypy consider blocks with a y or z that the author never mentions.
                index = self.op("thread_idx", Scalar.I64, ir.Const(axis, Scalar.I32 if axis else Scalar.I64))
                rank = self.index_op("add", self.index_op("mul", rank, self.geometry("block_dim", axis)), index)
        return rank

    def cluster_block_idx(self, axis: int) -> ir.Value:
        """This block's place along one axis of the declared cluster."""
        if not self.cluster or self.cluster[axis] == 1:
            return ir.ZERO
        # Asking for a rank must not make mypy consider grids of more clusters than the author mentions.
        return self.index_op("mod", self.op("block_idx", Scalar.I64, ir.Const(axis, Scalar.I32)), self.cluster[axis])

    def block_rank(self) -> ir.Value:
        """This block's number in the declared cluster, with x fastest."""
        rank: ir.Value = ir.ZERO
        for axis, extent in reversed(list(enumerate(self.cluster or ()))):
            rank = self.index_op("add", self.index_op("mul", rank, extent), self.cluster_block_idx(axis))
        return rank
